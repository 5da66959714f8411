"""Hash everything that an export depends on, so that a stale export is never tested."""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Mapping, Sequence
from enum import Enum
from importlib.metadata import version
from itertools import count, islice
from numbers import Number
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn
from torchmetrics import Metric, MetricCollection

from lightning_trt.artifact.trees import PRIMITIVE_TYPES
from lightning_trt.capture.code_names import describe_code, get_package
from lightning_trt.capture.members import is_constant, is_instance
from lightning_trt.capture.modules import FRAMEWORK_ATTRIBUTES, Modules, has_hooks
from lightning_trt.capture.object_graph import CALL_METHODS, ObjectGraph
from lightning_trt.capture.replica import Replica
from lightning_trt.capture.structure import flatten_value
from lightning_trt.simulation.state import QuantizationState

# These limit the cost of hashing a module attribute that is a large or deeply nested container.
_MAX_ITEM_COUNT = 256
_MAX_NESTING_DEPTH = 3
_TYPES_HASHED_BY_NAME = (type, BuiltinFunctionType, MethodDescriptorType, ModuleType)
_TYPES_HASHED_BY_REPR = (Enum, Number, np.generic, bytes, range, slice, torch.dtype)


def compute_fingerprint(
    modules: Modules, targets: Sequence[str], state: QuantizationState | None, settings: Any
) -> str:
    """Hash `state`, `settings`, and the code and data that the export `targets` read in eval."""
    state_tensors, structure = flatten_value(state and state.to_dict())
    header = version("lightning-trt"), settings, structure.to_tree(map(str, count()))
    digest = hashlib.sha256(repr(header).encode())
    _add_tensors(digest, state_tensors)
    for target in targets:
        replica = Replica(modules, target, precision="original")
        _add_modules(digest, replica.modules.get_subtrees(target))
        graph = ObjectGraph(replica.module.modules(), ignored_classes=(Metric, MetricCollection))
        graph.add_root(replica.module, CALL_METHODS, follows_unmentioned=False)
        _add_objects(digest, graph)
    return digest.hexdigest()


def _add_modules(digest: Any, modules: Mapping[str, nn.Module]) -> None:
    """Add the path, class, primitive attributes and source files of each of `modules`."""
    sources = set()
    for path, module in modules.items():
        digest.update(repr((path, type(module).__qualname__, _list_settings(module))).encode())
        for cls in type(module).mro():
            sources.add(getattr(sys.modules.get(cls.__module__), "__file__", None))
    files = (Path(source) for source in sources if source)
    for source_code in sorted(file.read_bytes() for file in files if file.is_file()):
        digest.update(source_code)


def _add_objects(digest: Any, graph: ObjectGraph) -> None:
    """Add the contents of every object and variable in `graph`."""
    indices = {key: index for index, key in enumerate(graph.nodes)}

    def get_stable_id(value: Any) -> Any:
        """Return an identifier of `value` that is the same in every process."""
        if is_constant(value) or is_instance(value, _TYPES_HASHED_BY_REPR):
            return repr(value)
        if is_instance(value, _TYPES_HASHED_BY_NAME):
            return getattr(value, "__qualname__", value.__name__)
        if get_package(type(value)) == "omegaconf":  # Its repr does not resolve interpolations.
            return repr(value)
        return indices.get(id(value))

    for node in graph.nodes.values():
        value = node.value
        contents = [(get_stable_id(key), get_stable_id(item)) for key, item in node.items]
        if is_instance(value, set | frozenset):
            contents = sorted(str(item) for _, item in contents)  # type: ignore[misc]
        attributes = (item for item in node.attributes.items() if graph.is_mentioned(item[0]))
        contents += [(name, get_stable_id(x)) for name, x in attributes if name != "training"]
        digest.update(repr((type(value).__qualname__, contents)).encode())
        if is_instance(value, torch.Tensor):
            tensors, structure = flatten_value(vars(value))
            _add_tensors(digest, [value, *tensors])
            digest.update(repr(list(map(get_stable_id, structure.iterate_constants()))).encode())
        elif is_instance(value, torch.jit.ScriptModule):
            _add_tensors(digest, list(value.state_dict().values()))
        elif is_instance(value, np.ndarray) and not value.dtype.hasobject:
            digest.update(repr((value.dtype, value.shape)).encode() + value.tobytes())
        elif type(value) is FunctionType:
            digest.update(describe_code(value.__code__))
    variables = [(reference.key, get_stable_id(x)) for reference, x in graph.variables.values()]
    digest.update(repr(variables).encode())


def hash_tensors(tensors: Sequence[torch.Tensor]) -> str:
    digest = hashlib.sha256()
    _add_tensors(digest, tensors)
    return digest.hexdigest()


def _add_tensors(digest: Any, tensors: Sequence[torch.Tensor]) -> None:
    for tensor in tensors:
        if not nn.parameter.is_lazy(tensor):
            dense = tensor.detach().to_dense().cpu().contiguous()
            digest.update(dense.reshape(-1).view(torch.uint8).numpy().data)


def _list_settings(module: nn.Module) -> list[Any]:
    """Return the primitive values that a module's code may read, such as flags and thresholds."""
    attributes = (item for item in vars(module).items() if item[0] not in FRAMEWORK_ATTRIBUTES)
    settings = ((name, _extract_primitives(x, _MAX_NESTING_DEPTH)) for name, x in attributes)
    return [has_hooks(module), *(item for item in settings if item[1] not in (None, []))]


def _extract_primitives(value: Any, depth: int) -> Any:
    if isinstance(value, PRIMITIVE_TYPES):
        return value
    if not depth or callable(value) or isinstance(value, torch.Tensor):
        return None
    if not isinstance(value, dict | list | tuple):
        value = getattr(value, "__dict__", {})
    items = dict.items(value) if isinstance(value, dict) else enumerate(value)
    primitives = ((k, _extract_primitives(x, depth - 1)) for k, x in islice(items, _MAX_ITEM_COUNT))
    return [item for item in primitives if item[1] not in (None, [])]
