"""An engine's `Memory` for device arrays, which needs only the CUDA driver."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from lightning_trt.arguments import Shape
from lightning_trt.artifact.arrays import Tensor
from lightning_trt.runtime.tensorrt import cuda
from lightning_trt.runtime.tensorrt.device_array import DeviceArray, compute_strides
from lightning_trt.runtime.tensorrt.driver_memory import DriverMemory
from lightning_trt.runtime.tensorrt.memory_pool import Block, MemoryPool


class ArrayMemory(DriverMemory):
    """Reads device arrays in place, uploads NumPy arrays, and leaves the outputs on the device.

    A call waits for the engine, because pycuda ignores the stream of an array that it reads. The
    caller may therefore overwrite or free the inputs at once.
    """

    def __init__(self, device: int) -> None:
        super().__init__(device)
        self.pool = MemoryPool(device)
        self._outputs: dict[str, Block] = {}
        # Everything that the current call has allocated, which the engine may still be using.
        self._allocations: list[object] = []

    @contextmanager
    def enter_call(self) -> Iterator[None]:
        try:
            with super().enter_call():
                yield
        finally:
            self._outputs.clear()
            self._allocations.clear()

    def upload_input(self, name: str, tensor: Tensor) -> int:
        if not isinstance(tensor, DeviceArray):
            return super().upload_input(name, tensor)
        if not (tensor.nbytes and tensor.is_contiguous) or tensor.address % cuda.ALIGNMENT_BYTES:
            tensor = tensor.copy_as(tensor.dtype)
            self._allocations.append(tensor)
        return tensor.address

    def allocate_buffer(self, name: str, size: int) -> int:
        block = self._outputs[name] = self.pool.allocate_block(size)
        self._allocations.append(block)
        return block.address

    def download_outputs(self, layouts: Mapping[str, tuple[Shape, str]]) -> dict[str, Tensor]:
        cuda.call_driver("cuStreamSynchronize", self._stream)
        outputs = {}
        for name, (shape, dtype_name) in layouts.items():
            # TensorRT may skip the allocation of an empty output.
            block = self._outputs.get(name, Block(0))
            dtype = np.dtype(dtype_name)
            strides = compute_strides(shape, dtype)
            outputs[name] = DeviceArray(block.address, shape, strides, dtype, block, self.pool)
        return outputs

    def close(self) -> None:
        super().close()
        self.pool.free_cached_blocks()
