"""Measure the latency of a runner and of its kernels."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from time import perf_counter

import numpy as np

from lightning_trt import progress
from lightning_trt.artifact import arrays, synthetic
from lightning_trt.artifact.arrays import Array, Tensor
from lightning_trt.artifact.manifest import Partition
from lightning_trt.runtime.runner import Runner

_CPU_SECONDS = 0.3
# A GPU needs time to raise its clocks, and TensorRT-RTX to specialize its kernels.
_GPU_SECONDS = 2.0
_WARM_UP_FRACTION = 0.2
_MIN_RUNS = 3
_MAX_RUNS = 2000
_PROFILED_RUNS = 15

_Inputs = Mapping[str, Tensor]


@dataclass(frozen=True)
class Latency:
    """Wall time from a call to its finished outputs. With few runs, p99 is nearly the maximum."""

    median_ms: float
    p99_ms: float
    runs: int


@progress.show_phase("Timing the engine")
def measure_latency(runner: Runner, inputs: _Inputs, seconds: float | None = None) -> Latency:
    """Warm up and time `runner`, for about `seconds` in total but at least three calls."""
    if seconds is None:
        seconds = _GPU_SECONDS if runner.on_gpu else _CPU_SECONDS
    _time_calls(runner, inputs, seconds * _WARM_UP_FRACTION, min_runs=1)
    times = _time_calls(runner, inputs, seconds * (1 - _WARM_UP_FRACTION), _MIN_RUNS)
    median_ms, p99_ms = np.percentile(times, [50, 99]) * 1e3
    return Latency(float(median_ms), float(p99_ms), len(times))


@progress.show_phase("Timing the kernels")
def profile_kernels(runner: Runner, inputs: _Inputs) -> dict[str, float]:
    """Return each kernel's median milliseconds per call, by name. Empty on a CPU backend.

    Call `measure_latency` first: it warms up `runner`, and must not include the profiler.
    """
    if not runner.on_gpu:
        return {}
    times: dict[str, list[float]] = defaultdict(lambda: [0.0] * _PROFILED_RUNS)
    run_index = 0

    def add_time(name: str, milliseconds: float) -> None:
        times[name][run_index] += milliseconds  # A kernel in a loop is reported per iteration.

    runner.attach_profiler(add_time)
    for run_index in range(_PROFILED_RUNS):  # noqa: B007
        runner(inputs)
        runner.synchronize()
    return {name: float(np.median(samples)) for name, samples in times.items()}


def generate_example_inputs(partition: Partition, seed: int = 0) -> dict[str, Array]:
    """Return inputs of the optimal shapes: noise, or ones, valid as indices and masks."""
    recipes = {}
    for spec in partition.inputs:
        low, high = (-3, 3) if arrays.is_floating(spec.dtype) else (1, 1)
        recipes[spec.name] = synthetic.InputRecipe(spec.opt, low, high)
    return synthetic.generate_inputs(partition, recipes, seed)


def _time_calls(runner: Runner, inputs: _Inputs, seconds: float, min_runs: int) -> list[float]:
    times: list[float] = []
    deadline = perf_counter() + seconds
    while len(times) < min_runs or (len(times) < _MAX_RUNS and perf_counter() < deadline):
        start = perf_counter()
        runner(inputs)
        runner.synchronize()
        times.append(perf_counter() - start)
    return times
