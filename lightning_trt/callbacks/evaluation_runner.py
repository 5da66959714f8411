"""Run a LightningModule's evaluation step on calibration or validation data."""

from __future__ import annotations

import copy
import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from inspect import signature
from typing import Any, Literal, cast

import torch
from torch.utils.data import DataLoader, TensorDataset

from lightning_trt.callbacks.internals import LightningModule, Trainer, get_classes
from lightning_trt.callbacks.trainers import has_override
from lightning_trt.errors import LightningTRTError
from lightning_trt.internals import unwrap_compiled
from lightning_trt.messages import describe_exception

# The amount of calibration data taken from a training loader or a stream.
_CALIBRATION_SAMPLE_COUNT = 512
_UNKNOWN_SIZE_BATCH_COUNT = 32
# The Trainer's loops in order of preference: step name, loader prefix, and options to mute output.
_LOOPS = {
    "validate": ("validation_step", "val", {"verbose": False}),
    "test": ("test_step", "test", {"verbose": False}),
    "predict": ("predict_step", "predict", {"return_predictions": False}),
}


@dataclass(frozen=True)
class EvaluationRunner:
    """Runs evaluation loops on `dataloaders`, else on `datamodule`, else on the model's loaders."""

    trainer: Trainer
    model: LightningModule
    dataloaders: Any
    datamodule: Any

    @classmethod
    def from_arguments(
        cls, trainer: Trainer, model: LightningModule, dataloaders: Any, datamodule: Any
    ) -> EvaluationRunner:
        model = cast(LightningModule, unwrap_compiled(model))
        if not isinstance(model, get_classes("LightningModule")):
            raise TypeError(
                f"`calibrate` takes a LightningModule, but `model` is a {type(model).__name__}. "
                "For other modules, use `lightning_trt.quantize(model, batches, dirpath)`."
            )
        if isinstance(dataloaders, get_classes("LightningDataModule")):
            return cls(trainer, model, None, dataloaders)
        return cls(trainer, model, dataloaders, datamodule)

    @property
    def implemented_loops(self) -> list[str]:
        return [loop for loop, (step, *_) in _LOOPS.items() if has_override(self.model, step)]

    def get_loader(self, hook: str) -> Any:
        """Return `dataloaders`, or else the result of `hook` on the datamodule or the model."""
        if self.dataloaders is not None:
            return self.dataloaders
        source = self.model if self.datamodule is None else self.datamodule
        if not has_override(source, hook):
            raise LightningTRTError(
                f"`calibrate` has no data: {type(source).__name__} has no `{hook}`. "
                "Pass `dataloaders=`, or a `datamodule=` that has one."
            )
        source.trainer = self.trainer
        source.prepare_data()
        source.setup("fit")
        return getattr(source, hook)()

    def count_calibration_batches(self, loader: Any) -> int | None:
        """Return the default number of batches to take from `loader`, or None for all."""
        if _has_length(self.dataloaders):
            return None
        batch_size = getattr(loader, "batch_size", None)
        return (
            math.ceil(_CALIBRATION_SAMPLE_COUNT / batch_size)
            if batch_size
            else _UNKNOWN_SIZE_BATCH_COUNT
        )

    def run_calibration(self, loader: Any, batch_count: int | None) -> None:
        """Run the validation, else the test, else the predict step over `loader`."""
        loop = next(iter(self.implemented_loops), "predict")
        try:
            with warnings.catch_warnings():
                if self._classify_index(loop) == "required" and not _has_multiple_loaders(loader):
                    # Lightning passes `dataloader_idx` only if there are multiple loaders.
                    warnings.filterwarnings("ignore", "Total length of .* is zero")
                    loader = [loader, DataLoader(TensorDataset(torch.empty(0)))]
                self.run_loop(loop, loader, batch_count or 1.0)
        except LightningTRTError:
            raise
        except Exception as error:
            # The step may have received batches that it was not written for.
            name = type(self.model).__name__
            if not self.implemented_loops:
                raise LightningTRTError(
                    f"{name} has no validation, test or predict step, so each whole batch was "
                    f"passed to `forward`, which raised {type(error).__name__}. Add a "
                    "`validation_step`, or pass batches that contain only the input."
                ) from error
            if self.dataloaders is None:
                raise LightningTRTError(
                    f"`calibrate` passed the training loader's batches to `{name}."
                    f"{_LOOPS[loop][0]}`, which raised {describe_exception(error)}. If the step "
                    "expects other batches, pass them as `dataloaders=`."
                ) from error
            raise

    def supports_loader(self, loop: str, loader: Any) -> bool:
        """Whether the signature of the step of `loop` matches the number of loaders in `loader`."""
        mismatch = "unsupported" if _has_multiple_loaders(loader) else "required"
        return self._classify_index(loop) != mismatch

    def _classify_index(self, loop: str) -> Literal["required", "optional", "unsupported"]:
        """Return whether the step of `loop` accepts `dataloader_idx`."""
        parameters = signature(getattr(self.model, _LOOPS[loop][0])).parameters
        if (index := parameters.get("dataloader_idx")) is not None:
            return "required" if index.default is index.empty else "optional"
        is_variadic = any(p.kind == p.VAR_POSITIONAL for p in parameters.values())
        return "optional" if is_variadic else "unsupported"

    def run_loop(self, loop: str, loader: Any, limit: float) -> Any:
        """Run the Trainer's `loop` on `loader`. `limit` is a batch count or a fraction."""
        _, prefix, options = _LOOPS[loop]
        data = {"dataloaders": loader}
        if self.datamodule is not None:
            # Passed as a datamodule, so that its batch transfer hooks apply.
            data = {"datamodule": copy.copy(self.datamodule)}
            setattr(data["datamodule"], f"{prefix}_dataloader", partial(_get_loader, loader))
        limit_name = f"limit_{prefix}_batches"
        previous_limit = getattr(self.trainer, limit_name)
        setattr(self.trainer, limit_name, limit)
        try:
            return getattr(self.trainer, loop)(self.model, **data, **options)
        finally:
            setattr(self.trainer, limit_name, previous_limit)
            if self.datamodule is not None:
                self.trainer.datamodule = self.datamodule  # type: ignore[attr-defined]


def check_repeatable(dataloaders: Any, caller: str) -> None:
    if isinstance(dataloaders, Iterator):
        raise TypeError(
            f"`{caller}` iterates over `dataloaders` more than once, which a "
            f"{type(dataloaders).__name__} does not support. Pass a DataLoader, such as "
            "`DataLoader(list(batches), batch_size=None)`."
        )


def _has_multiple_loaders(loader: Any) -> bool:
    classes = get_classes("utilities.CombinedLoader")
    return len((loader if isinstance(loader, classes) else classes[0](loader)).flattened) > 1


def _get_loader(loader: Any) -> Any:
    return loader  # Unlike a lambda, this can be pickled for spawned workers.


def _has_length(loader: Any) -> bool:
    try:
        return len(loader) >= 0
    except TypeError:
        return False
