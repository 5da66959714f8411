"""Find the Python objects that a module's code can reach."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from lightning_trt.artifact.trees import PRIMITIVE_TYPES
from lightning_trt.capture import code_names, members
from lightning_trt.capture.code_names import PACKAGE, get_package, is_infrastructure, is_user_code
from lightning_trt.capture.members import ABSENT, Reference, is_instance
from lightning_trt.internals import FLAT_WEIGHTS, MODULE_CONTENTS

# The methods that Python and torch call on behalf of a module call.
CALL_METHODS = (
    *("forward", "__call__", "__getattr__", "__getitem__", "__setitem__", "__setattr__"),
    *("__iter__", "__next__", "__enter__", "__exit__"),
)
MODE_METHODS = ("train", "eval")
# Code that mentions one of these may access any attribute.
_REFLECTION_NAMES = frozenset(("getattr", "vars", "__dict__"))


@dataclass(eq=False)
class Node:
    """An object, the first reference to it, and its members at the time of the search."""

    value: Any
    reference: Reference
    attributes: dict[str, Any]
    items: list[tuple[Any, Any]]


class ObjectGraph:
    """The objects that are reachable from the roots passed to `add_root`.

    The search follows instance state, and the variables of the code that the `entry_names` lead
    to. An attribute whose name that code never mentions is skipped if it is large, so the cost does
    not depend on a data set that a module holds.

    An object is *external* if a class, or a method's globals or closure, refers to it. Every
    instance of the class then shares it, so a copy of the module cannot have its own. The
    `model_modules` are never external. Instances of `ignored_classes` are left out.
    """

    def __init__(
        self, model_modules: Iterable[nn.Module], ignored_classes: tuple[type, ...] = ()
    ) -> None:
        self._ignored_classes = ignored_classes
        self._module_ids = set(map(id, model_modules))
        self.nodes: dict[int, Node] = {}
        self.external_ids: set[int] = set()
        # The global variables and class attributes that user code mentions, with their values.
        self.variables: dict[tuple[int, Any], tuple[Reference, Any]] = {}
        self.external_variables: set[tuple[int, Any]] = set()
        # The external references to the model's modules, also as keys and by `id`.
        self.escaping_references: list[Reference] = []
        self.names: set[str] = set()
        self.strings: set[str] = set()
        self._pending: deque[tuple[Any, Reference, bool]] = deque()
        # By name: the skipped attributes and class members, to visit once code mentions the name.
        self._deferred: dict[str, list[tuple[Any, Reference, bool]]] = defaultdict(list)
        self._namespace_ids: set[int] = set()
        self._follows_unmentioned = False
        self._follows_all_code = False

    def add_root(
        self, root: Any, entry_names: Iterable[str] | None, follows_unmentioned: bool = True
    ) -> None:
        """Add what `root` reaches through the methods `entry_names`, or through all if None.

        With `follows_unmentioned`, small attributes that no code mentions are added too.
        """
        self._follows_unmentioned = follows_unmentioned
        self._follows_all_code = entry_names is None
        self._mark_mentioned(entry_names or ())
        self._pending.append((root, Reference({"": root}, "", None, is_item=True), False))
        while self._pending:
            self._visit_object(*self._pending.popleft())

    def clear_names(self) -> None:
        """Forget the mentioned names, to search from entry points unrelated to the earlier ones."""
        self.names = set()
        self._deferred.clear()
        self._namespace_ids.clear()

    def is_mentioned(self, name: str) -> bool:
        """Whether the code may access an attribute called `name`."""
        is_implicit = name in (*MODULE_CONTENTS, members.CELL_CONTENTS) or name.startswith("__")
        return is_implicit or name in self.names

    def _visit_object(self, value: Any, reference: Reference, is_external: bool) -> None:
        if type(value) is str:
            self.strings.add(value)
        is_ignored = value is ABSENT or is_instance(value, self._ignored_classes)
        if type(value) in PRIMITIVE_TYPES or is_ignored:
            return
        if _is_namespace(value):
            if is_user_code(value):
                self._add_namespace(value)
            return
        if type(value) is FunctionType and get_package(value) == PACKAGE:
            return
        if is_external and id(value) in self._module_ids:
            self.escaping_references.append(reference)
            is_external = False
        if id(value) in (self.external_ids if is_external else self.nodes):
            return
        if is_external:
            self.external_ids.add(id(value))
        node = self.nodes.setdefault(id(value), Node(value, reference, {}, []))
        if (referent := members.get_referent(value)) is not None:
            self._pending.append((referent, reference, is_external))
        elif members.can_hold_state(value):
            self._add_members(node, is_external)
            if type(value) is FunctionType:
                self._add_function(value, is_external)
            else:
                self._add_namespace(type(value))

    def _add_members(self, node: Node, is_external: bool) -> None:
        value = node.value
        node.attributes = members.read_attributes(value)
        node.items = members.read_items(value)
        is_indexable = is_instance(value, dict | list)
        for key, item in node.items:
            if type(key) is str:
                self.strings.add(key)
            elif is_external and (key if type(key) is int else id(key)) in self._module_ids:
                self.escaping_references.append(node.reference)
            reference = Reference(value, key, node.reference, is_item=True)
            self._pending.append((item, reference if is_indexable else node.reference, is_external))
        is_model_state = is_instance(value, nn.Module) or not is_infrastructure(type(value))
        for name, attribute in node.attributes.items():
            # Most attributes are constants and empty tables of hooks, which need no node.
            if members.is_constant(attribute) or (name in MODULE_CONTENTS and not attribute):
                self.strings.update((attribute,) if type(attribute) is str else ())
                continue
            entry = attribute, Reference(value, name, node.reference), is_external
            # `weight.data` does not name a module's own large `data`.
            is_ambiguous = is_instance(value, nn.Module) and hasattr(Tensor, name)
            if is_ambiguous and members.is_large(attribute):
                name = f"self.{name}"
            if is_model_state and self._should_defer(name, attribute):
                self._deferred[name].append(entry)
            else:
                self._pending.append(entry)

    def _should_defer(self, name: str, attribute: Any) -> bool:
        if self.is_mentioned(name) or name in FLAT_WEIGHTS:
            return False
        if members.can_hold_state(attribute):
            values = (attribute, *members.read_attributes(attribute).values())
            if any(is_instance(value, nn.Module) for value in values):
                return False
        return not self._follows_unmentioned or members.is_large(attribute)

    def _add_function(self, function: FunctionType, is_external: bool) -> None:
        code = code_names.read_code_names(function.__code__)
        is_user_function = is_user_code(function)
        is_model_code = not is_infrastructure(function)
        self.strings |= code.strings
        self._mark_mentioned(code.names | code.strings if is_model_code else code.names)
        if is_model_code and code.names & _REFLECTION_NAMES:
            self._enqueue_small_attributes()
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells:
            contents = members.read_attributes(cell).get(members.CELL_CONTENTS)
            # The closure of a library's method matters only for the function that it decorates.
            if is_user_function or not is_external or type(contents) is FunctionType:
                self._pending.append((cell, Reference({name: cell}, name, None, True), is_external))
        for name in sorted(code.global_names) if is_model_code else ():
            variable = Reference(function.__globals__, name, None, is_item=True)
            value = variable.get_value()
            if is_user_function:
                self._add_variable(variable, is_external)
            elif type(value) is FunctionType and not is_infrastructure(value):
                self._pending.append((value, variable, True))

    def _enqueue_small_attributes(self) -> None:
        if not self._follows_unmentioned:
            self._follows_unmentioned = True
            for entry in (entry for entries in self._deferred.values() for entry in entries):
                if not _is_namespace(entry[1].holder) and not members.is_large(entry[0]):
                    self._pending.append(entry)

    def _add_variable(self, variable: Reference, is_external: bool) -> None:
        value = variable.get_value()
        self.variables.setdefault(variable.identity, (variable, value))
        if is_external:
            self.external_variables.add(variable.identity)
        self._pending.append((value, variable, is_external))

    def _add_namespace(self, namespace: Any) -> None:
        """Follow each member of a class or of a Python module once code mentions its name."""
        if id(namespace) in self._namespace_ids:
            return
        self._namespace_ids.add(id(namespace))
        for base in getattr(namespace, "__mro__", (namespace,)):
            if base is nn.Module or get_package(base) in ("builtins", "collections", PACKAGE):
                continue
            owner = Reference({}, base.__name__, None, is_item=True)
            for name, member in list(vars(base).items()):
                entry = member, Reference(base, name, owner), True
                if name in self.names or self._follows_all_code:
                    self._add_class_member(*entry)
                else:
                    self._deferred[name].append(entry)

    def _add_class_member(self, member: Any, reference: Reference, _: bool) -> None:
        if is_instance(member, property):
            member = member.fget
        elif is_instance(member, staticmethod | classmethod):
            member = member.__func__
        elif is_instance(member, cached_property):
            member = member.func
        elif is_user_code(reference.holder):
            self._add_variable(reference, is_external=True)
        if type(member) in (FunctionType, members.MemoizedFunction):
            self._pending.append((member, reference, True))

    def _mark_mentioned(self, names: Iterable[str]) -> None:
        new_names = sorted(set(names) - self.names)
        self.names.update(new_names)
        for name in new_names:
            for entry in self._deferred.pop(name, ()):
                if _is_namespace(entry[1].holder):
                    self._add_class_member(*entry)
                else:
                    self._pending.append(entry)


def _is_namespace(value: Any) -> bool:
    return is_instance(value, type | ModuleType)


def search_objects(
    module: nn.Module, entry_names: Iterable[str] | None = CALL_METHODS, arguments: Any = None
) -> ObjectGraph:
    """Return the graph of the objects that `module`, called with `arguments`, can reach."""
    graph = ObjectGraph(module.modules())
    graph.add_root((module, arguments), entry_names)
    return graph
