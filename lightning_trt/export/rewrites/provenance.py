"""Record the call that produced each traced tensor, to recompute it on real or other operands."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_trt import internals

_SYMBOLIC_TYPES = (torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclass(eq=False)
class Origin:
    """One version of a tensor, between two writes, and the call that produced that version."""

    tensor: Tensor
    # Whether the contents depend neither on an input's values nor on a dynamic size.
    is_constant: bool = False
    function: Callable[..., Any] | None = None
    # The call's arguments, with an `Origin` for each tensor.
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    # The tensor's index among the call's results and then its arguments, which it may mutate.
    leaf_index: int = 0

    def __post_init__(self) -> None:
        self._version = internals.get_tensor_version(self.tensor)

    @property
    def is_current(self) -> bool:
        """Whether the tensor still has this version."""
        return internals.get_tensor_version(self.tensor) == self._version

    def replay_call(self, get_operand: Callable[[Origin], Tensor]) -> Tensor:
        """Repeat the call, on a copy of `get_operand(origin)` for each tensor argument."""
        assert self.function is not None
        args, kwargs = _map_origins(lambda x: get_operand(x).clone(), (self.args, self.kwargs))
        return list_leaves((self.function(*args, **kwargs), args, kwargs))[self.leaf_index]

    @cached_property
    def value(self) -> Tensor:
        """The real contents of a constant tensor. Read it only outside the trace."""
        return self.replay_call(lambda origin: origin.value)


_origins: ContextVar[dict[int, Origin]] = ContextVar("origins")


class _ProvenanceMode(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # As in the body of `torch.while_loop`.
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        sources = map_leaves(_to_origin, (_replace_dtype_reference(name, args), kwargs))
        result = func(*args, **kwargs)
        # A symbolic ONNX operator has no eager implementation.
        is_symbolic = getattr(func, "namespace", None) == "onnx_symbolic"
        is_constant_call = _has_only_constants(sources) and not is_symbolic
        origins = _origins.get()
        for index, x in enumerate(list_leaves((result, args, kwargs))):
            if isinstance(x, Tensor) and not (id(x) in origins and origins[id(x)].is_current):
                origins[id(x)] = Origin(x, is_constant_call, func, sources[0], sources[1], index)
        return result


@contextmanager
def record_provenance(module_tensors: Iterable[tuple[Tensor, Tensor]]) -> Iterator[None]:
    """Record a trace. `module_tensors` pairs fake parameters and buffers with the real ones."""
    token = _origins.set({id(fake): _create_constant(fake, real) for fake, real in module_tensors})
    try:
        with _ProvenanceMode():
            yield
    finally:
        _origins.reset(token)


def get_origin(tensor: Tensor) -> Origin:
    origins = _origins.get()
    if (origin := origins.get(id(tensor))) is None and not internals.is_fake_tensor(tensor):
        origin = _create_constant(tensor, tensor)
    elif origin is None or not origin.is_current:  # An input, or modified through a view.
        origin = Origin(tensor)
    origins[id(tensor)] = origin
    return origin


def is_constant(arguments: Any) -> bool:
    """Whether `arguments` are independent of the values and the shapes of the inputs."""
    return _has_only_constants(map_leaves(_to_origin, arguments))


def evaluate_constant(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `function` outside the trace, on the real contents of its constant arguments."""
    sources = map_leaves(_to_origin, (args, kwargs))
    with internals.disable_tracing():
        args, kwargs = _map_origins(lambda origin: origin.value, sources)
        return function(*args, **kwargs)


def fold_if_constant(function: Callable[..., Any], *args: Any) -> Any:
    """Call `function` outside the trace if possible. The exporter folds only small constants."""
    return evaluate_constant(function, *args) if is_constant(args) else function(*args)


def is_equivalent(a: Any, b: Any) -> bool:
    """Whether two origins or arguments are provably equal, as results of the same calls."""
    if a is b:
        return True
    if isinstance(a, Origin) and isinstance(b, Origin):
        if a.function is None or (a.function, a.leaf_index) != (b.function, b.leaf_index):
            return False
        return is_equivalent((a.args, *a.kwargs.items()), (b.args, *b.kwargs.items()))
    if isinstance(a, tuple | list) and isinstance(b, tuple | list):
        return len(a) == len(b) and all(map(is_equivalent, a, b))
    if isinstance(a, slice) and isinstance(b, slice):
        return is_equivalent(list_leaves(a), list_leaves(b))
    is_scalar = isinstance(a, (int, float, str, *_SYMBOLIC_TYPES))
    return is_scalar and type(a) is type(b) and repr(a) == repr(b)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply `function` to each argument of a torch call, also inside sizes and slices."""
    if isinstance(tree, tuple | list):
        return (list if isinstance(tree, list) else tuple)(map_leaves(function, x) for x in tree)
    if isinstance(tree, dict):
        return {key: map_leaves(function, x) for key, x in tree.items()}
    if isinstance(tree, slice):
        return slice(*map_leaves(function, (tree.start, tree.stop, tree.step)))
    return function(tree)


def list_leaves(tree: Any) -> list[Any]:
    leaves: list[Any] = []
    map_leaves(leaves.append, tree)
    return leaves


def _map_origins(function: Callable[[Origin], Tensor], tree: Any) -> Any:
    return map_leaves(lambda x: function(x) if isinstance(x, Origin) else x, tree)


def _to_origin(x: Any) -> Any:
    return get_origin(x) if isinstance(x, Tensor) else x


def _create_constant(tensor: Tensor, real: Tensor) -> Origin:
    return Origin(tensor, is_constant=True, function=lambda: real)


def _has_only_constants(sources: Any) -> bool:
    return all(
        x.is_constant if isinstance(x, Origin) else not isinstance(x, _SYMBOLIC_TYPES)
        for x in list_leaves(sources)
    )


def _replace_dtype_reference(name: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Substitute a constant for a tensor that supplies only dtype and device, as in `y.to(x)`."""
    index = 0 if name.startswith("new_") else 1 if name in ("to", "type_as") else len(args)
    if index >= len(args) or not isinstance(reference := args[index], Tensor):
        return args
    get_origin(reference)  # Otherwise it would be recorded as a result of the call.
    create_empty = partial(torch.empty, (), dtype=reference.dtype, device=reference.device)
    return (*args[:index], Origin(create_empty(), True, create_empty), *args[index + 1 :])
