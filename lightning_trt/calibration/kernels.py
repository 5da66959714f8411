"""Partition a dataflow into the fused kernels that a compiler could generate."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from lightning_trt.capture.dataflow import Dataflow, Op, Value
from lightning_trt.capture.operators import ATTENTION, CONTRACTION_KINDS
from lightning_trt.planning import coupling, rules

_TRANSPOSE_OPS = frozenset({"permute", "transpose"})
_VIEW_OPS = _TRANSPOSE_OPS | {
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "expand"),
    *("getitem", "unbind", "split", "chunk", "select", "cat", "concat", "concatenate"),
}

# An operator, or None for the model's caller, and the index of one of its operands.
Reader = tuple[Op | None, int]


@dataclass(eq=False)
class Kernel:
    """A convolution, a matrix product or an attention, and the operators before the next one."""

    # None for the operators that preprocess the model's inputs.
    core: Op | None
    epilogue: list[Op] = field(default_factory=list)
    # The tensors that other kernels read, each with its readers.
    outputs: dict[Value, list[Reader]] = field(default_factory=dict)
    # The epilogue's inputs from other kernels, such as a skip connection, each with one reader.
    side_inputs: dict[Value, Reader] = field(default_factory=dict)
    # Earlier matrix products that read the same tensor, and could fuse with this one.
    siblings: list[Op] = field(default_factory=list)

    @property
    def is_elementwise(self) -> bool:
        return all(op.name in rules.FUSIBLE_OPS or op.name in _VIEW_OPS for op in self.epilogue)

    @property
    def has_transpose(self) -> bool:
        return any(op.name in _TRANSPOSE_OPS for op in self.epilogue)

    @property
    def macs(self) -> int:
        if self.core is None or self.core.kind != ATTENTION:
            return self.core.macs if self.core else 0
        query, key = self.core.inputs[:2]
        return (count_elements(query) + count_elements(self.core.outputs[0])) * key.shape[-2]


def count_elements(value: Value) -> int:
    return math.prod(value.shape)


def partition_kernels(flow: Dataflow) -> list[Kernel]:
    """Assign each operator of `flow` to the deepest kernel whose output it depends on.

    So a residual add joins the kernel of the longer branch, as the planner assumes.
    """
    kernels = [Kernel(None)]
    depths = [0]  # For each kernel, the largest number of kernels on a path to it.
    producers: dict[Value, int] = {}

    def add_reader(value: Value, reader: Reader) -> None:
        kernels[producers.get(value, 0)].outputs.setdefault(value, []).append(reader)

    for op in flow.ops:
        inputs = [value for value in op.inputs if not value.is_static and value.is_floating]
        if all(value.is_static for value in op.inputs):
            continue
        sources = (producers.get(value, 0) for value in inputs)
        index = max(sources, key=lambda source: (depths[source], source), default=0)
        if is_core := _is_core(op):
            depths.append(depths[index] + 1)
            index = len(kernels)
            kernels.append(Kernel(op))
        else:
            kernels[index].epilogue.append(op)
        for value in (value for value in inputs if producers.get(value, 0) != index):
            for reader in _find_readers(op, value):
                add_reader(value, reader)
                if not is_core:
                    kernels[index].side_inputs.setdefault(value, reader)
        producers.update(dict.fromkeys(op.outputs, index))
    for value in flow.root.outputs:
        add_reader(value, (None, 0))
    kernel_by_core = {kernel.core: kernel for kernel in kernels}
    for siblings in coupling.group_sibling_products(flow.ops):
        for sibling_index, op in enumerate(siblings):
            kernel_by_core[op].siblings = siblings[:sibling_index]
    return kernels


def _find_readers(op: Op, value: Value) -> Iterator[Reader]:
    """Yield `op` as a reader of `value`, or, if `op` commutes with rounding, its own readers."""
    output = op.outputs[0]
    if op.name not in rules.COMMUTING_OPS or not output.consumers:
        yield op, op.operands.index(value) if value in op.operands else -1
        return
    for consumer in output.consumers:
        yield from _find_readers(consumer, output)


def _is_core(op: Op) -> bool:
    has_weights = op.weight is not None or op.unquantized_work is not None
    return has_weights or op.kind == ATTENTION or op.kind in CONTRACTION_KINDS
