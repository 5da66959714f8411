"""Copy the objects of an `ObjectGraph`, and keep the references between them."""

from __future__ import annotations

import array
import ast
import copy
import io
import itertools
import queue
import random
import weakref
from collections import OrderedDict, UserDict, UserList, defaultdict, deque
from collections.abc import Callable, Iterator
from functools import cache, lru_cache, partial
from types import BuiltinMethodType, CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_trt.capture import members
from lightning_trt.capture.code_names import is_user_code, read_code_names
from lightning_trt.capture.members import ABSENT, Reference, is_instance
from lightning_trt.capture.modules import LOGGING_METHODS, is_lightning_module
from lightning_trt.capture.object_graph import Node, ObjectGraph
from lightning_trt.capture.patching import strip_patches
from lightning_trt.internals import MODULE_CONTENTS

_MUTABLE_BASES = (OrderedDict, defaultdict, dict, list, set, deque, SimpleNamespace, object)
_DEEP_COPIED_CLASSES = (
    *(bytearray, array.array, random.Random, np.random.Generator, np.random.RandomState),
    torch.jit.ScriptModule,
)
_QUEUE_MODULES = ("multiprocessing.queues", "asyncio.queues")


class IOProxy:
    """Replaces a queue, a file or a logging method in a copy. Writes are counted and dropped."""

    def __init__(self, target: Any) -> None:
        self._target = target
        self.write_count = 0
        self.read_count = 0

    def __call__(self, *_: Any, **__: Any) -> None:
        self.write_count += 1

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("put", "write")):
            return self
        if name in ("get", "get_nowait"):
            return self._peek_item
        return getattr(self._target, name)

    def _peek_item(self, *_: Any, **__: Any) -> Any:
        self.read_count += 1
        for item in list(getattr(self._target, "queue", ())):
            return item
        raise queue.Empty


class IteratorProxy:
    """Counts the items that a copy takes from an iterator, which is shared if it is a generator."""

    def __init__(self, target: Iterator[Any]) -> None:
        self._target = target
        self.read_count = 0

    def __iter__(self) -> IteratorProxy:
        return self

    def __next__(self) -> Any:
        self.read_count += 1
        return next(self._target)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)


