"""One TensorRT package (10, 11 or RTX), with its logger and its plugins."""

from __future__ import annotations

import logging
import os
import re
from collections import deque
from collections.abc import Sequence
from ctypes import CDLL
from functools import cache
from typing import Any

from lightning_trt.errors import LightningTRTError
from lightning_trt.runtime import packages
from lightning_trt.runtime.tensorrt import installation
from lightning_trt.runtime.tensorrt.failures import StartError

DISPLAY_NAMES = {"tensorrt": "TensorRT", "tensorrt_rtx": "TensorRT-RTX"}
_MIN_VERSION = [10, 3]

_log = logging.getLogger(__name__)


def load_library(name: str) -> Library:
    """Import `name`. Raise `NotInstalledError` if it is absent, `StartError` if broken or old."""
    try:
        trt = packages.import_package(name)
    except packages.NotInstalledError:
        fix = f"Install it with `pip install {installation.get_distribution_name(name)}`."
        raise packages.NotInstalledError(f"{name} is not installed. {fix}") from None
    except LightningTRTError as error:
        cause = " ".join(str(error.__cause__).split())
        raise StartError(
            f"{DISPLAY_NAMES[name]} is installed but does not import: {cause}. "
            f"{installation.suggest_fix(name, cause)}"
        ) from error
    return _get_library(name, trt)


class Library:
    """A singleton for each package, because TensorRT keeps the first logger that it receives."""

    def __init__(self, name: str, trt: Any) -> None:
        self.name = name
        self.trt = trt
        self.title = f"{DISPLAY_NAMES[name]} {trt.__version__}"
        self.is_rtx = name == "tensorrt_rtx"
        if not self.is_rtx and [*map(int, trt.__version__.split(".")[:2])] < _MIN_VERSION:
            raise self.create_start_error("lightning-trt needs TensorRT 10.3 or later")
        # From the log of the last build, which is their only source without a GPU.
        self.layer_log = ""
        self.weights_bytes: int | None = None
        self._errors: deque[str] = deque(maxlen=32)
        self._plugins: dict[str, object] = {}
        self.logger = self._create_logger()
        # False only means that the standard plugins are absent. The parser reports a missing one.
        trt.init_libnvinfer_plugins(self.logger, "")

    def clear_log(self) -> None:
        self.layer_log = ""
        self.weights_bytes = None
        self._errors.clear()

    def pop_errors(self) -> list[str]:
        """Return the errors logged since the last call, each as one line."""
        errors = list(dict.fromkeys(" ".join(error.split()) for error in self._errors))
        self._errors.clear()
        # Without a driver, TensorRT-RTX adds this harmless error to any other.
        return [error for error in errors if "catchCudaError" not in error] or errors

    def explain_failure(self) -> str:
        return "; ".join(self.pop_errors()) or "TensorRT logged no cause"

    def create_object(self, object_type: Any) -> Any:
        """Return a new instance of `object_type`, which is `trt.Builder` or `trt.Runtime`."""
        try:
            return object_type(self.logger)
        except TypeError:  # The bindings raise this if CUDA fails to initialize.
            raise self.create_start_error(self.explain_failure()) from None

    def create_start_error(self, cause: str, device: int | None = None) -> StartError:
        fix = installation.suggest_fix(self.name, cause, device)
        return StartError(f"{self.title} cannot start: {cause.rstrip('.')}. {fix}", cause)

    def load_plugins(self, paths: Sequence[str]) -> None:
        for path in map(os.fspath, paths):
            if path in self._plugins:
                continue
            # Older libraries have no entry point, and register themselves as they load. Without
            # this handle, TensorRT would unload such a library and leave its creators dangling.
            try:
                self._plugins[path] = CDLL(path)
            except OSError as error:
                raise LightningTRTError(
                    f"The plugin library {path} does not load: {error}. "
                    f"Pass the path of one that was built for {self.title}."
                ) from None
            self.trt.get_plugin_registry().load_library(path)
            self._errors.clear()  # The parser or the runtime reports a plugin that is missing.

    def _create_logger(self) -> Any:
        base_class = self.trt.ILogger
        record_message = self._record_message

        class Logger(base_class):  # type: ignore[misc, valid-type]
            def log(self, severity: Any, message: str) -> None:
                record_message(message, is_error=int(severity) <= int(base_class.ERROR))

        return Logger()

    def _record_message(self, message: str, is_error: bool) -> None:
        _log.debug("%s", message)
        if is_error:
            self._errors.append(message)
        elif message.startswith("Layers:"):
            self.layer_log = message
        elif match := re.match(r"Total Weights Memory: (\d+)", message):
            self.weights_bytes = int(match[1])


_get_library = cache(Library)
