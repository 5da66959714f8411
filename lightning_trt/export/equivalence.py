"""Test whether two calls of a module compute the same function.

Equal results on one sample do not prove that: a clamp may have no effect on the sample. So each
output is also identified by a hash of the operators that compute it.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import compress

from torch import Tensor

from lightning_trt.artifact.trees import KeyPath, Structure
from lightning_trt.capture.calls import Call
from lightning_trt.capture.dataflow import Dataflow, Value
from lightning_trt.capture.modules import Modules
from lightning_trt.capture.structure import flatten_value, is_allclose
from lightning_trt.capture.tracer import run_traced_call


@dataclass(frozen=True)
class RunResult:
    """The result of one call in float."""

    structure: Structure
    # By key path in the result: the tensor, and the hash of its computation.
    outputs: dict[KeyPath, tuple[Tensor, int]]

    def select_outputs(self, exported: Structure) -> RunResult:
        """Keep only the outputs that `exported`, a partition's result, contains."""
        is_exported = self.structure.iterate_tensor_mask(exported)
        return RunResult(self.structure, dict(compress(self.outputs.items(), is_exported)))

    def is_subset_of(self, other: RunResult) -> bool:
        """Whether `other` has each of these outputs, with the same value and hash."""
        return all(is_allclose(x, other.outputs.get(path)) for path, x in self.outputs.items())


def record_run(modules: Modules, call: Call) -> RunResult:
    flow, result = run_traced_call(modules, call)
    tensors, structure = flatten_value(result)
    outputs = zip(tensors, _hash_outputs(flow), strict=True)
    return RunResult(structure, dict(zip(structure.iterate_tensor_paths(), outputs, strict=True)))


def _hash_outputs(flow: Dataflow) -> list[int]:
    hashes: dict[Value, int] = {}

    def get_hash(value: Value) -> int:
        return hashes.get(value) or hash(value.shape)

    for op in flow.ops:
        key = op.name, op.frame.path, repr(op.constant_arguments), *map(get_hash, op.inputs)
        hashes.update({value: hash((key, index)) for index, value in enumerate(op.outputs)})
    return list(map(get_hash, flow.root.outputs))
