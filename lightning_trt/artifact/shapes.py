"""Query and change a partition's shape profile, within the graph's shape conditions."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from itertools import islice

from lightning_trt.arguments import Shape
from lightning_trt.artifact.manifest import Partition
from lightning_trt.artifact.shape_profile import ShapeProfile, Shapes
from lightning_trt.errors import LightningTRTError

# Sizes by dynamic dimension name.
Sizes = Mapping[str, int]

# The number of batch sizes that `find_empty_batch_substitutes` tries.
_MAX_BATCH_SEARCH_LENGTH = 256
# The number of sizes of one dimension that `find_nearest_accepted` tries.
_MAX_SEARCH_LENGTH = 1024


def get_dynamic_sizes(partition: Partition, shapes: Shapes) -> dict[str, int]:
    """Return the size of each dynamic dimension of the inputs that `shapes` names."""
    specs = (spec for spec in partition.inputs if spec.name in shapes)
    return {dim: n for s in specs for dim, n in zip(s.dims, shapes[s.name], strict=True) if dim}


def replace_dynamic_sizes(partition: Partition, shapes: Shapes, sizes: Sizes) -> dict[str, Shape]:
    """Return `shapes` with new `sizes` for some dynamic dimensions, in each input that has them."""
    return {
        s.name: tuple(sizes.get(d or "", n) for d, n in zip(s.dims, shapes[s.name], strict=True))
        for s in partition.inputs
    }


def widen_profile(partition: Partition, shapes: Shapes) -> Partition | None:
    """Extend the profile to `shapes`. Return None if the graph is not valid for them."""
    widened = _extend_profile(partition, shapes)
    return widened if widened.supports_shapes(shapes) else None


def apply_requested_profile(partition: Partition, profile: ShapeProfile) -> Partition:
    """Return `partition` with `profile`, which also applies to inputs that share a dimension."""
    new_bounds = []
    for old_bound, requested in zip(partition.profile, profile, strict=True):
        sizes = get_dynamic_sizes(partition, requested)
        shapes = {**replace_dynamic_sizes(partition, partition.profile.opt, sizes), **requested}
        if reason := _extend_profile(partition, shapes).explain_rejection(shapes):
            raise LightningTRTError(
                f"`shapes` requests {shapes}, which this file does not support: {reason}. "
                "Change only dynamic dimensions, and within their conditions. A new export with "
                "`shapes=` can make others dynamic, and has a file for each side of a condition."
            )
        new_bounds.append(replace_dynamic_sizes(partition, old_bound, sizes))
    return partition.replace_profile(ShapeProfile(*new_bounds))


def find_nearest_accepted(partition: Partition, requested: Shapes) -> dict[str, Shape]:
    """Return the `requested` shapes, or if a condition excludes them, the nearest supported ones.

    The search starts at the optimal shapes. It changes the non-batch dimensions together, since a
    condition may couple them, and then each dimension as far as the conditions allow.
    """
    if partition.supports_shapes(requested):
        return {spec.name: requested[spec.name] for spec in partition.inputs}
    nearest = dict(partition.profile.opt)
    requested_sizes = get_dynamic_sizes(partition, requested)
    batch_dims = partition.batch_dims
    inner_sizes = {dim: size for dim, size in requested_sizes.items() if dim not in batch_dims}
    if partition.supports_shapes(shapes := replace_dynamic_sizes(partition, nearest, inner_sizes)):
        nearest = shapes
    for dim, size in requested_sizes.items():
        start = get_dynamic_sizes(partition, nearest)[dim]
        sizes = range(size, start, 1 if size < start else -1)[:_MAX_SEARCH_LENGTH]
        candidates = (replace_dynamic_sizes(partition, nearest, {dim: n}) for n in sizes)
        nearest = next(filter(partition.supports_shapes, candidates), nearest)
    return nearest


def has_empty_dimension(partition: Partition, shapes: Shapes) -> bool:
    """Whether a dynamic dimension of `partition` has size 0 in `shapes`."""
    return 0 in get_dynamic_sizes(partition, shapes).values()


def find_empty_batch_substitutes(
    partition: Partition, shapes: Shapes
) -> dict[int, dict[str, Shape]]:
    """Return the shapes of the two smallest supported batches, by batch size.

    The result is empty if `shapes` are not an empty batch, or if fewer than two are supported.
    """
    specs = partition.inputs
    if any(s.name not in shapes or len(shapes[s.name]) != len(s.dims) for s in specs):
        return {}
    empty_dims = {
        s.batch_dim for s in specs if s.batch_dim and not shapes[s.name][s.batch_axis or 0]
    }
    input_sizes = (get_dynamic_sizes(partition, {s.name: shapes[s.name]}) for s in specs)
    if not empty_dims or any(sizes.get(dim) for sizes in input_sizes for dim in empty_dims):
        return {}
    min_sizes = get_dynamic_sizes(partition, partition.profile.min)
    start = max(1, *(min_sizes[dim] for dim in empty_dims))
    candidates = (
        (size, replace_dynamic_sizes(partition, shapes, dict.fromkeys(empty_dims, size)))
        for size in range(start, start + _MAX_BATCH_SEARCH_LENGTH)
    )
    substitutes = dict(islice(((n, x) for n, x in candidates if partition.supports_shapes(x)), 2))
    return substitutes if len(substitutes) == 2 else {}


def _extend_profile(partition: Partition, shapes: Shapes) -> Partition:
    """Extend the bounds of the dynamic dimensions to `shapes`, ignoring the conditions."""
    inputs = []
    for spec in partition.inputs:
        sizes = zip(spec.dims, shapes[spec.name], spec.opt, strict=True)
        shape = [requested if dim else fixed for dim, requested, fixed in sizes]
        low = tuple(map(min, spec.min, shape))
        inputs.append(replace(spec, min=low, max=tuple(map(max, spec.max, shape))))
    return replace(partition, inputs=tuple(inputs))
