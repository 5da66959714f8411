"""Find a minimal set of layers whose float fallback keeps the user's metrics within a tolerance."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from itertools import chain

from lightning_trt.calibration.elimination import find_minimal_subset
from lightning_trt.callbacks import internals, trainers
from lightning_trt.callbacks.base import ControllerCallback, LoopOverride
from lightning_trt.callbacks.evaluation_runner import EvaluationRunner
from lightning_trt.callbacks.state_copy import copy_state
from lightning_trt.errors import LightningTRTError
from lightning_trt.messages import format_names
from lightning_trt.pipeline.ranking import TOLERANCE_REASON
from lightning_trt.report import formatting, metrics
from lightning_trt.report.metrics import MetricChange, Tolerance
from lightning_trt.simulation.state import QuantizationState

# After this many validations, the search only completes its current round.
_MAX_VALIDATION_COUNT = 16


class ToleranceSearch:
    """The constructor measures the float metrics, so that a wrong name fails before calibration."""

    def __init__(
        self, callback: ControllerCallback, runner: EvaluationRunner, tolerance: Tolerance
    ) -> None:
        self._callback = callback
        self._runner = runner
        self._tolerance = tolerance
        self._loader = runner.get_loader("val_dataloader")
        # Every validation starts from this copy, which the calibration loop does not modify.
        callbacks = trainers.list_callbacks(runner.trainer, object)
        self._template = copy_state(runner.model, callbacks, share_parameters=True)
        self._float_metrics: dict[str, float] = {}
        loops = [loop for loop in runner.implemented_loops if loop != "predict"]
        for loop in [loop for loop in loops if runner.supports_loader(loop, self._loader)] or loops:
            self._loop = loop
            loop_metrics = self._evaluate_metrics("float")
            if metrics.has_required_metrics(tolerance, loop_metrics):
                self._float_metrics = loop_metrics
                break
            self._float_metrics |= loop_metrics
        source = "the validation and test steps"
        metrics.check_required_metrics(tolerance, self._float_metrics, source)
        self._metric_info = callback.get_metric_info(runner.trainer)
        # The metric changes for each evaluated set of float quantization points.
        self._changes: dict[frozenset[str], list[MetricChange]] = {}

    def apply_float_fallback(self, groups: list[list[str]]) -> None:
        """Disable a minimal subset of the point `groups`. If all fail, keep the best and raise."""
        calibrated = self._callback.controller.run_state.state
        assert calibrated is not None
        try:
            is_sufficient = partial(self._is_within_tolerance, calibrated)
            names = list(chain(*find_minimal_subset(groups, is_sufficient, _MAX_VALIDATION_COUNT)))
        finally:
            self._callback.controller.replace_state(calibrated)
        state = _disable_points(calibrated, names)
        if not _has_quantized_layers(state):
            best = min(self._changes, key=lambda k: max(c.degradation for c in self._changes[k]))
            self._callback.controller.replace_state(_disable_points(calibrated, best))
            raise LightningTRTError(
                "Only the float model meets the tolerance. The closest quantized model, which is "
                f"kept, has {format_names(sorted(best)) or 'no additional layers'} in float: "
                f"{'; '.join(map(str, self._changes[best]))}. Increase `tolerance`, train with "
                "QATCallback, or remove QATCallback for an FP16 engine."
            )
        self._callback.controller.replace_state(state)
        total_macs = sum(point.macs for point in state.plan.points) or 1
        fraction = sum(point.macs for point in state.active_points) / total_macs
        trainers.get_ranks(self._runner.trainer).log_info(
            f"The tolerance holds with {format_names(names) or 'no additional layers'} in float, "
            f"and {formatting.format_percent(fraction)} of the multiply-accumulates quantized."
        )

    def _is_within_tolerance(self, calibrated: QuantizationState, groups: list[list[str]]) -> bool:
        names = frozenset(chain(*groups))
        if not _has_quantized_layers(state := _disable_points(calibrated, names)):
            return True
        if names not in self._changes:
            self._callback.controller.replace_state(state)
            values = self._float_metrics, self._evaluate_metrics("simulated")
            changes = metrics.pair_metrics(*values, self._tolerance, self._metric_info)
            self._changes[names] = [change for change in changes if change.tolerance is not None]
            trainers.get_ranks(self._runner.trainer).log_info(
                f"With {format_names(chain(*groups), 2) or 'no additional layers'} in float, "
                f"{'; '.join(map(str, self._changes[names]))}."
            )
        return not any(change.has_failed for change in self._changes[names])

    def _evaluate_metrics(self, run_on: str) -> dict[str, float]:
        trainer = self._runner.trainer
        override = LoopOverride(run_on, observes_metrics=run_on == "float")
        with (
            self._callback.override_loops(trainer, override),
            internals.isolate_rng(),
            self._callback.copy_model(trainer, self._runner.model, self._template) as model,
        ):
            runner = replace(self._runner, model=model)
            results = runner.run_loop(self._loop, self._loader, trainer.limit_val_batches or 1.0)
        return trainers.gather_metrics(trainer, results)


def _disable_points(state: QuantizationState, names: Iterable[str]) -> QuantizationState:
    """Return a copy of `state` in which the quantization points `names` are float."""
    result = state.to(state.device)
    result.set_plan(state.plan.disable_points(dict.fromkeys(names, TOLERANCE_REASON)))
    return result


def _has_quantized_layers(state: QuantizationState) -> bool:
    return any(point.has_weight for point in state.active_points)
