"""Antialiased resizing as one matrix product per axis, and area resizing as adaptive pooling."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_trt.capture.patching import Patches
from lightning_trt.export.rewrites import primitives, scale_factors
from lightning_trt.export.rewrites.pooling import compute_adaptive_avg_pool
from lightning_trt.export.rewrites.primitives import create_positions, to_int64_tensor

# The weight of an input element by its distance, in torch's antialiasing modes.
_FILTERS = {
    "bilinear": lambda distance: (1 - distance).clamp(min=0),
    "bicubic": lambda distance: scale_factors.compute_cubic_weight(distance.clamp(max=2), -0.5),
}


def _compute_interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    if not input.is_floating_point():  # For bytes, torch uses its own fixed-point arithmetic.
        return NotImplemented
    rank = input.ndim - 2
    factors = primitives.expand_per_axis(scale_factor, rank)
    if mode != "area" and not (antialias and mode in _FILTERS):
        is_fractional = any(isinstance(factor, float) and factor % 1 for factor in factors)
        if antialias or mode not in scale_factors.TAP_COUNTS or not is_fractional:
            return NotImplemented
        options = bool(align_corners), bool(recompute_scale_factor)
        return scale_factors.interpolate_by_factors(input, factors, mode, *options)
    size = [*map(scale_factors.scale_size, input.shape[2:], factors)] if size is None else size
    sizes = primitives.expand_per_axis(size, rank)
    if mode == "area":
        return compute_adaptive_avg_pool(rank, input, sizes)
    for dim, (new_size, factor) in enumerate(zip(sizes, factors, strict=True), 2):
        input_size = to_int64_tensor(input.shape[dim], input)
        output_size = to_int64_tensor(new_size, input)
        if align_corners:
            step = ((input_size - 1) / (output_size - 1).clamp(min=1)).where(output_size > 1, 0)
        elif factor is None or recompute_scale_factor:
            step = input_size / output_size
        else:  # torch copies an axis whose size does not change.
            step = torch.where(input_size == output_size, 1.0, 1 / factor)
        input_centers = create_positions(input.shape[dim], input, 1) + 0.5
        offset = input_centers - (create_positions(new_size, input) + 0.5) * step
        weights = _FILTERS[mode](offset.abs() / step.clamp(min=1))
        input = primitives.multiply_along(input, dim, weights / weights.sum(0))
    return input


def patch_torchvision_resize(target: nn.Module, patches: Patches) -> None:
    """Make each torchvision `Resize` with a fixed height and width skip its shape branches.

    It tests which side is longer, and whether the size changes. Neither affects its result.
    """
    for module in target.modules():
        size = getattr(module, "size", None)
        cls = type(module)
        is_resize = cls.__name__ == "Resize" and cls.__module__.startswith("torchvision.")
        if is_resize and isinstance(size, Sequence) and len(size) == 2:
            patches.add(module, partial(_run_resize, module), innermost=True)


def _run_resize(module: Any, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    mode = getattr(module.interpolation, "value", module.interpolation)
    is_float = len(args) == 1 and isinstance(x := args[0], Tensor) and x.is_floating_point()
    if not is_float or x.ndim != 4 or mode not in _FILTERS:
        return forward(*args, **kwargs)
    return F.interpolate(x, module.size, mode=mode, antialias=bool(module.antialias))


REWRITES: primitives.Rewrites = {F.interpolate: _compute_interpolate}
