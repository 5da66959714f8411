"""`F.interpolate` by a fractional `scale_factor`, with torch's output size at every input size.

Torch multiplies a size by the factor in FP64, and ONNX in FP32. Here sizes are integer expressions.
"""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_trt.export.rewrites import primitives

# The number of input elements that one output element reads along each axis, by mode.
TAP_COUNTS = {
    "nearest": 1,
    "nearest-exact": 1,
    "linear": 2,
    "bilinear": 2,
    "trilinear": 2,
    "bicubic": 4,
}
# The fraction nearest to a factor, with at most this denominator, rounds like it below that size.
_MAX_DENOMINATOR = 2**24
# With a larger numerator, the FP32 product that ONNX's Resize rounds is inexact at usual sizes.
_MAX_RESIZE_NUMERATOR = 16


def scale_size(size: Any, factor: float) -> Any:
    """Return `int(size * factor)` for a size that may be dynamic, in integer arithmetic."""
    if isinstance(size, int):
        return int(size * factor)
    fraction = Fraction(factor).limit_denominator(_MAX_DENOMINATOR)
    scaled = size * fraction.numerator // fraction.denominator
    # FP64 may be just below an integer, as in 90 * 0.7. This leaves a condition on `size`.
    if Fraction(factor) < fraction and scaled > torch.sym_int(size * factor):
        return (size * fraction.numerator - 1) // fraction.denominator
    return scaled


def interpolate_by_factors(
    input: Tensor, factors: Sequence[float], mode: str, align_corners: bool, recompute: bool
) -> Tensor:
    """Compute `F.interpolate` without antialiasing. `recompute` is its `recompute_scale_factor`."""
    sizes = [*map(scale_size, input.shape[2:], factors)]
    is_nearest = TAP_COUNTS[mode] == 1
    if not is_nearest and (align_corners or recompute):  # Coordinates then follow from the sizes.
        return F.interpolate(input, sizes, mode=mode, align_corners=align_corners)
    if not recompute and all(_is_exact_in_resize(factor, mode) for factor in factors):
        return _add_resize_node(input, factors, sizes, mode)
    for dim, (size, factor) in enumerate(zip(sizes, factors, strict=True), 2):
        if factor != 1:
            input = _gather_axis(input, dim, size, None if recompute else factor, mode)
    return input


def _is_exact_in_resize(factor: float, mode: str) -> bool:
    """Whether ONNX's Resize gives torch's size and reads the same elements, in any runtime."""
    numerator, denominator = float(factor).as_integer_ratio()
    if TAP_COUNTS[mode] == 1:  # A coordinate is rounded down, so it must be exact.
        return mode == "nearest" and 1 in (numerator, denominator)
    # Torch copies an axis whose size does not change, which requires a factor near 1.
    return numerator <= _MAX_RESIZE_NUMERATOR and not 1 < factor < 1.5


def _add_resize_node(x: Tensor, factors: Sequence[float], sizes: list[Any], mode: str) -> Tensor:
    onnx_mode = {1: "nearest", 2: "linear", 4: "cubic"}[TAP_COUNTS[mode]]
    attributes: dict[str, Any] = {
        "mode": onnx_mode,
        "coordinate_transformation_mode": "asymmetric" if mode == "nearest" else "half_pixel",
        "nearest_mode": "floor",
    }
    scales = torch.tensor([1.0, 1.0, *factors], dtype=torch.float32)
    return primitives.emit_node("Resize", [x, None, scales], [*x.shape[:2], *sizes], attributes)


def _gather_axis(x: Tensor, dim: int, size: Any, factor: float | None, mode: str) -> Tensor:
    """Resize `dim` to `size`, with torch's FP32 coordinates. `factor` defaults to the ratio."""
    input_size = primitives.to_int64_tensor(x.shape[dim], x)
    output_size = primitives.to_int64_tensor(size, x)
    if factor is None:
        step = input_size.float() / output_size.float()
    else:
        step = torch.where(input_size == output_size, 1.0, 1 / factor)

    def gather_clamped(coordinates: Tensor) -> Tensor:
        index = coordinates.long().clamp(min=0).minimum(input_size - 1)
        return primitives.gather_along(x, dim, index)

    center = 0.0 if mode == "nearest" else 0.5
    coordinates = (primitives.create_positions(size, x).float() + center) * step
    if TAP_COUNTS[mode] == 1:
        return gather_clamped(coordinates)
    start = (coordinates - 0.5).floor()
    offset = primitives.append_axes(coordinates - 0.5 - start, x.ndim - dim - 1).to(x.dtype)
    if TAP_COUNTS[mode] == 2:
        return gather_clamped(start) * (1 - offset) + gather_clamped(start + 1) * offset
    first, *others = (
        gather_clamped(start + tap) * compute_cubic_weight((offset - tap).abs())
        for tap in range(-1, 3)
    )
    return sum(others, first)


def compute_cubic_weight(distance: Tensor, a: float = -0.75) -> Tensor:
    """Evaluate Keys' kernel for `distance` up to 2. torch uses the default without antialiasing."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return torch.where(distance <= 1, near, far)
