"""The fakes define no public name that the real libraries lack."""

import importlib.util
import inspect
import re
from pathlib import Path

import pytest
import torch

from tests.fakes import cuda_driver, tensorrt_api


@pytest.fixture(params=["tensorrt_rtx", pytest.param("tensorrt", marks=pytest.mark.gpu)])
def trt(request):
    return pytest.importorskip(request.param)


def get_public_names(owner):
    return {name for name in dir(owner) if not name.startswith("_")}


def test_fake_tensorrt_names_and_parameters_exist_in_bindings(trt):
    assert get_public_names(tensorrt_api.make_tensorrt_module("11.0")) <= get_public_names(trt)
    for fake_class in tensorrt_api.TENSORRT_CLASSES:
        real_class = getattr(trt, fake_class.__name__)
        assert get_public_names(fake_class) <= get_public_names(real_class), fake_class
        for name in get_public_names(fake_class):
            if inspect.isfunction(method := getattr(fake_class, name)):
                signature = getattr(real_class, name).__doc__
                for parameter in inspect.signature(method).parameters:
                    assert re.search(rf"\b{parameter}: ", signature), (name, parameter)


def test_output_allocator_signatures_match_tensorrt_documentation(trt):
    for signature in (
        "reallocate_output_async(self, tensor_name, memory, size, alignment, stream)",
        "notify_shape(self, tensor_name, shape)",
    ):
        assert signature in trt.IOutputAllocator.__doc__


def test_fake_torch_cuda_names_exist_in_torch():
    assert get_public_names(cuda_driver.TorchCuda) <= get_public_names(torch.cuda)
    stream_names = get_public_names(cuda_driver.TorchStream) | {"cuda_stream"}
    assert stream_names <= get_public_names(torch.cuda.Stream)


def test_fake_driver_parameter_counts_match_cuda_header():
    triton = importlib.util.find_spec("triton") or pytest.skip("needs Triton's copy of cuda.h")
    header = (Path(triton.origin).parent / "backends/nvidia/include/cuda.h").read_text()
    for name in get_public_names(cuda_driver.Driver):
        # The header declares the newest version of a function without its version suffix.
        alias = re.search(rf"#define (\w+) +(__CUDA_API_\w+\()?{name}\b", header)
        declared = re.search(rf"CUDAAPI {alias[1] if alias else name}\((.*?)\)", header)[1]
        parameters = inspect.signature(getattr(cuda_driver.Driver, name)).parameters
        assert len(declared.split(",")) == len(parameters.keys() - {"self"}), name
