"""The TensorRT backend: build or reuse an engine, and reject one built for another machine."""

from __future__ import annotations

import shlex
import shutil
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from lightning_trt.artifact.build_options import DEFAULT_OPTIONS, BuildOptions
from lightning_trt.artifact.export_store import get_verified_path, read_manifest
from lightning_trt.artifact.manifest import Partition
from lightning_trt.artifact.targets import Requirement
from lightning_trt.build.autotuning import Autotuner
from lightning_trt.build.backend import Backend, Build
from lightning_trt.build.tensorrt import builder, startup
from lightning_trt.build.tensorrt.record import EngineRecord, EngineSource, EngineTarget
from lightning_trt.errors import LightningTRTError
from lightning_trt.messages import log
from lightning_trt.runtime.runner import Runner
from lightning_trt.runtime.tensorrt import cuda, cuda_graph
from lightning_trt.runtime.tensorrt.device_engine import DeviceEngine
from lightning_trt.runtime.tensorrt.execution import TensorRTRunner
from lightning_trt.runtime.tensorrt.failures import StartError
from lightning_trt.runtime.tensorrt.layers import parse_inspector_json
from lightning_trt.runtime.tensorrt.library import DISPLAY_NAMES, load_library

# A missing or damaged file raises one of these.
_READ_ERRORS = (LightningTRTError, OSError, ValueError)


