"""Install fakes of TensorRT, the CUDA driver and torch's streams, which run on the CPU.

The fake engine reads and writes through the bound addresses, and computes with ONNX Runtime. Like
TensorRT, it fails by logging and returning False, and it rejects misaligned addresses, missing
shapes and unordered streams. `test_conformance.py` checks its names against the real bindings.

    def test_on_tensorrt(monkeypatch):
        gpu = install_fake_gpu(monkeypatch)
        ...  # Use backend="tensorrt" with CPU tensors or NumPy arrays.
        assert gpu.execution_count > 0
"""

import functools
import inspect
import sys
import weakref

import pytest

from lightning_trt.runtime.tensorrt import cuda, device_array, execution, library, memory_pool
from tests.fakes.cuda_driver import Driver, FakeGpu, TorchCuda, gpu
from tests.fakes.tensorrt_api import make_tensorrt_module


def reset_counters() -> None:
    """Discard what was recorded so far, such as the build of the startup check."""
    gpu.build_count = 0
    gpu.initial_timing_caches.clear()
    gpu.workspace_limits.clear()
    gpu.optimization_levels.clear()
    gpu.load_events.clear()
    gpu.destroyed.clear()


def install_fake_gpu(
    monkeypatch: pytest.MonkeyPatch, version: str = "11.4.0", patch_torch: bool = True
) -> FakeGpu:
    """Make a fake `tensorrt` importable, with one GPU. Only `patch_torch` imports torch."""
    vars(gpu).update(vars(FakeGpu()))
    monkeypatch.setitem(sys.modules, "tensorrt", make_tensorrt_module(version))
    monkeypatch.setattr(cuda, "_load_driver", Driver)
    monkeypatch.setattr(cuda, "_get_primary_context", inspect.unwrap(cuda._get_primary_context))
    monkeypatch.setattr(library, "CDLL", lambda path: gpu.load_events.append(f"open {path}"))

    def register_finalizer(runner, close, *arguments):
        # A runner may outlive its test, and so this GPU. It must not close on a later one.
        return weakref.finalize(
            runner, lambda: execution.finalize is register_finalizer and close(*arguments)
        )

    monkeypatch.setattr(execution, "finalize", register_finalizer)
    monkeypatch.setattr(memory_pool, "finalize", register_finalizer)
    # The cache must not pass a fake kernel to a real GPU, or the reverse.
    load_kernel = functools.cache(inspect.unwrap(device_array._load_kernel))
    monkeypatch.setattr(device_array, "_load_kernel", load_kernel)
    if patch_torch:
        from lightning_trt.runtime.tensorrt import torch_memory

        monkeypatch.setattr(torch_memory, "_get_device", lambda index: "cpu")
        monkeypatch.setattr(torch_memory, "cuda", TorchCuda())
    return gpu
