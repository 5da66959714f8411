"""Write, verify and build each candidate partition, with retries in FP32 and at fewer shapes.

If no retry passes, `NotExportableError` makes the partitioner retry by submodule.
"""

from __future__ import annotations

import gc
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx_ir as ir
import torch

from lightning_trt import progress
from lightning_trt.arguments import ShapesArgument
from lightning_trt.artifact import export_store, nodes
from lightning_trt.artifact.build_options import BuildOptions
from lightning_trt.artifact.manifest import Partition
from lightning_trt.artifact.shape_profile import ShapeProfile, Shapes
from lightning_trt.build.backend import Backend, Build
from lightning_trt.build.tensorrt.backend import TensorRTBackend
from lightning_trt.capture.calls import Call
from lightning_trt.capture.modules import format_module_path
from lightning_trt.export import finalization, implicit, probing, symbolic_shapes
from lightning_trt.export.candidates import Candidate
from lightning_trt.export.fallback import NotExportableError
from lightning_trt.export.passes import precision
from lightning_trt.messages import log
from lightning_trt.pipeline.controller import Controller
from lightning_trt.pipeline.narrowing import ProfileNarrower, clip_to_profile
from lightning_trt.pipeline.state_profiles import StateProfileExtender
from lightning_trt.report import lowerings
from lightning_trt.runtime import architecture
from lightning_trt.runtime.runner import Runner
from lightning_trt.runtime.tensorrt.failures import BuildError
from lightning_trt.simulation.call_statistics import measure_statistics
from lightning_trt.simulation.simulation import Simulation
from lightning_trt.simulation.state import QuantizationState
from lightning_trt.verify import reference
from lightning_trt.verify.export_verifier import (
    MAX_CALL_COUNT,
    ExportVerifier,
    Failure,
)
from lightning_trt.verify.probes import measure_abs_max

# The batch size at which activation magnitudes are measured, to choose between FP16 and FP32.
_PROBE_BATCH_SIZE = 8


@dataclass(frozen=True)
class ExportSettings:
    """The validated arguments of `TRTExportCallback` that affect the exported files."""

    float_dtype: str
    shapes: ShapesArgument
    outputs: tuple[str, ...]
    plugins: tuple[str, ...]
    calibration_cache: bool
    build: BuildOptions

    @property
    def uses_half(self) -> bool:
        return self.float_dtype == "float16"


