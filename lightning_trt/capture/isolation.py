"""Isolate a replica's torch calls from the user's tensors, random generators and settings."""

from __future__ import annotations

import re
import threading
from collections.abc import Iterable
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_trt.capture.operators import RANDOM_OPERATORS, list_written_arguments
from lightning_trt.internals import (
    TorchDispatchMode,
    disable_tracing,
    is_dense_tensor,
    list_schema_arguments,
    tree_map_only,
)

# `torch.export` changes the state of the whole process, and so excludes all other replica calls.
REPLICA_LOCK = threading.RLock()
# With one of these arguments set, a norm updates its running statistics.
_UPDATE_FLAGS = ("training", "use_input_stats")
_RANDOM_IF_TRAINING = re.compile(r".*dropout.*|rrelu_?")


class _EagerStance:
    """Disables `torch.compile` from the first `__enter__` in any thread to the last `__exit__`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._user_count = 0
        self._stack = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._user_count:
                self._stack.enter_context(torch.compiler.set_stance("force_eager"))
            self._user_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._user_count -= 1
            if not self._user_count:
                self._stack.close()


EAGER_STANCE = _EagerStance()


class IsolationMode(TorchFunctionMode):
    """In this thread: copy on write, private random generators, and no autocast.

    The first write to protected storage copies it. From then on each operator gets the copy,
    through whichever tensor or view refers to the original.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        # Whether the model's own code enabled autocast, which this mode then disabled.
        self.has_disabled_autocast = False
        self._device_type = device.type
        self._generators = _PrivateGenerators()
        # By the address of a storage: the storage, and the replica's own tensors that use it.
        self._protected: dict[int, tuple[Any, list[Tensor]]] = {}
        self._copies: dict[int, tuple[Any, Any]] = {}

    def protect_tensors(self, tensors: Iterable[Tensor], is_owned: bool) -> None:
        """Make `tensors` copy-on-write. If `is_owned`, a write rebinds their `data` to the copy."""
        with disable_tracing():
            for tensor in map(self.redirect_tensor, tensors):
                if address := _get_address(tensor):
                    _, owned = self._protected.setdefault(address, (tensor.untyped_storage(), []))
                    if is_owned:
                        owned.append(tensor)

    def redirect_tensor(self, tensor: Tensor) -> Tensor:
        """Return the same view as `tensor` on the copy of its storage, if there is a copy."""
        while self._copies and (address := _get_address(tensor)) in self._copies:
            layout = tensor.storage_offset(), tensor.shape, tensor.stride()
            tensor = tensor.new_empty(0).set_(self._copies[address][1], *layout)
        return tensor

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.is_autocast_enabled(self._device_type):
            self.has_disabled_autocast = True
            torch.set_autocast_enabled(self._device_type, False)
        if torch.compiler.is_exporting():
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        for tensor in _list_written_tensors(func, name, args, kwargs):
            self._copy_storage(self.redirect_tensor(tensor))
        if self._copies:
            args, kwargs = tree_map_only(Tensor, self.redirect_tensor, (args, kwargs))
        if _is_random(name) or (_is_random_if_training(name) and kwargs.get("training", True)):
            with self._generators:
                return func(*args, **kwargs)
        return func(*args, **kwargs)

    def _copy_storage(self, tensor: Tensor) -> None:
        if (address := _get_address(tensor)) in self._protected:
            storage, owned = self._protected.pop(address)
            # The original stays referenced, so that no other tensor gets its address.
            self._copies[address] = storage, storage.clone()
            for alias in owned:
                alias.data = self.redirect_tensor(alias)


class _PrivateGenerators(TorchDispatchMode):
    """Makes random operators draw from private seeded generators, one for each device."""

    def __init__(self) -> None:
        super().__init__()
        self._generators: dict[torch.device, torch.Generator] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (overload := _find_seeded_overload(func)) is None or kwargs.get("generator"):
            return func(*args, **kwargs)
        devices = (x.device for x in args if isinstance(x, Tensor))
        device = torch.device(kwargs.get("device") or next(devices, "cpu"))
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(0)
        return overload(*args, **kwargs | {"generator": self._generators[device]})


@cache
def _find_seeded_overload(operator: Any) -> Any:
    """Return the overload of an ATen operator that has its arguments and a keyword `generator`."""
    expected = [x for x in list_schema_arguments(operator) if x[0] != "generator"]
    for name in operator.overloadpacket.overloads():
        arguments = list_schema_arguments(overload := getattr(operator.overloadpacket, name))
        other_arguments = [x for x in arguments if x[0] != "generator"]
        if len(arguments) > len(expected) and other_arguments == expected:
            return overload
    return None


@cache
def _is_random(name: str) -> bool:
    return RANDOM_OPERATORS.fullmatch(name.strip("_").partition(".")[0]) is not None


@cache
def _is_random_if_training(name: str) -> bool:
    return _RANDOM_IF_TRAINING.fullmatch(name) is not None


def _list_written_tensors(function: Any, name: str, args: Any, kwargs: Any) -> list[Tensor]:
    written: Any = list_written_arguments(name, args, kwargs)
    if function is F.embedding and kwargs.get("max_norm") is not None:
        written = args[1:2]
    elif function in (F.batch_norm, F.instance_norm) and any(map(kwargs.get, _UPDATE_FLAGS)):
        written = [*args[1:3], kwargs.get("running_mean"), kwargs.get("running_var")]
    return [tensor for tensor in written if isinstance(tensor, Tensor)]


def _get_address(tensor: Tensor) -> int:
    """Return the address of the tensor's storage, or 0 if it has none."""
    if nn.parameter.is_lazy(tensor) or not is_dense_tensor(tensor) or tensor.is_meta:
        return 0
    return tensor.untyped_storage().data_ptr()
