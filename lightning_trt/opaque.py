"""Identify constant arguments by value, consistently between training and deployment."""

from __future__ import annotations

import hashlib
import sys
from typing import Any

import numpy as np

# Marks a default `repr`, which contains a memory address.
_ADDRESS_MARKER = " at 0x"


class Digest(str):
    """The hash that files store in place of a user's string, or of a value that is not JSON."""


def format_value(value: Any, depth: int = 4) -> str:
    """Return a string that is the same for equal values, expanding `depth` levels of attributes."""
    # NumPy abbreviates the `repr` of a long array.
    text = repr(value.tolist() if isinstance(value, np.ndarray | np.generic) else value)
    if _ADDRESS_MARKER in text and depth and not callable(value) and hasattr(value, "__dict__"):
        attributes = (f"{name}={format_value(x, depth - 1)}" for name, x in vars(value).items())
        return f"{type(value).__qualname__}({', '.join(attributes)})"
    if _ADDRESS_MARKER in text and (name := _get_import_name(value)):
        return f"<function {name}>"
    return text


def _get_import_name(value: Any) -> str | None:
    """Return the dotted name of a module-level function, which is stable across processes."""
    module, name = (getattr(value, key, None) for key in ("__module__", "__name__"))
    if not (isinstance(module, str) and isinstance(name, str)):
        return None
    return f"{module}.{name}" if getattr(sys.modules.get(module), name, None) is value else None


def is_comparable(value: Any) -> bool:
    """Whether `format_value` identifies `value` by its content rather than its memory address."""
    return callable(value) or isinstance(value, str) or _ADDRESS_MARKER not in format_value(value)


def compute_digest(value: Any) -> str:
    if isinstance(value, Digest):
        return str(value)
    encoded = format_value(value).encode(errors="backslashreplace")
    return f"sha256:{hashlib.sha256(encoded).hexdigest()}"
