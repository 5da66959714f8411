"""Find out, by running the float model, which argument a call mutates and how.

A first call creates its state, and later calls extend it. Where the results are equal, the first
call is deployed as a later one whose state has length 0, so that one graph holds the weights. The
tensors that only the first call computes, such as the keys of cross-attention, then come from a
second graph, the initializer.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from lightning_trt.artifact.trees import KeyPath
from lightning_trt.capture import state_trees
from lightning_trt.capture.calls import Call
from lightning_trt.capture.replica import Replica
from lightning_trt.capture.state_trees import StateTree
from lightning_trt.capture.stateful_calls import (
    Slot,
    StatefulCall,
    StateLayout,
    find_object_paths,
    get_first_input,
    make_slot_names,
    measure_length,
    record_stateful_call,
    replace_objects,
)
from lightning_trt.capture.structure import flatten_value
from lightning_trt.internals import get_tensor_version

# transformers omits this argument of a batch without padding, which would need a second graph.
_MASK_NAME = "attention_mask"
# Two equivalent calls may select different attention kernels, whose rounding errors add up.
_RELATIVE_TOLERANCE = 1e-3


@dataclass(frozen=True)
class StatePlan:
    """How to deploy the calls whose state has the layout `source`."""

    source: StateLayout
    # The layout of the deployed call. For a first call it may be that of the later calls.
    step: StateLayout
    initializer: StateLayout | None = None
    # The slots of `step` that start with length 0, with a batch of any size.
    empty_inputs: Mapping[str, Tensor] = field(default_factory=dict)
    adds_mask: bool = False

    def create_step(self, call: Call, inputs: Mapping[str, Tensor]) -> StatefulCall:
        """Return the deployed `call`. `inputs` are its slots, and the initializer's outputs."""
        like = get_first_input(call, self.step.argument)
        empty_inputs = {
            name: tensor.new_empty((len(like), *tensor.shape[1:]))
            for name, tensor in self.empty_inputs.items()
        }
        step = StatefulCall.from_call(call, self.step, empty_inputs | dict(inputs))
        return _add_mask(step) if self.adds_mask else step


@dataclass(frozen=True)
class _Run:
    """One call in float, with the trees of its state before and after."""

    call: Call
    argument: str
    before: StateTree
    after: StateTree
    in_place_paths: list[KeyPath]
    result_paths: tuple[KeyPath, ...]
    # The result, with None for the state.
    result: Any


def create_plan(
    replica: Replica, call: Call, candidates: Mapping[str, StateTree]
) -> StatePlan | None:
    """Return the plan for `call`, or None unless it mutates exactly one of the `candidates`."""
    if (run := _run_call(replica, call, candidates)) is None:
        return None
    source = _describe_layout(run)
    if state_trees.list_tensor_paths(run.before) == state_trees.list_tensor_paths(run.after):
        return _plan_mask(replica, StatePlan(source, source), run)
    for step_run in _iterate_second_calls(replica, run):
        with suppress(Exception):  # The model rejects a state of length 0.
            plan = _plan_first_call(run, step_run)
            if _is_equivalent(replica, plan, run):
                return _plan_mask(replica, plan, step_run)
    return StatePlan(source, source)


def _run_call(replica: Replica, call: Call, candidates: Mapping[str, StateTree]) -> _Run | None:
    """Run `call` with new objects for `candidates`. None unless it mutates exactly one of them."""
    objects = {name: state_trees.write_state(tree) for name, tree in candidates.items()}
    call = replica.prepare_call(replace(call, arguments=call.arguments | objects))
    trees = {name: state_trees.flatten_state(call.arguments[name]) or {} for name in candidates}
    inputs = replace(call, arguments=dict(call.arguments))
    versions = {id(tensor): get_tensor_version(tensor) for tensor in inputs.tensors}
    result = call.run_module(replica.module)
    runs = []
    for name, before in trees.items():
        state = call.arguments[name]
        after = state_trees.flatten_state(state)
        paths = state_trees.list_tensor_paths(before)
        written = [x for x in paths if get_tensor_version(before[x]) != versions[id(before[x])]]
        if after is not None and (written or not state_trees.is_same_state(before, after)):
            result_paths = find_object_paths(result, state)
            stateless_result = replace_objects(result, [state], None)
            runs.append(_Run(inputs, name, before, after, written, result_paths, stateless_result))
    is_state = len(runs) == 1 and bool(state_trees.list_tensor_paths(runs[0].after))
    return runs[0] if is_state else None


