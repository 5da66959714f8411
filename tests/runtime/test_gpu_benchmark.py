"""The step scheduler of `python -m benchmarks.gpu`, with steps that need no GPU."""

import subprocess
from pathlib import Path

from benchmarks import gpu as benchmark
from benchmarks.gpu import Step
from lightning_trt.runtime.tensorrt import cuda


def test_steps_pass_fail_or_are_skipped(monkeypatch):
    monkeypatch.setattr(cuda, "is_available", lambda: False)
    steps = [
        Step("bad", "absent_module", 60, needs_gpu=False),
        Step("unavailable", "this", 60, ("json", "absent_package")),
        Step("good", "this", 60, needs_gpu=False),
    ]
    assert benchmark.run_steps(steps, Path("out"), 600) == {
        "bad": "failed with status 1",
        "unavailable": "skipped, for lack of absent_package, a GPU",
        "good": "passed",
    }
    assert "Zen of Python" in Path("out/good.txt").read_text()
    assert "| bad | failed with status 1 |" in Path("out/summary.md").read_text()
    assert benchmark.run_steps(steps[2:], Path("out"), 0) == {"good": "skipped, for lack of time"}
    assert not Path("out/good.txt").exists()


def test_timed_out_step_keeps_its_output(monkeypatch, tmp_path):
    (tmp_path / "endless.py").write_text("import time; print('first row'); time.sleep(600)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    log_path = tmp_path / "log.txt"
    original_wait = subprocess.Popen.wait

    def wait_for_output(process, timeout=None):
        while not log_path.read_text() and process.poll() is None:
            pass
        return original_wait(process, timeout and 0.01)

    monkeypatch.setattr(subprocess.Popen, "wait", wait_for_output)
    assert benchmark.run_step(Step("endless", "endless", 60), log_path, 60) == "cut off"
    assert log_path.read_text().startswith("first row")
