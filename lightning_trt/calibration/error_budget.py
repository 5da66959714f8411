"""How much error a transform or float fallback must remove to justify its estimated latency."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from lightning_trt.planning.plan import Plan

# By chance, optimization reduces the error of an untrained deep network by a factor of up to 1.6.
SIGNIFICANT_ERROR_REDUCTION = 1.7


@dataclass(frozen=True)
class ErrorBudget:
    """Thresholds on squared errors, relative to the variance of the model's output."""

    # A model with at most this error is not optimized, unless it `has_outliers`.
    acceptable_error: float
    # Error reductions justify less and less latency as the remaining error approaches this.
    error_floor: float
    # The factor by which a transform must reduce its layer's error.
    min_error_reduction: float
    # The `PointError.equivalent_noise` from which a point may fall back to float.
    min_equivalent_noise: float
    # Adding a fraction x of the latency must remove the fraction `latency_weight * x` of the error.
    latency_weight: float
    # The limit of the selected error / the error of the most accurate selection.
    max_error_ratio: float = math.inf
    # Transforms reduce a model's error by this factor only if outliers cause the error.
    outlier_error_ratio: float = 4
    # Whether transforms are rejected unless they achieve `SIGNIFICANT_ERROR_REDUCTION`.
    requires_significant_reduction: bool = False
    # The fraction of the MACs that stays quantized, unless the error would be catastrophic.
    min_quantized_fraction: float = 0.86
    # The same for a model without outliers, whose error is spread over all its layers.
    min_quantized_fraction_without_outliers: float = 0.86

    @classmethod
    def from_plan(cls, plan: Plan, training: bool) -> ErrorBudget:
        if training:  # Each transform slows every step, and the weights adapt to small errors.
            return cls(0.1**2, 0.1**2, 3, 0.04**2, 3, outlier_error_ratio=math.inf)
        conv_macs = sum(point.macs for point in plan.points if point.kind.startswith("conv"))
        if 2 * conv_macs > sum(point.macs for point in plan.points):
            return cls(0.1**2, 0.05**2, 1.3, 0.03**2, 4, requires_significant_reduction=True)
        budget = cls(0.025**2, 0.003**2, 1.2, 0, 8, max_error_ratio=1.4)
        return replace(budget, min_quantized_fraction_without_outliers=0.9)

    def needs_optimization(self, error: float, min_error: float) -> bool:
        return error > self.acceptable_error or self.has_outliers(error, min_error)

    def has_outliers(self, error: float, min_error: float) -> bool:
        """Return whether outliers cause `error`, which transforms could reduce to `min_error`."""
        return error > self.outlier_error_ratio * min_error + self.error_floor

    def adjust_for_transforms(self, error: float, remaining_error: float) -> ErrorBudget | None:
        """Return the budget after transforms, or None if they reduce `error` too little.

        A network that amplifies all noise has no dominant layer, so it stays fully quantized.
        In any other network, only `latency_weight` then decides the float fallback.
        """
        if not self.requires_significant_reduction:
            return self
        is_significant = error > SIGNIFICANT_ERROR_REDUCTION * remaining_error
        return replace(self, min_equivalent_noise=0) if is_significant else None

    def compute_latency_cost(self, slowdown: float, remaining_error: float) -> float:
        """Return the error reduction that justifies adding the fraction `slowdown` of latency."""
        return self.latency_weight * slowdown * (remaining_error + self.error_floor)
