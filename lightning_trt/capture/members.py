"""Read the attributes and items of a Python object, without running any code of its class."""

from __future__ import annotations

import argparse
import array
import types
import weakref
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from functools import cache, lru_cache, partial
from logging import Logger
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.utils.data import Dataset
from torch.utils.hooks import RemovableHandle

from lightning_trt.artifact.trees import PRIMITIVE_TYPES
from lightning_trt.capture.code_names import is_infrastructure
from lightning_trt.capture.modules import FRAMEWORK_ATTRIBUTES
from lightning_trt.capture.patching import strip_patches
from lightning_trt.internals import FLAT_WEIGHTS, FORWARD_HOOKS, MODULE_CONTENTS

ABSENT: Any = object()
CELL_CONTENTS = "cell_contents"
MemoizedFunction: Any = type(lru_cache(len))
# A value is large if it holds more objects or more bytes than these.
_SMALL_OBJECT_COUNT = 1000
SMALL_BYTE_COUNT = 1 << 20

WEAK_COLLECTIONS = (weakref.WeakKeyDictionary, weakref.WeakValueDictionary, weakref.WeakSet)
_COLLECTIONS = (list, tuple, deque, set, frozenset)
# The classes of infrastructure packages that hold a model's state.
_STATE_CLASSES = (
    *(dict, *_COLLECTIONS, UserDict, UserList, ChainMap),
    *(types.SimpleNamespace, argparse.Namespace, nn.Module, RemovableHandle, partial),
    *(Distribution, *WEAK_COLLECTIONS),
)
_OPAQUE_CLASSES = (Tensor, Dataset, types.ModuleType, type, Enum, Logger, torch.jit.ScriptModule)
_BUILTIN_ATTRIBUTES: dict[type, tuple[str, ...]] = {
    types.CellType: (CELL_CONTENTS,),
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinMethodType: ("__self__",),
    types.FunctionType: ("__defaults__", "__kwdefaults__"),
    MemoizedFunction: ("__wrapped__",),
}
_SKIPPED_MODULE_ATTRIBUTES = FRAMEWORK_ATTRIBUTES - {*MODULE_CONTENTS, *FLAT_WEIGHTS}


@dataclass(frozen=True, eq=False)
class Reference:
    """The item `key` of a dict or a list, or the attribute `key` of any other `holder`."""

    holder: Any
    key: Any
    parent: Reference | None
    is_item: bool = False

    @property
    def name(self) -> str:
        """The dotted path from the root, for messages."""
        suffix = "" if self.key in (*MODULE_CONTENTS, CELL_CONTENTS) else str(self.key)
        return f"{self.parent.name if self.parent else ''}.{suffix}".strip(".")

    @property
    def identity(self) -> tuple[int, Any]:
        return id(self.holder), self.key

    @property
    def is_hook(self) -> bool:
        """Whether this is an entry of a module's forward hooks, whose key is a counter."""
        return self.parent is not None and self.parent.key in FORWARD_HOOKS

    def get_value(self) -> Any:
        if self.is_item and isinstance(self.holder, dict):
            return dict.get(self.holder, self.key, ABSENT)
        if self.is_item:
            return self.holder[self.key] if self.key < len(self.holder) else ABSENT
        if is_instance(self.holder, type | types.ModuleType):
            return vars(self.holder).get(self.key, ABSENT)
        return read_attributes(self.holder).get(self.key, ABSENT)

    def set_value(self, value: Any) -> None:
        """Assign `value`, or delete the item or attribute if `value` is `ABSENT`."""
        cls: Any = type(self.holder)
        if issubclass(cls, type) or (not self.is_item and self.key in _list_descriptors(cls)):
            base: Any = cls if issubclass(cls, type) else object
            if value is ABSENT:
                base.__delattr__(self.holder, self.key)
            else:
                base.__setattr__(self.holder, self.key, value)
            return
        container = self.holder if self.is_item else vars(self.holder)
        if value is ABSENT:
            del container[self.key]
        else:
            container[self.key] = value


def is_instance(value: Any, cls: Any) -> bool:
    """Like `isinstance`, which would ask a proxy or a lazy object for its `__class__`."""
    return issubclass(type(value), cls)


def is_constant(value: Any) -> bool:
    """Whether `value` is a primitive, or a tuple of a few integers such as a kernel size."""
    if type(value) is tuple:
        return len(value) < 8 and all(type(x) is int for x in value)
    return type(value) in PRIMITIVE_TYPES


