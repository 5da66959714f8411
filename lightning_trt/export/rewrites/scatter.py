"""Reductions by index: `scatter_add`, `scatter_reduce`, `index_add`, `embedding_bag` and others.

Each is a ScatterElements with a reduction, whose cost is linear. TensorRT-RTX lacks that operator,
so small ones are marked for the lowering `dense_scatter`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_trt import internals
from lightning_trt.artifact.operators import SMALL_SCATTER_KEY
from lightning_trt.export.rewrites import primitives

# Limits the (source element, target) pairs of a small scatter, at the example's shapes.
_MAX_SMALL_SCATTER_PAIRS = 2**24
# For each of torch's reductions: its ONNX name, and its binary function.
_REDUCTIONS: dict[str, tuple[str, Callable[..., Tensor]]] = {
    "sum": ("add", torch.add),
    "prod": ("mul", torch.mul),
    "amax": ("max", torch.maximum),
    "amin": ("min", torch.minimum),
}


def _get_identity(reduce: str, dtype: torch.dtype) -> float:
    if reduce in ("sum", "prod"):
        return int(reduce == "prod")
    if dtype.is_floating_point:
        return math.inf if reduce == "amin" else -math.inf
    return torch.iinfo(dtype).max if reduce == "amin" else torch.iinfo(dtype).min


def _emit_scatter(size: Any, dim: int, index: Tensor, source: Tensor, reduce: str) -> Tensor:
    """Reduce `source` into `size` slots along `dim`. `index` broadcasts against `source`."""
    attributes = {"axis": dim, "reduction": _REDUCTIONS[reduce][0]}
    shape = (*source.shape[:dim], size, *source.shape[dim + 1 :])
    initial = source.new_full(shape, _get_identity(reduce, source.dtype))
    is_small = internals.get_size_hint(size * source.numel()) <= _MAX_SMALL_SCATTER_PAIRS
    props = {SMALL_SCATTER_KEY: "true"} if is_small else None
    inputs = [initial, index.long().expand(source.shape), source]
    return primitives.emit_node("ScatterElements", inputs, shape, attributes, metadata_props=props)


@primitives.run_in_fp32
def _reduce_into(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool
) -> Tensor:
    """Scatter `source` into `x`. Without `include_self`, `x` remains only where no index points."""
    base_reduce = "sum" if reduce == "mean" else reduce
    result = _emit_scatter(x.shape[dim], dim, index, source, base_reduce)
    counts = _emit_scatter(x.shape[dim], dim, index, torch.ones_like(index), "sum")
    if include_self:
        result = _REDUCTIONS[base_reduce][1](x, result)
        counts = counts + 1
    if reduce == "mean":
        rounding_mode = None if x.is_floating_point() else "floor"
        result = result.div(counts.clamp(min=1).to(x.dtype), rounding_mode=rounding_mode)
    return result if include_self else result.where(counts > 0, x)


def _compute_scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Any:
    if not index.ndim or input.dtype == torch.bool:
        return NotImplemented
    dim %= input.ndim
    if any(axis != dim and size != input.shape[axis] for axis, size in enumerate(index.shape)):
        return NotImplemented
    for axis, size in enumerate(index.shape):
        src = src if size == src.shape[axis] else src.narrow(axis, 0, size)
        # An expanded index is counted once.
        index = index.narrow(axis, 0, 1) if axis != dim and index.stride(axis) == 0 else index
    return _reduce_into(input, dim, index, src, reduce, include_self)


def _compute_scatter(input: Tensor, dim: int, index: Tensor, src: Any, *, reduce: str) -> Any:
    src = src if isinstance(src, Tensor) else input.new_full(index.shape, src)
    return _compute_scatter_reduce(input, dim, index, src, "sum" if reduce == "add" else "prod")


def _reduce_by_index(
    input: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    reduce: str,
    *,
    include_self: bool = True,
) -> Any:
    if index.ndim != 1 or source.ndim != input.ndim or input.dtype == torch.bool:
        return NotImplemented
    dim %= input.ndim
    index = primitives.append_axes(index, input.ndim - dim - 1)[(None,) * dim]
    return _reduce_into(input, dim, index, source, reduce, include_self)


def _add_by_index(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1) -> Any:
    return _reduce_by_index(input, dim, index, source if alpha == 1 else source * alpha, "sum")


def _put_by_index(input: Tensor, indices: Any, values: Tensor, accumulate: bool = False) -> Any:
    if not accumulate or any(index is None or index.dtype == torch.bool for index in indices):
        return NotImplemented
    flat_index: Any = 0
    for index, size in zip(indices, input.shape, strict=False):
        flat_index = flat_index * size + index % primitives.to_int64_tensor(size, index)
    row_shape = input.shape[len(indices) :]
    source = values.expand(*flat_index.shape, *row_shape).reshape(-1, *row_shape)
    result = _add_by_index(input.flatten(0, len(indices) - 1), 0, flat_index.flatten(), source)
    return result if result is NotImplemented else result.view(input.shape)


def _compute_embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Any:
    if max_norm is not None:  # `max_norm` mutates the weight.
        return NotImplemented
    embeddings = primitives.gather_along(weight, 0, input)
    if per_sample_weights is not None:
        embeddings = embeddings * per_sample_weights[..., None]
    reduce = "amax" if mode == "max" else "sum"
    counts = torch.ones_like(input)[..., None]
    if padding_idx is not None:
        is_counted = (input != padding_idx % weight.shape[0])[..., None]
        embeddings = embeddings.where(is_counted, _get_identity(reduce, embeddings.dtype))
        counts = is_counted.long()
    if offsets is None:
        result = getattr(torch, reduce)(embeddings, 1)
        counts = counts.sum(1)
    else:
        # An element's bag index is the number of offsets at or before it, minus one.
        starts = offsets.long().minimum(primitives.to_int64_tensor(input.shape[0], input))
        start_counts = _emit_scatter(input.shape[0] + 1, 0, starts, torch.ones_like(starts), "sum")
        bags = (start_counts.cumsum(0)[:-1, None] - 1).clamp(min=0)
        bag_count = offsets.shape[0]
        result = primitives.run_in_fp32(_emit_scatter)(bag_count, 0, bags, embeddings, reduce)
        counts = _emit_scatter(bag_count, 0, bags, counts, "sum")
        if include_last_offset:
            result = result[:-1]
            counts = counts[:-1]
    if mode == "max":
        return result.where(counts > 0, 0)
    return result / counts.clamp(min=1) if mode == "mean" else result


REWRITES: primitives.Rewrites = {F.embedding_bag: _compute_embedding_bag} | primitives.map_aliases(
    scatter=_compute_scatter,
    scatter_add=partial(_compute_scatter_reduce, reduce="sum"),
    scatter_reduce=_compute_scatter_reduce,
    index_add=_add_by_index,
    index_reduce=_reduce_by_index,
    index_put=_put_by_index,
)
