"""Move the Where that zeroes fully masked attention rows to where it costs least, losslessly.

1. After a float attention, it moves after the output projection, into a kernel that runs anyway.
2. A quantized attention gets a copy of the projection's quantizer before the Where, since TensorRT
   fuses it only if a Q reads its output. After the projection, it would split the next LayerNorm.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from lightning_trt.artifact import editing, nodes
from lightning_trt.export.passes.lower import get_format
from lightning_trt.lowering.attention import LAYOUT_OPS, find_attention

_MERGE_HEADS_PERMUTATION = (0, 2, 1, 3)


def move_row_masks(graph: ir.Graph) -> None:
    for attention in list(find_attention(graph)):
        where = editing.get_only_consumer(attention.context.outputs[0])
        fill = nodes.get_constant(where.inputs[-1]) if where else None
        if where is None or where.op_type != "Where" or fill is None or fill.any():
            continue
        chain = [where]
        while chain[-1].op_type in ("Where", nodes.Q, nodes.DQ, *LAYOUT_OPS):
            if (consumer := editing.get_only_consumer(chain[-1].outputs[0])) is None:
                break
            chain.append(consumer)
        if attention.is_quantized:
            _copy_quantizer(where, chain)
        elif _can_mask_after_projection(chain):
            _move_after_projection(where, chain[-1])


def _can_mask_after_projection(chain: list[ir.Node]) -> bool:
    """Whether `chain` is a row-wise Where, the standard merge of heads, and a linear layer."""
    chain = [node for node in chain if not _is_layout_preserving(node)]
    if [node.op_type for node in chain] != ["Where", "Transpose", "Reshape", "MatMul"]:
        return False
    values = chain[0].inputs[0], chain[0].outputs[0], chain[-1].inputs[0]
    mask_shape, head_shape, merged_shape = (tuple(x.shape or ()) if x else () for x in values)
    return (
        tuple(chain[1].attributes.get_ints("perm") or ()) == _MERGE_HEADS_PERMUTATION
        and nodes.get_stored_tensor(chain[-1].inputs[1]) is not None
        and len(mask_shape) == len(head_shape) == 4
        and mask_shape[1] == mask_shape[3] == 1
        and isinstance(head_shape[1], int)
        and isinstance(head_shape[3], int)
        and merged_shape == (head_shape[0], head_shape[2], head_shape[1] * head_shape[3])
    )


def _is_layout_preserving(node: ir.Node) -> bool:
    """Whether `node` is a Q, a DQ, or a Reshape to the shape of its input."""
    shape = node.outputs[0].shape
    has_shape = shape is not None and not shape.has_unknown_dim()
    is_identity = has_shape and node.inputs[0] is not None and node.inputs[0].shape == shape
    return node.op_type in (nodes.Q, nodes.DQ) or (node.op_type == "Reshape" and is_identity)


def _move_after_projection(where: ir.Node, projection: ir.Node) -> None:
    mask, context, _ = where.inputs
    assert projection.graph is not None and context is not None
    editing.bypass_node(where, context)
    head_axis = editing.add_constant(projection.graph, np.array([1]))
    row_mask = editing.add_node(projection, "Squeeze", [mask, head_axis], ir.DataType.BOOL)
    row_mask.shape = None
    output = projection.outputs[0]
    # The first constant is a placeholder for the operand that `output` then replaces.
    moved = editing.append_node(output, "Where", [np.zeros(())] * 2, ir.DataType.FLOAT).producer()
    assert moved is not None
    moved.replace_input_with(0, row_mask)
    moved.replace_input_with(1, output)


def _copy_quantizer(where: ir.Node, chain: list[ir.Node]) -> None:
    context = where.inputs[1]
    quantizer = next((node for node in chain if node.op_type == nodes.Q), None)
    if quantizer is not None and context is not None and (scale := quantizer.inputs[1]) is not None:
        dtype = get_format(quantizer).onnx_type
        where.replace_input_with(1, editing.add_qdq_pair(where, context, scale, dtype))
