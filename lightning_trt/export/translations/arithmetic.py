"""Remainders, rounded quotients and powers, with torch's signs and without rounding of integers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from lightning_trt.export.translations import formulas
from lightning_trt.export.translations.formulas import Operand, cast_operand, compute_in_fp32, op

# A larger exponent overflows INT64, unless the base is -1, 0 or 1.
_EXPONENT_BITS = 6


def _dispatch_by_dtype(
    integer_formula: Callable[..., Operand] | None, float_formula: Callable[..., Operand] | None
) -> Callable[..., Any]:
    """Return the translation of a binary operator. A formula of None defers to the exporter."""

    def translate_operator(a: Operand, b: Operand) -> Operand:
        dtype = formulas.get_dtype(a, b)
        if dtype.is_floating_point() or isinstance(a, float) or isinstance(b, float):
            return compute_in_fp32(float_formula, 2)(a, b) if float_formula else NotImplemented
        if integer_formula is None or dtype == ir.DataType.BOOL:
            return NotImplemented
        result = integer_formula(*(cast_operand(x, ir.DataType.INT64) for x in (a, b)))
        return result if dtype == ir.DataType.INT64 else op.Cast(result, to=dtype)

    return translate_operator


def _has_opposite_sign(remainder: Operand, divisor: Operand) -> Operand:
    return op.Sign(remainder) * op.Sign(divisor) < 0.0


def _compute_float_remainder(a: Operand, b: Operand) -> Operand:
    remainder = op.Mod(a, b, fmod=1)
    return op.Where(_has_opposite_sign(remainder, b), remainder + b, remainder)


def _compute_float_floor_quotient(a: Operand, b: Operand) -> Operand:
    """Floor-divide. `floor(a / b)` is 1 too large where the quotient rounds up, as 1 / 0.1 does."""
    remainder = op.Mod(a, b, fmod=1)
    quotient = op.Round((a - remainder) / b)
    quotient = op.Where(_has_opposite_sign(remainder, b), quotient - 1.0, quotient)
    return op.Where(op.Equal(b, 0.0), a / b, quotient)


def _compute_integer_fmod(a: Operand, b: Operand) -> Operand:
    magnitude = op.Mod(op.Abs(a), op.Abs(b))
    return op.Where(a < 0, -magnitude, magnitude)


def _compute_integer_floor_quotient(a: Operand, b: Operand) -> Operand:
    """Floor-divide with an exact Div, since runtimes disagree on how an integer Div rounds."""
    return (a - op.Mod(a, b)) / b


def _compute_integer_truncated_quotient(a: Operand, b: Operand) -> Operand:
    return (a - _compute_integer_fmod(a, b)) / b


def _compute_integer_power(base: Operand, exponent: Operand) -> Operand:
    """Exponentiate by squaring, since FP32 represents integers only up to 2²⁴."""
    result = op.Where(op.Equal(op.Mod(exponent, 2), 1), base, 1)
    square = base
    for bit in range(1, _EXPONENT_BITS):
        square = square * square
        result = op.Where(op.Mod(exponent, 2 << bit) >= 1 << bit, result * square, result)
    is_fraction = op.And(exponent < 0, op.Abs(base) > 1)
    is_zero = op.And(op.Equal(base, 0), op.Not(op.Equal(exponent, 0)))
    return op.Where(op.Or(is_fraction, is_zero), 0, result)


def _translate_remainder(a: Operand, b: Operand) -> Operand:
    if (dtype := formulas.get_dtype(a, b)) == ir.DataType.DOUBLE:
        # The rest of the formula is in FP32, which would round a large dividend.
        a = op.Mod(cast_operand(a, dtype), cast_operand(b, dtype), fmod=1)
        a.dtype = dtype
    return _dispatch_by_dtype(None, _compute_float_remainder)(a, b)


_translate_fmod = _dispatch_by_dtype(_compute_integer_fmod, None)
_translate_power = _dispatch_by_dtype(_compute_integer_power, None)
_translate_floor_division = _dispatch_by_dtype(
    _compute_integer_floor_quotient, _compute_float_floor_quotient
)
_translate_truncating_division = _dispatch_by_dtype(_compute_integer_truncated_quotient, None)


def _translate_division(a: Operand, b: Operand, rounding_mode: str | None = None) -> Operand:
    if rounding_mode == "floor":
        return _translate_floor_division(a, b)
    return _translate_truncating_division(a, b) if rounding_mode else NotImplemented


def _translate_signbit(x: Operand) -> Operand:
    if not x.dtype.is_floating_point():
        return NotImplemented
    return formulas.has_sign_bit(cast_operand(x, ir.DataType.FLOAT))


def _translate_sign(x: Operand) -> Operand:
    """Return the sign, or 0 for NaN as torch does. ONNX leaves that case unspecified."""
    if not x.dtype.is_floating_point():
        return NotImplemented
    return op.Where(op.IsNaN(x), cast_operand(0, x.dtype), op.Sign(x))


def _translate_heaviside(x: Operand, values: Operand) -> Operand:
    if not x.dtype.is_floating_point():
        return NotImplemented
    zero = cast_operand(0, x.dtype)
    return op.Where(op.Equal(x, zero), values, op.Cast(x > zero, to=x.dtype))


def _translate_scalar_tensor(value: Operand, dtype: int = -1, **_: Any) -> Operand:
    """Keep the precision of a number in FP64 arithmetic, which the exporter rounds to FP32."""
    is_float64 = dtype == ir.DataType.DOUBLE
    return cast_operand(value, ir.DataType.DOUBLE) if is_float64 else NotImplemented


TRANSLATIONS: formulas.Translations = {
    "scalar_tensor.default": _translate_scalar_tensor,
    "remainder.Tensor": _translate_remainder,
    "remainder.Scalar": _translate_remainder,
    "remainder.Scalar_Tensor": _translate_remainder,
    "fmod.Tensor": _translate_fmod,
    "fmod.Scalar": _translate_fmod,
    "floor_divide.default": _translate_floor_division,
    "div.Tensor_mode": _translate_division,
    "div.Scalar_mode": _translate_division,
    "pow.Tensor_Tensor": _translate_power,
    "pow.Scalar": _translate_power,
    "sign.default": _translate_sign,
    "heaviside.default": _translate_heaviside,
    "signbit.default": _translate_signbit,
}
