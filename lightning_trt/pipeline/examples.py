"""Select or synthesize the example calls that a model is exported from."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from lightning_trt.artifact.manifest import Partition
from lightning_trt.capture.calls import Call
from lightning_trt.capture.modules import Modules, format_module_path, has_forward
from lightning_trt.capture.object_graph import search_objects
from lightning_trt.capture.recorder import record_child_calls
from lightning_trt.capture.structural_copies import find_structural_copies
from lightning_trt.capture.structure import from_tree
from lightning_trt.capture.tensor_statistics import generate_tensor
from lightning_trt.errors import LightningTRTError
from lightning_trt.export.number_inputs import list_number_paths
from lightning_trt.opaque import Digest, compute_digest
from lightning_trt.pipeline.controller import Controller


def select_calls(
    controller: Controller, targets: Sequence[str], example_input: Any, only_latest: bool = False
) -> list[Call]:
    """Return `example_input` as a call, else recorded calls, else synthetic ones."""
    modules = controller.modules
    if example_input is not None:
        if len(targets) > 1:
            raise LightningTRTError(
                f"`example_input` is one call, but the export targets are {list(targets)}. Omit it."
            )
        call = bind_example(modules, targets[0], example_input, "example_input")
        return [replace(call, source="example")]
    calls = []
    for target in targets:
        target_calls = _get_recorded_calls(controller, target)
        # `module` may name a submodule of the target whose calls were recorded.
        for parent in controller.run_state.export_targets or ():
            if not target_calls and parent in modules and target in modules.get_subtrees(parent):
                for call in _get_recorded_calls(controller, parent):
                    target_calls += record_child_calls(modules, call, target)
        calls += target_calls[-1:] if only_latest else target_calls
        # These are the calls that a step has made itself, as `generate` does of an encoder.
        for path in () if only_latest else modules.get_subtrees(target).keys() - {*targets}:
            calls += controller.samples.get_examples(path)
    default = getattr(modules.model, "example_input_array", None)
    if not calls and default is not None and len(targets) == 1:
        call = bind_example(modules, targets[0], default, "example_input_array")
        return [replace(call, source="example")]
    if not calls:
        raise LightningTRTError(
            f"No call of {' or '.join(map(format_module_path, targets))} was recorded to export "
            "from. Pass `example_input=` to TRTExportCallback, or run `trainer.test`."
        )
    return calls


def infer_targets(modules: Modules) -> tuple[str, ...]:
    """Return the model if it has a `forward`, else its only child with parameters."""
    if has_forward(modules.model):
        return ("",)
    children = modules.model.named_children()
    networks = [name for name, child in children if name in modules and list(child.parameters())]
    if len(networks) != 1:
        raise LightningTRTError(
            f"{type(modules.model).__name__} has no `forward`, and no step has determined the "
            f"export target. Name it with `module=`, out of {networks}."
        )
    return (networks[0],)


def create_partition_call(controller: Controller, partition: Partition) -> Call | None:
    """Synthesize a call that `partition` accepts, or return None if a tensor's shape is unknown."""
    if partition.resizing is not None:
        return _create_detector_call(controller, partition)
    tensors = {
        spec.name: torch.empty(spec.opt, dtype=getattr(torch, spec.dtype), device="meta")
        for spec in partition.inputs
    }
    for call in _get_recorded_calls(controller, partition.module):
        tensors = call.map_tensors(lambda tensor: tensor.to("meta")).named_tensors | tensors
    try:
        arguments = {name: from_tree(tree, tensors) for name, tree in partition.arguments.items()}
    except LookupError:
        return None
    parameters = inspect.signature(controller.modules[partition.module].forward).parameters
    variadic_count = sum(name not in parameters and name.startswith("input_") for name in arguments)
    named_count = sum(p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters.values())
    positional_count = named_count + variadic_count if variadic_count else 0
    call = Call(partition.module, arguments, positional_count)
    return _fill_meta_call(controller, replace(call, number_paths=list_number_paths(partition)))


def _create_detector_call(controller: Controller, partition: Partition) -> Call:
    """Synthesize a call with a list of images, and None for other required arguments."""
    (name,) = partition.arguments
    batch_size, *shape = partition.inputs[0].opt
    parameters = inspect.signature(controller.modules[partition.module].forward).parameters.values()
    required = (p for p in parameters if p.default is p.empty and p.kind == p.POSITIONAL_OR_KEYWORD)
    images = [torch.empty(shape, device="meta") for _ in range(batch_size)]
    arguments = dict.fromkeys(parameter.name for parameter in required) | {name: images}
    return _fill_meta_call(controller, Call(partition.module, arguments, 0))


def _get_recorded_calls(controller: Controller, path: str) -> list[Call]:
    """Return the real calls of the module at `path`, else synthetic ones from the call log."""
    if calls := controller.get_example_calls(path):
        return calls
    sources = (path, *find_structural_copies(controller.modules, path))
    meta_calls = next(filter(None, map(controller.run_state.call_log.list_meta_calls, sources)), [])
    return [_fill_meta_call(controller, replace(call, path=path)) for call in meta_calls]


def _fill_meta_call(controller: Controller, call: Call) -> Call:
    """Fill `call` with noise that has the statistics of the data, and restore digested strings."""
    statistics = controller.run_state.statistics.inputs.get(call.path, {})
    tensors = {k: generate_tensor(x, k, statistics.get(k)) for k, x in call.named_tensors.items()}
    call = call.replace_tensors([tensors[name] for name in call.tensor_names])
    call = replace(call, source="synthetic")
    leaves = dict(call.structure.iterate_leaves())
    digests = {path: leaf.value for path, leaf in leaves.items() if isinstance(leaf.value, Digest)}
    strings = search_objects(controller.modules.model, None).strings if digests else ()
    texts = {compute_digest(text): text for text in strings}
    call = call.replace_constants({path: texts[x] for path, x in digests.items() if x in texts})
    unresolved = [path for path, digest in digests.items() if digest not in texts]
    unresolved += [path for path, leaf in leaves.items() if leaf.kind == "ignored"]
    prefixes = {path[:length] for path in unresolved for length in range(len(path) + 1)}
    subtrees = call.structure.iterate_constant_subtrees()
    return call.replace_with_sentinels(path for path, _ in subtrees if path in prefixes)


def bind_example(modules: Modules, path: str, example: Any, argument: str) -> Call:
    """Bind `example` as Lightning does: a tuple as positional arguments, a dict as keywords."""
    candidates: list[tuple[tuple[Any, ...], dict[str, Any]]] = [((example,), {})]
    if isinstance(example, tuple | Mapping):
        candidates.insert(0, ((), dict(example)) if isinstance(example, Mapping) else (example, {}))
    signature = inspect.signature(modules[path].forward)
    for args, kwargs in candidates:
        try:
            signature.bind(*args, **kwargs)
        except TypeError:
            continue
        return Call.from_arguments(path, modules[path], args, kwargs)
    raise LightningTRTError(
        f"`{argument}` does not match the `forward{signature}` of {format_module_path(path)}. Pass "
        "a tensor, a tuple of its arguments, or a dict of its keyword arguments, without labels."
    )
