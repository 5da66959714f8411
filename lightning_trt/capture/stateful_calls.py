"""A call that mutates one argument, its state, expressed as a function of tensors.

The state argument becomes a dict of tensors, and the result gains a dict of those that changed. An
integer that changes, such as a token count, is passed as the size of axis 1 of a tensor, since the
model may compute shapes from it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from lightning_trt import opaque
from lightning_trt.artifact import trees
from lightning_trt.artifact.trees import KeyPath
from lightning_trt.capture import state_trees
from lightning_trt.capture.calls import Call, make_unique_names
from lightning_trt.capture.state_trees import PLACEMENT_TYPES, StateTree
from lightning_trt.capture.structure import classify_leaf
from lightning_trt.errors import LightningTRTError


@dataclass(frozen=True)
class Slot:
    """The node of a tensor or a counter in a layout. Equal counters share a `name`."""

    name: str
    is_counter: bool = False


@dataclass(frozen=True, eq=False)
class StateLayout:
    """The state's tree before and after a call, with a `Slot` for each tensor and counter."""

    argument: str
    before: StateTree
    # None for a recorded call, whose result is only measured.
    after: StateTree | None = None
    # The slots that the call assigns, and those among them that it writes in place.
    output_names: tuple[str, ...] = ()
    in_place_names: tuple[str, ...] = ()
    # The paths of the state in the module's result. If there are none, the result becomes a pair.
    result_paths: tuple[KeyPath, ...] = ()
    # Whether the result is the outputs alone, which the first step then takes as its state.
    is_initializer: bool = False
    # By slot, the axis that grows with each call.
    length_axes: Mapping[str, int] = field(default_factory=dict)
    # The other inputs whose axis 1 has the length that a call adds, or that the state then has.
    chunk_inputs: tuple[str, ...] = ()
    history_inputs: tuple[str, ...] = ()

    @cached_property
    def digest(self) -> str:
        """A hash of the classes and constants of the state, which a graph is specific to."""
        nodes = [
            [item for item in tree.items() if not isinstance(item[1], PLACEMENT_TYPES)]
            for tree in (self.before, self.after or {})
        ]
        return opaque.compute_digest(repr((self.argument, nodes, self.output_names)))

    @cached_property
    def input_names(self) -> list[str]:
        return list(dict.fromkeys(x.name for x in self.before.values() if isinstance(x, Slot)))

    def read_inputs(self, tree: StateTree, like: Tensor) -> dict[str, Tensor] | None:
        """Return the slots of `tree` by name, or None if it does not have this layout."""
        return _read_slots(self.before, tree, like)

    def read_outputs(self, tree: StateTree, like: Tensor) -> dict[str, Tensor] | None:
        """Like `read_inputs`, for the tree after the call."""
        return _read_slots(self.after or {}, tree, like)

    def get_outputs(self, result: Any) -> dict[str, Any]:
        """Return the assigned slots in the `result` of a stateful call."""
        if self.is_initializer:
            return dict(result)
        return dict(_get_item(result, self.result_paths[0]) if self.result_paths else result[1])

    def write_outputs(self, result: Any, inputs: Mapping[str, Tensor], state: Any) -> Any:
        """Update `state` from the `result` of a stateful call, and return the module's result."""
        assert self.after is not None
        outputs = self.get_outputs(result)
        dicts = [_get_item(result, path) for path in self.result_paths]
        result = replace_objects(result, dicts, state) if dicts else result[0]
        for name in self.in_place_names:
            outputs[name] = inputs[name].copy_(outputs[name])
        state_trees.write_state(_fill_slots(self.after, {**inputs, **outputs}), state)
        return result


@dataclass(frozen=True, eq=False, kw_only=True)
class StatefulCall(Call):
    """A call whose argument `layout.argument` is a dict with a tensor for each slot."""

    layout: StateLayout

    @classmethod
    def from_call(
        cls, call: Call, layout: StateLayout, inputs: Mapping[str, Tensor]
    ) -> StatefulCall:
        """Return `call` with `inputs` as its state. The state is on the module's device."""
        call = call.restore_numbers()
        inputs = {name: inputs[name] for name in layout.input_names}
        host_ids = {id(call.tensors[index]) for index in call.host_indices}
        arguments = call.arguments | {layout.argument: inputs}
        result = cls(call.path, arguments, call.positional_count, (), call.source, layout=layout)
        result = replace(result, number_paths=call.number_paths)
        if not host_ids:
            return result
        indices = (index for index, tensor in enumerate(result.tensors) if id(tensor) in host_ids)
        return replace(result, host_indices=tuple(indices))

    @property
    def state_inputs(self) -> dict[str, Tensor]:
        return self.arguments[self.layout.argument]

    @cached_property
    def input_names(self) -> dict[str, str]:
        """The tensor name of each slot."""
        paths = zip(self.structure.iterate_tensor_paths(), self.tensor_names, strict=True)
        return {path[1]: name for path, name in paths if path[0] == self.layout.argument}

    @property
    def state_length(self) -> int:
        return measure_length(self.state_inputs, self.layout.length_axes)

    def to_module_call(self) -> Call:
        """Return the call as the module takes it, with a new state object."""
        if self.number_paths:
            return self.restore_numbers().to_module_call()
        layout = self.layout
        inputs = self.state_inputs
        if list(inputs) != layout.input_names:
            raise LightningTRTError(f"`{layout.argument}` must have the keys {layout.input_names}.")
        inputs = inputs | {name: inputs[name].clone() for name in layout.in_place_names}
        state = state_trees.write_state(_fill_slots(layout.before, inputs))
        arguments = self.restore_numbers().arguments | {layout.argument: state}
        return Call(self.path, arguments, self.positional_count, self.host_indices, self.source)

    def run_module(self, module: nn.Module, run_hooks: bool = False) -> Any:
        layout = self.layout
        call = self.to_module_call()
        state = call.arguments[layout.argument]
        like = get_first_input(self, layout.argument)
        self._compare_sizes()
        result = call.run_module(module, run_hooks)
        if layout.after is None:
            return replace_objects(result, [state], None)
        slots = layout.read_outputs(state_trees.flatten_state(state) or {}, like)
        if slots is not None and layout.is_initializer:
            return {name: slots[name] for name in layout.output_names}
        constant_names = self.state_inputs.keys() - layout.output_names
        if slots is None or any(slots[x] is not self.state_inputs[x] for x in constant_names):
            raise LightningTRTError(
                f"The calls do not all change the same attributes of `{layout.argument}`."
            )
        outputs = {name: slots[name] for name in layout.output_names}
        if layout.result_paths:
            return replace_objects(result, [state], outputs)
        return result, outputs

    def _compare_sizes(self) -> None:
        """Compare the corresponding sizes of the tensors, so that a trace gives them one symbol."""
        slots = {name: slot for slot, name in self.input_names.items()}
        groups: dict[Any, list[Any]] = defaultdict(list)
        for name, tensor in self.named_tensors.items():
            for axis, size in enumerate(tensor.shape):
                key: Any = (slots.get(name) in self.layout.output_names, tensor.ndim, axis)
                if axis == self.get_batch_axis(name):
                    key = "batch"
                elif name not in slots:
                    continue
                if isinstance(size, torch.SymInt) and not any(size == x for x in groups[key]):
                    groups[key].append(size)


