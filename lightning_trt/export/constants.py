"""Distinguish the constant arguments that a module reads from unread batch metadata."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from enum import Enum
from typing import Any

from lightning_trt import opaque
from lightning_trt.artifact.trees import KeyPath, Structure
from lightning_trt.capture.calls import Call
from lightning_trt.capture.modules import Modules
from lightning_trt.capture.sentinels import Sentinel
from lightning_trt.export.equivalence import RunResult, record_run
from lightning_trt.export.fallback import reject_module

# Limits the number of runs that one enum argument costs.
_MAX_SINGLETON_COUNT = 32


def validate_and_mask_constants(modules: Modules, call: Call) -> Call:
    """Apply `mask_unread_constants`, and raise if a remaining constant cannot be serialized."""
    call = mask_unread_constants(modules, call)
    for path, subtree in call.structure.iterate_constant_subtrees():
        values = subtree.iterate_constants()
        if not all(isinstance(x, Sentinel) or opaque.is_comparable(x) for x in values):
            name = ".".join(map(str, path))
            reject_module(call.path, f"reads the argument `{name}`, which cannot be serialized")
    return call


def mask_unread_constants(modules: Modules, call: Call) -> Call:
    """Return `call` with a sentinel for each constant that the module does not read.

    File names and ids may then have any value, and are not stored. A container without tensors is
    first tested as a whole, since its keys may be sample data too.
    """
    pending = _group_constants(call.structure, [()])
    if not pending:
        return call
    expected = record_run(modules, call)
    all_paths = [path for paths in pending for path in paths]
    if len(pending) > 1 and _is_unread(modules, call, expected, all_paths, []):
        return call.replace_with_sentinels(all_paths)
    unread: list[KeyPath] = []
    while pending:
        paths = pending.pop()
        if _is_unread(modules, call, expected, paths, unread):
            unread += paths
        else:
            pending += _group_constants(call.structure, paths)
    return call.replace_with_sentinels(unread)


def _group_constants(arguments: Structure, parents: Sequence[KeyPath]) -> list[list[KeyPath]]:
    """Return the maximal tensor-free subtrees below `parents`, grouped across list indices."""
    constant_paths = [path for path, _ in arguments.iterate_constant_subtrees()]
    groups: dict[KeyPath, list[KeyPath]] = defaultdict(list)
    for parent in parents:
        if parent not in constant_paths:
            for path in _find_constants(arguments.get_child(parent), parent):
                groups[tuple(key for key in path if type(key) is not int)].append(path)
    return list(groups.values())


def _find_constants(structure: Structure, prefix: KeyPath) -> Iterator[KeyPath]:
    for key, child in zip(structure.keys, structure.children, strict=True):
        if child.has_tensors:
            yield from _find_constants(child, (*prefix, key))
        elif child.kind != "constant" or not (child.value is None or callable(child.value)):
            yield (*prefix, key)


def _is_unread(
    modules: Modules, call: Call, expected: RunResult, paths: list[KeyPath], unread: list[KeyPath]
) -> bool:
    """Whether the result is independent of the values at `paths`, with those at `unread` masked."""
    leaves = dict(x for path in paths for x in call.structure.get_child(path).iterate_leaves(path))
    values = [leaves[path].value for path in paths if path in leaves]
    # A sentinel cannot detect `is`, so each singleton that the code may compare with is tested.
    singletons: list[Any] = [None]
    for value_type in {type(value) for value in values if isinstance(value, bool | Enum)}:
        singletons += [False, True] if value_type is bool else list(value_type)
    if len(singletons) > _MAX_SINGLETON_COUNT:
        return False
    masked = call.replace_with_sentinels([*unread, *paths])
    trials = [masked, *(masked.replace_constants(dict.fromkeys(paths, x)) for x in singletons)]
    if list(leaves) != paths:  # Code may read a container only after an `isinstance` check.
        trials.append(call.replace_with_sentinels([*unread, *leaves]))
    for trial in trials:
        try:
            actual = record_run(modules, trial)
        except Exception:
            return False
        if not expected.is_subset_of(actual) or not actual.is_subset_of(expected):
            return False
        if trial is masked and restore_constants(actual.structure, call) != expected.structure:
            return False
    constants = (value for trial in trials for value in trial.structure.iterate_constants())
    return not any(isinstance(value, Sentinel) and value.is_accessed for value in constants)


def restore_constants(result: Structure, call: Call) -> Structure:
    """Replace each sentinel in `result` with the constant of `call` that it masked."""
    arguments = dict(call.structure.walk_subtrees())
    replacements = {
        path: arguments[source]
        for path, leaf in result.iterate_leaves()
        if isinstance(leaf.value, Sentinel)
        and (source := leaf.value.masked_key_path)
        and source in arguments
    }
    return result.replace_subtrees(replacements) if replacements else result


def check_result_strings(result: Structure, call: Call) -> None:
    """Raise if the manifest would have to store a string derived from the call's arguments."""
    strings = [x for x in call.structure.iterate_constants() if type(x) is str and x]
    for value in result.iterate_constants():
        if type(value) is str and any(string in value for string in strings):
            reject_module(call.path, "returns a string that contains one of its arguments")
