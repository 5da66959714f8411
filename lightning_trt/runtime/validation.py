"""Check the values of a call's inputs: NaN, infinities and indices that are out of range.

A host tensor with such a value raises. Reading a device tensor would synchronize the host, so the
floating outputs of the invalid samples become NaN instead.
"""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from lightning_trt.artifact import arrays, fixed_point, indices
from lightning_trt.artifact.arrays import Array, Tensor
from lightning_trt.artifact.manifest import Input, Partition
from lightning_trt.artifact.shape_profile import Shapes

_NON_FINITE_TESTS = {"nan": (np.isnan, "NaN"), "inf": (np.isinf, "an infinity")}


@dataclass(frozen=True)
class ValueCheck:
    """The check of one input at one shape."""

    spec: Input
    # The valid indices, from `indices.compute_bounds`.
    bounds: Array | None

    def describe_violation(self, tensor: Tensor) -> str | None:
        """Return the cause and the fix if a host tensor contains an invalid value."""
        array = arrays.to_numpy(tensor) if arrays.is_torch(tensor) else tensor
        if (limit := fixed_point.get_limit(self.spec)) and not (abs(array) < limit).all():
            return (
                f"input {self.spec.name!r} holds NaN or a magnitude of at least {limit:.3g}, which "
                "its fixed-point form cannot represent. Check the data, or export with such values"
            )
        rejects = self.spec.rejects
        # If both NaN and infinity are rejected, one pass shows that the input has neither.
        if len(rejects) < 2 or np.count_nonzero(np.isfinite(array)) != array.size:
            for test, description in map(_NON_FINITE_TESTS.__getitem__, rejects):
                if np.count_nonzero(test(array)):
                    return (
                        f"input {self.spec.name!r} holds {description}, which the engine would "
                        "turn into finite numbers. Replace those values, or drop their samples"
                    )
        if self.bounds is None:
            return None
        array = np.trunc(array) if arrays.is_floating(self.spec.dtype) else array
        is_invalid = (array < self.bounds[0]) | (array > self.bounds[1])
        if not np.count_nonzero(is_invalid):
            return None
        position = tuple(np.argwhere(is_invalid)[0].tolist())
        low, high = (np.broadcast_to(bound, array.shape)[position] for bound in self.bounds)
        return (
            f"input {self.spec.name!r} holds the index {array[position]:.0f} at {list(position)}, "
            f"which is out of range. Pass an index from {low:.0f} to {high:.0f}"
        )

    def mark_invalid_samples(self, tensor: Tensor) -> Iterator[Tensor]:
        """Yield masks along the batch axis of a device tensor: True for each invalid sample."""
        if not tensor.numel():
            return
        torch = sys.modules["torch"]
        samples = tensor.detach() if tensor.ndim > 1 else tensor.detach().reshape(-1, 1)
        axes = tuple(axis for axis in range(samples.ndim) if axis != (self.spec.batch_axis or 0))
        if limit := fixed_point.get_limit(self.spec):
            yield ~(samples.abs() < limit).all(axes)
        if "nan" in self.spec.rejects:
            # One kernel reads the input. Unlike a sum, the absolute maximum cannot overflow.
            abs_max = torch.linalg.vector_norm(samples, math.inf, axes)
            yield (abs_max.mul_(0) if "inf" in self.spec.rejects else abs_max).isnan()
        elif self.spec.rejects:
            yield samples.isinf().any(axes)
        if self.bounds is not None:
            if self.bounds.size == 2:
                low, high = self.bounds.ravel().tolist()
            else:
                bounds = self.bounds if tensor.ndim > 1 else self.bounds[..., None]
                low, high = arrays.to_torch(bounds).to(tensor.device, non_blocking=True)
            samples = samples.trunc() if samples.is_floating_point() else samples
            yield (samples < low).logical_or_(samples > high).any(axes)


def plan_checks(partition: Partition, shapes: Shapes) -> tuple[ValueCheck, ...]:
    """Return a check for each input of `partition` that has invalid values at these shapes."""
    checks = []
    for spec in partition.inputs:
        bounds = indices.compute_bounds(partition.indices, spec.name, spec.dtype, shapes)
        has_rejects = spec.rejects and arrays.is_floating(spec.dtype)
        if bounds is not None or has_rejects or spec.fixed_point_unit:
            checks.append(ValueCheck(spec, bounds))
    return tuple(checks)


def invalidate_outputs(
    partition: Partition,
    checks: Sequence[ValueCheck],
    inputs: Mapping[str, Tensor],
    outputs: Mapping[str, Tensor],
) -> None:
    """Write NaN to the floating `outputs` of each sample that fails `checks`, on the device.

    If the invalid input or an output has no batch axis, that whole output becomes NaN.
    """
    batch_dims = {spec.name: spec.batch_dim for spec in partition.inputs}
    masks_by_dim: dict[str | None, list[Tensor]] = {}
    for check in checks:
        dim = batch_dims.get(check.spec.name)
        for mask in check.mark_invalid_samples(inputs[check.spec.name]):
            masks_by_dim.setdefault(dim, []).append(mask if dim else mask.any())
    for dim, masks in masks_by_dim.items():
        mask = reduce(operator.or_, masks)
        for spec in (spec for spec in partition.outputs if arrays.is_floating(spec.dtype)):
            output = outputs[spec.name]
            is_per_sample = dim is not None and batch_dims.get(spec.batch_input or "") == dim
            inner_axis_count = output.ndim - 1 - (partition.find_batch_axis(spec) or 0)
            selected = mask.view(-1, *[1] * inner_axis_count) if is_per_sample else mask.any()
            output.masked_fill_(selected.to(output.device), math.nan)
