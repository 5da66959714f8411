"""Rewrite operators into forms that TensorRT 10.3's parser accepts, with torch's semantics.

1. ScatterND drops `reduction="none"`, which is the default.
2. Pow gets operands of one float type.
3. Einsum gets lowercase letters instead of capitals and ellipses.
4. EyeLike, which needs a static shape, becomes a comparison of row and column indices.
5. A pool drops `ceil_mode` if torch omits a last window that TensorRT would compute.
6. A Clip with one bound becomes Max or Min, since the default of its other bound is finite.
"""

from __future__ import annotations

from string import ascii_lowercase

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from lightning_trt.artifact import editing, nodes
from lightning_trt.lowering import pooling


def canonicalize_operators(graph: ir.Graph) -> None:
    for node in list(graph.all_nodes()):
        if not node.domain and node.op_type in _CANONICALIZERS:
            _CANONICALIZERS[node.op_type](node)


def _rewrite_scatter(node: ir.Node) -> None:
    if node.attributes.get_string("reduction") == "none":
        del node.attributes["reduction"]


def _rewrite_pow(node: ir.Node) -> None:
    if (base := node.inputs[0]) is None or (dtype := base.dtype) is None:
        return
    exponent = nodes.get_constant(node.inputs[1])
    if dtype.is_floating_point():
        if nodes.get_dtype(node.inputs[1]) != dtype:
            node.replace_input_with(1, editing.add_cast(node, node.inputs[1], dtype))
    elif exponent is not None and exponent.ndim == 0 and exponent >= 1:
        # Integer products are exact, whereas FP32 represents integers only up to 2²⁴.
        power = base
        for _ in range(int(exponent) - 1):
            power = editing.add_node(node, "Mul", [power, base], dtype)
        editing.bypass_node(node, power)
    else:
        operands = [editing.add_cast(node, x, DataType.FLOAT) for x in node.inputs]
        power = editing.add_node(node, "Pow", operands, DataType.FLOAT)
        power.shape = node.outputs[0].shape
        rounded = editing.add_node(node, "Round", [power], DataType.FLOAT)
        editing.bypass_node(node, editing.add_cast(node, rounded, dtype))


def _rewrite_einsum(node: ir.Node) -> None:
    equation = node.attributes.get_string("equation", "").replace(" ", "")
    left, arrow, right = equation.partition("->")
    terms = left.split(",")
    if not arrow:
        unrepeated = sorted(x for x in set(left) if x.isalpha() and left.count(x) == 1)
        right = ("..." if "..." in left else "") + "".join(unrepeated)
    ranks = [len(x.shape) for x in node.inputs if x is not None and x.shape is not None]
    if len(ranks) < len(terms):
        return
    # The number of dimensions that each term's ellipsis covers.
    spans = [rank - len(term.replace("...", "")) for rank, term in zip(ranks, terms, strict=True)]
    unused = [letter for letter in ascii_lowercase if letter not in equation]
    capitals = sorted(set(filter(str.isupper, equation)))
    if len(capitals) + max(spans) > len(unused):
        return
    table = str.maketrans({capital: unused.pop() for capital in capitals})
    # Ellipses broadcast, so a shorter one covers the trailing dimensions.
    *terms, right = (
        term.translate(table).replace("...", "".join(unused[max(spans) - span : max(spans)]))
        for term, span in zip([*terms, right], [*spans, max(spans)], strict=True)
    )
    node.attributes["equation"] = ir.AttrString("equation", f"{','.join(terms)}->{right}")


def _rewrite_eye_like(node: ir.Node) -> None:
    graph = node.graph
    assert graph is not None

    def add_op(op_type: str, *operands: ir.Value | int | list[int] | None) -> ir.Value:
        inputs = [
            editing.add_constant(graph, np.array(x, np.int64)) if isinstance(x, int | list) else x
            for x in operands
        ]
        dtype = DataType.BOOL if op_type == "Equal" else DataType.INT64
        value = editing.add_node(node, op_type, inputs, dtype)
        value.shape = None
        return value

    shape = add_op("Shape", node.inputs[0])
    rows, columns = (add_op("Range", 0, add_op("Gather", shape, axis), 1) for axis in (0, 1))
    rows = add_op("Add", add_op("Unsqueeze", rows, [1]), node.attributes.get_int("k", 0))
    dtype = node.attributes.get_int("dtype") or nodes.get_dtype(node.inputs[0]) or DataType.FLOAT
    eye = editing.add_cast(node, add_op("Equal", rows, columns), DataType(dtype))
    eye.shape = node.outputs[0].shape
    editing.bypass_node(node, eye)


def _rewrite_clip(node: ir.Node) -> None:
    low, high = (nodes.get_operand(node, index) for index in (1, 2))
    if (low is None) != (high is None):
        node.op_type = "Min" if low is None else "Max"
        node.replace_input_with(1, high if low is None else low)
        node.resize_inputs(2)


def _rewrite_pool(node: ir.Node) -> None:
    if pooling.can_drop_window(node):
        pooling.remove_ceil_mode(node)


_CANONICALIZERS = {
    "ScatterND": _rewrite_scatter,
    "Pow": _rewrite_pow,
    "Einsum": _rewrite_einsum,
    "Clip": _rewrite_clip,
    "MaxPool": _rewrite_pool,
    "AveragePool": _rewrite_pool,
    "EyeLike": _rewrite_eye_like,
}
