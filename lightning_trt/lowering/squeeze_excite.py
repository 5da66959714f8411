"""Let an activation fuse into its float convolution although a squeeze-excite block reads it.

TensorRT-RTX otherwise computes the activation in the kernel of the block's mean, which then has to
write the whole tensor again for the multiply.
"""

from __future__ import annotations

import onnx_ir as ir

from lightning_trt.artifact import editing, nodes
from lightning_trt.lowering.float_layers import add_clip, is_depthwise

_ACTIVATION_OPS = {"Relu", "Clip", "Sigmoid", "HardSigmoid", "HardSwish", "Gelu", "Mul"}
_SQUEEZE_EXCITE_OPS = {"ReduceMean", "GlobalAveragePool", "AveragePool", "Mul", "Shape"}
# A larger window would leave a pooling kernel too few outputs to fill the GPU.
_MAX_WINDOW_SIZE = 8


def enable_activation_fusion(graph: ir.Graph) -> bool:
    """Separate each float depthwise layer's activation from the quantizer and the mean after it."""
    is_modified = False
    for layer in [node for node in graph if node.op_type == "Conv"]:
        weight = nodes.get_constant(layer.inputs[1])
        group_count = layer.attributes.get_int("group", 1)
        if weight is None or not is_depthwise(group_count, weight.shape[1]):
            continue
        pending = list(layer.successors())
        for node in pending:
            readers = node.successors() if node.op_type in _ACTIVATION_OPS else ()
            if node.op_type == nodes.Q and (clipped := _replace_qdq(node)) is not None:
                readers = clipped.consumers()
                is_modified = True
            elif node.op_type == "ReduceMean":
                is_modified |= _insert_average_pool(node)
            pending += [reader for reader in readers if reader not in pending]
    return is_modified


def _replace_qdq(quantizer: ir.Node) -> ir.Value | None:
    """Replace a Q/DQ pair that only pools and multiplies read by a Clip, and return its output."""
    dq = editing.get_only_consumer(quantizer.outputs[0])
    if dq is None or not {reader.op_type for reader in dq.successors()} <= _SQUEEZE_EXCITE_OPS:
        return None
    if (clipped := add_clip(dq)) is not None:
        editing.bypass_node(dq, clipped)
    return clipped


def _insert_average_pool(mean: ir.Node) -> bool:
    """Average disjoint windows before a spatial `mean`. No operator fuses into that pool."""
    x = mean.inputs[0]
    axes = nodes.get_constant(nodes.get_operand(mean, 1))
    if x is None or x.shape is None or x.dtype is None or axes is None or len(x.shape) != 4:
        return False
    sizes = [size for size in x.shape[2:] if isinstance(size, int)]
    window = [max(n for n in range(1, _MAX_WINDOW_SIZE + 1) if size % n == 0) for size in sizes]
    if sorted(axes % 4) != [2, 3] or len(window) != 2 or max(window) == 1:
        return False
    pool = editing.add_node(mean, "AveragePool", [x], x.dtype, kernel_shape=window, strides=window)
    pool.shape = None
    mean.replace_input_with(0, pool)
    return True
