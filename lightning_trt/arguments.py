"""Validate user arguments early. `argument` is always the name to show in the error message."""

from __future__ import annotations

import math
import operator
import os
from collections.abc import Collection, Mapping, Sequence, Set
from numbers import Real
from pathlib import Path
from typing import Any

Shape = tuple[int, ...]
# The value of `shapes=`: a minimum, optimal and maximum shape for each input that it names.
ShapesArgument = Mapping[str, tuple[Shape, Shape, Shape]]


def parse_strings(value: Any, argument: str) -> tuple[str, ...]:
    items = () if value is None else (value,) if isinstance(value, str) else value
    if not isinstance(items, Sequence | Set) or not all(isinstance(item, str) for item in items):
        raise TypeError(
            f"`{argument}` takes a string or a list of strings, not the "
            f"{type(value).__name__} {value!r:.60}."
        )
    return tuple(items)


def check_choice(value: str, choices: Collection[str], argument: str) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"`{argument}` is {value!r}. Choose one of {list(choices)}.")
    return value


def check_schedule_point(value: float, argument: str, end_allowed: bool) -> float:
    """Return `value` if it is a batch count, or a fraction below 1.0 (or 1.0 if `end_allowed`)."""
    is_batch_count = type(value) is int and value >= 0
    is_fraction = isinstance(value, float) and (0 <= value < 1 or (end_allowed and value == 1))
    if not is_batch_count and not is_fraction:
        raise ValueError(
            f"`{argument}` is {value!r}. Pass a number of batches as an int, or a fraction of the "
            f"run as a float from 0.0 {'to' if end_allowed else 'to below'} 1.0."
        )
    return value


def check_positive_count(value: int | None, argument: str) -> int | None:
    if value is not None and (type(value) is not int or value < 1):
        raise ValueError(f"`{argument}` is {value!r}. Pass a positive int, or None.")
    return value


def parse_tolerance(value: Any) -> float | dict[str, float] | None:
    if value is None:
        return None
    limits = dict(value) if isinstance(value, Mapping) else {"": value}
    if not limits or not all(
        isinstance(name, str) and isinstance(x, Real) and x is not True and 0 <= float(x) < math.inf
        for name, x in limits.items()
    ):
        raise ValueError(
            f"`tolerance` is {value!r:.80}. Pass a finite, non-negative number for each metric, "
            'such as `{"val_acc": 0.005}`, or one number for all.'
        )
    limits = {name: float(limit) for name, limit in limits.items()}
    return limits if isinstance(value, Mapping) else limits[""]


def expand_user(path: str | os.PathLike[str]) -> str:
    """Replace a leading `~` by the home directory. Apply this to every user-supplied path.

    The rest is unchanged, so a URL or a library name such as `./libplugin.so` keeps its meaning.
    """
    return os.path.expanduser(path)  # noqa: PTH111


def expand_path(path: str | os.PathLike[str]) -> Path:
    return Path(expand_user(path))


def parse_local_directory(value: str | os.PathLike[str] | None) -> Path | None:
    if value is not None and "://" in os.fspath(value):
        raise ValueError(
            f"The export directory {os.fspath(value)!r} is not on a local file system. Pass a "
            "local `dirpath` to TRTExportCallback, and copy that directory afterwards."
        )
    return None if value is None else expand_path(value).absolute()


def parse_shapes(value: Mapping[str, Any] | None) -> ShapesArgument:
    """Return the min, opt and max shape of each input that the `shapes` argument names."""
    usage = 'Write it as `shapes={"x": [(1, 3, 32, 32), (8, 3, 32, 32), (64, 3, 32, 32)]}`.'
    if not isinstance(value, Mapping | None):
        raise TypeError(f"`shapes` is a {type(value).__name__}. {usage}")
    profiles = {}
    for name, entry in (value or {}).items():
        try:
            is_mapping = isinstance(entry, Mapping)
            bounds = [entry[key] for key in ("min", "opt", "max")] if is_mapping else entry
            low, optimal, high = (tuple(map(operator.index, shape)) for shape in bounds)
            is_valid = all(0 <= a <= b <= c for a, b, c in zip(low, optimal, high, strict=True))
        except (KeyError, TypeError, ValueError):
            is_valid = False
        if not is_valid:
            raise ValueError(
                f"`shapes[{name!r}]` is {entry!r}. Expected three shapes of equal rank with "
                f"0 <= min <= opt <= max in each dimension. {usage}"
            )
        profiles[name] = low, optimal, high
    return profiles


def parse_pattern_choices(value: Any, choices: Collection[str], argument: str) -> dict[str, str]:
    """Map each wildcard pattern to one of `choices`. A single choice applies to the pattern "*"."""
    mapping = value if isinstance(value, Mapping) else {"*": value}
    patterns = parse_strings(list(mapping), argument)
    return {pattern: check_choice(mapping[pattern], choices, argument) for pattern in patterns}
