"""Extend the shape profile of a stateful partition, so that a growing state needs no rebuild."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Mapping
from dataclasses import replace

from lightning_trt.artifact import shapes
from lightning_trt.artifact.manifest import Partition
from lightning_trt.artifact.shape_profile import Shapes
from lightning_trt.export import probing
from lightning_trt.verify.export_verifier import ExportVerifier

# The default maxima of the state's length, and of the positions that one call adds, as in a prompt.
_MAX_STATE_LENGTH = 1024
_MAX_CHUNK_LENGTH = 256
# The state's length at which an engine is tuned and timed, with one new position.
_OPT_STATE_LENGTH = 128


class StateProfileExtender:
    """Raises the maximum lengths of `partition`, as far as the file in `verifier` runs.

    `requested` has the max shapes of the user's `shapes=`, which replace the defaults.
    """

    def __init__(self, verifier: ExportVerifier, partition: Partition, requested: Shapes) -> None:
        state = partition.state
        assert state is not None
        self._verifier = verifier
        self._partition = partition
        self._requested_sizes = shapes.get_dynamic_sizes(partition, requested)
        self._max_sizes = shapes.get_dynamic_sizes(partition, partition.profile.max)
        dims = {spec.name: spec.dims for spec in partition.inputs}
        self._chunk_dims = _drop_none(dims[name][1] for name in state.chunk_inputs)
        self._history_dims = _drop_none(dims[name][1] for name in state.history_inputs)
        self._state_dims = _drop_none(dims[name][axis] for name, axis in state.length_axes.items())
        self._batch_dims = sorted(partition.batch_dims)
        known = (*self._chunk_dims, *self._history_dims, *self._state_dims, *self._batch_dims)
        # Lengths that stay the same in one sequence of calls, such as that of an encoder's output.
        self._context_dims = [dim for dim in self._max_sizes if dim not in known]

    def extend_profile(self) -> Partition:
        """Return the partition with the wider profile, which the caller must still verify."""
        partition = self._partition
        sizes = self._select_sizes(self._batch_dims, 0)
        context_sizes = self._select_sizes(self._context_dims, _MAX_STATE_LENGTH)
        if context_sizes and self._can_run(context_sizes):
            sizes |= context_sizes
        if self._state_dims:
            partition, length_sizes = self._extend_lengths()
            sizes |= length_sizes
        sizes = {dim: max(size, self._max_sizes[dim]) for dim, size in sizes.items()}
        bound = shapes.replace_dynamic_sizes(partition, partition.profile.max, sizes)
        return partition.replace_profile(partition.profile.replace_bound("max", bound))

    def set_optimal_lengths(self, partition: Partition) -> Partition:
        """Make one new position the opt shape of the verified `partition`, if it supports that."""
        max_sizes = shapes.get_dynamic_sizes(partition, partition.profile.max)
        if not self._state_dims:
            return partition
        length = min(_OPT_STATE_LENGTH, *(max_sizes[dim] for dim in self._state_dims))
        sizes = self._get_length_sizes(length, 1)
        opt = shapes.replace_dynamic_sizes(partition, partition.profile.opt, sizes)
        if not partition.supports_shapes(opt):
            return partition
        return partition.replace_profile(partition.profile.replace_bound("opt", opt))

    def _extend_lengths(self) -> tuple[Partition, dict[str, int]]:
        """Return the partition with the file's length limit as a condition, and the max sizes."""
        partition = self._partition
        observed = max(self._max_sizes[dim] for dim in self._state_dims)
        call_sizes = shapes.get_dynamic_sizes(partition, self._verifier.calls[0].named_shapes)
        default = max(_MAX_STATE_LENGTH, *(2 * call_sizes[dim] for dim in self._state_dims))
        total_dims = [*self._state_dims, *self._history_dims]
        requested = (self._requested_sizes.get(dim, 0) for dim in total_dims)
        lengths = range(observed, max(requested) or default)

        def is_too_long(length: int) -> bool:
            return not self._can_run(self._get_length_sizes(length, 1))

        length = max(observed, lengths.stop - 1)
        if lengths and is_too_long(length):
            length = observed + max(bisect_left(lengths, True, key=is_too_long) - 1, 0)
            # Beyond a table of position embeddings, TensorRT would read zeros and not fail.
            if self._is_valid(self._get_length_sizes(length + 1, 1)):
                chunk = self._chunk_dims[0] if self._chunk_dims else 1
                limits = (f"{dim} + {chunk} <= {length + 1}" for dim in self._state_dims)
                partition = replace(partition, conditions=(*partition.conditions, *limits))
        # A decoder that attends to a context starts from a few tokens, and not from a prompt.
        default_chunk = 0 if self._context_dims else min(_MAX_CHUNK_LENGTH, length + 1)
        chunk_length = max(self._select_sizes(self._chunk_dims, default_chunk).values(), default=1)
        return partition, self._get_length_sizes(length, chunk_length)

    def _select_sizes(self, dims: list[str], default: int) -> dict[str, int]:
        """Return one size for all `dims`: the requested or `default` one, or the observed one."""
        size = max((self._requested_sizes.get(dim, 0) for dim in dims), default=0) or default
        return {dim: max(size, self._max_sizes[dim]) for dim in dims}

    def _get_length_sizes(self, state_length: int, chunk_length: int) -> dict[str, int]:
        return (
            dict.fromkeys(self._state_dims, state_length)
            | dict.fromkeys(self._chunk_dims, chunk_length)
            | dict.fromkeys(self._history_dims, state_length + chunk_length)
        )

    def _is_valid(self, sizes: Mapping[str, int]) -> bool:
        return shapes.widen_profile(self._partition, self._resize_example(sizes)) is not None

    def _can_run(self, sizes: Mapping[str, int]) -> bool:
        if not self._is_valid(sizes):
            return False
        call = self._verifier.calls[0]
        resized = probing.reshape_call(self._partition, call, self._resize_example(sizes))
        return self._verifier.can_run_file(resized)

    def _resize_example(self, sizes: Mapping[str, int]) -> Shapes:
        call = probing.truncate_batch(self._partition, self._verifier.calls[0], 2)
        return shapes.replace_dynamic_sizes(self._partition, call.named_shapes, sizes)


def _drop_none(dims: Iterable[str | None]) -> list[str]:
    return list(dict.fromkeys(filter(None, dims)))
