"""Run a model with a scalar tensor behind a Python number, so that the number becomes an input.

A `TracedNumber` supports arithmetic, and the torch functions that only compute with its value. Any
other use, such as a comparison, a `range` or a size, would fix one value in the graph, so raises.
"""

from __future__ import annotations

import builtins
import inspect
import math
import operator
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, reduce
from types import FrameType, SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_trt.capture.calls import Call
from lightning_trt.capture.replica import Replica
from lightning_trt.internals import tree_leaves

# Functions for which a scalar tensor is equivalent to a number, with in-place and reflected forms.
_ELEMENTWISE_NAMES = re.compile(
    r"[ri]?(add|sub|mul|div|truediv|floordiv|mod|pow)|(true|floor)_divide|multiply|divide|subtract"
    r"|remainder|fmod|lerp|clamp(_min|_max)?|clip|where|masked_fill|eq|ne|[lg][te]"
)
# Functions that create a tensor, with the position and the keyword of its contents.
_DATA_ARGUMENTS = {
    **dict.fromkeys(("tensor", "as_tensor", "scalar_tensor"), (0, "data")),
    **dict.fromkeys(("full", "full_like"), (1, "fill_value")),
    "new_tensor": (1, "data"),
    "new_full": (2, "fill_value"),
    "fill": (1, "value"),
}
_MATH_FUNCTIONS = ("sin", "cos", "tan", "tanh", "exp", "expm1", "log", "log1p", "sqrt")
_REJECTED_METHODS = "bool index int float complex hash eq ne lt le gt ge round trunc floor ceil"


class NumberUseError(Exception):
    """The model needs the value of a traced number in Python."""

    def __init__(self, frame: FrameType | None = None) -> None:
        super().__init__("the code needs the value of a Python number that is an input")
        self.namespace = frame.f_globals if frame else {}


class TracedNumber:
    """Stands for an `int` or a `float`, also to `isinstance`. Its value is in `tensor`."""

    __slots__ = ("mode", "tensor")
    __array_ufunc__ = None  # A NumPy scalar then defers to the reflected operators.

    def __init__(self, tensor: Tensor, mode: NumberMode) -> None:
        self.tensor = tensor
        self.mode = mode

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return float if self.tensor.is_floating_point() else int

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        """Make torch's argument parser accept this class. `NumberMode` handles the call."""
        return NotImplemented

    def apply_function(self, function: Callable[..., Tensor], *operands: Any) -> Any:
        """Return `function` of `operands`, one of which is this number."""
        if any(isinstance(x, Tensor) for x in operands):
            return function(*operands)
        if not all(isinstance(x, int | float | torch.SymInt | torch.SymFloat) for x in operands):
            self.reject_use()
        return TracedNumber(function(*(_to_tensor(x, self.tensor) for x in operands)), self.mode)

    def reject_use(self, *_: Any) -> NoReturn:
        frame = inspect.currentframe()
        # Also stored, since the model may catch the error.
        self.mode.error = NumberUseError(frame and frame.f_back)
        raise self.mode.error


def _compute_power(base: Any, exponent: Any) -> Any:
    """Return a float power, since that of two ints is a float for a negative exponent."""
    return torch.pow(base.float() if isinstance(base, Tensor) else base, exponent)


def _add_operator(name: str, function: Callable[..., Any], tensor_function: Any) -> None:
    def apply_operator(number: TracedNumber, other: Any, is_reflected: bool) -> Any:
        operands = (other, number) if is_reflected else (number, other)
        if isinstance(other, Tensor):
            return getattr(other, f"__{'' if is_reflected else 'r'}{name}__")(number)
        is_integral_power = name == "pow" and not is_reflected and type(other) is int and other >= 0
        return number.apply_function(function if is_integral_power else tensor_function, *operands)

    setattr(TracedNumber, f"__{name}__", lambda self, other: apply_operator(self, other, False))
    setattr(TracedNumber, f"__r{name}__", lambda self, other: apply_operator(self, other, True))


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    _function = getattr(operator, _name)
    _add_operator(_name, _function, _compute_power if _name == "pow" else _function)
for _name in ("neg", "pos", "abs"):
    _function = getattr(operator, _name)
    setattr(TracedNumber, f"__{_name}__", lambda self, f=_function: self.apply_function(f, self))
for _name in (*_REJECTED_METHODS.split(), "str", "format"):
    setattr(TracedNumber, f"__{_name}__", TracedNumber.reject_use)


