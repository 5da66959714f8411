"""Resize each image of a padded batch onto one canvas, and map boxes back to the images."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_trt.artifact.images import CANVAS, PIXELS, SIZES, ResizeOptions
from lightning_trt.ops.sampling import sample_bilinear, stack_scalars


def get_resizing(transform: Any) -> ResizeOptions:
    fixed_size = transform.fixed_size and (transform.fixed_size[1], transform.fixed_size[0])
    min_size = float(transform.min_size[-1])
    return ResizeOptions(min_size, float(transform.max_size), transform.size_divisible, fixed_size)


@dataclass(frozen=True)
class Canvas:
    """The batch that torchvision's transform produces. Sizes are (height, width) per image."""

    pixels: Tensor
    original_sizes: Tensor
    resized_sizes: Tensor

    @classmethod
    def from_batch(cls, transform: Any, batch: Mapping[str, Tensor]) -> Canvas:
        resizing = get_resizing(transform)
        pixels = batch[PIXELS]
        fixed_size = resizing.fixed_size
        counts = map(resizing.count_cells, fixed_size) if fixed_size else batch[CANVAS].shape[1:]
        sides = [cell_count * resizing.multiple for cell_count in counts]
        # The reshapes tell the exporter that all inputs have the same batch size.
        batch_size = batch.get(CANVAS, pixels).shape[0]
        sizes = batch[SIZES].float().reshape(batch_size, 2, 2).reshape(pixels.shape[0], 4)
        sizes = sizes.minimum(stack_scalars([*pixels.shape[2:], *sides], pixels)).clamp(min=1)
        coordinates = []
        axis_masks = []
        for axis, side in enumerate(sides):
            original = sizes[:, axis, None, None]
            resized = sizes[:, axis + 2, None, None]
            index = torch.arange(side, device=pixels.device).float()
            coordinate = (index + 0.5) * (original / resized) - 0.5
            coordinates.append(coordinate.clamp(min=0).minimum(original - 1))
            axis_masks.append((index < resized).float())
        mask = axis_masks[0][..., None] * axis_masks[1][:, :, None]
        normalized = transform.normalize(sample_bilinear(pixels, *coordinates))
        return cls(normalized * mask, sizes[:, :2], sizes[:, 2:])

    def generate_anchors(self, generator: Any, features: Sequence[Tensor]) -> Tensor:
        """Return the anchors of all levels, which the images share."""
        from torchvision.models.detection.image_list import ImageList

        return generator(ImageList(self.pixels, [self.pixels.shape[2:]]), list(features))[0]

    def clip_boxes(self, boxes: Tensor) -> Tensor:
        """Clip `[batch, count, 4]` boxes to their resized images."""
        return boxes.clamp(min=0).minimum(_to_xyxy(self.resized_sizes))

    def restore_boxes(self, boxes: Tensor) -> Tensor:
        """Convert `boxes` to the coordinates of the original images."""
        return boxes * _to_xyxy(self.original_sizes / self.resized_sizes)


def _to_xyxy(sizes: Tensor) -> Tensor:
    height, width = sizes[:, None].unbind(2)
    return torch.stack([width, height, width, height], 2)
