"""Convert between a detector's lists of images and dicts, and its engine's padded batches."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from lightning_trt.artifact import arrays
from lightning_trt.artifact.arrays import Tensor
from lightning_trt.errors import LightningTRTError

# The engine inputs that replace the list of images.
PIXELS = "pixels"
SIZES = "sizes"
CANVAS = "canvas"
# The engine output with the number of valid detections for each image.
COUNT = "count"

Size = tuple[int, int]


@dataclass(frozen=True)
class ResizeOptions:
    """The sizes of torchvision's transform. The engine resizes to sizes that are its inputs."""

    min_size: PositiveFloat
    max_size: PositiveFloat
    # The resized images lie on one canvas, whose sides are multiples of this.
    multiple: PositiveInt
    # The height and the width of every resized image, if its aspect ratio is not kept.
    fixed_size: Size | None = None

    def compute_resized_size(self, height: int, width: int) -> Size:
        scale = min(self.min_size / min(height, width), self.max_size / max(height, width))
        return self.fixed_size or (max(int(height * scale), 1), max(int(width * scale), 1))

    def count_cells(self, side: float) -> int:
        """Return the canvas length for a resized `side`, in units of `multiple`."""
        return int(-(-side // self.multiple))


def is_image_list(value: Any) -> bool:
    """Whether `value` is a list or a stack of float images with equal channel counts."""
    if not isinstance(value, list | tuple) and not (arrays.is_tensor(value) and value.ndim == 4):
        return False
    return all(
        arrays.is_tensor(image)
        and arrays.is_torch(image) == arrays.is_torch(value[0])
        and arrays.is_device_array(image) == arrays.is_device_array(value[0])
        and arrays.is_floating(arrays.get_dtype_name(image))
        and image.ndim == 3
        and 0 not in image.shape
        and image.shape[0] == value[0].shape[0]
        for image in value
    )


def make_padded_batches(
    images: Any, resizing: ResizeOptions, max_batch_size: int
) -> list[dict[str, Tensor]]:
    """Pad `images` into batches of at most `max_batch_size`, all with the whole list's canvas.

    `sizes` holds each image's height and width, before and after resizing. Of `canvas` only the
    shape is used, since the shapes in an engine cannot depend on input values.
    """
    if not is_image_list(images):
        raise LightningTRTError(
            "A detector takes a list of float images, each [channels, height, width], that are all "
            "NumPy arrays, all torch tensors or all device arrays. Convert them as for training."
        )
    sizes = [(*x.shape[1:], *resizing.compute_resized_size(*x.shape[1:])) for x in images]
    cells = [resizing.count_cells(max((s[axis] for s in sizes), default=0)) for axis in (2, 3)]
    batches = []
    for start in range(0, len(sizes), max_batch_size):
        batch = {SIZES: np.array(sizes[start : start + max_batch_size], np.int32)}
        if not resizing.fixed_size:
            batch[CANVAS] = np.zeros((len(batch[SIZES]), *cells), bool)
        if arrays.is_torch(images[0]):
            batch = {key: arrays.to_torch(x).to(images[0].device) for key, x in batch.items()}
        batches.append({PIXELS: _pad_images(images[start : start + max_batch_size])} | batch)
    return batches


def trim_detections(result: Mapping[str, Tensor]) -> list[dict[str, Tensor]]:
    """Return each image's detections, out of an engine's padded `result`."""
    return [
        {key: padded[index, :count] for key, padded in result.items() if key != COUNT}
        for index, count in enumerate(result[COUNT].tolist())
    ]


def _pad_images(images: Sequence[Tensor]) -> Tensor:
    if arrays.is_tensor(images):
        return images
    first = images[0]
    shape = (len(images), *map(max, zip(*(x.shape for x in images), strict=True)))
    is_numpy = isinstance(first, np.ndarray)
    batch = np.zeros(shape, first.dtype) if is_numpy else first.new_zeros(shape)
    for index, image in enumerate(images):
        batch[index, :, : image.shape[1], : image.shape[2]] = image
    return batch
