"""Save and restore a controller's state in Lightning checkpoints, and save one before an export."""

from __future__ import annotations

import os
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from lightning_trt import arguments
from lightning_trt.callbacks import internals, trainers
from lightning_trt.callbacks.internals import LightningModule, Trainer
from lightning_trt.capture.patching import Patches
from lightning_trt.capture.structure import flatten_value
from lightning_trt.errors import LightningTRTError
from lightning_trt.export.fingerprint import hash_tensors
from lightning_trt.internals import is_sharded
from lightning_trt.messages import describe_exception, escape_unprintable, format_names, log
from lightning_trt.pipeline.controller import Controller
from lightning_trt.pipeline.storage import CHECKPOINT_KEY


@dataclass
class _TrainerEntry:
    controller: Controller
    load_patches: Patches = field(default_factory=Patches)
    # The path of the safety checkpoint, or "" if it could not be written.
    safety_path: str | None = None


_REGISTRY: WeakKeyDictionary[Trainer, _TrainerEntry] = WeakKeyDictionary()


def get_controller(trainer: Trainer) -> Controller:
    return _REGISTRY[trainer].controller


def register_controller(trainer: Trainer, controller: Controller) -> None:
    """Make `controller` that of `trainer`, and store its state in every later checkpoint."""

    def save_checkpoint(original: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        checkpoint = args[0]
        if (current := get_controller(trainer)).is_attached_to(trainer.lightning_module):
            resumable = "optimizer_states" in checkpoint
            checkpoint[CHECKPOINT_KEY] = current.state_dict(resumable, checkpoint.get("state_dict"))
        return original(*args, **kwargs)

    if trainer not in _REGISTRY:
        # Weights-only checkpoints skip all callback hooks, but pass through this method.
        Patches().add(trainer.strategy, save_checkpoint, "save_checkpoint")
    _REGISTRY.setdefault(trainer, _TrainerEntry(controller)).controller = controller


def install_load_hook(trainer: Trainer, model: LightningModule) -> None:
    """Restore the controller from each checkpoint that `trainer` loads into `model`."""

    def load_checkpoint(original: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        is_fitting = trainers.get_stage(trainer) == "fit"
        _restore_controller(get_controller(trainer), args[0], is_fitting)
        result = original(*args, **kwargs)
        if not is_fitting:
            internals.set_averaged_weights(args[0])
        return result

    remove_load_hook(trainer)
    _REGISTRY[trainer].load_patches.add(model, load_checkpoint, "on_load_checkpoint")


def remove_load_hook(trainer: Trainer) -> None:
    """Undo `install_load_hook`, and forget the safety checkpoint without deleting it."""
    _REGISTRY[trainer].load_patches.remove()
    _REGISTRY[trainer].safety_path = None


@contextmanager
def save_before_export(trainer: Trainer) -> Iterator[None]:
    """Write a safety checkpoint before the block, since an engine build can crash the process."""
    entry = _REGISTRY[trainer]
    if entry.safety_path is None:
        path = f"{trainer.default_root_dir}/before-export-{secrets.token_hex(4)}.ckpt"
        entry.safety_path = trainer.strategy.broadcast(path)
        try:
            trainer.save_checkpoint(entry.safety_path, weights_only=True)
        except Exception as error:
            log.warning("No safety checkpoint could be written (%s).", describe_exception(error))
            entry.safety_path = ""
            trainer.strategy.barrier()  # The other ranks wait at the end of `save_checkpoint`.
    try:
        yield
    except Exception as error:
        path = entry.safety_path or ""
        location = f"saved in {path}" if path else "still in the module and the callback"
        path_argument = f", ckpt_path={path!r}" if path else ""
        raise LightningTRTError(
            f"The export failed: {error}\nThe trained weights and ranges are {location}. After "
            f"fixing the cause, call `export.export(trainer, model{path_argument})` on a "
            "TRTExportCallback; there is no need to train again."
        ) from error


def remove_safety_checkpoint(trainer: Trainer) -> None:
    if path := _REGISTRY[trainer].safety_path:
        trainer.strategy.remove_checkpoint(path)


def load_weights(
    trainer: Trainer, model: LightningModule, path: str | os.PathLike[str]
) -> tuple[str, dict[str, Any]]:
    """Load a checkpoint as `trainer.test` does, and return its resolved path and its content."""
    if path in ("best", "last"):
        path = getattr(trainer.checkpoint_callback, f"{path}_model_path", None) or path
    path = arguments.expand_user(path)
    is_distributed = Path(path).is_dir()
    file = str(internals.get_metadata_path(Path(path))) if is_distributed else path
    try:
        checkpoint = trainer.strategy.checkpoint_io.load_checkpoint(file)
        if is_distributed:
            checkpoint["state_dict"] = _read_shards(Path(path))
        weights = checkpoint["state_dict"]
    except Exception as error:
        raise LightningTRTError(f"The checkpoint {path} {_explain_error(file, error)}") from error
    if not weights.keys() <= model.state_dict().keys():  # `setup` creates some of the layers.
        model.trainer = trainer
        model.setup("test")
    model.configure_model()
    has_shards = any(map(is_sharded, model.modules()))
    device = trainer.strategy.root_device if has_shards else torch.device("cpu")
    internals.materialize_model(model, device)
    unmodified = checkpoint | {"state_dict": dict(weights)}  # The hook may rename the keys.
    model.on_load_checkpoint(checkpoint)
    weights = checkpoint.get("state_dict", weights)
    if is_distributed or has_shards:
        from torch.distributed.checkpoint import state_dict

        options = state_dict.StateDictOptions(full_state_dict=True, strict=model.strict_loading)
        state_dict.set_model_state_dict(model, weights, options=options)
    else:
        model.load_state_dict(weights, strict=model.strict_loading)
    internals.set_averaged_weights(checkpoint)
    # These callbacks swap their stored average into the model for every validation.
    averaging_classes = internals.get_classes("callbacks.WeightAveraging")
    for callback in trainers.list_callbacks(trainer, averaging_classes):
        callback.on_load_checkpoint(trainer, model, checkpoint)
    _restore_controller(get_controller(trainer), unmodified, is_fitting=False)
    return path, unmodified


def _explain_error(file: str, error: Exception) -> str:
    """Return why the checkpoint `file` failed to load, as the predicate of a sentence."""
    with suppress(Exception):
        if names := torch.serialization.get_unsafe_globals_in_checkpoint(file):
            return (
                "contains objects that `torch.load` rejects by default: "
                f"{escape_unprintable(format_names(names))}. If you trust the file, pass those "
                "classes to `torch.serialization.add_safe_globals`."
            )
    cause = describe_exception(error)
    return f"is missing, truncated or not a Lightning checkpoint ({cause}). Check `ckpt_path`."


def _read_shards(directory: Path) -> dict[str, Any]:
    """Return the full weights of a distributed checkpoint, without the optimizer states."""
    from torch.distributed import checkpoint  # Some builds of torch lack this module.

    reader = checkpoint.FileSystemReader(directory)
    metadata: Any = reader.read_metadata().state_dict_metadata
    weights = {
        name: torch.empty(x.size, dtype=x.properties.dtype) if hasattr(x, "size") else None
        for name, x in metadata.items()
        if name.startswith("state_dict.")
    }
    try:
        checkpoint.load(weights, storage_reader=reader, no_dist=True)
    except checkpoint.CheckpointException as error:  # Not a subclass of `Exception`.
        raise OSError("a shard cannot be read") from error
    return {name.removeprefix("state_dict."): tensor for name, tensor in weights.items()}


def hash_checkpoint(checkpoint: Mapping[str, Any]) -> str | None:
    """Hash the weights and ranges of `checkpoint`. Return None if this rank has only a shard."""
    entry = checkpoint.get(CHECKPOINT_KEY)
    ranges = entry.get("ranges") if isinstance(entry, dict) else None
    tensors = flatten_value([dict(checkpoint.get("state_dict", {})), ranges])[0]
    is_complete = all(type(x) in (Tensor, nn.Parameter) and not x.is_meta for x in tensors)
    return hash_tensors(tensors) if is_complete else None


def _restore_controller(controller: Controller, checkpoint: Any, is_fitting: bool) -> None:
    """Load the ranges of `checkpoint`, unless the current ones were calibrated for its weights."""
    calibrated_for = controller.run_state.calibrated_for
    if not is_fitting and calibrated_for and calibrated_for == hash_checkpoint(checkpoint):
        controller.clear_inherited_flag()
    else:
        controller.load_state_dict(checkpoint.get(CHECKPOINT_KEY))
