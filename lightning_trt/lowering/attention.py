"""Compute attention in float, in a form that TensorRT fuses correctly."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from lightning_trt.artifact import editing, nodes
from lightning_trt.lowering.float_layers import replace_qdq_with_clip

LAYOUT_OPS = ("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze")
# Operators that scale or mask the scores.
_SCORE_OPS = ("Add", "Sub", "Mul", "Div", "Where", "Cast", "Reshape")
# The constant that isolates a float attention, as a fraction of the next quantizer's scale.
_BARRIER_FRACTION = 2.0**-12


@dataclass(frozen=True)
class Attention:
    """The nodes of `softmax(query @ key + mask) @ value`."""

    scores: ir.Node
    softmax: ir.Node
    context: ir.Node

    @property
    def is_quantized(self) -> bool:
        return nodes.is_quantized_product(self.context)


def find_attention(graph: ir.Graph) -> Iterator[Attention]:
    """Yield each pair of matrix products of activations with a Softmax between them."""
    for context in [node for node in graph if node.op_type == "MatMul"]:
        softmax = nodes.get_producer(context.inputs[0], through=(nodes.Q, nodes.DQ, "Reshape"))
        if softmax and softmax.op_type == "Softmax" and (scores := _find_scores(softmax)):
            yield Attention(scores, softmax, context)


def dequantize_attention(graph: ir.Graph) -> bool:
    """Convert the two matrix products of each quantized attention to float."""
    quantized = [attention for attention in find_attention(graph) if attention.is_quantized]
    for attention in quantized:
        for node, index in ((attention.scores, 0), (attention.scores, 1), (attention.context, 1)):
            replace_qdq_with_clip(node, index)
        # A Clip after Softmax would split the fused kernel.
        quantizer = nodes.get_producer(attention.context.inputs[0], through=(nodes.DQ,))
        assert quantizer is not None
        attention.context.replace_input_with(0, quantizer.inputs[0])
    if quantized:
        isolate_float_attention(graph)
    return bool(quantized)


def isolate_float_attention(graph: ir.Graph) -> None:
    """Keep the next layer's quantizer out of the kernel of each float attention.

    TensorRT moves a Q up through reshapes into that kernel, which is reported to give wrong values
    on TensorRT 11. It cannot move a Q past a per-channel Add, so this inserts a negligible Add.
    """
    contexts = {match.context for match in find_attention(graph) if not match.is_quantized}
    for quantizer in [node for node in graph if node.op_type == nodes.Q]:
        source = quantizer.inputs[0]
        scale = nodes.get_scalar_scale(quantizer, nodes.Q)
        if not source or scale is None or nodes.get_producer(source, LAYOUT_OPS) not in contexts:
            continue
        dtype = nodes.get_dtype(quantizer.inputs[1])
        last_size = source.shape[-1] if source.shape else None
        assert dtype is not None
        offset = max(scale * _BARRIER_FRACTION, float(np.finfo(np.float16).smallest_subnormal))
        offsets = np.resize([offset, -offset], last_size if isinstance(last_size, int) else 1)
        constant = editing.add_constant(graph, offsets.astype(dtype.numpy()))
        barrier = editing.add_node(quantizer, "Add", [source, constant], dtype)
        quantizer.replace_input_with(0, barrier)


def _find_scores(softmax: ir.Node) -> ir.Node | None:
    """Return the nearest product of two activations that `softmax` reads."""
    pending = list(softmax.predecessors())
    for node in pending:
        if node.op_type == "MatMul" and nodes.get_stored_tensor(node.inputs[1]) is None:
            return node
        if node.op_type in _SCORE_OPS:
            pending += [source for source in node.predecessors() if source not in pending]
    return None
