"""The order in which the `tolerance` search moves points to float."""

from __future__ import annotations

import torch

from lightning_trt.calibration import float_fallback, sensitivity
from lightning_trt.calibration.cost_model import CostModel, trace_flows
from lightning_trt.calibration.optimization import split_calls
from lightning_trt.pipeline.controller import Controller

TOLERANCE_REASON = "needed in float to hold `tolerance`"


@torch.inference_mode(False)
def rank_float_groups(controller: Controller) -> list[list[str]]:
    """Group all active points by descending error per slowdown. All ranks must call this."""
    state = controller.run_state.state
    assert state is not None
    groups = []
    if not controller.ranks.rank and (calls := controller.samples.training_calls):
        _, holdout_calls = split_calls(controller.modules, calls)
        errors = sensitivity.measure_errors(controller.modules, state, holdout_calls)
        cost_model = CostModel(state, trace_flows(controller.modules, holdout_calls))
        fallbacks = float_fallback.rank_fallbacks(state, errors, cost_model)
        groups = [[point.name for point in fallback.points] for fallback in fallbacks]
    ranked_names = {name for group in groups for name in group}
    groups += [[point.name] for point in state.active_points if point.name not in ranked_names]
    with controller.ranks.extend_timeout():
        return controller.ranks.gather_objects(groups)[0]
