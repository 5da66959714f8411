"""The ONNX operators, and the uses of them, that TensorRT rejects or computes incorrectly.

The limits are those of TensorRT 10.3, the oldest supported version, which JetPack 6.1 ships.
"""

from __future__ import annotations

import re
from collections.abc import Callable

import onnx_ir as ir

from lightning_trt.artifact import nodes

_UNSUPPORTED_OPS = frozenset(
    """
    AffineGrid Bernoulli BitCast BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor CenterCropPad
    Col2Im Compress ConvInteger CumProd DFT Det DynamicQuantizeLinear ImageDecoder MatMulInteger
    MaxRoiPool MaxUnpool MelWeightMatrix Multinomial NegativeLogLikelihoodLoss Optional
    OptionalGetElement OptionalHasElement QLinearConv QLinearMatMul RegexFullMatch
    SoftmaxCrossEntropyLoss StringConcat StringNormalizer StringSplit TfIdfVectorizer Unique
    """.split()  # noqa: SIM905
)
_OPS_AFTER_10_3 = ("BlackmanWindow", "HammingWindow", "HannWindow", "STFT")
_OPS_NOT_IN_RTX = ("NonZero", "NonMaxSuppression", "RoiAlign")
TOP_K_LIMIT = 3840
# The metadata key of a ScatterElements that is small enough for the lowering `dense_scatter`.
SMALL_SCATTER_KEY = "small_scatter"


def find_unsupported_nodes(model: ir.Model, plugins: bool) -> list[tuple[ir.Node, str]]:
    """Return the nodes that TensorRT does not support, each with the cause.

    With `plugins`, operators of custom domains are trusted to come from a plugin library.
    """
    unsupported = []
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        for node in graph.all_nodes():
            if node.domain in ("", "ai.onnx"):
                cause = _explain_rejection(node)
            elif plugins or node.domain == "trt" or node.op_identifier() in model.functions:
                cause = None
            else:
                cause = f"{node.domain}::{node.op_type} needs a TensorRT plugin library"
            if cause is not None:
                unsupported.append((node, cause))
    return unsupported


def find_rtx_unsupported_nodes(model: ir.Model) -> list[ir.Node]:
    """Return the nodes that standard TensorRT supports and TensorRT-RTX 1.7 does not."""
    return [
        node
        for node in model.graph.all_nodes()
        if node.op_type in _OPS_NOT_IN_RTX
        or (node.op_type == "ScatterElements" and _has_reduction(node))
    ]


def needs_fp32(node: ir.Node) -> bool:
    """Whether TensorRT 10.3's parser adds FP32 constants to this node, which break it in FP16."""
    if node.op_type == "Gemm":
        return any(node.attributes.get_float(name, 1.0) != 1 for name in ("alpha", "beta"))
    if node.op_type in ("RNN", "LSTM") and nodes.get_operand(node, 4) is not None:
        return True  # The parser zeroes the time steps beyond each sequence length.
    state_indices = {"RNN": [5], "LSTM": [5, 6]}.get(node.op_type, [])
    has_default_state = any(nodes.get_operand(node, index) is None for index in state_indices)
    return node.op_type in ("GRU", "Range") or has_default_state


def _explain_rejection(node: ir.Node) -> str | None:
    op = node.op_type
    if op in _OPS_AFTER_10_3:
        return f"TensorRT 10.3 has no {op} operator"
    if needs_fp32(node) and nodes.get_dtype(node.inputs[0]) == ir.DataType.FLOAT16:
        return f"TensorRT 10.3 rejects or miscomputes this {op} in FP16; keep it in FP32"
    if op in _UNSUPPORTED_OPS:
        return f"TensorRT has no {op} operator"
    if "Sequence" in op and op != "ReverseSequence":
        return f"TensorRT has no sequences of tensors, which {op} uses"
    for prefixes, restriction, is_violated in _RESTRICTIONS:
        if op.startswith(prefixes) and is_violated(node):
            return f"TensorRT's {op} {restriction}"
    return None


def _is_dilated(node: ir.Node) -> bool:
    return any(dilation != 1 for dilation in node.attributes.get_ints("dilations", ()))


def _has_indices_output(node: ir.Node) -> bool:
    return any(value.uses() or value.is_graph_output() for value in node.outputs[1:])


def _is_not_4d(node: ir.Node) -> bool:
    return any(v is not None and v.shape is not None and v.shape.rank() != 4 for v in node.inputs)


def _has_large_k(node: ir.Node) -> bool:
    k = nodes.get_constant(nodes.get_operand(node, 1))
    return k is not None and bool((k > TOP_K_LIMIT).any())


def _has_reduction(node: ir.Node) -> bool:
    return node.attributes.get_string("reduction", "none") != "none"


def _has_invalid_dtypes(node: ir.Node) -> bool:
    dtypes = {dtype for dtype in map(nodes.get_dtype, node.inputs) if dtype is not None}
    return len(dtypes) > 1 or not all(dtype.is_floating_point() for dtype in dtypes)


def _has_computed_axes(node: ir.Node) -> bool:
    axes = nodes.get_operand(node, 1)
    return axes is not None and ir.convenience.get_const_tensor(axes) is None


def _has_invalid_equation(node: ir.Node) -> bool:
    return not re.fullmatch(r"[a-z,>\- ]*", node.attributes.get_string("equation", ""))


def _has_runtime_axes(node: ir.Node) -> bool:
    """Whether the axes depend on an input's values. The parser folds other computations."""
    pending = [nodes.get_operand(node, 1)]
    visited = set()
    while pending:
        if (value := pending.pop()) is None or value in visited:
            continue
        visited.add(value)
        producer = value.producer()
        if producer is None and value.const_value is None:
            return True
        if producer is not None and producer.op_type not in ("Shape", "Size"):
            pending += producer.inputs
    return False


# Operator name prefixes, the restriction, and whether a node violates it.
_RESTRICTIONS: tuple[tuple[tuple[str, ...], str, Callable[[ir.Node], object]], ...] = (
    (("MaxPool", "AveragePool", "LpPool"), "takes no dilation", _is_dilated),
    (("MaxPool",), "cannot return indices", _has_indices_output),
    (("Resize",), "has no antialiasing", lambda node: node.attributes.get_int("antialias")),
    (("GridSample",), "takes only 4-D tensors", _is_not_4d),
    (("TopK",), "always sorts", lambda node: node.attributes.get_int("sorted") == 0),
    (("TopK",), f"returns at most {TOP_K_LIMIT} values", _has_large_k),
    (("ScatterND",), "has no reduction", _has_reduction),
    (("Reduce",), "needs constant axes", _has_runtime_axes),
    (("ScatterND",), "takes no `reduction` in 10.3", lambda node: "reduction" in node.attributes),
    (("Pow",), "needs operands of one float type in 10.3", _has_invalid_dtypes),
    (("Squeeze", "Unsqueeze", "CumSum"), "needs stored axes in 10.3", _has_computed_axes),
    (("Einsum",), "takes only lowercase letters, and no ellipsis, in 10.3", _has_invalid_equation),
)
