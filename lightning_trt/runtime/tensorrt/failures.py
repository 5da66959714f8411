"""TensorRT's errors. Its messages about ONNX nodes are translated to the user's module paths."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import onnx_ir as ir

from lightning_trt.artifact import nodes
from lightning_trt.artifact.operators import find_rtx_unsupported_nodes
from lightning_trt.errors import LightningTRTError

_MAX_SHOWN_MESSAGES = 4


class TensorRTError(LightningTRTError):
    """TensorRT failed. `cause` is the text that it logged."""

    def __init__(self, message: str, cause: str = "") -> None:
        super().__init__(message)
        self.cause = cause


class StartError(TensorRTError):
    """An installed TensorRT cannot work on this machine, for any graph."""


class BuildError(TensorRTError):
    """TensorRT rejected a graph. `modules` has the paths of the modules that its messages name."""

    def __init__(
        self, message: str, modules: Sequence[str] = (), excludable: bool = False, cause: str = ""
    ) -> None:
        super().__init__(message, cause)
        self.modules = tuple(modules)
        # Whether the cause is a missing INT8 kernel for layers that `exclude` can name.
        self.is_excludable = excludable


class UnsupportedInRtxError(BuildError):
    """TensorRT-RTX rejected an operator that standard TensorRT supports. `cause` names it."""


def is_out_of_memory(cause: str) -> bool:
    pattern = (
        r"out ?of ?memory|insufficient workspace|within workspace limit"
        r"|initialization failure with error:? 2\b"
    )
    return re.search(pattern, cause, re.IGNORECASE) is not None


def create_build_error(compiler: str, onnx_path: Path, messages: Sequence[str]) -> TensorRTError:
    """Return the error for a failed parse or build, with a fix that depends on its `messages`."""
    text = "; ".join(messages)
    cause = "; ".join(messages[:_MAX_SHOWN_MESSAGES]).rstrip(".") or "no cause was logged"
    # Only the last message counts, since a build also logs each kernel that it skips for its size.
    if messages and is_out_of_memory(messages[-1]):
        return TensorRTError(
            f"{compiler} has too little GPU memory to build {onnx_path.name}: {cause}. "
            "Free some, allow a larger `workspace`, or reduce the maximum shapes with `shapes=`.",
            messages[-1],
        )
    model = nodes.load_model(onnx_path)
    prefix = f"{compiler} cannot build {onnx_path.name}"
    if "RTX" in compiler and messages and (unsupported := _find_rtx_failures(model, messages[0])):
        modules = _list_modules(node.name or "" for node in unsupported)
        op_types = " and ".join(dict.fromkeys(node.op_type for node in unsupported))
        location = _format_modules(modules)
        cause = f"it lacks this use of {op_types} at {location}, which standard TensorRT has"
        message = f'{prefix}: {cause}. Use the backend "tensorrt".'
        return UnsupportedInRtxError(message, modules, cause=cause)
    op_by_node = {node.name: node.op_type for node in model.graph.all_nodes() if node.name}
    failed_nodes = _find_names(op_by_node, text)
    modules = _list_modules(failed_nodes)
    excludable_paths = []
    if "Could not find any implementation" in text:
        # A fused kernel also names its neighbours, but the weighted node is the unsupported one.
        weighted = _list_modules(n for n in failed_nodes if op_by_node[n] in nodes.WEIGHTED_OPS)
        excludable_paths = [path for path in weighted or modules if path]
        fix = "No kernel exists for these layers on this GPU. " + (
            f"Keep them in float with QATCallback(exclude={excludable_paths!r})."
            if excludable_paths
            else 'Try TRTExportCallback(float_dtype="float32").'
        )
    elif "plugin" in text.lower():
        fix = "Pass the library that implements the operator with `plugins=` or `--plugin`."
    else:
        fix = "Rewrite that operation, or deploy the modules around it with `module=`."
    location = f" at {_format_modules(modules)}" if modules else ""
    return BuildError(f"{prefix}{location}: {cause}. {fix}", modules, bool(excludable_paths), cause)


def _find_rtx_failures(model: ir.Model, message: str) -> list[ir.Node]:
    """Return the nodes that only standard TensorRT supports, if `message` is about one of them."""
    unsupported = find_rtx_unsupported_nodes(model)
    # The message about a scatter names no node.
    keys = ("reduction type" if n.op_type == "ScatterElements" else n.op_type for n in unsupported)
    return unsupported if any(key in message for key in keys) else []


def _format_modules(paths: Iterable[str]) -> str:
    return ", ".join(repr(path) if path else "the root module" for path in paths)


def _find_names(names: Iterable[str], text: str) -> list[str]:
    # Longest first, since the name of a root module's node is a suffix of other names.
    pattern = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    return re.findall(rf"(?<!\w)(?:{pattern})(?![^\W_])", text) if pattern else []


def _list_modules(node_names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(map(nodes.get_module_path, node_names)))
