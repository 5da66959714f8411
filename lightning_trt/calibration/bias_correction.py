"""Bias correction: subtract each output channel's mean quantization error.

Rounded weights shift a channel's mean, and the shifts accumulate with depth. The method is from
Nagel et al., "Data-Free Quantization Through Weight Equalization and Bias Correction" (2019).
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_trt import progress
from lightning_trt.calibration.channels import get_channel_axis, view_by_sample
from lightning_trt.capture.calls import Call
from lightning_trt.capture.modules import Modules
from lightning_trt.simulation.replay import replay_calls
from lightning_trt.simulation.simulation import Args, Function, Points, Simulation
from lightning_trt.simulation.state import QuantizationState


def correct_biases(
    modules: Modules,
    state: QuantizationState,
    calls: Sequence[Call],
    rounds_int8_weights: bool = True,
) -> None:
    """Correct for the whole error of each layer, relative to the float layer."""
    simulation = Simulation(state)
    simulation.rounds_int8_weights = rounds_int8_weights
    _add_mean_errors(modules, _MeanErrorCollector(simulation, None), calls)


def correct_weight_biases(
    modules: Modules, state: QuantizationState, calls: Sequence[Call]
) -> None:
    """Correct only for the rounding of INT8 weights, which were trained in float."""
    reference = Simulation(state)
    reference.rounds_int8_weights = False
    _add_mean_errors(modules, _MeanErrorCollector(Simulation(state), reference), calls)


@progress.show_phase("Correcting biases")
def _add_mean_errors(
    modules: Modules, collector: _MeanErrorCollector, calls: Sequence[Call]
) -> None:
    replay_calls(modules, collector, calls)
    for name, batches in collector.sample_means.items():
        means = torch.cat(batches).nan_to_num(0.0, 0.0, 0.0)
        mean = means.mean(0)
        # Shrink the correction by the variance of the estimate, relative to its squared norm.
        variance = means.var(0).sum() / len(means) if len(means) > 1 else mean.square().sum() / 2
        shrinkage = (1 - variance / mean.square().sum().clamp(min=1e-30)).clamp(min=0)
        quantizer = collector.state.weight_quantizers[name]
        previous = 0 if quantizer.bias_correction is None else quantizer.bias_correction
        quantizer.bias_correction = previous + (mean * shrinkage).to(collector.state.device)


class _MeanErrorCollector(Simulation):
    """Passes on float outputs, so that a layer's error excludes that of earlier layers."""

    def __init__(self, actual: Simulation, reference: Simulation | None) -> None:
        super().__init__(actual.state)
        self._actual = actual
        self._reference = reference
        self.sample_means: dict[str, list[Tensor]] = defaultdict(list)

    def run_operator(self, points: Points, function: Function, args: Args, kwargs: Any) -> Any:
        output = function(*args, **kwargs)
        bound = points[0]
        if bound.layout and bound.point.weight_shape and bound.call_scale == 1 and output.numel():
            operator = points, function, args, kwargs
            expected = self._reference.run_operator(*operator) if self._reference else output
            error = expected - self._actual.run_operator(*operator)
            means = view_by_sample(error, get_channel_axis(bound)).mean(1)
            self.sample_means[bound.point.name].append(means)
        return output
