"""Find the nodes that need FP32 because FP16 would lose an epsilon.

An epsilon is a uniform constant that FP16 rounds to 0 or ±1, or represents only as a subnormal.
It matters on inputs that a sample may lack, such as an exact zero, so no measurement is used.

1. The node that reads an epsilon needs FP32, as does the one that computes its other operand.
2. So does each later node, while the value that the epsilon alone would give is outside FP16's
   range: `rsqrt(x + 1e-12)` may be 1e6. A logarithm, or a product with another tensor, ends that.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from lightning_trt.artifact import nodes

_SMALLEST_NORMAL = float(np.finfo(np.float16).smallest_normal)
_EPSILON_CONSUMER_OPS = (
    *("Add", "Sub", "Mul", "Div", "Max", "Min", "Clip", "Where"),
    *("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal"),
)
_BOUNDARY_OPS = (nodes.Q, nodes.DQ, *nodes.WEIGHTED_OPS, "Shape")


def get_epsilon(value: ir.Value | None) -> float | None:
    """Return a magnitude below FP16's normal range if `value` is an epsilon, or else None."""
    magnitude = abs(_get_fill_value(value) or 0.0)
    if 0 < magnitude < _SMALLEST_NORMAL:
        return magnitude
    if magnitude < 2 and magnitude != 1 and np.float16(magnitude) == 1:
        return min(abs(magnitude - 1), _SMALLEST_NORMAL / 2)
    return None


def _get_fill_value(value: ir.Value | None) -> float | None:
    """Return the value of an FP32 scalar, or of a uniform tensor such as `eps * ones_like(x)`."""
    if value is None or nodes.get_dtype(value) != ir.DataType.FLOAT:
        return None
    if (node := value.producer()) is not None and node.op_type == "Expand":
        return _get_fill_value(node.inputs[0])
    if node is not None and node.op_type == "ConstantOfShape" and "value" in node.attributes:
        return float(node.attributes["value"].as_tensor().numpy().item())
    if node is not None and node.op_type == "Mul":
        sources = [source.op_type for source in node.predecessors()]
        if not set(sources) <= {"Expand", "ConstantOfShape"}:
            return None
        a, b = map(_get_fill_value, node.inputs)
        return None if a is None or b is None else a * b
    array = nodes.get_constant(value)
    if array is None or not array.size or array.flat[0] != array.flat[-1]:
        return None
    return float(array.flat[0]) if (array == array.flat[0]).all() else None


def find_epsilon_nodes(graph: ir.Graph) -> set[ir.Node]:
    selected: set[ir.Node] = set()
    # Each value's |log2(magnitude)| when only the epsilon remains. A reciprocal preserves it.
    log_magnitudes: dict[ir.Value, float] = {}
    for node in graph:
        if node.op_type in _BOUNDARY_OPS:
            continue
        is_consumer = node.op_type in _EPSILON_CONSUMER_OPS
        epsilons = list(filter(None, map(get_epsilon, node.inputs))) if is_consumer else []
        if epsilons and node.op_type in ("Mul", "Div"):
            selected.add(node)  # A factor is not a guard against zero.
            continue
        if epsilons:
            selected.add(node)
            selected.update(n for n in node.predecessors() if n.op_type not in _BOUNDARY_OPS)
            result: float | None = -float(np.log2(min(epsilons)))
        elif any(x in log_magnitudes for x in node.inputs):
            selected.add(node)
            result = _propagate_magnitude(node, log_magnitudes)
        else:
            continue
        if result is not None and result > -np.log2(_SMALLEST_NORMAL):
            log_magnitudes.update({y: result for y in node.outputs if y.dtype == ir.DataType.FLOAT})
    return selected


def _propagate_magnitude(node: ir.Node, log_magnitudes: dict[ir.Value, float]) -> float | None:
    """Return the log-magnitude of the result of `node`, or None if no epsilon determines it."""
    operands = [x for x in node.inputs if x is not None and x.dtype == ir.DataType.FLOAT]
    variables = [x for x in operands if nodes.get_stored_tensor(x) is None]
    magnitudes = [log_magnitudes[x] for x in variables if x in log_magnitudes]
    is_mixed = len(magnitudes) < len(variables) and node.op_type not in nodes.DATA_MOVEMENT_OPS
    if not magnitudes or is_mixed or node.op_type == "Log":
        return None
    magnitude = max(magnitudes)
    if node.op_type == "Pow" and (exponent := nodes.get_constant(node.inputs[1])) is not None:
        return magnitude * float(np.abs(exponent).max())
    if node.op_type == "Mul":
        return magnitude * len(magnitudes)
    return magnitude / 2 if node.op_type == "Sqrt" else magnitude
