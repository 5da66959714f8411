"""The dataflow graph of a traced call: which module ran which operator on which tensors."""

from __future__ import annotations

import math
from collections.abc import Container, Iterator
from dataclasses import dataclass, field

from lightning_trt.capture.affine_steps import AffineStep
from lightning_trt.capture.operators import UNCOUNTED, WEIGHTED_LAYOUTS

RECURRENT_OPERATORS = ("lstm", "gru", "rnn_tanh", "rnn_relu")


@dataclass(eq=False)
class Value:
    """One version of a tensor. An in-place write creates a new `Value`."""

    shape: tuple[int, ...]
    is_floating: bool
    # Whether the value is independent of the input, as weights are.
    is_static: bool
    producer: Op | None = None
    consumers: list[Op] = field(default_factory=list)
    is_overwritten: bool = False
    # Whether the value is a parameter, or is computed from one.
    is_learned: bool = False


@dataclass(eq=False)
class Op:
    """One call of a torch function."""

    name: str
    frame: Frame
    sequence_number: int
    inputs: list[Value]
    # The positional arguments, with None for those that are not tensors.
    operands: list[Value | None]
    outputs: list[Value] = field(default_factory=list)
    # For a product that equals a linear layer: the data operand's index, the 2-D weight, the MACs.
    linear_form: tuple[int, Value, int] | None = None
    # For weighted work that is never quantized: its key in `UNQUANTIZED_WORK_REASONS`, its MACs.
    unquantized_work: tuple[str, int] | None = None
    # The kind of quantization point, and the number of earlier calls of that kind in `frame`.
    kind: str | None = None
    kind_index: int = 0
    # Whether the operator ran in a checkpointed function that is not a module.
    is_recomputed: bool = False
    # The arguments that are not tensors, such as axes, sizes and scalars.
    constant_arguments: list[object] = field(default_factory=list)
    # Set if the operator applies a constant affine map to its data. It holds no tensors.
    affine_step: AffineStep | None = None
    # For a layer that `merge_adapters` has merged: the innermost call that runs all its branches.
    merge_scope: Frame | None = None

    @property
    def key(self) -> tuple[str, str | None, int]:
        return self.frame.path, self.kind, self.kind_index

    @property
    def weight(self) -> Value | None:
        """The weight, if this operator applies one to input-dependent data."""
        if self.linear_form is not None:
            return self.linear_form[1]
        if self.kind not in WEIGHTED_LAYOUTS or self.kind == "product":
            return None
        data = self.operands[self.data_index]
        weight = self.operands[WEIGHTED_LAYOUTS[self.kind].weight_index]
        if data is None or weight is None or data.is_static or not weight.is_floating:
            return None
        # A product of two activations, as in attention, has no weight.
        is_matrix = weight.is_static and len(weight.shape) == 2
        return weight if is_matrix or self.kind.startswith("conv") else None

    @property
    def data_index(self) -> int:
        """The index of the operand that the weight is applied to."""
        if self.linear_form:
            return self.linear_form[0]
        return WEIGHTED_LAYOUTS[self.kind or ""].input_index

    @property
    def macs(self) -> int:
        """The multiply-accumulates of a weighted operator, and 0 for any other."""
        if (work := self.linear_form or self.unquantized_work) is not None:
            return work[-1]
        if (weight := self.weight) is None or self.kind is None:
            return 0
        axis = WEIGHTED_LAYOUTS[self.kind].output_axis
        element_count = math.prod((self.inputs if axis is None else self.outputs)[0].shape)
        return element_count * math.prod(weight.shape) // (weight.shape[axis or 0] or 1)


@dataclass(eq=False)
class Frame:
    """One call of a module, which ran the operators `Dataflow.ops[start:end]`."""

    path: str
    start: int
    end: int = 0
    # The positional arguments and the result, with None for those that are not tensors.
    args: list[Value | None] = field(default_factory=list)
    result: Value | None = None
    # All tensors in the arguments and in the result, including nested ones.
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    children: list[Frame] = field(default_factory=list)
    kind_counts: dict[str, int] = field(default_factory=dict)
    # Whether the module uses weights in code that no torch function mode intercepts.
    has_untraced_work: bool = False

    def walk_frames(self) -> Iterator[Frame]:
        """Yield this frame and its descendants in pre-order."""
        yield self
        for child in self.children:
            yield from child.walk_frames()


@dataclass(eq=False)
class Dataflow:
    """The frames and operators of an outermost module call."""

    root: Frame
    ops: list[Op] = field(default_factory=list)

    @property
    def macs(self) -> int:
        return sum(op.macs for op in self.ops)

    def count_macs_inside(self, paths: Container[str]) -> int:
        """Return the multiply-accumulates inside the calls of the modules at `paths`."""
        frames = (frame for frame in self.root.walk_frames() if frame.path in paths)
        indices = {index for frame in frames for index in range(frame.start, frame.end)}
        return sum(self.ops[index].macs for index in indices)

    @property
    def uncounted_modules(self) -> list[str]:
        """The paths of the modules with weighted work that `macs` omits."""
        traced = (op.frame.path for op in self.ops if op.unquantized_work == (UNCOUNTED, 0))
        untraced = (frame.path for frame in self.root.walk_frames() if frame.has_untraced_work)
        return list(dict.fromkeys([*traced, *untraced]))

    @property
    def has_weights(self) -> bool:
        return any(op.weight is not None or op.name in RECURRENT_OPERATORS for op in self.ops)

    def find_downstream(self, *sources: Value) -> tuple[list[Op], set[Value]]:
        """Return the operators and the values that depend on `sources`."""
        ops = []
        values = set(sources)
        for op in self.ops:
            if not values.isdisjoint(op.inputs):
                ops.append(op)
                values.update(op.outputs)
        return ops, values
