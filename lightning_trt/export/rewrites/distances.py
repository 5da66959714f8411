"""Pairwise distances, without a tensor of all differences between all pairs."""

from __future__ import annotations

import math
from functools import reduce

import torch
from torch import Tensor

from lightning_trt import internals
from lightning_trt.export.rewrites.primitives import Rewrites, map_aliases, run_in_fp32

# With more rows than this in either operand, torch uses a matrix product.
_MAX_DIRECT_ROWS = 25
# Differences are computed in chunks of this many features, or more to limit the chunk count.
_MIN_CHUNK_SIZE = 4
_MAX_CHUNK_COUNT = 32


@run_in_fp32
def _compute_cdist(
    x1: Tensor,
    x2: Tensor,
    p: float = 2.0,
    compute_mode: str = "use_mm_for_euclid_dist_if_necessary",
) -> Tensor:
    feature_count = x1.shape[-1]
    if type(feature_count) is not int:
        feature_count = x2.shape[-1]
    row_counts = [internals.get_size_hint(x.shape[-2]) for x in (x1, x2)]
    should_multiply = (
        p == 2
        and compute_mode != "donot_use_mm_for_euclid_dist"
        and internals.get_size_hint(feature_count) > _MIN_CHUNK_SIZE
        and (max(row_counts) > _MAX_DIRECT_ROWS or compute_mode == "use_mm_for_euclid_dist")
        and min(row_counts) > 0
    )
    if should_multiply:
        return _compute_by_product(x1, x2)
    chunks = [(x1, x2)]
    if type(feature_count) is int:
        size = max(_MIN_CHUNK_SIZE, math.ceil(feature_count / _MAX_CHUNK_COUNT))
        chunks = list(zip(x1.split(size, -1), x2.split(size, -1), strict=True))
    terms = (_reduce_differences(a.unsqueeze(-2) - b.unsqueeze(-3), p) for a, b in chunks)
    total = reduce(torch.maximum if p == math.inf else torch.add, terms)
    return total if p in (0, 1, math.inf) else total.pow(1 / p)


def _reduce_differences(differences: Tensor, p: float) -> Tensor:
    if p == 0:
        return (differences != 0).to(differences.dtype).sum(-1)
    magnitudes = differences.abs()
    if p == math.inf:
        return magnitudes.amax(-1)
    return (magnitudes if p == 1 else magnitudes.pow(p)).sum(-1)


def _compute_by_product(x1: Tensor, x2: Tensor) -> Tensor:
    """Expand the square, after removing an offset of `x2` that would cancel.

    The offset is the point of the bounding box nearest to zero. Unlike the mean, no outlier can
    move it away from the other rows.
    """
    offset = x2.amin(-2, keepdim=True).clamp(min=0) + x2.amax(-2, keepdim=True).clamp(max=0)
    offset = offset.where(offset.abs() < math.inf, 0)
    x1 = x1 - offset
    x2 = x2 - offset
    squared_norms = (x1 * x1).sum(-1).unsqueeze(-1) + (x2 * x2).sum(-1).unsqueeze(-2)
    squares = squared_norms - (x1 * 2) @ x2.transpose(-1, -2)
    return squares.clamp(min=0).sqrt()


REWRITES: Rewrites = map_aliases(cdist=_compute_cdist)
