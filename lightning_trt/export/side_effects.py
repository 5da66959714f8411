"""Detect the side effects of a call, and whether its result depends on earlier calls."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from lightning_trt.capture.calls import Call
from lightning_trt.capture.code_names import list_executed_names
from lightning_trt.capture.members import Reference
from lightning_trt.capture.modules import Modules
from lightning_trt.capture.replica import Replica, open_replica
from lightning_trt.capture.sentinels import TaintSentinel
from lightning_trt.capture.snapshot import GLOBAL_GENERATORS, Change, Snapshot
from lightning_trt.capture.structure import is_allclose, map_tensors
from lightning_trt.export.fallback import reject_module


def check_side_effects(modules: Modules, call: Call) -> None:
    """Raise `NotExportableError` unless `call` is deterministic and its only state is a cache."""
    with open_replica(modules, call) as replica:
        for reference in replica.escaping_references:
            reject_module(
                call.path,
                f"accesses the model's modules through `{reference.name}`, a global variable, "
                "class attribute or closure. Access them through `self`",
            )
        run = partial(replica.run_call, call)
        snapshot = _take_snapshot(replica, call)
        first_result = map_tensors(Tensor.clone, run())
        changes = snapshot.list_changes()
        for change in changes:
            if change.is_draw and not change.is_external:
                _reject_random_draw(call.path, change)
        written = select_private_state(changes)
        first_values = {x: map_tensors(Tensor.clone, x.get_value()) for x in written}
        # The first run has filled any global cache, so a value that changes again is state.
        has_external_change = any(change.is_external for change in changes)
        snapshot = _take_snapshot(replica, call) if has_external_change else snapshot
        is_repeatable = is_allclose(run(), first_result)
        if has_external_change:
            _check_external_changes(call.path, snapshot, run)
        if not is_repeatable and not written:
            reject_module(call.path, "is not deterministic: two calls with one input differ")
        unstable = [x for x in written if not is_allclose(x.get_value(), first_values[x])]
        read = select_read_references(written, run, first_result)
        state = [x for x in read if x in unstable or not is_repeatable]
    if read and not state and _is_order_dependent(modules, call, read):
        state = read
    if state:
        reject_module(call.path, f"keeps state in `{state[0].name}`, which an engine cannot do")


def has_side_effects(modules: Modules, call: Call) -> bool:
    """Whether `call` logs, counts or stores anything, other than in a cache that it reads."""
    with open_replica(modules, call) as replica:
        run = partial(replica.run_call, call)
        snapshot = _take_snapshot(replica, call)
        result = map_tensors(Tensor.clone, run())
        written = select_private_state(snapshot.list_changes())
        if snapshot.has_output():
            return True
        return len(select_read_references(written, run, result)) < len(written)


def select_read_references(
    references: Sequence[Reference], run: Callable[[], Any], expected: Any
) -> list[Reference]:
    """Return those of a replica's `references` whose values `run` needs to return `expected`."""
    if not references or not _is_any_read(references, run, expected):
        return []
    return [x for x in references if len(references) == 1 or _is_any_read([x], run, expected)]


def _is_any_read(references: Sequence[Reference], run: Callable[[], Any], expected: Any) -> bool:
    sentinels = [TaintSentinel((reference.name,)) for reference in references]
    with ExitStack() as stack:
        for reference, sentinel in zip(references, sentinels, strict=True):
            stack.callback(reference.set_value, reference.get_value())
            reference.set_value(sentinel)
        try:
            return not is_allclose(run(), expected) or any(x.is_accessed for x in sentinels)
        except Exception:
            return True


def _check_external_changes(path: str, snapshot: Snapshot, run: Callable[[], Any]) -> None:
    """Raise if `run`, and not another thread, changed a global or a generator since `snapshot`."""
    changes = [change for change in snapshot.list_changes() if change.is_external]
    executed = list_executed_names(run) if changes else []
    names = {name for name, _ in executed}
    generator_types = (random.Random, np.random.RandomState)
    if any(isinstance(getattr(value, "__self__", None), generator_types) for _, value in executed):
        names.add("random")
    for change in changes:
        if change.reference.holder is GLOBAL_GENERATORS:
            if "random" in names:
                _reject_random_draw(path, change)
        elif not names.isdisjoint(change.reference.name.split(".")):
            reject_module(
                path,
                f"writes to `{change.reference.name}`, a global variable or class attribute, which "
                "exporting changes and an engine cannot update. Move that value into the module",
            )


def _reject_random_draw(path: str, change: Change) -> NoReturn:
    reject_module(path, f"draws from `{change.reference.name}`, which an engine cannot do")


def _take_snapshot(replica: Replica, call: Call) -> Snapshot:
    leaves = call.structure.iterate_leaves()
    constants = {".".join(map(str, path)): replica.get_copy(leaf.value) for path, leaf in leaves}
    return Snapshot(replica.module, replica.mode, constants)


def select_private_state(changes: Sequence[Change]) -> list[Reference]:
    """Exclude external state, and hooks, which transformers registers in the first call."""
    return [x.reference for x in changes if not x.is_external and not x.reference.is_hook]


def _is_order_dependent(modules: Modules, call: Call, references: Sequence[Reference]) -> bool:
    """Whether an earlier call changes the result or `references`.

    That is not so for a cache, or for a list that each call refills.
    """
    names = {reference.name for reference in references}

    def run_calls(*calls: Call) -> Any:
        with open_replica(modules, calls[0]) as replica:
            snapshot = _take_snapshot(replica, calls[0])
            results = [replica.run_call(x) for x in calls]
            written = (x for x in select_private_state(snapshot.list_changes()) if x.name in names)
            return results[-1], [x.get_value() for x in sorted(written, key=lambda x: x.name)]

    perturbed = call.map_tensors(_perturb_values)
    for earlier, last in ((perturbed, call), (call, perturbed)):
        expected = run_calls(last)
        if not is_allclose(run_calls(earlier, last), expected):
            return True
    return False


def _perturb_values(tensor: Tensor) -> Tensor:
    """Change every statistic of floats. Integers are only rolled: new values may be invalid."""
    return tensor * 0.75 + 0.01 if tensor.is_floating_point() else torch.roll(tensor, 1)
