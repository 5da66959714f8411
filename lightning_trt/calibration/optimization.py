"""Select amax, transforms, GPTQ rounding and float fallback by their estimated output error.

Parameters are fitted on some samples and evaluated on held-out ones. A change that adds latency
must remove a larger fraction of the error than the fraction of the latency that it adds.
"""

from __future__ import annotations

from collections.abc import Sequence, Set
from dataclasses import dataclass, replace

from lightning_trt.calibration import channels, float_fallback, rounding, sensitivity
from lightning_trt.calibration.bias_correction import correct_biases
from lightning_trt.calibration.cost_model import CostModel, trace_flows
from lightning_trt.calibration.distillation import Distiller
from lightning_trt.calibration.error_budget import SIGNIFICANT_ERROR_REDUCTION, ErrorBudget
from lightning_trt.calibration.float_fallback import CATASTROPHIC_ERROR
from lightning_trt.calibration.search import search_candidates
from lightning_trt.calibration.selection import Choices, select_candidates
from lightning_trt.capture.calls import Call
from lightning_trt.capture.modules import Modules
from lightning_trt.quant.formats import Format
from lightning_trt.quant.observer import Observer
from lightning_trt.simulation import replay
from lightning_trt.simulation.state import QuantizationState

_MAX_HOLDOUT_SAMPLES = 32
_MAX_EVAL_BATCH_SIZE = 8
# The statistics of a smaller batch make the error of any network look catastrophic.
_MIN_RELIABLE_BATCH_SIZE = 4
# The factor by which a new state must reduce the error to replace one that is being trained.
_REPLACEMENT_RATIO = 2


@dataclass(frozen=True)
class OptimizationResult:
    """The estimated squared relative output error, before and after optimization."""

    initial_error: float = 0.0
    final_error: float = 0.0

    @property
    def is_improved(self) -> bool:
        """Whether the error fell significantly. It does not if the network amplifies all noise."""
        return self.initial_error > SIGNIFICANT_ERROR_REDUCTION * self.final_error

    @property
    def is_catastrophic(self) -> bool:
        return self.final_error > CATASTROPHIC_ERROR

    def should_replace(self, current_error: float) -> bool:
        return not current_error <= min(_REPLACEMENT_RATIO * self.final_error, CATASTROPHIC_ERROR)


def optimize_quantization(
    modules: Modules,
    state: QuantizationState,
    calls: Sequence[Call],
    search_amax: bool,
    allow_float: bool,
    training: bool = False,
    distiller: Distiller | None = None,
) -> OptimizationResult:
    """Optimize a calibrated `state` in place. `training=True` skips GPTQ and bias correction."""
    fit_calls, holdout_calls = split_calls(modules, calls, training)
    budget = ErrorBudget.from_plan(state.plan, training)
    statistics = channels.measure_channels(modules, state, fit_calls, training)
    groups = search_candidates(modules, state, statistics, holdout_calls, search_amax, training)
    flows = trace_flows(modules, holdout_calls)
    selection = select_candidates(state, groups, CostModel(state, flows), budget, allow_float)
    error = selection.initial_error
    if training and not selection.needs_optimization:  # The weights adapt to a small error.
        state.set_plan(state.plan.disable_points(selection.float_attention))
        return OptimizationResult(error, error)
    _apply_choices(state, selection.choices)
    state.set_plan(state.plan.disable_points(selection.float_attention))
    if not training:
        rounding.apply_gptq(state, statistics)
        correct_biases(modules, state, fit_calls[: len(holdout_calls)])

    def apply_fallback(state: QuantizationState, candidates: Set[str]) -> float:
        """Apply the worthwhile fallbacks among `candidates`, and return the remaining error."""
        errors = sensitivity.measure_errors(modules, state, holdout_calls, training)
        fallbacks = float_fallback.rank_fallbacks(state, errors, CostModel(state, flows))
        fallbacks = [x for x in fallbacks if {point.name for point in x.points} <= candidates]
        reasons = float_fallback.choose_float_points(state, errors, fallbacks, selection.budget)
        state.set_plan(float_fallback.apply_fallbacks(state.plan, errors, reasons))
        return sum(x.output_error for name, x in errors.items() if name not in reasons)

    student = state.to(state.device) if distiller else state
    formats = _list_formats(state)
    if allow_float and selection.needs_optimization:
        error = apply_fallback(state, {name for name, _ in formats})
    if distiller is not None:
        leaner = distiller.fit_state(modules, student, statistics, state.plan)
        student = leaner.copy_with_plan(state.plan)
        # Only the points that fell back in calibration may do so again, if they still need to.
        if changed := formats - _list_formats(state):
            apply_fallback(leaner, {name for name, _ in changed})
        alternatives = [leaner] if _list_formats(leaner) != _list_formats(state) else []
        best = distiller.finish_state(modules, state, student, alternatives, flows)
        vars(state).update(vars(best))
    if holdout_calls[0].batch_size < _MIN_RELIABLE_BATCH_SIZE:
        return OptimizationResult()
    return OptimizationResult(selection.initial_error, error)


def _list_formats(state: QuantizationState) -> set[tuple[str, Format | None]]:
    return {(point.name, point.weight_format) for point in state.active_points}


def split_calls(
    modules: Modules, calls: Sequence[Call], training: bool = False
) -> tuple[list[Call], list[Call]]:
    """Split `calls` into small batches for fitting and, evenly spaced, a held-out quarter."""
    sample_count = sum(call.batch_size for call in calls)
    # In training, BatchNorm needs larger batches for representative statistics.
    max_size = _MAX_HOLDOUT_SAMPLES if training else _MAX_EVAL_BATCH_SIZE
    size = max(1, min(max_size, sample_count // (2 if training else 4)))
    batches_by_target = []
    for path in dict.fromkeys(call.path for call in calls):
        unsplit = [call for call in calls if call.path == path]
        batches = [batch for call in unsplit for batch in call.split_batch(size)]
        # The first axis may not be a batch axis.
        batches_by_target.append(batches if replay.can_run_call(modules, batches[0]) else unsplit)
    count = max(1, min(sum(map(len, batches_by_target)) // 4, _MAX_HOLDOUT_SAMPLES // size))
    fit_calls: list[Call] = []
    holdout_calls: list[Call] = []
    for batches in batches_by_target:
        stride = max(2, len(batches) // count)
        selected = batches[stride - 1 :: stride][:count]
        fit_calls += [batch for batch in batches if batch not in selected]
        holdout_calls += selected or batches
    return fit_calls, holdout_calls


def _apply_choices(state: QuantizationState, choices: Choices) -> None:
    changes: dict[str, dict[str, str]] = {}
    quantizers = {}
    for readers, candidate in choices.items():
        if candidate.tier:
            name = f"{readers.points[0].name}:smoothed"
            quantizers[name] = replace(candidate.quantizer, observer=Observer(state.device))
            changes |= {point.name: {"group": name} for point in readers.points}
        else:
            quantizers[readers.points[0].group] = candidate.quantizer
    state.set_plan(state.plan.replace_points(changes), quantizers)
