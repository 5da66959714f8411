"""A TensorRT plan, deserialized onto a device."""

from __future__ import annotations

from typing import Any, NoReturn

from lightning_trt.artifact.manifest import Partition
from lightning_trt.runtime.tensorrt import cuda
from lightning_trt.runtime.tensorrt.failures import TensorRTError
from lightning_trt.runtime.tensorrt.library import Library


class DeviceEngine:
    """An engine and its one execution context. A plan with host code needs `allow_host_code`."""

    def __init__(
        self, library: Library, plan: bytes | memoryview, device: int, allow_host_code: bool = False
    ) -> None:
        self.library = library
        self.device = device
        self.context: Any = None
        library.clear_log()
        with cuda.enter_device_context(device):
            self._runtime = library.create_object(library.trt.Runtime)  # Must outlive the engine.
            if allow_host_code:
                self._runtime.engine_host_code_allowed = True
            self.native = self._runtime.deserialize_cuda_engine(plan)
        if self.native is None:
            self._close_and_raise("deserialize the engine")

    def create_context(self) -> None:
        with cuda.enter_device_context(self.device):
            self.context = self.native.create_execution_context()
        if self.context is None:
            self._close_and_raise("create an execution context")

    def inspect_layers(self, partition: Partition) -> str:
        """Return the inspector's JSON for the optimal shapes of `partition`."""
        # TensorRT 10 reports no dtype for a dynamic tensor until a context has shapes.
        self.create_context()
        names = set(map(self.native.get_tensor_name, range(self.native.num_io_tensors)))
        for spec in partition.inputs:
            if spec.name in names and not self.context.set_input_shape(spec.name, spec.opt):
                self._close_and_raise(f"set the shape of {spec.name!r}")
        with cuda.enter_device_context(self.device):
            inspector = self.native.create_engine_inspector()
            inspector.execution_context = self.context
            text = inspector.get_engine_information(self.library.trt.LayerInformationFormat.JSON)
        return text or "{}"

    def close(self) -> None:
        # TensorRT's destructors use the current device, which may not be the engine's.
        with cuda.enter_device_context(self.device):
            self.context = self.native = self._runtime = None

    def _close_and_raise(self, action: str) -> NoReturn:
        cause = self.library.explain_failure()
        self.close()
        raise TensorRTError(f"{self.library.title} could not {action} ({cause}).", cause)
