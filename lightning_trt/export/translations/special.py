"""Elementwise functions in forms that keep their relative accuracy over all of FP32's range.

Small arguments use a series. A compiler may simplify away a correction term such as `(1 + x) - 1`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from lightning_trt.export.translations import formulas
from lightning_trt.export.translations.formulas import Operand, compute_in_fp32, has_sign_bit, op

# Below this magnitude a series is exact in FP32. Above it, the direct form loses at most 3 bits.
_SERIES_LIMIT = 0.125
# The Chebyshev fit of `erfcc` in Numerical Recipes, with a relative error below 1.2e-7.
_ERFC_COEFFICIENTS = (
    *(-1.26551223, 1.00002368, 0.37409196, 0.09678418, -0.18628806),
    *(0.27886807, -1.13520398, 1.48851587, -0.82215223, 0.17087277),
)


def _evaluate_polynomial(x: Operand, coefficients: Sequence[float]) -> Operand:
    """Apply Horner's rule. `coefficients` start with the constant term."""
    result: Operand = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        result = x * result + coefficient
    return result


def _compute_log1p(x: Operand) -> Operand:
    ratio = x / (x + 2.0)  # log(1 + x) = 2 atanh(ratio)
    series = ratio * _evaluate_polynomial(ratio * ratio, (2.0, 2 / 3, 2 / 5))
    return op.Where(op.Abs(x) < _SERIES_LIMIT, series, op.Log(x + 1.0))


def _compute_expm1(x: Operand) -> Operand:
    series = x * _evaluate_polynomial(x, [1 / math.factorial(n) for n in range(1, 6)])
    return op.Where(op.Abs(x) < _SERIES_LIMIT, series, op.Exp(x) - 1.0)


def _compute_softplus_excess(x: Operand) -> Operand:
    """Return `softplus(x) - relu(x)`, which lies between 0 and log 2."""
    return _compute_log1p(op.Exp(-op.Abs(x)))


def _compute_softplus(x: Operand, beta: float = 1.0, threshold: float = 20.0) -> Operand:
    scaled = x * float(beta)
    smooth = (op.Relu(scaled) + _compute_softplus_excess(scaled)) / float(beta)
    return op.Where(scaled > float(threshold), x, smooth)


def _compute_log_sigmoid(x: Operand) -> Operand:
    return op.Min(x, 0.0) - _compute_softplus_excess(x)


def _compute_logaddexp(a: Operand, b: Operand, log_base: float = 1.0) -> Operand:
    difference = op.Where(op.Equal(a, b), 0.0, a - b)  # Equal infinities differ by NaN.
    return op.Max(a, b) + _compute_softplus_excess(difference * log_base) / log_base


def _compute_logit(x: Operand, eps: float | None = None) -> Operand:
    if eps is not None:
        x = op.Where(x < float(eps), float(eps), op.Where(x > 1.0 - eps, 1.0 - eps, x))
    return op.Log(x / (1.0 - x))


def _compute_xlogy(x: Operand, y: Operand) -> Operand:
    is_zero = op.And(op.Equal(x, 0.0), op.Not(op.IsNaN(y)))
    return op.Where(is_zero, 0.0, x * op.Log(y))


def _compute_atan2(y: Operand, x: Operand) -> Operand:
    abs_y = op.Abs(y)
    abs_x = op.Abs(x)
    # Two zeros, or two infinities, have no quotient.
    slope = op.Where(op.Equal(abs_y, abs_x), op.Sign(abs_y), abs_y / abs_x)
    angle = op.Atan(slope)
    angle = op.Where(has_sign_bit(x), math.pi - angle, angle)
    return op.Where(has_sign_bit(y), -angle, angle)


def _compute_hypot(a: Operand, b: Operand) -> Operand:
    a = op.Abs(a)
    b = op.Abs(b)
    larger = op.Where(a > b, a, b)  # Max and Min may drop a NaN.
    ratio = op.Where(op.Equal(a, b), 1.0, op.Where(a > b, b, a) / larger)
    is_infinite = op.Or(op.Equal(a, math.inf), op.Equal(b, math.inf))
    return op.Where(is_infinite, math.inf, larger * op.Sqrt(ratio * ratio + 1.0))


def _compute_erfcx_of_magnitude(x: Operand) -> Operand:
    t = op.Reciprocal(op.Abs(x) * 0.5 + 1.0)
    return t * op.Exp(_evaluate_polynomial(t, _ERFC_COEFFICIENTS))


def _compute_erfc(x: Operand) -> Operand:
    tail = _compute_erfcx_of_magnitude(x) * op.Exp(-(x * x))
    return op.Where(x < 0.0, 2.0 - tail, tail)


def _compute_erfcx(x: Operand) -> Operand:
    tail = _compute_erfcx_of_magnitude(x)
    return op.Where(x < 0.0, op.Exp(x * x) * 2.0 - tail, tail)


TRANSLATIONS: formulas.Translations = {
    "log1p.default": compute_in_fp32(_compute_log1p),
    "expm1.default": compute_in_fp32(_compute_expm1),
    "special_expm1.default": compute_in_fp32(_compute_expm1),
    "softplus.default": compute_in_fp32(_compute_softplus),
    "log_sigmoid.default": compute_in_fp32(_compute_log_sigmoid),
    "logaddexp.default": compute_in_fp32(_compute_logaddexp, 2),
    "logaddexp2.default": compute_in_fp32(lambda a, b: _compute_logaddexp(a, b, math.log(2)), 2),
    "logit.default": compute_in_fp32(_compute_logit),
    "xlogy.Tensor": compute_in_fp32(_compute_xlogy, 2),
    "xlogy.Scalar_Self": compute_in_fp32(_compute_xlogy, 2),
    "xlogy.Scalar_Other": compute_in_fp32(_compute_xlogy, 2),
    "atan2.default": compute_in_fp32(_compute_atan2, 2),
    "hypot.default": compute_in_fp32(_compute_hypot, 2),
    "erfc.default": compute_in_fp32(_compute_erfc),
    "special_erfc.default": compute_in_fp32(_compute_erfc),
    "special_erfcx.default": compute_in_fp32(_compute_erfcx),
}
