"""Apply the argument tree of artifact/trees.py to values that hold torch tensors."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from functools import reduce
from typing import Any

import torch
from torch import SymBool, SymFloat, SymInt, Tensor

from lightning_trt import opaque
from lightning_trt.artifact import trees
from lightning_trt.artifact.comparator import REPEATED_RUN
from lightning_trt.artifact.trees import Structure, Tree
from lightning_trt.capture.sentinels import Sentinel


def flatten_value(value: Any) -> tuple[list[Tensor], Structure]:
    tensors: list[Tensor] = []
    return tensors, trees.extract_tensors(value, tensors, classify_leaf)


def classify_leaf(value: Any) -> trees.LeafKind | None:
    if isinstance(value, Tensor):
        return "tensor"
    if isinstance(value, Sentinel):
        return "ignored"
    return "constant" if isinstance(value, (SymInt, SymFloat, SymBool)) else None


def from_tree(tree: Tree, tensors: Mapping[str, Any]) -> Any:
    """Rebuild a value from `tree`. Raise `LookupError` if that needs an unknown class."""
    if "class" not in tree:
        if "opaque" in tree:
            return opaque.Digest(tree["opaque"])
        return Sentinel(()) if "ignored" in tree else trees.parse_tree(tree).fill_tensors(tensors)
    # A checkpoint must not import or call anything, so only imported container classes are used.
    module, name = tree["class"]
    cls: Any = reduce(lambda owner, key: vars(owner)[key], name.split("."), sys.modules[module])
    if "tuple" in tree and issubclass(cls, list | tuple):
        return getattr(cls, "_make", cls)([from_tree(child, tensors) for child in tree["tuple"]])
    items = {key: from_tree(child, tensors) for key, child in tree["dict"]}
    if hasattr(cls, "keys"):
        return items
    if not is_dataclass(cls):
        raise KeyError(name)
    return trees.copy_with_items(object.__new__(cls), "object", items.items())  # type: ignore[arg-type]


def is_allclose(actual: Any, expected: Any) -> bool:
    """Whether two nested values are equal, up to a GPU's nondeterministic summation order."""
    tensors, structure = flatten_value(actual)
    expected_tensors, expected_structure = flatten_value(expected)
    return structure == expected_structure and all(map(_is_close, tensors, expected_tensors))


def _is_close(a: Tensor, b: Tensor) -> bool:
    if a.shape != b.shape or a.dtype != b.dtype or not a.is_floating_point() or not a.numel():
        return a.shape == b.shape and torch.equal(a, b.to(a))
    a, b = (t.detach().to_dense().to(a.device) for t in (a, b))
    magnitude = float(b.nan_to_num(0.0, 0.0, 0.0).abs().mean())
    # Not `compare_arrays`: inside a `torch.func` transform, no tensor converts to NumPy.
    atol = REPEATED_RUN.compute_limit(magnitude)
    return torch.allclose(a, b, REPEATED_RUN.relative, atol, equal_nan=True)


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Apply `function` once to each distinct tensor in `value`, which preserves aliasing."""
    tensors, structure = flatten_value(value)
    results = {key: function(tensor) for key, tensor in {id(t): t for t in tensors}.items()}
    return structure.rebuild_value(results[id(tensor)] for tensor in tensors)
