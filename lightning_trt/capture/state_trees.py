"""Flatten, rebuild and update an argument that a call may mutate, such as a KV cache.

Unlike the argument tree of artifact/trees.py, a state tree also expands the objects that hold no
tensor yet, and it copies no object.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from lightning_trt.artifact.trees import PRIMITIVE_TYPES, KeyPath

# Every node of a value by its path, in pre-order: a `Container`, a tensor or an immutable value.
StateTree = dict[KeyPath, Any]

_MAX_DEPTH = 6
# Limits the time that a large argument costs in every call, such as a tokenizer.
_MAX_NODE_COUNT = 8192
# These describe where and how tensors are stored, and so differ between a model and its export.
PLACEMENT_TYPES = (torch.device, torch.dtype)
_LEAF_TYPES = (*PRIMITIVE_TYPES, *PLACEMENT_TYPES, Tensor, Enum, torch.Size, torch.SymInt, type)


@dataclass(frozen=True)
class Container:
    """A list, a tuple, a dict, or an object whose `__dict__` is all of its state."""

    cls: type


def flatten_state(value: Any) -> StateTree | None:
    """Return the tree of `value`, or None if `write_state` could not reproduce it."""
    tree: StateTree = {}
    visited_ids = set()

    def add_node(node: Any, path: KeyPath) -> bool:
        if isinstance(node, _LEAF_TYPES):
            tree[path] = node
            return True
        items = _get_items(node)
        is_too_large = len(path) > _MAX_DEPTH or len(tree) > _MAX_NODE_COUNT
        if items is None or is_too_large or id(node) in visited_ids:
            return False
        if type(node) is not tuple:
            visited_ids.add(id(node))
        tree[path] = Container(type(node))
        return all(add_node(item, (*path, key)) for key, item in items.items())

    return tree if add_node(value, ()) else None


def flatten_state_candidates(arguments: Mapping[Any, Any]) -> dict[Any, StateTree]:
    """Return the trees of the `arguments` that may be state.

    State accompanies another tensor, the input. A list or a dict with strings is a batch.
    """
    trees = {key: flatten_state(value) for key, value in arguments.items()}
    has_tensor = {key for key, tree in trees.items() if tree and list_tensor_paths(tree)}
    return {
        key: tree
        for key, tree in trees.items()
        if tree and isinstance(tree[()], Container) and has_tensor - {key}
        if hasattr(arguments[key], "__dict__") or str not in map(type, tree.values())
    }


def list_tensor_paths(tree: StateTree) -> list[KeyPath]:
    return [path for path, node in tree.items() if isinstance(node, Tensor)]


def is_same_state(first: StateTree, second: StateTree | None) -> bool:
    """Whether two trees have equal constants, and the same tensor objects."""
    if second is None or first.keys() != second.keys():
        return False
    return all(is_same_node(node, second[path]) for path, node in first.items())


def is_same_node(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and not isinstance(a, Tensor) and a == b)


def write_state(tree: StateTree, target: Any = None) -> Any:
    """Give `target` the contents of `tree`, in place, and return it. The default is a new value."""
    child_keys = defaultdict(list)
    for path in filter(None, tree):
        child_keys[path[:-1]].append(path[-1])

    def write_node(path: KeyPath, current: Any) -> Any:
        if not isinstance(node := tree[path], Container):
            return node
        cls: Any = node.cls
        current = current if type(current) is cls else cls.__new__(cls)
        old_items = _get_items(current) or {}
        items = {key: write_node((*path, key), old_items.get(key)) for key in child_keys[path]}
        if cls is tuple:
            return tuple(items.values())
        if cls is list:
            current[:] = items.values()
        else:
            members = current if cls is dict else vars(current)
            members.clear()
            members.update(items)
        return current

    return write_node((), target)


def _get_items(value: Any) -> Mapping[Any, Any] | None:
    cls: Any = type(value)
    if cls is list or cls is tuple:
        return dict(enumerate(value))
    if cls is dict:
        return value
    has_slots = any(vars(base).get("__slots__") for base in cls.__mro__)
    is_plain = cls.__new__ is object.__new__ and not (has_slots or callable(value))
    return vars(value) if is_plain and hasattr(value, "__dict__") else None
