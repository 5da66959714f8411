"""Run the `gpu` tests that need no TensorRT on the fake device, in a subprocess."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

REPOSITORY_DIRECTORY = Path(__file__).parents[2]
TEST_FILES = [
    "tests/cuda/test_scenarios.py",
    "tests/cuda/fake_device_only.py",
    "tests/cuda/test_device_inputs.py",
    "tests/callbacks/test_devices.py",
    "tests/quant/test_arithmetic.py",
]


@pytest.mark.skipif(sys.platform != "linux", reason="the fake device needs Linux")
@pytest.mark.skipif(not torch.version.cuda, reason="the fake device needs a CUDA build of torch")
@pytest.mark.skipif(not shutil.which("gcc"), reason="the fake device needs gcc")
def test_gpu_tests_pass_on_fake_device(tmp_path):
    results_path = tmp_path / "results.xml"
    command = [sys.executable, "-m", "pytest", "-p", "tests.cuda.plugin", "-m", "gpu", *TEST_FILES]
    command += ["--tb=short", "--disable-warnings", "--show-capture=stdout", "-ra"]
    command += ["-p", "no:cacheprovider", f"--basetemp={tmp_path / 'temporary'}"]
    command += [f"--junitxml={results_path}"]
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")
    }
    # An autoloaded plugin could import torch before `tests.cuda.plugin` runs.
    environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    process = subprocess.run(
        command, cwd=REPOSITORY_DIRECTORY, env=environment, capture_output=True, text=True
    )
    output = process.stdout + process.stderr
    if process.returncode:
        pytest.fail(f"pytest exited with {process.returncode}:\n{output}", pytrace=False)
    suite = ElementTree.parse(results_path).find("testsuite")
    assert int(suite.get("tests")) > 0 and int(suite.get("skipped")) == 0, output
