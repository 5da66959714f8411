"""Replace the placeholder nodes with Q and DQ nodes.

1. An activation becomes a Q/DQ pair, which quantization points with one input and scale share.
2. A weight becomes its quantized values and a DQ, pre-transposed if the graph would transpose it.
3. In a graph with weights in blocks, each weight-only pointwise convolution becomes a MatMul.
4. The node that computes a layer, quantized or not, is tagged with its quantization point.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

import onnx_ir as ir

from lightning_trt.artifact import editing, nodes
from lightning_trt.export.markers import DOMAIN, Marker, format_call_name
from lightning_trt.export.passes import pointwise
from lightning_trt.quant.formats import FORMATS, Format

# The metadata of a Q node that names its quantization point and call index.
POINT_METADATA_KEY = "site"


def lower_markers(model: ir.Model, markers: Sequence[Marker]) -> None:
    pairs: dict[object, ir.Value] = {}
    has_blocks = any(marker.format and marker.format.block_size for marker in markers)
    for node in [node for node in model.graph if node.domain == DOMAIN]:
        marker = markers[node.attributes["marker"].as_int()]
        node.metadata_props[editing.MODULE_KEY] = marker.point.module
        if marker.quantized_values is not None or marker.format is None:
            _tag_layer(node, marker)
        if marker.quantized_values is not None:
            _lower_weight(node, marker, has_blocks)
            continue
        x = node.inputs[0]
        assert x is not None
        if marker.format is not None and marker.scale is not None:
            key = x, float(marker.scale), marker.format
            if key not in pairs:
                call_name = format_call_name(marker.point.name, marker.call_index)
                node.metadata_props[POINT_METADATA_KEY] = call_name
                scale = editing.add_constant(model.graph, marker.scale)
                pairs[key] = editing.add_qdq_pair(node, x, scale, marker.format.onnx_type)
            x = pairs[key]
        editing.bypass_node(node, x)
    model.opset_imports.pop(DOMAIN, None)


def get_format(node: ir.Node) -> Format:
    """Return the format of a Q or a DQ."""
    dtype = nodes.get_dtype(node.outputs[0] if node.op_type == nodes.Q else node.inputs[0])
    return next(format for format in FORMATS.values() if format.onnx_type == dtype)


def _tag_layer(placeholder: ir.Node, marker: Marker) -> None:
    pending = deque(placeholder.successors())
    while pending:
        if (node := pending.popleft()).op_type in nodes.WEIGHTED_OPS:
            node.metadata_props[editing.MODULE_KEY] = marker.point.module
            node.metadata_props[nodes.LAYER_KEY] = marker.point.name
        elif node.op_type in nodes.DATA_MOVEMENT_OPS:
            pending += node.successors()


def _lower_weight(node: ir.Node, marker: Marker, has_blocks: bool) -> None:
    weight = marker.quantized_values
    scale = marker.scale
    axis = marker.axis
    assert weight is not None and scale is not None
    consumer = editing.get_only_consumer(node.outputs[0])
    is_weight_only = marker.point.input_format is None
    if consumer and has_blocks and is_weight_only and pointwise.is_pointwise(consumer, weight):
        assert node.graph is not None
        pointwise.replace_with_matmul(consumer, weight, scale)
        node.graph.remove(node, safe=True)
        return
    if consumer is not None and consumer.op_type == "Transpose" and axis is not None:
        permutation = list(consumer.attributes.get_ints("perm") or reversed(range(weight.ndim)))
        weight = weight.transpose(permutation)
        scale = scale.transpose(permutation) if scale.ndim > 1 else scale
        axis = permutation.index(axis)
        editing.bypass_node(consumer, node.outputs[0])
    editing.bypass_node(node, editing.add_quantized_weight(node, weight, scale, axis))
