"""Choose the calls that a stateful graph is traced from, and describe its state."""

from __future__ import annotations

import re
from dataclasses import replace

from lightning_trt.artifact.manifest import Partition, State
from lightning_trt.artifact.shape_profile import Shapes
from lightning_trt.capture.calls import Call, make_unique_names
from lightning_trt.capture.dataflow import Dataflow
from lightning_trt.capture.modules import Modules
from lightning_trt.capture.stateful_calls import StatefulCall
from lightning_trt.errors import LightningTRTError
from lightning_trt.export.state_plans import resize_lengths
from lightning_trt.simulation import replay

# A trace specializes on the sizes 0 and 1.
_TRACED_SIZE = 2
# A condition that a sum or a product of sizes is not 0, or not 1.
_DEGENERATE_SIZE_PATTERN = re.compile(
    r"[\w +*()]+ (!= [01]|> [01]|>= [12])|([01] !=|[01] <|[12] <=) [\w +*()]+"
)


def create_examples(modules: Modules, call: Call) -> list[Call]:
    """Return a call to trace instead of `call`, and one that adds a single position to its state.

    The list is empty unless the state grows. The state is one that the model has computed.
    """
    if not isinstance(call, StatefulCall) or not call.layout.chunk_inputs:
        return []
    example = _resize_chunk(call.resize_batch(max(call.batch_size, _TRACED_SIZE)), _TRACED_SIZE)
    try:
        result = replay.run_call(modules, None, example)
    except Exception:  # The model takes one position at a time.
        return []
    if example.state_length < _TRACED_SIZE:
        inputs = example.state_inputs | example.layout.get_outputs(result)
        example = _resize_chunk(StatefulCall.from_call(example, call.layout, inputs), _TRACED_SIZE)
    examples: list[Call] = [example, _resize_chunk(example, 1)]
    return examples if all(replay.can_run_call(modules, x) for x in examples) else []


def list_variable_shapes(call: Call) -> list[Shapes]:
    """Return shapes that make the lengths of a stateful `call` dynamic in its trace.

    One has the shortest state. In the other, each input that does not grow is longer, such as an
    encoder's output and the keys that are computed from it.
    """
    if not isinstance(call, StatefulCall):
        return []
    layout = call.layout
    shortest = {name: list(shape) for name, shape in call.named_shapes.items()}
    for name in (*layout.chunk_inputs, *layout.history_inputs):
        shortest[name][1] = 1
    for slot, axis in layout.length_axes.items():
        shortest[call.input_names[slot]][axis] = 0
    outputs = (name for slot, name in call.input_names.items() if slot in layout.output_names)
    growing = {*layout.chunk_inputs, *layout.history_inputs, *outputs}
    constant = {name: x for name, x in call.named_shapes.items() if name not in growing}
    lengths = {shape[1] for shape in constant.values() if len(shape) == 3}
    longer = {
        name: (*shape[:1], *(size + (size in lengths) for size in shape[1:]))
        for name, shape in constant.items()
    }
    return [{name: tuple(x) for name, x in shortest.items()}, call.named_shapes | longer]


def add_state(partition: Partition, call: Call, flow: Dataflow) -> Partition:
    """Describe the state of `call`, and drop the conditions that exclude a length of 0 or 1.

    Attention code tests for those lengths to take shortcuts. The verifier runs the graph there.
    """
    if not isinstance(call, StatefulCall):
        return partition
    layout = call.layout
    input_names = {spec.name for spec in partition.inputs}
    state = State(
        layout.argument,
        layout.digest,
        {
            name: axis
            for slot, axis in layout.length_axes.items()
            if (name := call.input_names[slot]) in input_names
        },
        tuple(name for name in layout.chunk_inputs if name in input_names),
        tuple(name for name in layout.history_inputs if name in input_names),
    )
    result = partition.result_structure.fill_tensors({x.name: x.name for x in partition.outputs})
    output_names = layout.get_outputs(result)
    if None in output_names.values():
        raise LightningTRTError(
            f"`outputs` omits a part of `{layout.argument}`, which the next call needs. Add that "
            "name to `outputs`."
        )
    paths = ((layout.argument, slot) for slot in output_names)
    feeds = dict(zip(output_names.values(), make_unique_names(paths), strict=True))
    conditions = partition.conditions
    if layout.chunk_inputs:
        conditions = _allow_degenerate_sizes(partition, state)
    return replace(
        partition,
        state=state,
        outputs=tuple(replace(x, feeds=feeds.get(x.name)) for x in partition.outputs),
        conditions=conditions,
        macs=_count_upstream_macs(flow) if layout.is_initializer else partition.macs,
    )


def _allow_degenerate_sizes(partition: Partition, state: State) -> tuple[str, ...]:
    dims = {spec.name: spec.dims for spec in partition.inputs}
    chunk_dim = next((dims[name][1] for name in state.chunk_inputs), None)
    history_dims = {dims[name][1] for name in state.history_inputs}
    conditions = []
    for condition in partition.conditions:
        if _DEGENERATE_SIZE_PATTERN.fullmatch(condition):
            continue
        # The exporter derives such a bound from that of the state, for two new positions.
        match = re.fullmatch(r"(\w+) >= (\d+)", condition)
        if match and chunk_dim and match[1] in history_dims:
            condition = f"{match[1]} - {chunk_dim} >= {int(match[2]) - _TRACED_SIZE}"
        conditions.append(condition)
    return tuple(conditions)


def _resize_chunk(call: Call, length: int) -> StatefulCall:
    """Return `call` with `length` new positions."""
    assert isinstance(call, StatefulCall)
    lengths = dict.fromkeys(call.layout.chunk_inputs, length)
    lengths |= dict.fromkeys(call.layout.history_inputs, call.state_length + length)
    return resize_lengths(call, lengths)


def _count_upstream_macs(flow: Dataflow) -> int:
    """Return the multiply-accumulates that the outputs of `flow` depend on."""
    values = set(flow.root.outputs)
    macs = 0
    for op in reversed(flow.ops):
        if not values.isdisjoint(op.outputs):
            values.update(op.inputs)
            macs += op.macs
    return macs
