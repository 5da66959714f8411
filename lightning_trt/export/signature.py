"""Describe which arguments of `forward` a call of the export may omit, and their defaults."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from torch import nn

from lightning_trt.artifact.manifest import Partition, Signature
from lightning_trt.artifact.trees import KeyPath, Structure, Tree
from lightning_trt.capture.calls import Call
from lightning_trt.capture.modules import Modules
from lightning_trt.capture.structure import flatten_value
from lightning_trt.export.equivalence import record_run
from lightning_trt.export.omission import omit_values

# Equals no digest, so an argument whose default contains a tensor can only be omitted.
_UNMATCHABLE_TREE: Tree = {"opaque": ""}


def describe_signature(module: nn.Module, argument_names: Collection[str]) -> Signature:
    """Return the signature of `module.forward`. `argument_names` supplies the names of `*args`."""
    parameters = inspect.signature(module.forward).parameters.values()
    positional_names = [x.name for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD]
    while (name := f"input_{len(positional_names)}") in argument_names:
        positional_names.append(name)
    defaults = {}
    for parameter in (x for x in parameters if x.default is not x.empty):
        tensors, structure = flatten_value(parameter.default)
        defaults[parameter.name] = _UNMATCHABLE_TREE if tensors else structure.to_tree(iter(()))
    return Signature(tuple(positional_names), defaults)


def add_signature(modules: Modules, partition: Partition, call: Call) -> Partition:
    """Return `partition` with its signature, and with the arguments marked that must be present.

    The graph has no input for an unread tensor, yet `forward` may branch on `tensor is None`.
    """
    signature = describe_signature(modules[call.path], call.arguments)
    partition = replace(partition, signature=signature, arguments=call.to_trees())
    used_names = {spec.name for spec in partition.inputs}
    used_names.update(partition.result_structure.tensor_names)
    candidates = [
        path
        for path, tree in _find_unused(call.structure, partition.argument_structure, used_names)
        if len(path) > 1 or tree.kind != "constant" or path[0] not in signature.defaults
    ]
    if not candidates or partition.resizing:
        return partition
    expected = record_run(modules, call).select_outputs(partition.result_structure)

    def is_result_changed(paths: Sequence[KeyPath]) -> bool | None:
        """Whether omitting the values at `paths` changes the result. None if `forward` raises."""
        try:
            return not expected.is_subset_of(record_run(modules, omit_values(call, paths)))
        except Exception:
            return None

    if len(candidates) > 1 and is_result_changed(candidates) is False:
        return partition
    required_leaves = {
        leaf_path: replace(leaf, is_required=True)
        for path in candidates
        if is_result_changed([path])
        for leaf_path, leaf in call.structure.get_child(path).iterate_leaves(path)
    }
    tree = call.structure.replace_subtrees(required_leaves).to_tree(iter(call.tensor_names))
    return replace(partition, arguments=dict(tree["dict"]))


def _find_unused(
    structure: Structure, exported: Structure, used_names: set[str], prefix: KeyPath = ()
) -> Iterator[tuple[KeyPath, Structure]]:
    """Yield the maximal subtrees with no tensor in `used_names` and no constant except None."""
    subtrees = exported.children
    for key, child, subtree in zip(structure.keys, structure.children, subtrees, strict=False):
        if subtree.has_constants or not used_names.isdisjoint(subtree.tensor_names):
            yield from _find_unused(child, subtree, used_names, (*prefix, key))
        elif structure.kind == "mapping" or child.has_tensors:
            yield (*prefix, key), subtree
