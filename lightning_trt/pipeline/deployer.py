"""The user's export options, and the sequence of an export: partition, publish, report."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from copy import copy
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from lightning_trt import arguments, progress, report
from lightning_trt.artifact import export_store, targets
from lightning_trt.artifact.build_options import DEFAULT_OPTIONS
from lightning_trt.build.backend import Backend, Build
from lightning_trt.build.selection import BACKENDS, select_backend
from lightning_trt.calibration.options import QuantizationOptions
from lightning_trt.capture.call_log import CallLog
from lightning_trt.capture.modules import format_module_path
from lightning_trt.capture.sharding import gather_shards
from lightning_trt.errors import LightningTRTError
from lightning_trt.export import implicit
from lightning_trt.export.candidates import CandidateExporter
from lightning_trt.export.exporter import Exporter
from lightning_trt.messages import format_names
from lightning_trt.pipeline import examples, reporting
from lightning_trt.pipeline.controller import Controller
from lightning_trt.pipeline.deployment import Deployment
from lightning_trt.pipeline.partition_builder import ExportSettings, PartitionBuilder
from lightning_trt.pipeline.partitioner import Partitioner
from lightning_trt.report.measurements import BuiltFile, Measurements
from lightning_trt.simulation import replay
from lightning_trt.simulation.state import QuantizationState

# The number of partitions, or of fallback modules, that a log message lists.
_MAX_LISTED_COUNT = 6
_NO_STATISTICS_MESSAGE = (
    "This checkpoint has no activation statistics, so every unquantized operator stays in FP32. "
    "To export in FP16, run `trainer.test` or pass a real batch as `example_input=`."
)


class Deployer:
    """Writes one export directory. `TRTExportCallback` documents the arguments."""

    directory: Path

    def __init__(
        self,
        backend: str = "auto",
        example_input: Any = None,
        shapes: dict[str, Any] | None = None,
        float_dtype: str = "float16",
        baseline: bool = True,
        plugins: str | list[str] | None = None,
        calibration_cache: bool = False,
        build: dict[str, Any] | None = None,
        outputs: str | list[str] | None = None,
    ) -> None:
        self._backend_name = arguments.check_choice(backend, BACKENDS, "backend")
        self.example_input = example_input
        self._settings = ExportSettings(
            arguments.check_choice(float_dtype, ["float16", "float32"], "float_dtype"),
            arguments.parse_shapes(shapes),
            arguments.parse_strings(outputs, "outputs"),
            tuple(map(arguments.expand_user, arguments.parse_strings(plugins, "plugins"))),
            calibration_cache,
            DEFAULT_OPTIONS.apply_overrides(build),
        )
        # A cache of the timed FP16 baselines, or None if `baseline` is False.
        self.baselines: dict[object, BuiltFile] | None = {} if baseline else None
        self._builds: dict[object, Build] = {}
        self._device = 0
        self._is_dry_run_done = self._is_dry_run_deferred = self._is_device_checked = False

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the settings, but not the cached builds."""
        return vars(self) | {"baselines": None if self.baselines is None else {}, "_builds": {}}

    @property
    def settings(self) -> dict[str, Any]:
        """The constructor arguments as primitive types, without paths or samples."""
        settings = self._settings
        build = {k: x for k, x in vars(settings.build).items() if x != getattr(DEFAULT_OPTIONS, k)}
        values = {"backend": self._backend_name, "float_dtype": settings.float_dtype}
        extra = {"shapes": dict(settings.shapes), "outputs": list(settings.outputs), "build": build}
        return values | {name: value for name, value in extra.items() if value}

    def prepare_export(
        self,
        directory: Path,
        device: int,
        options: QuantizationOptions | None,
        will_run: bool,
        will_write: bool = True,
    ) -> None:
        """Fail early on a missing package, a broken TensorRT or an unwritable `directory`."""
        self.directory = directory
        self._device = device
        self._is_dry_run_done = self._is_dry_run_deferred = self._is_device_checked = False
        backend = self._select_backend()
        if will_run and not backend.can_run:
            raise LightningTRTError(
                f"The {backend.name} backend builds engines here, but needs a GPU to run them. "
                'Test with `backend="auto"`.'
            )
        backend.check_options(self._settings.build, device)
        schemes = options.get_requested_schemes() if options else set()
        onnx_types = (scheme.weight_format.onnx_type for scheme in schemes)
        backend.check_requirements(targets.list_requirements(onnx_types), device)
        format_set = {scheme.name for scheme in schemes}
        if self._settings.calibration_cache and format_set - {"int8"}:
            raise ValueError(
                "`calibration_cache` is for INT8 alone, but `formats` or `ranges` has "
                f"{sorted(format_set)}. Remove one of the two arguments."
            )
        if will_write:
            extra = implicit.get_file_names("model") if self._settings.calibration_cache else ()
            export_store.check_writable(directory, [*export_store.list_file_names("model"), *extra])

    def check_device_support(self, state: QuantizationState | None) -> None:
        """Reject a GPU that cannot run the formats of `state`, which may be from a checkpoint."""
        if state is None or self._is_device_checked:
            return
        self._is_device_checked = True
        formats = (x for p in state.plan.points for x in (p.input_format, p.weight_format) if x)
        requirements = targets.list_requirements(format.onnx_type for format in formats)
        self._select_backend().check_requirements(requirements, self._device)

    def try_export_once(self, controller: Controller, will_validate: bool) -> None:
        """Dry-run the export of the float model once, to detect unexportable code early."""
        paths = controller.run_state.export_targets
        has_validated = controller.samples.has_batches(training=False)
        if self._is_dry_run_done or (self._is_dry_run_deferred and not has_validated):
            return
        if not paths or not controller.samples.has_batches(training=True):
            return
        if controller.run_state.evaluated_targets and not all(
            map(controller.get_example_calls, paths)
        ):
            return
        # Every rank runs this, so that a failure stops all of them at the same step.
        with gather_shards(controller.modules):
            self._try_export(controller, paths, can_defer=will_validate and not has_validated)

    def _try_export(self, controller: Controller, paths: Sequence[str], can_defer: bool) -> None:
        calls = examples.select_calls(controller, paths, self.example_input, only_latest=True)
        # If the model rejects its training arguments in eval mode, wait for a validation call.
        if can_defer and not all(replay.can_run_call(controller.modules, call) for call in calls):
            self._is_dry_run_deferred = True
            return
        self._is_dry_run_done = True
        settings = self._settings
        exporter = Exporter(controller.modules, None, bool(settings.plugins))
        candidates = CandidateExporter(
            exporter, paths, CallLog(), settings.shapes, settings.outputs
        )
        partitioner = Partitioner(candidates)
        with progress.show_phase("Checking the export in a dry run"):
            partitioner.cover_calls(calls)
        partitioner.validate_partitions()
        if not controller.ranks.rank:
            names = chain(*map(export_store.list_file_names, partitioner.partitions))
            export_store.check_writable(self.directory, list(names))
        _log_fallback_modules(controller, partitioner, "With its training arguments")

    @progress.show_phase("Exporting")
    def export_model(self, controller: Controller, origin: report.Origin) -> Path:
        """Export, build and publish the model of `controller`, and return the export directory."""
        if controller.resolve_targets() is None:
            paths = controller.requested_targets or controller.run_state.export_targets
            paths = paths or examples.infer_targets(controller.modules)
            calls = examples.select_calls(controller, paths, self.example_input, only_latest=True)
            controller.set_targets(paths, calls)
        paths = controller.resolve_targets()[0]  # type: ignore[index]
        calls = examples.select_calls(controller, paths, self.example_input)
        has_data = any(call.source != "synthetic" for call in calls)
        allows_half = has_data or bool(controller.run_state.statistics.abs_max_ranges)
        if self._settings.uses_half and not allows_half:
            controller.ranks.log_info(_NO_STATISTICS_MESSAGE)
        with self.open_deployment(controller, allows_half) as deployment:
            partitioner = deployment.partitioner
            if self.example_input is not None:
                partitioner.exporter.record_calls(controller.get_example_calls(*paths))
            partitioner.cover_calls(calls)
            partitioner.validate_partitions()
            deployment.publish_export()
            self.write_build_report(controller, deployment, origin)
        controller.ranks.log_info(_describe_export(deployment))
        _log_fallback_modules(controller, partitioner, "As deployed")
        return self.directory

    def write_build_report(
        self, controller: Controller, deployment: Deployment, origin: report.Origin
    ) -> None:
        """Write the report of an export that no test has run."""
        content = self.create_report(controller, reporting.describe_deployment(deployment), origin)
        report.write_report(self.directory, content)

    @progress.show_phase("Writing the report")
    def create_report(
        self, controller: Controller, measured: Measurements, origin: report.Origin
    ) -> report.Report:
        origin = replace(origin, model=type(controller.modules.model).__name__)
        settings = (controller.options.settings if controller.options else {}) | self.settings
        training_metrics = controller.run_state.validations.pair_metrics()
        return report.gather_report(
            replace(measured, origin=origin, settings=settings, training_metrics=training_metrics)
        )

    @contextmanager
    def open_deployment(
        self, controller: Controller, allows_half: bool = True
    ) -> Iterator[Deployment]:
        """Yield an empty deployment of the current weights, and delete its work directory after."""
        settings = self._settings if allows_half else replace(self._settings, float_dtype="float32")
        backend = self._select_backend()
        targets, state = controller.resolve_targets()  # type: ignore[misc]
        builder = PartitionBuilder(
            controller, state, settings, backend, self.directory, self._device, self._builds
        )
        with closing(builder):
            yield Deployment(builder, targets, copy(controller.run_state.call_log))

    def _select_backend(self) -> Backend:
        return select_backend(self._backend_name, torch.cuda.is_available(), self._device)


