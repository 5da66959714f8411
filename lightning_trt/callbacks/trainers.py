"""Query and adjust a Trainer from either of Lightning's namespaces."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed
from lightning_utilities import is_overridden

from lightning_trt import arguments, progress
from lightning_trt.calibration.ranks import Ranks
from lightning_trt.calibration.training import LoopInfo
from lightning_trt.callbacks import internals
from lightning_trt.callbacks.internals import (
    LightningModule,
    Trainer,
    get_classes,
)
from lightning_trt.capture.modules import get_module_device
from lightning_trt.errors import LightningTRTError

T = TypeVar("T")

_UNSUPPORTED_STRATEGIES = get_classes("strategies.FSDPStrategy", "strategies.DeepSpeedStrategy")
_AVERAGERS = get_classes("callbacks.WeightAveraging", "callbacks.StochasticWeightAveraging")


def list_callbacks(trainer: Trainer, cls: type[T] | tuple[type[T], ...]) -> list[T]:
    return [c for c in trainer.callbacks if isinstance(c, cls)]  # type: ignore[attr-defined]


def has_override(instance: object, name: str) -> bool:
    """Whether a LightningModule or LightningDataModule overrides the method `name`."""
    bases = get_classes("LightningModule", "LightningDataModule")
    return is_overridden(name, instance, next(cls for cls in bases if isinstance(instance, cls)))


def check_strategy(trainer: Trainer, callback: object) -> None:
    """Reject strategies under which a layer never has its full weight as a parameter."""
    strategy: Any = trainer.strategy
    cause = type(strategy).__name__ if isinstance(strategy, _UNSUPPORTED_STRATEGIES) else ""
    if isinstance(strategy, get_classes("strategies.ModelParallelStrategy")):
        size = strategy.device_mesh["tensor_parallel"].size()
        cause = f"tensor parallelism (`tensor_parallel_size` is {size})" if size > 1 else ""
    if cause:
        raise LightningTRTError(
            f"{type(callback).__name__} cannot work with {cause}. Use `ModelParallelStrategy("
            f"data_parallel_size={trainer.world_size}, tensor_parallel_size=1)` and call "
            '`fully_shard` in `configure_model`, or use `strategy="ddp"`.'
        )


def get_stage(trainer: Trainer) -> str:
    """Return which of `fit`, `validate`, `test` and `predict` is running."""
    return trainer.state.fn.value if trainer.state.fn else ""


def get_logged_metrics(trainer: Trainer) -> dict[str, Any]:
    """Return the metrics that the user has logged, without this package's."""
    return _select_user_metrics(trainer.callback_metrics)


def gather_metrics(trainer: Trainer, results: Iterable[Mapping] | None) -> dict[str, float]:
    """Return rank 0's values of the user's metrics in the `results` of a loop."""
    metrics = {name: float(value) for result in results or () for name, value in result.items()}
    return get_ranks(trainer).gather_objects(_select_user_metrics(metrics))[0]


def _select_user_metrics(metrics: Mapping[str, T]) -> dict[str, T]:
    return {name: value for name, value in metrics.items() if not name.startswith("engine/")}


def show_progress(trainer: Trainer) -> AbstractContextManager[None]:
    """Show slow phases on rank 0: as a tqdm line beside the Trainer's own, else as log lines."""
    bar = trainer.progress_bar_callback
    has_bar = bar is not None and getattr(bar, "is_enabled", True) and sys.stdout.isatty()
    # Rich would draw over a tqdm line, but prints log lines above its bar.
    has_tqdm_bar = has_bar and not isinstance(bar, get_classes("callbacks.RichProgressBar"))
    style: progress.Style = "bar" if has_tqdm_bar else "log"
    return progress.use_style(style if trainer.is_global_zero else "none")


def get_default_export_directory(trainer: Trainer) -> Path:
    """Return `export` in the log directory. Unlike `trainer.log_dir`, this is no collective."""
    log_dir = getattr(trainer.logger, "log_dir", None) or getattr(trainer.logger, "save_dir", None)
    directory = arguments.parse_local_directory(f"{log_dir or trainer.default_root_dir}/export")
    assert directory is not None
    return directory


def get_ranks(trainer: Trainer) -> Ranks:
    is_distributed = trainer.world_size > 1 and torch.distributed.is_initialized()
    return Ranks(trainer.global_rank, trainer.world_size) if is_distributed else Ranks()


@contextmanager
def move_to_device(trainer: Trainer, model: LightningModule) -> Iterator[None]:
    """Keep `model` on the root device, where `fit` leaves only its unregistered tensors."""
    original_device = get_module_device(model)
    model.to(trainer.strategy.root_device)
    try:
        yield
    finally:
        model.to(original_device)


def describe_loop(trainer: Trainer) -> LoopInfo:
    batch_counts = internals.count_processed_batches(trainer), _count_total_batches(trainer)
    averages_weights = bool(list_callbacks(trainer, _AVERAGERS))
    return LoopInfo(*batch_counts, averages_weights, partial(_get_loss_scale, trainer))


def _get_loss_scale(trainer: Trainer) -> torch.Tensor:
    scaler: Any = getattr(trainer.precision_plugin, "scaler", None)
    one = torch.ones((), device=trainer.strategy.root_device)
    return one if scaler is None else scaler.scale(one)


def _count_total_batches(trainer: Trainer) -> float:
    """Return the number of batches in the whole run, or infinity if it is unknown."""
    epochs = trainer.max_epochs
    epoch_batches = trainer.num_training_batches
    epoch_limit = math.inf if epochs in (None, -1) else epochs and epochs * epoch_batches
    if (max_steps := trainer.max_steps) == -1:
        return epoch_limit or 0
    if not trainer.lightning_module.automatic_optimization:  # Each optimizer's step is counted.
        max_steps = -(-max_steps // max(1, len(trainer.optimizers)))
    step_batches = trainer.accumulate_grad_batches
    if math.isinf(epoch_batches) or not epoch_batches:
        return min(epoch_limit or 0, max_steps * step_batches)
    # The last step of an epoch may accumulate fewer batches.
    full_epochs, remaining_steps = divmod(max_steps, math.ceil(epoch_batches / step_batches))
    return min(epoch_limit or 0, full_epochs * epoch_batches + remaining_steps * step_batches)


def disable_stopping_thresholds(trainer: Trainer) -> ExitStack:
    """Disable `stopping_threshold`, which a float model may reach, until the result is closed."""
    stack = ExitStack()
    for callback in trainer.early_stopping_callbacks:
        stack.callback(setattr, callback, "stopping_threshold", callback.stopping_threshold)
        callback.stopping_threshold = None
    return stack


def reset_plateau_schedulers(trainer: Trainer) -> None:
    """Keep the float model's best score from lowering the learning rate of the quantized one."""
    for config in trainer.lr_scheduler_configs:
        if isinstance(scheduler := config.scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
            scheduler.best = scheduler.mode_worse
            scheduler.num_bad_epochs = 0
