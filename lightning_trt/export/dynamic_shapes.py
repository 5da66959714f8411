"""Decide which dimensions are dynamic, and extend their bounds as far as the graph is valid."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations, count
from typing import Any

from torch import nn

from lightning_trt.artifact import shapes
from lightning_trt.artifact.conditions import evaluate_condition
from lightning_trt.artifact.manifest import Partition
from lightning_trt.artifact.shape_profile import ShapeProfile, Shapes, replace_size
from lightning_trt.capture.calls import Call
from lightning_trt.capture.dataflow import Dataflow, Op
from lightning_trt.capture.modules import Modules
from lightning_trt.capture.tracer import trace_call
from lightning_trt.simulation import replay

# For each operator: its name and connections, and its constant arguments.
OpDescriptions = list[tuple[Any, list[Any]]]

_NOT_ONE_PATTERN = re.compile(r"[^<>=!]* (!= 1|>= 2|> 1)|(1 !=|2 <=|1 <) [^<>=!]*")


def find_dynamic_axes(modules: Modules, call: Call, profile: ShapeProfile) -> dict[str, set[int]]:
    """Return, by input, the batch axis, any time axis, and the axes that vary in `profile`.

    An axis that is empty in `call` is static, since torch skips operators on empty tensors.
    """
    dynamic_axes = {name: _find_varying_axes(profile, name) for name in call.tensor_names}
    for name, axis in (*call.batched_axes.items(), *_find_time_axes(modules, call)):
        dynamic_axes[name].add(axis)
    input_shapes = call.named_shapes
    return {n: {axis for axis in axes if input_shapes[n][axis]} for n, axes in dynamic_axes.items()}


def _find_time_axes(modules: Modules, call: Call) -> Iterator[tuple[str, int]]:
    """Yield the name and axis of each sequence of a recurrent or sequence-first model.

    These are the first two axes, other than the batch, that the model accepts one step shorter.
    """
    is_recurrent = any(isinstance(module, nn.RNNBase) for module in modules[call.path].modules())
    if not is_recurrent and not call.batch_axes:
        return
    batched_axes = call.batched_axes
    axes_by_size = defaultdict(list)
    for name, shape in call.named_shapes.items():
        for axis, size in enumerate(shape[:2]):
            if size > 1 and axis != batched_axes.get(name):
                axes_by_size[size].append((name, axis))
    for size, axes in axes_by_size.items():
        shorter = call.named_shapes
        for name, axis in axes:
            shorter[name] = replace_size(shorter[name], axis, size - 1)
        if replay.can_run_call(modules, call.resize_inputs(shorter)):
            yield from axes


def rank_example(call: Call, profile: ShapeProfile) -> tuple[int, int]:
    """Return a sort key that is highest for the best call to trace among those in `profile`.

    A trace may specialize on a size of 0 or 1. Otherwise the largest batch is best.
    """
    inputs = call.named_shapes.items()
    sizes = [shape[axis] for name, shape in inputs for axis in _find_varying_axes(profile, name)]
    return min([2, *sizes]), call.batch_size


def fill_empty_dimensions(call: Call, profile: ShapeProfile) -> Call:
    """Return `call` at the max shapes of `profile` if it has an empty dimension that varies.

    Dimensions that depend on the empty one, such as the length of a mask, grow with it.
    """
    if rank_example(call, profile)[0]:
        return call
    new_shapes = {name: profile.max[name] for name in call.tensor_names}
    for name, axis in call.batched_axes.items():
        new_shapes[name] = replace_size(new_shapes[name], axis, call.batch_size)
    return call.resize_inputs(new_shapes)


def drop_size_one_conditions(
    modules: Modules, partition: Partition, call: Call, branches: Collection[str]
) -> Partition:
    """Drop each condition that a size is not 1, if the model provably computes the same at 1.

    Torch's code often tests for size 1 with no effect on the graph. `branches` are the conditions
    that the model's code tested. Their other side was not traced, and may depend on other sizes.
    """
    traced_sizes = shapes.get_dynamic_sizes(partition, call.named_shapes)
    # A trace does not show that the batch of a recurrent state is that of its input.
    batch_dims = [dim for dim in partition.batch_dims if traced_sizes[dim] == call.batch_size]
    groups = [[dim] for dim in traced_sizes] + ([batch_dims] if len(batch_dims) > 1 else [])
    for dims in groups:
        sizes = traced_sizes | dict.fromkeys(dims, 1)
        violated = [x for x in partition.conditions if not evaluate_condition(x, sizes)]
        if not violated or not all(map(_NOT_ONE_PATTERN.fullmatch, violated)):
            continue
        if len(sizes) > 1 and not all(evaluate_condition(branch, sizes) for branch in branches):
            continue
        resized = (
            shapes.replace_dynamic_sizes(partition, call.named_shapes, dict.fromkeys(dims, size))
            for size in (1, 2, 3)
        )
        if is_same_computation(modules, [call.resize_inputs(x) for x in resized]):
            remaining = tuple(x for x in partition.conditions if x not in violated)
            partition = replace(partition, conditions=remaining)
    return partition


def is_same_computation(modules: Modules, calls: Sequence[Call]) -> bool:
    """Whether `calls`, at sizes 1, 2 and 3, run the same operators with the same connections.

    Their constant arguments must be equal too, or be integers that grow linearly with the size.
    """
    try:
        flows = [trace_call(modules, call) for call in calls]
    except Exception:  # The model rejects one of the sizes.
        return False
    # At size 1, code may skip an `expand` to that size, as `transformers` does.
    unexpanded = (_describe_ops(flow, size) for size, flow in enumerate(flows, 1))
    return _is_consistent(*map(_describe_ops, flows)) or _is_consistent(*unexpanded)


def extend_lower_bounds(partition: Partition) -> Partition:
    """Lower each dynamic dimension's minimum to the smallest size that the conditions allow."""
    dims = list(shapes.get_dynamic_sizes(partition, partition.profile.min))
    # A condition may couple two dimensions, such as the lengths of a cache and of its mask.
    mentions = [set(re.findall(r"\w+", condition)) for condition in partition.conditions]
    pairs = [pair for pair in combinations(dims, 2) if any(set(pair) <= x for x in mentions)]
    for group in (*((dim,) for dim in dims), *pairs):
        min_shapes, opt_shapes, _ = partition.profile
        start = min_shapes if partition.supports_shapes(min_shapes) else opt_shapes
        sizes = shapes.get_dynamic_sizes(partition, start)
        decrements = range(min(sizes[dim] for dim in group) - 1, 0, -1)
        candidates = ({dim: sizes[dim] - decrement for dim in group} for decrement in decrements)
        partition = _widen_to_first_valid(partition, start, candidates)
    return partition


