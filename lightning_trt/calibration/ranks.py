"""The ranks of a distributed run, and the collectives between them."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed
from torch import Tensor

from lightning_trt.errors import LightningTRTError
from lightning_trt.internals import extend_collective_timeout
from lightning_trt.messages import log

T = TypeVar("T")

# Calibrating, exporting or building a large model can take hours.
_LONG_TASK_TIMEOUT = timedelta(days=1)


@dataclass(frozen=True)
class Ranks:
    """This process's rank. All ranks must call all methods except `log_info` in the same order."""

    rank: int = 0
    world_size: int = 1

    def log_info(self, text: str) -> None:
        if not self.rank:
            log.info(text)

    def extend_timeout(self) -> AbstractContextManager[None]:
        """Extend the timeout of all collectives, for a block in which one rank has a long task."""
        is_distributed = self.world_size > 1
        return extend_collective_timeout(_LONG_TASK_TIMEOUT) if is_distributed else nullcontext()

    @torch.inference_mode(False)
    def gather_objects(self, value: T) -> list[T]:
        """Return every rank's `value`, in rank order, within the process group's timeout."""
        values: list[Any] = [value] * self.world_size
        if self.world_size > 1:
            torch.distributed.all_gather_object(values, value)
        return values

    def reduce_mean(self, tensor: Tensor) -> Tensor:
        if self.world_size > 1:
            torch.distributed.all_reduce(tensor)
        return tensor / self.world_size

    def run_on_all(self, action: Callable[[], T]) -> T:
        """Run `action` on every rank and return rank 0's result. If one rank fails, all do.

        `action` may be a long task on some ranks, so the timeout is extended.
        """
        with self.extend_timeout():
            try:
                result = action()
            except Exception as error:
                self.gather_objects((None, f"Rank {self.rank} failed: {error}"))
                raise
            results = self.gather_objects((result, ""))
        for _, error_message in results:
            if error_message:
                raise LightningTRTError(error_message)
        return results[0][0]
