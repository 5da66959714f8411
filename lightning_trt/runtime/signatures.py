"""Compute and cache call signatures, so that a call with repeated shapes skips validation."""

from __future__ import annotations

from typing import Any, TypeVar

from lightning_trt.artifact import arrays, trees
from lightning_trt.artifact.arrays import Tensor

T = TypeVar("T")
CacheKey = tuple[Any, ...]

_MAX_CACHE_ENTRIES = 1024


class SignatureCache(dict[CacheKey, T]):
    """A bounded cache. It is cleared when full, which unlike eviction needs no lock."""

    def add_entry(self, signature: CacheKey, value: T) -> T:
        if len(self) >= _MAX_CACHE_ENTRIES:
            self.clear()
        self[signature] = value
        return value


def compute_call_signature(args: Any, kwargs: dict[str, Any]) -> tuple[CacheKey, list[Tensor]]:
    """Return a call's structure, constants and shapes, and its tensors in order.

    The signature is empty if the call contains a tensor twice, or any object other than tensors,
    primitive constants, tuples, lists and dicts.
    """
    tensors: list[Tensor] = []
    try:
        signature = _encode_value(args, tensors), _encode_value(kwargs, tensors) if kwargs else None
    except (TypeError, RecursionError):
        return (), []
    return signature if len(set(map(id, tensors))) == len(tensors) else (), tensors


def _encode_value(value: Any, tensors: list[Tensor]) -> CacheKey:
    """Return the signature of `value`, and append its tensors to `tensors`."""
    value_type = type(value)
    if value_type is tuple or value_type is list:
        return value_type, *[_encode_value(item, tensors) for item in value]
    if value_type is dict:
        return value_type, *[(type(k), k, _encode_value(v, tensors)) for k, v in value.items()]
    if value_type in trees.PRIMITIVE_TYPES:
        return value_type, value
    if not arrays.is_tensor(value):
        raise TypeError
    tensors.append(value)
    return value_type, arrays.get_shape(value)
