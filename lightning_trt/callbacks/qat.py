"""Quantization-aware training, and calibration without training."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from lightning_trt import arguments
from lightning_trt.artifact import export_store
from lightning_trt.calibration.options import QuantizationOptions
from lightning_trt.callbacks import checkpoints, internals, loggers, trainers
from lightning_trt.callbacks.base import (
    ControllerCallback,
    LoopOverride,
    get_calibration_settings,
    get_loop_override,
    resolve_run_on,
)
from lightning_trt.callbacks.checkpoints import get_controller
from lightning_trt.callbacks.evaluation_runner import EvaluationRunner, check_repeatable
from lightning_trt.callbacks.internals import LightningModule, Trainer
from lightning_trt.callbacks.metric_observer import describe_validation
from lightning_trt.callbacks.tolerance_search import ToleranceSearch
from lightning_trt.capture.patching import Patches
from lightning_trt.errors import LightningTRTError
from lightning_trt.pipeline import ranking
from lightning_trt.pipeline.calibration_loop import CalibrationSettings
from lightning_trt.pipeline.controller import NO_RANGES_MESSAGE, Controller
from lightning_trt.simulation import ranges_file


class QATCallback(ControllerCallback):
    """Train with TensorRT's INT8 arithmetic, without changing the model.

    The first step determines the export targets and their quantization points. The next few
    calibrate the ranges; after that, training, validation and test run quantized. The ranges are
    stored in this callback and in checkpoints. Outside a Trainer run the module runs in float.

    Args:
        module: Path or paths of the modules to export, such as ``"net.backbone"``. Optional.
        exclude: Wildcard patterns of module paths that stay in float, with their submodules.
        start: Float training before calibration: batches (int) or a fraction of the run (float).
        calibration_batches: The number of calibration batches: 16, or fewer in a short run.
        freeze: When ranges and BatchNorm statistics are frozen, in batches or as a fraction.
        calibration: How each amax is chosen: ``"auto"`` by the error at the model's output, or
            ``"mse"``, ``"max"``, ``"percentile"`` or ``"entropy"`` from the tensor alone.
        sensitivity: Whether the layers that cause the most error may stay in float.
        learn_scales: Whether scales are trained (LSQ) instead of observed, after calibration.
        ranges: A file from `save_ranges` or another tool, which replaces calibration.
        formats: ``"int8"``, ``"fp8"``, ``"int8-weights"`` or ``"int4-weights"``, or a dict from
            patterns to these, in which later entries take precedence. Unmatched layers are INT8,
            or float if the dict has FP8 and no INT8 format, since mixing the two needs SM 10.0.

    Example::

        trainer = Trainer(max_epochs=3, callbacks=[QATCallback(), TRTExportCallback("export")])
        trainer.fit(model, datamodule)
    """

    def __init__(
        self,
        module: str | list[str] | None = None,
        exclude: str | list[str] | None = None,
        start: int | float = 0,
        calibration_batches: int | None = None,
        freeze: int | float = 1.0,
        calibration: str = "auto",
        sensitivity: bool = True,
        learn_scales: bool = False,
        ranges: str | os.PathLike | None = None,
        formats: str | dict[str, str] = "int8",
    ) -> None:
        schedule = start, calibration_batches, freeze
        self.options = QuantizationOptions(
            exclude, *schedule, calibration, sensitivity, learn_scales, ranges, formats
        )
        super().__init__(Controller(self.options), module)
        self._patches = Patches()
        self._warm_up_stack = ExitStack()
        # For a `tolerance`: groups of quantization points, in the order of their float fallback.
        self._ranked_groups: list[list[str]] | None = None

    @property
    def settings(self) -> dict[str, Any]:
        return super().settings | self.options.settings

    def calibrate(
        self,
        trainer: Trainer,
        model: LightningModule,
        dataloaders: Any = None,
        datamodule: Any = None,
        ckpt_path: str | os.PathLike | None = None,
        tolerance: float | dict[str, float] | None = None,
        distillation_steps: int = 0,
    ) -> None:
        """Calibrate and freeze the ranges without training. About 128 samples are enough.

        The data (of a datamodule: the first batches of its training loader) is passed to the
        module's validation step, else its test step, else its predict step. No metrics are logged.

        Args:
            ckpt_path: A checkpoint to load into `model` first. A later test or export of this
                checkpoint then uses the new ranges.
            tolerance: The maximum degradation from float of each named metric, such as
                ``{"val_acc": 0.005}``, or one number for all. A minimal set of layers falls back
                to float to meet it. The search runs up to about twenty validations, on
                `dataloaders` or else the validation loader.
            distillation_steps: The number of batches on which the ranges and the rounding are then
                trained against the float model, such as 300. No labels are needed, and the weights
                do not change. A shorter loader is repeated.
        """
        limits = arguments.parse_tolerance(tolerance)
        self.options.check_distillation_steps(distillation_steps)
        runner = EvaluationRunner.from_arguments(trainer, model, dataloaders, datamodule)
        if limits is not None:
            check_repeatable(dataloaders, "tolerance")
        with self.override_loops(trainer, LoopOverride("float")):
            digest = None
            if ckpt_path is not None:
                self.attach_controller(trainer, runner.model)
                digest = checkpoints.hash_checkpoint(
                    checkpoints.load_weights(trainer, runner.model, ckpt_path)[1]
                )
            search = None if limits is None else ToleranceSearch(self, runner, limits)
        self._ranked_groups = None if search is None else []
        loader = runner.get_loader("train_dataloader")
        batch_count = self.options.calibration_batches or runner.count_calibration_batches(loader)
        settings = CalibrationSettings(batch_count, distillation_steps)
        with self.override_loops(trainer, LoopOverride("float", calibration=settings)):
            runner.run_calibration(loader, settings.total_batch_count)
        digest = digest or checkpoints.hash_checkpoint({"state_dict": runner.model.state_dict()})
        self.controller.set_calibrated_weights(digest)
        if search is not None:
            search.apply_float_fallback(self._ranked_groups or [])

    def save_ranges(self, path: str | os.PathLike) -> None:
        """Write the ranges as JSON, keyed by module path, for `QATCallback(ranges=path)`."""
        if (state := self.controller.run_state.state) is None:
            raise LightningTRTError(NO_RANGES_MESSAGE)
        if "://" in os.fspath(path):
            raise ValueError(f"{os.fspath(path)!r} is not a local path. Save locally, then copy.")
        file = arguments.expand_path(path)
        content = ranges_file.serialize_ranges(state).encode()
        export_store.write_file(file.parent, file.name, content)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_fit_start(trainer, pl_module)

        def start_validation(original: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            self.on_train_epoch_end(trainer, pl_module)
            get_controller(trainer).start_validation()
            return result

        # The module's hook runs after those of all callbacks, which may load averaged weights.
        self._patches.add(pl_module, start_validation, "on_validation_epoch_start")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        get_controller(trainer).start_training(trainers.describe_loop(trainer))

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        training = get_controller(trainer).training
        if training and training.progress.batch_count == training.schedule.calibration_start:
            # Float training ends here, in this run or in the checkpoint that it resumes.
            self._warm_up_stack.close()
            internals.reset_best_scores(trainer, keep_files=not training.progress.batch_count)
            trainers.reset_plateau_schedulers(trainer)
        super().on_train_batch_start(trainer, pl_module, batch, batch_idx)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Keep the scores of a float warm-up from affecting ModelCheckpoint and EarlyStopping."""
        training = get_controller(trainer).training
        if training and training.is_warming_up:
            internals.reset_best_scores(trainer)
            self._warm_up_stack.enter_context(trainers.disable_stopping_thresholds(trainer))

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        controller = get_controller(trainer)
        stage = trainers.get_stage(trainer)
        has_ranges = controller.run_state.state or self.options.ranges
        if settings := get_calibration_settings(trainer):
            loggers.log_settings(trainer, type(self).__name__, self.settings)
            controller.start_calibration(settings)
        elif stage == "validate" and not self.loop_override and not has_ranges:
            controller.ranks.log_info("QATCallback has no ranges yet, so this validates in float.")
        elif stage != "fit" and resolve_run_on(trainer) in (None, "simulated"):
            controller.call_when_targets_known(controller.start_simulation)

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        controller = get_controller(trainer)
        controller.stop_simulation()
        if get_calibration_settings(trainer):
            controller.finish_calibration()
            if self._ranked_groups is not None:
                self._ranked_groups = ranking.rank_float_groups(controller)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.on_test_end(trainer, pl_module)
        if get_loop_override(trainer) is None and (validation := describe_validation(trainer)):
            controller = get_controller(trainer)
            is_training = controller.training is not None
            controller.run_state.validations.add_validation(validation, is_training)

    on_validation_start = on_predict_start = on_test_start
    on_predict_end = on_test_end

    def dump_worker_state(self) -> dict[str, Any]:
        return super().dump_worker_state() | {"ranking": self._ranked_groups}

    def load_worker_state(self, stored: dict[str, Any]) -> None:
        super().load_worker_state(stored)
        self._ranked_groups = stored["ranking"]

    def release_model(self, trainer: Trainer) -> None:
        self._patches.remove()
        self._warm_up_stack.close()
        super().release_model(trainer)
