"""Collect the measurements that the report shows."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from lightning_trt import progress
from lightning_trt.artifact import export_store, nodes
from lightning_trt.artifact.manifest import Manifest, Partition
from lightning_trt.build import traffic
from lightning_trt.build.baseline import BASELINE_LOWERINGS
from lightning_trt.calibration import sensitivity
from lightning_trt.calibration.optimization import split_calls
from lightning_trt.calibration.sensitivity import PointError
from lightning_trt.capture.calls import Call
from lightning_trt.lowering import apply_lowerings
from lightning_trt.pipeline.deployment import Deployment
from lightning_trt.pipeline.dispatcher import Dispatcher
from lightning_trt.pipeline.partition_builder import PartitionBuilder
from lightning_trt.pipeline.ranking import TOLERANCE_REASON
from lightning_trt.pipeline.summary import UNREACHED_REASON
from lightning_trt.planning.planner import EXCLUDED_REASON
from lightning_trt.report.measurements import (
    BuiltFile,
    Measurements,
    PartitionMeasurements,
    PointMeasurements,
)
from lightning_trt.runtime import timing
from lightning_trt.runtime.runner import Runner
from lightning_trt.runtime.substitution import prepare_engine_inputs
from lightning_trt.runtime.tensorrt.failures import BuildError
from lightning_trt.simulation.state import QuantizationState
from lightning_trt.verify.comparison import EngineComparison
from lightning_trt.verify.coverage import CoverageReplay
from lightning_trt.verify.results import Coverage

# The number of test calls on which the error of each quantization point is measured.
_SENSITIVITY_CALL_COUNT = 2


def describe_deployment(deployment: Deployment) -> Measurements:
    """Return the measurements that need no test: the builds and the quantization points."""
    manifest = deployment.manifest
    builder = deployment.builder
    partitions = tuple(
        PartitionMeasurements(p, BuiltFile(builder.get_onnx_path(p), builder.builds[p.name]))
        for p in manifest.partitions
    )
    points = tuple(_describe_points(builder.state, {}))
    return Measurements(manifest, builder.backend, partitions, points)


@progress.show_phase("Measuring the engine")
def measure_engines(
    dispatcher: Dispatcher,
    comparison: EngineComparison,
    baselines: dict[object, BuiltFile] | None,
) -> Measurements:
    """Measure speed and error after a test. `baselines` caches FP16 engines; None skips them."""
    builder = dispatcher.deployment.builder
    state = builder.state
    measurements = describe_deployment(dispatcher.deployment)
    results = []
    errors: dict[str, PointError] = {}
    for untested in measurements.partitions:
        partition = untested.partition
        calls = comparison.calls[partition.name]
        if (runner := dispatcher.get_runner(partition)) is None or not calls:
            results.append(untested)
            continue
        inputs = _create_opt_inputs(partition, calls[0])
        engine = _measure_speed(builder, untested.engine, partition, inputs, runner)
        baseline = None
        if state is not None:
            probe_calls = split_calls(builder.modules, calls)[1][:_SENSITIVITY_CALL_COUNT]
            errors |= sensitivity.measure_errors(builder.modules, state, probe_calls)
            if baselines is not None:
                baseline = _measure_baseline(builder, partition, inputs, baselines)
        results.append(PartitionMeasurements(partition, engine, baseline, is_tested=True))
    return replace(
        measurements,
        partitions=tuple(results),
        points=tuple(_describe_points(state, errors)),
        simulation_error=comparison.summarize_errors(against_float=False) if state else None,
        float_error=comparison.summarize_errors(against_float=True),
    )


def measure_coverage(dispatcher: Dispatcher, manifest: Manifest) -> Coverage:
    """Return which of the calls that `dispatcher` has recorded cannot be made with `manifest`."""
    builder = dispatcher.deployment.builder
    partitioner = dispatcher.deployment.partitioner

    def open_runner(partition: Partition) -> Runner:
        # The test's runners are reused, since a second one would double an engine's memory.
        runner = dispatcher.get_runner(partition)
        return runner or builder.open_runner(builder.get_onnx_path(partition), partition)

    tested_paths = {*partitioner.get_exported_paths(), *partitioner.fallback_modules}
    replay = CoverageReplay(partitioner.exporter, manifest, open_runner)
    return replay.measure_coverage(
        dispatcher.records.values(), dispatcher.export_errors, tested_paths
    )


def _measure_speed(
    builder: PartitionBuilder,
    built: BuiltFile,
    partition: Partition,
    inputs: dict[str, object],
    runner: Runner | None = None,
) -> BuiltFile:
    """Return `built` with its latency, and its kernel times (GPU) or memory traffic (no GPU)."""
    backend = builder.backend
    layers = built.build.layers
    if not backend.on_gpu and layers and traffic.sum_traffic_bytes(layers) is None:
        with suppress(BuildError):  # The traffic stays unknown; the export itself has compiled.
            pinned = builder.build_engine(built.onnx_path, traffic.pin_optimal_shapes(partition))
            built = replace(built, pinned_layers=pinned.layers)
    if not backend.is_timed:
        return built
    # Unlike `load`, the test's runner uses no CUDA graph. It must not get a profiler either.
    if runner is None or backend.on_gpu:
        runner = builder.open_runner(built.onnx_path, partition, cuda_graph=True)
    latency = timing.measure_latency(runner, inputs)
    return replace(built, latency=latency, kernel_times=timing.profile_kernels(runner, inputs))


def _create_opt_inputs(partition: Partition, call: Call) -> dict[str, object]:
    """Return inputs of the opt shapes, which throughput refers to: those of `call`, else noise."""
    inputs = prepare_engine_inputs(call)
    if all(call.named_shapes[spec.name] == spec.opt for spec in partition.inputs):
        return dict(inputs)
    arrays = timing.generate_example_inputs(partition)
    return {name: torch.from_numpy(array).to(inputs[name].device) for name, array in arrays.items()}


@progress.show_phase("Preparing the float baseline")
def _measure_baseline(
    builder: PartitionBuilder, partition: Partition, inputs: Any, cache: dict[object, BuiltFile]
) -> BuiltFile:
    source = builder.get_onnx_path(partition)
    key = builder.backend.name, export_store.compute_file_digest(source), partition.inputs
    baseline = replace(partition, name=f"{partition.name}.fp16")
    path = builder.get_onnx_path(baseline)
    model = nodes.load_model(source)
    apply_lowerings(model, BASELINE_LOWERINGS)
    nodes.save_model(model, path)
    if key not in cache:
        built = BuiltFile(path, builder.build_engine(path, baseline, is_baseline=True))
        cache[key] = _measure_speed(builder, built, baseline, inputs)
    return replace(cache[key], onnx_path=path)


def _describe_points(
    state: QuantizationState | None, errors: dict[str, PointError]
) -> Iterator[PointMeasurements]:
    if state is None:
        return
    active_points = set(state.active_points)
    for point in state.plan.points:
        result = PointMeasurements(point.name, point.module, point.kind, point.macs, point.reason)
        result = replace(result, is_excluded=point.reason == EXCLUDED_REASON)
        result = replace(result, is_float_for_tolerance=point.reason == TOLERANCE_REASON)
        if point not in active_points:
            if not point.is_untraced:
                yield replace(result, reason=UNREACHED_REASON) if point.is_quantized else result
            continue
        result = replace(result, format=point.scheme.name if point.scheme else "int8")
        if (quantizer := state.get_input_quantizer(point)) is not None:
            is_smoothed = quantizer.smoothing_scales is not None
            result = replace(result, amax=float(quantizer.amax), is_smoothed=is_smoothed)
        if (error := errors.get(point.name)) is not None:
            result = replace(
                result,
                clipped_fraction=error.clipped_fraction,
                local_error=error.local_error**0.5,
                output_error=error.output_error**0.5,
            )
        yield result