def _describe_export(deployment: Deployment) -> str:
    partitions = deployment.manifest.partitions
    builder = deployment.builder
    backend = builder.backend
    builds = {partition.onnx_name: builder.builds[partition.name] for partition in partitions}
    lines = [
        f"Wrote {format_names(builds)} to {builder.directory}{_describe_builds(builds)}. "
        f"Backend: {backend.name}" + (f" ({backend.reason})" if backend.reason else "")
    ]
    lines += [f"{p.onnx_name} takes {p.input_description}" for p in partitions[:_MAX_LISTED_COUNT]]
    lines += dict.fromkeys(str(x) for partition in partitions for x in partition.requirements)
    return "\n  ".join(lines)


def _describe_builds(builds: Mapping[str, Build]) -> str:
    """Return the clause that says which files, the keys of `builds`, have been compiled."""
    compiled = [name for name, x in builds.items() if x.compiler and not x.uncompiled_reason]
    if not compiled:
        return ""
    compiler = builds[compiled[0]].compiler
    if uncompiled := [name for name in builds if name not in compiled]:
        return f". {compiler} compiled {format_names(compiled)}, but not {format_names(uncompiled)}"
    return f", which builds with {compiler}"


def _log_fallback_modules(controller: Controller, partitioner: Partitioner, prefix: str) -> None:
    if fallbacks := list(partitioner.fallback_modules.items())[:_MAX_LISTED_COUNT]:
        fraction = "an unknown fraction"
        if partitioner.has_complete_mac_count:
            fraction = f"{partitioner.compute_engine_fraction() or 0:.1%}"
        controller.ranks.log_info(
            f"{prefix}, the export is partial: engines run {fraction} of the multiply-accumulates. "
            "The `forward` of these modules runs in PyTorch:"
            + "".join(f"\n  {format_module_path(path)}: {reason}" for path, reason in fallbacks)
        )
