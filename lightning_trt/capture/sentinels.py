"""Sentinels that raise on access, to detect unused arguments and attributes."""

from __future__ import annotations

from typing import Any, NoReturn

from torch import Tensor

from lightning_trt.capture.operators import list_written_arguments
from lightning_trt.errors import LightningTRTError
from lightning_trt.internals import tree_leaves

# The special methods whose result can affect control flow, and those that only compute a value.
_CONTROL_FLOW_METHODS = (
    *("bool", "len", "iter", "contains", "hash", "index", "int", "float", "str", "format"),
    *("eq", "ne", "lt", "le", "gt", "ge", "fspath", "array", "enter"),
)
_BINARY_METHODS = "add sub mul truediv floordiv mod pow and or xor matmul"
_COMPUTATION_METHODS = (
    *(prefix + name for name in _BINARY_METHODS.split() for prefix in ("", "r")),
    *("neg", "abs", "invert", "round", "call", "getitem", "setitem", "delitem"),
)


class Sentinel:
    """Replaces the value at `path`, and raises on any access."""

    # Reading one of these is not detected, so none has a name that the model's argument may have.
    __slots__ = ("is_accessed", "masked_key_path")

    def __init__(self, path: tuple[Any, ...]) -> None:
        self.masked_key_path = path
        self.is_accessed = False  # Also recorded here, since the model may catch the error.

    def reject_access(self, *_: Any, **__: Any) -> NoReturn:
        self.is_accessed = True
        name = ".".join(map(str, self.masked_key_path))
        raise LightningTRTError(
            f"The model reads its argument `{name}`, whose value no checkpoint holds. Pass "
            "`example_input=` to TRTExportCallback, or run `trainer.test`."
        )

    def handle_computation(self) -> Any:
        self.reject_access()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self.handle_computation()

    def __deepcopy__(self, memo: Any) -> Sentinel:
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        sentinel = next(x for x in tree_leaves((args, kwargs)) if isinstance(x, Sentinel))
        written = list_written_arguments(getattr(func, "__name__", ""), args, kwargs or {})
        writes_tensor = any(isinstance(x, Tensor) for x in written)
        return sentinel.reject_access() if writes_tensor else sentinel.handle_computation()


class TaintSentinel(Sentinel):
    """Propagates through computations, and raises only if it affects control flow or a tensor.

    So incrementing a counter, or appending to a list, is not an access.
    """

    __slots__ = ()

    def handle_computation(self) -> Any:
        return self


for _name in _CONTROL_FLOW_METHODS:
    setattr(Sentinel, f"__{_name}__", Sentinel.reject_access)
for _name in _COMPUTATION_METHODS:
    setattr(Sentinel, f"__{_name}__", lambda self, *_, **__: self.handle_computation())
