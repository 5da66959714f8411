"""The base class of the CPU backends, which run the ONNX file itself and keep no engine."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from lightning_trt.artifact.build_options import DEFAULT_OPTIONS, BuildOptions
from lightning_trt.artifact.manifest import Partition
from lightning_trt.build.backend import Backend, Build
from lightning_trt.build.tensorrt import builder, startup
from lightning_trt.errors import LightningTRTError
from lightning_trt.messages import log
from lightning_trt.runtime import packages
from lightning_trt.runtime.tensorrt.failures import UnsupportedInRtxError
from lightning_trt.runtime.tensorrt.library import load_library


class CpuBackend(Backend):
    def build(
        self,
        onnx_path: Path,
        partition: Partition,
        *,
        plugins: Sequence[str] = (),
        previous: Path | None = None,
        device: int = 0,
        options: BuildOptions = DEFAULT_OPTIONS,
    ) -> Build:
        """Check that the file compiles, if TensorRT-RTX works on this machine."""
        if plugins:  # They are linked against the target's TensorRT, which is not installed here.
            return Build()
        try:
            library = load_library("tensorrt_rtx")
            startup.check_builder(library, None)
        except packages.NotInstalledError:
            return Build()
        except LightningTRTError as error:
            log.warning("%s is not compiled: %s", onnx_path.name, error)
            return Build()
        try:
            compiled = builder.compile_partition(
                library, onnx_path, partition, capability=builder.DEFAULT_CAPABILITY
            )
        except UnsupportedInRtxError as error:
            reason = f"{library.title} cannot check it, since {error.cause}"
            log.warning("%s is not compiled: %s.", onnx_path.name, reason)
            return Build(uncompiled_reason=reason)
        return Build(
            layers=compiled.layers,
            weights_bytes=compiled.weights_bytes,
            engine_bytes=compiled.plan.nbytes,
            compiler=library.title,
            lowerings=compiled.lowerings,
            dequantized_nodes=compiled.dequantized_nodes,
        )

    def _create_load_error(self, onnx_path: Path, error: Exception) -> LightningTRTError:
        return LightningTRTError(
            f"The {self.name} backend cannot load {onnx_path}: {' '.join(str(error).split())} "
            "Use another backend; plugin operators run only on TensorRT."
        )
