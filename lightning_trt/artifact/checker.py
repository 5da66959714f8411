"""Find Q/DQ errors that TensorRT rejects, or compiles into an engine with wrong results.

1. The opset has the Q/DQ that the file uses.
2. A scale is a positive, finite constant, of its tensor's type or, for TensorRT 11, FP32.
3. A zero point is a constant of signed zeros, one per scale. Nothing INT32 is dequantized.
4. A Q feeds only DQs, with the same parameters.
5. An activation has one scale and at least one dimension.
6. Per-channel weight scales lie along the output channels. ConvTranspose has one scale.
7. Blocks of INT4 lie along a matrix's reduced axis, and a layer's operands share one format.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from lightning_trt.artifact import nodes
from lightning_trt.artifact.nodes import DQ, Q

_OPSETS = range(13, 26)
_FP16_SCALE_OPSET = 19
_SIGNED_TYPES = (DataType.INT8, DataType.INT4, DataType.FLOAT8E4M3FN, DataType.FLOAT4E2M1)
_SCALE_TYPES = (DataType.FLOAT, DataType.FLOAT16, DataType.BFLOAT16)


def find_qdq_errors(model: ir.Model) -> list[str]:
    """Return a message for each Q/DQ error in `model`, which starts with the node's name."""
    opset = model.opset_imports.get("", 0)
    errors = []
    quantizers = [node for node in model.graph.all_nodes() if node.op_type in (Q, DQ)]
    layers = [node for node in model.graph.all_nodes() if node.op_type in nodes.WEIGHTED_OPS]
    if quantizers and opset not in _OPSETS:
        errors.append(f"Opset {opset} is outside {_OPSETS[0]} to {_OPSETS[-1]}; export with 20.")
    for node in quantizers + layers:
        if node.op_type in (Q, DQ):
            causes = [*_check_scale(node, opset), *_check_zero_point(node), *_check_pairing(node)]
            causes += _check_granularity(node)
        else:
            causes = [*_check_weight_axis(node), *_check_formats(node)]
        errors += [f"{nodes.format_node(node)}: {cause}." for cause in causes]
    return errors


def _check_scale(node: ir.Node, opset: int) -> Iterator[str]:
    scale = nodes.get_constant(nodes.get_operand(node, 1))
    if scale is None:
        yield "the scale is computed in the graph; store it as an initializer"
        return
    values = scale.astype(np.float64)
    if not (np.isfinite(values) & (values > 0)).all():
        yield "a scale is zero, negative or not finite; every scale must be positive"
    dtype = DataType.from_numpy(scale.dtype)
    if dtype not in _SCALE_TYPES:
        yield f"the scale is {dtype.name}; it must be FLOAT, FLOAT16 or BFLOAT16"
    elif dtype != DataType.FLOAT and opset < _FP16_SCALE_OPSET:
        yield f"a {dtype.name} scale needs opset {_FP16_SCALE_OPSET}, but the file has {opset}"
    input_dtype = nodes.get_dtype(node.inputs[0])
    if node.op_type == Q and input_dtype not in (None, dtype) and dtype != DataType.FLOAT:
        yield f"the scale is {dtype.name} but the input is {input_dtype}; use one type for both"


def _check_zero_point(node: ir.Node) -> Iterator[str]:
    zero_point = nodes.get_operand(node, 2)
    dtype = nodes.get_dtype(zero_point)
    if dtype is None and node.op_type == DQ:
        dtype = nodes.get_dtype(node.inputs[0])
    if dtype == DataType.INT32:
        yield "TensorRT cannot dequantize INT32; keep the bias in float"
        return
    if dtype is not None and dtype not in _SIGNED_TYPES:
        yield f"the quantized type is {dtype.name}, but must be signed; use symmetric INT8"
    if zero_point is None:
        if node.op_type == Q and "output_dtype" not in node.attributes:
            yield "no zero point means UINT8 in ONNX but INT8 in TensorRT; write an INT8 zero"
        return
    zero, scale = map(nodes.get_constant, (zero_point, node.inputs[1]))
    if zero is None:
        yield "the zero point is computed in the graph; store it as an initializer"
    elif zero.astype(np.float32).any():
        yield "the zero point is not zero; TensorRT takes only symmetric quantization"
    elif scale is not None and zero.size != scale.size:
        yield f"there are {zero.size} zero points for {scale.size} scales; write one per scale"


