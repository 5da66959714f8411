"""View another library's arrays through `__cuda_array_interface__`, up to version 3."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from lightning_trt.artifact import arrays
from lightning_trt.runtime.tensorrt import cuda, ptx
from lightning_trt.runtime.tensorrt.device_array import DeviceArray, compute_strides
from lightning_trt.runtime.tensorrt.memory_pool import MemoryPool

_NEWEST_VERSION = 3
# BF16 has no type string of its own. NumPy gives it "<V2", as torch does.
_DTYPE_BY_TYPESTR = {np.dtype(name).str: np.dtype(name) for name in ptx.DTYPES}


class InterfaceError(Exception):
    """The name of an array that an engine cannot read, with the cause and the fix."""


def import_arrays(values: Mapping[str, Any], pool: MemoryPool) -> dict[str, Any]:
    """Return `values` with a `DeviceArray` for each device array, after waiting for its stream."""
    imported = dict(values)
    # The handles 1 and 2 name a different stream in each context.
    caller_context = cuda.get_current_context()
    streams: set[tuple[int, int]] = set()
    with cuda.enter_device_context(pool.device) as primary_context:
        for name, value in values.items():
            if not arrays.is_device_array(value):
                continue
            interface = value.__cuda_array_interface__
            try:
                imported[name], owner_context = _view_array(value, interface, pool)
            except InterfaceError as error:
                raise InterfaceError(f"input {name!r} {error}") from None
            # pycuda, Numba and version 2 name no stream while the default one has pending work.
            stream = interface.get("stream") or cuda.LEGACY_STREAM
            streams.add((owner_context or primary_context, stream))
            streams.add((caller_context or primary_context, stream))
    for context, stream in streams:
        cuda.synchronize_stream(context, stream)
    return imported


def _view_array(
    owner: object, interface: Mapping[str, Any], pool: MemoryPool
) -> tuple[DeviceArray, int]:
    """Return a view of `owner`, and the context that allocated its memory, or 0 if none did."""
    if (version := interface.get("version", 0)) > _NEWEST_VERSION:
        raise InterfaceError(
            f"has version {version} of `__cuda_array_interface__`. Pass an array with version "
            f"{_NEWEST_VERSION} or earlier"
        )
    if interface.get("mask") is not None:
        raise InterfaceError("has a mask. Fill its masked elements, and pass the data alone")
    if (dtype := _DTYPE_BY_TYPESTR.get(typestr := interface["typestr"])) is None:
        raise InterfaceError(f"has the type {typestr!r}. Pass real numbers in native byte order")
    shape = tuple(map(int, interface["shape"]))
    strides = tuple(map(int, interface.get("strides") or compute_strides(shape, dtype)))
    if len(strides) != len(shape):
        raise InterfaceError(f"has {len(strides)} strides for {len(shape)} axes. Pass one for each")
    if 0 in shape:
        return DeviceArray(0, shape, strides, dtype, owner, pool), 0
    address = int(interface["data"][0])
    used_strides = (stride for stride, size in zip(strides, shape, strict=True) if size > 1)
    # A misaligned access would make the whole context unusable.
    if any(offset % dtype.itemsize for offset in (address, *used_strides)):
        raise InterfaceError(f"is not aligned to its {dtype.itemsize}-byte elements. Pass a copy")
    attributes = cuda.get_pointer_attributes(address)
    if not attributes.is_known:
        raise InterfaceError(
            f"has the address {address:#x}, which is not CUDA memory. Pass an allocated array"
        )
    if attributes.device not in (None, pool.device):
        raise InterfaceError(
            f"is on CUDA device {attributes.device}, but the engine is on device {pool.device}. "
            f"Copy it there, or pass `device={attributes.device}` to `load`"
        )
    if not attributes.device_address:
        raise InterfaceError(
            "belongs to a CUDA context whose memory the engine's primary context cannot access. "
            "With pycuda, import `pycuda.autoprimaryctx` instead of `pycuda.autoinit`, or call "
            "`Device.retain_primary_context().push()` instead of `make_context()`"
        )
    view = DeviceArray(attributes.device_address, shape, strides, dtype, owner, pool)
    return view, attributes.context
