"""Generate inputs, identically on every platform and NumPy version, as reference files require."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np
import onnx_ir as ir

from lightning_trt.arguments import Shape
from lightning_trt.artifact import arrays, indices, nodes
from lightning_trt.artifact.arrays import Array
from lightning_trt.artifact.manifest import Input, Partition

# The minimum and maximum value of each input, by name.
ValueRanges = Mapping[str, tuple[float, float]]

# Smaller sequences and images would not exercise attention and convolutions.
_MIN_DIMENSION_SIZE = 8
_FP16_MAX = 65504


@dataclass(frozen=True)
class InputRecipe:
    """The parameters from which one input is generated."""

    shape: Shape
    low: float
    high: float
    # If set, the input is a mask: this value in three quarters of each row, then its complement.
    mask_value: float | None = None

    def generate_array(self, spec: Input, sample_index: int) -> Array:
        seed = f"{spec.name} {sample_index}"
        span = self.high - self.low
        if self.mask_value is not None:
            length = self.shape[-1] if self.shape else 1
            row = np.where(np.arange(length) < 0.75 * length, self.mask_value, 1 - self.mask_value)
            values = np.resize(row, self.shape)
        elif arrays.is_floating(spec.dtype):
            # White noise alone averages out, so a classifier would give one answer for all samples.
            total = 2 * generate_uniform(seed, self.shape)
            for axis, size in enumerate(self.shape):
                axis_shape = tuple(size if other == axis else 1 for other in range(len(self.shape)))
                total = total + generate_uniform(f"{seed} {axis}", axis_shape)
            values = (self.low + span * (total / (2 + len(self.shape)))).astype(np.float32)
        else:  # Cubed, since low token ids are the most frequent.
            uniform = generate_uniform(seed, self.shape)
            values = self.low + np.floor((span + 1) * uniform * uniform * uniform)
        return np.asarray(values, spec.dtype)


def generate_uniform(seed: str, shape: Shape) -> Array:
    """Return random numbers in [0, 1). NumPy's generators may change between its versions."""
    stream = hashlib.shake_128(seed.encode()).digest(4 * prod(shape))
    return np.frombuffer(stream, "<u4").reshape(shape) / 2**32


def generate_inputs(
    partition: Partition, recipes: Mapping[str, InputRecipe], sample_index: int
) -> dict[str, Array]:
    inputs = {s.name: recipes[s.name].generate_array(s, sample_index) for s in partition.inputs}
    return indices.clip_indices(partition.indices, inputs)


def list_recipe_candidates(
    graph: ir.Graph, partition: Partition, value_ranges: ValueRanges
) -> list[dict[str, InputRecipe]]:
    """Return sets of recipes for the inputs, most plausible first. Only a run validates a set."""
    inputs = partition.inputs
    shapes = find_small_shapes(partition)
    ranges = dict(_infer_value_ranges(graph))
    if partition.resizing is not None:
        # A detector clamps oversized sizes to its whole image and its whole canvas.
        ranges |= {inputs[0].name: (0, 1), inputs[1].name: (_FP16_MAX, _FP16_MAX)}
    ranges |= value_ranges
    options = {s.name: _list_recipes(s, shapes[s.name], ranges.get(s.name)) for s in inputs}
    first, second = ({name: recipes[i] for name, recipes in options.items()} for i in (0, -1))
    # An attention mask may need the opposite polarity while the other inputs are valid.
    masks = {name: recipe for name, recipe in second.items() if recipe.mask_value is not None}
    candidates = [first, first | masks, second, second | {name: first[name] for name in masks}]
    return [item for index, item in enumerate(candidates) if item not in candidates[:index]]


def find_small_shapes(partition: Partition) -> dict[str, Shape]:
    """Return the smallest shapes that `partition` supports and that still exercise its layers."""
    min_sizes = {}
    sizes = {}
    for spec in partition.inputs:
        batch_size = 1 if len(spec.dims) >= 4 else 2  # One image is already expensive.
        for axis, dim in enumerate(spec.dims):
            if dim:
                size = batch_size if axis == spec.batch_axis else _MIN_DIMENSION_SIZE
                min_sizes[dim] = max(spec.min[axis], size)
                sizes[dim] = spec.opt[axis]

    def to_shapes(sizes: Mapping[str, int]) -> dict[str, Shape]:
        return {
            s.name: tuple(sizes[dim] if dim else n for dim, n in zip(s.dims, s.opt, strict=True))
            for s in partition.inputs
        }

    # A shape condition may couple sizes that cannot shrink one at a time.
    if partition.supports_shapes(to_shapes(min_sizes)):
        return to_shapes(min_sizes)
    for dim, opt_size in sizes.items():
        candidates = range(min_sizes[dim], opt_size)
        valid = (n for n in candidates if partition.supports_shapes(to_shapes(sizes | {dim: n})))
        sizes[dim] = next(valid, opt_size)
    return to_shapes(sizes)


def _list_recipes(spec: Input, shape: Shape, bounds: Sequence[float] | None) -> list[InputRecipe]:
    """Return the most plausible recipe for values in `bounds`, then a more conservative one."""
    if not arrays.is_floating(spec.dtype):
        # Ones are valid as indices, lengths and masks.
        low, high = (0, 1) if spec.dtype == "bool" else map(int, bounds or (1, 1))
        if (low, high) == (0, 1):
            return [InputRecipe(shape, 0, 1, mask_value=1), InputRecipe(shape, 0, 1, mask_value=0)]
        return [InputRecipe(shape, low, high), InputRecipe(shape, low, low)]
    if bounds is None or not np.isfinite(bounds[1]):  # The second recipe suits roots and logs.
        return [InputRecipe(shape, -3, 3), InputRecipe(shape, 0.25, 1)]
    # Rounded, because the bounds are values from the user's samples.
    minimum, maximum = (float(f"{bound:.3g}") for bound in bounds)
    if not bounds[0] > -_FP16_MAX and (maximum == 0 or not np.isfinite(minimum)):
        minimum = maximum  # An additive mask, which then masks nothing.
    return [InputRecipe(shape, minimum, maximum)]


def _infer_value_ranges(graph: ir.Graph) -> Iterator[tuple[str, tuple[float, float]]]:
    """Yield the range of each input, from its quantizer's amax or its embedding's row count."""
    for value in graph.inputs:
        assert value.name is not None and value.dtype is not None
        amax_values = []
        row_counts = []
        for node, index in _iterate_consumers(value):
            if scale := nodes.get_scalar_scale(node, nodes.Q):
                quantized_dtype = nodes.get_dtype(node.outputs[0]) or ir.DataType.INT8
                amax_values.append(scale * float(quantized_dtype.max))
            elif (node.op_type, index) == ("Gather", 1):
                table = nodes.get_stored_tensor(node.inputs[0])
                axis = node.attributes.get_int("axis", 0)
                row_counts.append(2 if table is None else table.shape.numpy()[axis])
        if value.dtype.is_floating_point() and amax_values:
            yield value.name, (-max(amax_values), max(amax_values))
        elif value.dtype.is_integer() and row_counts:
            yield value.name, (0, min(min(row_counts) - 1, int(value.dtype.max)))


def _iterate_consumers(value: ir.Value) -> Iterator[tuple[ir.Node, int]]:
    for node, index in value.uses():
        if index == 0 and node.op_type in ("Cast", "Reshape", "Transpose", "Unsqueeze"):
            yield from _iterate_consumers(node.outputs[0])
        else:
            yield node, index
