"""`select_backend`."""

import pickle
import sys

import pytest

from lightning_trt.build.selection import select_backend
from lightning_trt.errors import LightningTRTError
from lightning_trt.runtime.tensorrt import cuda
from tests.fakes.tensorrt_api import make_tensorrt_rtx_module


@pytest.mark.parametrize(
    ("use_cuda", "missing_packages", "name", "reason"),
    [
        (True, [], "tensorrt", "TensorRT is installed"),
        (True, ["tensorrt"], "tensorrt_rtx", "TensorRT-RTX is installed"),
        (True, ["tensorrt", "tensorrt_rtx"], "onnxruntime", "pip install tensorrt-cu12"),
        (False, [], "onnxruntime", "no CUDA device"),
    ],
)
def test_auto_selects_best_backend_with_reason(
    gpu, monkeypatch, use_cuda, missing_packages, name, reason
):
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", make_tensorrt_rtx_module())
    for package in missing_packages:
        monkeypatch.setitem(sys.modules, package, None)
    backend = select_backend("auto", use_cuda)
    assert (backend.name, backend.on_gpu) == (name, name != "onnxruntime")
    assert reason in backend.reason
    assert pickle.loads(pickle.dumps(backend)) == backend


@pytest.mark.parametrize("name", ["tensorrt", "tensorrt_rtx", "onnxruntime", "openvino"])
def test_named_backend_never_falls_back(monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(LightningTRTError, match=f"pip install {name.replace('_', '-')}"):
        select_backend(name, use_cuda=True)


def test_tensorrt_requires_gpu(gpu, monkeypatch):
    monkeypatch.setattr(cuda, "is_available", lambda: False)
    with pytest.raises(LightningTRTError, match="needs a CUDA device"):
        select_backend("tensorrt", use_cuda=False)


def test_unknown_backend_error_lists_choices():
    with pytest.raises(LightningTRTError, match=r"'trt'.*'tensorrt'"):
        select_backend("trt", use_cuda=False)
