"""Call scales: a smaller amax for those calls of a shared layer whose input is much smaller.

A shared amax would leave them few quantization levels, as when one encoder embeds two modalities.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_trt.capture.calls import Call
from lightning_trt.capture.modules import Modules
from lightning_trt.simulation.replay import WeightOverrides, replay_calls
from lightning_trt.simulation.simulation import Args, Function, Points, Simulation
from lightning_trt.simulation.state import QuantizationState

# A call gets a call scale if its absolute maximum is below this fraction of the largest call's.
_MAX_FRACTION = 1 / 8
_HEADROOM_FACTOR = 1.5


def set_call_scales(
    modules: Modules,
    state: QuantizationState,
    calls: Sequence[Call],
    batch_statistics: bool = False,
    weights: WeightOverrides = None,
) -> None:
    if not any(point.is_repeated for point in state.plan.quantized_points):
        return
    collector = _AbsMaxCollector(state)
    replay_calls(modules, collector, calls, batch_statistics, weights, collector.run_call)
    changes = {}
    for point in state.plan.quantized_points:
        maxima = collector.maxima[point.name]
        if maxima and (call_scales := _compute_call_scales(maxima)) != point.call_scales:
            changes[point.name] = {"call_scales": call_scales}
    state.set_plan(state.plan.replace_points(changes))


def _compute_call_scales(maxima: list[Tensor]) -> tuple[float, ...]:
    """Return one scale per call, or none if all are 1. Powers of two add no rounding error."""
    if len(set(map(len, maxima))) != 1:  # If the call count varies, an index identifies no call.
        return ()
    abs_max = torch.stack(maxima).amax(0)
    scales = tuple(
        2.0 ** math.ceil(math.log2(_HEADROOM_FACTOR * x)) if 0 < x < _MAX_FRACTION else 1.0
        for x in (abs_max / abs_max.max()).tolist()
    )
    return scales if min(scales) < 1 else ()


class _AbsMaxCollector(Simulation):
    def __init__(self, state: QuantizationState) -> None:
        super().__init__(state)
        # By point name and call of the export target: the absolute maximum of each repetition.
        self.maxima: dict[str, list[Tensor]] = defaultdict(list)
        self._current_maxima: dict[str, list[Tensor]] = {}

    def run_call(self, call: Call, module: nn.Module) -> None:
        self._current_maxima = defaultdict(list)
        call.run_module(module)
        for name, maxima in self._current_maxima.items():
            self.maxima[name].append(torch.stack(maxima))

    def run_operator(self, points: Points, function: Function, args: Args, kwargs: Any) -> Any:
        for bound in (bound for bound in points if bound.point.is_repeated):
            x = args[bound.operand]
            abs_max = x.abs().amax() if x.numel() else x.new_zeros(())
            self._current_maxima[bound.point.name].append(abs_max)
        return function(*args, **kwargs)
