"""Diagnose this machine by building and running small engines."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import inf
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

from lightning_trt import progress
from lightning_trt.artifact import comparator, minimal_models
from lightning_trt.build import known_answers
from lightning_trt.build.backend import Backend
from lightning_trt.build.selection import select_backend
from lightning_trt.build.tensorrt.backend import TensorRTBackend
from lightning_trt.errors import LightningTRTError
from lightning_trt.runtime import packages
from lightning_trt.runtime.tensorrt import cuda, installation, library
from lightning_trt.runtime.tensorrt.failures import TensorRTError


@dataclass(frozen=True)
class Check:
    """One line of the diagnosis. Unless `status` is "ok", `text` suggests a fix."""

    subject: str
    status: Literal["ok", "skipped", "wrong"]
    text: str


def run_checks(device: int = 0) -> Iterator[Check]:
    """Yield each check as it ends, so that a crash in native code does not lose earlier ones."""
    yield (driver_check := _check_driver(device))
    has_gpu = driver_check.status == "ok"
    is_installed = is_working = False
    for name, title in library.DISPLAY_NAMES.items():
        try:
            version = library.load_library(name).trt.__version__
            if not has_gpu and name == "tensorrt":
                yield Check(title, "skipped", f"{version} imports, but needs a GPU even to build.")
                continue
            backend = select_backend(name, has_gpu, device)
        except packages.NotInstalledError as error:
            yield Check(title, "skipped", str(error))
            continue
        except LightningTRTError as error:
            # TensorRT-RTX supports fewer GPUs, and is not required where TensorRT works.
            yield Check(title, "skipped" if is_working else "wrong", str(error))
        else:
            assert isinstance(backend, TensorRTBackend)
            yield Check(title, "ok", f"{version} builds a tiny network.")
            backend = replace(backend, cuda_graph=True)
            yield from (_run_case(title, backend, c, device) for c in known_answers.create_cases())
            is_working = is_working or backend.can_run
        is_installed = True
    if has_gpu and not is_installed:
        fix = f"Run `pip install {installation.get_distribution_name('tensorrt')}`."
        yield Check("Engines", "wrong", f"There is a GPU, but no TensorRT. {fix}")
    yield Check("pycuda", "ok", "Not needed. NumPy arrays reach the GPU through the driver.")
    yield from _check_onnxruntime()


def _check_driver(device: int) -> Check:
    try:
        major, minor = cuda.get_driver_version()
        gpu = cuda.describe_device(device)
        free_gib = cuda.get_free_bytes(device) / 2**30
    except cuda.NoDeviceError as error:
        return Check("Driver", "skipped", f"No GPU, so no engine is run. {error}")
    except LightningTRTError as error:
        return Check("Driver", "wrong", str(error))
    return Check("Driver", "ok", f"CUDA {major}.{minor} on {gpu}, with {free_gib:.1f} GiB free.")


def _check_onnxruntime() -> Iterator[Check]:
    title = "ONNX Runtime"
    try:
        version = packages.import_package("onnxruntime").__version__
    except packages.NotInstalledError:
        yield Check(title, "skipped", "Not installed. Only exporting and CPU runs need it.")
    except LightningTRTError as error:
        yield Check(title, "wrong", str(error))
    else:
        yield Check(title, "ok", f"{version} imports.")
        backend = select_backend("onnxruntime", use_cuda=False)
        yield from (_run_case(title, backend, case, 0) for case in known_answers.create_cases())


@progress.show_phase("Building and running a test engine")
def _run_case(title: str, backend: Backend, case: known_answers.Case, device: int) -> Check:
    subject = f"{title}, {case.name}"
    fix = f"Install another version of {title}, or use another backend."
    build_note = ""
    try:
        with TemporaryDirectory(prefix="lightning-trt-") as directory:
            stem = case.name.replace(" ", "-")
            saved = minimal_models.save_model(Path(directory), case.model, stem, low=1, high=16)
            if backend.on_gpu:
                layers = backend.build(*saved, device=device).layers
                weighted = [layer for layer in layers if known_answers.NODE_NAME in layer.nodes]
                is_int8 = any(layer.precision == "int8" for layer in weighted or layers)
                build_note = f"Builds {'with' if is_int8 else 'without'} an INT8 kernel. "
            if not backend.can_run:
                return Check(subject, "ok", f"{build_note}Not run, for lack of a GPU.")
            error = case.measure_error(backend.open(*saved, device=device))
    except Exception as failure:  # The bindings raise their own exception classes.
        cause = failure.cause if isinstance(failure, TensorRTError) else str(failure)
        return Check(subject, "wrong", f"{' '.join(cause.split()).rstrip('.')}. {fix}")
    if error > comparator.KNOWN_ANSWER.relative:
        symptom = f"off by {error:.0%} of its standard deviation" if error < inf else "not finite"
        return Check(subject, "wrong", f"The result is {symptom}. {fix}")
    return Check(subject, "ok", f"{build_note}The result is right.")
