"""Medians and k-th values by top-k, and searches by comparison with every candidate."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from lightning_trt.artifact.operators import TOP_K_LIMIT
from lightning_trt.export.rewrites.primitives import Rewrites, map_aliases


def _select_by_rank(x: Tensor, rank: Any, dim: int, keepdim: bool) -> Any:
    """Return the value with the zero-based `rank`, and its index, which is unspecified for ties."""
    if not x.ndim or rank >= TOP_K_LIMIT:
        return NotImplemented
    selected = (tensor.select(dim, -1) for tensor in x.topk(rank + 1, dim, largest=False))
    return tuple(tensor.unsqueeze(dim) if keepdim else tensor for tensor in selected)


def _compute_median(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    x = input.flatten() if dim is None else input
    axis = dim or 0
    selected = _select_by_rank(x, (x.shape[axis] - 1) // 2 if x.ndim else 0, axis, keepdim)
    if selected is NotImplemented:
        return NotImplemented
    values, indices = selected
    if x.is_floating_point():
        values = values.masked_fill(x.isnan().any(axis, keepdim), torch.nan)
    return values if dim is None else torch.return_types.median((values, indices))


def _compute_kthvalue(input: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    selected = _select_by_rank(input, k - 1, dim, keepdim)
    return selected if selected is NotImplemented else torch.return_types.kthvalue(selected)


def _compute_topk(
    input: Tensor, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Any:
    """Always sort, which `sorted=False` permits, since TensorRT has only a sorted TopK."""
    return NotImplemented if sorted else input.topk(k, dim, largest)


def _search_sorted(
    sorted_sequence: Tensor,
    input: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
) -> Tensor:
    values = input[..., None] if isinstance(input, Tensor) else input
    bounds = sorted_sequence if sorted_sequence.ndim == 1 else sorted_sequence.unsqueeze(-2)
    # Counting the negation sorts NaN after all bounds.
    is_after = bounds > values if right or side == "right" else bounds >= values
    return (~is_after).sum(-1).to(torch.int32 if out_int32 else torch.int64)


def _compute_isin(
    elements: Tensor, test_elements: Any, *, assume_unique: bool = False, invert: bool = False
) -> Any:
    if not isinstance(elements, Tensor) or not isinstance(test_elements, Tensor):
        return NotImplemented
    is_member = (elements[..., None] == test_elements.flatten()).any(-1)
    return ~is_member if invert else is_member


REWRITES: Rewrites = map_aliases(
    median=_compute_median,
    kthvalue=_compute_kthvalue,
    topk=_compute_topk,
    searchsorted=_search_sorted,
    isin=_compute_isin,
)
