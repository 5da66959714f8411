"""Fold constant factors and offsets into the preceding weights and biases.

1. BatchNorm, and a Mul, Div or Add by a per-channel constant, fold into a Conv, a Gemm or a
   LayerNorm. A factor's magnitude goes into the scale, and only its sign into quantized values.
2. A factor also propagates back through a bias, through either operand of a Mul, and, if positive,
   through a ReLU. It folds into a MatMul or another factor too.
3. A scalar factor, such as attention's, propagates back through views that split a layer's output.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from lightning_trt.artifact import editing, nodes
from lightning_trt.export.passes.columns import find_exclusive_columns
from lightning_trt.export.passes.epsilons import get_epsilon

# These commute with a positive factor.
_HOMOGENEOUS_OPS = ("Relu", "LeakyRelu", "PRelu")
# A factor above this, or below its inverse, could move a matrix out of FP16's range.
_MAX_FACTOR = 256


def fold_constants(graph: ir.Graph) -> None:
    for node in list(graph):
        if node.op_type in ("Mul", "Div") and _fold_scalar_factor(node):
            continue
        if (affine := _parse_affine(node)) is None:
            continue
        x, factor, offset, axis = affine
        if node.op_type == "Add" and not _should_fold_offset(node, x):
            continue
        if editing.get_only_consumer(x) is node and _fold_affine(x, factor, offset, axis):
            editing.bypass_node(node, x)


def _should_fold_offset(node: ir.Node, x: ir.Value) -> bool:
    """Reject epsilons. After a Gemm, accept only a quantizer's shift: others may need FP32."""
    if any(map(get_epsilon, node.inputs)):
        return False
    producer = x.producer()
    follows_product = producer is not None and producer.op_type in ("Gemm", "Add")
    return not follows_product or any(n.op_type in (nodes.Q, "Abs") for n in node.successors())


def _fold_scalar_factor(node: ir.Node) -> bool:
    """Fold a Mul or a Div by a scalar into the columns of a layer that only `node` reads."""
    x = node.inputs[0]
    scalar = nodes.get_constant(node.inputs[1])
    if x is None or scalar is None or scalar.ndim or not scalar or x.dtype != ir.DataType.FLOAT:
        return False
    if (columns := find_exclusive_columns(node, x)) is None:
        return False
    source, is_scaled = columns
    factor = np.where(is_scaled, float(scalar) ** (1 if node.op_type == "Mul" else -1), 1.0)
    assert source.shape is not None
    if is_folded := _fold_affine(source, factor, np.zeros_like(factor), len(source.shape) - 1):
        editing.bypass_node(node, x)
    return is_folded


def _fold_affine(x: ir.Value, factor: np.ndarray, offset: np.ndarray, axis: int) -> bool:
    """Make the producer of `x` compute `x * factor + offset` along `axis`. False if it cannot."""
    node = x.producer()
    if node is None or x.shape is None or x.shape[axis] != len(factor):
        return False
    is_last_axis = axis == len(x.shape) - 1
    if node.op_type == "LayerNormalization":
        return is_last_axis and _fold_into_norm(node, factor, offset)
    if node.op_type == "MatMul":
        is_in_range = 1 / _MAX_FACTOR <= np.abs(factor).max() <= _MAX_FACTOR
        can_fold = is_last_axis and is_in_range and not offset.any()
        return can_fold and _fold_into_layer(node, factor, offset)
    if node.op_type in nodes.WEIGHTED_OPS:
        return axis == 1 and _fold_into_layer(node, factor, offset)

    def scale_operand(operand: ir.Value | None) -> bool:
        if not operand or operand.shape is None or editing.get_only_consumer(operand) is not node:
            return False
        is_aligned = len(operand.shape) == len(x.shape or ()) and node.inputs.count(operand) == 1
        return is_aligned and _fold_affine(operand, factor, np.zeros_like(factor), axis)

    if node.op_type in _HOMOGENEOUS_OPS:
        return bool((factor > 0).all()) and not offset.any() and scale_operand(node.inputs[0])
    affine = _parse_affine(node) if node.op_type in ("Mul", "Add") else None
    if affine is None or affine[3] != axis:
        return node.op_type == "Mul" and not offset.any() and any(map(scale_operand, node.inputs))
    data, node_factor, node_offset, _ = affine
    if node.op_type == "Mul" and not offset.any():
        vector = node_factor * factor
    elif node.op_type == "Add" and ((factor == 1).all() or scale_operand(data)):
        vector = node_offset * factor + offset
    else:
        return False
    node.replace_input_with(0, data)
    _set_constant(node, 1, vector.reshape(-1, *[1] * (len(x.shape) - 1 - axis)))
    return True


