"""A log of the shapes, dtypes and constants of the export targets' calls, without tensor data."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import torch

from lightning_trt.artifact.arrays import get_dtype_name
from lightning_trt.artifact.shape_profile import ShapeProfile
from lightning_trt.artifact.trees import KeyPath, Structure
from lightning_trt.capture.calls import Call, TensorSignature
from lightning_trt.capture.structure import from_tree

# This many different calls of one module indicate a constant that changes with every batch.
_MAX_VARIANT_COUNT = 8


@dataclass(frozen=True)
class _Entry:
    """The calls that have one tensor signature."""

    profile: ShapeProfile
    host_indices: tuple[int, ...]
    # One call for each set of constants, with meta tensors.
    variants: Mapping[Structure, Call]
    is_repeated: bool = False
    # The variants that were loaded from a checkpoint, and so are already redacted.
    restored_variants: frozenset[Structure] = frozenset()

    def strip_sample_data(self, variants: Iterable[Call]) -> list[Call]:
        """Return `variants` with sentinels for the constants that differ between samples."""
        calls = list({call.structure: call for call in variants}.values())
        all_constants = [dict(call.structure.iterate_constant_subtrees()) for call in calls]
        is_full = len(calls) == _MAX_VARIANT_COUNT
        stripped_calls = []
        for call, constants in zip(calls, all_constants, strict=True):
            data_paths = []
            for path, value in constants.items():
                is_varying = any(other.get(path, value) != value for other in all_constants)
                is_batched = value.kind == "sequence" and len(value.children) == call.batch_size
                is_per_sample = is_batched and (is_varying or not self.is_repeated)
                if is_per_sample or (is_varying and is_full):
                    data_paths.append(path)
            stripped_calls.append(call.replace_with_sentinels(data_paths))
        return list({call.structure: call for call in stripped_calls}.values())


class CallLog:
    """The shape profile of each tensor signature, separately for training and evaluation."""

    def __init__(self) -> None:
        self._entries: dict[tuple[bool, TensorSignature], _Entry] = {}
        # Calls with a sentinel for each constant that the module was shown not to read.
        self._redacted_calls: list[Call] = []

    def __copy__(self) -> CallLog:
        log = CallLog()
        log._entries = dict(self._entries)
        log._redacted_calls = list(self._redacted_calls)
        return log

    def add_call(self, call: Call, training: bool, profile: ShapeProfile | None = None) -> None:
        """Log `call` with `profile`, which defaults to the call's shapes."""
        key = training, call.tensor_signature
        new_profile = profile or ShapeProfile.from_shapes(call.named_shapes)
        if entry := self._entries.get(key):
            entry = replace(entry, profile=entry.profile | new_profile, is_repeated=True)
        elif len(self._list_entries(call.path, training)) < _MAX_VARIANT_COUNT:
            entry = _Entry(new_profile, (), {}, is_repeated=profile is not None)
        else:  # The log stays bounded. Such a call is exported from its own shapes alone.
            return
        if len(entry.variants) < _MAX_VARIANT_COUNT and call.structure not in entry.variants:
            meta = call.map_tensors(lambda t: torch.empty(t.shape, dtype=t.dtype, device="meta"))
            entry = replace(entry, variants={**entry.variants, call.structure: meta})
        # A call on the CPU has no `host_indices`, so those of an earlier call are kept.
        self._entries[key] = replace(entry, host_indices=call.host_indices or entry.host_indices)

    def merge_entries(self, stored_entries: list[dict[str, Any]]) -> None:
        """Add the shapes and the new tensor signatures from another log's `dump_entries`."""
        other_log = CallLog()
        other_log.load_entries(stored_entries)
        for key, other in other_log._entries.items():
            entry = self._entries.get(key, other)
            entry = replace(entry, host_indices=entry.host_indices or other.host_indices)
            self._entries[key] = replace(entry, profile=entry.profile | other.profile)

    def get_profile(self, call: Call) -> ShapeProfile:
        """Return the profile that spans `call` and all logged calls with its tensors."""
        profiles = [e.profile.select_inputs(call.tensor_names) for e in self._find_supersets(call)]
        return reduce(ShapeProfile.__or__, [*profiles, ShapeProfile.from_shapes(call.named_shapes)])

    def has_varying_constants(self, call: Call) -> bool:
        """Whether the constants of `call`, other than sentinels, differ in nearly every call."""
        subtrees = call.structure.iterate_constant_subtrees()
        paths = [path for path, subtree in subtrees if subtree.kind == "ignored"]
        return _MAX_VARIANT_COUNT in (
            len({x.replace_with_sentinels(paths).structure for x in entry.variants.values()})
            for entry in self._find_supersets(call)
        )

    def list_constants(self, call: Call, path: KeyPath) -> list[Any]:
        """Return the constants or sentinels at `path` in the logged calls that resemble `call`."""
        variants = (x for entry in self._find_supersets(call) for x in entry.variants)
        leaves = (dict(structure.iterate_leaves()).get(path) for structure in variants)
        return [leaf.value for leaf in leaves if leaf is not None and leaf.kind != "tensor"]

    def list_meta_calls(self, path: str) -> list[Call]:
        """Return the logged calls of module `path`: those of evaluation, or else of training."""
        return [
            replace(call, host_indices=entry.host_indices)
            for entry in self._list_entries(path, False) or self._list_entries(path, True)
            for call in entry.strip_sample_data(entry.variants.values())
        ]

    def iterate_unredacted(self) -> Iterator[Call]:
        """Yield each call whose constants no `add_redacted` covers by the time it is reached."""
        for entry in self._entries.values():
            for structure, call in entry.variants.items():
                is_pending = _list_constant_paths(call) and structure not in entry.restored_variants
                if is_pending and self._find_redacted(call) is None:
                    yield replace(call, host_indices=entry.host_indices)

    def add_redacted(self, call: Call) -> None:
        """Record that the module does not read the arguments for which `call` has sentinels."""
        self._redacted_calls.append(call)

    def dump_entries(self, redact: bool = False) -> list[dict[str, Any]]:
        """Serialize the log. With `redact`, keep only the constants that are known to be read."""
        return [
            {
                "module": call.path,
                "training": training,
                "arguments": call.to_trees(include_classes=True),
                "types": {name: get_dtype_name(t) for name, t in call.named_tensors.items()},
                "profile": entry.profile.to_dict(),
                "positional": call.positional_count,
                "on_host": entry.host_indices,
            }
            for (training, _), entry in self._entries.items()
            for call in entry.strip_sample_data(self._iterate_variants(entry, redact))
        ]

    def load_entries(self, stored_entries: list[dict[str, Any]], is_redacted: bool = False) -> None:
        for stored in stored_entries:
            profile = ShapeProfile(*(stored["profile"][key] for key in ("min", "opt", "max")))
            tensors = {
                name: torch.empty(shape, dtype=getattr(torch, stored["types"][name]), device="meta")
                for name, shape in profile.opt.items()
            }
            trees = stored["arguments"]
            try:
                arguments = {name: from_tree(tree, tensors) for name, tree in trees.items()}
            except LookupError:  # An argument's class is not imported in this process.
                continue
            call = Call(stored["module"], arguments, stored["positional"], stored["on_host"])
            self.add_call(call, stored["training"], profile)
        if is_redacted:
            for key, entry in self._entries.items():
                self._entries[key] = replace(entry, restored_variants=frozenset(entry.variants))

    def _iterate_variants(self, entry: _Entry, redact: bool) -> Iterator[Call]:
        for structure, call in entry.variants.items():
            if redact:
                paths = () if structure in entry.restored_variants else _list_constant_paths(call)
                call = self._find_redacted(call) or call.replace_with_sentinels(paths)
            yield call

    def _find_redacted(self, call: Call) -> Call | None:
        """Return `call` with sentinels for its unread constants, or None if those are unknown."""
        for redacted in self._redacted_calls:
            if redacted.tensor_signature == call.tensor_signature:
                result = call.replace_with_sentinels(redacted.structure.ignored_paths)
                if result.to_trees() == redacted.to_trees():
                    return result
        return None

    def _list_entries(self, path: str, training: bool) -> list[_Entry]:
        items = self._entries.items()
        return [e for (mode, signature), e in items if mode == training and signature[0] == path]

    def _find_supersets(self, call: Call) -> list[_Entry]:
        """Return the entries with all tensors of `call` and perhaps labels, evaluation's first."""
        items = sorted(self._entries.items(), key=lambda item: item[0][0])
        required = set(call.tensor_signature)  # It includes the module path.
        return [entry for (_, signature), entry in items if required.issubset(signature)]


def _list_constant_paths(call: Call) -> list[KeyPath]:
    """Return the paths of the constants of `call`, other than None and sentinels."""
    return [
        path
        for path, subtree in call.structure.iterate_constant_subtrees()
        if subtree.kind != "ignored" and (subtree.kind != "constant" or subtree.value is not None)
    ]
