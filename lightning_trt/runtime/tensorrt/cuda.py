"""ctypes bindings of the CUDA driver, so that engines need no other package to build or run."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

from lightning_trt.errors import LightningTRTError

ALIGNMENT_BYTES = 256  # `cuMemAlloc` guarantees this, and TensorRT requires it of every tensor.
LEGACY_STREAM = 1  # CU_STREAM_LEGACY
PER_THREAD_STREAM = 2  # CU_STREAM_PER_THREAD

# CU_POINTER_ATTRIBUTE_CONTEXT, _MEMORY_TYPE, _DEVICE_POINTER, _IS_MANAGED and _DEVICE_ORDINAL
_POINTER_ATTRIBUTES = (1, 2, 3, 8, 9)
_DEVICE_MEMORY_TYPE = 2  # CU_MEMORYTYPE_DEVICE
_CAPABILITY_ATTRIBUTES = (75, 76)  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR
_NO_DEVICE_ERRORS = (34, 100)  # CUDA_ERROR_STUB_LIBRARY and CUDA_ERROR_NO_DEVICE
_OUT_OF_MEMORY = 2  # CUDA_ERROR_OUT_OF_MEMORY
_STREAM_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING


class NoDeviceError(LightningTRTError):
    """The machine has no CUDA driver or no GPU, as opposed to ones that fail."""


def is_available() -> bool:
    try:
        return _get_integer("cuDeviceGetCount") > 0
    except LightningTRTError:
        return False


def get_driver_version() -> tuple[int, int]:
    """Return the newest CUDA version that the driver supports, such as (12, 4)."""
    return divmod(_get_integer("cuDriverGetVersion") // 10, 100)


def get_capability(device: int) -> tuple[int, int]:
    handle = _get_handle(device)
    major, minor = (_get_integer("cuDeviceGetAttribute", a, handle) for a in _CAPABILITY_ATTRIBUTES)
    return major, minor


def get_free_bytes(device: int) -> int:
    free_bytes = ctypes.c_size_t()
    total_bytes = ctypes.c_size_t()
    with enter_device_context(device):
        call_driver("cuMemGetInfo_v2", ctypes.pointer(free_bytes), ctypes.pointer(total_bytes))
    return free_bytes.value


def describe_device(device: int) -> str:
    """Return the GPU's model and compute capability, such as "NVIDIA L4 (SM 8.9)"."""
    name = ctypes.create_string_buffer(256)
    call_driver("cuDeviceGetName", name, len(name), _get_handle(device))
    major, minor = get_capability(device)
    return f"{name.value.decode()} (SM {major}.{minor})"


@contextmanager
def _enter_context(context: ctypes.c_void_p) -> Iterator[int]:
    call_driver("cuCtxPushCurrent_v2", context)
    try:
        yield context.value or 0
    finally:
        call_driver("cuCtxPopCurrent_v2", ctypes.pointer(ctypes.c_void_p()))


def enter_device_context(device: int) -> AbstractContextManager[int]:
    """Make the primary context of `device` current, which PyTorch uses, and yield its handle."""
    return _enter_context(_get_primary_context(device))


def get_current_context() -> int:
    """Return the handle of this thread's current context, or 0 if it has none."""
    context = ctypes.c_void_p()
    call_driver("cuCtxGetCurrent", ctypes.pointer(context))
    return context.value or 0


def synchronize_stream(context: int, stream: int) -> None:
    """Wait for `stream`. The handle of a default stream refers to that of `context`."""
    with _enter_context(ctypes.c_void_p(context)):
        call_driver("cuStreamSynchronize", ctypes.c_void_p(stream))


@dataclass(frozen=True)
class PointerAttributes:
    # Whether CUDA allocated or registered the memory.
    is_known: bool
    # The context that owns the memory. 0 if it is from a stream-ordered pool.
    context: int
    # The address for kernels of the current context. 0 if they cannot access the memory.
    device_address: int
    # None for managed memory and mapped host memory, which are not tied to one device.
    device: int | None


def get_pointer_attributes(address: int) -> PointerAttributes:
    count = len(_POINTER_ATTRIBUTES)
    results = [ctypes.c_uint64() for _ in range(count)]  # A narrower result fills the low bytes.
    attributes = (ctypes.c_int * count)(*_POINTER_ATTRIBUTES)
    pointers = (ctypes.c_void_p * count)(*map(ctypes.addressof, results))
    call_driver("cuPointerGetAttributes", count, attributes, pointers, ctypes.c_uint64(address))
    context, memory_type, device_address, is_managed, ordinal = (x.value for x in results)
    device = ordinal if memory_type == _DEVICE_MEMORY_TYPE and not is_managed else None
    return PointerAttributes(memory_type != 0, context, device_address, device)


def create_stream() -> ctypes.c_void_p:
    """Create a stream in the current context that does not synchronize with the default stream."""
    stream = ctypes.c_void_p()
    call_driver("cuStreamCreate", ctypes.pointer(stream), _STREAM_NON_BLOCKING)
    return stream


class Buffers:
    """Named device buffers or pinned host buffers of the current context, which only grow."""

    def __init__(self, pinned: bool = False) -> None:
        self._allocate_function = "cuMemAllocHost_v2" if pinned else "cuMemAlloc_v2"
        self._free_function = "cuMemFreeHost" if pinned else "cuMemFree_v2"
        self._allocations: dict[str, tuple[ctypes.c_uint64, int]] = {}

    def __bool__(self) -> bool:
        return bool(self._allocations)

    def allocate_buffer(self, name: str, size: int) -> int:
        """Return the address of the buffer `name`, reallocated if it is below `size` bytes."""
        if name in self._allocations and self._allocations[name][1] < size:
            call_driver(self._free_function, self._allocations.pop(name)[0])
        if name not in self._allocations:
            address = ctypes.c_uint64()
            size = max(size, 1)  # An empty tensor needs an address too.
            call_driver(self._allocate_function, ctypes.pointer(address), ctypes.c_size_t(size))
            self._allocations[name] = address, size
        return self._allocations[name][0].value

    def free_all(self) -> None:
        for name in list(self._allocations):
            call_driver(self._free_function, self._allocations.pop(name)[0])


@cache
def _get_primary_context(device: int) -> ctypes.c_void_p:
    context = ctypes.c_void_p()  # Never released, because engines outlive their caller.
    call_driver("cuDevicePrimaryCtxRetain", ctypes.pointer(context), _get_handle(device))
    return context


def _get_handle(device: int) -> int:
    count = _get_integer("cuDeviceGetCount")
    if not 0 <= device < count:
        raise LightningTRTError(f"There is no CUDA device {device}. Choose 0 to {count - 1}.")
    return _get_integer("cuDeviceGet", device)


def _get_integer(function: str, *arguments: object) -> int:
    result = ctypes.c_int()
    call_driver(function, ctypes.pointer(result), *arguments)
    return result.value


def call_driver(function: str, *arguments: object) -> None:
    """Call `function` of the driver API, and raise if it fails."""
    if status := getattr(_load_driver(), function)(*arguments):
        cause = "for lack of memory" if status == _OUT_OF_MEMORY else f"with CUDA error {status}"
        raise LightningTRTError(f"{function} failed {cause}. Check nvidia-smi.")


@cache
def _load_driver() -> Any:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError as error:
        raise NoDeviceError(f"CUDA does not load ({error}). Install its driver.") from None
    if status := driver.cuInit(0):
        error_type = NoDeviceError if status in _NO_DEVICE_ERRORS else LightningTRTError
        raise error_type(f"cuInit failed with CUDA error {status}. Check nvidia-smi.")
    return driver
