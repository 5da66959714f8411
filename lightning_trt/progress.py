"""Show phases that run longer than `DELAY_SECONDS`, as one tqdm line or as log lines.

Phases nest, and the innermost is shown.
"""

from __future__ import annotations

import logging
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any, Literal, TypeVar

from lightning_trt.messages import escape_unprintable, log

T = TypeVar("T")
# "bar" falls back to "log" without a terminal, or without tqdm.
Style = Literal["bar", "log", "none"]

DELAY_SECONDS = 1.0
# The minimum time between two log lines about the same phase.
_REPEAT_INTERVAL_SECONDS = 30.0


class _Display:
    """The output of one outermost phase and of the phases inside it."""

    def __init__(self, style: Style) -> None:
        self._stream = sys.stderr  # The exporter redirects stderr while it runs.
        can_draw = self._stream is not None and self._stream.isatty() and find_spec("tqdm")
        self._style = "log" if style == "bar" and not can_draw else style
        self._logged_title = ""
        self._logged_time = 0.0
        self.lock = threading.RLock()
        self.bar: Any = None
        # The detail of each running phase by its title and an identifier, outermost first.
        self.phases: dict[tuple[str, object], str] = {}

    def show_innermost(self, is_slow: bool = False) -> None:
        """Update the output. Only a phase that `is_slow` starts a bar, or logs a new title."""
        with self.lock:
            (title, _), detail = next(reversed(self.phases.items()))
            text = escape_unprintable(f"{title} ({detail})" if detail else title)
            if self.bar is not None:
                self.bar.set_description_str(text)
            elif self._style == "bar" and is_slow:
                from tqdm import tqdm

                options: Any = {"bar_format": "{desc}", "leave": False, "dynamic_ncols": True}
                self.bar = tqdm(desc=text, file=self._stream, **options)
            elif self._style == "log":
                is_due = time.monotonic() - self._logged_time >= _REPEAT_INTERVAL_SECONDS
                if (is_slow and title != self._logged_title) or (self._logged_title and is_due):
                    self._logged_title = title
                    self._logged_time = time.monotonic()
                    log.info("%s ...", text)

    def set_detail(self, detail: str) -> None:
        with self.lock:
            self.phases[next(reversed(self.phases))] = detail
            self.show_innermost()

    def close_bar(self) -> None:
        if self.bar is not None:
            self.bar.close()
            self._stream.write("\r")  # Below another bar, tqdm leaves the cursor mid-line.


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.display: _Display | None = None
        self.styles: dict[object, Style] = {}  # The last one applies.


_state = _ThreadState()


@contextmanager
def use_style(style: Style) -> Iterator[None]:
    """Use `style` for the phases that this thread starts in the block. Blocks may overlap."""
    styles = _state.styles
    styles[key := object()] = style
    try:
        yield
    finally:
        del styles[key]


@contextmanager
def show_phase(title: str) -> Iterator[Callable[[str], None]]:
    """Show `title` while the block or decorated function runs. Yield a thread-safe `set_detail`."""
    display = _state.display or _Display(next(reversed(_state.styles.values()), "bar"))
    _state.display = display
    with display.lock:
        display.phases[key := (title, object())] = ""
    display.show_innermost()
    # Most phases are one blocking call, in which no code of ours could notice the delay.
    timer = threading.Timer(DELAY_SECONDS, display.show_innermost, [True])
    timer.start()
    try:
        yield display.set_detail
    finally:
        timer.cancel()
        timer.join()
        with display.lock:
            del display.phases[key]
        if display.phases:
            display.show_innermost()
        else:
            _state.display = None
            display.close_bar()


def set_detail(detail: str) -> None:
    """Show `detail` after the title of the innermost phase, if there is one."""
    if (display := _state.display) is not None:
        display.set_detail(detail)


def track_items(items: Collection[T], title: str) -> Iterator[T]:
    """Yield `items` inside a phase that counts them. Use it directly in a `for` statement."""
    with show_phase(title):
        for index, item in enumerate(items, 1):
            set_detail(f"{index}/{len(items)}")
            yield item


def _clear_before_record(record: logging.LogRecord) -> bool:
    """Erase the bar, so that `record` starts a line in any handler."""
    if _state.display is not None and _state.display.bar is not None:
        _state.display.bar.clear()
    return True


log.addFilter(_clear_before_record)
