"""Replay recorded calls under a simulation."""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext, suppress
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from lightning_trt import progress
from lightning_trt.capture.calls import Call
from lightning_trt.capture.modules import Modules, format_module_path
from lightning_trt.capture.replica import Replica, open_replica
from lightning_trt.messages import describe_exception
from lightning_trt.simulation.simulation import Simulation

# Tensors that replace the model's parameters and buffers, by the `id` of the originals.
WeightOverrides = Mapping[int, Tensor] | None

_OUT_OF_MEMORY_WARNING = (
    "The device has no memory left to run {} in FP32, even at batch size 1, so its ranges are not "
    "optimized. Free some memory, or run `QATCallback.calibrate` on the CPU."
)
_FAILURE_WARNING = (
    "Optimizing the ranges of {} failed ({}), so accuracy may be reduced. Compare the engine's "
    "metrics with the float model's."
)


def run_call(
    modules: Modules, simulation: Simulation | None, call: Call, weights: WeightOverrides = None
) -> Any:
    """Return the output of `call` in eval mode, under `simulation` or, with None, in float."""
    with (
        open_replica(modules, call, weights=weights) as replica,
        simulation.apply_plan(replica.modules, call.path) if simulation else nullcontext(),
    ):
        return replica.run_call(call)


def replay_calls(
    modules: Modules,
    simulation: Simulation,
    calls: Iterable[Call],
    batch_statistics: bool = False,
    weights: WeightOverrides = None,
    runner: Callable[[Call, Any], Any] = lambda call, module: call.run_module(module),
) -> None:
    """Run `calls` for the statistics that `simulation` collects. On out-of-memory, halve a batch.

    A call that also fails in float is skipped without a warning: some models reject their training
    arguments in eval mode, or a slice of a batch.
    """
    completed_count = 0
    for path, group in groupby(calls, lambda call: call.path):
        failures = []
        queue = deque(group)
        label = format_module_path(path)
        replica = Replica(modules, path, queue, batch_statistics=batch_statistics, weights=weights)
        with replica.isolate_calls(), simulation.apply_plan(replica.modules, path):
            while queue:
                progress.set_detail(f"{completed_count + 1}/{completed_count + len(queue)}")
                call = queue.popleft()
                try:
                    runner(replica.prepare_call(call), replica.module)
                    completed_count += 1
                except torch.OutOfMemoryError:
                    if half := call.batch_size // 2:
                        queue.append(call.resize_batch(half))
                        queue.append(call.resize_batch(call.batch_size - half, half))
                    else:
                        warnings.warn(_OUT_OF_MEMORY_WARNING.format(label), stacklevel=1)
                except Exception as error:
                    failures.append((call, describe_exception(error)))
        if failures and can_run_call(modules, failures[0][0]):
            warnings.warn(_FAILURE_WARNING.format(label, failures[0][1]), stacklevel=1)


def can_run_call(modules: Modules, call: Call) -> bool:
    """Return whether the float model runs `call` in eval mode."""
    with suppress(Exception):
        run_call(modules, None, call)
        return True
    return False
