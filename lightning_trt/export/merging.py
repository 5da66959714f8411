"""Merge two traces that took different branches on sizes but produced the same graph.

For example, `if (height, width) == (16, 16)` has three paths but only two outcomes.
"""

from __future__ import annotations

import hashlib
from dataclasses import replace

import onnx_ir as ir

from lightning_trt.artifact import conditions
from lightning_trt.artifact.manifest import Output, Partition


def compute_graph_digest(graph: ir.Graph) -> bytes | None:
    """Hash the computation of `graph`, ignoring node order and names. None if it has subgraphs."""
    digests = {value: _hash_items(value.name) for value in graph.inputs}
    for value in graph.initializers.values():
        digests[value] = _hash_constant(value.const_value)
    for node in graph:
        attributes = sorted(node.attributes.items())
        if any(isinstance(attribute.value, ir.Graph) for _, attribute in attributes):
            return None
        constants = [(name, _hash_constant(attribute.value)) for name, attribute in attributes]
        inputs = [None if value is None else digests[value] for value in node.inputs]
        for index, value in enumerate(node.outputs):
            digests[value] = _hash_items(node.domain, node.op_type, constants, inputs, index)
    return _hash_items([digests[value] for value in graph.outputs])


def merge_conditions(partition: Partition, other: Partition) -> Partition | None:
    """Return `partition`, made valid also where `other` is. Their graph digests must be equal.

    Returns None if their dimensions or outputs differ, or the merged condition is too long.
    """
    if _get_interface(partition) != _get_interface(other):
        return None
    merged = [condition for condition in partition.conditions if condition in other.conditions]
    branches = [[f"({c})" for c in x.conditions if c not in merged] for x in (partition, other)]
    if all(branches):
        merged.append(" or ".join(" and ".join(branch) for branch in branches))
    try:
        conditions.validate_conditions(merged)
    except ValueError:
        return None
    outputs = tuple(map(_merge_shapes, partition.outputs, other.outputs))
    return replace(partition, conditions=tuple(merged), outputs=outputs)


def _get_interface(partition: Partition) -> object:
    dims = [[dim or n for dim, n in zip(x.dims, x.opt, strict=True)] for x in partition.inputs]
    outputs = [replace(spec, shape=None) for spec in partition.outputs]
    return dims, partition.arguments, partition.result, outputs


def _merge_shapes(first: Output, second: Output) -> Output:
    """Return `first` with an unknown size on each axis on which the two traces disagree."""
    if first.shape is None or second.shape is None:
        return replace(first, shape=None)
    pairs = zip(first.shape, second.shape, strict=False)
    return replace(first, shape=tuple(a if a == b else None for a, b in pairs))


def _hash_constant(value: object) -> bytes:
    if not isinstance(value, ir.TensorProtocol):
        return _hash_items(value)
    return _hash_items(value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest())


def _hash_items(*items: object) -> bytes:
    return hashlib.sha256(repr(items).encode()).digest()