@dataclass(frozen=True)
class TensorRTBackend(Backend):
    # Whether a published engine may run the host code that it contains.
    allow_host_code: bool = False
    # Whether runners replay a CUDA graph while their input shapes repeat.
    cuda_graph: bool = False

    def check_options(self, options: BuildOptions, device: int = 0) -> None:
        super().check_options(options, device)
        options = replace(options, autotune=False)  # It is not a setting of TensorRT's builder.
        if (supported := self._drop_unsupported(options)) != options:
            log.warning(
                "TensorRT-RTX has no version or hardware compatibility, so it builds without them. "
                "They still apply where TensorRT builds this export."
            )
        if supported != DEFAULT_OPTIONS:
            gpu_index = device if self.can_run else None
            startup.check_options(load_library(self.name), gpu_index, supported)

    def check_requirements(self, requirements: Sequence[Requirement], device: int = 0) -> None:
        target = self._get_target(device)
        version = None if load_library(self.name).is_rtx else target.version[:2]
        for requirement in requirements:
            if reason := requirement.explain_rejection(target.capability or None, version):
                raise LightningTRTError(f"{target} cannot run this model: {reason}")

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
        self.check_requirements(partition.requirements, device)
        library = load_library(self.name)
        options = self._drop_unsupported(options)
        lowerings = builder.get_default_lowerings(library)
        source = EngineSource.from_files(onnx_path, partition, plugins, options, lowerings)
        target = self._get_target(device)
        paths = {name: onnx_path.with_name(name) for name in get_engine_file_names(partition)}
        engine_path, record_path, cache_path = paths.values()

        record = None
        if previous is not None:
            with suppress(*_READ_ERRORS):
                shutil.copyfile(get_verified_path(previous, cache_path.name), cache_path)
            old = read_record(previous, partition)
            # Loading a version-compatible engine would run untrusted host code.
            if (
                old
                and (old.target, old.source) == (target, source)
                and not options.version_compatible
            ):
                with suppress(*_READ_ERRORS):
                    shutil.copyfile(get_verified_path(previous, engine_path.name), engine_path)
                    if self.can_run:  # Otherwise an engine that fails to load is never rebuilt.
                        library.load_plugins(plugins)
                        DeviceEngine(library, engine_path.read_bytes(), device).close()
                    record = old
        is_reused = record is not None
        record = record or self._build_engine(onnx_path, partition, plugins, device, source)
        record.write(record_path)
        return Build(
            engine=engine_path,
            files={name: path for name, path in paths.items() if path.exists()},
            layers=record.layers,
            weights_bytes=record.weights_bytes,
            engine_bytes=engine_path.stat().st_size,
            compiler=target.compiler,
            is_reused=is_reused,
            lowerings=record.lowerings,
            dequantized_nodes=record.dequantized_nodes,
            autotuning=record.autotuning,
        )

    def _build_engine(
        self,
        onnx_path: Path,
        partition: Partition,
        plugins: Sequence[str],
        device: int,
        source: EngineSource,
    ) -> EngineRecord:
        """Write the engine and the timing cache beside `onnx_path`, and return the record."""
        library = load_library(self.name)
        engine_path, _, cache_path = map(onnx_path.with_name, get_engine_file_names(partition))
        # TensorRT-RTX keeps specializing its kernels, and a CUDA graph would pin the first ones.
        is_capturable = not library.is_rtx and not plugins and cuda_graph.is_capturable(onnx_path)

        def compile_plan(lowerings: tuple[str, ...]) -> builder.CompiledPlan:
            compiled = builder.compile_partition(
                library,
                onnx_path,
                partition,
                plugins=plugins,
                timing_cache=cache_path.read_bytes() if cache_path.exists() else b"",
                device=device if self.can_run else None,
                options=source.options,
                lowerings=lowerings,
            )
            if compiled.timing_cache:
                cache_path.write_bytes(compiled.timing_cache)
            return compiled

        def load_plan(compiled: builder.CompiledPlan) -> DeviceEngine:
            return DeviceEngine(library, compiled.plan, device, source.options.version_compatible)

        def open_plan(compiled: builder.CompiledPlan) -> Runner:
            return TensorRTRunner(partition, load_plan(compiled), is_capturable)

        compiled = compile_plan(source.lowerings)
        autotuning = None
        if source.options.autotune:
            autotuner = Autotuner(onnx_path, partition, compile_plan, open_plan)
            compiled, autotuning = autotuner.select_plan(compiled)
        engine_path.write_bytes(compiled.plan)
        layers = compiled.layers
        if self.can_run:
            with closing(load_plan(compiled)) as engine:
                layers = parse_inspector_json(engine.inspect_layers(partition))
        return EngineRecord(
            self._get_target(device),
            source,
            layers,
            compiled.weights_bytes,
            is_capturable,
            compiled.lowerings,
            compiled.dequantized_nodes,
            autotuning,
        )

    def open(
        self, onnx_path: Path, partition: Partition, *, plugins: Sequence[str] = (), device: int = 0
    ) -> Runner:
        get_path = onnx_path.with_name  # `build` has just written this engine, so it is trusted.
        return self._open_engine(onnx_path.parent, get_path, partition, plugins, device, True)

    def open_published(
        self, directory: Path, partition: Partition, *, plugins: Sequence[str] = (), device: int = 0
    ) -> Runner:
        if not plugins and (required_plugins := read_manifest(directory).plugins):
            raise create_missing_plugins_error(directory, required_plugins)
        get_path = partial(get_verified_path, directory)
        is_trusted = self.allow_host_code
        return self._open_engine(directory, get_path, partition, plugins, device, is_trusted)

    def _open_engine(
        self,
        directory: Path,
        get_path: Callable[[str], Path],
        partition: Partition,
        plugins: Sequence[str],
        device: int,
        is_trusted: bool,
    ) -> Runner:
        if not self.can_run:
            raise LightningTRTError(
                f"{DISPLAY_NAMES[self.name]} can build engines here but cannot run them, because "
                'there is no CUDA device. Use backend="onnxruntime" or "openvino" to run the file.'
            )
        engine_name, record_name, _ = get_engine_file_names(partition)

        def create_error(cause: str) -> LightningTRTError:
            command = ["lightning-trt", "build", str(directory), "--backend", self.name]
            command += [word for path in plugins for word in ("--plugin", str(path))]
            command += ["--device", str(device)] if device else []
            fix = f"Build it here with: {shlex.join(command)}"
            return LightningTRTError(f"{directory / engine_name} {cause}. {fix}")

        try:
            record = EngineRecord.read(get_path(record_name))
            plan = get_path(engine_name).read_bytes()
        except _READ_ERRORS as error:
            raise create_error("is missing or damaged") from error
        options = record.source.options
        if not record.target.can_run_on(current := self._get_target(device), options):
            raise create_error(f"was built by {record.target}, but this is {current}")
        if options.version_compatible and not is_trusted:
            raise LightningTRTError(
                f"{directory / engine_name} is version compatible, so it embeds a TensorRT "
                "runtime. That is host code, which is not run by default. If you trust the "
                "directory, pass `allow_host_code=True` or `--allow-host-code`. Otherwise run "
                "`lightning-trt build --no-version-compatible` on it."
            )
        library = load_library(self.name)
        library.load_plugins(plugins)
        try:
            engine = DeviceEngine(library, plan, device, options.version_compatible)
        except StartError:  # Rebuilding would not help.
            raise
        except LightningTRTError as error:
            raise create_error(f"does not load: {str(error).rstrip('.')}") from None
        use_cuda_graph = self.cuda_graph and record.is_capturable
        return TensorRTRunner(partition, engine, use_cuda_graph, record.layers)

    def _get_target(self, device: int) -> EngineTarget:
        gpu = cuda.describe_device(device) if self.can_run else None
        return EngineTarget(load_library(self.name).title, gpu)

    def _drop_unsupported(self, options: BuildOptions) -> BuildOptions:
        options = replace(options, autotune=options.autotune and self.can_run)
        if not load_library(self.name).is_rtx:
            return options
        return replace(options, version_compatible=False, hardware_compatibility="none")


def create_missing_plugins_error(directory: Path, plugins: Sequence[str]) -> LightningTRTError:
    return LightningTRTError(
        f"The export in {directory} needs the plugin libraries {list(plugins)}. They are code, so "
        "they are not loaded automatically: pass ones that you trust with `plugins=` or `--plugin`."
    )


def read_record(directory: Path, partition: Partition) -> EngineRecord | None:
    """Return the record of a published engine, or None if it is missing or damaged."""
    record_name = get_engine_file_names(partition)[1]
    with suppress(*_READ_ERRORS):
        return EngineRecord.read(get_verified_path(directory, record_name))
    return None


def get_engine_file_names(partition: Partition) -> tuple[str, str, str]:
    """Return the file names of the engine, its record and its timing cache."""
    return partition.engine_name, f"{partition.engine_name}.json", f"{partition.name}.timing"
