"""Clamp the constants of attention masks to FP16's range.

Models mask with -1e9 or the lowest FP32 number. In FP16 those are infinite, and a fully masked row
is NaN. If such a constant reaches only softmax nodes, -1e4 has the same effect.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from lightning_trt.artifact import editing
from lightning_trt.simulation.attention import HIDDEN_SCORE, MASKED_SCORE

_MASK_PROPAGATING_OPS = {
    *("Where", "Add", "Mul", "Max", "Cast", "Expand", "Reshape"),
    *("Unsqueeze", "Squeeze", "Slice", "Transpose", "Tile", "Identity"),
}


def clamp_mask_constants(graph: ir.Graph) -> None:
    for value in list(graph.initializers.values()):
        if value.dtype != ir.DataType.FLOAT or value.const_value is None:
            continue
        array = value.const_value.numpy()
        is_masked = np.isfinite(array) & (array < HIDDEN_SCORE)
        if uses := [use for use in value.uses() if is_masked.any() and _is_softmax_only(use.node)]:
            array = np.where(is_masked, np.float32(MASKED_SCORE), array)
            clamped = editing.add_constant(graph, array)
            for use in uses:
                use.node.replace_input_with(use.idx, clamped)


def _is_softmax_only(start: ir.Node) -> bool:
    """Whether every path from `start` reaches a Softmax through `_MASK_PROPAGATING_OPS`."""
    pending = [start]
    visited = set()
    while pending:
        if (node := pending.pop()) in visited or node.op_type in ("Softmax", "Shape"):
            continue
        if node.op_type not in _MASK_PROPAGATING_OPS or node.outputs[0].is_graph_output():
            return False
        visited.add(node)
        pending += node.successors()
    return True
