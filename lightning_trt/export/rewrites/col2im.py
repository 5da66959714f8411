"""`F.fold` as a gather: each output element sums the patches that cover it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from lightning_trt.export.rewrites import primitives
from lightning_trt.export.rewrites.primitives import create_positions, divide_integers


def sum_overlapping_patches(x: Tensor, axes: Sequence[tuple[Any, int, int, int, int]]) -> Tensor:
    """Overlap-add `x`, whose shape is `[..., kernel elements, patches]`.

    Each of `axes` is `(output size, kernel size, dilation, padding, stride)`.
    """
    element_index: Any = 0
    patch_index: Any = 0
    is_valid: Any = True
    rank = len(axes)
    for axis, (size, kernel_size, dilation, padding, stride) in enumerate(axes):
        span = dilation * (kernel_size - 1) + 1
        patch_count = (size + 2 * padding - span) // stride + 1
        # The first `rank` dimensions enumerate candidate patches, and the last output positions.
        position = create_positions(size, x, rank - 1 - axis) + padding
        lag = create_positions(-(-span // stride), x, 2 * rank - 1 - axis)
        index = divide_integers(position, stride) - lag
        offset = position - index * stride
        in_patch = (index >= 0) & (index < patch_count) & (offset < span) & (offset % dilation == 0)
        element_index = element_index * kernel_size + divide_integers(offset, dilation)
        patch_index = patch_index * patch_count + index
        is_valid = in_patch if is_valid is True else is_valid & in_patch
    flat_index = (element_index * x.shape[-1] + patch_index).where(is_valid, 0)
    gathered = primitives.gather_along(x.flatten(-2), -1, flat_index)
    return gathered.where(is_valid, 0).sum(list(range(-2 * rank, -rank)))


def _compute_fold(
    input: Tensor,
    output_size: Any,
    kernel_size: Any,
    dilation: Any = 1,
    padding: Any = 0,
    stride: Any = 1,
) -> Tensor:
    options = output_size, kernel_size, dilation, padding, stride
    axes = list(zip(*(primitives.expand_per_axis(option, 2) for option in options), strict=True))
    height, width = primitives.expand_per_axis(kernel_size, 2)
    return sum_overlapping_patches(input.unflatten(-2, (-1, height * width)), axes)


REWRITES: primitives.Rewrites = {F.fold: _compute_fold}