def can_hold_state(value: Any) -> bool:
    """Whether the members of `value` can be part of a model."""
    cls: Any = type(value)
    return _is_state_class(cls)


@cache
def _is_state_class(cls: Any) -> bool:
    if issubclass(cls, _OPAQUE_CLASSES):
        return False
    is_supported = cls in _BUILTIN_ATTRIBUTES or issubclass(cls, _STATE_CLASSES)
    return is_supported or not is_infrastructure(cls)


def read_attributes(value: Any) -> dict[str, Any]:
    """Return the instance attributes of `value`, without patches and framework attributes."""
    attributes = strip_patches(dict(vars(value))) if has_instance_dict(value) else {}
    if is_instance(value, nn.Module):
        attributes = {k: x for k, x in attributes.items() if k not in _SKIPPED_MODULE_ATTRIBUTES}
    cls: Any = type(value)
    for name in _list_descriptors(cls):
        with suppress(AttributeError, ValueError):  # An empty slot or cell.
            attributes[name] = object.__getattribute__(value, name)
    return attributes


def read_items(value: Any) -> list[tuple[Any, Any]]:
    """Return the keys or indices of a built-in collection, each with its item."""
    if is_instance(value, dict):
        # `dict.items` ignores an `OrderedDict`'s order, and a subclass may compute its items.
        base: Any = next(c for c in type(value).__mro__ if c.__name__ in ("OrderedDict", "dict"))
        return list(base.items(value))
    if is_instance(value, WEAK_COLLECTIONS):
        return list(enumerate(value) if is_instance(value, weakref.WeakSet) else value.items())
    for cls in _COLLECTIONS:
        if is_instance(value, cls):
            return list(enumerate(list(cls.__iter__(value))))
    return []


def has_instance_dict(value: Any) -> bool:
    cls = type(value)
    is_internal = cls is MemoizedFunction or issubclass(cls, WEAK_COLLECTIONS)
    return cls.__dictoffset__ != 0 and not is_internal and vars(value) is not value


def get_referent(value: Any) -> Any:
    """Return the target of a weak reference or proxy, or else None."""
    if type(value) in weakref.ProxyTypes:
        with suppress(ReferenceError):
            return value.__repr__.__self__
    return value() if type(value) is weakref.ref else None


def count_bytes(value: Any) -> int:
    """Return the size of the buffer of an array or a tensor, and 0 for any other object."""
    if is_instance(value, Tensor):
        return 0 if nn.parameter.is_lazy(value) else value.numel() * value.element_size()
    if is_instance(value, np.ndarray):
        return value.nbytes
    return memoryview(value).nbytes if is_instance(value, bytearray | array.array) else 0


def is_large(value: Any) -> bool:
    """Whether `value`, without modules, exceeds the object or byte limit. The search is bounded."""
    pending = [value]
    visited: set[int] = set()
    object_count = byte_count = 0
    while pending and object_count <= _SMALL_OBJECT_COUNT and byte_count <= SMALL_BYTE_COUNT:
        current = pending.pop()
        is_excluded = type(current) in PRIMITIVE_TYPES or is_instance(current, nn.Module)
        if is_excluded or id(current) in visited:
            continue
        visited.add(id(current))
        byte_count += count_bytes(current)
        if not can_hold_state(current):
            continue
        if (length := _count_items(current)) <= _SMALL_OBJECT_COUNT:
            pending += (item for _, item in read_items(current))
        attributes = read_attributes(current)
        pending += attributes.values()
        object_count += length + len(attributes)
    return object_count > _SMALL_OBJECT_COUNT or byte_count > SMALL_BYTE_COUNT


def _count_items(value: Any) -> int:
    bases: Iterable[Any] = (cls for cls in (dict, *_COLLECTIONS) if is_instance(value, cls))
    return next((cls.__len__(value) for cls in bases), 0)


@cache
def _list_descriptors(cls: Any) -> tuple[str, ...]:
    """Return the names of the attributes that instances of `cls` store outside `__dict__`."""
    if cls in _BUILTIN_ATTRIBUTES:
        return _BUILTIN_ATTRIBUTES[cls]
    return tuple(
        name
        for base in cls.__mro__[:-1]
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
        and not (name.startswith("__") and is_infrastructure(base))
    )
