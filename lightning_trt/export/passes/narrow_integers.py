"""Compute with 8-bit and 16-bit integers in INT32, since TensorRT supports bytes only as I/O.

1. Each such tensor becomes INT32. Arithmetic still wraps around at the original width.
2. A UINT8 input or output keeps its type, and is cast through FP32, TensorRT's only cast for it.
3. Other narrow inputs and outputs are INT32 in the file. TensorRT has no 16-bit integers, and
   interprets INT8 as quantized values.

This pass must run before any Q or DQ nodes exist.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from lightning_trt.artifact import editing

_NARROW_DTYPES = (DataType.UINT8, DataType.INT8, DataType.UINT16, DataType.INT16)
_OVERFLOWING_OPS = {"Add", "Sub", "Mul", "Div", "Neg", "Abs", "Pow", "Cast", "CastLike", "CumSum"}


def widen_integers(graph: ir.Graph) -> None:
    values = [*graph.inputs, *graph.initializers.values(), *(y for n in graph for y in n.outputs)]
    dtypes = {value: value.dtype for value in values if value.dtype in _NARROW_DTYPES}
    output_dtypes = [dtypes.get(value) for value in graph.outputs]
    for value, dtype in dtypes.items():
        if value.is_graph_input() and dtype == DataType.UINT8:
            uses = list(value.uses())
            widened = _cast_through_float(next(iter(graph)), value, DataType.INT32)
            for use in uses:
                use.node.replace_input_with(use.idx, widened)
            continue
        value.dtype = DataType.INT32
        if value.const_value is not None:
            value.const_value = ir.tensor(value.const_value.numpy().astype(np.int32))
        if (node := value.producer()) is None:
            continue
        if node.op_type == "Cast":
            node.attributes["to"] = ir.AttrInt64("to", DataType.INT32)
        if node.op_type in ("Constant", "ConstantOfShape"):
            array = node.attributes["value"].as_tensor().numpy()
            node.attributes["value"] = ir.AttrTensor("value", ir.tensor(array.astype(np.int32)))
        if node.op_type in _OVERFLOWING_OPS and dtype is not None:
            _add_wraparound(graph, node, np.iinfo(dtype.numpy()))
    for index, value in enumerate(graph.outputs):
        if output_dtypes[index] == DataType.UINT8 and (node := value.producer()) is not None:
            graph.outputs[index] = _cast_through_float(node, value, DataType.UINT8)
    graph.sort()


def _cast_through_float(anchor: ir.Node, x: ir.Value, dtype: DataType) -> ir.Value:
    return editing.add_cast(anchor, editing.add_cast(anchor, x, DataType.FLOAT), dtype)


def _add_wraparound(graph: ir.Graph, node: ir.Node, bounds: np.iinfo) -> None:
    result = wrapped = node.outputs[0]
    uses = list(result.uses())
    for op_type, operand in (("Sub", bounds.min), ("Mod", 1 << bounds.bits), ("Add", bounds.min)):
        if operand:
            constant = editing.add_constant(graph, np.array(operand, np.int32))
            wrapped = editing.add_node(node, op_type, [wrapped, constant], DataType.INT32)
    for use in uses:
        use.node.replace_input_with(use.idx, wrapped)
    for index, output in enumerate(graph.outputs):
        if output is result:
            graph.outputs[index] = wrapped
