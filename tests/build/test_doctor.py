"""`lightning-trt doctor`, with the fake GPU and without a GPU."""

import subprocess
import sys
from unittest.mock import Mock

import pytest

from lightning_trt.build import doctor
from lightning_trt.cli import main
from lightning_trt.runtime.tensorrt import cuda
from tests.fakes import miscompilation
from tests.fakes.tensorrt_api import make_tensorrt_rtx_module

TEST_NETWORKS = ["convolution", "linear", "dynamic shapes"]


@pytest.fixture
def gpu(gpu, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", None)
    return gpu


def collect_messages(status):
    return {check.subject: check.text for check in doctor.run_checks() if check.status == status}


def test_doctor_passes_on_working_gpu(gpu, capsys):
    assert main(["doctor"]) == 0
    text = capsys.readouterr().out
    assert "Driver: CUDA 12.4 on Fake GPU (SM 8.9), with 8.0 GiB free" in text
    assert "ok      pycuda: Not needed" in text
    for subject in (f"TensorRT, {name}" for name in TEST_NETWORKS):
        assert f"ok      {subject}: Builds with an INT8 kernel. The result is right." in text
    assert (gpu.context_depth, gpu.live_resources, gpu.replay_count) == (0, {}, 3)


def test_doctor_detects_fp16_accumulator_overflow(gpu, capsys):
    gpu.miscompile = miscompilation.accumulate_in_fp16
    assert main(["doctor"]) == 1
    text = capsys.readouterr().out
    assert "wrong   TensorRT, linear: The result is not finite. Install another" in text
    assert "1 wrong" in text


def test_doctor_detects_wrong_results(gpu):
    gpu.miscompile = miscompilation.reverse_channels
    failures = collect_messages("wrong")
    assert all("is off by" in failures[f"TensorRT, {name}"] for name in TEST_NETWORKS)


def test_doctor_suggests_fix_for_broken_or_missing_tensorrt(gpu, monkeypatch):
    gpu.can_initialize = False
    assert "pip install tensorrt-cu12" in collect_messages("wrong")["TensorRT"]
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    assert "pip install tensorrt-cu12" in collect_messages("wrong")["Engines"]


def test_doctor_requires_rtx_only_without_tensorrt(gpu, monkeypatch):
    rtx = make_tensorrt_rtx_module()
    rtx.Builder = Mock(side_effect=TypeError)
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", rtx)
    gpu.capability = (9, 0)
    assert "does not support" in collect_messages("skipped")["TensorRT-RTX"]
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    assert list(collect_messages("wrong")) == ["TensorRT-RTX"]


def test_doctor_reports_failed_driver_call(gpu):
    gpu.error_codes["cuGraphLaunch"] = 201
    assert (
        "cuGraphLaunch failed with CUDA error 201"
        in collect_messages("wrong")["TensorRT, convolution"]
    )


@pytest.mark.parametrize(("code", "status"), [(100, "skipped"), (803, "wrong")])
def test_doctor_distinguishes_missing_gpu_from_broken_driver(monkeypatch, code, status):
    monkeypatch.setattr(cuda, "_load_driver", cuda._load_driver.__wrapped__)
    monkeypatch.setattr(cuda.ctypes, "CDLL", lambda name: Mock(cuInit=lambda flags: code))
    check = next(doctor.run_checks())
    assert (check.status, f"CUDA error {code}" in check.text) == (status, True)


def test_doctor_runs_cpu_checks_without_gpu_or_torch(pytestconfig, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    code = (
        "import sys; sys.modules['torch'] = None;"
        "from lightning_trt.cli import main; sys.exit(main(['doctor']))"
    )
    command = [sys.executable, "-c", code]
    text = subprocess.check_output(command, text=True, cwd=pytestconfig.rootpath)
    assert "skipped Driver" in text
    for name in TEST_NETWORKS:
        assert f"TensorRT-RTX, {name}: Builds with an INT8 kernel. Not run" in text
        assert f"ONNX Runtime, {name}: The result is right" in text


@pytest.mark.gpu
def test_doctor_passes_on_real_gpu():
    pytest.importorskip("tensorrt")
    assert collect_messages("wrong") == {}
