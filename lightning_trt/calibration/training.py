"""Advance a quantization state through the schedule, one training batch at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from lightning_trt.calibration.calibrator import Calibrator
from lightning_trt.calibration.fine_tuning import is_mostly_trained
from lightning_trt.calibration.lsq import ScaleLearner
from lightning_trt.calibration.schedule import Phase, Schedule
from lightning_trt.capture.calls import Call
from lightning_trt.capture.samples import Samples
from lightning_trt.internals import BatchNorm
from lightning_trt.planning.plan import Plan
from lightning_trt.simulation.replay import WeightOverrides
from lightning_trt.simulation.sharded import create_training_simulation
from lightning_trt.simulation.simulation import Simulation
from lightning_trt.simulation.state import QuantizationState

# Fine-tuning calibrates again once the estimated error has grown by this factor and exceeds 10%.
_MAX_ERROR_GROWTH = 4
_NEGLIGIBLE_ERROR = 0.1**2


@dataclass
class TrainingProgress:
    """The resumable state of quantized training. `pipeline/storage.py` serializes it."""

    # The number of batches before the schedule began, and the number since.
    batch_offset: int
    batch_count: int = 0
    # The state that training steps use.
    state: QuantizationState | None = None
    # The unoptimized plan, if optimization improved it. Reoptimization starts from this.
    base_state: QuantizationState | None = None
    # Whether steps run in float, because even the optimized error is catastrophic.
    is_suspended: bool = False
    # The result of `ScaleLearner.to_dict`.
    lsq_state: dict[str, Any] | None = None
    # Whether the run began with trained weights and no training BatchNorm: see `fine_tuning.py`.
    is_fine_tuning: bool = False
    # In fine-tuning, the estimated output error of `state` when it was calibrated.
    calibration_error: float = 0.0


@dataclass(frozen=True)
class LoopInfo:
    """The properties of the training loop that quantized training depends on."""

    completed_batches: int
    # Infinite if the length of the run is unknown.
    total_batches: float
    # Whether evaluation uses an average of the trained weights.
    averages_weights: bool
    get_loss_scale: Callable[[], Tensor]


class QuantizedTraining:
    """Advances a `TrainingProgress` during one `fit`."""

    def __init__(self, calibrator: Calibrator, progress: TrainingProgress, loop: LoopInfo) -> None:
        self.calibrator = calibrator
        self.progress = progress
        self._loop = loop
        self._options = options = calibrator.options
        # Scales from a ranges file never change, and BatchNorm keeps training.
        self.uses_averaged_weights = loop.averages_weights and options.ranges is None
        self.schedule = Schedule(0, 0, 0, 0)
        if options.ranges is None:
            timing = options.start, options.calibration_batches, options.freeze
            total = loop.total_batches - progress.batch_offset
            self.schedule = Schedule.from_options(*timing, total)
        self._learner: ScaleLearner | None = None
        # Taken before the first step, since even one update can make weights look trained.
        self._is_trained_by_path: dict[str, bool] = {}
        if progress.state is None and options.ranges is None:
            self._is_trained_by_path = calibrator.classify_weights()
        if progress.state is not None:
            progress.state = calibrator.adapt_state(progress.state)
            calibrator.clear_duplicate_observers(progress.state)
            if progress.lsq_state and options.learn_scales:
                self._learner = ScaleLearner(progress.state, progress.lsq_state)
        self._simulation: Simulation | None = None
        self._plan: Plan | None = None
        self._simulation_context = ExitStack()
        self._frozen_norms_context = ExitStack()
        # The export targets' BatchNorms, and those that were in training mode at the last batch.
        self._norms: list[BatchNorm] = []
        self._training_norms: list[BatchNorm] = []

    @property
    def phase(self) -> Phase:
        progress = self.progress
        return "float" if progress.is_suspended else self.schedule.get_phase(progress.batch_count)

    @property
    def is_warming_up(self) -> bool:
        """Whether all completed batches precede calibration."""
        return self.progress.batch_count <= self.schedule.calibration_start

    @property
    def _tracks_scales(self) -> bool:
        """Whether scales follow the observed values."""
        return not (self._options.learn_scales or self.progress.is_fine_tuning)

    def start_batch(self, may_freeze_norms: bool) -> None:
        phase = self.phase
        if (state := self.progress.state) is None or phase == "float":
            self.pause_simulation()
            return
        simulation = self._simulation
        # A simulation binds its plan once, and calibration replaces the plan of a state in place.
        if simulation is None or simulation.state is not state or self._plan is not state.plan:
            simulation = self._start_simulation(state)
        self._training_norms = [norm for norm in self._norms if norm.training]
        is_due = phase == "train" and self.schedule.should_update(self.progress.batch_count + 1)
        updates_scales = (is_due or phase == "finalize") and self._tracks_scales
        simulation.observing = phase == "calibrate" or updates_scales
        simulation.quantizing = simulation.observing_uncalibrated = phase != "calibrate"
        if self._is_learning_scales():
            self._learner = self._learner or ScaleLearner(state)
            self._learner.start_batch()
        if phase in ("finalize", "frozen") and may_freeze_norms and self._options.ranges is None:
            self._frozen_norms_context = _set_training_mode(self._training_norms, training=False)

    def _start_simulation(self, state: QuantizationState) -> Simulation:
        self.pause_simulation()
        for quantizer in state.weight_quantizers.values():
            if quantizer.weight_checksum is not None:  # The first step changes the weight.
                quantizer.rounding_deltas = quantizer.weight_checksum = None
        modules = self.calibrator.modules
        self._simulation = create_training_simulation(modules, state)
        self._simulation.rounds_int8_weights = not self.progress.is_fine_tuning
        self._simulation_context.enter_context(self._simulation.apply_plan(modules, training=True))
        self._plan = state.plan
        self._norms = self._list_norms(state)
        return self._simulation

    def _list_norms(self, state: QuantizationState) -> list[BatchNorm]:
        submodules = self.calibrator.modules.get_subtrees(*state.plan.export_targets).values()
        return [module for module in submodules if isinstance(module, BatchNorm)]

    def finish_batch(self, calls: Sequence[Call], samples: Samples, observed: bool) -> None:
        """Count a batch and update the scales. `observed` is False if it ran without a plan."""
        self._frozen_norms_context.close()
        calibrator = self.calibrator
        schedule = self.schedule
        if self._simulation is not None:
            self._simulation.observing = self._simulation.observing_uncalibrated = False
        if self._learner is not None and self._is_learning_scales():
            self._learner.finish_batch(calibrator.ranks.reduce_mean, self._loop.get_loss_scale())
        state = self.progress.state
        phase = self.phase
        count = self.progress.batch_count = self.progress.batch_count + 1
        if state is not None and self._is_trained_by_path:
            self.progress.is_fine_tuning = is_mostly_trained(state.plan, self._is_trained_by_path)
            self._is_trained_by_path = {}
        if state is not None and count <= schedule.training_start:
            # Calibration's solution holds for the running statistics, which would then move.
            self.progress.is_fine_tuning &= not any(x.training for x in self._list_norms(state))
        if schedule.should_reoptimize(count) and self._needs_reoptimization(calls):
            assert self.progress.base_state is not None
            state = calibrator.adapt_state(self.progress.base_state)
            calibrator.observe_calls(state, calls, batch_statistics=True)
            state = self._optimize_state(state, calls)
        elif state is None or phase == "float":
            return
        else:
            if not observed:
                calibrator.observe_calls(state, calls, batch_statistics=True)
            start = schedule.training_start
            if count == start or (count > start and not state.active_points):
                is_fine_tuning = self.progress.is_fine_tuning
                state = self._optimize_state(
                    state, samples.training_calls if is_fine_tuning else calls
                )
            elif observed and schedule.should_update(count):
                updates_all = phase == "train" and self._tracks_scales
                if updates_all or len(state.active_points) < len(state.plan.quantized_points):
                    decay = updates_all and schedule.should_decay(count)
                    calibrator.update_scales(state, only_missing=not updates_all, decay=decay)
        if self.progress.is_suspended or self.progress.is_fine_tuning:
            return
        if count == schedule.finalization_start:
            self._learner = None
            # BatchNorm is frozen from here on, so the eval-mode model is the one that trains.
            calibrator.refit_scales(state, calls)
        elif count == schedule.freeze_start and not self._options.learn_scales:
            calibrator.update_scales(state, only_increase=True)

    def _needs_reoptimization(self, calls: Sequence[Call]) -> bool:
        progress = self.progress
        if progress.base_state is None or progress.state is None or not progress.is_fine_tuning:
            return progress.base_state is not None
        limit = max(_MAX_ERROR_GROWTH * progress.calibration_error, _NEGLIGIBLE_ERROR)
        return not self.calibrator.measure_training_error(progress.state, calls, False) <= limit

    def _optimize_state(self, state: QuantizationState, calls: Sequence[Call]) -> QuantizationState:
        """Calibrate and optimize `state`, and return the state that training continues with."""
        progress = self.progress
        base_state = QuantizationState(state.plan, state.device)
        self.calibrator.update_scales(state)
        training = not progress.is_fine_tuning
        state, result = self.calibrator.optimize_state(state, calls, training)
        if progress.base_state and progress.state and not progress.is_suspended:
            # The network has adapted to its current transforms, and may depend on them.
            current_error = self.calibrator.measure_training_error(progress.state, calls, training)
            if not result.should_replace(current_error):
                return progress.state
        elif result.is_improved or (progress.is_fine_tuning and not result.is_catastrophic):
            progress.base_state = base_state
        # Rounding the weights afterwards cannot repair this much error, so training has to.
        progress.is_fine_tuning &= not result.is_catastrophic
        if progress.is_fine_tuning:
            progress.calibration_error = result.final_error
            state = self.calibrator.prepare_fine_tuning(state, calls)
        # Rounding noise that exceeds the signal would destroy the trained weights.
        may_suspend = progress.base_state is not None and self._options.sensitivity
        progress.is_suspended = may_suspend and result.is_catastrophic
        progress.state = base_state if progress.is_suspended else state
        self._learner = self._plan = None
        return progress.state

    def create_evaluation_state(
        self,
        calls: Sequence[Call],
        weights: WeightOverrides,
        final: bool,
        rename: Callable[[str], str] | None = None,
    ) -> QuantizationState:
        """Return a state for the eval-mode model with `weights`. `rename` maps paths to a copy."""
        progress = self.progress

        def copy_state(state: QuantizationState) -> QuantizationState:
            return self.calibrator.adapt_state(state.to(state.device, rename or str))

        assert progress.state is not None
        state = copy_state(progress.state)
        calls = [replace(call, path=rename(call.path)) for call in calls] if rename else calls
        if self.progress.is_suspended or (final and not state.active_points):
            return self.calibrator.recalibrate_state(state, calls, weights)
        self.calibrator.update_scales(state, only_missing=True)
        needs_refit = self.progress.batch_count < self.schedule.finalization_start
        if rename or ((needs_refit or self.uses_averaged_weights) and not progress.is_fine_tuning):
            with _set_training_mode(self._training_norms, True):  # Validation has set eval mode.
                self.calibrator.refit_scales(state, calls, weights)
        if not progress.is_fine_tuning or progress.base_state is None:
            return state
        is_last = final or progress.batch_offset + progress.batch_count >= self._loop.total_batches
        base_state = copy_state(progress.base_state) if is_last else None
        return self.calibrator.finalize_fine_tuning(state, calls, weights, base_state)

    def update_progress(self) -> None:
        """Update `progress` so that all ranks can resume from rank 0's copy."""
        if (state := self.progress.state) is not None:
            self.calibrator.merge_observers(state)
            self.calibrator.clear_duplicate_observers(state)
        self.progress.lsq_state = self._learner.to_dict() if self._learner else None

    def pause_simulation(self) -> None:
        """Remove the simulation from the model until the next batch."""
        self._frozen_norms_context.close()
        self._simulation_context.close()
        self._simulation = None

    def _is_learning_scales(self) -> bool:
        state = self.progress.state
        if not (state and self._options.learn_scales and self.phase in ("train", "finalize")):
            return False
        return any(map(state.get_input_quantizer, state.active_points))


def _set_training_mode(norms: list[BatchNorm], training: bool) -> ExitStack:
    """Set the `training` flag of `norms` until the result is closed."""
    stack = ExitStack()
    for norm in norms:
        stack.callback(vars(norm).update, training=norm.training)
        vars(norm).update(training=training)
    return stack