def _check_pairing(node: ir.Node) -> Iterator[str]:
    if node.op_type == Q:
        for consumer in node.outputs[0].consumers():
            if consumer.op_type not in (DQ, "Identity", "Cast"):
                yield f"its output goes to {nodes.format_node(consumer)}; follow each Q with a DQ"
        return
    quantizer = nodes.get_producer(node.inputs[0])
    if quantizer is None or quantizer.op_type != Q:
        return
    scale, q_scale = (nodes.get_constant(nodes.get_operand(n, 1)) for n in (node, quantizer))
    if scale is None or q_scale is None:
        return
    if not np.array_equal(scale.ravel(), q_scale.ravel()):
        yield f"its scale differs from that of {nodes.format_node(quantizer)}; a pair shares one"
    elif scale.size > 1 and _get_axis(node) != _get_axis(quantizer):
        yield f"its axis differs from that of {nodes.format_node(quantizer)}; a pair shares one"


def _check_granularity(node: ir.Node) -> Iterator[str]:
    shape = _get_shape(node.inputs[0])
    if shape is not None and shape.rank() == 0:
        yield "TensorRT cannot quantize a tensor of rank 0; leave it in float"
        return
    if not _is_per_channel(node):
        return
    channels = np.size(nodes.get_constant(node.inputs[1]))  # type: ignore[arg-type]
    axis = _get_axis(node)
    if nodes.get_stored_tensor(node.inputs[0]) is None:
        yield f"an activation has {channels} scales; TensorRT takes one per activation"
    elif shape is not None and not (0 <= axis < shape.rank() and shape[axis] == channels):
        yield f"{channels} scales do not fit axis {axis} of a weight of shape {shape}"
    elif "axis" not in node.attributes:
        yield "`axis` is omitted, and parser versions differ on its default; set it"


def _check_weight_axis(node: ir.Node) -> Iterator[str]:
    for index, value in enumerate(node.inputs[:2]):
        dq = nodes.get_dequantizer(value)
        if dq is None or nodes.get_stored_tensor(value) is None or not _is_per_channel(dq):
            continue
        if node.op_type == "ConvTranspose":
            yield "TensorRT versions disagree on per-channel ConvTranspose weights; use one scale"
        elif (shape := _get_shape(dq.inputs[0])) is not None:
            axis = _get_axis(dq)
            if (expected := _find_output_axis(node, index, shape.rank())) not in (None, axis):
                yield f"the scales lie along axis {axis}, but output channels are axis {expected}"


def _check_formats(node: ir.Node) -> Iterator[str]:
    dequantizers = [nodes.get_dequantizer(value) for value in node.inputs[:2]]
    types = [nodes.get_dtype(dq.inputs[0]) for dq in dequantizers if dq is not None]
    if len(set(types) & set(_SIGNED_TYPES)) > 1:
        yield f"TensorRT cannot multiply {types[0]} by {types[1]}; give both operands one format"
    for index, dq in enumerate(dequantizers):
        if dq is None or not dq.attributes.get_int("block_size"):
            continue
        if node.op_type.startswith("Conv"):
            yield "TensorRT has no convolution with a weight in blocks; use INT8"
        elif _find_output_axis(node, index, 2) == _get_axis(dq):
            yield "its weight's blocks lie along the output channels; put them along the inputs"


def _find_output_axis(node: ir.Node, index: int, rank: int) -> int | None:
    """Return the output channel axis of the weight at input `index`, as its DQ sees it."""
    if node.op_type == "Conv":
        axis = 0
    elif node.op_type == "Gemm":
        axis = index ^ bool(node.attributes.get_int("transB" if index else "transA"))
    else:
        axis = rank - 2 + index
    producer = nodes.get_producer(node.inputs[index])
    while producer is not None and producer.op_type == "Transpose":
        permutation = producer.attributes.get_ints("perm") or range(rank)[::-1]
        axis = permutation[axis]
        producer = nodes.get_producer(producer.inputs[0])
    # Past a Reshape, the axis cannot be followed.
    return axis if producer is not None and producer.op_type == DQ else None


def _is_per_channel(node: ir.Node) -> bool:
    scale = nodes.get_constant(nodes.get_operand(node, 1))
    return scale is not None and scale.size > 1 and not node.attributes.get_int("block_size")


def _get_axis(node: ir.Node) -> int:
    axis = node.attributes.get_int("axis", 1)
    shape = _get_shape(node.inputs[0])
    return axis + shape.rank() if axis < 0 and shape is not None else axis


def _get_shape(value: ir.Value | None) -> ir.Shape | None:
    if value is None or value.shape is not None:
        return None if value is None else value.shape
    node = value.producer()
    if node is not None and node.op_type in (Q, "Identity", "Cast"):
        return _get_shape(node.inputs[0])
    tensor = ir.convenience.get_const_tensor(value)
    return None if tensor is None else ir.Shape(tensor.shape.numpy())
