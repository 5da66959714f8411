"""Check that a TensorRT package works on this machine, before any work depends on it."""

from __future__ import annotations

from contextlib import closing
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from lightning_trt.artifact.build_options import DEFAULT_OPTIONS, BuildOptions
from lightning_trt.artifact.minimal_models import parse_model, save_model
from lightning_trt.build.tensorrt import builder
from lightning_trt.errors import LightningTRTError
from lightning_trt.runtime.tensorrt import cuda
from lightning_trt.runtime.tensorrt.device_engine import DeviceEngine
from lightning_trt.runtime.tensorrt.failures import TensorRTError
from lightning_trt.runtime.tensorrt.library import Library

_MINIMAL_GRAPH = "(float[1, 16] x) => (float[1, 16] y) { y = Relu(x) }"


@cache
def check_builder(library: Library, device: int | None) -> None:
    """Build a minimal engine and load it unless `device` is None, or raise `StartError`."""
    try:
        _build_minimal_engine(library, device, DEFAULT_OPTIONS)
    except TensorRTError as error:
        raise library.create_start_error(error.cause, device) from None


@cache
def check_options(library: Library, device: int | None, options: BuildOptions) -> None:
    """Build a minimal engine with `options`, which this version or GPU may not support."""
    try:
        _build_minimal_engine(library, device, options)
    except TensorRTError as error:
        fix = "Change `build=` or the flags of `lightning-trt build`."
        if "nvinfer_lean" in error.cause:
            fix = "Install TensorRT's lean runtime, and put its library on the loader's path."
        raise LightningTRTError(
            f"{library.title} cannot build with {options} here: {error.cause.rstrip('.')}. {fix}"
        ) from None


def check_runtime(library: Library, device: int) -> None:
    """Create only a runtime, which suffices to load engines. A builder is slow and large."""
    with cuda.enter_device_context(device):
        library.create_object(library.trt.Runtime)


def _build_minimal_engine(library: Library, device: int | None, options: BuildOptions) -> None:
    with TemporaryDirectory(prefix="lightning-trt-") as directory:
        saved = save_model(Path(directory), parse_model(_MINIMAL_GRAPH), "startup-check")
        plan = builder.compile_partition(library, *saved, device=device, options=options).plan
    if device is not None:  # TensorRT-RTX compiles its kernels only now.
        with closing(DeviceEngine(library, plan, device, options.version_compatible)) as engine:
            engine.create_context()
