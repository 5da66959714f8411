"""Move quantizers to where TensorRT fuses them, without changing any value.

1. Zero padding before a quantized convolution is merged into the convolution's `pads`.
2. The quantizer after a Concat, a MaxPool or a nearest Resize is copied to that node's inputs, so
   that every producer writes INT8 with the same scale.
"""

from __future__ import annotations

import onnx_ir as ir

from lightning_trt.artifact import editing, nodes
from lightning_trt.export.passes.lower import get_format


def merge_padding(graph: ir.Graph) -> None:
    for pad in [node for node in graph if node.op_type == "Pad"]:
        x, pads, fill, axes = (nodes.get_operand(pad, index) for index in range(4))
        amounts = nodes.get_constant(pads)
        fill_value = nodes.get_constant(fill)
        is_constant = pad.attributes.get_string("mode", "constant") == "constant"
        is_zero = fill is None or (fill_value is not None and not fill_value.any())
        if not (is_constant and is_zero) or x is None or amounts is None or axes is not None:
            continue
        chain = [pad]
        for op_type in (nodes.Q, nodes.DQ, "Conv"):
            consumer = editing.get_only_consumer(chain[-1].outputs[0])
            if consumer is None or consumer.op_type != op_type:
                break
            chain.append(consumer)
        conv = chain[-1]
        amounts = amounts.reshape(2, -1)
        has_auto_pad = conv.attributes.get_string("auto_pad", "NOTSET") != "NOTSET"
        if conv.op_type != "Conv" or has_auto_pad or amounts[:, :2].any() or (amounts < 0).any():
            continue
        total = amounts[:, 2:].ravel() + (conv.attributes.get_ints("pads") or 0)
        conv.attributes["pads"] = ir.AttrInt64s("pads", total.tolist())
        chain[1].replace_input_with(0, x)
        chain[1].outputs[0].shape = chain[2].outputs[0].shape = x.shape


def propagate_quantizers(graph: ir.Graph) -> None:
    concat_sources: set[ir.Value] = set()
    for node in reversed(list(graph)):
        is_concat = node.op_type == "Concat"
        output = node.outputs[0]
        if not (is_concat or _is_selection(node)) or (quantizer := _find_quantizer(output)) is None:
            continue
        scale = quantizer.inputs[1]
        reaches_concat = is_concat or output in concat_sources
        for index, x in enumerate(node.inputs if is_concat else node.inputs[:1]):
            assert x is not None and scale is not None
            # If another consumer needs floats, a quantizer would only add a kernel.
            if reaches_concat or _find_quantizer(x) is not None:
                dtype = get_format(quantizer).onnx_type
                node.replace_input_with(index, editing.add_qdq_pair(node, x, scale, dtype))
            if reaches_concat:
                concat_sources.add(x)


def _is_selection(node: ir.Node) -> bool:
    """Whether each output element of `node` is a copy of an input element."""
    if node.op_type == "Resize":
        return node.attributes.get_string("mode", "nearest") == "nearest"
    return node.op_type == "MaxPool" and len(node.outputs) == 1


def _find_quantizer(value: ir.Value) -> ir.Node | None:
    """Return a Q if all consumers quantize `value` with one scale, possibly after a selection."""
    consumers = [
        _find_quantizer(node.outputs[0]) if _is_selection(node) and index == 0 else node
        for node, index in value.uses()
        if node.op_type != "Shape"
    ]
    scales = {nodes.get_scalar_scale(node, nodes.Q) for node in consumers}
    if len(scales) != 1 or None in scales or value.is_graph_output() or consumers[0] is None:
        return None
    return consumers[0] if get_format(consumers[0]).has_weightless_kernels else None
