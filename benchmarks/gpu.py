"""Run every GPU check within nine minutes: doctor, the `gpu` tests and the CUDA benchmarks.

    python -m benchmarks.gpu [DIRECTORY] [--seconds N]

Steps run in priority order. Each streams its output to a separate log file and appends a row to
`summary.md` when it ends. The exit status is 1 if a step failed.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from lightning_trt.runtime.tensorrt import cuda

REPOSITORY = Path(__file__).parents[1]
# The time that pytest gets after SIGINT to print its failures.
GRACE_PERIOD_SECONDS = 5


@dataclass(frozen=True)
class Step:
    name: str
    # The arguments after `python -m`.
    command: str
    # Reduced to the time that remains before the overall deadline.
    timeout_seconds: float
    packages: tuple[str, ...] = ()
    needs_gpu: bool = True


TRAINING_PACKAGES = ("torch", "pytorch_lightning", "onnxscript", "onnxruntime")
TEST_PACKAGES = (*TRAINING_PACKAGES, "pytest")
MODEL_PACKAGES = (*TRAINING_PACKAGES, "timm", "torchvision")
PYTEST_COMMAND = "pytest -m gpu -v --tb=short -W ignore --continue-on-collection-errors"
MAIN_TESTS = [
    "tests/callbacks/test_export.py",
    "tests/quant",
    "tests/verify/test_reference.py",
    "tests/runtime/test_device_arrays.py",
]
IGNORE_OPTIONS = " ".join(f"--ignore={path}" for path in MAIN_TESTS)
COST_COMMAND = "benchmarks.training_cost --device cuda"
LATENCY_COMMAND = "benchmarks.latency --backend auto --batch-size 32"
STEPS = [
    Step("doctor", "lightning_trt doctor", 60, needs_gpu=False),
    Step("main-tests", f"{PYTEST_COMMAND} {' '.join(MAIN_TESTS)}", 150, TEST_PACKAGES),
    Step("training-cost", f"{COST_COMMAND} ResNet-50", 110, MODEL_PACKAGES),
    Step("latency", f"{LATENCY_COMMAND} ResNet-18 MobileNetV2", 110, MODEL_PACKAGES),
    Step("other-tests", f"{PYTEST_COMMAND} {IGNORE_OPTIONS}", 200, TEST_PACKAGES),
    Step("training-cost-vit", f"{COST_COMMAND} ViT-B", 150, MODEL_PACKAGES),
    Step("more-latency", f"{LATENCY_COMMAND} ResNet-50 UNet YOLO RegNet", 300, MODEL_PACKAGES),
]


def run_step(step, log_path, timeout_seconds):
    """Run `step`, kill its process group afterwards, and return its outcome."""
    command = [sys.executable, "-u", "-m", *step.command.split()]
    with log_path.open("w") as log:
        process = subprocess.Popen(
            command, cwd=REPOSITORY, stdout=log, stderr=subprocess.STDOUT, start_new_session=True
        )
    try:
        exit_status = process.wait(timeout_seconds)
        return f"failed with status {exit_status}" if exit_status else "passed"
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_PERIOD_SECONDS)
        return "cut off"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def run_steps(steps, output_directory, timeout_seconds):
    """Run the `steps` whose requirements are met, until the timeout. Return outcomes by name."""
    deadline = time.monotonic() + timeout_seconds - GRACE_PERIOD_SECONDS
    outcomes = {}
    output_directory.mkdir(parents=True, exist_ok=True)
    with (output_directory / "summary.md").open("w") as summary:

        def write_line(line):
            for stream in (summary, sys.stdout):
                print(line, file=stream, flush=True)

        write_line("| Step | Outcome | Seconds | Command |\n|---|---|---|---|")
        for step in steps:
            start_time = time.monotonic()
            log_path = output_directory / f"{step.name}.txt"
            log_path.unlink(missing_ok=True)
            missing_requirements = [name for name in step.packages if find_spec(name) is None]
            if step.needs_gpu and not cuda.is_available():
                missing_requirements.append("a GPU")
            if missing_requirements:
                outcome = f"skipped, for lack of {', '.join(missing_requirements)}"
            elif start_time >= deadline:
                outcome = "skipped, for lack of time"
            else:
                step_timeout_seconds = min(step.timeout_seconds, deadline - start_time)
                outcome = run_step(step, log_path, step_timeout_seconds)
            outcomes[step.name] = outcome
            seconds = time.monotonic() - start_time
            write_line(f"| {step.name} | {outcome} | {seconds:.0f} | `python -m {step.command}` |")
    return outcomes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", nargs="?", type=Path, default=Path("build/gpu"))
    parser.add_argument("--seconds", type=float, default=535, help="the timeout for all steps")
    arguments = parser.parse_args()
    outcomes = run_steps(STEPS, arguments.directory, arguments.seconds)
    sys.exit(any(outcome.startswith("failed") for outcome in outcomes.values()))
