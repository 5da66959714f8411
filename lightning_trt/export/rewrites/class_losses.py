"""`cross_entropy` and `nll_loss` as elementary operators, since TensorRT has neither."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_trt.export.rewrites.primitives import Rewrites, append_axes


def _compute_nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: None = None,
    ignore_index: int = -100,
    reduce: None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    """Compute the loss of log-probabilities `input` for class indices or probabilities `target`."""
    if size_average is not None or reduce is not None:
        return NotImplemented
    axis = min(input.ndim - 1, 1)
    class_count = input.shape[axis]
    weighted = input if weight is None else input * append_axes(weight, input.ndim - axis - 1)
    if target.is_floating_point():
        smoothed = target * (1 - label_smoothing) + label_smoothing / class_count
        losses = -(weighted * smoothed).sum(axis)
        counts = torch.ones_like(losses)
    else:
        is_counted = target != ignore_index
        index = target.long().clamp(0, class_count - 1)
        losses = -weighted.gather(axis, index.unsqueeze(axis)).squeeze(axis)
        if label_smoothing:
            losses = losses * (1 - label_smoothing) - weighted.mean(axis) * label_smoothing
        # torch raises for an out-of-range class. A graph cannot, so it returns NaN.
        losses = losses.where(index == target, torch.nan).where(is_counted, 0)
        counts = is_counted.to(input.dtype)
        counts = counts if weight is None else counts * weight[index]
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.sum() / counts.sum()


def _compute_cross_entropy(input: Tensor, *args: Any, **kwargs: Any) -> Any:
    return _compute_nll_loss(input.log_softmax(min(input.ndim - 1, 1)), *args, **kwargs)


REWRITES: Rewrites = {F.nll_loss: _compute_nll_loss, F.cross_entropy: _compute_cross_entropy}
