"""Remove the rounding from a graph, so that a small change of an input reaches its outputs."""

from __future__ import annotations

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from lightning_trt.artifact import nodes
from lightning_trt.lowering.baseline import strip_activation_quantizers

_FP32 = ir.DataType.FLOAT
_HALF_TYPES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")


def remove_rounding(model: ir.Model) -> None:
    """Bypass each activation's Q/DQ pair, and compute in FP32. Weights keep their values."""
    for graph in list(model.graphs()):
        strip_activation_quantizers(graph)
    RemoveUnusedNodesPass()(model)
    for graph in list(model.graphs()):
        _convert_to_fp32(graph)


def _convert_to_fp32(graph: ir.Graph) -> None:
    constants = list(graph.initializers.values())
    activations = [value for value in graph.inputs if not value.is_initializer()]
    for node in graph:
        is_constant = node.op_type in ("Constant", "ConstantOfShape")
        (constants if is_constant else activations).extend(node.outputs)
        for name in _TYPE_ATTRIBUTES:
            if node.attributes.get_int(name) in _HALF_TYPES:
                node.attributes[name] = ir.AttrInt64(name, _FP32.value)
    for value in activations:
        if value.dtype in _HALF_TYPES:
            value.dtype = _FP32
    for value in constants:
        if nodes.get_dtype(value) in _HALF_TYPES:
            cast = ir.node("Cast", [None], {"to": _FP32.value})
            (result,) = cast.outputs
            result.dtype = _FP32
            if (producer := value.producer()) is not None:
                producer.append(cast)
            else:
                graph.insert_before(graph[0], cast)
            result.name = f"{value.name}/fp32"
            if value.is_graph_output():
                value.name, result.name = result.name, value.name
            value.replace_all_uses_with(result, replace_graph_outputs=True)
            cast.replace_input_with(0, value)
