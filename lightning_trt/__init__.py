"""INT8 for TensorRT from unmodified PyTorch Lightning models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_trt import ops as ops
    from lightning_trt.api import quantize
    from lightning_trt.callbacks.export import TRTExportCallback
    from lightning_trt.callbacks.qat import QATCallback
    from lightning_trt.errors import LightningTRTError
    from lightning_trt.pipeline.loading import load

__all__ = ["LightningTRTError", "QATCallback", "TRTExportCallback", "load", "quantize"]

# Imported lazily, so that `load` works where torch and Lightning are not installed.
_MODULE_BY_EXPORT = {
    "LightningTRTError": "errors",
    "QATCallback": "callbacks.qat",
    "TRTExportCallback": "callbacks.export",
    "load": "pipeline.loading",
    "quantize": "api",
}


def __getattr__(name: str) -> Any:
    if name == "ops":
        return import_module(f"{__name__}.ops")
    if name not in _MODULE_BY_EXPORT:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_BY_EXPORT[name]}"), name)
