"""The state of a run and its checkpoint format, which `torch.load(weights_only=True)` can read."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict

import torch

from lightning_trt.calibration.training import TrainingProgress
from lightning_trt.capture.call_log import CallLog
from lightning_trt.capture.calls import Call, make_unique_names
from lightning_trt.capture.modules import Modules
from lightning_trt.capture.operators import WEIGHTED_LAYOUTS
from lightning_trt.errors import LightningTRTError, check_format
from lightning_trt.messages import describe_exception
from lightning_trt.pipeline import redaction
from lightning_trt.pipeline.validation_history import ValidationHistory
from lightning_trt.simulation.call_statistics import Statistics
from lightning_trt.simulation.state import QuantizationState

CHECKPOINT_KEY = "lightning_trt"
FORMAT = 2


class StoredTraining(TypedDict):
    """The stored keys of `TrainingProgress`."""

    origin: int
    done: int
    state: dict[str, Any] | None
    unmended: dict[str, Any] | None
    waiting: bool
    steps: dict[str, Any] | None
    fine_tuning: bool
    calibration_error: float


class StoredRun(TypedDict):
    """A checkpoint's stored keys, to which the controller adds "samples". See docs/api.md."""

    format: int
    roots: tuple[str, ...] | None
    calls: Any
    evaluated: tuple[str, ...] | None
    statistics: dict[str, Any]
    calibrated_for: str | None
    validations: dict[str, Any]
    ranges: dict[str, Any] | None
    training: StoredTraining | None


@dataclass
class RunState:
    """Everything that a run has recorded and calibrated for a model, except its samples."""

    # The modules that training steps call, and those that evaluation calls if they differ.
    trained_targets: tuple[str, ...] | None = None
    evaluated_targets: tuple[str, ...] | None = None
    call_log: CallLog = field(default_factory=CallLog)
    # The ranges for evaluation and export.
    state: QuantizationState | None = None
    # The number of training batches after which `state` was last updated.
    state_batch_count: int | None = None
    progress: TrainingProgress | None = None
    statistics: Statistics = field(default_factory=Statistics)
    # A hash of the checkpoint or the weights that `calibrate` computed the ranges for.
    calibrated_for: str | None = None
    validations: ValidationHistory = field(default_factory=ValidationHistory)
    tensor_reads: redaction.TensorReads = field(default_factory=redaction.TensorReads)

    @property
    def export_targets(self) -> tuple[str, ...] | None:
        return self.evaluated_targets or self.trained_targets

    def redact_unread_arguments(self, modules: Modules, examples: Sequence[Call]) -> None:
        """Find the arguments that the model reads. `to_dict` omits the values of all others."""
        redaction.redact_constants(modules, self.call_log, examples)
        self.tensor_reads.trace_calls(modules, examples)
        inputs = self.statistics.inputs
        for path in {call.path for call in examples} & inputs.keys():
            inputs[path] = self.tensor_reads.select_items(inputs[path])

    def redact_samples(self, stored: dict[str, Any]) -> dict[str, Any]:
        """Return the result of `Samples.dump_statistics` without the entries of unread tensors."""
        batches = [list(map(self.tensor_reads.select_items, batch)) for batch in stored["outlines"]]
        return stored | {"outlines": batches}

    def to_dict(self, resumable: bool) -> StoredRun:
        return {
            "format": FORMAT,
            "roots": self.trained_targets,
            "calls": self.call_log.dump_entries(redact=True),
            "evaluated": self.evaluated_targets,
            "statistics": self.statistics.to_dict(),
            "calibrated_for": self.calibrated_for,
            "validations": self.validations.to_dict(),
            "ranges": self.state.to_dict() if self.state else None,
            "training": _dump_progress(self.progress) if resumable and self.progress else None,
        }

    @classmethod
    def from_dict(cls, stored: Any) -> RunState:
        try:
            check_format("The checkpoint's entry of ranges", stored["format"], FORMAT)
            stored = _migrate_format_1(stored) if stored["format"] == 1 else stored
            run_state = cls(stored["roots"], stored["evaluated"])
            run_state.statistics = Statistics.from_dict(stored["statistics"])
            run_state.call_log.load_entries(stored["calls"], is_redacted=True)
            run_state.calibrated_for = stored.get("calibrated_for")
            run_state.validations = ValidationHistory.from_dict(stored.get("validations", {}))
            run_state.state = _load_state(stored["ranges"])
            if stored["training"]:
                run_state.progress = progress = _load_progress(stored["training"])
                run_state.state_batch_count = progress.batch_count if run_state.state else None
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise LightningTRTError(
                f"The checkpoint's `{CHECKPOINT_KEY}` entry is damaged "
                f"({describe_exception(error)}). Use another checkpoint, or load only the weights "
                "and run `QATCallback.calibrate`."
            ) from error
        return run_state


