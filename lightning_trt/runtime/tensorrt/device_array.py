"""A strided array in device memory, whose operations need only the CUDA driver."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import addressof, c_int64, c_size_t, c_uint8, c_uint64, c_void_p, pointer, sizeof
from dataclasses import dataclass, replace
from functools import cache
from math import prod
from typing import Any

import numpy as np

from lightning_trt.arguments import Shape
from lightning_trt.artifact.arrays import Array, is_floating
from lightning_trt.runtime.tensorrt import cuda, ptx
from lightning_trt.runtime.tensorrt.memory_pool import MemoryPool


@dataclass(frozen=True, eq=False, repr=False)
class DeviceArray:
    """A device input or output of an engine. `numpy.asarray` copies it to the host.

    Every operation has finished when it returns, so the array never has pending work.
    """

    address: int
    shape: Shape
    # In bytes.
    strides: tuple[int, ...]
    dtype: np.dtype[Any]
    # The object that keeps the memory allocated.
    owner: object
    # The allocator of the results of operations.
    pool: MemoryPool

    @staticmethod
    def allocate_array(pool: MemoryPool, shape: Shape, dtype: Any) -> DeviceArray:
        """Return an uninitialized contiguous array."""
        dtype = np.dtype(dtype)
        block = pool.allocate_block(prod(shape) * dtype.itemsize)
        return DeviceArray(block.address, shape, compute_strides(shape, dtype), dtype, block, pool)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "data": (self.address if self.nbytes else 0, False),
            "strides": None if self.is_contiguous else self.strides,
            "stream": None,
        }

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    @property
    def is_contiguous(self) -> bool:
        axes = zip(self.shape, self.strides, compute_strides(self.shape, self.dtype), strict=True)
        return not self.nbytes or all(size == 1 or a == b for size, a, b in axes)

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype}, device={self.pool.device})"

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A device array of rank 0 has no length.")
        return self.shape[0]

    def __getitem__(self, key: int | slice | tuple[int | slice, ...]) -> DeviceArray:
        """Return a view, with an integer or a slice for each leading axis."""
        keys = key if isinstance(key, tuple) else (key,)
        if len(keys) > self.ndim:
            raise IndexError(f"{len(keys)} indices are too many for the shape {self.shape}.")
        keys += (slice(None),) * (self.ndim - len(keys))
        address = self.address
        shape = []
        strides = []
        for axis_key, size, stride in zip(keys, self.shape, self.strides, strict=True):
            selection = range(size)[axis_key]
            if isinstance(selection, range):
                address += selection.start * stride
                shape.append(len(selection))
                strides.append(selection.step * stride)
            else:
                address += selection * stride
        return replace(self, address=address, shape=tuple(shape), strides=tuple(strides))

    def __setitem__(self, key: int | slice | tuple[int | slice, ...], value: Any) -> None:
        """Copy a host value, or a `DeviceArray` of the same kind of number, with broadcasting."""
        target = self[key]
        if not isinstance(value, DeviceArray):
            value = self._upload_array(np.asarray(value, self.dtype, order="C"))
        if is_floating(value.dtype.name) != is_floating(self.dtype.name):
            raise TypeError(f"Cannot copy {value.dtype} into a device array of {self.dtype}.")
        shape, operands = _merge_axes(target.shape, [value, target])
        kernel = ptx.generate_copy_kernel(len(shape), value.dtype.name, self.dtype.name)
        with self._enter_stream() as stream:
            _launch_kernel(self.pool.device, kernel, shape, operands, stream)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("A device array cannot be read on the host without a copy.")
        source = self if self.is_contiguous else self.copy_as(self.dtype)
        array = np.empty(self.shape, self.dtype)
        with self._enter_stream() as stream:
            _enqueue_download(source, array, stream)
        return np.asarray(array, dtype)

    def tolist(self) -> Any:
        return np.asarray(self).tolist()

    def copy_as(self, dtype: Any) -> DeviceArray:
        """Return a contiguous, aligned copy of type `dtype`."""
        result = self.allocate_array(self.pool, self.shape, dtype)
        result[()] = self
        return result

    def new_zeros(self, shape: Shape) -> DeviceArray:
        """Return zeros of this dtype on this device, as the torch method does."""
        result = self.allocate_array(self.pool, shape, self.dtype)
        with self._enter_stream() as stream:
            _enqueue_zeroing(result, stream)
        return result

    def has_invalid_values(self, rejects: tuple[str, ...], bounds: Array | None) -> bool:
        """Whether a value is among `rejects`, or outside `indices.compute_bounds`' `bounds`."""
        flag = self.allocate_array(self.pool, (), bool)
        arrays = [self, flag]
        if bounds is not None:
            device_bounds = self._upload_array(np.asarray(bounds, self.dtype, order="C"))
            arrays += [device_bounds[0], device_bounds[1]]
        shape, operands = _merge_axes(self.shape, arrays)
        kernel = ptx.generate_check_kernel(len(shape), self.dtype.name, rejects, bounds is not None)
        is_invalid = np.empty((), bool)
        with self._enter_stream() as stream:
            _enqueue_zeroing(flag, stream)
            _launch_kernel(self.pool.device, kernel, shape, operands, stream)
            _enqueue_download(flag, is_invalid, stream)
        return bool(is_invalid)

    @contextmanager
    def _enter_stream(self) -> Iterator[c_void_p]:
        """Yield this thread's default stream, which outlives any engine, and synchronize it."""
        stream = c_void_p(cuda.PER_THREAD_STREAM)
        with cuda.enter_device_context(self.pool.device):
            try:
                yield stream
            finally:
                cuda.call_driver("cuStreamSynchronize", stream)

    def _upload_array(self, array: Array) -> DeviceArray:
        result = self.allocate_array(self.pool, array.shape, array.dtype)
        arguments = c_uint64(result.address), c_void_p(array.ctypes.data), c_size_t(array.nbytes)
        if array.size:
            with self._enter_stream() as stream:
                cuda.call_driver("cuMemcpyHtoDAsync_v2", *arguments, stream)
        return result


