"""Detect changes to the state that a module's code can reach. Nothing here writes to that state."""

from __future__ import annotations

import array
import operator
import pickle
import queue
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import BuiltinFunctionType, CellType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_trt.artifact.trees import PRIMITIVE_TYPES
from lightning_trt.capture import members
from lightning_trt.capture.copying import IOProxy, IteratorProxy
from lightning_trt.capture.isolation import IsolationMode
from lightning_trt.capture.members import ABSENT, Reference, is_instance
from lightning_trt.capture.object_graph import CALL_METHODS, Node, search_objects
from lightning_trt.internals import MODULE_CONTENTS, disable_tracing

GLOBAL_GENERATORS = {"random": random, "numpy.random": np.random}
_CODE_TYPES = (type, ModuleType, FunctionType, BuiltinFunctionType)


@dataclass(frozen=True)
class Change:
    """A reference that holds another value than it did, or whose value was modified in place."""

    reference: Reference
    # Whether the state is outside the module, so that a replica shares it with the user.
    is_external: bool = False
    # Whether an item was drawn from a random generator, an iterator or a queue.
    is_draw: bool = False
    # Whether the reference holds another value, in place of `previous_value` (may be `ABSENT`).
    is_assignment: bool = False
    previous_value: Any = ABSENT

    @classmethod
    def from_assignment(cls, reference: Reference, is_external: bool, old_value: Any) -> Change:
        return cls(reference, is_external, is_assignment=True, previous_value=old_value)


class Snapshot:
    """The state that the calls of `module` with `arguments` can reach, at the time of construction.

    The contents of tensors are compared only with a replica's `mode`, which keeps them on a write.
    """

    def __init__(
        self,
        module: nn.Module,
        mode: IsolationMode | None = None,
        arguments: Any = None,
        entry_names: Sequence[str] = CALL_METHODS,
    ) -> None:
        self._mode = mode
        with disable_tracing():
            self.graph = search_objects(module, entry_names, arguments)
            nodes = self.graph.nodes.values()
            self._states = [(n, x) for n in nodes if (x := _read_state(n.value)) is not None]
            self._aliases = []
            for node in self.list_nodes(Tensor) if mode else ():
                assert mode is not None
                mode.protect_tensors([node.value], id(node.value) not in self.graph.external_ids)
                if not nn.parameter.is_lazy(node.value):
                    self._aliases.append((node, mode.redirect_tensor(node.value).detach()))
        self._generator_states = {k: _read_state(x) for k, x in GLOBAL_GENERATORS.items()}
        self._write_count = self._count_writes()

    def list_nodes(self, cls: Any) -> list[Node]:
        return [node for node in self.graph.nodes.values() if is_instance(node.value, cls)]

    def has_external_state(self) -> bool:
        """Whether the user's code reads a global variable or class attribute that holds data."""
        graph = self.graph
        values = [graph.variables[identity][1] for identity in graph.external_variables]
        cells = (node for node in self.list_nodes(CellType) if id(node.value) in graph.external_ids)
        contents = [x for node in cells for x in node.attributes.values()]
        return any(x is not ABSENT and not is_instance(x, _CODE_TYPES) for x in values + contents)

    def has_output(self) -> bool:
        """Whether a replica has written to a queue, a file or a logger."""
        return self._count_writes() > self._write_count

    def list_changes(self) -> list[Change]:
        with disable_tracing():
            changes = [*self._find_member_changes(), *self._find_content_changes()]
        for identity, (variable, value) in self.graph.variables.items():
            if not _is_same(variable.get_value(), value):
                is_external = identity in self.graph.external_variables
                changes.append(Change.from_assignment(variable, is_external, value))
        for name, generator in GLOBAL_GENERATORS.items():
            if _read_state(generator) != self._generator_states[name]:
                reference = Reference(GLOBAL_GENERATORS, name, None, is_item=True)
                changes.append(Change(reference, is_external=True, is_draw=True))
        return list({change.reference.identity: change for change in changes}.values())

    def _count_writes(self) -> int:
        return sum(node.value.write_count for node in self.list_nodes(IOProxy))

    def _find_member_changes(self) -> Iterator[Change]:
        for key, node in self.graph.nodes.items():
            value = node.value
            is_external = key in self.graph.external_ids
            if not members.can_hold_state(value) or type(value) is FunctionType:
                continue
            for name in _list_changed_keys(node.attributes, members.read_attributes(value)):
                reference = Reference(value, name, node.reference)
                old_value = node.attributes.get(name, ABSENT)
                yield Change.from_assignment(reference, is_external, old_value)
            for name in node.attributes.keys() & MODULE_CONTENTS:
                if (table := node.attributes[name]) and id(table) not in self.graph.nodes:
                    parent = Reference(value, name, node.reference)  # The table was empty.
                    for entry in list(table):
                        reference = Reference(table, entry, parent, is_item=True)
                        yield Change.from_assignment(reference, is_external, ABSENT)
            items = dict(node.items)
            changed_keys = _list_changed_keys(items, dict(members.read_items(value)))
            if is_instance(value, dict):
                for name in changed_keys:
                    reference = Reference(value, name, node.reference, is_item=True)
                    yield Change.from_assignment(reference, is_external, items.get(name, ABSENT))
            elif changed_keys:
                yield Change(node.reference, is_external)

    def _find_content_changes(self) -> Iterator[Change]:
        external_ids = self.graph.external_ids
        for node, state in self._states:
            if _read_state(node.value) != state:
                is_queue = is_instance(node.value, queue.Queue | queue.SimpleQueue)
                is_draw = not members.count_bytes(node.value) and not is_queue
                yield Change(node.reference, id(node.value) in external_ids, is_draw)
        for node, original in self._aliases:
            assert self._mode is not None
            tensor = self._mode.redirect_tensor(node.value)
            is_comparable = tensor.layout == torch.strided and type(original) is Tensor
            if is_comparable and not tensor.is_set_to(original) and not _is_equal(tensor, original):
                yield Change(node.reference, id(node.value) in external_ids)


def _list_changed_keys(before: dict[Any, Any], after: dict[Any, Any]) -> list[Any]:
    if list(before) == list(after) and all(map(operator.is_, before.values(), after.values())):
        return []
    return [k for k in before | after if not _is_same(before.get(k, ABSENT), after.get(k, ABSENT))]


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and type(a) in PRIMITIVE_TYPES and a == b)


def _is_equal(a: Tensor, b: Tensor) -> bool:
    return (a.dtype, a.device) == (b.dtype, b.device) and torch.equal(a, b)


# By class, a function that returns the contents of an object in a form that `==` compares.
_STATE_READERS: list[tuple[Any, Callable[[Any], Any]]] = [
    (random.SystemRandom, lambda _: None),
    (random.Random, random.Random.getstate),
    (torch.Generator, lambda generator: generator.get_state().numpy().tobytes()),
    (np.random.RandomState, lambda generator: pickle.dumps(generator.get_state(legacy=False))),
    (np.random.Generator, lambda generator: pickle.dumps(generator.bit_generator.state)),
    (np.ndarray, lambda values: values.tobytes() if values.flags.writeable else None),
    (bytearray | array.array, bytes),
    (IOProxy | IteratorProxy, lambda proxy: proxy.read_count),
    (queue.Queue | queue.SimpleQueue, lambda items: items.qsize()),
]


def _read_state(value: Any) -> Any:
    if value is random:
        return random.getstate()
    if value is np.random:
        return pickle.dumps(np.random.get_state(legacy=False))
    return next((read(value) for cls, read in _STATE_READERS if is_instance(value, cls)), None)