def add_headroom(partition: Partition, previous: Partition) -> Partition:
    """Double, as far as the conditions allow, each maximum size that grew since `previous`."""
    old_sizes = shapes.get_dynamic_sizes(previous, previous.profile.max)
    new_sizes = shapes.get_dynamic_sizes(partition, partition.profile.max)
    for dim, size in new_sizes.items():
        if size > old_sizes.get(dim, 0):
            candidates = ({dim: larger} for larger in range(2 * size, size, -1))
            partition = _widen_to_first_valid(partition, partition.profile.max, candidates)
    return partition


def _widen_to_first_valid(
    partition: Partition, start: Shapes, candidates: Iterable[dict[str, int]]
) -> Partition:
    """Widen `partition` to `start` with the first valid dimension sizes among `candidates`."""
    resized = (shapes.replace_dynamic_sizes(partition, start, sizes) for sizes in candidates)
    return next(filter(None, (shapes.widen_profile(partition, x) for x in resized)), partition)


def _find_varying_axes(profile: ShapeProfile, name: str) -> set[int]:
    bounds = zip(profile.min[name], profile.max[name], strict=True)
    return {axis for axis, (min_size, max_size) in enumerate(bounds) if min_size != max_size}


def _is_consistent(at_1: OpDescriptions, at_2: OpDescriptions, at_3: OpDescriptions) -> bool:
    return len(at_1) == len(at_2) == len(at_3) and all(
        a[0] == b[0] == c[0] and all(map(_is_constant_or_linear, a[1], b[1], c[1]))
        for a, b, c in zip(at_1, at_2, at_3, strict=True)
    )


def _is_constant_or_linear(a: Any, b: Any, c: Any) -> bool:
    is_linear = type(a) is type(b) is type(c) is int and b - a == c - b
    return is_linear or repr(a) == repr(b) == repr(c)


def _describe_ops(flow: Dataflow, size: int | None = None) -> OpDescriptions:
    """Describe the operators and outputs of `flow` by value ids, skipping expansions to `size`."""
    ids: dict[object, object] = {}
    source_ids = count()
    descriptions: OpDescriptions = []
    for op in flow.ops:
        inputs = [ids[x] if x in ids else ids.setdefault(x, next(source_ids)) for x in op.inputs]
        # `contiguous` changes no values, and is a no-op on a tensor that is already contiguous.
        is_skipped = op.name == "contiguous" or _is_expansion(op, size)
        if not is_skipped:
            ranks = [len(value.shape) for value in op.outputs]
            key = op.name, inputs, ranks, len(op.constant_arguments)
            descriptions.append((key, op.constant_arguments))
        for index, value in enumerate(op.outputs):
            ids[value] = inputs[0] if is_skipped else (len(descriptions), index)
    return [*descriptions, ([ids.get(value) for value in flow.root.outputs], [])]


def _is_expansion(op: Op, size: int | None) -> bool:
    """Whether `op` is an `expand` that keeps the rank and changes dimensions only to `size`."""
    if op.name != "expand" or size is None or len(op.inputs[0].shape) != len(op.outputs[0].shape):
        return False
    pairs = zip(op.inputs[0].shape, op.outputs[0].shape, strict=True)
    return all(new_size in (old_size, size) for old_size, new_size in pairs)
