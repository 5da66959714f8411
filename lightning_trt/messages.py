"""The `lightning_trt` logger, which carries all user-facing messages, and formatting helpers."""

from __future__ import annotations

import logging
import re
import sys
from collections.abc import Iterable
from contextlib import nullcontext

log = logging.getLogger("lightning_trt")
_DIRECTORY_PATTERN = re.compile(r"(?<![\w.\])])(?:[A-Za-z]:|~)?[/\\](?:[^\s/\\'\"`]+[/\\])+")


class _ConsoleHandler(logging.Handler):
    """Prints a record, unless a handler of the root logger already writes it to the console."""

    def emit(self, record: logging.LogRecord) -> None:
        console_streams = [*filter(None, (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__))]
        if not any(
            getattr(handler, "stream", None) in console_streams and handler.level <= record.levelno
            for handler in logging.root.handlers
        ):
            stream = sys.stderr if record.levelno > logging.INFO else sys.stdout
            # tqdm clears its progress bars for the message, and redraws them below it.
            tqdm = sys.modules.get("tqdm")
            with tqdm.tqdm.external_write_mode(stream) if tqdm else nullcontext():
                print(self.format(record), file=stream, flush=True)


log.addHandler(_ConsoleHandler(logging.INFO))
log.setLevel(log.level or logging.INFO)
# The onnx_ir passes log every graph edit at INFO, which is Hydra's default level.
_onnx_ir_log = logging.getLogger("onnx_ir")
_onnx_ir_log.setLevel(_onnx_ir_log.level or logging.WARNING)


def format_names(names: Iterable[str], max_count: int = 6) -> str:
    """Join the first `max_count` distinct `names`, and append the number of remaining ones."""
    unique = list(dict.fromkeys(names))
    suffix = f" and {len(unique) - max_count} more" if len(unique) > max_count else ""
    return ", ".join(unique[:max_count]) + suffix


def escape_unprintable(text: str) -> str:
    """Escape control characters, with which a name read from a file could control a terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def describe_exception(error: BaseException) -> str:
    """Return the type name of `error` and the first line of its message, truncated."""
    first_line = str(error).strip().partition("\n")[0]
    return escape_unprintable(f"{type(error).__name__}: {first_line[:300]}")


def strip_directories(text: str) -> str:
    """Remove the directories that other libraries' errors quote, since reports are shared."""
    return _DIRECTORY_PATTERN.sub("", text)
