"""The ONNX Runtime backend, which needs no GPU. It simulates INT8 in float, so it is slow."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from lightning_trt.artifact.manifest import Partition
from lightning_trt.build.cpu import CpuBackend
from lightning_trt.runtime.onnxruntime import OnnxRuntimeRunner, create_session
from lightning_trt.runtime.runner import Runner


class OnnxRuntimeBackend(CpuBackend):
    def open(
        self, onnx_path: Path, partition: Partition, *, plugins: Sequence[str] = (), device: int = 0
    ) -> Runner:
        try:
            return OnnxRuntimeRunner(partition, create_session(onnx_path))
        except Exception as error:  # Its exception classes share no other base.
            raise self._create_load_error(onnx_path, error) from error
