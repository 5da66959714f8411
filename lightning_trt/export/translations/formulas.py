"""Helpers that the translations share: FP32 evaluation, casts and the sign bit."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import onnx_ir as ir
from onnxscript import opset18

from lightning_trt.artifact import editing

# A symbolic tensor of the exporter, or a number. Python floats become FP32 constants.
Operand = Any
# By the name of an ATen overload. A translation takes that operator's arguments, and returns
# `NotImplemented` to defer to the exporter.
Translations = dict[str, Callable[..., Any]]

op: Any = opset18


def get_dtype(*operands: Operand) -> ir.DataType:
    """Return the type to which torch promotes the tensors among `operands`."""
    tensors: list[Any] = [x for x in operands if isinstance(x, ir.Value)]
    dominant = max(
        tensors, key=lambda x: (x.dtype.is_floating_point(), bool(x.shape), x.dtype.itemsize)
    )
    return ir.DataType(dominant.dtype)


def cast_operand(x: Operand, dtype: ir.DataType) -> Operand:
    if not isinstance(x, ir.Value):
        return op.Constant(value=ir.tensor(x, dtype=dtype))
    return x if x.dtype == dtype else op.Cast(x, to=dtype)


def compute_in_fp32(formula: Callable[..., Operand], operand_count: int = 1) -> Callable[..., Any]:
    """Return a translation that evaluates `formula` in FP32, in an FP16 export too.

    The first `operand_count` arguments are cast, and the others are passed unchanged.
    """

    def translate_operator(*args: Any, **kwargs: Any) -> Operand:
        operands = [cast_operand(x, ir.DataType.FLOAT) for x in args[:operand_count]]
        result = formula(*operands, *args[operand_count:], **kwargs)
        if result is NotImplemented:
            return result
        _mark_fp32_nodes(result)
        dtype = get_dtype(*args[:operand_count])
        is_narrowed = dtype.is_floating_point() and dtype != ir.DataType.FLOAT
        return op.Cast(result, to=dtype) if is_narrowed else result

    return translate_operator


def _mark_fp32_nodes(result: ir.Value) -> None:
    """Mark the nodes of the current translation, which are those not yet in a graph."""
    pending = [result.producer()]
    while pending:
        node = pending.pop()
        if (
            node is not None
            and node.graph is None
            and editing.KEEP_FP32_KEY not in node.metadata_props
        ):
            node.metadata_props[editing.KEEP_FP32_KEY] = "true"
            pending += node.predecessors()


def has_sign_bit(x: Operand) -> Operand:
    """Whether the FP32 `x` is negative. The reciprocal distinguishes -0 from +0."""
    return op.Or(x < 0.0, op.Reciprocal(x) < 0.0)
