"""An engine's `Memory` for NumPy arrays, which needs only the CUDA driver."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from ctypes import c_size_t, c_uint8, c_uint64, c_void_p
from math import prod
from typing import Any

import numpy as np

from lightning_trt.arguments import Shape
from lightning_trt.artifact.arrays import Array
from lightning_trt.runtime.tensorrt import cuda


class DriverMemory:
    """Keeps a device buffer and a pinned buffer for each tensor, and synchronizes once per call."""

    def __init__(self, device: int) -> None:
        self._device = device
        self._device_buffers = cuda.Buffers()
        self._pinned_buffers = cuda.Buffers(pinned=True)  # An asynchronous copy needs them.
        self._staging_arrays: dict[str, tuple[c_void_p, Array]] = {}
        with cuda.enter_device_context(device):
            self._stream = cuda.create_stream()

    @contextmanager
    def enter_call(self) -> Iterator[None]:
        with cuda.enter_device_context(self._device):
            try:
                yield
            except BaseException:  # The next call may free the buffers that this one still uses.
                cuda.call_driver("cuStreamSynchronize", self._stream)
                raise

    def upload_input(self, name: str, tensor: Array) -> int:
        address = self._device_buffers.allocate_buffer(name, tensor.nbytes)
        host, staging = self._get_staging_array(name, tensor.shape, tensor.dtype)
        if tensor.size:
            np.copyto(staging, tensor)
            size = c_size_t(tensor.nbytes)
            cuda.call_driver("cuMemcpyHtoDAsync_v2", c_uint64(address), host, size, self._stream)
        return address

    def allocate_buffer(self, name: str, size: int) -> int:
        return self._device_buffers.allocate_buffer(name, size)

    @contextmanager
    def enter_stream(self) -> Iterator[int]:
        yield self._stream.value or 0

    def download_outputs(self, layouts: Mapping[str, tuple[Shape, str]]) -> dict[str, Array]:
        outputs = {}
        for name, (shape, dtype) in layouts.items():
            host, outputs[name] = self._get_staging_array(name, shape, dtype)
            if size := outputs[name].nbytes:
                source = c_uint64(self.allocate_buffer(name, size))
                cuda.call_driver("cuMemcpyDtoHAsync_v2", host, source, c_size_t(size), self._stream)
        cuda.call_driver("cuStreamSynchronize", self._stream)
        return {name: staging.copy() for name, staging in outputs.items()}

    def synchronize(self) -> None:
        """Do nothing, since `download_outputs` has already synchronized."""

    def close(self) -> None:
        with cuda.enter_device_context(self._device):
            self._device_buffers.free_all()
            self._pinned_buffers.free_all()
            cuda.call_driver("cuStreamDestroy_v2", self._stream)

    def _get_staging_array(self, name: str, shape: Shape, dtype: Any) -> tuple[c_void_p, Array]:
        """Return the address of the pinned buffer `name`, and an array that views it."""
        entry = self._staging_arrays.pop(name, None)  # It dangles once the buffer is reallocated.
        if entry is None or entry[1].shape != shape:
            size = prod(shape) * np.dtype(dtype).itemsize
            address = self._pinned_buffers.allocate_buffer(name, size)
            raw_bytes = np.ctypeslib.as_array((c_uint8 * size).from_address(address))
            entry = c_void_p(address), raw_bytes.view(dtype).reshape(shape)
        self._staging_arrays[name] = entry
        return entry