def _enqueue_download(source: DeviceArray, target: Array, stream: c_void_p) -> None:
    arguments = c_void_p(target.ctypes.data), c_uint64(source.address), c_size_t(source.nbytes)
    if source.nbytes:
        cuda.call_driver("cuMemcpyDtoHAsync_v2", *arguments, stream)


def _enqueue_zeroing(array: DeviceArray, stream: c_void_p) -> None:
    arguments = c_uint64(array.address), c_uint8(0), c_size_t(array.nbytes)
    if array.nbytes:
        cuda.call_driver("cuMemsetD8Async", *arguments, stream)


def compute_strides(shape: Shape, dtype: np.dtype[Any]) -> tuple[int, ...]:
    """Return the strides in bytes of a contiguous array."""
    return tuple(prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape)))


def _merge_axes(shape: Shape, arrays: Sequence[DeviceArray]) -> tuple[list[int], list[list[int]]]:
    """Broadcast `arrays` to `shape`, and merge the axes that are contiguous in all of them.

    Returns:
        The merged shape, and each array's address followed by its strides.
    """
    if np.broadcast_shapes(*(array.shape for array in arrays), shape) != shape:
        raise ValueError(f"{list(arrays)} do not broadcast to the shape {shape}.")
    merged_shape: list[int] = []
    operands = [[array.address] for array in arrays]
    for axis, size in enumerate(shape, -len(shape)):
        if size == 1:
            continue
        strides = [x.strides[axis] if -axis <= x.ndim and x.shape[axis] > 1 else 0 for x in arrays]
        pairs = list(zip(operands, strides, strict=True))
        if merged_shape and all(operand[-1] == stride * size for operand, stride in pairs):
            merged_shape[-1] *= size
            for operand, stride in pairs:
                operand[-1] = stride
        else:
            merged_shape.append(size)
            for operand, stride in pairs:
                operand.append(stride)
    return merged_shape, operands


def _launch_kernel(
    device: int, kernel: str, shape: list[int], operands: list[list[int]], stream: c_void_p
) -> None:
    """Enqueue the PTX `kernel` on the result of `_merge_axes`."""
    if not (element_count := prod(shape)):
        return
    values = [element_count, *shape, *(value for operand in operands for value in operand)]
    buffer = (c_int64 * len(values))(*values)
    addresses = range(addressof(buffer), addressof(buffer) + sizeof(buffer), sizeof(c_int64))
    parameters = (c_void_p * len(values))(*addresses)
    grid = -(-element_count // ptx.THREADS_PER_BLOCK), 1, 1
    block = ptx.THREADS_PER_BLOCK, 1, 1
    function = _load_kernel(device, kernel)
    cuda.call_driver("cuLaunchKernel", function, *grid, *block, 0, stream, parameters, None)


@cache
def _load_kernel(device: int, kernel: str) -> c_void_p:
    """Compile the PTX `kernel` for the current context, the primary one of `device`."""
    module = c_void_p()  # Never unloaded, like the context.
    function = c_void_p()
    cuda.call_driver("cuModuleLoadData", pointer(module), kernel.encode())
    cuda.call_driver("cuModuleGetFunction", pointer(function), module, ptx.KERNEL_NAME.encode())
    return function
