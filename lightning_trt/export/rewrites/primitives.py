"""Helpers that several rewrites share. None of them adds a guard on a dynamic size."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, wraps
from string import ascii_lowercase
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from lightning_trt.export.passes.fp32_regions import DOMAIN, ENTER, LEAVE
from lightning_trt.export.rewrites.provenance import map_leaves

P = ParamSpec("P")
R = TypeVar("R")

# A rewrite takes its function's arguments. It returns `NotImplemented` to defer to torch.
Rewrites = dict[Any, Any]


def map_aliases(**rewrites: Callable[..., Any]) -> Rewrites:
    """Map `torch.NAME`, `Tensor.NAME` and `Tensor.NAME_`, if they exist, to each rewrite."""
    table: Rewrites = {}
    for name, rewrite in rewrites.items():
        table |= {getattr(x, name): rewrite for x in (torch, Tensor) if hasattr(x, name)}
        if hasattr(Tensor, f"{name}_"):
            table[getattr(Tensor, f"{name}_")] = make_in_place(rewrite)
    return table


def make_in_place(rewrite: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(rewrite)
    def write_result(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = rewrite(x, *args, **kwargs)
        return result if result is NotImplemented else x.copy_(result)

    return write_result


def run_in_fp32(function: Callable[P, R]) -> Callable[P, R]:
    """Wrap `function` so that all it computes from its tensor arguments stays in FP32."""

    @wraps(function)
    def call_in_region(*args: P.args, **kwargs: P.kwargs) -> Any:
        operands, options = map_leaves(partial(_add_region_marker, ENTER), (args, kwargs))
        return map_leaves(partial(_add_region_marker, LEAVE), function(*operands, **options))

    return call_in_region


def _add_region_marker(op_type: str, x: Any) -> Any:
    if not (isinstance(x, Tensor) and x.is_floating_point()):
        return x
    return emit_node(f"{DOMAIN}::{op_type}", [x], x.shape, version=1)


def emit_node(op_type: str, inputs: list[Any], shape: Any, *attrs: Any, **kwargs: Any) -> Tensor:
    """Trace one ONNX node, whose output has `shape` and the first input's dtype and device."""
    x = inputs[0]
    y = torch.onnx.ops.symbolic(op_type, inputs, *attrs, dtype=x.dtype, shape=shape, **kwargs)
    return y.to(x.device)


def gather_along(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """Return `x` at `index` along `dim`. The dimensions of `index` replace `dim`."""
    dim %= x.ndim
    shape = (*x.shape[:dim], *index.shape, *x.shape[dim + 1 :])
    return emit_node("Gather", [x, index], shape, {"axis": dim})


def multiply_along(x: Tensor, dim: int, matrix: Tensor) -> Tensor:
    """Contract dimension `dim` of `x` with the rows of `matrix`.

    This emits an Einsum, since a MatMul with a constant would be treated as a layer.
    """
    letters = ascii_lowercase[: x.ndim]
    equation = f"{letters},{letters[dim]}z->{letters.replace(letters[dim], 'z')}"
    shape = list(x.shape)
    shape[dim] = matrix.shape[1]
    return emit_node("Einsum", [x, matrix.to(x.dtype)], shape, {"equation": equation})


def create_positions(size: Any, like: Tensor, trailing_count: int = 0) -> Tensor:
    """Return `arange(size)` on the device of `like`, with `trailing_count` axes appended."""
    return append_axes(torch.arange(size, device=like.device), trailing_count)


def append_axes(x: Tensor, count: int) -> Tensor:
    """Append `count` dimensions of size 1 to `x`."""
    return x[(..., *[None] * count)] if count else x


def to_int64_tensor(size: Any, like: Tensor) -> Tensor:
    """Return `size` as a tensor, since the exporter fails on some arithmetic with a SymInt."""
    if isinstance(size, Tensor):
        return size.long()
    return torch.full((), size, dtype=torch.int64, device=like.device)


def divide_integers(x: Tensor, divisor: Any) -> Tensor:
    """Divide with truncation in one Div node, which equals `//` where `x` is non-negative."""
    return emit_node("Div", [x, to_int64_tensor(divisor, x)], x.shape)


def is_one(size: Any) -> bool:
    return statically_known_true(size == 1)


def expand_per_axis(value: Any, axis_count: int) -> Sequence[Any]:
    values = list(value) if isinstance(value, Sequence) else [value]
    return values * axis_count if len(values) == 1 else values
