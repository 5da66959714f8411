import gc
import multiprocessing.forkserver
import os
from functools import cache

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("CI", "true")
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")

import pytest
import torch
import torch._export.utils

from tests.stages import STAGES, enable_stages, install_stage_patches

# These start first, so that no worker is still busy with one when the others have finished.
_SLOWEST_FILES = [
    "test_launcher.py",
    "test_architectures.py",
    "test_detectors.py",
    "test_distributed.py",
]


def pytest_configure(config):
    # With the default threshold, imports and tracing spend much of their time in the collector.
    gc.set_threshold(100_000)
    for name, description in STAGES.items():
        config.addinivalue_line("markers", f"{name}: the pipeline {description}")
    config.addinivalue_line("markers", f"full_pipeline: all of {', '.join(STAGES)}")
    install_stage_patches()
    # A file stays on one worker, so that its shared fixtures run once. This is not in `addopts`,
    # because the CUDA launcher runs pytest without xdist.
    if config.getoption("dist", "no") == "load":
        config.option.dist = "loadfile"
        config.option.loadscopereorder = False


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in _SLOWEST_FILES)


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # Later collections skip the objects of the imported modules.


def pytest_sessionfinish():
    gc.unfreeze()  # Otherwise nanobind reports the frozen objects as leaks.
    # Reap the server of `processes.py`, so that the run's CPU time includes that of the ranks.
    multiprocessing.forkserver._forkserver._stop()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Enable the marked stages. Unlike a fixture, a hook also covers module-scoped fixtures."""
    markers = {marker.name for marker in item.iter_markers()}
    with enable_stages(*(STAGES if "full_pipeline" in markers else markers & STAGES.keys())):
        return (yield)


def pytest_runtest_setup(item):
    has_fake_device = item.config.pluginmanager.has_plugin("tests.cuda.plugin")
    if item.get_closest_marker("gpu") and not (has_fake_device or torch.cuda.is_available()):
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _reset_seed_and_working_directory(tmp_path_factory, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))


@pytest.fixture(autouse=True)
def _scan_dispatcher_once(monkeypatch):
    """torch lists the dispatcher's operators about 70 times per export. Once per test is enough."""
    if scan_dispatcher := getattr(torch._export.utils, "_materialize_cpp_cia_ops", None):
        monkeypatch.setattr(torch._export.utils, scan_dispatcher.__name__, cache(scan_dispatcher))
