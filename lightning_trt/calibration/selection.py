"""Select among the searched candidates, and decide which attention stays quantized."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from lightning_trt.calibration import float_fallback
from lightning_trt.calibration.cost_model import CostModel
from lightning_trt.calibration.error_budget import ErrorBudget
from lightning_trt.calibration.search import Candidate, ReaderGroup
from lightning_trt.calibration.sensitivity import PointError
from lightning_trt.capture.operators import ATTENTION
from lightning_trt.planning.coupling import find_projections
from lightning_trt.quant.activations import ActivationQuantizer
from lightning_trt.simulation.state import QuantizationState

Choices = dict[ReaderGroup, Candidate]
Slowdowns = dict[Candidate, float]  # The fraction of the latency that each candidate adds.
# The factor by which an amax must beat the calibrated one: that one, the smaller, the larger ones.
_AMAX_MARGINS = 1, 1.2, 1.05
# Latency costs depend on the remaining error, which depends on the choices, so both are iterated.
_ITERATION_COUNT = 3
# `latency_weight` decays by this factor until the error is within `max_error_ratio`.
_LATENCY_WEIGHT_DECAY = 0.75
_MIN_LATENCY_WEIGHT = 1.0


@dataclass(frozen=True)
class Selection:
    choices: Choices
    # The reason for each attention point that falls back to float.
    float_attention: dict[str, str]
    # The layers' error without transforms, and whether it exceeds the budget.
    initial_error: float
    needs_optimization: bool
    # The budget for the subsequent float fallback.
    budget: ErrorBudget


def select_candidates(
    state: QuantizationState,
    groups: Sequence[ReaderGroup],
    cost_model: CostModel,
    budget: ErrorBudget,
    allow_float: bool,
) -> Selection:
    """Choose a candidate for each of `groups`. With `allow_float`, anticipate float fallback."""
    selector = _Selector(state, groups, cost_model, allow_float)
    baseline = selector.baseline
    error = sum(candidate.error for candidate in baseline.values())
    min_error = sum(min(c.error for c in (baseline[g], *g.transforms)) for g in baseline)
    # The error of a weight-only layer is not included in these sums.
    has_weight_only_points = any(not point.input_format for point in state.active_points)
    if not (budget.needs_optimization(error, min_error) or has_weight_only_points):
        choices, reasons = selector.choose_attention(baseline, budget, error)
        return Selection(_unify_amax(choices), reasons, error, False, budget)
    if not has_weight_only_points and not budget.has_outliers(error, min_error):
        fraction = budget.min_quantized_fraction_without_outliers
        budget = replace(budget, min_quantized_fraction=fraction)
    slowdowns = selector.estimate_slowdowns(budget.min_error_reduction)

    def select_at_weight(latency_weight: float) -> tuple[Selection, float]:
        """Return the selection for `latency_weight`, and its estimated final error."""
        trial = replace(budget, latency_weight=latency_weight)
        choices = selector.choose_transforms(slowdowns, trial)
        if adjusted := trial.adjust_for_transforms(_sum_errors(baseline), _sum_errors(choices)):
            trial = adjusted
        else:
            choices = baseline
        total_error = selector.estimate_final_error(choices, trial)
        choices, reasons = selector.choose_attention(choices, trial, total_error)
        selection = Selection(_unify_amax(choices), reasons, error, True, trial)
        return selection, selector.estimate_final_error(choices, trial)

    most_accurate, min_final_error = select_at_weight(_MIN_LATENCY_WEIGHT)
    latency_weight = budget.latency_weight
    while latency_weight > _MIN_LATENCY_WEIGHT:
        selection, final_error = select_at_weight(latency_weight)
        if not final_error > budget.max_error_ratio * min_final_error:
            return selection
        latency_weight *= _LATENCY_WEIGHT_DECAY
    return most_accurate


class _Selector:
    """Accepts the transforms and the attention whose error reduction exceeds their latency cost."""

    def __init__(
        self,
        state: QuantizationState,
        groups: Sequence[ReaderGroup],
        cost_model: CostModel,
        allow_float: bool,
    ) -> None:
        self._state = state
        self._cost_model = cost_model
        self._allow_float = allow_float
        self._attention = dict.fromkeys(p.name for p in state.active_points if p.kind == ATTENTION)
        self._best_amax = _unify_amax({group: group.amax_candidates[0] for group in groups})
        # The choices without transforms and without attention.
        self.baseline = {g: c for g, c in self._best_amax.items() if g.points[0].kind != ATTENTION}

    def estimate_slowdowns(self, min_error_reduction: float) -> dict[ReaderGroup, Slowdowns]:
        slowdowns = {group: {base: 0.0} for group, base in self.baseline.items()}
        for group, base in self.baseline.items():
            for c in (c for c in group.transforms if c.error * min_error_reduction < base.error):
                changes = _get_changes(group, c)
                slowdowns[group][c] = self._cost_model.estimate_slowdown(changes, self._attention)
        return slowdowns

    def choose_transforms(
        self, groups: dict[ReaderGroup, Slowdowns], budget: ErrorBudget
    ) -> Choices:
        error = 0.0
        for _ in range(_ITERATION_COUNT):
            choices = {group: _choose_candidate(x, budget, error) for group, x in groups.items()}
            error = self.estimate_final_error(choices, budget)
        return _unify_amax(choices)

    def estimate_final_error(self, choices: Choices, budget: ErrorBudget) -> float:
        """Return the error that remains after `choices` and the subsequent float fallback."""
        errors = _divide_errors(choices)
        reasons: dict[str, str] = {}
        if self._allow_float:
            base = dict(self._attention)
            for group, candidate in choices.items():
                base |= _get_changes(group, candidate)
            fallbacks = float_fallback.rank_fallbacks(self._state, errors, self._cost_model, base)
            reasons = float_fallback.choose_float_points(self._state, errors, fallbacks, budget)
        return sum(x.output_error for name, x in errors.items() if name not in reasons)

    def choose_attention(
        self, choices: Choices, budget: ErrorBudget, total_error: float
    ) -> tuple[Choices, dict[str, str]]:
        """Return `choices` plus the accepted attention, and a reason for each rejected point.

        The fused INT8 kernel writes the output projection's input, so that takes no transform.
        """
        groups_by_key = defaultdict(list)
        for group in self._best_amax:
            groups_by_key[group.points[0].key].append(group)
        reasons = dict.fromkeys(self._attention, "its error could not be measured")
        choices = dict(choices)
        for attention, projection in find_projections(self._cost_model.ops).items():
            operands = groups_by_key[attention]
            if not operands or not (readers := groups_by_key[projection]):
                continue
            fused = {group: self._best_amax[group] for group in (*operands, *readers)}
            error = sum(c.error for c in fused.values()) - sum(choices[g].error for g in readers)
            names = [point.name for group in operands for point in group.points]
            changes = dict.fromkeys(names) | _get_changes(readers[0], choices[readers[0]])
            slowdown = self._cost_model.estimate_slowdown(changes)
            if error <= budget.compute_latency_cost(slowdown, total_error):
                choices |= fused
                reasons = {name: reason for name, reason in reasons.items() if name not in names}
            else:
                reasons |= dict.fromkeys(names, float_fallback.describe_error(max(error, 0)))
        return choices, reasons


def _choose_candidate(slowdowns: Slowdowns, budget: ErrorBudget, error: float) -> Candidate:
    return min(slowdowns, key=lambda c: c.error + budget.compute_latency_cost(slowdowns[c], error))


def _unify_amax(choices: Choices) -> Choices:
    """Give the untransformed readers of each quantizer the amax with their lowest total error."""
    readers = defaultdict(list)
    for group in (group for group, candidate in choices.items() if not candidate.tier):
        readers[group.points[0].group].append(group)
    unified = dict(choices)
    for groups in readers.values():
        columns = zip(*(group.amax_candidates for group in groups), strict=True)
        errors = [sum(candidate.error for candidate in column) for column in columns]
        index = min(range(len(errors)), key=lambda i: errors[i] * _AMAX_MARGINS[min(i, 2)])
        unified |= {group: group.amax_candidates[index] for group in groups}
    return unified


def _get_changes(group: ReaderGroup, candidate: Candidate) -> dict[str, ActivationQuantizer | None]:
    return {point.name: candidate.quantizer for point in group.points}


def _divide_errors(choices: Choices) -> dict[str, PointError]:
    """Divide each group's error among its points. An error that is not finite counts as zero."""
    means = {g: c.error / len(g.points) for g, c in choices.items() if math.isfinite(c.error)}
    return {p.name: PointError(0, means.get(g, 0), 0, math.inf) for g in choices for p in g.points}


def _sum_errors(choices: Choices) -> float:
    return sum(candidate.error for candidate in choices.values() if math.isfinite(candidate.error))
