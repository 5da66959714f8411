"""Select a backend."""

from __future__ import annotations

import logging
from dataclasses import replace

from lightning_trt.build.backend import Backend
from lightning_trt.build.onnxruntime import OnnxRuntimeBackend
from lightning_trt.build.openvino import OpenVinoBackend, has_exact_int8_sums
from lightning_trt.build.tensorrt import startup
from lightning_trt.build.tensorrt.backend import TensorRTBackend
from lightning_trt.errors import LightningTRTError
from lightning_trt.runtime import packages
from lightning_trt.runtime.tensorrt import cuda, installation
from lightning_trt.runtime.tensorrt.failures import StartError
from lightning_trt.runtime.tensorrt.library import DISPLAY_NAMES, load_library

BACKENDS = ("auto", *DISPLAY_NAMES, "onnxruntime", "openvino")

_log = logging.getLogger(__name__)


def select_backend(
    name: str, use_cuda: bool, device: int = 0, *, will_build: bool = True
) -> Backend:
    """Return the backend `name`, with no fallback, or the best available one for "auto".

    Without `use_cuda`, "auto" stays on the CPU, but a TensorRT requested by name still uses a GPU
    if there is one. TensorRT is first started on `device`, with a minimal build if `will_build`,
    and raises `StartError` if that fails.
    """
    if name not in BACKENDS:
        raise LightningTRTError(f"There is no backend {name!r}. Choose one of {list(BACKENDS)}.")
    if name == "auto":
        return _select_best_backend(use_cuda, device, will_build)
    if name == "onnxruntime":
        packages.import_package(name)
        return OnnxRuntimeBackend(name, runs_int8=False, is_timed=False)
    if name == "openvino":
        packages.import_package(name)
        return OpenVinoBackend(name, runs_int8=has_exact_int8_sums())
    library = load_library(name)
    has_gpu = use_cuda or cuda.is_available()
    if not has_gpu and name == "tensorrt":
        raise LightningTRTError(
            "TensorRT needs a CUDA device, even to build, and there is none. "
            'Use the backend "tensorrt_rtx" to build without one, or "onnxruntime" to run.'
        )
    if will_build:
        startup.check_builder(library, device if has_gpu else None)
    elif has_gpu:
        startup.check_runtime(library, device)
    return TensorRTBackend(name, on_gpu=True, can_run=has_gpu)


def _select_best_backend(use_cuda: bool, device: int, will_build: bool) -> Backend:
    if not use_cuda:
        return replace(select_backend("onnxruntime", use_cuda), reason="no CUDA device is in use")
    failures = []
    for name, title in DISPLAY_NAMES.items():
        try:
            backend = select_backend(name, use_cuda, device, will_build=will_build)
        except packages.NotInstalledError:
            continue
        except StartError as error:
            failures.append(str(error))
        else:
            for failure in failures:
                _log.warning("%s Until then, %s is used.", failure, title)
            return replace(backend, reason=f"a CUDA device is in use and {title} is installed")
    if failures:  # A user who installed TensorRT would mistake CPU results for the engine's.
        raise StartError(" ".join([*failures, 'To use the CPU, choose the backend "onnxruntime".']))
    distribution = installation.get_distribution_name("tensorrt")
    reason = f"TensorRT is not installed (`pip install {distribution}`)"
    return replace(select_backend("onnxruntime", use_cuda), reason=reason)
