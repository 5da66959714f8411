"""The JSON file beside an engine, which records its source and its target machine."""

from __future__ import annotations

import platform
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import ConfigDict, TypeAdapter, with_config

from lightning_trt.arguments import Shape
from lightning_trt.artifact import export_store
from lightning_trt.artifact.build_options import DEFAULT_OPTIONS, BuildOptions
from lightning_trt.artifact.manifest import Partition
from lightning_trt.build.autotuning import Autotuning
from lightning_trt.runtime.tensorrt.layers import Layer

_AMPERE_CAPABILITY = (8, 0)
# The stored key of every field of `EngineRecord` and its nested dataclasses. A field without an
# entry fails at import, so that renaming one cannot change the format.
_STORED_KEYS = {"is_capturable": "capturable"} | {
    key: key
    for keys in (
        "target source layers weights_bytes lowerings dequantized_nodes autotuning",
        "compiler gpu platform",  # EngineTarget
        "onnx inputs plugins options lowerings",  # EngineSource
        "name dtype min opt max dims rejects",  # InputProfile
        "workspace optimization_level version_compatible hardware_compatibility autotune",
        "name type precision nodes traffic_bytes output_types",  # Layer
        "trials selected_index baseline baseline_precision median_ms failure",  # Autotuning, Trial
    )
    for key in keys.split()
}


@dataclass(frozen=True)
class EngineTarget:
    """The compiler, GPU and platform that an engine was built for."""

    compiler: str
    # None for a TensorRT-RTX engine that was built without a GPU, and so runs on many.
    gpu: str | None
    platform: str = f"{platform.system()} {platform.machine()}"

    @property
    def product(self) -> str:
        return self.compiler.rpartition(" ")[0]

    @property
    def version(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", self.compiler)))

    @property
    def capability(self) -> tuple[int, ...]:
        match = re.search(r"\(SM (\d+)\.(\d+)\)$", self.gpu or "")
        return tuple(map(int, match.groups())) if match else ()

    def can_run_on(self, other: EngineTarget, options: BuildOptions) -> bool:
        """Return whether an engine built for this target with `options` runs on `other`."""
        is_newer = self.product == other.product and self.version <= other.version
        if self.compiler != other.compiler and not (options.version_compatible and is_newer):
            return False
        is_gpu_compatible = {
            "none": self.gpu == other.gpu,
            "same_compute_capability": self.capability == other.capability,
            "ampere_plus": min(self.capability, other.capability) >= _AMPERE_CAPABILITY,
        }[options.hardware_compatibility]
        return self.gpu is None or (is_gpu_compatible and self.platform == other.platform)

    def __str__(self) -> str:
        return self.compiler + (f" on {self.gpu}, {self.platform}" if self.gpu else "")


@dataclass(frozen=True)
class InputProfile:
    """The fields of a manifest's `Input` that an engine depends on.

    It is a separate class, so that the other fields of `Input` stay out of the stored record.
    """

    name: str
    dtype: str
    min: Shape
    opt: Shape
    max: Shape
    dims: tuple[str | None, ...]
    # Always empty, since the runner checks values and the engine does not.
    rejects: tuple[str, ...] = ()


@dataclass(frozen=True)
class EngineSource:
    """The inputs of a build. `onnx` and `plugins` are file digests."""

    onnx: tuple[str, ...]
    inputs: tuple[InputProfile, ...]
    plugins: tuple[str, ...]
    options: BuildOptions = DEFAULT_OPTIONS
    # The backend's default lowerings, from which autotuning starts.
    lowerings: tuple[str, ...] = ()

    @staticmethod
    def from_files(
        onnx_path: Path,
        partition: Partition,
        plugins: Sequence[str],
        options: BuildOptions,
        lowerings: tuple[str, ...],
    ) -> EngineSource:
        def hash_file(path: Path) -> str:
            # A plugin library may be a bare name that the system's loader resolves.
            return export_store.compute_file_digest(path).sha256 if path.is_file() else str(path)

        files = export_store.list_onnx_files(onnx_path).values()
        specs = partition.inputs
        inputs = tuple(InputProfile(s.name, s.dtype, s.min, s.opt, s.max, s.dims) for s in specs)
        libraries = tuple(hash_file(Path(plugin)) for plugin in plugins)
        return EngineSource(tuple(map(hash_file, files)), inputs, libraries, options, lowerings)


@with_config(ConfigDict(alias_generator=_STORED_KEYS.__getitem__))
@dataclass(frozen=True)
class EngineRecord:
    target: EngineTarget
    source: EngineSource
    layers: tuple[Layer, ...]
    weights_bytes: int | None
    # Whether a CUDA graph can replay the engine.
    is_capturable: bool = False
    # As in `Build`.
    lowerings: tuple[str, ...] = ()
    dequantized_nodes: tuple[str, ...] = ()
    autotuning: Autotuning | None = None

    def write(self, path: Path) -> None:
        path.write_bytes(_ADAPTER.dump_json(self, indent=1, by_alias=True))

    @staticmethod
    def read(path: Path) -> EngineRecord:
        """Parse the file at `path`. Raise OSError or ValueError if it is missing or damaged."""
        return _ADAPTER.validate_json(path.read_bytes())


_ADAPTER = TypeAdapter(EngineRecord)
