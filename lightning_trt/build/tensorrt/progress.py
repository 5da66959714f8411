"""Show the progress of a TensorRT build, which can take minutes, and let Ctrl-C cancel it."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning_trt.progress import show_phase


@contextmanager
def defer_interrupt() -> Iterator[threading.Event]:
    """Defer KeyboardInterrupt to the end of the block, and yield an event that SIGINT sets.

    Python would otherwise raise it inside the logger, where the bindings print it and continue.
    """
    interrupt = threading.Event()
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield interrupt
        return
    signal.signal(signal.SIGINT, lambda number, frame: interrupt.set())
    try:
        yield interrupt
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if interrupt.is_set():
        raise KeyboardInterrupt


@contextmanager
def show_build_progress(trt: Any, config: Any, title: str) -> Iterator[None]:
    """Attach a progress monitor to the builder's `config`, and show the build as a phase."""
    step_counts: dict[str, int] = {}

    class Monitor(trt.IProgressMonitor):
        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            step_counts[phase_name] = num_steps
            set_detail(phase_name)

        def step_complete(self, phase_name: str, step: int) -> bool:
            set_detail(f"{phase_name} {step + 1}/{step_counts.get(phase_name, '?')}")
            return not interrupt.is_set()  # False cancels the build.

        def phase_finish(self, phase_name: str) -> None:
            step_counts.pop(phase_name, None)

    monitor = Monitor()  # The local keeps it alive for as long as TensorRT may call it.
    config.progress_monitor = monitor
    with defer_interrupt() as interrupt, show_phase(title) as set_detail:
        yield
