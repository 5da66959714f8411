"""Replace reducing scatters, which TensorRT-RTX lacks, by comparing each index with each target.

The cost is the product of their counts, so only scatters that the export marked small are replaced.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from lightning_trt.artifact import editing, nodes
from lightning_trt.artifact.operators import SMALL_SCATTER_KEY

# For each reduction, the operator that applies it along an axis, and the binary operator.
_REDUCTION_OPS = {
    "add": ("ReduceSum", "Add"),
    "mul": ("ReduceProd", "Mul"),
    "max": ("ReduceMax", "Max"),
    "min": ("ReduceMin", "Min"),
}


def densify_scatters(graph: ir.Graph) -> bool:
    scatters = [node for node in graph.all_nodes() if node.op_type == "ScatterElements"]
    scatters = [node for node in scatters if SMALL_SCATTER_KEY in node.metadata_props]
    for node in scatters:
        _densify_scatter(node)
    return bool(scatters)


def _densify_scatter(node: ir.Node) -> None:
    data, indices, updates = node.inputs
    output = node.outputs[0]
    assert node.graph is not None and output.shape is not None and output.dtype is not None
    add_constant = partial(editing.add_constant, node.graph)

    def add_node(op: str, *operands: Any, dtype: Any = ir.DataType.INT64, **attributes: int) -> Any:
        inputs = [x if isinstance(x, ir.Value) else add_constant(np.asarray(x)) for x in operands]
        value = editing.add_node(node, op, inputs, dtype, **attributes)
        value.shape = None
        return value

    rank = len(output.shape)
    axis = node.attributes.get_int("axis", 0) % rank
    reduction = node.attributes.get_string("reduction", "add")
    source = nodes.get_producer(indices)
    if source is not None and source.op_type == "Expand":
        # Each distinct index is compared once.
        base = source.inputs[0]
        indices = base if base and base.shape and len(base.shape) == rank else indices
    size = add_node("Gather", add_node("Shape", data), axis)
    targets = add_node("Unsqueeze", add_node("Range", 0, size, 1), np.arange(1, rank - axis + 1))
    indices = add_node("Unsqueeze", indices, [axis])
    is_match = add_node("Equal", indices, targets, dtype=ir.DataType.BOOL)
    updates = add_node("Unsqueeze", updates, [axis], dtype=output.dtype)
    neutral = _get_neutral_element(reduction, output.dtype)
    terms = add_node("Where", is_match, updates, neutral, dtype=output.dtype)
    reducing_op, combining_op = _REDUCTION_OPS[reduction]
    reduced = add_node(reducing_op, terms, [axis + 1], dtype=output.dtype, keepdims=0)
    result = add_node(combining_op, data, reduced, dtype=output.dtype)
    result.shape = output.shape
    editing.bypass_node(node, result)
    result.name = output.name


def _get_neutral_element(reduction: str, dtype: ir.DataType) -> np.ndarray:
    low, high = (-np.inf, np.inf) if dtype.is_floating_point() else (dtype.min, dtype.max)
    return np.array({"add": 0, "mul": 1, "max": low, "min": high}[reduction], dtype.numpy())
