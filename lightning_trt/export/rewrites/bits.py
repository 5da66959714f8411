"""Bitwise operators on integers, as arithmetic on their binary digits."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_trt.export.rewrites import primitives
from lightning_trt.export.rewrites.primitives import Rewrites, map_aliases, to_int64_tensor


def _create_powers_of_two(like: Tensor) -> Tensor:
    """Return all the powers of two that fit in INT64."""
    return torch.tensor([1 << exponent for exponent in range(63)], device=like.device)


def _compute_floor_quotient(x: Tensor, divisor: Tensor) -> Tensor:
    """Floor-divide in integer arithmetic. The exporter's own form may use floats."""
    return primitives.divide_integers(x - x % divisor, divisor)


def _get_power_of_two(exponent: Any, like: Tensor) -> Tensor:
    powers = _create_powers_of_two(like)
    return primitives.gather_along(powers, 0, to_int64_tensor(exponent, like).clamp(0, 62))


def _compute_right_shift(x: Tensor, count: Any) -> Tensor:
    shifted = _compute_floor_quotient(x, _get_power_of_two(count, x))
    return shifted.where(to_int64_tensor(count, x) < 63, -(x < 0).long())


def _compute_left_shift(x: Tensor, count: Any) -> Tensor:
    return x * _get_power_of_two(count, x) * ((count < 63) * 1 + (count == 63) * 2)


def _compute_and(x: Tensor, other: Any) -> Tensor:
    if type(other) is int and 0 <= other < 2**62 and not other & (other + 1):
        return x % (other + 1)
    other = to_int64_tensor(other, x)
    powers = _create_powers_of_two(x)
    x_bits, other_bits = (_compute_floor_quotient(y[..., None], powers) % 2 for y in (x, other))
    bits = x_bits * other_bits
    # Each half of the bits is summed separately, which is exact even if a runtime sums in FP64.
    low = (bits[..., :32] * powers[:32]).sum(-1)
    high = (bits[..., 32:] * powers[:31]).sum(-1)
    return low + high * 2**32 + ((x < 0) & (other < 0)).long() * torch.iinfo(torch.int64).min


def _compute_not(input: Tensor) -> Any:
    return NotImplemented if input.dtype == torch.bool else (-1 - input.long()).to(input.dtype)


def _apply_to_integers(formula: Callable[..., Tensor], input: Any, other: Any) -> Any:
    if not isinstance(input, Tensor) or (dtype := torch.result_type(input, other)) == torch.bool:
        return NotImplemented
    return formula(input.long(), other).to(dtype)


def _apply_reflected(rewrite: Callable[..., Any], x: Tensor, other: int) -> Any:
    if x.dtype == torch.bool:
        return NotImplemented
    return rewrite(torch.full((), other, dtype=x.dtype, device=x.device), x)


def _create_rewrites(python_name: str, torch_name: str, formula: Callable[..., Tensor]) -> Rewrites:
    rewrite = partial(_apply_to_integers, formula)
    return {
        getattr(Tensor, f"__{python_name}__"): rewrite,
        getattr(Tensor, f"__i{python_name}__"): primitives.make_in_place(rewrite),
        getattr(Tensor, f"__r{python_name}__"): partial(_apply_reflected, rewrite),
    } | map_aliases(**{f"bitwise_{torch_name}": rewrite})


REWRITES: Rewrites = {
    Tensor.__invert__: _compute_not,
    **map_aliases(bitwise_not=_compute_not),
    **_create_rewrites("and", "and", _compute_and),
    **_create_rewrites("or", "or", lambda x, other: x - _compute_and(x, other) + other),
    **_create_rewrites("xor", "xor", lambda x, other: x - 2 * _compute_and(x, other) + other),
    **_create_rewrites("lshift", "left_shift", _compute_left_shift),
    **_create_rewrites("rshift", "right_shift", _compute_right_shift),
}
