"""Remove values from the arguments of a call."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from lightning_trt.artifact.trees import KeyPath
from lightning_trt.capture.calls import Call


def omit_values(call: Call, paths: Collection[KeyPath]) -> Call:
    """Return `call` without the values at `paths`. Items of sequences and objects become None.

    The arguments after an omitted positional argument are passed by keyword.
    """
    tensors = (
        tensor
        for tensor, key_path in zip(
            call.tensors, call.structure.iterate_tensor_paths(), strict=True
        )
        if not any(key_path[: len(path)] == path for path in paths)
    )
    arguments = call.structure.replace_subtrees(dict.fromkeys(paths)).rebuild_value(tensors)
    names = list(call.arguments)[: call.positional_count]
    omitted_indices = (index for index, name in enumerate(names) if name not in arguments)
    return replace_arguments(call, arguments, next(omitted_indices, len(names)))


def replace_arguments(call: Call, arguments: dict[str, Any], positional_count: int) -> Call:
    """Return `call` with new `arguments`. Host tensors of `call` remain host tensors."""
    old_paths = list(call.structure.iterate_tensor_paths())
    host_paths = {old_paths[index] for index in call.host_indices}
    call = replace(call, arguments=arguments, positional_count=positional_count)
    new_paths = enumerate(call.structure.iterate_tensor_paths())
    return replace(call, host_indices=tuple(i for i, path in new_paths if path in host_paths))
