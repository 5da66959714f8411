"""Match the arguments of a call against those that a partition was exported with."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any

from lightning_trt import opaque
from lightning_trt.artifact import arrays, trees
from lightning_trt.artifact.arrays import Tensor
from lightning_trt.artifact.manifest import Input, Partition
from lightning_trt.artifact.trees import Structure

Items = Mapping[Any, Any]
# Format 1 stores the text of an opaque value, and later formats store its digest.
_ENCODERS = (opaque.compute_digest, opaque.format_value)


class ArgumentMismatchError(Exception):
    """The reason why a partition rejects a call."""


def bind_argument_names(partition: Partition, args: Sequence[Any], kwargs: Items) -> dict[str, Any]:
    """Return a call's arguments by parameter name, as `forward` binds them."""
    names = list(partition.signature.positional if partition.signature else partition.arguments)
    if len(args) > len(names):
        raise ArgumentMismatchError(f"positional arguments are {names}, but {len(args)} were given")
    positional = dict(zip(names, args, strict=False))
    if repeated := sorted(positional.keys() & kwargs.keys()):
        raise ArgumentMismatchError(f"{repeated[0]} was given both by position and by name")
    return positional | dict(kwargs)


class Binding:
    """A call's tensors by input name. Raises `ArgumentMismatchError` if the arguments differ.

    An argument that the call or the export omitted has the default of `forward`.
    """

    def __init__(self, partition: Partition, args: Sequence[Any], kwargs: Items) -> None:
        self.tensors: dict[str, Tensor] = {}
        # The number of exported values that the call omitted, other than defaults and unread ones.
        self.omitted_count = 0
        # The omitted constants that took the exported value, since `partition.signature` is None.
        self.assumed_constants: list[str] = []
        self._required_names = {spec.name for spec in partition.inputs}
        self._required_names.update(partition.result_structure.tensor_names)
        self._number_inputs = {spec.name: spec for spec in partition.inputs if spec.number_types}
        # The Python numbers that the call has for those inputs.
        self._numbers: dict[str, float] = {}
        self._has_signature = partition.signature is not None
        defaults = partition.signature.default_structures if partition.signature else {}
        arguments = bind_argument_names(partition, args, kwargs)
        expected = {name: tree for name, tree in defaults.items() if name in arguments}
        exported = partition.argument_structure.items
        expected |= exported
        for name, tree in exported.items():
            if name in defaults and name not in arguments:
                self._match_default(tree, defaults[name], name)
                del expected[name]
        self._match_items(expected, arguments, None)
        for name, value in self._numbers.items():
            like = next(filter(arrays.is_torch, self.tensors.values()), None)
            self.tensors[name] = arrays.create_scalar(value, self._number_inputs[name].dtype, like)

    def _match_default(self, tree: Structure, default: Structure, name: str) -> None:
        """Raise unless the `default` of the omitted argument `name` matches its exported `tree`."""
        if tree == default:
            return
        has_numbers = not self._number_inputs.keys().isdisjoint(tree.tensor_names)
        if tree.kind != "constant" and not tree.has_constants and not has_numbers:
            self._record_omission(tree, name)
            return
        try:
            self._match_value(tree, default.fill_tensors({}, keep_digests=True), name)
        except ArgumentMismatchError as mismatch:
            message = f"{name} is omitted and so has its default, but {mismatch}"
            raise ArgumentMismatchError(message) from None

    def _record_omission(self, tree: Structure, path: str) -> None:
        """Raise unless the graph is also correct without the value at `path`."""
        is_used = not self._required_names.isdisjoint(tree.tensor_names)
        has_constants = tree.has_constants
        if is_used or tree.is_required or (has_constants and self._has_signature):
            raise ArgumentMismatchError(f"{path} is missing")
        if has_constants:
            self.assumed_constants.append(path)
        if tree.kind != "ignored":
            self.omitted_count += 1

    def _match_value(self, tree: Structure, value: Any, path: str) -> None:
        if tree.kind == "tensor":
            self._match_tensor(tree, value, path)
        elif tree.kind == "sequence":
            if dataclasses.is_dataclass(value):
                value = list(_to_mapping(value, path).values())
            if not isinstance(value, list | tuple) or len(value) != len(tree.children):
                raise _make_mismatch(f"{path} must hold {len(tree.children)} items, not", value)
            for index, (child, item) in enumerate(zip(tree.children, value, strict=True)):
                self._match_value(child, item, f"{path}[{index}]")
        elif tree.kind == "mapping":
            self._match_items(tree.items, _to_mapping(value, path), path)
        elif isinstance(tree.value, opaque.Digest):
            if all(tree.value != encode(value) for encode in _ENCODERS):
                raise _make_mismatch(f"{path} was exported with another value than", value)
        elif tree.kind == "constant" and not _is_equal(tree.value, value):
            raise _make_mismatch(f"{path} was exported as {tree.value!r}, not", value)

    def _match_tensor(self, tree: Structure, value: Any, path: str) -> None:
        name = tree.value
        if name in self._number_inputs and (isinstance(value, Real) or not arrays.is_tensor(value)):
            self._match_number(self._number_inputs[name], value, path)
        elif not arrays.is_tensor(value):
            if name in self._required_names or tree.is_required:
                raise _make_mismatch(f"{path} must be a torch tensor or an array, not", value)
        elif name not in self._required_names:
            self.tensors[name] = value
        elif self.tensors.setdefault(name, value) is not value:
            # The graph has one input for both, as for the query and key of self-attention.
            raise ArgumentMismatchError(f"{path} must be the same object as {name}, as at export")

    def _match_number(self, spec: Input, value: Any, path: str) -> None:
        number_type = int if isinstance(value, Integral) else float
        is_number = isinstance(value, Real) and not isinstance(value, bool)
        if not is_number or number_type.__name__ not in spec.number_types:
            expected = " or ".join(spec.number_types)
            raise _make_mismatch(f"{path} must be a Python {expected}, not", value)
        self._numbers[spec.name] = number_type(value)

    def _match_items(
        self, expected: Mapping[Any, Structure], actual: Items, path: str | None
    ) -> None:
        # JSON stores a key such as an enum member as its text.
        actual = {key if key in expected else str(key): item for key, item in actual.items()}
        for key in (*(key for key in actual if key not in expected), *expected):
            item_path = str(key) if path is None else f"{path}[{key!r}]"
            if key not in expected:
                raise ArgumentMismatchError(f"{item_path} was not exported, only {list(expected)}")
            if key in actual:
                self._match_value(expected[key], actual[key], item_path)
            else:
                self._record_omission(expected[key], item_path)


def _to_mapping(value: Any, path: str) -> Items:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return value._asdict()
    if arrays.is_tensor(value) or (attributes := trees.get_attributes(value)) is None:
        raise _make_mismatch(f"{path} must be a dict, not", value)
    return attributes


def _is_equal(constant: Any, value: Any) -> bool:
    if isinstance(value, tuple):  # JSON stores a tuple as a list.
        value = list(value)
    if arrays.is_device_array(value) or (arrays.is_tensor(value) and value.ndim):
        return False
    return bool((constant != constant and value != value) or constant == value)  # NaN equals NaN.


def _make_mismatch(prefix: str, value: Any) -> ArgumentMismatchError:
    """Return an error whose message is `prefix` and a short description of `value`."""
    if isinstance(value, opaque.Digest):
        return ArgumentMismatchError(f"{prefix} that default")
    if value is None or isinstance(value, int | float | str):
        return ArgumentMismatchError(f"{prefix} {value!r}")
    length = f" of {len(value)}" if isinstance(value, list | tuple) else ""
    return ArgumentMismatchError(f"{prefix} a {type(value).__name__}{length}")
