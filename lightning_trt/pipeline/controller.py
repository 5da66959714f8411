"""The controller, which owns a run's recorded calls, samples, plan, quantizers and phase."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from copy import copy
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from lightning_trt.calibration.calibrator import Calibrator
from lightning_trt.calibration.distributed import run_unsharded
from lightning_trt.calibration.options import QuantizationOptions
from lightning_trt.calibration.ranks import Ranks
from lightning_trt.calibration.training import LoopInfo, QuantizedTraining, TrainingProgress
from lightning_trt.capture.calls import Call
from lightning_trt.capture.modules import Modules, get_module_device
from lightning_trt.capture.recorder import Recorder
from lightning_trt.capture.samples import Samples
from lightning_trt.capture.sharding import is_sharded
from lightning_trt.capture.structural_copies import find_structural_copies, make_path_mapper
from lightning_trt.errors import LightningTRTError
from lightning_trt.messages import describe_exception, log
from lightning_trt.pipeline import evaluation, summary
from lightning_trt.pipeline.calibration_loop import CalibrationLoop, CalibrationSettings
from lightning_trt.pipeline.step_recorder import StepKind, StepRecorder
from lightning_trt.pipeline.storage import RunState
from lightning_trt.pipeline.validation_history import ValidationHistory
from lightning_trt.simulation import call_statistics
from lightning_trt.simulation.call_statistics import Statistics
from lightning_trt.simulation.simulation import Simulation
from lightning_trt.simulation.state import QuantizationState

NO_RANGES_MESSAGE = (
    "QATCallback has no ranges yet. Run `trainer.fit` or `QATCallback.calibrate` first, or pass "
    "the `ckpt_path` of a quantized run; `load_from_checkpoint` restores only the weights."
)
_INHERITED_RANGES_MESSAGE = (
    "This is not the model that the ranges were made for, so they are adjusted to it. To use the "
    "ranges that a checkpoint was trained with, pass it as `ckpt_path`."
)
# After this many consecutive training steps that call no export target, the run fails.
_MAX_STEPS_WITHOUT_TARGET = 16


class Controller:
    """Records the steps of one model, and quantizes the model if `options` is given.

    A driver calls `attach_model`, brackets each step with `start_step` and `finish_step`, and calls
    `detach_model`, which removes all patches. Each is idempotent, so two drivers can share one.
    """

    def __init__(
        self, options: QuantizationOptions | None = None, run_state: RunState | None = None
    ) -> None:
        self.options = options
        self.run_state = run_state or RunState()
        self.samples = Samples()
        self.training: QuantizedTraining | None = None
        self.ranks = Ranks()
        self._requested_paths: tuple[str, ...] = ()
        self._model: weakref.ref[nn.Module] | None = None
        self._modules: Modules | None = None
        # Whether the ranges were calibrated on another model instance, or loaded from a checkpoint.
        self._is_inherited = self._is_restored = False
        self._step_recorder: StepRecorder | None = None
        self._calibration_settings = CalibrationSettings()
        self._calibration: CalibrationLoop | None = None
        # The batch statistics of the epoch in which the loaded checkpoint was saved.
        self._batch_statistics: dict[str, Any] | None = None
        self._simulation_stack = ExitStack()
        self._steps_without_target = 0
        self._is_summary_logged = False

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the options and the ranges, but none of the user's samples."""
        stored = self.run_state.to_dict(resumable=True)
        return _load_controller, (self.options, stored)

    def attach_model(self, model: nn.Module, ranks: Ranks, paths: Sequence[str]) -> Controller:
        """Return the controller of `model`, a new one for another model. `paths` is `module=`."""
        if self._model is not None and not self.is_attached_to(model):
            call_log = copy(self.run_state.call_log)
            other = Controller(self.options, RunState(call_log=call_log))
            if self.options is not None:
                other.run_state = replace(self.run_state, call_log=call_log, progress=None)
                other.run_state.validations = ValidationHistory()
                other.samples = self.samples
                other._is_inherited = True
            return other.attach_model(model, ranks, paths)
        self._model = weakref.ref(model)
        self.ranks = ranks
        self._requested_paths = tuple(paths)
        return self

    def is_attached_to(self, model: nn.Module) -> bool:
        return self._model is not None and self._model() is model

    def detach_model(self) -> None:
        self._stop_recording()
        self.stop_simulation()
        if self.training is not None:
            self.training.pause_simulation()
        self.samples.release_batches()
        if self._calibration is not None:
            self._calibration.close()
        self.training = self._modules = self._calibration = self._step_recorder = None
        self._is_restored = self._is_summary_logged = False

    @property
    def modules(self) -> Modules:
        """The model's modules. They are indexed on first use, since hooks may create some."""
        if self._modules is None:
            model = self._model() if self._model else None
            assert model is not None
            self._modules = Modules(model)
        return self._modules

    @property
    def requested_targets(self) -> tuple[str, ...]:
        """The export targets that the `module` argument names."""
        return self.modules.resolve_paths(self._requested_paths, "module")

    @property
    def step_recorder(self) -> StepRecorder:
        if self._step_recorder is None:
            self._step_recorder = StepRecorder(self.modules, self.requested_targets)
        return self._step_recorder

    @property
    def calibration(self) -> CalibrationLoop:
        if self._calibration is None:
            calibrator = self._create_calibrator(self.ranks)
            self._calibration = CalibrationLoop(calibrator, self._calibration_settings)
        return self._calibration

    @run_unsharded
    def measure_statistics(self) -> Statistics:
        """Return the statistics of the samples under the current weights, else the stored ones."""
        run_state = self.run_state
        targets = self.requested_targets or run_state.export_targets or ()
        calls = self.get_example_calls(*(target for target in targets if target in self.modules))
        simulation = None
        if calls and (state := run_state.state) and state.plan.export_targets == targets:
            simulation = Simulation(state.to(get_module_device(self.modules.model)))
        try:
            measured = call_statistics.measure_statistics(self.modules, calls, simulation)
            if measured.abs_max_ranges:
                run_state.statistics = measured
        finally:
            run_state.redact_unread_arguments(self.modules, calls)
        return run_state.statistics

    def get_example_calls(self, *paths: str) -> list[Call]:
        """Return a few real calls of each module in `paths`, or else of a structural copy of it."""
        calls = []
        for path in paths:
            sources = (path, *find_structural_copies(self.modules, path))
            examples = next(filter(None, map(self.samples.get_examples, sources)), [])
            calls += [replace(call, path=path) for call in examples]
        return calls

    def start_fit(self, is_continuation: bool) -> None:
        """Discard earlier runs, unless this one continues the last or resumes a checkpoint."""
        if not self._is_restored and (self._is_inherited or not is_continuation):
            self._reset_run()
        self._is_inherited = False
        self.run_state.calibrated_for = None

    def start_calibration(self, settings: CalibrationSettings) -> None:
        self._reset_run()
        self.run_state.validations.clear_training()
        self._calibration_settings = settings

    def _reset_run(self) -> None:
        """Discard all recorded calls, samples and ranges."""
        self.run_state = RunState(validations=self.run_state.validations)
        self.samples = Samples()
        self._is_inherited = False

    def start_training(self, loop: LoopInfo) -> None:
        if self.training is not None:
            return
        run_state = self.run_state
        if run_state.progress is None:
            run_state.validations.start_training()
        progress = run_state.progress or TrainingProgress(loop.completed_batches)
        run_state.progress = progress
        run_state.trained_targets = progress.state.plan.export_targets if progress.state else None
        statistics = self._batch_statistics
        if self._is_restored and statistics and not self.samples.has_batches(training=True):
            self.samples.load_statistics(statistics)
        calibrator = self._create_calibrator(self.ranks)
        # The steps may train a structural copy of the requested target.
        if self.step_recorder.discovery.candidate_paths != self.requested_targets:
            calibrator = replace(calibrator, named_targets=())
        self.training = QuantizedTraining(calibrator, progress, loop)

    def start_validation(self) -> None:
        """Replace the training ranges by ranges for the model in eval mode."""
        if self.training is not None:
            self.training.pause_simulation()
            evaluation.update_evaluation_state(self.training, self.run_state, self.samples)
        if self.run_state.state is not None:
            self.start_simulation()

    def finish_training(self) -> None:
        """Compute the final ranges."""
        self._stop_recording()
        self.modules.rebuild_index()  # Lightning has replaced each SyncBatchNorm by a BatchNorm.
        self._merge_call_logs()
        if (training := self.training) is None:
            return
        training.pause_simulation()
        training.update_progress()
        evaluation.update_evaluation_state(training, self.run_state, self.samples, final=True)
        if self.run_state.state is None:
            raise self.create_no_target_error()
        self.training = None
        self._log_summary(self.run_state.state)

    def abort_training(self) -> None:
        """Compute usable ranges after a failure, without the other ranks, which may have exited."""
        if (training := self.training) is not None:
            training.pause_simulation()
            training.calibrator = replace(training.calibrator, ranks=Ranks())
            training.update_progress()
            if is_sharded(self.modules):
                evaluation.copy_training_state(training, self.run_state)
            else:
                evaluation.try_update_evaluation_state(training, self.run_state, self.samples)

    def finish_calibration(self) -> None:
        if self.calibration.state is None:
            raise self.create_no_target_error()
        self._merge_call_logs()
        self.run_state.state = state = self.calibration.compute_state(self.samples.training_calls)
        self.calibration.close()
        self._log_summary(state)

    def start_calibration_step(self, batch_index: int) -> None:
        self.calibration.start_step(batch_index)
        self.start_step("calibration")

    def start_step(self, step: StepKind, is_first: bool = False, can_freeze: bool = True) -> None:
        """Start recording a step. Evaluation steps do not change any range.

        For training, `is_first` marks the start of an epoch; `can_freeze` lets BatchNorms freeze.
        """
        if self.step_recorder.step is not None:
            return
        if step == "training" and is_first:
            # A run that resumes between epochs then keeps the same calls as an uninterrupted one.
            self.samples.clear_training_batches()
        if step == "training" and self.training is not None:
            self.training.start_batch(can_freeze)
        self.step_recorder.start_step(step, self.run_state)

    def finish_step(self) -> None:
        run_state = self.run_state
        step = self.step_recorder.step
        recorder = self.step_recorder.recorder
        previous_targets = run_state.evaluated_targets
        calls = self.step_recorder.finish_step(run_state)
        if calls and (step != "calibration" or self.calibration.is_observing):
            self.samples.sample_batch(calls, training=step != "validation")
        if (targets := run_state.evaluated_targets) != previous_targets:
            run_state.state = run_state.state_batch_count = None
            self.ranks.log_info(summary.describe_export_targets(run_state.trained_targets, targets))
            if step == "validation":
                self.start_validation()
        if recorder is None:
            return
        if step == "training":
            self._finish_training_step(recorder, calls)
        elif step == "calibration":
            self.calibration.finish_step(calls)
            if not self.calibration.state and (state := self._create_state(recorder, calls)):
                self.calibration.start_observing(state, calls)

    def resolve_targets(self) -> tuple[tuple[str, ...], QuantizationState | None] | None:
        """Return the export targets and their ranges, or None until a call determines them."""
        run_state = self.run_state
        requested = self.requested_targets
        if self.options is None:
            targets = requested or run_state.export_targets
            return (targets, None) if targets and all(t in self.modules for t in targets) else None
        if (state := run_state.state) is None:
            if self.options.ranges is None:
                raise LightningTRTError(NO_RANGES_MESSAGE)
            return None
        calibrator = self._create_calibrator(Ranks())
        if map_path := make_path_mapper(self.modules, state.plan.export_targets, requested):
            run_state.state = state = calibrator.adapt_state(state.to(state.device, map_path))
            run_state.evaluated_targets = requested
            run_state.statistics = run_state.statistics.map_paths(map_path)
            if calls := self.get_example_calls(*requested):
                calibrator.refit_scales(state, calls)
        state = calibrator.adapt_state(state)
        if self._is_inherited and self.options.ranges is None:
            self.ranks.log_info(_INHERITED_RANGES_MESSAGE)
            calibrator.refit_scales(state, self._collect_calls(state.plan.export_targets))
            run_state.state = state
            self._is_inherited = False
        if not state.active_points:
            raise LightningTRTError(
                "No layer is left quantized. Check `module`, `exclude` and `ranges`, or remove "
                "QATCallback for an FP16 engine."
            )
        return state.plan.export_targets, state

    def call_when_targets_known(self, listener: Callable[[], None]) -> None:
        """Call `listener` now, or during the next step once the export targets are determined."""
        if not self.step_recorder.discovery_listeners and self.resolve_targets() is not None:
            listener()
        else:
            self.step_recorder.call_on_discovery(self.set_targets, listener)

    def call_before_target_runs(self, listener: Callable[[], None]) -> None:
        """Call `listener` just before an export target next runs, or else before the next step."""
        if self.step_recorder.discovery_listeners or (resolved := self.resolve_targets()) is None:
            self.step_recorder.call_on_discovery(self.set_targets, listener)
        else:
            self.step_recorder.call_before_forward(resolved[0], listener)

    def set_targets(self, targets: tuple[str, ...] | None, calls: Sequence[Call]) -> None:
        """Set the export `targets`, and plan them from `calls` with the `ranges` file, if any."""
        self.run_state.trained_targets = targets
        if self.options is not None:
            # Ranks may reach this at different times; the file gives all of them the same ranges.
            self.run_state.state = self._create_calibrator(Ranks()).create_state(targets, calls, [])
            self._log_summary(self.run_state.state)

    def start_simulation(self) -> None:
        """Quantize the model's calls until `stop_simulation`."""
        resolved = self.resolve_targets()
        assert resolved is not None and resolved[1] is not None
        self.stop_simulation()
        self._simulation_stack.enter_context(Simulation(resolved[1]).apply_plan(self.modules))

    def stop_simulation(self) -> None:
        self._simulation_stack.close()

    def state_dict(self, resumable: bool, weights: Mapping[str, Tensor] | None) -> dict[str, Any]:
        """Return the entry for a checkpoint of `weights`. In training, all ranks must call this."""
        run_state = self.run_state
        if self.training is not None:
            self._merge_call_logs()
            evaluation.try_update_evaluation_state(self.training, run_state, self.samples, weights)
            if resumable:
                self.training.update_progress()
        if self._model is not None and self._model() is not None:
            try:
                self.measure_statistics()
            except Exception as error:  # The weights and ranges must be saved in any case.
                cause = describe_exception(error)
                log.warning("The checkpoint keeps earlier statistics (%s).", cause)
        samples = run_state.redact_samples(self.samples.dump_statistics()) if resumable else None
        return {**run_state.to_dict(resumable), "samples": samples}

    def load_state_dict(self, stored: dict[str, Any] | None) -> None:
        """Restore a checkpoint's entry, which is None for a float checkpoint."""
        loaded = RunState() if stored is None else RunState.from_dict(stored)
        loaded.trained_targets = loaded.trained_targets or self.run_state.trained_targets
        if loaded.state is None:
            loaded.evaluated_targets = loaded.evaluated_targets or self.run_state.evaluated_targets
        loaded.call_log.merge_entries(self.run_state.call_log.dump_entries())
        self._batch_statistics = stored and stored.get("samples")
        if self.options is None or self.options.ranges is not None:
            loaded.state = loaded.state_batch_count = None
        self._stop_recording()
        if self.training is not None:
            self.training.pause_simulation()
        self.run_state = loaded
        self.training = None
        self._is_inherited = False
        self._is_restored = True

    def replace_state(self, state: QuantizationState) -> None:
        """Use `state` for evaluation and export."""
        self.run_state.state = state

    def set_calibrated_weights(self, digest: str | None) -> None:
        """Record the hash of the checkpoint or weights that the ranges were calibrated for."""
        self.run_state.calibrated_for = digest

    def clear_inherited_flag(self) -> None:
        """Declare that the model has the weights that the ranges were calibrated for."""
        self._is_inherited = False

    def create_no_target_error(self) -> LightningTRTError:
        paths = list(self.requested_targets)
        subject = f"none of `module={paths}` with" if paths else "no module that runs"
        return LightningTRTError(
            f"The steps of {type(self.modules.model).__name__} call {subject} a convolution or a "
            "linear layer, so there is nothing to deploy. Name a module whose `forward` they "
            "call, outside `torch.func`, with `module=`."
        )

    def _create_calibrator(self, ranks: Ranks) -> Calibrator:
        assert self.options is not None
        return Calibrator(self.modules, self.options, self.requested_targets, ranks)

    def _collect_calls(self, targets: Sequence[str]) -> list[Call]:
        """Return all sampled calls of `targets`, preferring those from training."""
        map_path = make_path_mapper(self.modules, self.run_state.trained_targets, targets) or str
        calls = self.samples.training_calls
        mapped = [replace(call, path=map_path(call.path)) for call in calls]
        return [c for c in mapped if c.path in targets] or self.samples.evaluation_calls or calls

    def _merge_call_logs(self) -> None:
        if self.ranks.world_size > 1:
            for entries in self.ranks.gather_objects(self.run_state.call_log.dump_entries()):
                self.run_state.call_log.merge_entries(entries)

    def _create_state(self, recorder: Recorder, calls: Sequence[Call]) -> QuantizationState | None:
        calibrator = self._create_calibrator(self.ranks)
        state = calibrator.create_state(recorder.export_targets, calls, recorder.flows)
        targets = state.plan.export_targets if state else None
        recorder.export_targets = self.run_state.trained_targets = targets
        recorder.flows = []
        return state

    def _finish_training_step(self, recorder: Recorder, calls: Sequence[Call]) -> None:
        has_target = recorder.export_targets or self.run_state.evaluated_targets
        self._steps_without_target = 0 if has_target else self._steps_without_target + 1
        if self._steps_without_target >= _MAX_STEPS_WITHOUT_TARGET:
            raise self.create_no_target_error()
        if self.training is None:
            return
        progress = self.training.progress
        was_planned = progress.state is not None
        was_suspended = progress.is_suspended
        progress.state = progress.state or self._create_state(recorder, calls)
        self.training.finish_batch(calls, self.samples, observed=was_planned)
        if progress.is_suspended and not was_suspended:
            self.ranks.log_info(summary.FLOAT_TRAINING_MESSAGE)
        self._log_summary(progress.state)

    def _log_summary(self, state: QuantizationState | None) -> None:
        if not self._is_summary_logged and state is not None and state.active_points:
            self.ranks.log_info(summary.summarize_quantization(self.modules, state))
            self._is_summary_logged = True

    def _stop_recording(self) -> None:
        if self._step_recorder is not None:
            self._step_recorder.close()


def _load_controller(options: Any, stored: dict[str, Any]) -> Controller:
    return Controller(options, RunState.from_dict(stored))
