"""Disable a replica's shape-keyed caches, so that a trace records how their values arise."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from torch import Tensor

from lightning_trt.capture.calls import Call
from lightning_trt.capture.members import MemoizedFunction, Reference
from lightning_trt.capture.replica import Replica
from lightning_trt.capture.snapshot import Snapshot
from lightning_trt.capture.structure import is_allclose
from lightning_trt.export.side_effects import select_private_state


@contextmanager
def disable_shape_caches(replica: Replica, call: Call, resized: Call) -> Iterator[Callable]:
    """Yield a function that clears the caches that `resized`, a call with other shapes, fills.

    The function does nothing if clearing them would change the result of `call`.
    """
    snapshot = Snapshot(replica.module, replica.mode)
    with ExitStack() as stack:
        # A memoized function would retain a fake tensor. Its global name or class attribute cannot
        # be copied, so it is temporarily rebound to the wrapped function, which is equivalent.
        for node in snapshot.list_nodes(MemoizedFunction):
            if node.reference.get_value() is node.value:
                stack.callback(node.reference.set_value, node.value)
                node.reference.set_value(node.value.__wrapped__)
        is_resized = resized.shapes != call.shapes
        caches = _find_caches(replica, snapshot, call, resized) if is_resized else {}
        yield partial(_clear_caches, caches)


def _find_caches(
    replica: Replica, snapshot: Snapshot, call: Call, resized: Call
) -> dict[Reference, Any]:
    caches: dict[Reference, Any] = {}
    filled_values = {}
    with suppress(Exception):
        replica.run_call(resized)
        for reference in select_private_state(snapshot.list_changes()):
            if isinstance(reference.key, tuple | int) and reference.parent:
                caches[reference.parent] = _AlwaysMissingCache()
            else:
                caches[reference] = reference.get_value()
        if not caches:
            return caches
        expected = replica.run_call(call)
        filled_values = {reference: reference.get_value() for reference in caches}
        _clear_caches(caches)
        if is_allclose(replica.run_call(call), expected):
            return caches
    for reference, value in filled_values.items():
        reference.set_value(value)
    return {}


def _clear_caches(caches: dict[Reference, Any]) -> None:
    for reference, value in caches.items():
        reference.set_value(_create_empty_like(value))


def _create_empty_like(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.new_empty(0)
    if isinstance(value, list):
        return list(map(_create_empty_like, value))
    return type(value)() if isinstance(value, int | tuple | _AlwaysMissingCache) else value


class _AlwaysMissingCache(dict[Any, Any]):
    """A shape-keyed cache that never reports a hit, and returns the last stored value."""

    def __contains__(self, key: Any) -> bool:
        return False

    def get(self, key: Any, default: Any = None) -> Any:
        return default

    def __setitem__(self, key: Any, value: Any) -> None:
        super().__setitem__("last", value)

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__("last")
