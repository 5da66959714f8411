"""Export at the end of `fit`, and test on the engine."""

from __future__ import annotations

import os
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from lightning_trt import arguments, report
from lightning_trt.artifact import export_store
from lightning_trt.callbacks import (
    checkpoints,
    evaluation_runner,
    internals,
    loggers,
    trainers,
)
from lightning_trt.callbacks.base import (
    ControllerCallback,
    LoopOverride,
    get_loop_override,
    resolve_run_on,
)
from lightning_trt.callbacks.checkpoints import get_controller
from lightning_trt.callbacks.internals import LightningModule, Trainer
from lightning_trt.capture.isolation import EAGER_STANCE
from lightning_trt.capture.patching import Patches
from lightning_trt.capture.sharding import gather_shards, is_sharded
from lightning_trt.errors import LightningTRTError
from lightning_trt.pipeline.controller import Controller
from lightning_trt.pipeline.deployer import Deployer
from lightning_trt.pipeline.engine_run import EngineRun
from lightning_trt.report import Origin, Report, metrics

_RUN_ON_CHOICES = ["engine", "simulated", "float"]


class TRTExportCallback(ControllerCallback):
    """Export Q/DQ ONNX when `fit` ends, build the engine, and run `trainer.test` on it.

    The user's `test_step` runs unchanged, so its metrics are those of the engine. If the tested
    weights differ from the exported ones, the model is exported again. Without a `QATCallback` the
    engine is FP16. A module that cannot be exported as one engine is partitioned by submodule.

    Args:
        dirpath: The export directory. By default ``export`` in the Trainer's log directory.
        backend: ``"auto"``, ``"tensorrt"``, ``"tensorrt_rtx"``, ``"onnxruntime"``, ``"openvino"``.
        example_input: Replaces the recorded call: a tensor, a tuple of arguments, or a dict of
            keyword arguments.
        shapes: ``{"x": [min, opt, max]}`` for each input, instead of the recorded shape profile.
        run_on: What the loop runs: ``"engine"``, or ``"simulated"`` or ``"float"`` to compare.
        float_dtype: The dtype of unquantized operators: ``"float16"`` or ``"float32"``.
        stages: The loops that `run_on` applies to: ``"test"``, ``"validate"``, ``"predict"``.
        baseline: Whether to build and time the same engine without INT8, for the report.
        plugins: TensorRT plugin libraries that the graph needs.
        calibration_cache: Whether to also write a float ONNX file and a calibration cache, for
            TensorRT 10's implicit mode and the Jetson DLA.
        outputs: The names of the outputs to export. By default all except losses.
        module: As for `QATCallback`, for use without one.
        build: TensorRT's builder options: ``workspace``, ``optimization_level``,
            ``version_compatible`` and ``hardware_compatibility``.
    """

    def __init__(
        self,
        dirpath: str | os.PathLike | None = None,
        backend: str = "auto",
        example_input: Any = None,
        shapes: dict[str, Any] | None = None,
        run_on: str = "engine",
        float_dtype: str = "float16",
        stages: str | list[str] = "test",
        baseline: bool = True,
        plugins: str | list[str] | None = None,
        calibration_cache: bool = False,
        module: str | list[str] | None = None,
        build: dict[str, Any] | None = None,
        outputs: str | list[str] | None = None,
    ) -> None:
        super().__init__(Controller(), module)
        self._dirpath = arguments.parse_local_directory(dirpath)
        self.run_on = arguments.check_choice(run_on, _RUN_ON_CHOICES, "run_on")
        self._stages = [
            arguments.check_choice(stage, ["test", "validate", "predict"], "stages")
            for stage in arguments.parse_strings(stages, "stages")
        ]
        self._deployer = Deployer(
            backend,
            example_input,
            shapes,
            float_dtype,
            baseline,
            plugins,
            calibration_cache,
            build,
            outputs,
        )
        self._export_directory: Path | None = None
        self._engine_run: EngineRun | None = None
        self._loop_stack = ExitStack()
        # The float metrics and the tolerance, during `compare`.
        self._expected: tuple[dict[str, float], metrics.Tolerance | None] = {}, None

    @property
    def onnx_path(self) -> Path | None:
        """The ONNX file of the largest partition. None before the first export."""
        self.receive_worker_state()
        directory = self._export_directory
        if directory is None:
            return None
        return directory / export_store.read_manifest(directory).partitions[0].onnx_name

    @property
    def engine_path(self) -> Path | None:
        """The engine of `onnx_path`. None on a backend that runs on the CPU."""
        path = self.onnx_path and self.onnx_path.with_suffix(".engine")
        return path if path and path.exists() else None

    @property
    def report(self) -> Report | None:
        """The content of `report.json`."""
        self.receive_worker_state()
        return report.read_report(self._export_directory) if self._export_directory else None

    @property
    def settings(self) -> dict[str, Any]:
        return super().settings | self._deployer.settings

    def get_run_on(self, stage: str) -> str | None:
        if stage not in self._stages:
            return None
        return arguments.check_choice(self.run_on, _RUN_ON_CHOICES, "run_on")

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_engine_run": None}

    def compare(
        self,
        trainer: Trainer,
        model: LightningModule,
        dataloaders: Any = None,
        datamodule: Any = None,
        ckpt_path: str | os.PathLike | None = None,
        tolerance: float | dict[str, float] | None = None,
    ) -> dict[str, dict[str, float]]:
        """Run `trainer.test` in float and on the engine, and return the metrics of both.

        The report contains both. The loggers receive the engine's metrics as in any test, and the
        float metrics with the prefix ``float/``. The float test runs on copies of `model` and of
        the user's callbacks, so that state accumulated there does not affect the engine test.

        Args:
            tolerance: The maximum degradation of each named metric, or one number for all.
                If it is exceeded, this raises after the report is written. For a metric of
                unknown direction, a change in either direction counts.
        """
        limits = arguments.parse_tolerance(tolerance)
        evaluation_runner.check_repeatable(dataloaders, "compare")
        checkpoint = None if ckpt_path is None else arguments.expand_user(ckpt_path)
        args = dataloaders, checkpoint, False, datamodule
        with (
            self.override_loops(trainer, LoopOverride("float", "float/")),
            internals.isolate_rng(),
            self.copy_model(trainer, model) as copied_model,
        ):
            float_metrics = trainers.gather_metrics(trainer, trainer.test(copied_model, *args))
        del copied_model
        if limits is not None:
            metrics.check_required_metrics(limits, float_metrics, "the test")
        self._expected = float_metrics, limits
        try:
            with self.override_loops(trainer, LoopOverride("engine", "")):
                engine_metrics = trainers.gather_metrics(trainer, trainer.test(model, *args))
        finally:
            self._expected = {}, None
        metric_info = self.get_metric_info(trainer)
        changes = metrics.pair_metrics(float_metrics, engine_metrics, limits, metric_info)
        if failures := [str(c) for c in changes if c.tolerance is not None and c.has_failed]:
            content = self.report
            fix = content["verdict"]["first"] if content and trainer.is_global_zero else ""
            raise LightningTRTError(f"On the engine, {'; '.join(failures)}. {fix}")
        return {"float": float_metrics, "engine": engine_metrics}

    def export(
        self, trainer: Trainer, model: LightningModule, ckpt_path: str | os.PathLike | None = None
    ) -> None:
        """Export `model` without training, after loading `ckpt_path` into it if that is given.

        If the model is sharded, every rank must call this.
        """
        controller = self.attach_controller(trainer, model)
        try:
            self._prepare_export(trainer, will_run=False)
            loaded = ckpt_path and checkpoints.load_weights(trainer, model, ckpt_path)
            origin = _create_origin(loaded[0] if loaded else None)
            if is_sharded(controller.modules):
                with trainers.show_progress(trainer):
                    self._export_on_rank_zero(trainer, origin)
            elif trainer.is_global_zero:
                with trainers.move_to_device(trainer, model), trainers.show_progress(trainer):
                    self._export_directory = self._deployer.export_model(controller, origin)
                self._log_report(trainer, self.report)
        finally:
            if trainer.state.status != "running":
                controller.detach_model()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        controller = get_controller(trainer)
        run_on = resolve_run_on(trainer)
        if stage == "fit" or run_on == "engine":
            prepare = partial(self._prepare_export, trainer, stage != "fit", is_in_run=True)
            controller.ranks.run_on_all(prepare)
        if run_on == "engine":
            self.observe_metrics(trainer, pl_module)
            loop = "validation" if stage == "validate" else trainers.get_stage(trainer)
            patches = self._loop_stack.enter_context(Patches())
            # These are the first hook of the loop, and the last one that may log.
            for hook, action in ("model_eval", self._start_run), ("epoch_end", self._finalize_run):
                patches.add(pl_module, partial(_run_after, action, trainer), f"on_{loop}_{hook}")

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if (training := get_controller(trainer).training) is not None:
            self._deployer.check_device_support(training.progress.state)
        super().on_train_batch_start(trainer, pl_module, batch, batch_idx)

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        super().on_train_batch_end(trainer)
        self._deployer.try_export_once(get_controller(trainer), trainer.enable_validation)

    def on_quantization_finalized(self, trainer: Trainer) -> None:
        self._export_on_rank_zero(trainer, _create_origin(None))

    def _export_on_rank_zero(self, trainer: Trainer, origin: Origin) -> None:
        controller = get_controller(trainer)
        export = partial(self._deployer.export_model, controller, origin)
        with gather_shards(controller.modules):
            self._export_directory = controller.ranks.run_on_all(
                lambda: export() if trainer.is_global_zero else None
            )
        if trainer.is_global_zero:
            self._log_report(trainer, self.report)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        controller = get_controller(trainer)
        run_on = resolve_run_on(trainer)
        if run_on == "simulated" and controller.options is None:
            raise LightningTRTError('`run_on="simulated"` needs a QATCallback in the Trainer.')
        if run_on not in (None, "engine") and get_loop_override(trainer) is None:
            controller.ranks.log_info(f"Running the {run_on} model, and no engine.")

    def on_test_batch_start(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        super().on_test_batch_start(trainer, *args, **kwargs)
        if self._engine_run is not None:
            self._engine_run.start_step()

    def on_test_batch_end(
        self,
        trainer: Trainer,
        pl_module: Any = None,
        outputs: Any = None,
        batch: Any = None,
        *_: Any,
        **__: Any,
    ) -> None:
        super().on_test_batch_end(trainer)
        if self._engine_run is not None:
            self._engine_run.finish_step(batch)

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._engine_run is not None:
            self._engine_run.merge_shape_profiles()

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._engine_run is not None:
            logged = trainers.get_logged_metrics(trainer)
            metric_info = self.update_metric_info(trainer)
            content = self._engine_run.write_report(logged, *self._expected, metric_info)
            self._log_report(trainer, content)

    on_validation_start = on_predict_start = on_test_start
    on_validation_batch_start = on_predict_batch_start = on_test_batch_start
    on_validation_batch_end = on_predict_batch_end = on_test_batch_end
    on_validation_epoch_end = on_predict_epoch_end = on_test_epoch_end
    on_validation_end = on_predict_end = on_test_end

    def release_model(self, trainer: Trainer) -> None:
        self._loop_stack.close()
        self._engine_run = None
        super().release_model(trainer)

    def dump_worker_state(self) -> dict[str, Any]:
        directory = self._export_directory
        return super().dump_worker_state() | {"export": directory and str(directory)}

    def load_worker_state(self, stored: dict[str, Any]) -> None:
        super().load_worker_state(stored)
        self._export_directory = stored["export"] and Path(stored["export"])

    def _start_run(self, trainer: Trainer) -> None:
        controller = get_controller(trainer)
        stack = self._loop_stack
        stack.enter_context(EAGER_STANCE)
        # One rank may build its engine during a step, while the others wait in a collective.
        stack.enter_context(controller.ranks.extend_timeout())
        stack.enter_context(gather_shards(controller.modules, trainer.strategy.root_device))
        self._engine_run = EngineRun(self._deployer, controller)
        stack.callback(self._engine_run.close)

    def _finalize_run(self, trainer: Trainer) -> None:
        assert self._engine_run is not None
        should_measure = trainers.get_stage(trainer) != "predict"
        origin = _create_origin(trainer.ckpt_path)
        finalize = partial(self._engine_run.finalize_run, origin, should_measure)
        engine_metrics = get_controller(trainer).ranks.run_on_all(finalize)
        self._export_directory = self._deployer.directory
        model = trainer.lightning_module
        for name, value in engine_metrics.items():
            model.log(name, value, sync_dist=True, add_dataloader_idx=False, batch_size=1)

    def _log_report(self, trainer: Trainer, content: Report | None) -> None:
        if content is not None:
            for callback in trainers.list_callbacks(trainer, ControllerCallback):
                loggers.log_settings(trainer, type(callback).__name__, callback.settings)
            loggers.log_report(trainer, content, self._deployer.directory)

    def _prepare_export(self, trainer: Trainer, will_run: bool, is_in_run: bool = False) -> None:
        """Choose the export directory, and check the backend, which `will_run` engines or not."""
        controller = get_controller(trainer)
        directory = self._dirpath or trainers.get_default_export_directory(trainer)
        is_dev_run = is_in_run and trainer.fast_dev_run  # type: ignore[attr-defined]
        if is_dev_run and (directory / export_store.MANIFEST_NAME).exists():
            controller.ranks.log_info(f"`fast_dev_run` leaves the export in {directory} unchanged.")
            self._loop_stack.callback(setattr, self, "_export_directory", directory)
            directory = Path(self._loop_stack.enter_context(TemporaryDirectory()))
        device = trainer.strategy.root_device.index or 0
        will_write = trainer.is_global_zero
        self._deployer.prepare_export(directory, device, controller.options, will_run, will_write)


def _create_origin(ckpt_path: str | os.PathLike | None) -> Origin:
    return Origin(checkpoint=Path(ckpt_path).name if ckpt_path else None)


def _run_after(action: Any, trainer: Trainer, hook: Any, args: Any, kwargs: Any) -> None:
    hook(*args, **kwargs)
    action(trainer)
