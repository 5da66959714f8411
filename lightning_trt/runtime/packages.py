"""Import the optional packages, with telemetry off and errors that name the package to install."""

from __future__ import annotations

import importlib
import os
import sys
from types import ModuleType

from lightning_trt.errors import LightningTRTError


class NotInstalledError(LightningTRTError):
    """A package is absent, as opposed to installed and broken."""


def import_package(name: str) -> ModuleType:
    try:
        if name == "openvino":
            return _import_openvino()
        if name == "onnxruntime":
            os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        return importlib.import_module(name)
    except (ImportError, OSError) as error:  # OSError: a shared library is missing.
        package = name.partition(".")[0]
        is_absent = isinstance(error, ModuleNotFoundError) and error.name in (name, package)
        raise (NotInstalledError if is_absent else LightningTRTError)(
            f"{name} does not import ({' '.join(str(error).split())}). "
            f"Install it with `pip install {package}`."
        ) from error


def _import_openvino() -> ModuleType:
    # Importing its model converter sends a telemetry event. OpenVINO continues without the
    # converter if that import fails, and reading ONNX does not need it.
    converter = "openvino.tools.ovc"
    if converter in sys.modules:
        return importlib.import_module("openvino")
    sys.modules[converter] = None  # type: ignore[assignment]
    try:
        return importlib.import_module("openvino")
    finally:
        del sys.modules[converter]
