"""Top-k selection with fixed shapes: a dropped candidate gets the lowest score."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_trt.artifact.operators import TOP_K_LIMIT

# Finite, since not every runtime sorts infinities.
DROPPED_SCORE = torch.finfo(torch.float32).min


def select_top_k(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the `count` highest scores along the last axis, and their indices.

    Ties keep their order. If there are too few scores, the rest are `DROPPED_SCORE`.
    """
    values, indices = select_top_k_unpadded(F.pad(scores, (0, count), value=DROPPED_SCORE), count)
    return values, indices.where(values > DROPPED_SCORE, 0)


def select_top_k_unpadded(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Compute `select_top_k` for a last axis of at least `count` scores."""
    if not torch.compiler.is_exporting():  # Unlike ONNX's TopK, torch's `topk` is not stable.
        values, indices = scores.sort(stable=True, dim=-1, descending=True)
        return values[..., :count], indices[..., :count]
    values, indices = scores.topk(min(count, TOP_K_LIMIT))
    if count <= TOP_K_LIMIT:
        return values, indices
    remaining = scores.scatter(-1, indices, torch.full_like(values, DROPPED_SCORE))
    next_values, next_indices = select_top_k_unpadded(remaining, count - TOP_K_LIMIT)
    return torch.cat([values, next_values], -1), torch.cat([indices, next_indices], -1)


def gather_rows(rows: Tensor, indices: Tensor) -> Tensor:
    """Index `rows`, `[batch, candidates, columns]`, with `indices`, `[batch, count]`."""
    return rows.gather(1, indices[..., None].expand(-1, -1, rows.shape[-1]))
