"""Move quantizers to module boundaries.

There a tensor is quantized once for all its readers, with no function mode, and again whenever
activation checkpointing recomputes the module. In eval mode, the move does not change any value.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from lightning_trt.capture.dataflow import Dataflow, Frame, Op, Value
from lightning_trt.planning.plan import Boundary

# An operator and the index of one of its operands.
Use = tuple[Op, int]


def find_boundaries(
    flows: Sequence[Dataflow],
    training_flows: Sequence[Dataflow],
    group_by_use: Mapping[Use, str],
    relu_paths: set[str],
) -> tuple[tuple[Boundary, ...], set[Use]]:
    """Return the boundaries that save work, and the uses that they quantize."""
    frames = _group_frames(flows)
    training_frames = _group_frames(training_flows)
    model_outputs = {value for flow in flows for value in flow.root.outputs}
    # In order of preference: outputs of fusible ReLUs, arguments, other outputs.
    candidates: list[tuple[str, int | None]] = [(p, None) for p in frames if p in relu_paths]
    candidates += [(path, i) for path, calls in frames.items() for i in range(len(calls[0].args))]
    candidates += [(path, None) for path in frames if path not in relu_paths]
    boundaries: list[Boundary] = []
    covered_uses: set[Use] = set()
    for path, argument in candidates:
        uses_by_call = [_find_uses(frame, argument, model_outputs) for frame in frames[path]]
        uses = {use for call in uses_by_call for use in call}
        groups = {group_by_use.get(use) for use in uses}
        if not all(uses_by_call) or len(groups) != 1 or uses & covered_uses:
            continue
        values = [_get_value(frame, argument) for frame in training_frames.get(path, [])]
        if any(value is None or value.is_overwritten for value in values):
            continue
        if argument is None and values and len(values) != len(uses_by_call):
            continue  # A training step makes other calls of the module.
        fuses_relu = argument is None and path in relu_paths
        if fuses_relu and not all(_is_read_only_by(uses, x, training_flows) for x in values):
            continue
        # A single layer quantizes its input at the same cost as a boundary.
        saves_work = any(len(call) > 1 or call[0][0].weight is None for call in uses_by_call)
        if (group := groups.pop()) is not None and (saves_work or fuses_relu):
            boundaries.append(Boundary(path, argument, group, fuses_relu))
            covered_uses |= uses
    return tuple(boundaries), covered_uses


def _is_read_only_by(uses: set[Use], value: Value | None, flows: Sequence[Dataflow]) -> bool:
    """Return whether only the operators of `uses` read `value`, which belongs to `flows`."""
    if value is None or any(value in flow.root.outputs for flow in flows):
        return False
    return {op.key for op in value.consumers} <= {op.key for op, _ in uses}


def _group_frames(flows: Sequence[Dataflow]) -> dict[str, list[Frame]]:
    frames = defaultdict(list)
    for frame in (frame for flow in flows for frame in flow.root.walk_frames()):
        frames[frame.path].append(frame)
    return frames


def _get_value(frame: Frame, argument: int | None) -> Value | None:
    if argument is None:
        return frame.result
    return frame.args[argument] if argument < len(frame.args) else None


def _find_uses(frame: Frame, argument: int | None, model_outputs: set[Value]) -> list[Use]:
    """Return the uses that would read the quantized tensor, or none if the tensor could escape."""
    value = _get_value(frame, argument)
    if value is None or value.is_overwritten:
        return []
    if argument is None:
        # The caller may still read an input tensor through its own reference.
        if value in model_outputs or value in frame.inputs:
            return []
        ops = [op for op in value.consumers if op.sequence_number >= frame.end]
    else:
        if value in frame.outputs or frame.inputs.count(value) > 1:
            return []
        ops = [op for op in value.consumers if frame.start <= op.sequence_number < frame.end]
    indices = ([i for i, x in enumerate(op.operands) if x is value] or [-1] for op in ops)
    return [(op, i) for op, op_indices in zip(ops, indices, strict=True) for i in op_indices]
