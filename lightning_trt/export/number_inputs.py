"""Turn each Python number that varies between calls, and only enters arithmetic, into an input."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

import torch

from lightning_trt.artifact.manifest import Partition
from lightning_trt.artifact.trees import KeyPath, Structure
from lightning_trt.capture.batch_axes import is_close_in_norm
from lightning_trt.capture.call_log import CallLog
from lightning_trt.capture.calls import Call
from lightning_trt.capture.dataflow import Dataflow, Op
from lightning_trt.capture.modules import Modules
from lightning_trt.capture.patching import Patches
from lightning_trt.capture.replica import open_replica
from lightning_trt.capture.structure import flatten_value, is_allclose
from lightning_trt.capture.tracer import Tracer
from lightning_trt.export.omission import replace_arguments
from lightning_trt.export.traced_numbers import NumberMode, is_traced_number, patch_number_functions
from lightning_trt.planning.adapters import merge_adapters
from lightning_trt.simulation import replay

Numbers = dict[KeyPath, int | float]
# A module's path, and the key path of one of its arguments.
_ArgumentKey = tuple[str, KeyPath]


class NumberInputs:
    """Tracks which numbers vary, in `call_log` and in the observed calls, and converts them."""

    def __init__(self, modules: Modules, call_log: CallLog) -> None:
        self._modules = modules
        self._call_log = call_log
        self._first_values: dict[_ArgumentKey, Any] = {}
        self._varying: set[_ArgumentKey] = set()
        # The arguments that have been a float in some call.
        self._floating: set[_ArgumentKey] = set()
        # By `_get_branch_key` and key path: the type of the input, or None for a constant.
        self._input_types: dict[Any, dict[KeyPath, type | None]] = {}

    def observe_call(self, call: Call) -> None:
        for path in find_numbers(call):
            key = call.path, path
            value = call.structure.get_child(path).value
            values = [value]
            if key not in self._first_values:
                # A checkpoint has a sentinel for a value that differed in every call.
                values += self._call_log.list_constants(call, path)
            first_value = self._first_values.setdefault(key, value)
            if any(x is not None and (not _is_number(x) or x != first_value) for x in values):
                self._varying.add(key)
            if any(_is_number(x) and not isinstance(x, Integral) for x in values):
                self._floating.add(key)

    def observe_partitions(self, partitions: Iterable[Partition]) -> None:
        """Treat the number inputs of earlier `partitions` as varying."""
        for partition in partitions:
            self._varying.update((partition.module, path) for path in list_number_paths(partition))

    def convert_call(self, call: Call) -> Call:
        """Return `call` with a scalar tensor for each number that is an input."""
        self.observe_call(call)
        numbers = {p: x for p, x in find_numbers(call).items() if (call.path, p) in self._varying}
        if not numbers:
            return call
        types = self._input_types.setdefault(_get_branch_key(call), {})
        inputs = {}
        for path, value in numbers.items():
            if path not in types:
                types[path] = self._find_input_type(call, path, value)
            if (input_type := types[path]) is not None:
                inputs[path] = float(value) if input_type is float else value
        return _replace_with_tensors(call, inputs) if inputs else call

    def keep_constants(self, calls: Iterable[Call]) -> None:
        """Stop converting the numbers of calls like the converted `calls`, which do not export."""
        for call in (x for x in calls if x.number_paths):
            types = self._input_types.setdefault(_get_branch_key(call.restore_numbers()), {})
            types.update(dict.fromkeys(call.number_paths))

    def restore_first_values(self, call: Call, partition: Partition) -> Call | None:
        """Return the converted `call` with a number's first value where `partition` has no input.

        Until a second value was seen, that call was exported with constants. Returns None if
        `partition` has all the inputs, or if the inputs of `call` do not accept those values.
        """
        original = call.restore_numbers()
        numbers = find_numbers(original)
        inputs = {p: numbers[p] for p in list_number_paths(partition) if p in call.number_paths}
        constants = {
            p: self._first_values[call.path, p] for p in call.number_paths if p not in inputs
        }
        types = self._input_types.get(_get_branch_key(original), {})
        if not constants or not all(
            types.get(path) is float or isinstance(x, Integral) == isinstance(numbers[path], int)
            for path, x in constants.items()
        ):
            return None
        return _replace_with_tensors(original.replace_constants(constants), inputs)

    def _find_input_type(self, call: Call, path: KeyPath, value: int | float) -> type | None:
        """Return `float` if one float input also serves ints, `Real` if each keeps its type."""
        if not _is_arithmetic(self._modules, _replace_with_tensors(call, {path: value})):
            return None
        is_floating = (call.path, path) in self._floating
        return float if is_floating and _accepts_int(self._modules, call, path) else Real


def find_numbers(call: Call) -> Numbers:
    """Return the arguments of `call` that are a number, other than flags and items of a list."""
    return {
        path: int(leaf.value) if isinstance(leaf.value, Integral) else float(leaf.value)
        for path, leaf in call.structure.iterate_constant_subtrees()
        if leaf.kind == "constant" and _is_number(leaf.value)
    }


def list_number_paths(partition: Partition) -> tuple[KeyPath, ...]:
    """Return the key paths of the arguments that `partition` takes as number inputs."""
    names = {spec.name for spec in partition.inputs if spec.number_types}
    leaves = partition.argument_structure.iterate_leaves()
    return tuple(path for path, leaf in leaves if leaf.kind == "tensor" and leaf.value in names)


def describe_numbers(modules: Modules, partition: Partition, call: Call) -> Partition:
    """Return `partition` with the Python types that each number input of `call` accepts."""
    original = call.restore_numbers()
    types: dict[str, tuple[str, ...]] = {}
    for name, path in call.number_paths_by_name.items():
        if not call.named_tensors[name].is_floating_point():
            types[name] = ("int",)
        else:
            types[name] = ("float", "int") if _accepts_int(modules, original, path) else ("float",)
    inputs = (replace(spec, number_types=types.get(spec.name, ())) for spec in partition.inputs)
    return replace(partition, inputs=tuple(inputs))


def _is_number(value: Any) -> bool:
    """Whether `value` is a Python or NumPy number. A flag or an enum member selects a branch."""
    return isinstance(value, Real) and (type(value) in (int, float) or hasattr(value, "dtype"))


def _get_branch_key(call: Call) -> Any:
    """Return the tensor signature and the flags of `call`, which select the code that runs."""
    leaves = call.structure.iterate_constant_subtrees()
    flags = tuple((path, leaf.value) for path, leaf in leaves if type(leaf.value) is bool)
    return call.tensor_signature, flags


def _replace_with_tensors(call: Call, numbers: Mapping[KeyPath, int | float]) -> Call:
    tensors = dict(zip(call.structure.iterate_tensor_paths(), call.tensors, strict=True))
    device = next((x.device for x in call.tensors if not x.is_cpu), "cpu")
    for path, value in numbers.items():
        dtype = torch.int64 if isinstance(value, int) else torch.float64
        tensors[path] = torch.full((), value, dtype=dtype, device=device)
    structure = call.structure.replace_subtrees(dict.fromkeys(numbers, Structure("tensor")))
    arguments = structure.rebuild_value(tensors[path] for path in structure.iterate_tensor_paths())
    call = replace_arguments(call, arguments, call.positional_count)
    return replace(call, number_paths=tuple(numbers))


def _is_arithmetic(modules: Modules, call: Call) -> bool:
    """Whether the model computes tensors from the numbers of `call`, and needs them for no more."""
    try:
        with open_replica(modules, call) as replica, patch_number_functions(replica, call):
            expected = replica.run_call(call)
            tracer = Tracer(replica.modules.get_subtrees(call.path), Patches())
            actual = NumberMode().run_call(replica.prepare_call(call), replica.module)
    except Exception:
        return False
    flow = tracer.flows[0]
    readers = [op for op in flow.ops if any(map(is_traced_number, op.constant_arguments))]
    return (
        bool(readers) and not _changes_weights(flow, readers) and _is_same_result(actual, expected)
    )


def _changes_weights(flow: Dataflow, readers: list[Op]) -> bool:
    """Whether a weight or bias that the file stores depends on the number that `readers` take."""
    dependents = flow.find_downstream(*(value for op in readers for value in op.outputs))[1]
    # To the planner, the number and the tensors that are computed from it alone are constants.
    constants = {value for value in dependents if value.is_static}
    users = [*readers, *(op for value in constants for op in value.consumers)]
    merge_adapters(flow)
    remaining = set(flow.ops)
    return any(op not in remaining or op.weight is not None or _is_merged(op) for op in users)


def _is_merged(op: Op | None) -> bool:
    """Whether `op` is an affine step after the sum of a layer and its adapters, and so joins it."""
    if op is None or op.merge_scope is not None:
        return op is not None
    if op.affine_step is None or op.affine_step.kind == "layer":
        return False
    return any(_is_merged(value.producer) for value in op.inputs if not value.is_static)


def _is_same_result(actual: Any, expected: Any) -> bool:
    """Whether two results are equal, up to the rounding of a number's arithmetic to FP32."""
    tensors, structure = flatten_value(actual)
    expected_tensors, expected_structure = flatten_value(expected)
    return structure == expected_structure and all(
        x.dtype == y.dtype and is_close_in_norm(x, y)
        for x, y in zip(tensors, expected_tensors, strict=True)
    )


def _accepts_int(modules: Modules, call: Call, path: KeyPath) -> bool:
    """Whether the model treats an int at `path` as it treats the equal float."""
    value = round(find_numbers(call)[path]) or 1
    try:
        calls = (call.replace_constants({path: x}) for x in (value, float(value)))
        return is_allclose(*(replay.run_call(modules, None, x) for x in calls))
    except Exception:
        return False
