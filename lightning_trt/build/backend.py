"""The interface that every backend implements."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from lightning_trt.artifact import export_store
from lightning_trt.artifact.build_options import DEFAULT_OPTIONS, BuildOptions
from lightning_trt.artifact.manifest import Partition
from lightning_trt.artifact.targets import Requirement
from lightning_trt.build.autotuning import Autotuning
from lightning_trt.messages import log
from lightning_trt.runtime.runner import Runner
from lightning_trt.runtime.tensorrt.layers import Layer


@dataclass(frozen=True)
class Build:
    """The result of building one partition. Fields that no compiler supplied are empty or None."""

    engine: Path | None = None
    # The files to publish in addition to the ONNX file, by name.
    files: dict[str, Path] = field(default_factory=dict)
    layers: tuple[Layer, ...] = ()
    weights_bytes: int | None = None
    engine_bytes: int | None = None
    # The compiler's name and version, such as "TensorRT 10.3.0".
    compiler: str | None = None
    is_reused: bool = False
    # Why an installed compiler did not check the file.
    uncompiled_reason: str | None = None
    # The lowerings that changed the compiled graph, and the weighted nodes that they dequantized.
    lowerings: tuple[str, ...] = ()
    dequantized_nodes: tuple[str, ...] = ()
    autotuning: Autotuning | None = None


@dataclass(frozen=True)
class Backend(ABC):
    """Builds and runs ONNX files. It has no native state, so it can be pickled."""

    name: str
    # Why "auto" selected it. Empty if it was requested by name.
    reason: str = ""
    on_gpu: bool = False
    can_run: bool = True
    # False if it simulates quantized layers in float, so that its latency is not that of INT8.
    runs_int8: bool = True
    # Whether a test measures its latency.
    is_timed: bool = True

    @abstractmethod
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
        """Compile `partition` into the directory of `onnx_path`, or raise `BuildError`.

        `previous` is a published directory whose engine and timing cache may be reused.
        """

    def check_options(self, options: BuildOptions, device: int = 0) -> None:
        """Raise if `build` could not use `options` on this machine. Only TensorRT uses any."""
        if options.autotune and not (self.on_gpu and self.can_run):
            log.warning(
                "`autotune` times TensorRT engines on a GPU, which the %s backend cannot do here. "
                "The option is stored, and applies when `lightning-trt build` runs on a GPU.",
                self.name,
            )

    def check_requirements(self, requirements: Sequence[Requirement], device: int = 0) -> None:  # noqa: B027
        """Raise if this GPU or TensorRT version cannot run a format. A CPU simulates them all."""

    @abstractmethod
    def open(
        self, onnx_path: Path, partition: Partition, *, plugins: Sequence[str] = (), device: int = 0
    ) -> Runner:
        """Return a runner for a built partition, whose files may be deleted afterwards."""

    def open_published(
        self, directory: Path, partition: Partition, *, plugins: Sequence[str] = (), device: int = 0
    ) -> Runner:
        """Return a runner for a partition of an export directory, after verifying its files."""
        onnx_path = export_store.get_verified_path(directory, partition.onnx_name)
        return self.open(onnx_path, partition, plugins=plugins, device=device)
