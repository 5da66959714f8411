"""Write a pointwise convolution as a MatMul, since only that has weight-only kernels."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from lightning_trt.artifact import editing, nodes

_FLOAT = ir.DataType.FLOAT


def is_pointwise(node: ir.Node, weight: np.ndarray) -> bool:
    is_ungrouped = node.op_type == "Conv" and node.attributes.get_int("group", 1) == 1
    return is_ungrouped and all(size == 1 for size in weight.shape[2:])


def replace_with_matmul(conv: ir.Node, quantized: np.ndarray, scale: np.ndarray) -> None:
    """Replace `conv`, whose weight is `quantized` with a `scale` per block or output channel."""
    graph = conv.graph
    rank = quantized.ndim
    assert graph is not None

    def add_operator(op_type: str, *inputs: ir.Value | None, **attributes: list[int]) -> ir.Value:
        result = editing.add_node(conv, op_type, inputs, _FLOAT, **attributes)
        result.shape = None
        return result

    def add_integers(values: list[int]) -> ir.Value:
        return editing.add_constant(graph, np.array(values, np.int64))

    x = conv.inputs[0]
    spatial_axes = list(range(2, rank))
    if any(pads := list(conv.attributes.get_ints("pads", ()))):
        x = add_operator("Pad", x, add_integers([0, 0, *pads[: rank - 2], 0, 0, *pads[rank - 2 :]]))
    strides = list(conv.attributes.get_ints("strides", ()))
    if any(stride != 1 for stride in strides):
        bounds = ([bound] * len(strides) for bound in (0, np.iinfo(np.int32).max))
        x = add_operator("Slice", x, *map(add_integers, (*bounds, spatial_axes, strides)))
    matrix, scale = (array.reshape(array.shape[:2]).T for array in (quantized, scale))
    weight = editing.add_quantized_weight(conv, matrix, scale, axis=0 if scale.ndim > 1 else 1)
    x = add_operator("Transpose", x, perm=[0, *spatial_axes, 1])
    y = add_operator("MatMul", x, weight)
    if (bias := nodes.get_operand(conv, 2)) is not None:
        y = add_operator("Add", y, bias)
    y = add_operator("Transpose", y, perm=[0, rank - 1, *range(1, rank - 1)])
    y.shape = conv.outputs[0].shape
    editing.bypass_node(conv, y)
