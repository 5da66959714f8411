"""Narrow a partition's shape profile until its file is verified at the min and max shapes."""

from __future__ import annotations

from dataclasses import dataclass, replace

from lightning_trt.artifact import shapes
from lightning_trt.artifact.manifest import Partition
from lightning_trt.artifact.shape_profile import Bound, ShapeProfile, Shapes
from lightning_trt.export import probing
from lightning_trt.export.fallback import NotExportableError
from lightning_trt.verify.export_verifier import ExportVerifier, Outcome


@dataclass
class ProfileNarrower:
    """Keeps a profile bound only if the file has passed at a shape that reaches it."""

    verifier: ExportVerifier
    # The partition as it was verified earlier, if its profile is being widened.
    previous: Partition | None

    def narrow_profile(self, partition: Partition, observed: Partition) -> Partition:
        """Return `partition` with verified bounds. A failing bound is clipped to `observed`."""
        previous = self.previous
        example = self.verifier.calls[0].named_shapes
        if previous and self._is_newly_rejected(partition, example):
            return previous
        partition = self._check_batch_of_one(partition, example)
        partition = self._check_empty_dimensions(partition, example)
        for side in ("min", "max"):
            bound = partition.profile.get_bound(side)
            if previous and previous.profile.get_bound(side) == bound:
                continue
            if self._is_bound_rejected(partition, side):
                partition = _clip_profile(partition, side, observed.profile.get_bound(side))
            if self._is_bound_rejected(partition, side):
                partition = self._clip_to_calls(partition, side)
        return self._check_batch_of_one(partition, partition.profile.max)

    def _is_rejected(self, partition: Partition, target: Shapes) -> bool:
        """Whether `partition` supports the shapes in `target`, and its file does not pass there."""
        if not partition.supports_shapes(target):
            return False
        call = self.verifier.calls[0]
        return self.verifier.verify_shapes(partition, call, target) is not Outcome.PASSED

    def _is_newly_rejected(self, partition: Partition, target: Shapes) -> bool:
        was_verified = self.previous is not None and self.previous.supports_shapes(target)
        return not was_verified and self._is_rejected(partition, target)

    def _is_bound_rejected(self, partition: Partition, side: Bound) -> bool:
        bound = partition.profile.get_bound(side)
        return self._is_rejected(partition, shapes.find_nearest_accepted(partition, bound))

    def _check_batch_of_one(self, partition: Partition, example: Shapes) -> Partition:
        single = probing.resize_batch(partition, example, 1)
        if not self._is_newly_rejected(partition, single):
            return partition
        limit = probing.resize_batch(partition, partition.profile.min, 2)
        partition = _clip_profile(partition, "min", limit)
        # An opt batch size of 1 stays in the profile, so the other dimensions must be narrowed.
        is_supported = partition.supports_shapes(single)
        return self._clip_to_calls(partition, "max") if is_supported else partition

    def _check_empty_dimensions(self, partition: Partition, example: Shapes) -> Partition:
        min_shapes = partition.profile.min
        for dim, size in shapes.get_dynamic_sizes(partition, min_shapes).items():
            empty = shapes.replace_dynamic_sizes(partition, example, {dim: 0})
            if size == 0 and self._is_newly_rejected(partition, empty):
                limit = shapes.replace_dynamic_sizes(partition, min_shapes, {dim: 1})
                partition = _clip_profile(partition, "min", limit)
        return partition

    def _clip_to_calls(self, partition: Partition, side: Bound) -> Partition:
        """Move the `side` bound inward, to the previous profile and the calls that pass.

        The shape that combines their sizes may be unverified, since its data is not real.
        """
        outermost = min if side == "min" else max
        bound = self.previous.profile.get_bound(side) if self.previous else None
        example = self.verifier.calls[0].named_shapes
        candidates = [(call, call.named_shapes) for call in self.verifier.calls]
        if side == "min":
            candidates.append((self.verifier.calls[0], probing.resize_batch(partition, example, 1)))
        for call, target in candidates:
            widened = {
                spec.name: tuple(map(outermost, target[spec.name], (bound or target)[spec.name]))
                for spec in partition.inputs
            }
            if widened == bound or not partition.supports_shapes(target):
                continue
            if self.verifier.verify_shapes(partition, call, target) is Outcome.PASSED and (
                not partition.supports_shapes(widened)
                or self.verifier.verify_shapes(partition, call, widened) is not Outcome.FAILED
            ):
                bound = widened
        if bound is None:
            raise NotExportableError(f"the exported graph is wrong at the input shapes {example}")
        profile = partition.profile.replace_bound(side, bound)
        if not partition.replace_profile(profile).supports_shapes(profile.opt):
            profile = replace(profile, opt=self.previous.profile.opt if self.previous else bound)
        return partition.replace_profile(profile)


def _clip_profile(partition: Partition, side: Bound, limit: Shapes) -> Partition:
    """Move the `side` bound of the profile inward to `limit`, but not past the opt shapes."""
    innermost, outermost = (max, min) if side == "min" else (min, max)
    profile = partition.profile
    bound = {
        name: tuple(map(outermost, map(innermost, shape, limit[name]), profile.opt[name]))
        for name, shape in profile.get_bound(side).items()
    }
    return partition.replace_profile(profile.replace_bound(side, bound))


def clip_to_profile(partition: Partition, observed: ShapeProfile) -> Partition:
    """Clip the profile of `partition` to the `observed` one, but allow batch sizes down to 1."""
    partition = _clip_profile(partition, "min", probing.resize_batch(partition, observed.min, 1))
    return _clip_profile(partition, "max", observed.max)
