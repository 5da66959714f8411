"""The base class of both callbacks, which forwards a Trainer's hooks to a `Controller`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from typing import Any, cast

from lightning_trt import arguments
from lightning_trt.callbacks import checkpoints, internals, loggers, trainers
from lightning_trt.callbacks.checkpoints import get_controller
from lightning_trt.callbacks.internals import Callback, LightningModule, Trainer
from lightning_trt.callbacks.metric_observer import MetricObserver
from lightning_trt.callbacks.spawning import WorkerStateFile
from lightning_trt.callbacks.state_copy import copy_state
from lightning_trt.capture.patching import Patches
from lightning_trt.errors import LightningTRTError
from lightning_trt.internals import unwrap_compiled
from lightning_trt.pipeline.calibration_loop import CalibrationSettings
from lightning_trt.pipeline.controller import Controller
from lightning_trt.pipeline.storage import RunState
from lightning_trt.report.metrics import MetricInfo


@dataclass(frozen=True)
class LoopOverride:
    """The settings of an evaluation loop that a callback runs itself. They override `run_on`."""

    run_on: str
    # The prefix of metric names in the loggers. With None, no metrics are logged.
    metric_prefix: str | None = None
    observes_metrics: bool = False
    # Set if the loop's steps only supply calibration data.
    calibration: CalibrationSettings | None = None


def get_loop_override(trainer: Trainer) -> LoopOverride | None:
    callbacks = trainers.list_callbacks(trainer, ControllerCallback)
    return next(filter(None, (callback.loop_override for callback in callbacks)), None)


def resolve_run_on(trainer: Trainer) -> str | None:
    """Return the `run_on` of the current loop, or None if no callback sets one for it."""
    if (override := get_loop_override(trainer)) is not None:
        return override.run_on
    callbacks = trainers.list_callbacks(trainer, ControllerCallback)
    return next(filter(None, (x.get_run_on(trainers.get_stage(trainer)) for x in callbacks)), None)


def get_calibration_settings(trainer: Trainer) -> CalibrationSettings | None:
    """Return the settings of the current loop, or None if it is no calibration loop."""
    return None if (override := get_loop_override(trainer)) is None else override.calibration


class ControllerCallback(Callback):
    """A callback that drives a `Controller`. All such callbacks of a Trainer share one."""

    def __init__(self, controller: Controller, module: str | Sequence[str] | None) -> None:
        self.module = arguments.parse_strings(module, "module")
        self.loop_override: LoopOverride | None = None
        self._controller = controller
        self._worker_state_file = WorkerStateFile()
        self._run_stack = ExitStack()
        self._metric_observer: MetricObserver | None = None
        self._metric_info: dict[str, MetricInfo] = {}

    @property
    def controller(self) -> Controller:
        """The controller of this callback's last run, including a run in spawned workers."""
        self.receive_worker_state()
        return self._controller

    @controller.setter
    def controller(self, controller: Controller) -> None:
        self._controller = controller

    @property
    def settings(self) -> dict[str, Any]:
        """The constructor arguments as primitive types, without paths or samples."""
        return {"module": list(self.module)} if self.module else {}

    def __getstate__(self) -> dict[str, Any]:
        """Omit Lightning's `log` methods, which reference the model, and the active run."""
        return {
            name: type(value)() if isinstance(value, ExitStack | Patches) else value
            for name, value in vars(self).items()
            if name not in ("log", "log_dict")
        } | {"_metric_observer": None}

    def get_run_on(self, stage: str) -> str | None:
        """Return the `run_on` that this callback's arguments set for the loops of `stage`."""
        return None

    def dump_worker_state(self) -> dict[str, Any]:
        """Return the state that a spawned worker sends to its parent process."""
        return {
            "run": self._controller.state_dict(resumable=False, weights=None),
            "metric_info": {name: asdict(info) for name, info in self._metric_info.items()},
        }

    def load_worker_state(self, stored: dict[str, Any]) -> None:
        self._controller = Controller(self._controller.options, RunState.from_dict(stored["run"]))
        self._metric_info = {name: MetricInfo(**x) for name, x in stored["metric_info"].items()}

    def receive_worker_state(self) -> None:
        if (stored := self._worker_state_file.read_new_state()) is not None:
            self.load_worker_state(stored)

    def get_metric_info(self, trainer: Trainer) -> dict[str, MetricInfo]:
        """Return rank 0's description of the metrics of the last observed loop."""
        self.receive_worker_state()
        return trainers.get_ranks(trainer).gather_objects(self._metric_info)[0]

    def observe_metrics(self, trainer: Trainer, model: LightningModule) -> None:
        """Observe the metrics that `model` logs in the loop that is being set up."""
        self._metric_observer = MetricObserver(trainer, model)
        self._run_stack.callback(self._metric_observer.close)

    def update_metric_info(self, trainer: Trainer) -> dict[str, MetricInfo]:
        """Describe the user's metrics of the observed loop, which must have ended."""
        if self._metric_observer is not None:
            names = list(trainers.get_logged_metrics(trainer))
            self._metric_info = self._metric_observer.describe_metrics(names)
        return self._metric_info

    @contextmanager
    def copy_model(
        self, trainer: Trainer, model: LightningModule, template: Any = None
    ) -> Iterator[LightningModule]:
        """Yield a copy of `model`, and replace the user's callbacks by copies for the block.

        A loop in the block then leaves no state in the originals. If `template`, an earlier
        result of `copy_state`, is given, it is copied instead.
        """
        model = cast(LightningModule, unwrap_compiled(model))
        if internals.uses_spawn(trainer):  # Each worker already has a copy.
            yield model
            return
        self.attach_controller(trainer, model)
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        drivers = trainers.list_callbacks(trainer, ControllerCallback)
        controllers = [driver.controller for driver in drivers]
        copied_model, copied_callbacks = copy_state(*template or (model, callbacks))
        try:
            trainer.callbacks = copied_callbacks  # type: ignore[attr-defined]
            if copied_model is not model:
                self.attach_controller(trainer, copied_model).clear_inherited_flag()
            yield copied_model
        finally:
            trainer.callbacks = callbacks  # type: ignore[attr-defined]
            trainer.strategy.connect(model)
            for driver, controller in zip(drivers, controllers, strict=True):
                driver.controller = controller
            self.attach_controller(trainer, model)

    @contextmanager
    def override_loops(self, trainer: Trainer, override: LoopOverride) -> Iterator[None]:
        """Apply `override` to the loops that `trainer` runs in the block."""
        if self not in trainers.list_callbacks(trainer, ControllerCallback):
            name = type(self).__name__
            raise LightningTRTError(f"Add this {name} to the Trainer's `callbacks` first.")
        previous = self.loop_override
        self.loop_override = override
        try:
            yield
        finally:
            self.loop_override = previous

    def attach_controller(self, trainer: Trainer, model: LightningModule) -> Controller:
        """Attach the controller of `trainer` to `model`, and return it."""
        callbacks = [*trainers.list_callbacks(trainer, ControllerCallback), self]
        owner = next((callback for callback in callbacks if callback.controller.options), self)
        paths = next((callback.module for callback in (owner, *callbacks) if callback.module), ())
        owner.controller = owner.controller.attach_model(model, trainers.get_ranks(trainer), paths)
        checkpoints.register_controller(trainer, owner.controller)
        return owner.controller

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        trainers.check_strategy(trainer, self)
        if len(trainers.list_callbacks(trainer, type(self))) > 1:
            raise LightningTRTError(
                f"The Trainer has two {type(self).__name__}s. Keep one; `module` takes a list."
            )
        self.attach_controller(trainer, pl_module)
        checkpoints.install_load_hook(trainer, pl_module)
        self._run_stack.enter_context(trainers.show_progress(trainer))
        if (override := self.loop_override) is not None:
            self._run_stack.enter_context(loggers.rename_metrics(trainer, override.metric_prefix))
            if override.observes_metrics:
                self.observe_metrics(trainer, pl_module)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        checkpoints.remove_safety_checkpoint(trainer)
        self.update_metric_info(trainer)
        self.release_model(trainer)
        if internals.uses_spawn(trainer) and trainer.local_rank == 0:
            self._worker_state_file.write_state(self.dump_worker_state())

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self.attach_controller(trainer, pl_module).abort_training()
        self.release_model(trainer)

    def release_model(self, trainer: Trainer) -> None:
        """Remove all patches and hooks from the model."""
        self._run_stack.close()
        self._metric_observer = None
        checkpoints.remove_load_hook(trainer)
        get_controller(trainer).detach_model()

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if internals.uses_spawn(trainer) and trainer.state.status != "running":
            self.attach_controller(trainer, pl_module)  # The parent process never ran `setup`.

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        loggers.log_settings(trainer, type(self).__name__, self.settings)
        get_controller(trainer).start_fit(is_continuation=trainer.global_step > 0)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        can_freeze_norms = not internals.is_norm_update_epoch(trainer)
        get_controller(trainer).start_step("training", batch_idx == 0, can_freeze_norms)

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        get_controller(trainer).finish_step()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        with trainers.move_to_device(trainer, pl_module), checkpoints.save_before_export(trainer):
            get_controller(trainer).finish_training()
            self.on_quantization_finalized(trainer)

    def on_quantization_finalized(self, trainer: Trainer) -> None:
        """Run at the end of `fit`. If this raises, the safety checkpoint is kept."""

    def on_test_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._metric_observer is not None:
            self._metric_observer.install_patches()
        controller = get_controller(trainer)
        if get_calibration_settings(trainer):
            controller.start_calibration_step(batch_idx)
        else:
            is_fitting = trainers.get_stage(trainer) == "fit"
            controller.start_step("validation" if is_fitting else "evaluation")

    on_validation_batch_start = on_predict_batch_start = on_test_batch_start
    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = on_train_batch_end
