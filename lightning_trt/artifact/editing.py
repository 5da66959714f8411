"""ONNX graph edits that several passes share."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from lightning_trt.artifact import nodes
from lightning_trt.artifact.nodes import DQ, Q

# Node metadata: the path of the module that a node came from.
MODULE_KEY = "module"
# Node metadata: present if the node must stay in FP32.
KEEP_FP32_KEY = "precise"

_name_counter = count()


def add_constant(graph: ir.Graph, array: np.ndarray) -> ir.Value:
    tensor = ir.tensor(array)
    value = ir.val(f"new_{next(_name_counter)}", tensor.dtype, array.shape, const_value=tensor)
    graph.register_initializer(value)
    return value


def add_node(
    before: ir.Node, op: str, inputs: Sequence[ir.Value | None], dtype: ir.DataType, **attrs: Any
) -> ir.Value:
    """Insert a node whose result has the shape of its first input, and return that result."""
    assert before.graph is not None and inputs[0] is not None
    # The name keeps the module path of `before`, which a compiled plan then reports.
    name = f"{before.name}.{op}_{next(_name_counter)}"
    node = ir.node(op, inputs, attrs, name=name, metadata_props=dict(before.metadata_props))
    before.graph.insert_before(before, node)
    value = node.outputs[0]
    value.name = f"new_{next(_name_counter)}"
    value.dtype = dtype
    value.shape = inputs[0].shape
    return value


def append_node(
    value: ir.Value, op: str, constants: Sequence[np.ndarray], dtype: ir.DataType
) -> ir.Value:
    """Apply `op` to `value` and `constants`, and return the result, which replaces `value`."""
    producer = value.producer()
    assert producer is not None and producer.graph is not None
    graph = producer.graph
    operands = [add_constant(graph, np.asarray(array, dtype.numpy())) for array in constants]
    result = add_node(producer, op, [value, *operands], dtype)
    node = result.producer()
    assert node is not None
    graph.insert_after(producer, node)
    value.replace_all_uses_with(result, replace_graph_outputs=True)
    node.replace_input_with(0, value)
    value.name, result.name = result.name, value.name
    return result


def add_cast(before: ir.Node, x: ir.Value | None, to: ir.DataType) -> ir.Value:
    return add_node(before, "Cast", [x], to, to=int(to))


def add_qdq_pair(before: ir.Node, x: ir.Value, scale: ir.Value, to: ir.DataType) -> ir.Value:
    """Insert Q and DQ on `x`. The zero point is explicit, since ONNX defaults to UINT8."""
    assert before.graph is not None
    zero = add_constant(before.graph, np.zeros((), to.numpy()))
    quantized = add_node(before, Q, [x, scale, zero], to)
    return add_node(before, DQ, [quantized, scale, zero], ir.DataType.FLOAT)


def add_quantized_weight(
    before: ir.Node, quantized: np.ndarray, scale: np.ndarray, axis: int | None
) -> ir.Value:
    """Insert a `quantized` weight and its DQ. A `scale` of rank 2 or more is per block."""
    assert before.graph is not None
    arrays = [np.ascontiguousarray(quantized), scale.copy()]
    attributes = {"axis": axis or 0}
    if scale.ndim > 1:
        attributes["block_size"] = quantized.size // scale.size
    else:
        arrays.append(np.zeros(scale.shape, quantized.dtype))
    inputs = [add_constant(before.graph, array) for array in arrays]
    return add_node(before, DQ, inputs, ir.DataType.FLOAT, **attributes)


def broadcast_scale(dq: ir.Node, scale: np.ndarray, rank: int) -> np.ndarray:
    """Reshape `scale`, shaped like the scale of `dq`, to broadcast against a weight of `rank`."""
    axis = dq.attributes.get_int("axis", 0)
    if block_size := dq.attributes.get_int("block_size"):
        return scale.repeat(block_size, axis)
    return scale.reshape([-1 if dim == axis else 1 for dim in range(rank)])


def dequantize_weight(dq: ir.Node) -> np.ndarray:
    """Return the output of `dq`, whose inputs are constants, in FP32."""
    quantized, scale = (nodes.get_constant(value) for value in dq.inputs[:2])
    assert quantized is not None and scale is not None
    scale = broadcast_scale(dq, scale.astype(np.float32), quantized.ndim)
    return quantized.astype(np.float32) * scale


def bypass_node(node: ir.Node, value: ir.Value) -> None:
    """Remove `node`, and connect its consumers to `value`."""
    assert node.graph is not None
    node.outputs[0].replace_all_uses_with(value, replace_graph_outputs=True)
    node.graph.remove(node, safe=True)


def get_only_consumer(value: ir.Value) -> ir.Node | None:
    """Return the one node that reads the contents of `value`, if there is just one."""
    consumers = [use.node for use in value.uses() if use.node.op_type != "Shape"]
    return consumers[0] if len(consumers) == 1 and not value.is_graph_output() else None


def convert_to_fp32(graph: ir.Graph, dtype: ir.DataType) -> None:
    """Make FP32 every tensor of `dtype` in `graph` and its subgraphs, except the inputs."""
    for scope in (graph, *graph.subgraphs()):
        for value in scope.initializers.values():
            if value.const_value is not None and value.const_value.dtype == dtype:
                value.const_value = ir.tensor(value.const_value.numpy().astype(np.float32))
                value.type = ir.TensorType(ir.DataType.FLOAT)
        for value in scope.inputs if scope is not graph else ():
            value.type = ir.TensorType(ir.DataType.FLOAT) if value.dtype == dtype else value.type
    for node in graph.all_nodes():
        for name, attribute in list(node.attributes.items()):
            if name in ("to", "dtype", "output_dtype") and attribute.value == dtype:
                node.attributes[name] = ir.AttrInt64(name, ir.DataType.FLOAT)
            elif attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype == dtype:
                tensor = ir.tensor(attribute.value.numpy().astype(np.float32))
                node.attributes[name] = ir.AttrTensor(name, tensor)
        for value in node.outputs:
            value.type = ir.TensorType(ir.DataType.FLOAT) if value.dtype == dtype else value.type


def simplify_model(model: ir.Model) -> None:
    ir.passes.Sequential(
        common.RemoveUnusedNodesPass(),
        common.DeduplicateHashedInitializersPass(),
        common.CommonSubexpressionEliminationPass(),
        common.OutputFixPass(),
    )(model)
