"""Convert to float the convolutions that INT8 slows down by padding their channels."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from lightning_trt.artifact import editing, nodes

# An INT8 kernel reads channels in groups of at least this many.
_MIN_CHANNEL_GROUP = 4
# The operators of a bias, a norm with fixed statistics, an activation or a transform.
_EPILOGUE_OPS = {
    *("Add", "Sub", "Mul", "Div", "Cast", "BatchNormalization", "Relu", "Clip", "LeakyRelu"),
    *("PRelu", "Elu", "Selu", "Gelu", "Erf", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh"),
    *("Mish", "Softplus"),
}


def is_stem(group_count: int, group_size: int) -> bool:
    """Return whether a convolution with `group_size` input channels per group reads an image."""
    return group_count == 1 and group_size < _MIN_CHANNEL_GROUP


def is_depthwise(group_count: int, group_size: int) -> bool:
    return group_count > 1 and group_size == 1


def replace_qdq_with_clip(reader: ir.Node, index: int) -> None:
    """Replace the Q/DQ pair before operand `index` of `reader` by a Clip to the same bounds."""
    dq = nodes.get_producer(reader.inputs[index])
    if dq is not None and (clipped := add_clip(dq)) is not None:
        reader.replace_input_with(index, clipped)


def add_clip(dq: ir.Node) -> ir.Value | None:
    """Return a Clip that equals `dq` without rounding, or None if `dq` does not follow a Q."""
    quantizer = nodes.get_producer(dq.inputs[0])
    if (scale := nodes.get_scalar_scale(quantizer, nodes.Q)) is None:
        return None
    assert quantizer is not None and dq.graph is not None
    source = quantizer.inputs[0]
    dtype = nodes.get_dtype(quantizer.inputs[1])
    assert source is not None and dtype is not None
    quantized_dtype = nodes.get_dtype(quantizer.outputs[0]) or ir.DataType.INT8
    low, high = (bound * scale for bound in nodes.QUANTIZED_RANGES[quantized_dtype])
    # A single Clip fuses into a preceding float convolution; an activation plus a Clip does not.
    if (activation := source.producer()) and (bounds := nodes.get_bounds(activation)):
        source = activation.inputs[0]
        low, high = np.clip(bounds, low, high)
    operands = [editing.add_constant(dq.graph, np.array(x, dtype.numpy())) for x in (low, high)]
    return editing.add_node(dq, "Clip", [source, *operands], dtype)


def dequantize_convolutions(graph: ir.Graph, is_selected: Callable[[int, int], bool]) -> bool:
    """Convert the convolutions for which `is_selected(group_count, group_size)` to float."""
    layers = _find_convolutions(graph, is_selected)
    for layer, dq in layers.items():
        dtype = nodes.get_dtype(dq.inputs[1])
        assert dtype is not None
        weight = editing.dequantize_weight(dq).astype(dtype.numpy())
        layer.replace_input_with(1, editing.add_constant(graph, weight))
        replace_qdq_with_clip(layer, 0)
    return bool(layers)


def dequantize_stems_if_faster(graph: ir.Graph) -> bool:
    """Convert the stems to float, unless their results are only quantized.

    TensorRT-RTX pads an image to four channels in FP16 as in INT8. A float stem only saves the
    kernel of its epilogue, and that kernel remains if it quantizes.
    """
    has_float_reader = any(map(_has_float_reader, _find_convolutions(graph, is_stem)))
    return has_float_reader and dequantize_convolutions(graph, is_stem)


def _find_convolutions(
    graph: ir.Graph, is_selected: Callable[[int, int], bool]
) -> dict[ir.Node, ir.Node]:
    """Return the selected convolutions with quantized inputs, each with the DQ of its weight."""
    layers = {}
    for layer in (node for node in graph if node.op_type == "Conv"):
        dq = nodes.get_weight_dequantizer(layer)
        if dq is None or nodes.get_dequantizer(layer.inputs[0]) is None:
            continue
        quantized = nodes.get_stored_tensor(dq.inputs[0])
        assert quantized is not None
        if is_selected(layer.attributes.get_int("group", 1), quantized.shape.numpy()[1]):
            layers[layer] = dq
    return layers


def _has_float_reader(layer: ir.Node) -> bool:
    """Return whether anything but a quantizer reads the result of the epilogue of `layer`."""
    epilogue = [layer]
    for node in epilogue:
        readers = {x for x in node.successors() if x.op_type not in (nodes.Q, "Shape")}
        if node.outputs[0].is_graph_output() or any(
            x.op_type not in _EPILOGUE_OPS for x in readers
        ):
            return True
        epilogue += readers.difference(epilogue)
    return False