def _parse_affine(node: ir.Node) -> tuple[ir.Value, np.ndarray, np.ndarray, int] | None:
    """Return `(x, factor, offset, axis)` if `node` computes `x * factor + offset` along `axis`."""
    if node.op_type not in ("BatchNormalization", "Mul", "Div", "Add"):
        return None
    arrays = [nodes.get_constant(value) for value in node.inputs]
    data = [value for value, array in zip(node.inputs, arrays, strict=True) if array is None]
    if len(data) != 1 or (x := data[0]) is None or x.shape is None or x.dtype != ir.DataType.FLOAT:
        return None
    constants = [array.astype(np.float64) for array in arrays if array is not None]
    if node.op_type == "BatchNormalization" and x is node.inputs[0]:
        gamma, beta, mean, variance = constants
        factor = gamma / np.sqrt(variance + node.attributes.get_float("epsilon", 1e-5))
        return x, factor, beta - mean * factor, 1
    if len(constants) != 1 or len(x.shape) < 2:
        return None
    if node.op_type == "Div" and (x is not node.inputs[0] or not constants[0].all()):
        return None
    shape = (1,) * (len(x.shape) - constants[0].ndim) + constants[0].shape
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    if len(shape) != len(x.shape) or len(axes) > 1:
        return None
    axis = axes[0] if axes else 1
    channel_count = x.shape[axis]
    if not isinstance(channel_count, int) or shape[axis] not in (1, channel_count):
        return None
    vector = np.broadcast_to(constants[0].ravel(), channel_count)
    if node.op_type == "Add":
        return x, np.ones_like(vector), vector, axis
    return x, vector if node.op_type == "Mul" else 1 / vector, np.zeros_like(vector), axis


def _fold_into_layer(layer: ir.Node, factor: np.ndarray, offset: np.ndarray) -> bool:
    if layer.op_type == "MatMul":
        axis = 1
    elif layer.op_type == "Gemm" and layer.attributes.get_float("beta", 1.0) == 1:
        axis = 0 if layer.attributes.get_int("transB", 0) else 1
    elif layer.op_type in ("Conv", "ConvTranspose") and layer.inputs[1] is not None:
        axis = int(layer.op_type == "ConvTranspose")
    else:
        return False
    bias = _get_bias(layer)
    weight = nodes.get_constant(layer.inputs[1])
    scale = None
    if (dq := nodes.get_producer(layer.inputs[1])) is not None and dq.op_type == nodes.DQ:
        weight, scale = (nodes.get_constant(value) for value in dq.inputs[:2])
    if bias is None or weight is None or (layer.op_type == "MatMul" and weight.ndim != 2):
        return False
    if weight.shape[axis] != len(factor) or layer.outputs[0].dtype != ir.DataType.FLOAT:
        return False
    if scale is not None and scale.shape != factor.shape:  # The scale is not per channel.
        return False
    weight_factor = factor.reshape([-1 if dim == axis else 1 for dim in range(weight.ndim)])
    if scale is None:
        _set_constant(layer, 1, weight * weight_factor)
    else:
        scale = (scale * np.abs(factor)).astype(np.float32).clip(min=np.finfo(np.float32).tiny)
        weight = (weight.astype(np.float32) * np.sign(weight_factor)).astype(weight.dtype)
        layer.replace_input_with(1, editing.add_quantized_weight(layer, weight, scale, axis))
    if layer.op_type != "MatMul":
        layer.resize_inputs(3)
        _set_constant(layer, 2, bias * factor + offset)
    return True


def _fold_into_norm(norm: ir.Node, factor: np.ndarray, offset: np.ndarray) -> bool:
    gamma = nodes.get_constant(norm.inputs[1])
    beta = _get_bias(norm)
    if gamma is None or beta is None or gamma.shape != factor.shape:
        return False
    norm.resize_inputs(3)
    _set_constant(norm, 1, gamma * factor)
    _set_constant(norm, 2, beta * factor + offset)
    return True


def _get_bias(layer: ir.Node) -> np.ndarray | None:
    """Return the bias of `layer`: 0 if it has none, and None if it is not constant."""
    bias = nodes.get_operand(layer, 2)
    return np.zeros(()) if bias is None else nodes.get_constant(bias)


def _set_constant(node: ir.Node, input_index: int, array: np.ndarray) -> None:
    assert node.graph is not None
    node.replace_input_with(input_index, editing.add_constant(node.graph, array.astype(np.float32)))
