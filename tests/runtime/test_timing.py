"""Latency measurement, with a simulated clock."""

import numpy as np
import pytest

from lightning_trt.runtime import timing
from lightning_trt.runtime.runner import Runner
from tests.artifact import graphs

PARTITION = graphs.make_partition(
    graphs.make_model(
        "(float16[n, 3] x, int64[n] ids, bool flag) => (float16[n, 3] y) { y = Neg(x) }"
    )
)


class ClockRunner(Runner):
    """An asynchronous runner with a slow first call, whose clock advances in `synchronize`."""

    def __init__(self, seconds):
        super().__init__(PARTITION)
        self.seconds_per_call = seconds
        self.now = 0.0
        self.pending_seconds = 0.05

    def _run_numpy(self, inputs):
        self.pending_seconds += self.seconds_per_call
        return {"y": inputs["x"]}

    def synchronize(self):
        self.now = self.now + self.pending_seconds
        self.pending_seconds = 0.0


@pytest.mark.parametrize(("seconds", "run_count"), [(0.007, 35), (1.0, 3)])
def test_latency_excludes_warmup_synchronizes_and_bounds_run_count(monkeypatch, seconds, run_count):
    runner = ClockRunner(seconds)
    monkeypatch.setattr(timing, "perf_counter", lambda: runner.now)
    latency = timing.measure_latency(runner, timing.generate_example_inputs(PARTITION))
    assert (latency.median_ms, latency.p99_ms) == pytest.approx([seconds * 1e3] * 2)
    assert latency.runs == run_count


def test_example_inputs_are_seeded_and_valid_as_indices():
    first, repeated, reseeded = (
        timing.generate_example_inputs(PARTITION, seed) for seed in (0, 0, 1)
    )
    assert np.array_equal(first["x"], repeated["x"])
    assert not np.array_equal(first["x"], reseeded["x"])
    assert (first["x"].dtype, first["ids"].tolist(), first["flag"]) == ("float16", [1, 1], True)
