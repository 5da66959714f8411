"""Support for Lightning's two namespaces, and wrappers for all its private APIs that are used.

`tests/test_internals.py` tests each of them.
"""

from __future__ import annotations

import math
from contextlib import AbstractContextManager
from functools import reduce
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

_PACKAGES = [
    import_module(name)
    for name in ("lightning.pytorch", "pytorch_lightning")
    if find_spec(name.partition(".")[0])
]

if TYPE_CHECKING:
    from pytorch_lightning import Callback, LightningModule, Trainer
else:
    # A Trainer and LightningCLI accept only callbacks of their own namespace.
    Callback = type("Callback", tuple(p.Callback for p in _PACKAGES), {"__module__": __name__})
    LightningModule = Trainer = Any

__all__ = ["Callback", "LightningModule", "Trainer"]


def get_classes(*paths: str) -> tuple[Any, ...]:
    """Return the classes at these dotted paths, of every namespace that is installed."""
    return tuple(reduce(getattr, path.split("."), p) for p in _PACKAGES for path in paths)


def isolate_rng() -> AbstractContextManager[None]:
    """Restore the random state after the block, so that the next loop draws the same samples."""
    return import_module(f"{_PACKAGES[0].__name__}.utilities.seed").isolate_rng()


def uses_spawn(trainer: Trainer) -> bool:
    """Whether the workers are new processes, each with its own copy of the callbacks."""
    launchers = get_classes("strategies.launchers._MultiProcessingLauncher")
    return isinstance(trainer.strategy.launcher, launchers)


def get_metadata_path(directory: Path) -> Path:
    """Return the file of a distributed checkpoint that has all but weights and optimizer states."""
    return directory / get_classes("strategies.model_parallel._METADATA_FILENAME")[0]


def materialize_model(model: LightningModule, device: torch.device) -> None:
    """Allocate the meta tensors of `model` on `device`, as `ModelParallelStrategy` does."""
    get_classes("strategies.model_parallel._materialize_distributed_module")[0](model, device)


def set_averaged_weights(checkpoint: dict[str, Any]) -> None:
    """Make `WeightAveraging` load the averaged weights, not those that training resumes from."""
    if "current_model_state" in checkpoint:
        checkpoint["current_model_state"] = checkpoint["state_dict"]


def count_processed_batches(trainer: Trainer) -> int:
    progress: Any = trainer.fit_loop.epoch_loop.batch_progress.total
    return progress.processed


def is_norm_update_epoch(trainer: Trainer) -> bool:
    """Whether this is the last epoch of stochastic weight averaging, which only updates norms."""
    return trainer.fit_loop._skip_backward


def reset_best_scores(trainer: Trainer, keep_files: bool = False) -> None:
    """Reset the best scores of ModelCheckpoint and EarlyStopping, so that any new score is better.

    Unless `keep_files` is set, the saved checkpoints are deleted when better ones are written.
    """
    checkpoint: Any
    for checkpoint in trainer.checkpoint_callbacks:
        if getattr(checkpoint, "monitor", None) is not None:
            worst = _get_worst_score(checkpoint.mode)
            scores = {} if keep_files else checkpoint.best_k_models
            checkpoint.best_k_models = {path: worst.to(x.device) for path, x in scores.items()}
            checkpoint.kth_value = worst
    for early_stopping in trainer.early_stopping_callbacks:
        early_stopping.best_score = _get_worst_score(early_stopping.mode)
        early_stopping.wait_count = 0


def _get_worst_score(mode: str) -> torch.Tensor:
    return torch.tensor(math.inf if mode == "min" else -math.inf)
