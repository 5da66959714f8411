"""The user's options for TensorRT's builder."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from typing import Any

from pydantic import ByteSize, TypeAdapter

from lightning_trt.arguments import check_choice

HARDWARE_COMPATIBILITY_LEVELS = ("none", "same_compute_capability", "ampere_plus")
OPTIMIZATION_LEVELS = range(6)
# A value below 1 MiB is too small as bytes, and was probably meant as MiB, as in `trtexec`.
_WORKSPACE_BYTES = range(1 << 20, 1 << 50)


@dataclass(frozen=True)
class BuildOptions:
    """Builder settings. The field names are public options, and keys of stored files."""

    # The bytes of scratch memory that a kernel may use. None for a fraction of the free memory.
    workspace: int | None = None
    # How long the builder searches for fast kernels.
    optimization_level: int = 3
    # Whether later TensorRT versions run the engine, which then embeds a runtime (host code).
    version_compatible: bool = False
    # Which GPUs run the engine, besides the model that built it.
    hardware_compatibility: str = "none"
    # Whether a build on a GPU times several lowerings and keeps the fastest correct engine.
    autotune: bool = False

    def __post_init__(self) -> None:
        if self.workspace is not None and not _is_in_range(self.workspace, _WORKSPACE_BYTES):
            raise self._make_error("workspace", 'a size of 1 MiB or more, like "2GiB", or "auto"')
        if not _is_in_range(self.optimization_level, OPTIMIZATION_LEVELS):
            raise self._make_error("optimization_level", "an int from 0 to 5")
        for name in ("version_compatible", "autotune"):
            if not isinstance(getattr(self, name), bool):
                raise self._make_error(name, "True or False")
        levels = HARDWARE_COMPATIBILITY_LEVELS
        check_choice(self.hardware_compatibility, levels, "hardware_compatibility")

    def apply_overrides(self, overrides: Mapping[str, Any] | None) -> BuildOptions:
        """Return these options with `overrides`, where the workspace may be text such as "2GiB"."""
        if not isinstance(overrides, Mapping | None):
            raise TypeError(
                f"`build` is a {type(overrides).__name__}. Give a dict, such as "
                '`build={"workspace": "2GiB", "optimization_level": 5}`.'
            )
        values = dict(overrides or {})
        names = [field.name for field in fields(self)]
        if unknown := [name for name in values if name not in names]:
            raise ValueError(f"`build` has no option {unknown[0]!r}. Choose from {names}.")
        if isinstance(size := values.get("workspace"), str):
            with suppress(ValueError):  # `__post_init__` then rejects the text.
                parse = TypeAdapter(ByteSize).validate_python
                values["workspace"] = None if size == "auto" else int(parse(size))
        return replace(self, **values)

    def _make_error(self, name: str, expected: str) -> ValueError:
        return ValueError(f"`{name}` is {getattr(self, name)!r}. Give {expected}.")


def _is_in_range(value: Any, allowed: range) -> bool:
    return type(value) is int and value in allowed


DEFAULT_OPTIONS = BuildOptions()
