"""Adjust training's scales to eval mode, changing as few as possible.

BatchNorm's running statistics were collected under the training scales, and in a low-variance
channel they depend on them strongly: recalibrating every scale reduced a trained MobileNetV3 to
chance accuracy. But early in training, or with averaged weights, eval-mode values can be many times
larger or smaller than in training, and then the scale must change.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lightning_trt.capture.calls import Call
from lightning_trt.capture.modules import Modules
from lightning_trt.internals import BatchNorm
from lightning_trt.quant.activations import choose_scales, compute_target_amax
from lightning_trt.simulation.replay import WeightOverrides, replay_calls
from lightning_trt.simulation.simulation import BoundPoint, Simulation
from lightning_trt.simulation.state import QuantizationState

# Outside these bounds of abs_max / amax, a tensor stays float, so later points get valid inputs.
_MIN_AMAX_RATIO = 1 / 8
_MAX_AMAX_RATIO = 4


def refit_scales(
    modules: Modules,
    state: QuantizationState,
    calls: Sequence[Call],
    method: str,
    merge_observers: Callable[[QuantizationState], None],
    weights: WeightOverrides = None,
) -> None:
    """Adjust the scales of `state` to the eval-mode model, and clear its observers."""
    if not (quantizers := list(state.activation_quantizers.values())):
        return

    def measure_amax(batch_statistics: bool) -> Tensor:
        state.clear_observers()
        simulation = _BypassingSimulation(state, observing=True)
        replay_calls(modules, simulation, calls, batch_statistics, weights)
        merge_observers(state)
        return compute_target_amax(quantizers, method)

    submodules = modules.get_subtrees(*state.plan.export_targets).values()
    has_norms = any(isinstance(module, BatchNorm) for module in submodules)
    training_amax = measure_amax(batch_statistics=True) if has_norms else None
    eval_amax = measure_amax(batch_statistics=False)
    # The ratio on the same samples isolates the effect of the mode, even if they are atypical.
    ratios = torch.ones_like(eval_amax) if training_amax is None else eval_amax / training_amax
    for quantizer, amax, ratio in zip(quantizers, eval_amax, ratios.nan_to_num(1, 1), strict=True):
        if quantizer.scale is not None:
            quantizer.update_amax((quantizer.amax * ratio).maximum(amax).where(amax > 0, 0))
    choose_scales((quantizer for quantizer in quantizers if quantizer.scale is None), method)
    state.clear_observers()


class _BypassingSimulation(Simulation):
    def quantize_input(self, bound: BoundPoint, x: Tensor) -> Tensor:
        rounded = super().quantize_input(bound, x)
        if bound.input_quantizer is None or bound.input_quantizer.scale is None or not x.numel():
            return rounded
        ratio = x.abs().max() / (bound.input_quantizer.amax * bound.call_scale)
        return rounded.where((ratio < _MAX_AMAX_RATIO) & (ratio > _MIN_AMAX_RATIO), x)
