"""Print the output of the commands."""

from __future__ import annotations

import os
import sys

from lightning_trt.messages import escape_unprintable

_ANSI_CODES = {"bold": 1, "red": 31, "green": 32, "yellow": 33}


def print_line(text: str = "", style: str | None = None) -> None:
    """Print `text` with its control characters escaped, since paths and names come from files."""
    text = escape_unprintable(text)
    is_monochrome = os.environ.get("NO_COLOR") or os.environ.get("TERM", "dumb") == "dumb"
    if style is not None and not is_monochrome and sys.stdout.isatty():
        text = f"\x1b[{_ANSI_CODES[style]}m{text}\x1b[0m"
    print(text, flush=True)