def _describe_layout(run: _Run) -> StateLayout:
    slots = _assign_slots(run)

    def insert_slots(tree: StateTree) -> StateTree:
        paths = (
            x for x in slots if isinstance(tree.get(x), int if slots[x].is_counter else Tensor)
        )
        return tree | {path: slots[path] for path in paths}

    after = insert_slots(run.after)
    in_place = [path for path in run.in_place_paths if run.after.get(path) is run.before[path]]
    output_names = (
        node.name
        for path, node in after.items()
        if isinstance(node, Slot)
        and (path in in_place or run.after[path] is not run.before.get(path))
    )
    layout = StateLayout(
        argument=run.argument,
        before=insert_slots(run.before),
        after=after,
        output_names=tuple(dict.fromkeys(output_names)),
        in_place_names=tuple(slots[path].name for path in in_place),
        result_paths=run.result_paths,
    )
    return _add_lengths(layout, run)


def _assign_slots(run: _Run) -> dict[KeyPath, Slot]:
    """Return a slot for each tensor of the state, and for each integer that `run` has changed."""
    counter_paths = [
        path
        for path, node in run.after.items()
        if type(node) is int and node >= 0
        if not state_trees.is_same_node(run.before.get(path), node)
    ]
    tensor_paths = map(state_trees.list_tensor_paths, (run.after, run.before))
    paths = list(dict.fromkeys(chain(*tensor_paths, counter_paths)))
    slots = {path: Slot(name) for path, name in zip(paths, make_slot_names(paths), strict=True)}
    counters: dict[Any, Slot] = {}
    for path in counter_paths:  # Each layer may have its own copy of one count.
        key = path[-1], repr(run.before.get(path)), run.after[path]
        slots[path] = counters.setdefault(key, Slot(slots[path].name, is_counter=True))
    return slots


def _add_lengths(layout: StateLayout, run: _Run) -> StateLayout:
    """Add the axes of the state that `run` has extended, and the inputs that have such lengths."""
    like = get_first_input(run.call, run.argument)
    inputs = layout.read_inputs(run.before, like) or {}
    outputs = layout.read_outputs(run.after, like) or {}
    length_axes = {}
    for name in (x for x in inputs if x in outputs and inputs[x].ndim == outputs[x].ndim):
        sizes = enumerate(zip(inputs[name].shape, outputs[name].shape, strict=True))
        if len(axes := [axis for axis, (old, new) in sizes if new > old]) == 1:
            length_axes[name] = axes[0]
    if not length_axes:
        return layout
    length = measure_length(outputs, length_axes)
    growth = length - measure_length(inputs, length_axes)
    lengths = _list_input_lengths(StatefulCall.from_call(run.call, layout, inputs))
    layout = replace(layout, length_axes=length_axes)
    is_ambiguous = length == growth or length in _list_context_lengths(layout, inputs)
    history_inputs = () if is_ambiguous else (x for x in lengths if lengths[x] == length)
    return replace(
        layout,
        chunk_inputs=tuple(name for name, size in lengths.items() if size == growth),
        history_inputs=tuple(history_inputs),
    )


def _list_context_lengths(layout: StateLayout, inputs: Mapping[str, Tensor]) -> set[int]:
    """Return the lengths of the slots that a call only reads, such as cross-attention's keys.

    An encoder's output and its mask have such a length, which may equal that of the state.
    """
    axes_by_rank = {inputs[name].ndim: axis for name, axis in layout.length_axes.items()}
    constants = (tensor for name, tensor in inputs.items() if name not in layout.output_names)
    return {x.shape[axes_by_rank[x.ndim]] for x in constants if x.ndim in axes_by_rank}


def _list_input_lengths(call: StatefulCall) -> dict[str, int]:
    """Return the size of axis 1 of each input that may be a sequence, other than the state."""
    return {
        name: shape[1]
        for name, shape in call.named_shapes.items()
        if len(shape) in (2, 3) and name not in call.input_names.values()
    }


def resize_lengths(call: StatefulCall, lengths: Mapping[str, int]) -> StatefulCall:
    """Return `call` with axis 1 of the named inputs truncated or tiled to `lengths`.

    The last positions are kept, since a prompt is padded at its start.
    """
    tensors = call.named_tensors
    for name, length in lengths.items():
        indices = torch.arange(-length, 0, device=tensors[name].device) % tensors[name].shape[1]
        tensors[name] = tensors[name].index_select(1, indices)
    arguments = call.structure.rebuild_value(tensors[name] for name in call.tensor_names)
    return replace(call, arguments=arguments)


def _run_from_state(replica: Replica, call: StatefulCall, tree: StateTree) -> _Run | None:
    try:
        return _run_call(replica, call.to_module_call(), {call.layout.argument: tree})
    except Exception:  # The lengths of the inputs do not match.
        return None


