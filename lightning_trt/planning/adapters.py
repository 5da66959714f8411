"""Find the sums of linear branches in a dataflow, as in LoRA, and replace each with one layer.

The largest layer that is a branch by itself is the *base*, and the other branches are its
*adapters*. `simulation/merging.py` merges their weights whenever the model runs.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from itertools import accumulate

from lightning_trt.capture.affine_steps import IDENTITY_KINDS, AffineStep, can_merge_branch
from lightning_trt.capture.dataflow import Dataflow, Frame, Op, Value

# Bounds the search from each add. DoRA doubles the count with each active adapter.
_MAX_BRANCH_COUNT = 64

# The operators from the tensor that the branches share to their sum.
_Branch = list[Op]


def merge_adapters(flow: Dataflow, excluded: Container[str] = ()) -> None:
    """Make each base layer of `flow` compute its whole sum, and remove its adapters' operators.

    An adapter in one of the `excluded` modules stays separate, unless the base is in one too.
    """
    removed: set[Op] = set()
    for op in reversed(flow.ops):  # The last add of several is the complete sum.
        if op in removed or _get_step_kind(op) != "sum" or not (match := _match_branches(op)):
            continue
        base, branches = match
        layers = (x for branch in branches for x in branch if _get_step_kind(x) == "layer")
        if base.frame.path in excluded or not any(x.frame.path in excluded for x in layers):
            removed |= _replace_sum(flow, op, base, branches)
    if removed:
        _remove_operators(flow, removed)


def is_merged_layer(frame: Frame) -> bool:
    """Whether the module call `frame` returns the sum of a base layer and its adapters."""
    if frame.result is None or (op := _skip_identities(frame.result)[0].producer) is None:
        return False
    return op.merge_scope is frame and _skip_identities(_get_data(op))[0] in frame.inputs


def _get_step_kind(op: Op | None) -> str | None:
    return op.affine_step.kind if op and op.affine_step else None


def _get_steps(ops: Sequence[Op]) -> list[AffineStep]:
    return [op.affine_step for op in ops if op.affine_step]


def _get_data(op: Op) -> Value:
    assert op.affine_step is not None
    value = op.operands[op.affine_step.data_index]
    assert value is not None
    return value


def _skip_identities(value: Value) -> tuple[Value, _Branch]:
    """Return the value of which `value` is a cast or a reshape, and the operators in between."""
    ops: _Branch = []
    while (op := value.producer) is not None and _get_step_kind(op) in IDENTITY_KINDS:
        ops.insert(0, op)
        value = _get_data(op)
    return value, ops


def _match_branches(total: Op) -> tuple[Op, list[_Branch]] | None:
    """Return the base layer and all branches of the sum `total`, or None if it is not a layer."""
    if not (tails := _list_tails(total)):
        return None
    candidates = dict.fromkeys(tail[0] for tail in tails)
    for base in sorted(candidates, key=lambda op: (-op.macs, op.sequence_number)):
        if base.affine_step is None or base.weight is None or base.linear_form is not None:
            continue
        source = _skip_identities(_get_data(base))[0]
        branches = [_extend_branch(tail, source) for tail in tails]
        if len(candidates) > 1 and all(
            can_merge_branch(base.affine_step, _get_steps(branch)) for branch in branches
        ):
            return base, branches
    return None


def _list_tails(total: Op) -> list[_Branch]:
    """Return each summand's operators from its last layer to `total`, if all have a layer."""
    tails: list[_Branch] = []
    pending = [[total]]
    while pending:
        tail = pending.pop()
        op = tail[0]
        if (kind := _get_step_kind(op)) == "layer":
            tails.append(tail)
            continue
        if kind is None or len(tails) + len(pending) > _MAX_BRANCH_COUNT:
            return []
        for value in op.operands[:2] if kind == "sum" else [_get_data(op)]:
            is_broadcast = kind == "sum" and value and value.shape != op.outputs[0].shape
            if value is None or value.producer is None or is_broadcast:
                return []
            pending.append([value.producer, *tail])
    return tails


def _extend_branch(tail: _Branch, source: Value) -> _Branch:
    """Return `tail` with its operators back to `source`, or none if it has another input."""
    branch = list(tail)
    while (value := _get_data(branch[0])) is not source:
        if value.producer is None or _get_step_kind(value.producer) in (None, "sum"):
            return []
        branch.insert(0, value.producer)
    return branch


def _replace_sum(flow: Dataflow, total: Op, base: Op, branches: list[_Branch]) -> set[Op]:
    """Connect the output of `total` to `base`, and return the operators that become unused."""
    ops = {op for branch in branches for op in branch}
    unused = {total}
    for op in sorted(ops - {total}, key=lambda op: -op.sequence_number):
        readers = op.outputs[0].consumers
        is_read_elsewhere = base in readers or not unused.issuperset(readers)
        if not is_read_elsewhere and op.outputs[0] not in flow.root.outputs:
            unused.add(op)
    # Only the casts, reshapes and dropouts of the shared input may have other readers.
    if any(_get_step_kind(op) == "layer" for op in ops - unused):
        return set()
    base.merge_scope = _find_common_frame(flow.root, [op.sequence_number for op in ops])
    base.outputs = total.outputs
    base.outputs[0].producer = base
    return unused - {base}


def _find_common_frame(root: Frame, indices: list[int]) -> Frame:
    """Return the innermost module call that runs all the operators at `indices`."""

    def iterate_enclosing(frame: Frame) -> Iterator[Frame]:
        return (x for x in frame.children if x.start <= min(indices) and max(indices) < x.end)

    while (child := next(iterate_enclosing(root), None)) is not None:
        root = child
    return root


def _remove_operators(flow: Dataflow, removed: set[Op]) -> None:
    for value in {value for op in removed for value in op.inputs}:
        value.consumers = [op for op in value.consumers if op not in removed]
    new_indices = [0, *accumulate(op not in removed for op in flow.ops)]
    for frame in flow.root.walk_frames():
        frame.start = new_indices[frame.start]
        frame.end = new_indices[frame.end]
    flow.ops = [op for op in flow.ops if op not in removed]
    for index, op in enumerate(flow.ops):
        op.sequence_number = index
