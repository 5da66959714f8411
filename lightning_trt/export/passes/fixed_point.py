"""Compute a graph's FP64 arithmetic in INT64 fixed point where that is exact, and else in FP32.

A fixed-point value is an integer tensor times a constant unit. Starting from the inputs:

1. Data movement, sums, differences, remainders and comparisons run on the integers.
2. A product with a positive constant only changes the unit.
3. A mean, minimum or maximum along axes is taken of the differences from one element.
4. A sine or cosine gets its argument's remainder by 2π.

Any other operator reads the value in FP32, usually after a large offset has cancelled. Unlike
compensated FP32 sums, integer arithmetic stays exact if a compiler reorders it.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from lightning_trt.artifact import editing, nodes
from lightning_trt.artifact.fixed_point import MAX_MAGNITUDE

_INT64_LIMIT = 2.0**63
# A constant that the unit rounds by more than FP16 would, such as an epsilon, is applied in FP32.
_MAX_CONSTANT_ERROR = 2.0**-11
_EXACT_OPS = {
    *nodes.DATA_MOVEMENT_OPS,
    *("GatherElements", "GatherND", "Tile", "Where", "Shape", "Size"),
    *("Add", "Sub", "Neg", "Abs", "Min", "Max"),
    *("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal"),
}


@dataclass(frozen=True)
class _FixedPoint:
    """The value `integers * unit`, where no integer exceeds `bound` in magnitude."""

    integers: ir.Value
    unit: np.ndarray
    bound: float


def convert_to_fixed_point(model: ir.Model, units: Mapping[str, float]) -> None:
    """Make INT64 the FP64 inputs that `units` names, and leave no FP64 tensor in `model`."""
    graph = model.graph
    original_nodes = list(graph)
    # By the FP32 tensor that decodes it. Those that no operator reads are removed later.
    encodings: dict[ir.Value, _FixedPoint] = {}

    def replace_value(value: ir.Value, encoding: _FixedPoint, anchor: ir.Node) -> None:
        uses = list(value.uses())
        decoded = _decode_value(anchor, encoding)
        decoded.shape = value.shape
        encodings[decoded] = encoding
        for use in uses:
            use.node.replace_input_with(use.idx, decoded)
        for index, output in enumerate(graph.outputs):
            if output is value:
                graph.outputs[index] = decoded

    for value in (value for value in graph.inputs if value.name in units):
        unit = units[value.name or ""]
        value.type = ir.TensorType(DataType.INT64)
        replace_value(value, _FixedPoint(value, np.array(unit), MAX_MAGNITUDE), original_nodes[0])
    for node in original_nodes:
        if any(value in encodings for value in node.inputs):
            for value, encoding in zip(node.outputs, _convert_node(node, encodings), strict=False):
                replace_value(value, encoding, node)
    editing.convert_to_fp32(graph, DataType.DOUBLE)
    for value in (value for value in graph.inputs if value.dtype == DataType.DOUBLE):
        value.type = ir.TensorType(DataType.FLOAT)


def _convert_node(node: ir.Node, encodings: Mapping[Any, _FixedPoint]) -> list[_FixedPoint]:
    """Return the outputs of `node` in fixed point, or nothing if the node is to remain."""
    index = next(index for index, value in enumerate(node.inputs) if value in encodings)
    x = encodings[node.inputs[index]]
    constant = nodes.get_constant(node.inputs[1 - index]) if len(node.inputs) == 2 else None
    is_positive = constant is not None and bool(((constant > 0) & np.isfinite(constant)).all())
    if node.op_type == "Mul" and is_positive:
        return [replace(x, unit=np.asarray(x.unit * constant))]
    if node.op_type == "Div" and is_positive and index == 0:
        return [replace(x, unit=np.asarray(x.unit / constant))]
    if node.op_type == "Mod" and is_positive and index == 0:
        remainder = _add_remainder(node, x, constant)
        return [] if remainder is None else [remainder]
    if node.op_type in ("Sin", "Cos"):
        _reduce_angle(node, x)
    if x.unit.ndim:  # It would have to move with the data.
        return []
    if node.op_type in ("ReduceMean", "ReduceMin", "ReduceMax") and 2 * x.bound < _INT64_LIMIT:
        return [_add_reduction(node, x)]
    return _convert_exact_node(node, x.unit, encodings) if node.op_type in _EXACT_OPS else []


def _convert_exact_node(
    node: ir.Node, unit: np.ndarray, encodings: Mapping[Any, _FixedPoint]
) -> list[_FixedPoint]:
    operands = {}
    for index, value in enumerate(node.inputs):
        if value in encodings or nodes.get_dtype(value) == DataType.DOUBLE:
            operand = encodings.get(value) or _encode_constant(
                node, nodes.get_constant(value), unit
            )
            if operand is None or not np.array_equal(operand.unit, unit):
                return []
            operands[index] = operand
    bounds = [operand.bound for operand in operands.values()]
    if (bound := sum(bounds) if node.op_type in ("Add", "Sub") else max(bounds)) >= _INT64_LIMIT:
        return []
    inputs = [operands[i].integers if i in operands else x for i, x in enumerate(node.inputs)]
    if node.outputs[0].dtype != DataType.DOUBLE:  # A shape or a comparison.
        for index, value in enumerate(inputs):
            node.replace_input_with(index, value)
        return []
    if node.op_type in ("Min", "Max"):
        return [_FixedPoint(_add_extremum(node, inputs), unit, bound)]
    return [_FixedPoint(output, unit, bound) for output in _copy_node(node, inputs)]


def _encode_constant(anchor: ir.Node, constant: Any, unit: np.ndarray) -> _FixedPoint | None:
    """Return `constant` in `unit`, or None if it is not constant or cannot be represented."""
    if constant is None or not (abs(exact := np.asarray(constant / unit)) < _INT64_LIMIT).all():
        return None
    rounded = np.asarray(exact.round())
    if (abs(rounded - exact) > _MAX_CONSTANT_ERROR * abs(exact)).any():
        return None
    bound = float(abs(rounded).max(initial=0))
    return _FixedPoint(_add_constant(anchor, rounded, np.int64), unit, bound)


def _add_remainder(anchor: ir.Node, x: _FixedPoint, divisor: Any) -> _FixedPoint | None:
    """Return the remainder with the sign of `x`, as `fmod` does, by a positive `divisor`."""
    if (modulus := _encode_constant(anchor, divisor, x.unit)) is None:
        return None
    # Runtimes agree on an integer Mod only for positive operands.
    magnitude = _add_node(anchor, "Mod", [_add_node(anchor, "Abs", [x.integers]), modulus.integers])
    zero = _add_constant(anchor, 0, np.int64)
    is_negative = _add_node(anchor, "Less", [x.integers, zero], DataType.BOOL)
    choices = _add_node(anchor, "Neg", [magnitude]), magnitude
    return _FixedPoint(_add_node(anchor, "Where", [is_negative, *choices]), x.unit, modulus.bound)


def _reduce_angle(node: ir.Node, x: _FixedPoint) -> None:
    """Subtract whole periods from `x`, the argument of the sine or cosine `node`."""
    if (remainder := _add_remainder(node, x, math.tau)) is None:
        return
    # The period was rounded to a whole number of units, and that error accumulates.
    drift_per_unit = x.unit - math.tau / np.round(math.tau / x.unit)
    periods = _add_node(node, "Sub", [x.integers, remainder.integers])
    terms = remainder, replace(x, integers=periods, unit=drift_per_unit)
    angle = _add_node(node, "Add", [_decode_value(node, term) for term in terms], DataType.FLOAT)
    node.replace_input_with(0, angle)


def _add_extremum(node: ir.Node, operands: Sequence[Any]) -> ir.Value:
    """Compute a Min or Max by comparisons. ONNX Runtime 1.23 miscomputes both beyond 32 bits."""
    comparison = "Less" if node.op_type == "Min" else "Greater"
    result = operands[0]
    for operand in operands[1:]:
        is_selected = _add_node(node, comparison, [operand, result], DataType.BOOL)
        result = _add_node(node, "Where", [is_selected, operand, result])
    return result


def _add_reduction(node: ir.Node, x: _FixedPoint) -> _FixedPoint:
    """Reduce `x` relative to an extremum, for which ONNX Runtime 1.23 may return any element."""
    axes = node.inputs[1:]
    keepdims = node.attributes.get_int("keepdims", 1)
    origin_op = "ReduceMin" if node.op_type == "ReduceMin" else "ReduceMax"
    origin = _add_node(node, origin_op, [x.integers, *axes], keepdims=1)
    offsets = editing.add_cast(node, _add_node(node, "Sub", [x.integers, origin]), DataType.FLOAT)
    offset = _add_node(node, node.op_type, [offsets, *axes], DataType.FLOAT, keepdims=1)
    total = _add_node(node, "Add", [origin, editing.add_cast(node, offset, DataType.INT64)])
    return replace(x, integers=total if keepdims else _add_node(node, "Squeeze", [total, *axes]))


def _decode_value(anchor: ir.Node, x: _FixedPoint) -> ir.Value:
    floats = editing.add_cast(anchor, x.integers, DataType.FLOAT)
    unit = _add_constant(anchor, x.unit, np.float32)
    return _add_node(anchor, "Mul", [floats, unit], DataType.FLOAT)


def _copy_node(node: ir.Node, inputs: Sequence[ir.Value | None]) -> list[ir.Value]:
    """Insert the operator of `node` on the integer `inputs`, and return its outputs."""
    outputs = [ir.val(f"{y.name}.fixed_point", DataType.INT64, y.shape) for y in node.outputs]
    copy = ir.node(node.op_type, inputs, node.attributes, outputs=outputs)
    copy.metadata_props.update(node.metadata_props)
    node.prepend(copy)
    return outputs


def _add_node(
    anchor: ir.Node,
    op_type: str,
    inputs: Sequence[ir.Value | None],
    dtype: DataType = DataType.INT64,
    **attributes: int,
) -> ir.Value:
    result = editing.add_node(anchor, op_type, inputs, dtype, **attributes)
    result.shape = None
    return result


def _add_constant(anchor: ir.Node, values: Any, dtype: type) -> ir.Value:
    assert anchor.graph is not None
    return editing.add_constant(anchor.graph, np.array(values, dtype))
