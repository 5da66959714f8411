"""Sampling at computed coordinates: 3-D grids, dynamic affine grids, deformable convolutions."""

from __future__ import annotations

from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_trt.export.rewrites import primitives
from lightning_trt.export.rewrites.primitives import create_positions, run_in_fp32, to_int64_tensor


def _to_pixels(grid: Tensor, size: Tensor, padding_mode: str, align_corners: bool) -> Tensor:
    """Convert normalized coordinates in [-1, 1] to pixel coordinates."""
    if padding_mode == "reflection":
        grid = 1 - ((grid + 1) % 4 - 2).abs()
    pixels = (grid + 1) / 2 * (size - 1) if align_corners else ((grid + 1) * size - 1) / 2
    return pixels if padding_mode == "zeros" else torch.minimum(pixels.clamp(min=0), size - 1)


def _sample_grid(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Any:
    if input.ndim != 5:
        return NotImplemented
    return _sample_volume(input, grid, mode, padding_mode, bool(align_corners))


@run_in_fp32
def _sample_volume(x: Tensor, grid: Tensor, mode: str, padding: str, align_corners: bool) -> Tensor:
    # For each axis, the (index, weight) pairs of each point's neighbors.
    axis_taps = []
    for axis, size in enumerate(x.shape[2:]):
        pixels = _to_pixels(grid[..., 2 - axis], to_int64_tensor(size, x), padding, align_corners)
        pixels = pixels.flatten(1)
        if mode == "nearest":
            taps = [(pixels.round(), torch.ones_like(pixels))]
        else:
            low = pixels.floor()
            taps = [(low, low + 1 - pixels), (low + 1, pixels - low)]
        masked = [(index.long(), weight, (index >= 0) & (index < size)) for index, weight in taps]
        axis_taps.append([(i.where(mask, 0), weight.where(mask, 0)) for i, weight, mask in masked])
    voxels = x.flatten(2)
    total = x.new_zeros(())
    for (d, d_weight), (h, h_weight), (w, w_weight) in product(*axis_taps):
        index = ((d * x.shape[3] + h) * x.shape[4] + w)[:, None].expand(-1, x.shape[1], -1)
        total = total + voxels.gather(2, index) * (d_weight * h_weight * w_weight)[:, None]
    return total.unflatten(2, grid.shape[1:4])


@run_in_fp32
def _compute_affine_grid(theta: Tensor, size: Any, align_corners: bool | None = None) -> Tensor:
    """Avoid torch's form, which makes `size` static and uses a MatMul, imprecise on a GPU."""
    rank = len(size) - 2
    columns = theta[(slice(None), *[None] * rank)]
    grid = columns[..., rank]
    for axis, count in enumerate(reversed(size[2:])):
        length = to_int64_tensor(count, theta)
        span = (length - 1).clamp(min=1) if align_corners else length
        coordinates = (2 * create_positions(count, theta, axis + 1) + 1 - length) / span
        grid = grid + columns[..., axis] * coordinates
    return grid


def _compute_deform_conv2d(
    x: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *options: int
) -> Tensor:
    """Sample the input once for each kernel tap, and then apply a 1×1 convolution."""
    strides, paddings, dilations = (options[start : start + 2] for start in (0, 2, 4))
    groups, offset_groups, has_mask = options[6:]
    height, width = offset.shape[2:]
    tap_count = weight.shape[2] * weight.shape[3]

    @run_in_fp32
    def sample_taps(x: Tensor, offset: Tensor) -> Tensor:
        shifts = offset.reshape(-1, tap_count, 2, height, width)
        tap_index = create_positions(tap_count, x, 2)
        taps = tap_index // weight.shape[3], tap_index % weight.shape[3]
        coordinates = []
        for axis, index in enumerate((create_positions(height, x, 1), create_positions(width, x))):
            start = index * strides[axis] - paddings[axis]
            pixels = start + taps[axis] * dilations[axis] + shifts[:, :, axis]
            coordinates.append((2 * pixels + 1) / to_int64_tensor(x.shape[2 + axis], x) - 1)
        planes = x.reshape(-1, x.shape[1] // offset_groups, *x.shape[2:])
        grid = torch.stack(coordinates[::-1], -1).flatten(1, 2)
        return F.grid_sample(planes, grid, align_corners=False)

    tap_shape = tap_count, height, width
    columns = sample_taps(x, offset).reshape(x.shape[0], offset_groups, -1, *tap_shape)
    if has_mask:
        columns = columns * mask.reshape(x.shape[0], offset_groups, 1, *tap_shape)
    return F.conv2d(columns.flatten(1, 3), weight.flatten(1)[..., None, None], bias, groups=groups)


REWRITES: primitives.Rewrites = {
    F.grid_sample: _sample_grid,
    F.affine_grid: _compute_affine_grid,
    "torchvision.deform_conv2d": _compute_deform_conv2d,
}
