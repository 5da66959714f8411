"""Fixtures for tests of builders and runners. A `conftest.py` imports those that it needs."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch

from lightning_trt.artifact import arrays
from lightning_trt.build.backend import Backend
from lightning_trt.build.selection import select_backend
from tests.artifact import graphs
from tests.fakes.device_arrays import ForeignArray, to_fake_device
from tests.fakes.installation import install_fake_gpu


@dataclass
class BackendCase:
    """A backend, and the kind of tensor that a test passes to it.

    The kinds are "numpy", torch's "cpu" and "cuda", and device arrays: "array" or "fake_array".
    """

    backend: Backend
    tensor_kind: str
    directory: Path

    def open_runner(self, proto, **fields):
        path, partition = graphs.save_model(self.directory, proto, **fields)
        if self.backend.on_gpu:
            self.backend.build(path, partition)
        return self.backend.open(path, partition)

    def to_input(self, array):
        array = np.asarray(array)
        if self.tensor_kind == "numpy":
            return array
        if self.tensor_kind == "fake_array":
            return to_fake_device(array)
        if self.tensor_kind == "array":
            return ForeignArray(arrays.to_torch(array).cuda())
        return arrays.to_torch(array).to(self.tensor_kind)

    def to_numpy(self, output):
        """Assert that `output` is of the same kind as the inputs, and convert it."""
        if self.tensor_kind == "numpy":
            assert isinstance(output, np.ndarray)
            return output
        if isinstance(output, ForeignArray):
            storage = output.storage
            return arrays.to_numpy(storage) if arrays.is_torch(storage) else storage
        if self.tensor_kind.endswith("array"):
            assert arrays.is_device_array(output)
            return np.asarray(output)
        assert output.device.type == self.tensor_kind
        return arrays.to_numpy(output)


@pytest.fixture
def gpu(monkeypatch):
    """The fake GPU, with TensorRT 11."""
    return install_fake_gpu(monkeypatch)


@pytest.fixture(
    params=[
        *(
            f"{name}-{tensor_kind}"
            for name in ("onnxruntime", "openvino", "fake_tensorrt")
            for tensor_kind in ("numpy", "cpu")
        ),
        "fake_tensorrt-fake_array",
        *(
            pytest.param(f"{name}-{tensor_kind}", marks=pytest.mark.gpu)
            for name in ("tensorrt", "tensorrt_rtx")
            for tensor_kind in ("numpy", "cpu", "cuda", "array")
        ),
    ]
)
def case(request, monkeypatch, tmp_path):
    """Each combination of a backend and a kind of tensor."""
    name, tensor_kind = request.param.split("-")
    if name == "fake_tensorrt":
        install_fake_gpu(monkeypatch)
        name = "tensorrt"
    elif name.startswith("tensorrt"):
        pytest.importorskip(name)
    backend = select_backend(name, torch.cuda.is_available())
    if backend.on_gpu:
        backend = replace(backend, cuda_graph=True)
    return BackendCase(backend, tensor_kind, tmp_path)
