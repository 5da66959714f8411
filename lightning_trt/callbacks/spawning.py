"""Send a callback's state from a spawned worker to its parent process."""

from __future__ import annotations

import os
import secrets
import tempfile
import weakref
from pathlib import Path
from typing import Any

import torch


class WorkerStateFile:
    """Under `ddp_spawn`, Lightning returns the weights to the parent, but no callback state."""

    def __init__(self) -> None:
        self._path = Path(tempfile.gettempdir(), f"lightning-trt-{secrets.token_hex(16)}.pt")
        weakref.finalize(self, _remove_file, self._path, os.getpid())
        self._last_token = ""

    def write_state(self, state: dict[str, Any]) -> None:
        self._path.unlink(missing_ok=True)
        self._path.touch(mode=0o600, exist_ok=False)
        torch.save((secrets.token_hex(8), state), self._path)

    def read_new_state(self) -> dict[str, Any] | None:
        """Return the last written state, or None if this instance has already read it."""
        if not self._path.exists():
            return None
        token, state = torch.load(self._path, weights_only=True)
        is_new = token != self._last_token
        self._last_token = token
        return state if is_new else None


def _remove_file(path: Path, creator_pid: int) -> None:
    if os.getpid() == creator_pid:  # A forked worker inherits the finalizer.
        path.unlink(missing_ok=True)