class PartitionBuilder:
    """Owns a work directory with the ONNX files and engines of a model's current weights.

    `directory` is the export directory, whose engines may be reused. `build_cache` keeps the
    builds that produce no engine file, across builders.
    """

    def __init__(
        self,
        controller: Controller,
        state: QuantizationState | None,
        settings: ExportSettings,
        backend: Backend,
        directory: Path,
        device: int,
        build_cache: dict[object, Build],
    ) -> None:
        self.modules = controller.modules
        self.state = state
        self.settings = settings
        self.backend = backend
        self.directory = directory
        self.builds: dict[str, Build] = {}
        self._device = device
        self._build_cache = build_cache
        self._get_statistics = cache(controller.measure_statistics)
        self._temporary_directory = TemporaryDirectory(prefix="lightning-trt-")
        self.work_directory = Path(self._temporary_directory.name)

    @progress.show_phase("Checking the ONNX file against the model")
    def build_candidate(self, candidate: Candidate) -> Partition:
        """Write, verify and build `candidate`. Return its partition with the verified profile."""
        draft = candidate.draft_model
        digest = architecture.compute_architecture_digest(self.modules, candidate.partition.module)
        partition = replace(candidate.partition, architecture=digest)
        verifier = ExportVerifier(self.modules, self.state, partition, candidate.calls)
        with self._restore_files_on_error(partition):
            if draft is not None:
                partition = self._write_verified_file(verifier, draft, partition)
            else:
                verifier.open_session(self.get_onnx_path(partition))
            pairs = zip(candidate.required_partition.inputs, partition.inputs, strict=True)
            inputs = tuple(replace(required, dims=spec.dims) for required, spec in pairs)
            minimal = symbolic_shapes.unify_dimension_bounds(replace(partition, inputs=inputs))
            observed = minimal.profile
            narrower = ProfileNarrower(verifier, candidate.previous_partition)
            if verifier.has_session:
                partition = _verify_profile(narrower, partition, observed, candidate.max_shapes)
            del verifier, narrower  # The build needs the memory of the session.
            partition = self._build_partition(partition, observed, is_new=draft is not None)
        if draft is not None and self.settings.calibration_cache:
            self._write_implicit_files(draft, partition, candidate.calls)
        return partition

    def build_file(self, partition: Partition) -> Build:
        """Build the file of `partition` that is in the work directory, without verifying it."""
        self.builds[partition.name] = self.build_engine(self.get_onnx_path(partition), partition)
        return self.builds[partition.name]

    def get_onnx_path(self, partition: Partition) -> Path:
        return self.work_directory / partition.onnx_name

    def build_engine(self, path: Path, partition: Partition, is_baseline: bool = False) -> Build:
        if export_store.is_large(path):
            gc.collect()  # A graph is a reference cycle, which keeps its weights in memory.
        options = self.settings.build
        key = self.backend.name, export_store.compute_file_digest(path), partition.inputs
        build = self._build_cache.get(key) or self.backend.build(
            path,
            partition,
            plugins=self.settings.plugins,
            previous=self.directory,
            device=self._device,
            options=replace(options, autotune=False) if is_baseline else options,
        )
        if build.autotuning is not None and not build.is_reused:
            summary = lowerings.summarize_autotuning(
                lowerings.describe_autotuning(build.autotuning)
            )
            log.info("%s: %s", partition.engine_name, summary)
        if build.engine is None:
            self._build_cache[key] = build
        return build

    @progress.show_phase("Loading the engine")
    def open_runner(self, path: Path, partition: Partition, cuda_graph: bool = False) -> Runner:
        backend = self.backend
        if isinstance(backend, TensorRTBackend):
            backend = replace(backend, cuda_graph=cuda_graph)
        return backend.open(path, partition, plugins=self.settings.plugins, device=self._device)

    def close(self) -> None:
        self._temporary_directory.cleanup()

    def _write_verified_file(
        self, verifier: ExportVerifier, draft: ir.Model, partition: Partition
    ) -> Partition:
        """Write the first variant of `draft` that `verifier` passes, and return its partition.

        FP16 is tried before FP32, and each without NaN guards only after a NaN mismatch.
        """
        path = self.get_onnx_path(partition)
        allows_half = self.settings.uses_half
        samples = verifier.list_valid_inputs()
        partition = finalization.add_non_finite_rejections(partition, draft, samples)
        last_failure = Failure("")
        for uses_half, uses_guards in product((True, False), repeat=2):
            if (uses_half and not allows_half) or not (uses_guards or last_failure.is_nan_mismatch):
                continue
            model = finalization.copy_draft(draft, uses_half)
            half = self._select_half_nodes(model, partition, verifier.calls) if uses_half else ()
            finalization.finalize_model(model, partition, half, uses_guards)
            nodes.save_model(model, path)
            verifier.open_session(path)
            if not verifier.has_session:
                return partition
            if failure := verifier.find_failure(model):
                last_failure = failure
                continue
            if allows_half and not uses_half:
                module_name = format_module_path(partition.module)
                log.info("%s stays in FP32, since in FP16 %s.", module_name, last_failure.reason)
            if new_names := verifier.find_tied_dimensions():
                partition = symbolic_shapes.rename_dimensions(partition, model.graph, new_names)
                nodes.save_model(model, path)
            return partition
        message = f"the exported graph is wrong: {last_failure.reason}"
        tensors = verifier.calls[0].named_tensors
        if names := [name for name, tensor in tensors.items() if tensor.dtype == torch.float64]:
            message += (
                f". TensorRT has no FP64, so only sums, constant factors and remainders of {names} "
                "are exact. Subtract large offsets, such as an epoch time, before other arithmetic"
            )
        raise NotExportableError(message)

    def _select_half_nodes(
        self, model: ir.Model, partition: Partition, calls: Sequence[Call]
    ) -> set[ir.Node]:
        """Return the nodes that can run in FP16, by the values in `calls` or stored statistics."""
        source = calls[0].source
        statistics = self._get_statistics()
        sensitive = statistics.precision_sensitive_modules
        module_ranges = statistics.abs_max_ranges
        abs_max = {}
        if source != "synthetic":
            probes = [
                probing.truncate_batch(partition, call, _PROBE_BATCH_SIZE)
                for call in calls[:MAX_CALL_COUNT]
            ]
            with suppress(Exception):  # `open_session` reports the cause.
                samples = [probing.get_input_arrays(partition, call) for call in probes]
                abs_max = measure_abs_max(model, samples)
            if partition.module not in module_ranges and partition.module not in statistics.inputs:
                simulation = Simulation(self.state) if self.state else None
                measured = measure_statistics(self.modules, calls, simulation)
                sensitive = sensitive | measured.precision_sensitive_modules
                module_ranges = measured.abs_max_ranges | module_ranges
        if source == "step" and abs_max:
            module_ranges = {}
        is_in_range = precision.is_in_half_range
        out_of_range = {path for path, x in module_ranges.items() if not all(map(is_in_range, x))}
        return precision.select_half_nodes(model, abs_max, out_of_range | sensitive)

    def _write_implicit_files(
        self, draft: ir.Model, partition: Partition, calls: Sequence[Call]
    ) -> None:
        supported = (call for call in calls if probing.supports_call(partition, call))
        samples = [probing.get_input_arrays(partition, call) for call in supported]
        model = finalization.copy_draft(draft)
        finalization.finalize_model(model, partition)
        scales = implicit.convert_to_float(model)
        text = implicit.format_cache(scales, measure_abs_max(model, samples))
        float_name, cache_name = implicit.get_file_names(partition.name)
        nodes.save_model(model, self.work_directory / float_name)
        (self.work_directory / cache_name).write_text(text, encoding="utf-8")

    def _build_partition(
        self, partition: Partition, observed: ShapeProfile, is_new: bool
    ) -> Partition:
        """Build `partition`, on failure with only the `observed` profile. Return the one built."""
        path = self.get_onnx_path(partition)
        if is_new:  # Before the build, since autotuning checks candidates against the reference.
            inputs = self._get_statistics().inputs.get(partition.module, {})
            value_ranges = {name: (x.minimum, x.maximum) for name, x in inputs.items()}
            reference.write_reference(path, partition, value_ranges)
        try:
            self.build_file(partition)
        except BuildError as error:
            if (clipped := clip_to_profile(partition, observed)) != partition:
                return self._build_partition(clipped, observed, is_new)
            # Partitions of its submodules would lack the same kernel or plugin.
            if not is_new or error.is_excludable or self.settings.plugins:
                raise
            raise NotExportableError(str(error)) from error
        return partition

    @contextmanager
    def _restore_files_on_error(self, partition: Partition) -> Iterator[None]:
        """Restore the files of an earlier partition of this name, if its replacement fails."""
        paths = [self.work_directory / name for name in list_graph_files(partition)]
        with TemporaryDirectory(dir=self.work_directory) as backup_directory:
            backups = {path: shutil.copy(path, backup_directory) for path in paths if path.exists()}
            try:
                yield
            except NotExportableError:
                (self.work_directory / partition.reference_name).unlink(missing_ok=True)
                for path, backup in backups.items():
                    shutil.move(backup, path)
                raise


def _verify_profile(
    narrower: ProfileNarrower, partition: Partition, observed: ShapeProfile, max_shapes: Shapes
) -> Partition:
    """Return `partition` with a verified profile, which leaves room for its state to grow."""
    if partition.state is None:
        return narrower.narrow_profile(partition, clip_to_profile(partition, observed))
    extender = StateProfileExtender(narrower.verifier, partition, max_shapes)
    partition = extender.extend_profile()
    partition = narrower.narrow_profile(partition, clip_to_profile(partition, observed))
    return extender.set_optimal_lengths(partition)


def list_graph_files(partition: Partition) -> list[str]:
    return [partition.onnx_name, f"{partition.onnx_name}.data", partition.reference_name]
