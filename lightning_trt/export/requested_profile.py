"""Sample the profile that `shapes=` requests, to find the shapes that each file must accept."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from lightning_trt.arguments import Shape
from lightning_trt.artifact.arrays import Array
from lightning_trt.artifact.conditions import compute_truth_table
from lightning_trt.artifact.manifest import Partition
from lightning_trt.artifact.shape_profile import ShapeProfile, Shapes

# An input's name, and the index of one of its dimensions.
Axis = tuple[str, int]

# A dimension with more than twice this many sizes is sampled only at both ends, to limit memory.
_MAX_SWEEP_LENGTH = 2**14


class ProfileSampler:
    """Samples a requested profile at its min, opt and max shapes, and along each dimension.

    The sweeps pass through those bounds, `example`, and the optimal shapes of the existing
    `partitions`. So each new partition reveals shapes that violate its own conditions.
    """

    def __init__(
        self, requested: ShapeProfile, example: Shapes, partitions: Sequence[Partition]
    ) -> None:
        self._example = example
        self._partitions = partitions
        self._axes = [(name, axis) for name, shape in example.items() for axis in range(len(shape))]
        axis_bounds = {
            (name, axis): sizes
            for name in requested.opt
            for axis, sizes in enumerate(zip(*(x[name] for x in requested), strict=True))
        }
        groups = self._find_tied_axes(axis_bounds)
        for group in groups:
            tied_bounds = next(axis_bounds[axis] for axis in group if axis in axis_bounds)
            axis_bounds = dict.fromkeys(group, tied_bounds) | axis_bounds
        rows = [axis_bounds.get((name, i), [example[name][i]] * 3) for name, i in self._axes]
        bounds = np.array(rows, np.int64).reshape(-1, 3).T
        examples = [example, *({**example, **x.profile.opt} for x in partitions)]
        example_points = np.clip([self._to_point(x) for x in examples], bounds[0], bounds[2])
        points = [bounds]
        for group in groups:
            columns = [self._axes.index(axis) for axis in group]
            sizes = np.arange(bounds[0, columns].max(), bounds[2, columns].min() + 1)
            if len(sizes) > 2 * _MAX_SWEEP_LENGTH:
                sizes = np.r_[sizes[:_MAX_SWEEP_LENGTH], sizes[-_MAX_SWEEP_LENGTH:]]
            for anchor in np.unique([*bounds, *example_points], axis=0):
                points.append(np.tile(anchor, (len(sizes), 1)))
                points[-1][:, columns] = sizes[:, None]
        # A row for each sample, and a column for each of `_axes`. Rows 0 to 2 are min, opt and max.
        self._points = np.concatenate(points)
        self.profile = ShapeProfile(*map(self._to_shapes, bounds))

    def find_spanning_shapes(self, partition: Partition) -> list[Shapes]:
        """Return shapes that span all the samples at which the graph of `partition` is valid."""
        valid = self._get_valid_points(partition)
        indices = {*valid.argmin(0), *valid.argmax(0)} if len(valid) else set()
        return [self._to_shapes(valid[index]) for index in sorted(indices)]

    def find_optimal(self, partition: Partition) -> Shapes:
        """Return the shapes nearest to the requested optimum at which the graph is valid."""
        if not len(valid := self._get_valid_points(partition)):
            return partition.profile.opt
        return self._to_shapes(valid[_compute_distances(valid, self._points[1]).argmin()])

    def has_fixed_axis(self) -> bool:
        """Whether an axis that varies in the requested profile is static in every partition."""
        specs = [spec for partition in self._partitions for spec in partition.inputs]
        return any(
            self.profile.min[name][axis] != self.profile.max[name][axis]
            and {spec.dims[axis] for spec in specs if spec.name == name} == {None}
            for name, axis in self._axes
        )

    def find_uncovered(self) -> Iterator[Shapes]:
        """Yield shapes to trace from each region that no partition accepts.

        The samples of one region violate the same constraints. Regions that contain a profile
        bound come first, each followed by that bound, and then the others by descending size.
        """
        constraints = []
        is_covered = np.zeros(len(self._points), bool)
        for partition in self._partitions:
            constraints.append(self._evaluate_constraints(partition))
            is_covered |= constraints[-1].all(0) & self._is_in_profile(partition)
        regions = defaultdict(list)
        keys = np.packbits(np.concatenate(constraints), axis=0).T
        for index in np.flatnonzero(~is_covered):
            regions[keys[index].tobytes()].append(index)
        for indices in sorted(regions.values(), key=lambda region: (region[0] > 2, -len(region))):
            yield self._choose_example(self._points[indices])
            yield from (self._to_shapes(self._points[index]) for index in indices[:3] if index <= 2)

    def _choose_example(self, points: Array) -> Shapes:
        """Return the point nearest to the example, avoiding sizes 0 and 1, which specialize."""
        distances = _compute_distances(points, np.array(self._to_point(self._example)))
        return self._to_shapes(points[np.lexsort([distances, (points < 2).sum(1)])[0]])

    def _find_tied_axes(self, requested: Mapping[Axis, Shape]) -> list[tuple[Axis, ...]]:
        """Return each group of axes that share a size in a partition, if one is `requested`."""
        groups: dict[object, list[Axis]] = defaultdict(list)
        for index, partition in enumerate(self._partitions):
            for spec in partition.inputs:
                for axis, dim in enumerate(spec.dims):
                    # A dimension may be static in this trace and dynamic in another.
                    key = dim or (axis, spec.opt[axis], requested.get((spec.name, axis)))
                    groups[index, key].append((spec.name, axis))
        unique_groups = dict.fromkeys(map(tuple, groups.values()))
        return [group for group in unique_groups if not requested.keys().isdisjoint(group)]

    def _evaluate_constraints(self, partition: Partition) -> Array:
        """Return a boolean row over the samples for each static size, tie and condition."""
        rows = [np.ones(len(self._points), bool)]
        sizes: dict[str, Array] = {}
        for spec in partition.inputs:
            for axis, dim in enumerate(spec.dims):
                column = self._points[:, self._axes.index((spec.name, axis))]
                rows.append(column == (sizes.setdefault(dim, column) if dim else spec.opt[axis]))
        return np.array(rows + [compute_truth_table(x, sizes) for x in partition.conditions])

    def _get_valid_points(self, partition: Partition) -> Array:
        return self._points[self._evaluate_constraints(partition).all(0)]

    def _is_in_profile(self, partition: Partition) -> Array:
        axes = [(spec.name, axis) for spec in partition.inputs for axis in range(len(spec.dims))]
        min_sizes = [size for spec in partition.inputs for size in spec.min]
        max_sizes = [size for spec in partition.inputs for size in spec.max]
        points = self._points[:, [self._axes.index(axis) for axis in axes]]
        return np.asarray(((points >= min_sizes) & (points <= max_sizes)).all(1))

    def _to_point(self, input_shapes: Shapes) -> list[int]:
        return [input_shapes[name][axis] for name, axis in self._axes]

    def _to_shapes(self, point: Array) -> Shapes:
        sizes = iter(point.tolist())
        return {name: tuple(next(sizes) for _ in shape) for name, shape in self._example.items()}


def _compute_distances(points: Array, target: Array) -> Array:
    """Return the L1 distance of each point from `target`, on a logarithmic scale."""
    return np.asarray(np.abs(np.log1p(points) - np.log1p(target)).sum(1))
