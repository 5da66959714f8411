"""An engine's `Memory` for torch tensors. The only file of this package that imports torch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from math import prod

import torch
from torch import cuda

from lightning_trt.arguments import Shape
from lightning_trt.runtime.tensorrt.cuda import ALIGNMENT_BYTES


def has_cuda() -> bool:
    return cuda.is_available()


class TorchMemory:
    """Reads inputs in place, and allocates outputs with torch's caching allocator.

    The engine has a separate stream, because TensorRT synchronizes more on the default one. The
    caller's stream waits for it, so the host never blocks, and the allocator cannot reuse a freed
    buffer while the engine still reads it.
    """

    def __init__(self, device: int) -> None:
        self._device = _get_device(device)
        self._stream = cuda.Stream(self._device)
        self._is_launching = False
        self._inputs: list[torch.Tensor] = []
        self._outputs: dict[str, torch.Tensor] = {}

    @contextmanager
    def enter_call(self) -> Iterator[None]:
        try:
            with cuda.device(self._device):
                yield
        finally:
            self._inputs.clear()
            self._outputs.clear()

    def upload_input(self, name: str, tensor: torch.Tensor) -> int:
        tensor = tensor.detach().to(self._device)
        # A slice can be contiguous yet misaligned, and an empty tensor has no address.
        if not (tensor.numel() and tensor.is_contiguous()) or tensor.data_ptr() % ALIGNMENT_BYTES:
            buffer = self._allocate_aligned(tensor.nbytes)
            _to_tensor(buffer, tuple(tensor.shape), tensor.dtype).copy_(tensor)
            tensor = buffer
        self._inputs.append(tensor)
        return tensor.data_ptr()

    def allocate_buffer(self, name: str, size: int) -> int:
        self._outputs[name] = self._allocate_aligned(size)
        if self._is_launching:  # Another thread may have used this block since the launch waited.
            self._stream.wait_stream(cuda.current_stream(self._device))
        return self._outputs[name].data_ptr()

    @contextmanager
    def enter_stream(self) -> Iterator[int]:
        caller_stream = cuda.current_stream(self._device)
        self._stream.wait_stream(caller_stream)
        self._is_launching = True
        try:
            yield self._stream.cuda_stream
        finally:
            self._is_launching = False
            caller_stream.wait_stream(self._stream)

    def download_outputs(self, layouts: Mapping[str, tuple[Shape, str]]) -> dict[str, torch.Tensor]:
        outputs = {}
        for name, (shape, dtype) in layouts.items():
            if name not in self._outputs:  # TensorRT may skip the allocation of an empty output.
                self.allocate_buffer(name, 0)
            outputs[name] = _to_tensor(self._outputs[name], shape, getattr(torch, dtype))
        return outputs

    def synchronize(self) -> None:
        self._stream.synchronize()

    close = synchronize

    def _allocate_aligned(self, size: int) -> torch.Tensor:
        # Torch's default allocator aligns sufficiently, but a pluggable allocator may not.
        padded = torch.empty(size + ALIGNMENT_BYTES, dtype=torch.uint8, device=self._device)
        return padded[-padded.data_ptr() % ALIGNMENT_BYTES :]


def _get_device(index: int) -> torch.device:
    return torch.device("cuda", index)


def _to_tensor(buffer: torch.Tensor, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
    return buffer[: prod(shape) * dtype.itemsize].view(dtype).view(shape)
