"""Float fallback: leave in float the points that cause the most error per unit of latency saved."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from lightning_trt.calibration.cost_model import Changes, CostModel
from lightning_trt.calibration.error_budget import ErrorBudget
from lightning_trt.calibration.sensitivity import PointError
from lightning_trt.planning.coupling import group_float_points
from lightning_trt.planning.plan import Plan, QuantizationPoint
from lightning_trt.quant.formats import FP8, INT4, INT8
from lightning_trt.simulation.state import QuantizationState

ErrorMap = Mapping[str, PointError]

# Above this squared relative error, `ErrorBudget.min_quantized_fraction` does not apply.
CATASTROPHIC_ERROR = 0.3**2
# From this fraction of the total error, `ErrorBudget.min_equivalent_noise` does not apply.
_DOMINANT_ERROR_FRACTION = 0.75
# Points that are faster in float are ranked as if they added this fraction of the latency.
_MIN_SLOWDOWN = 1e-4


@dataclass(frozen=True)
class Fallback:
    """Points that fall back to float together."""

    points: tuple[QuantizationPoint, ...]
    error: float
    # The fraction that it adds to the engine's latency.
    slowdown: float


def describe_error(error: float, condition: str = "quantized") -> str:
    """Return the reason for the fallback of the points that cause the squared relative `error`."""
    return f"sensitive: {condition}, it alone changes the output by {error**0.5:.1%}"


def apply_fallbacks(plan: Plan, errors: ErrorMap, reasons: Mapping[str, str]) -> Plan:
    """Return `plan` with the points in `reasons` in float, or in INT8 if they have INT4 weights.

    INT8 weights remove over 99% of the squared error. They must not add INT8 to a plan with FP8.
    """
    formats = {point.weight_format for point in plan.points}
    changes = {
        point.name: {
            "weight_format": INT8,
            "reason": describe_error(errors[point.name].output_error, f"in {INT4}"),
        }
        for point in plan.points
        if point.name in reasons and point.weight_format is INT4
        if INT8 in formats or FP8 not in formats
    }
    float_reasons = {name: reason for name, reason in reasons.items() if name not in changes}
    return plan.replace_points(changes).disable_points(float_reasons)


def rank_fallbacks(
    state: QuantizationState, errors: ErrorMap, cost_model: CostModel, base: Changes | None = None
) -> list[Fallback]:
    """Return the fallbacks by descending error per slowdown, relative to `state` plus `base`."""
    fallbacks = []
    measured_points = (point for point in state.active_points if point.name in errors)
    for points in group_float_points(measured_points, cost_model.ops):
        slowdown = cost_model.estimate_slowdown(dict.fromkeys(p.name for p in points), base)
        error = sum(errors[point.name].output_error for point in points)
        fallbacks.append(Fallback(points, error, slowdown))
    return sorted(fallbacks, key=lambda f: f.error / max(f.slowdown, _MIN_SLOWDOWN), reverse=True)


def choose_float_points(
    state: QuantizationState, errors: ErrorMap, fallbacks: Collection[Fallback], budget: ErrorBudget
) -> dict[str, str]:
    """Return a reason for each point that `budget` makes float. One layer remains quantized."""
    reasons: dict[str, str] = {}
    initial_error = remaining_error = sum(error.output_error for error in errors.values())
    min_macs = budget.min_quantized_fraction * sum(point.macs for point in state.plan.points)
    spare_macs = sum(point.macs for point in state.active_points) - min_macs
    layers = {point.name for point in state.active_points if point.has_weight} & errors.keys()

    def compute_benefit_per_mac(fallback: Fallback) -> float:
        cost = budget.compute_latency_cost(fallback.slowdown, initial_error - fallback.error)
        return (fallback.error - cost) / max(sum(point.macs for point in fallback.points), 1)

    fallbacks = sorted(fallbacks, key=compute_benefit_per_mac, reverse=True)  # MACs are limited.
    while True:  # Each accepted fallback increases the others' fraction of the remaining error.
        previous_count = len(reasons)
        for fallback in fallbacks:
            names = [point.name for point in fallback.points if point.name not in reasons]
            if not names or layers <= {*reasons, *names}:
                continue
            error = sum(errors[name].output_error for name in names)
            macs = sum(point.macs for point in fallback.points if point.name in names)
            is_cause = any(errors[n].equivalent_noise >= budget.min_equivalent_noise for n in names)
            is_cause |= error >= _DOMINANT_ERROR_FRACTION * remaining_error
            cost = budget.compute_latency_cost(fallback.slowdown, remaining_error - error)
            is_allowed = macs <= max(spare_macs, 0) or remaining_error > CATASTROPHIC_ERROR
            if is_cause and is_allowed and error >= cost:
                reasons |= dict.fromkeys(names, describe_error(error))
                remaining_error -= error
                spare_macs -= macs
        if len(reasons) == previous_count:
            return reasons
