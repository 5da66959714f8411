"""Bilinear sampling on a separable grid, and RoIAlign as one such sampling."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# A coordinate far enough outside a feature map that its sample is zero.
_OUTSIDE_PIXELS = -2.0


def roi_align(
    features: Tensor | Sequence[Tensor],
    boxes: Tensor,
    output_size: int | Sequence[int],
    spatial_scale: float | Sequence[float] = 1.0,
    sampling_ratio: int = 2,
    aligned: bool = False,
    levels: Tensor | None = None,
) -> Tensor:
    """Pool the same number of boxes from each image, as `torchvision.ops.roi_align` does.

    Args:
        features: `[batch, channels, height, width]`, or a pyramid of such maps, largest first.
        boxes: `[batch, count, 4]`, as x1, y1, x2, y2.
        output_size: The height and width of each output, or one number for both.
        spatial_scale: The factor from box coordinates to feature map coordinates, one per map.
        sampling_ratio: The fixed number of samples along each side of a bin, at least 1.
        aligned: Whether pixel centres are at half-integer coordinates.
        levels: With a pyramid, `[batch, count]`: the index of the map that each box reads.

    Returns:
        `[batch * count, channels, height, width]`.
    """
    maps = [features] if isinstance(features, Tensor) else list(features)
    scales = list(spatial_scale) if isinstance(spatial_scale, Sequence) else [spatial_scale]
    if boxes.ndim != 3 or boxes.shape[-1] != 4 or sampling_ratio < 1:
        raise ValueError(
            "`roi_align` expects boxes [batch, count, 4] and a `sampling_ratio` of at least 1, not "
            f"{list(boxes.shape)} and {sampling_ratio}."
        )
    if len(scales) != len(maps) or (levels is None and len(maps) > 1):
        raise ValueError(f"For {len(maps)} maps, pass one `spatial_scale` per map, and `levels`.")
    size = (output_size, output_size) if isinstance(output_size, int) else output_size

    def select_by_level(values: Sequence[Any]) -> Tensor:
        table = stack_scalars(values, boxes)
        return (table if levels is None else table[levels])[..., None]

    # The maps are concatenated vertically, so that each box is sampled once, whatever its level.
    heights, widths = ([x.shape[axis] for x in maps] for axis in (2, 3))
    atlas = torch.cat([F.pad(x, (0, widths[0] - x.shape[3])) for x in maps], 2)
    origins = select_by_level(list(accumulate(heights[:-1], initial=0))), 0
    corners = (boxes.detach().float() * select_by_level(scales) - 0.5 * aligned).split(1, -1)
    coordinates = []
    for axis, extent in enumerate(map(select_by_level, (heights, widths))):
        low, high = corners[1 - axis :: 2]
        count = size[axis] * sampling_ratio
        span = high - low if aligned else (high - low).clamp(min=1)
        centers = low + span * ((torch.arange(count, device=boxes.device) + 0.5) / count)
        clamped = centers.clamp(min=0).minimum(extent - 1) + origins[axis]
        coordinates.append(clamped.where((centers >= -1) & (centers <= extent), _OUTSIDE_PIXELS))
    pooled = F.avg_pool2d(sample_bilinear(atlas.float(), *coordinates), sampling_ratio)
    by_box = pooled.to(atlas.dtype).reshape(*atlas.shape[:2], boxes.shape[1], *size)
    return by_box.transpose(1, 2).flatten(0, 1)


def sample_bilinear(maps: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Sample `maps` at the pixel coordinates `rows` × `columns`, each `[batch, grids, length]`.

    The output has the grids concatenated vertically.
    """
    height, width = stack_scalars(maps.shape[2:], rows).clamp(min=1).unbind()
    y = (2 * rows[..., None] + 1) / height - 1
    x = (2 * columns[:, :, None] + 1) / width - 1
    grid = torch.stack(torch.broadcast_tensors(x, y), -1).flatten(1, 2)
    return F.grid_sample(maps, grid, align_corners=False)


def stack_scalars(values: Sequence[Any], like: Tensor) -> Tensor:
    """Return `values`, which may be dynamic sizes, as an FP32 vector on the device of `like`."""
    return torch.stack([torch.full((), x, dtype=torch.float32, device=like.device) for x in values])
