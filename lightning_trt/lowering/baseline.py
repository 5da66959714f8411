"""Convert a Q/DQ graph to the equivalent float graph, as a baseline."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from lightning_trt.artifact import editing, nodes


def remove_quantization(graph: ir.Graph) -> bool:
    """Remove all Q/DQ nodes, and the smoothing, shifting and scaling operators around them."""
    dequantizers = [node for node in graph if node.op_type == nodes.DQ]
    layers = [node for node in graph if nodes.get_weight_dequantizer(node)]
    for quantizer in [node for node in graph if node.op_type == nodes.Q]:
        _remove_token_scaling(quantizer)
    strip_quantizers(graph)
    for layer in layers:
        _convert_to_fp16(layer)
        _fold_channel_ratios(layer)
        while _fold_input_transform(layer):
            pass
    return bool(dequantizers)


def strip_quantizers(graph: ir.Graph) -> dict[ir.Value, float]:
    """Remove every Q and DQ, and return the scale that each quantized activation had."""
    scales = strip_activation_quantizers(graph)
    for dq in [node for node in graph if node.op_type == nodes.DQ]:
        scale = nodes.get_constant(dq.inputs[1])
        assert scale is not None
        weight = editing.dequantize_weight(dq).astype(scale.dtype)
        editing.bypass_node(dq, editing.add_constant(graph, weight))
    return scales


def strip_activation_quantizers(graph: ir.Graph) -> dict[ir.Value, float]:
    """Bypass each Q/DQ pair, and return the largest constant scale that each activation had."""
    scales: dict[ir.Value, float] = {}
    for dq in [node for node in graph if node.op_type == nodes.DQ]:
        quantizer = nodes.get_producer(dq.inputs[0])
        if quantizer is None or quantizer.op_type != nodes.Q:
            continue
        source = quantizer.inputs[0]
        assert source is not None and quantizer.graph is not None
        if (scale := nodes.get_constant(dq.inputs[1])) is not None:
            scales[source] = max(float(scale.max()), scales.get(source, 0.0))
        editing.bypass_node(dq, source)
        if not quantizer.outputs[0].uses():
            quantizer.graph.remove(quantizer, safe=True)
    return scales


def _remove_token_scaling(quantizer: ir.Node) -> None:
    """Remove the division of each token by its maximum, and the product with that maximum."""
    division = nodes.get_producer(quantizer.inputs[0], through=("Reshape",))
    if division is None or division.op_type != "Div":
        return
    maximum = nodes.get_producer(division.inputs[1], through=("Max",))
    if maximum is None or maximum.op_type != "ReduceMax":
        return
    pending = list(maximum.successors())
    for node in pending:
        if node.op_type in ("Max", "Cast"):
            pending += node.successors()
        elif node.op_type in ("Mul", "Div") and node.inputs[0] is not None:
            editing.bypass_node(node, node.inputs[0])


def _convert_to_fp16(layer: ir.Node) -> None:
    """Compute in FP16 a layer that is FP32 between two Casts, as in a file with FP32 scales."""
    cast = layer.inputs[0].producer() if layer.inputs[0] else None
    reader = editing.get_only_consumer(layer.outputs[0])
    arrays = [nodes.get_constant(value) for value in layer.inputs[1:]]
    if not (cast and reader and cast.op_type == reader.op_type == "Cast") or layer.graph is None:
        return
    constants = [array for array in arrays if array is not None]
    outer_dtypes = {nodes.get_dtype(cast.inputs[0]), nodes.get_dtype(reader.outputs[0])}
    if outer_dtypes == {ir.DataType.FLOAT16} and len(constants) == len(arrays):
        layer.replace_input_with(0, cast.inputs[0])
        for index, array in enumerate(constants, 1):
            layer.replace_input_with(index, editing.add_constant(layer.graph, array.astype("f2")))
        layer.outputs[0].dtype = ir.DataType.FLOAT16
        editing.bypass_node(reader, layer.outputs[0])


def _get_matrix(layer: ir.Node) -> np.ndarray | None:
    """Return the weight of a matrix product as inputs × outputs, or None for other layers."""
    weight = nodes.get_constant(layer.inputs[1])
    is_scaled = layer.attributes.get_float("alpha", 1.0) != 1
    if weight is None or weight.ndim != 2 or is_scaled or layer.attributes.get_int("transA"):
        return None
    return weight.T if layer.attributes.get_int("transB") else weight


def _set_matrix(layer: ir.Node, matrix: np.ndarray) -> None:
    assert layer.graph is not None
    weight = np.ascontiguousarray(matrix.T if layer.attributes.get_int("transB") else matrix)
    layer.replace_input_with(1, editing.add_constant(layer.graph, weight))


def _get_vector(node: ir.Node | None, length: int) -> np.ndarray | None:
    """Return the second operand of a Mul or an Add, if it is a constant of this `length`."""
    vector = nodes.get_constant(node.inputs[1]) if node and node.op_type in ("Mul", "Add") else None
    return vector if vector is not None and vector.shape == (length,) else None


def _fold_channel_ratios(layer: ir.Node) -> None:
    """Fold into a matrix product the Mul that `split_scales` inserted after it."""
    matrix = _get_matrix(layer)
    reader = editing.get_only_consumer(layer.outputs[0])
    if matrix is None or reader is None or reader.op_type != "Mul" or nodes.get_operand(layer, 2):
        return
    if (ratios := _get_vector(reader, matrix.shape[1])) is not None:
        _set_matrix(layer, matrix * ratios)
        editing.bypass_node(reader, layer.outputs[0])


def _fold_input_transform(layer: ir.Node) -> bool:
    """Fold into a matrix product a smoothing Mul or a shifting Add that precedes it."""
    matrix = _get_matrix(layer)
    node = layer.inputs[0].producer() if layer.inputs[0] else None
    if matrix is None or node is None or (vector := _get_vector(node, len(matrix))) is None:
        return False
    # An operator directly after a layer, such as its bias, fuses with it and is not a transform.
    source = nodes.get_producer(node.inputs[0])
    if source is not None and source.op_type in nodes.WEIGHTED_OPS:
        return False
    if node.op_type == "Mul":
        _set_matrix(layer, matrix * vector[:, None])
    else:
        _add_bias(layer.outputs[0], vector.astype(np.float32) @ matrix.astype(np.float32))
    layer.replace_input_with(0, node.inputs[0])
    return True


def _add_bias(output: ir.Value, bias: np.ndarray) -> None:
    """Add `bias` to a layer's `output`, in the Add that follows if there is one."""
    reader = editing.get_only_consumer(output)
    dtype = nodes.get_dtype(output)
    old_bias = _get_vector(reader, len(bias)) if reader and reader.op_type == "Add" else None
    assert dtype is not None
    if reader is None or reader.graph is None or old_bias is None:
        editing.append_node(output, "Add", [bias], dtype)
    else:
        total = (old_bias + bias).astype(old_bias.dtype)
        reader.replace_input_with(1, editing.add_constant(reader.graph, total))
