"""Log-sums with the maximum subtracted, so that no backend's own form can overflow.

Also reductions over all dimensions, which the exporter rejects or translates with the wrong rank.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

import onnx_ir as ir

from lightning_trt.export.translations.formulas import Operand, Translations, compute_in_fp32, op


def _compute_logsumexp(x: Operand, dim: Sequence[int], keepdim: bool = False) -> Operand:
    axes = list(dim)
    maximum = op.ReduceMax(x, axes, keepdims=True)
    shift = op.Where(op.Abs(maximum) < math.inf, maximum, 0.0)
    result = op.Log(op.ReduceSum(op.Exp(x - shift), axes, keepdims=True)) + shift
    return result if keepdim else op.Squeeze(result, axes)


def _translate_logsumexp(x: Operand, dim: Sequence[int], keepdim: bool = False) -> Operand:
    if not x.shape:
        return NotImplemented
    return compute_in_fp32(_compute_logsumexp)(x, dim or range(len(x.shape)), keepdim)


def _compute_log_softmax(x: Operand, dim: int) -> Operand:
    shifted = x - op.ReduceMax(x, [dim], keepdims=True)
    return shifted - op.Log(op.ReduceSum(op.Exp(shifted), [dim], keepdims=True))


def _translate_log_softmax(x: Operand, dim: int, dtype: int | None = None) -> Operand:
    if not x.shape:
        return NotImplemented
    return compute_in_fp32(_compute_log_softmax)(_cast_if_requested(x, dtype), dim)


def _translate_extremum(
    op_type: str, x: Operand, dim: Sequence[int] = (), keepdim: bool = False
) -> Operand:
    return NotImplemented if dim else getattr(op, op_type)(x, keepdims=keepdim)


def _translate_mean(
    x: Operand, dim: Operand = None, keepdim: bool = False, dtype: int = -1
) -> Operand:
    if dim is not None:
        return NotImplemented
    return op.ReduceMean(_cast_if_requested(x, dtype), keepdims=keepdim)


def _compute_total_norm(x: Operand, order: float) -> Operand:
    """Return the vector norm of all of `x`, with the rank of `x`."""
    magnitudes = op.Abs(x)
    if math.isinf(order):
        return op.ReduceMax(magnitudes) if order > 0 else op.ReduceMin(magnitudes)
    if order == 0:
        return op.ReduceSum(op.Where(op.Equal(x, 0.0), 0.0, 1.0))
    return op.Pow(op.ReduceSum(op.Pow(magnitudes, order)), 1 / order)


def _translate_vector_norm(
    x: Operand, ord: float = 2, dim: Operand = None, keepdim: bool = False, dtype: int = -1
) -> Operand:
    if dim is not None or not keepdim:
        return NotImplemented
    return compute_in_fp32(_compute_total_norm)(_cast_if_requested(x, dtype), float(ord))


def _cast_if_requested(x: Operand, dtype: int | None) -> Operand:
    """Cast `x` to `dtype`, unless that is None, -1, or the False that `_log_softmax` passes."""
    if dtype and dtype > 0:
        x = op.Cast(x, to=dtype)
        x.dtype = ir.DataType(dtype)
    return x


TRANSLATIONS: Translations = {
    "amax.default": partial(_translate_extremum, "ReduceMax"),
    "amin.default": partial(_translate_extremum, "ReduceMin"),
    "linalg_vector_norm.default": _translate_vector_norm,
    "mean.dim": _translate_mean,
    "logsumexp.default": _translate_logsumexp,
    "log_softmax.int": _translate_log_softmax,
    "special_log_softmax.default": _translate_log_softmax,
    "_log_softmax.default": _translate_log_softmax,
}