class GraphCopier:
    """Copies every object of `graph` that is not external, using `copy_tensor` for tensors.

    `copy.deepcopy` would fail on a lock, copy data sets, and leave closures bound to the original.
    If `is_isolated`, the copy gets proxies for queues, files, iterators and logging.
    """

    def __init__(
        self, graph: ObjectGraph, copy_tensor: Callable[[Tensor], Tensor], is_isolated: bool = True
    ) -> None:
        self._is_isolated = is_isolated
        self._graph = graph
        self._copy_tensor = copy_tensor
        self._copies: dict[int, Any] = {}
        self._namespaces: dict[int, dict[str, Any]] = {}
        # Mutable objects are allocated first, so that cycles and long chains need no recursion.
        nodes = [node for key, node in graph.nodes.items() if key not in graph.external_ids]
        allocated = [node for node in nodes if self._allocate_copy(node)]
        for node in allocated:
            self._fill_attributes(node)
        for node in allocated:  # The hash of a key may depend on its attributes.
            self._fill_items(node)

    def get_copy(self, value: Any) -> Any:
        """Return the copy of `value`, or `value` itself if the copy shares it."""
        if type(value) is int and value in self._graph.nodes:  # The `id` of an object, as a key.
            return id(self.get_copy(self._graph.nodes[value].value))
        key = id(value)
        if key not in self._copies:
            if key not in self._graph.nodes or key in self._graph.external_ids:
                return value
            self._copies[key] = self._build_copy(self._graph.nodes[key])
        return self._copies[key]

    def _allocate_copy(self, node: Node) -> bool:
        """Make an empty copy of a mutable object, and return whether that is possible."""
        value = node.value
        if (cls := type(value)) is CellType:
            self._copies[id(value)] = CellType()
            return True
        if not members.can_hold_state(value) or issubclass(cls, members.WEAK_COLLECTIONS):
            return False
        if hasattr(cls, "__del__") and not (issubclass(cls, nn.Module) or is_user_code(cls)):
            return False  # A library's handle to a resource.
        base: Any = next(base for base in _MUTABLE_BASES if issubclass(cls, base))
        if base is object and not node.attributes and not is_user_code(cls):
            return False  # A library's sentinel, which code compares by identity.
        try:
            empty = base.__new__(_select_copy_class(cls))
        except TypeError:  # The class is immutable, or is implemented in C.
            return False
        if base is deque:
            deque.__init__(empty, (), value.maxlen)
        self._copies[id(value)] = empty
        return True

    def _fill_attributes(self, node: Node) -> None:
        value = node.value
        result = self._copies[id(value)]
        if is_instance(value, dict) and getattr(value, "__dict__", None) is value:
            result.__dict__ = result
        if is_module := is_instance(value, nn.Module):
            for name, x in strip_patches(dict(vars(value))).items():
                if name not in node.attributes:
                    vars(result)[name] = x.copy() if type(x) in (OrderedDict, dict, set) else x
        for name, attribute in node.attributes.items():
            if not is_module or id(attribute) in self._graph.nodes:
                Reference(result, name, None).set_value(self.get_copy(attribute))
            elif name in MODULE_CONTENTS:
                vars(result)[name] = type(attribute)()
            else:
                vars(result)[name] = _wrap_collection(attribute) if self._is_isolated else attribute
        if self._is_isolated and is_lightning_module(value):
            for name in LOGGING_METHODS:
                vars(result)[name] = IOProxy(None)

    def _fill_items(self, node: Node) -> None:
        result = self._copies[id(node.value)]
        base: Any = next(base for base in _MUTABLE_BASES if is_instance(result, base))
        if issubclass(base, dict):
            for key, item in node.items:
                base.__setitem__(result, self.get_copy(key), self.get_copy(item))
        elif node.items:
            extend = set.update if base is set else base.extend
            extend(result, [self.get_copy(item) for _, item in node.items])

    def _build_copy(self, node: Node) -> Any:
        """Return the copy of an object that cannot be allocated empty."""
        value = node.value
        cls = type(value)
        if (referent := members.get_referent(value)) is not None:
            create: Any = weakref.ref if cls is weakref.ref else weakref.proxy
            return create(self.get_copy(referent))
        if issubclass(cls, Tensor):
            return self._copy_tensor(value)
        if issubclass(cls, tuple | frozenset):
            return self._build_collection(node)
        if issubclass(cls, members.WEAK_COLLECTIONS):
            pairs = [(self.get_copy(key), self.get_copy(item)) for key, item in node.items]
            return cls([item for _, item in pairs] if issubclass(cls, weakref.WeakSet) else pairs)
        if cls is FunctionType:
            return self._build_function(node)
        if cls in (MethodType, BuiltinMethodType):
            return self._build_method(value)
        if cls is partial:
            keywords = {name: self.get_copy(x) for name, x in value.keywords.items()}
            result = partial(self.get_copy(value.func), *self.get_copy(value.args), **keywords)
            vars(result).update({name: self.get_copy(x) for name, x in vars(value).items()})
            return result
        if cls is members.MemoizedFunction:
            return lru_cache(**value.cache_parameters())(self.get_copy(value.__wrapped__))
        return _copy_leaf(_create_proxy(value) if self._is_isolated else value)

    def _build_collection(self, node: Node) -> Any:
        items = [self.get_copy(item) for _, item in node.items]
        if all(new is old for new, (_, old) in zip(items, node.items, strict=True)):
            return node.value
        cls = type(node.value)
        return cls._make(items) if issubclass(cls, tuple) and hasattr(cls, "_make") else cls(items)

    def _build_method(self, method: Any) -> Any:
        owner = self.get_copy(method.__self__)
        if owner is method.__self__:
            return method
        if type(method) is BuiltinMethodType or type(owner) in (IOProxy, IteratorProxy):
            return getattr(owner, method.__name__)
        if self._is_isolated and is_lightning_module(owner) and method.__name__ in LOGGING_METHODS:
            return IOProxy(None)
        return MethodType(self.get_copy(method.__func__), owner)

    def _build_function(self, node: Node) -> Any:
        """Return a function with the copies of the closure and of the globals that it mentions."""
        function = node.value
        namespace = function.__globals__
        code = read_code_names(function.__code__)
        shared_variables = self._graph.external_variables
        has_private_globals = is_user_code(function) and not any(
            (id(namespace), name) in shared_variables for name in code.assigned_globals
        )
        if not has_private_globals and not function.__closure__:
            return function
        if has_private_globals:
            if id(namespace) not in self._namespaces:
                self._namespaces[id(namespace)] = dict(namespace)
            namespace = self._namespaces[id(namespace)]
        closure = tuple(map(self.get_copy, function.__closure__ or ()))
        result = FunctionType(function.__code__, namespace, function.__name__, None, closure)
        self._copies[id(function)] = result
        result.__qualname__ = function.__qualname__
        result.__module__ = function.__module__
        for name, attribute in node.attributes.items():
            setattr(result, name, self.get_copy(attribute))
        for name in code.global_names if has_private_globals else ():
            if (value := function.__globals__.get(name, ABSENT)) is not ABSENT:
                namespace[name] = self.get_copy(value)
        return result


