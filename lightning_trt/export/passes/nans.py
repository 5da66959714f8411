"""Keep a NaN from becoming a finite number, as it does in a quantizer or in a ReLU.

The runner rejects an input that would carry a NaN or an infinity directly to a layer. Where the
graph may produce or propagate one, a guard adds NaN to the outputs.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import cache

import numpy as np
import onnx_ir as ir

from lightning_trt.artifact import editing, nodes

_FLOAT = ir.DataType.FLOAT
# The operators that models use to replace a NaN or an infinity on purpose.
_HANDLERS = {"nan": {"Where"}, "inf": {"Where", "Clip", "Min", "Max", "Tanh", "Sigmoid", "Exp"}}
# The index of the operand that must be positive, or non-negative for a root.
_RESTRICTED_OPERANDS = {"Log": 0, "Sqrt": 0, "Reciprocal": 0, "Div": 1, "Pow": 0}
# No sign analysis proves that the operand of these is in their domain.
_BOUNDED_DOMAIN_OPS = {"Asin", "Acos", "Acosh", "Atanh"}
_SIGN_PRESERVING_OPS = {
    *("Sqrt", "Reciprocal", "Mul", "Div", "Cast", "Min", "Tile", *nodes.DATA_MOVEMENT_OPS),
    *("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "AveragePool", "GlobalAveragePool"),
} - {"Pad"}
# What is proved about the sign of a tensor, from weakest to strongest.
_UNKNOWN_SIGN, _NON_NEGATIVE, _POSITIVE = range(3)


def find_unhandled_non_finite(value: ir.Value) -> list[str]:
    """Return which of "nan" and "inf" would reach a layer from the graph input `value`."""
    is_float = value.dtype is not None and value.dtype.is_floating_point()
    return [x for x in _HANDLERS if is_float and _find_layer_inputs([value], _HANDLERS[x])]


def add_nan_guards(graph: ir.Graph, nan_inputs: Collection[str]) -> None:
    """Propagate to the outputs any NaN that reaches a layer. The `nan_inputs` may contain NaN."""
    get_sign = cache(lambda value: _infer_sign(value, get_sign))
    sources = [value for value in graph.inputs if value.name in nan_inputs]
    for node in graph:
        if node.op_type in _BOUNDED_DOMAIN_OPS:
            sources += node.outputs
        elif node.op_type in _RESTRICTED_OPERANDS and not _is_integer_power(node):
            operand = node.inputs[_RESTRICTED_OPERANDS[node.op_type]]
            required_sign = _NON_NEGATIVE if node.op_type in ("Sqrt", "Pow") else _POSITIVE
            if nodes.get_constant(operand) is None and get_sign(operand) < required_sign:
                sources += node.outputs
    layer_inputs = _find_layer_inputs(sources, ())
    for index, output in enumerate(graph.outputs):
        for x in layer_inputs:
            if all(value.dtype == _FLOAT and value.shape is not None for value in (x, output)):
                graph.outputs[index] = _add_guard(graph, graph.outputs[index], x)


def _find_layer_inputs(sources: list[ir.Value], stop_ops: Collection[str]) -> list[ir.Value]:
    """Return the float inputs of layers that depend on `sources`, except through `stop_ops`."""
    pending = list(sources)
    visited = set()
    layer_inputs = []
    while pending:
        if (value := pending.pop()) in visited or value.dtype is None:
            continue
        visited.add(value)
        for node in value.consumers() if value.dtype.is_floating_point() else ():
            weight = node.inputs[1] if node.op_type in nodes.WEIGHTED_OPS else None
            if nodes.get_stored_tensor(weight) is not None or node.op_type == nodes.Q:
                layer_inputs.append(value)
            elif node.op_type not in stop_ops:
                pending += node.outputs
    return list(dict.fromkeys(layer_inputs))


def _add_guard(graph: ir.Graph, output: ir.Value, x: ir.Value) -> ir.Value:
    """Return `output` plus zero, or plus NaN for each sample whose `x` is not finite."""
    assert x.shape is not None and output.shape is not None
    graph.append(anchor := ir.node("Identity", [output], metadata_props={editing.MODULE_KEY: ""}))

    def add_shape_op(op_type: str, value: ir.Value, constant: np.ndarray, **attrs: int) -> ir.Value:
        inputs = [value, editing.add_constant(graph, constant)]
        result = editing.add_node(anchor, op_type, inputs, _FLOAT, **attrs)
        result.shape = None
        return result

    has_axes = len(x.shape) > 1 and len(output.shape) > 0
    is_per_sample = has_axes and str(x.shape[0]) == str(output.shape[0]) == "batch"
    total = add_shape_op("ReduceSum", x, np.arange(int(is_per_sample), len(x.shape)), keepdims=0)
    # Use a comparison, since a compiler may simplify a product with zero to zero.
    float_max = editing.add_constant(graph, np.array(np.finfo(np.float32).max))
    magnitude = editing.add_node(anchor, "Abs", [total], _FLOAT)
    is_finite = editing.add_node(anchor, "Less", [magnitude, float_max], ir.DataType.BOOL)
    choices = (editing.add_constant(graph, np.array(fill, np.float32)) for fill in (0, np.nan))
    addend = editing.add_node(anchor, "Where", [is_finite, *choices], _FLOAT)
    if is_per_sample:
        addend = add_shape_op("Reshape", addend, np.array([-1] + [1] * (len(output.shape) - 1)))
    result = editing.add_node(anchor, "Add", [output, addend], _FLOAT)
    graph.remove(anchor, safe=True)
    return result


def _is_integer_power(node: ir.Node, multiple: int = 1) -> bool:
    """Whether `node` is a Pow whose exponent is a constant non-negative multiple of `multiple`."""
    exponent = nodes.get_constant(node.inputs[1]) if node.op_type == "Pow" else None
    return exponent is not None and bool(((exponent >= 0) & (exponent % multiple == 0)).all())


def _infer_sign(value: ir.Value | None, get_sign: Callable[[ir.Value | None], int]) -> int:
    """Return the provable sign of `value`. `get_sign` is this function, memoized."""
    if (array := nodes.get_constant(value)) is not None:
        if (array > 0).all():
            return _POSITIVE
        return _NON_NEGATIVE if (array >= 0).all() else _UNKNOWN_SIGN
    if value is None or (node := value.producer()) is None:
        return _UNKNOWN_SIGN
    op = node.op_type
    operands = [x for x in node.inputs if x is not None]
    if op in ("Shape", "Size", "Exp", "Sigmoid", "Softplus", "Softmax"):
        return _POSITIVE
    if op == "Pow" and get_sign(operands[0]) != _UNKNOWN_SIGN:
        return get_sign(operands[0])
    is_square = (op == "Mul" and operands[0] is operands[1]) or _is_integer_power(node, multiple=2)
    if is_square or op in ("Abs", "Relu", "ReduceL1", "ReduceL2", "ReduceSumSquare"):
        return _NON_NEGATIVE
    if op in ("Max", "Clip"):
        return max(map(get_sign, node.inputs[: 2 if op == "Clip" else None]))
    if op == "Add":
        signs = list(map(get_sign, operands))
        return _UNKNOWN_SIGN if _UNKNOWN_SIGN in signs else max(signs)
    if op in _SIGN_PRESERVING_OPS:
        return min(map(get_sign, operands[: None if op in ("Mul", "Div", "Min", "Concat") else 1]))
    return _UNKNOWN_SIGN
