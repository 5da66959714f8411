"""LSQ: train the activation scales, with a separate optimizer so that the user's is unchanged.

The method is from Esser et al., "Learned Step Size Quantization" (2020).
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_trt.quant.formats import round_scale_to_fp16
from lightning_trt.simulation.state import QuantizationState

# Applies to the logarithm of a scale, so one step changes a scale by at most about 1%.
_LEARNING_RATE = 0.01


class ScaleLearner:
    """Trains the scales that `state` has at construction, or resumes from `stored`."""

    def __init__(self, state: QuantizationState, stored: dict[str, Any] | None = None) -> None:
        quantizers = state.activation_quantizers
        scales = {name: q.scale for name, q in quantizers.items() if q.scale is not None}
        self._names = stored["names"] if stored else list(scales)
        self._quantizers = [quantizers.get(name) for name in self._names]
        log_scales = stored["logs"] if stored else torch.stack(list(scales.values())).log()
        self._log_scales = log_scales.to(state.device, copy=True)
        self._optimizer = torch.optim.Adam([self._log_scales], lr=_LEARNING_RATE, eps=1e-20)
        if stored:
            self._optimizer.load_state_dict(stored["optimizer"])
        self._scales: list[Tensor] = []

    def start_batch(self) -> None:
        self._scales = self._assign_scales(requires_grad=True)

    def finish_batch(self, reduce_mean: Callable[[Tensor], Tensor], loss_scale: Tensor) -> None:
        """Take one optimizer step, the same on all ranks, over which `reduce_mean` averages."""
        gradients = [torch.zeros_like(s) if s.grad is None else s.grad for s in self._scales]
        gradient = reduce_mean(torch.stack(gradients) * self._log_scales.exp() / loss_scale)
        # The gradient scaler skips a step that overflowed; here its gradient counts as zero.
        self._log_scales.grad = torch.where(gradient.isfinite().all(), gradient, 0.0)
        self._optimizer.step()
        self._assign_scales(requires_grad=False)

    def to_dict(self) -> dict[str, Any]:
        """Return the state to resume from. The keys are part of the checkpoint format."""
        log_scales = self._log_scales.to("cpu", copy=True)
        return {"names": self._names, "logs": log_scales, "optimizer": self._optimizer.state_dict()}

    def _assign_scales(self, requires_grad: bool) -> list[Tensor]:
        values = round_scale_to_fp16(self._log_scales.exp())
        scales = [value.clone().requires_grad_(requires_grad) for value in values]
        for quantizer, scale in zip(self._quantizers, scales, strict=True):
            if quantizer is not None:
                quantizer.scale = scale
        return scales