def _dump_progress(progress: TrainingProgress) -> StoredTraining:
    return {
        "origin": progress.batch_offset,
        "done": progress.batch_count,
        "state": progress.state.to_dict(include_observers=True) if progress.state else None,
        "unmended": progress.base_state.to_dict() if progress.base_state else None,
        "waiting": progress.is_suspended,
        "steps": progress.lsq_state,
        "fine_tuning": progress.is_fine_tuning,
        "calibration_error": progress.calibration_error,
    }


def _load_progress(stored: StoredTraining) -> TrainingProgress:
    return TrainingProgress(
        batch_offset=stored["origin"],
        batch_count=stored["done"],
        state=_load_state(stored["state"]),
        base_state=_load_state(stored["unmended"]),
        is_suspended=stored.get("waiting", False),
        lsq_state=stored.get("steps"),
        is_fine_tuning=stored.get("fine_tuning", False),
        calibration_error=stored.get("calibration_error", 0.0),
    )


def _load_state(stored: dict[str, Any] | None) -> QuantizationState | None:
    return QuantizationState.from_dict(stored) if stored else None


def _migrate_format_1(stored: dict[str, Any]) -> dict[str, Any]:
    # A run that format 1 kept in float has no scales, so it is calibrated when it resumes.
    if training := stored.get("training"):
        training = training | {"state": _migrate_state(training["state"]), "unmended": None}
    return stored | {
        "evaluated": None,
        "statistics": Statistics().to_dict(),
        "calls": list(map(_migrate_call, stored["calls"])),
        "ranges": _migrate_state(stored.get("ranges")),
        "training": training,
    }


def _migrate_state(state: dict[str, Any] | None) -> dict[str, Any] | None:
    """Convert from format 1, which had INT8 at points without a reason, and lists as tensors."""
    if state is None:
        return None

    def to_tensors(**lists: Any) -> dict[str, Any]:
        return {k: torch.tensor(x, dtype=torch.float32) for k, x in lists.items() if x is not None}

    points = list(map(dict, state["plan"]["sites"]))
    groups = state["ranges"].items()
    for point in points:
        point["why"] = point.pop("reason")
        point["input_format"] = point_format = None if point["why"] else "int8"
        point["weight_format"] = point_format if point["kind"] in WEIGHTED_LAYOUTS else None
    return state["plan"] | {
        "sites": points,
        "activations": {k: to_tensors(scale=x["scale"], smoothing=x["factors"]) for k, x in groups},
        "weights": {p["name"]: to_tensors(bias=state["offsets"].get(p["name"])) for p in points},
        "observers": {name: group["observer"] for name, group in groups if "observer" in group},
    }


def _migrate_call(call: dict[str, Any]) -> dict[str, Any]:
    """Convert from format 1, which numbered a call's tensors and had its own argument tree."""
    unique_names = make_unique_names(_list_tensor_paths(call["arguments"]))
    names = [unique_names[index] for index in call["firsts"]]
    return {key: call[key] for key in ("module", "training", "positional")} | {
        "arguments": dict(_migrate_tree(call["arguments"], iter(names))["dict"]),
        "types": {name: dtype for name, (dtype, _) in zip(names, call["types"], strict=True)},
        "profile": {k: dict(zip(names, x, strict=True)) for k, x in call["extent"].items()},
        "on_host": (),
    }


def _list_tensor_paths(node: dict[str, Any]) -> list[tuple[Any, ...]]:
    items = zip(node["keys"], map(_list_tensor_paths, node["children"]), strict=True)
    return [()] if node["kind"] == "tensor" else [(key, *p) for key, paths in items for p in paths]


def _migrate_tree(node: dict[str, Any], names: Iterator[str]) -> dict[str, Any]:
    if node["kind"] == "tensor":
        return {"tensor": next(names)}
    if node["kind"] == "metadata":
        return {"ignored": True}
    if node["kind"] == "constant":
        return {"constant": node["value"]}
    children = [_migrate_tree(child, names) for child in node["children"]]
    items = list(zip(node["keys"], children, strict=True))
    tree = {"tuple": children} if node["kind"] == "sequence" else {"dict": items}
    return tree | {"class": node["class"]}