class NumberMode(TorchFunctionMode):
    """Replaces traced numbers by their tensors. Outer function modes see only those."""

    def __init__(self) -> None:
        super().__init__()
        self.error: NumberUseError | None = None

    def run_call(self, call: Call, module: torch.nn.Module) -> Any:
        """Run `call` with a `TracedNumber` for each of its `number_paths`."""
        if not call.number_paths:
            return call.run_module(module)
        self.error = None
        traced_call = call.restore_numbers(
            lambda x: TracedNumber(x.float() if x.is_floating_point() else x, self)
        )
        try:
            with self:
                return traced_call.run_module(module)
        finally:
            if self.error is not None:
                raise self.error

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        number = next(filter(is_traced_number, tree_leaves((args, kwargs))), None)
        if number is None:
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "").strip("_")
        if name in _DATA_ARGUMENTS:
            return _create_tensor(func, name, list(args), dict(kwargs))
        if name == "getitem":
            return _select_index(number, *args)
        if not _ELEMENTWISE_NAMES.fullmatch(name) or "alpha" in kwargs:
            number.reject_use()

        def convert_operand(x: Any) -> Any:
            return _to_tensor(x, number.tensor) if isinstance(x, int | float) else x

        return func(
            *map(convert_operand, args), **{k: convert_operand(x) for k, x in kwargs.items()}
        )


def is_traced_number(value: Any) -> bool:
    return type(value) is TracedNumber


def _to_tensor(value: Any, like: Tensor) -> Tensor:
    if is_traced_number(value):
        return value.tensor
    dtype = torch.float32 if isinstance(value, float | torch.SymFloat) else torch.int64
    return torch.full((), value, dtype=dtype, device=like.device)


def _create_tensor(function: Any, name: str, args: list[Any], kwargs: dict[str, Any]) -> Tensor:
    """Call `function` with zeros, which gives the shape, dtype and device, and fill the result."""
    position, keyword = _DATA_ARGUMENTS[name]
    owner, key = (args, position) if position < len(args) else (kwargs, keyword)
    items = tree_leaves(owner[key])  # type: ignore[index]

    def replace_with_zeros(data: Any) -> Any:
        if isinstance(data, list | tuple):
            return list(map(replace_with_zeros, data))
        return data.__class__(0) if is_traced_number(data) else data

    owner[key] = replace_with_zeros(owner[key])  # type: ignore[index]
    if number := [x for x in tree_leaves((args, kwargs)) if is_traced_number(x)]:
        number[0].reject_use()  # It is a size.
    template = function(*args, **kwargs)
    values = [_to_tensor(x, template).to(template) for x in items]
    if len(values) > 1:
        return torch.stack(values).reshape(template.shape)
    filled = values[0].expand(template.shape)
    return template.copy_(filled) if name == "fill" else filled.clone()


def _select_index(number: TracedNumber, table: Tensor, index: Any) -> Tensor:
    """Compute `table[index]` as a lookup, if `index` has only slices besides `number`."""
    items = list(index) if type(index) is tuple else [index]
    axes = [axis for axis, item in enumerate(items) if type(item) is not slice]
    if len(axes) != 1 or items[axes[0]] is not number:
        number.reject_use()
    items[axes[0]] = number.tensor.reshape(1)
    return table[tuple(items)].squeeze(axes[0])


def _wrap_function(original: Any, tensor_function: Callable[..., Tensor]) -> Callable[..., Any]:
    """Return `original`, extended to traced numbers."""

    def call_function(*args: Any, **kwargs: Any) -> Any:
        number = next(filter(is_traced_number, args), None)
        if number is None or kwargs or any(isinstance(x, Tensor) for x in args):
            return original(*args, **kwargs)
        return number.apply_function(tensor_function, *args)

    return call_function


class _FloatType(type):
    """The type of a replacement for `float`, which code may both call and pass to `isinstance`."""

    __call__ = staticmethod(_wrap_function(float, Tensor.float))

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, float)


_MATH_WRAPPERS = {
    name: _wrap_function(getattr(math, name), getattr(torch, name)) for name in _MATH_FUNCTIONS
}
# Python's functions read a number in C. By `id`, these are their replacements for traced numbers.
_REPLACEMENTS = {
    id(float): _FloatType("float", (), {}),
    id(min): _wrap_function(min, lambda *values: reduce(torch.minimum, values)),
    id(max): _wrap_function(max, lambda *values: reduce(torch.maximum, values)),
    id(math): SimpleNamespace(**vars(math) | _MATH_WRAPPERS),
    **{id(getattr(math, name)): wrapper for name, wrapper in _MATH_WRAPPERS.items()},
}


@contextmanager
def patch_number_functions(replica: Replica, call: Call) -> Iterator[None]:
    """Replace `float`, `min`, `max` and `math` in each file that applies them to a traced number.

    Raises `NumberUseError` if `call` uses a number in another way.
    """
    with ExitStack() as stack:
        patched_ids = set()
        while call.number_paths:
            try:
                NumberMode().run_call(replica.prepare_call(call), replica.module)
                break
            except NumberUseError as error:
                package = error.namespace.get("__name__", "").partition(".")[0]
                if id(error.namespace) in patched_ids or package in ("torch", "lightning_trt"):
                    raise
                patched_ids.add(id(error.namespace))
                _patch_namespace(error.namespace, stack)
        yield


def _patch_namespace(namespace: dict[str, Any], stack: ExitStack) -> None:
    for name, value in (vars(builtins) | namespace).items():
        if id(value) in _REPLACEMENTS:
            is_global = name in namespace
            stack.callback(
                partial(namespace.update, {name: value})
                if is_global
                else partial(namespace.pop, name)
            )
            namespace[name] = _REPLACEMENTS[id(value)]
