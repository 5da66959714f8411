"""Convert selected nodes to FP16, with casts at their boundaries with FP32 nodes and graph I/O."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir
import torch

from lightning_trt.artifact import editing, nodes
from lightning_trt.export.passes.lower import get_format
from lightning_trt.export.passes.precision import list_convertible_inputs

_FLOAT = ir.DataType.FLOAT
_HALF = ir.DataType.FLOAT16
_HALF_INFO = np.finfo(np.float16)


def convert_to_half(model: ir.Model, half_nodes: set[ir.Node]) -> None:
    graph = model.graph
    for dq in [node for node in graph if node in half_nodes and node.op_type == nodes.DQ]:
        _round_weight_scale(dq)
    half_uses = {(node, i) for node in half_nodes for i in list_convertible_inputs(model, node)}
    values = [*graph.inputs, *graph.initializers.values(), *(y for n in graph for y in n.outputs)]
    for value in [value for value in values if value.dtype == _FLOAT]:
        producer = value.producer()
        if producer in half_nodes:
            value.dtype = _HALF
            if producer.op_type == "Cast":
                producer.attributes["to"] = ir.AttrInt64("to", _HALF)
        is_half = value.dtype == _HALF
        data_uses = (use for use in value.uses() if use.node.op_type != "Shape")
        mismatched_uses = [use for use in data_uses if (use in half_uses) != is_half]
        is_half_output = is_half and value.is_graph_output()
        if not mismatched_uses and not is_half_output:
            continue
        if value.const_value is not None and producer is None:
            converted = editing.add_constant(graph, _round_to_half(value.const_value.numpy()))
        else:
            converted = _cast_value(graph, value, _FLOAT if is_half else _HALF)
        for use in mismatched_uses:
            use.node.replace_input_with(use.idx, converted)
        for index, output in enumerate(graph.outputs):
            if output is value and is_half_output:
                graph.outputs[index] = converted
                value.name, converted.name = converted.name, value.name
    graph.sort()


def _cast_value(graph: ir.Graph, value: ir.Value, dtype: ir.DataType) -> ir.Value:
    producer = value.producer()
    source = producer.inputs[0] if producer and producer.op_type == "Cast" else None
    if source is not None and source.dtype == dtype == _HALF:
        return source
    return editing.add_cast(producer or next(iter(graph)), value, dtype)


def _round_to_half(array: np.ndarray) -> np.ndarray:
    """Round `array` to FP16. Finite values saturate, and do not become infinite."""
    if array.size and not max(-array.min(), array.max()) <= _HALF_INFO.max:
        array = np.where(np.isfinite(array), array.clip(_HALF_INFO.min, _HALF_INFO.max), array)
    return np.asarray(array, np.float16)


def _round_weight_scale(dq: ir.Node) -> None:
    """Round up scales below 2⁻¹⁴, where FP16 has few bits or none, and requantize the weight."""
    quantized, scale = (nodes.get_constant(value) for value in dq.inputs[:2])
    if quantized is None or scale is None or (scale >= _HALF_INFO.tiny).all():
        return
    assert dq.graph is not None
    step = np.float32(_HALF_INFO.smallest_subnormal)
    new_scale = np.asarray(np.where(scale < _HALF_INFO.tiny, np.ceil(scale / step) * step, scale))
    ratio = editing.broadcast_scale(dq, scale / new_scale, quantized.ndim)
    rounded = get_format(dq).round_values_(torch.from_numpy(quantized.astype(np.float32) * ratio))
    for index, array in enumerate((rounded.numpy().astype(quantized.dtype), new_scale)):
        dq.replace_input_with(index, editing.add_constant(dq.graph, array))