def record_stateful_call(call: Call, argument: str, tree: StateTree) -> StatefulCall:
    """Return a replayable `call`, given the `tree` that its state had before the call."""
    paths = state_trees.list_tensor_paths(tree)
    names = dict(zip(paths, make_slot_names(paths), strict=True))
    layout = StateLayout(argument, tree | {path: Slot(name) for path, name in names.items()})
    return StatefulCall.from_call(call, layout, {name: tree[path] for path, name in names.items()})


def get_state_digest(call: Call) -> str | None:
    return call.layout.digest if isinstance(call, StatefulCall) else None


def make_slot_names(paths: list[KeyPath]) -> list[str]:
    return make_unique_names(path if type(path[0]) is str else ("item", *path) for path in paths)


def measure_length(slots: Mapping[str, Tensor], length_axes: Mapping[str, int]) -> int:
    return max((slots[name].shape[axis] for name, axis in length_axes.items()), default=0)


def get_first_input(call: Call, state_argument: str) -> Tensor:
    """Return the first tensor outside the state, which gives the batch size and the device."""
    values = [value for name, value in call.arguments.items() if name != state_argument]
    tensors = [value for value in values if isinstance(value, Tensor)]
    tensors = tensors or Call("", {"values": values}, 0).tensors
    return next((tensor for tensor in tensors if tensor.ndim), tensors[0])


def replace_objects(value: Any, objects: list[Any], replacement: Any) -> Any:
    """Return `value` with `replacement` for each occurrence of `objects`."""
    leaves, structure = _flatten_with_objects(value, objects)
    return structure.rebuild_value(x if isinstance(x, Tensor) else replacement for x in leaves)


def find_object_paths(value: Any, target: Any) -> tuple[KeyPath, ...]:
    leaves, structure = _flatten_with_objects(value, [target])
    paths = zip(structure.iterate_tensor_paths(), leaves, strict=True)
    return tuple(path for path, leaf in paths if leaf is target)


def _flatten_with_objects(value: Any, objects: list[Any]) -> tuple[list[Any], trees.Structure]:
    def classify_object(leaf: Any) -> trees.LeafKind | None:
        if isinstance(leaf, Tensor) or any(leaf is x for x in objects):
            return "tensor"
        return classify_leaf(leaf)

    leaves: list[Any] = []
    return leaves, trees.extract_tensors(value, leaves, classify_object)


def _get_item(value: Any, path: KeyPath) -> Any:
    for key in path:
        is_indexed = isinstance(value, Mapping) or type(key) is int
        value = value[key] if is_indexed else getattr(value, key)
    return value


def _fill_slots(template: StateTree, slots: Mapping[str, Tensor]) -> StateTree:
    tree = dict(template)
    for path, node in template.items():
        if isinstance(node, Slot):
            tree[path] = slots[node.name].shape[1] if node.is_counter else slots[node.name]
    return tree


def _read_slots(template: StateTree, tree: StateTree, like: Tensor) -> dict[str, Tensor] | None:
    """Return the slots of `template` in `tree`, or None if the constants of the two differ."""
    if template.keys() != tree.keys():
        return None
    slots = {}
    for path, expected in template.items():
        node = tree[path]
        if not isinstance(expected, Slot):
            is_equal = not isinstance(node, Tensor) and node == expected
            if not (is_equal or isinstance(expected, PLACEMENT_TYPES)):
                return None
        elif not expected.is_counter:
            if not isinstance(node, Tensor):
                return None
            slots[expected.name] = node
        elif not isinstance(node, int | torch.SymInt) or (type(node) is int and node < 0):
            return None
        elif expected.name not in slots:
            batch_size = like.shape[0] if like.ndim else 1
            slots[expected.name] = like.new_zeros((batch_size, node), dtype=torch.int32)
        elif slots[expected.name].shape[1] != node:
            return None
    return slots