def _iterate_second_calls(replica: Replica, first: _Run) -> Iterator[_Run]:
    """Yield runs that extend a state of length 1 to length 2.

    In a first call the new tokens and the mask have the same length, so this searches for the
    inputs that must be extended with the state.
    """
    call = record_stateful_call(first.call, first.argument, first.before)
    lengths = _list_input_lengths(call)
    for length in sorted(set(lengths.values())):
        names = [name for name in lengths if lengths[name] == length]
        shortened = resize_lengths(call, dict.fromkeys(names, 1))
        if (start := _run_from_state(replica, shortened, first.before)) is None:
            continue
        # Both calls have the same token, and masking a position that equals another has no effect.
        state = {path: 2 * x if _is_float_tensor(x) else x for path, x in start.after.items()}
        for history in (*({name: 2} for name in names if len(names) > 1), {}):
            run = _run_from_state(replica, resize_lengths(shortened, history), state)
            if run is not None and _has_grown_by_one(run):
                yield run


def _is_float_tensor(node: Any) -> bool:
    return isinstance(node, Tensor) and node.is_floating_point()


def _has_grown_by_one(run: _Run) -> bool:
    layout = _describe_layout(run)
    like = get_first_input(run.call, run.argument)
    outputs = layout.read_outputs(run.after, like) or {}
    lengths = {outputs[name].shape[axis] for name, axis in layout.length_axes.items()}
    return lengths == {2} and layout.length_axes.keys() == set(layout.output_names)


def _plan_first_call(first: _Run, second: _Run) -> StatePlan:
    source = _describe_layout(first)
    step = _describe_layout(second)
    like = get_first_input(second.call, second.argument)
    inputs = step.read_inputs(second.before, like) or {}
    empty_inputs = {
        name: inputs[name].narrow(axis, 0, 0).clone() for name, axis in step.length_axes.items()
    }
    known_names = {*empty_inputs, *source.input_names}
    names = tuple(name for name in inputs if name not in known_names)
    initializer = replace(source, output_names=names, is_initializer=True, length_axes={})
    return StatePlan(source, step, initializer if names else None, empty_inputs)


def _is_equivalent(replica: Replica, plan: StatePlan, first: _Run) -> bool:
    """Whether the step of `plan` gives the result and the state of the `first` call."""
    like = get_first_input(first.call, first.argument)
    inputs = plan.source.read_inputs(first.before, like) or {}
    outputs = plan.source.read_outputs(first.after, like) or {}
    if plan.initializer is not None:
        inputs |= {name: outputs[name] for name in plan.initializer.output_names}
    call = plan.create_step(first.call, inputs).to_module_call()
    tree = state_trees.flatten_state(call.arguments[first.argument]) or {}
    run = _run_call(replica, call, {first.argument: tree})
    # An integer that the first call assigns may depend on its shapes.
    has_new_counter = not set(plan.source.output_names) <= {*plan.step.output_names, *inputs}
    return (
        run is not None
        and not has_new_counter
        and _is_close((run.result, run.after), (first.result, first.after))
    )


def _add_mask(call: StatefulCall) -> StatefulCall:
    """Return `call` with a mask that includes every position."""
    chunk = call.named_tensors[call.layout.chunk_inputs[0]]
    shape = len(chunk), call.state_length + chunk.shape[1]
    mask = chunk.new_ones(shape, dtype=torch.int64)
    return replace(call, arguments=call.arguments | {_MASK_NAME: mask})


def _plan_mask(replica: Replica, plan: StatePlan, run: _Run) -> StatePlan:
    """Make `plan` pass an omitted mask, if `run` reads it and a mask of ones changes nothing."""
    step = plan.step
    is_omitted = run.call.arguments.get(_MASK_NAME) is None
    is_accepted = _MASK_NAME in inspect.signature(replica.module.forward).parameters
    if not (is_omitted and is_accepted and step.chunk_inputs):
        return plan
    inputs = step.read_inputs(run.before, get_first_input(run.call, run.argument)) or {}
    call = _add_mask(StatefulCall.from_call(run.call, step, inputs))
    unmasked = _run_from_state(replica, call, run.before)
    call.arguments[_MASK_NAME][:, : max(call.state_length, 1)] = 0
    masked = _run_from_state(replica, call, run.before)
    if not (masked and unmasked) or _is_close(masked.result, unmasked.result, tolerance=0):
        return plan
    if not _is_close(unmasked.result, run.result):
        return plan
    step = replace(step, history_inputs=(*step.history_inputs, _MASK_NAME))
    return replace(plan, step=step, adds_mask=True)


def _is_close(actual: Any, expected: Any, tolerance: float = _RELATIVE_TOLERANCE) -> bool:
    """Whether two nested values are equal, up to `tolerance` times the norm of each tensor."""
    tensors, structure = flatten_value(actual)
    expected_tensors, expected_structure = flatten_value(expected)
    return structure == expected_structure and all(
        x.shape == y.shape and (x.float() - y.float()).norm() <= tolerance * y.float().norm()
        for x, y in zip(tensors, expected_tensors, strict=True)
    )
