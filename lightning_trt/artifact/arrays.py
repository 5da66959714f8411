"""Handle NumPy arrays, torch tensors and device arrays uniformly, without importing torch."""

from __future__ import annotations

import sys
from typing import Any

import ml_dtypes  # The import also registers the name "bfloat16" with NumPy.
import numpy as np

# A NumPy array, a torch tensor or a device array.
Tensor = Any
Array = np.ndarray[Any, Any]

_NUMPY_TYPES = (np.ndarray, np.generic)
_CUDA_INTERFACE = "__cuda_array_interface__"


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_device_array(value: object) -> bool:
    """Whether `value` has `__cuda_array_interface__`, and is neither from NumPy nor from torch."""
    if isinstance(value, _NUMPY_TYPES) or is_torch(value):
        return False
    # Unlike `hasattr(value, ...)`, this runs no property and no `__getattr__` of the user's object.
    return hasattr(type(value), _CUDA_INTERFACE) or _CUDA_INTERFACE in getattr(
        value, "__dict__", ()
    )


def is_tensor(value: object) -> bool:
    return isinstance(value, _NUMPY_TYPES) or is_torch(value) or is_device_array(value)


def get_shape(tensor: Tensor) -> tuple[int, ...]:
    """Return the shape of `tensor`, which as a device array need not have that attribute."""
    if isinstance(tensor, _NUMPY_TYPES) or is_torch(tensor):
        return tensor.shape
    return tuple(getattr(tensor, _CUDA_INTERFACE)["shape"])


def get_dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def is_floating(dtype: str) -> bool:
    return "float" in dtype


def can_cast_safely(source: str, target: str) -> bool:
    """Whether both dtypes are floats, or `target` is an integer type that holds all of `source`.

    A cast from integer to float is unsafe, since it suggests an image that was not normalized.
    """
    if is_floating(source) or is_floating(target):
        return is_floating(source) and is_floating(target)
    try:
        return bool(np.can_cast(source, target))
    except TypeError:  # NumPy does not know the type.
        return False


def cast_tensor(tensor: Tensor, dtype: str) -> Tensor:
    """Return `tensor` as `dtype`, without a copy if it already has that dtype."""
    if isinstance(tensor, _NUMPY_TYPES):
        return np.asarray(tensor, dtype)
    if not is_torch(tensor):  # A `DeviceArray`, from `Runner.import_device_arrays`.
        return tensor if tensor.dtype == dtype else tensor.copy_as(dtype)
    target = getattr(sys.modules["torch"], dtype)
    return tensor if tensor.dtype is target else tensor.to(target)


def create_scalar(value: float, dtype: str, like: Tensor | None) -> Tensor:
    """Return `value` on the device of the torch tensor `like`, or else as a NumPy array."""
    if like is None:
        return np.asarray(value, dtype)
    return like.new_full((), value, dtype=getattr(sys.modules["torch"], dtype))


def is_bfloat16(array: Array) -> bool:
    return array.dtype.type is ml_dtypes.bfloat16  # A type's `name` takes microseconds.


def to_numpy(tensor: Tensor) -> Array:
    torch = sys.modules["torch"]
    tensor = tensor.contiguous()
    if tensor.dtype is torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy(force=True).view("bfloat16")
    return tensor.numpy(force=True)


def to_torch(array: Array) -> Tensor:
    torch = sys.modules["torch"]
    if is_bfloat16(array):
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