def create_tensor_like(original: Tensor, data: Tensor, requires_grad: bool) -> Tensor:
    """Return `data`, a detached tensor, with the class and the attributes of `original`."""
    if isinstance(original, nn.Parameter) and not data.is_inference():
        cls = type(original) if issubclass(type(original), nn.Parameter) else nn.Parameter
        data = nn.Parameter.__new__(cls, data, requires_grad)
    if type(data) is type(original):
        vars(data).update(vars(original) | vars(data))
    return data


def _select_copy_class(cls: Any) -> Any:
    """Return `cls`, unless an instance of it could modify the original."""
    if issubclass(cls, torch.fx.GraphModule):
        # Each instance has a separate class, whose `forward` is replaced on recompilation.
        return type(cls.__name__, cls.__bases__, {"forward": cls.forward})
    return _remove_finalizer(cls) if hasattr(cls, "__del__") else cls


@cache
def _remove_finalizer(cls: Any) -> Any:
    """Return a subclass without `__del__`, which would release the original's resources."""
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    return type(cls)(cls.__name__, (cls,), names | {"__slots__": (), "__del__": lambda _: None})


def _wrap_collection(value: Any) -> Any:
    """Return a view of a large list or dict, which `torch.export` does not search for tensors."""
    if type(value) not in (list, dict) or not members.is_large(value):
        return value
    view: Any = UserList() if type(value) is list else UserDict()
    view.data = value
    return view


def _copy_leaf(value: Any) -> Any:
    """Return a copy of an object whose members are not followed, or else the object."""
    cls = type(value)
    if issubclass(cls, np.ndarray):
        return value.copy() if value.flags.writeable else value
    if issubclass(cls, _DEEP_COPIED_CLASSES) and not issubclass(cls, random.SystemRandom):
        return copy.deepcopy(value)
    if cls is torch.fx.Graph:  # A graph refers to the last module that used it.
        return copy.copy(value)
    if cls is torch.Generator:
        return value.clone_state()
    return value


def _create_proxy(value: Any) -> Any:
    """Return a proxy for a queue, a file or an iterator, and any other object as it is."""
    cls = type(value)
    if issubclass(cls, io.IOBase):
        return IOProxy(value) if not value.closed and value.writable() else value
    if issubclass(cls, queue.Queue | queue.SimpleQueue) or cls.__module__ in _QUEUE_MODULES:
        return IOProxy(value)
    if cls is itertools.count:  # Only `repr` exposes its state.
        return IteratorProxy(cls(*ast.literal_eval(f"[{repr(value)[len('count(') : -1]}]")))
    if issubclass(cls, Iterator) and cls.__module__ in ("builtins", "itertools"):
        is_copyable = hasattr(cls, "__length_hint__")
        return IteratorProxy(copy.copy(value) if is_copyable else value)
    return value
