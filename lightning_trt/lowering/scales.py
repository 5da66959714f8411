"""Split a weight's per-channel scales into one scale in its DQ and a Mul after the layer.

With per-channel FP16 scales, TensorRT-RTX's matrix product writes its unscaled sums as FP16, which
overflow, and its convolution writes FP32. With a per-tensor scale, both apply it and write FP16.
The Mul fuses into the following elementwise kernel.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx_ir as ir

from lightning_trt.artifact import editing, nodes

_FLOAT16 = np.finfo(np.float16)
# The limit of shared scale / largest channel scale. Beyond it, the FP16 ratios lose precision.
_MAX_SCALE_INCREASE = 64


def split_all_scales(graph: ir.Graph) -> bool:
    """Split the scales of every quantized layer that computes in FP16."""
    layers = [node for node in graph if nodes.get_dtype(node.outputs[0]) == ir.DataType.FLOAT16]
    return split_scales(layers)


def split_scales(layers: Iterable[ir.Node]) -> bool:
    """Split the weight scales of `layers`, and return whether any changed.

    It applies to layers with a quantized input and per-channel weight scales. Layers that read one
    tensor, such as Q, K and V, get the same scale, so that they still fuse into one kernel.
    """
    groups: dict[ir.Node, list[_Layer]] = defaultdict(list)
    for node in layers:
        weight = nodes.get_weight_dequantizer(node)
        source = nodes.get_dequantizer(node.inputs[0]) if weight else None
        if weight is None or source is None or node.op_type == "ConvTranspose":
            continue
        values, scales = (nodes.get_constant(value) for value in weight.inputs[:2])
        zero_points = nodes.get_constant(nodes.get_operand(weight, 2))
        is_symmetric = zero_points is None or not zero_points.astype(np.float32).any()
        is_supported = is_symmetric and nodes.get_dtype(weight.inputs[0]) in nodes.QUANTIZED_RANGES
        if is_supported and values is not None and scales is not None and scales.ndim == 1:
            groups[source].append(_Layer(node, weight, values, scales))
    is_modified = False
    for source, group in groups.items():
        if (input_scale := nodes.get_scalar_scale(source, nodes.DQ)) is None:
            continue
        max_scale = max(float(layer.scales.max()) for layer in group)
        for layer in group:
            is_similar = layer.scales.max() * _MAX_SCALE_INCREASE >= max_scale
            shared_scale = _choose_shared_scale(group if is_similar else [layer], input_scale)
            _split_layer_scales(layer, shared_scale)
        is_modified = True
    return is_modified


@dataclass(frozen=True)
class _Layer:
    node: ir.Node
    dequantizer: ir.Node
    values: np.ndarray
    scales: np.ndarray

    @cached_property
    def max_accumulator(self) -> float:
        """The upper bound, over all inputs, of the magnitude of the unscaled accumulator."""
        max_input = -nodes.QUANTIZED_RANGES[ir.DataType.from_numpy(self.values.dtype)][0]
        channels = np.moveaxis(self.values, self.dequantizer.attributes.get_int("axis", 1), 0)
        sums = np.abs(channels.astype(np.float32)).reshape(len(channels), -1).sum(1)
        return max_input * max(float(sums.max()), 1.0)


def _choose_shared_scale(layers: Sequence[_Layer], input_scale: float) -> float:
    """Return a power of two at which no input makes an output of `layers` overflow FP16.

    If possible, its product with `input_scale` is a normal FP16 number, in case a kernel stores
    that product in FP16.
    """
    max_scale = max(float(layer.scales.max()) for layer in layers)
    max_output = input_scale * max(layer.max_accumulator for layer in layers)
    min_normal_scale = min(float(_FLOAT16.tiny) / input_scale, max_scale * _MAX_SCALE_INCREASE)
    exponent = math.ceil(math.log2(max(max_scale, min_normal_scale)))
    max_exponent = math.floor(math.log2(float(_FLOAT16.max) / max_output))
    return 2.0 ** max(min(exponent, max_exponent), math.log2(_FLOAT16.smallest_subnormal))


def _split_layer_scales(layer: _Layer, scale: float) -> None:
    """Give the DQ of `layer` the per-tensor `scale`, and multiply its output by the ratios."""
    node = layer.node
    dtype = ir.DataType.from_numpy(layer.scales.dtype)
    assert node.graph is not None
    constants = np.array(scale, layer.scales.dtype), np.zeros((), layer.values.dtype)
    operands = [editing.add_constant(node.graph, array) for array in constants]
    weight = editing.add_node(node, nodes.DQ, [layer.dequantizer.inputs[0], *operands], dtype)
    node.replace_input_with(1, weight)
    shape = (-1, *[1] * (layer.values.ndim - 2))
    ratios = (layer.scales.astype(np.float32) / scale).reshape(shape)
    output = editing.append_node(node.outputs[0], "Mul", [ratios], dtype)
    if (bias := nodes.get_operand(node, 2)) is not None:
        _move_bias(node, bias, output, shape)


def _move_bias(layer: ir.Node, bias: ir.Value, output: ir.Value, shape: tuple[int, ...]) -> None:
    """Add the `bias` operand of `layer` to `output` instead."""
    assert layer.graph is not None and output.dtype is not None
    addition = editing.append_node(output, "Add", [np.zeros(())], output.dtype).producer()
    assert addition is not None
    beta = np.array(layer.attributes.get_float("beta", 1.0), output.dtype.numpy())
    if (array := nodes.get_constant(bias)) is not None:
        array = array.reshape(shape) if layer.op_type == "Conv" else array * beta
        bias = editing.add_constant(layer.graph, array)
    elif layer.op_type == "Conv" or beta != 1:
        op, operand = ("Reshape", np.array(shape)) if layer.op_type == "Conv" else ("Mul", beta)
        inputs = [bias, editing.add_constant(layer.graph, operand)]
        bias = editing.add_node(addition, op, inputs, output.dtype)
        bias.shape = None
    addition.replace_input_with(1, bias)
    layer.resize_inputs(2)
