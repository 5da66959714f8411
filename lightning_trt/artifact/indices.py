"""The valid values of an input that a graph uses as indices."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import PositiveInt

from lightning_trt.artifact import arrays, conditions
from lightning_trt.artifact.arrays import Array
from lightning_trt.artifact.shape_profile import Shapes

# The start, stop and step of a Python slice.
Slice = tuple[int | None, int | None, PositiveInt]

# The bound of an element that is not an index. Subtracting an offset from it cannot overflow INT64.
_UNBOUNDED = 2**62


@dataclass(frozen=True)
class IndexUse:
    """One lookup: `input[slices] + offset` indexes an axis of length `size`."""

    input: str
    # An expression over input sizes, where `x_1` is axis 1 of input `x`. None if it is unknown.
    size: str | None
    # Whether torch accepts negative indices here, as `table[indices]` does.
    allows_negative: bool
    slices: tuple[Slice, ...]
    # An integer, or nested lists of the input's rank that broadcast to `input[slices]`.
    offset: Any = 0


def evaluate_size(expression: str, shapes: Shapes) -> int:
    """Return the value of an `IndexUse.size` for these input shapes."""
    sizes = {
        f"{name}_{axis}": size for name, shape in shapes.items() for axis, size in enumerate(shape)
    }
    return int(conditions.evaluate_expression(expression, sizes) or 0)


def compute_bounds(uses: Sequence[IndexUse], name: str, dtype: str, shapes: Shapes) -> Array | None:
    """Return the lowest and highest valid values of input `name`, or None if it holds no indices.

    The two are stacked along axis 0, have type `dtype`, and broadcast to the input.
    """
    if not (input_uses := [use for use in uses if use.input == name]):
        return None
    shape = shapes[name]
    low = np.full((1,) * len(shape), -_UNBOUNDED)
    high = -low
    for use in input_uses:
        size = _UNBOUNDED if use.size is None else evaluate_size(use.size, shapes)
        offset = np.array(use.offset, np.int64, ndmin=len(shape))
        slices = tuple(slice(*arguments) for arguments in use.slices)
        bounds_shape = [
            length if selection != slice(None, None, 1) or offset_length > 1 else 1
            for length, selection, offset_length in zip(shape, slices, offset.shape, strict=True)
        ]
        use_low = np.full(bounds_shape, -_UNBOUNDED)
        use_high = np.full(bounds_shape, _UNBOUNDED)
        use_low[slices] = (-size if use.allows_negative else 0) - offset
        use_high[slices] = size - 1 - offset
        low = np.maximum(low, use_low)
        high = np.minimum(high, use_high)
    bounds = np.stack([low, high])
    is_floating = arrays.is_floating(dtype)
    dtype_min = -np.inf if is_floating else np.iinfo(dtype).min
    dtype_max = np.inf if is_floating else np.iinfo(dtype).max
    clipped = np.where(bounds >= _UNBOUNDED, dtype_max, bounds)
    clipped = np.where(bounds <= -_UNBOUNDED, dtype_min, clipped)
    return clipped.clip(dtype_min, dtype_max).astype(dtype)


def clip_indices(uses: Sequence[IndexUse], inputs: Mapping[str, Array]) -> dict[str, Array]:
    """Return generated `inputs` with every index clamped to its valid range."""
    shapes = {name: array.shape for name, array in inputs.items()}
    clipped = dict(inputs)
    for name, array in inputs.items():
        if (bounds := compute_bounds(uses, name, array.dtype.name, shapes)) is not None:
            clipped[name] = np.asarray(array.clip(*bounds))
    return clipped
