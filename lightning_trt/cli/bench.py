"""The `bench` command: an export's latency, or without a GPU its estimated memory traffic."""

from __future__ import annotations

import json
from argparse import Namespace
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from lightning_trt.artifact import export_store
from lightning_trt.artifact.manifest import Manifest, Partition
from lightning_trt.build.backend import Backend
from lightning_trt.build.baseline import RTX_BASELINE_LOWERINGS, get_baseline_precision
from lightning_trt.build.selection import select_backend
from lightning_trt.build.traffic import compile_pinned_layers, sum_traffic_bytes
from lightning_trt.cli.console import print_line
from lightning_trt.errors import LightningTRTError
from lightning_trt.messages import escape_unprintable, log
from lightning_trt.pipeline.loading import load
from lightning_trt.report import formatting, kernels
from lightning_trt.runtime import timing
from lightning_trt.runtime.packages import NotInstalledError
from lightning_trt.runtime.tensorrt import cuda
from lightning_trt.runtime.tensorrt.failures import UnsupportedInRtxError
from lightning_trt.runtime.tensorrt.layers import Layer

# The JSON object of one partition.
_Result = dict[str, Any]

_TRAFFIC_KEYS = ("memory_traffic_bytes", "baseline_memory_traffic_bytes")
_RESULT_KEYS = ("shapes", "median_ms", "p99_ms", "runs", *_TRAFFIC_KEYS, "baseline_precision")


def run_bench(options: Namespace) -> int:
    export_store.read_manifest(options.dirpath)  # Reject a wrong path before a backend starts.
    notes = []
    results: dict[str, _Result] = {}
    backend_name = "tensorrt_rtx"
    should_estimate = True
    if _should_time(options):
        backend, results = _time_partitions(options)
        backend_name = backend.name
        should_estimate = options.layers and not backend.on_gpu
        if backend.on_gpu:
            notes.append("The latency includes copying inputs to the GPU and outputs back.")
        elif not backend.runs_int8:
            notes.append("This backend simulates INT8 in float, so its latency is not INT8's.")
    else:
        notes.append("Nothing was timed, since no GPU is in use. `--backend openvino` times a CPU.")
    if should_estimate:
        estimate_traffic = partial(_estimate_traffic, options)
        estimates = export_store.read_atomically(options.dirpath, estimate_traffic)
        results = {name: results.get(name, {}) | estimate for name, estimate in estimates.items()}
        notes.append(formatting.TRAFFIC_NOTE)
    results = {name: dict.fromkeys(_RESULT_KEYS) | result for name, result in results.items()}
    if options.json:
        print(json.dumps({"backend": backend_name, "parts": results}, indent=2))
        return 0
    for name, result in results.items():
        _show_result(name, result, backend_name, should_estimate)
    for note in notes:
        print_line(note)
    return 0


def _should_time(options: Namespace) -> bool:
    """Return whether a GPU can run the engines, or `options.backend` names a CPU backend."""
    if options.backend not in ("auto", "tensorrt_rtx"):
        return True
    if not cuda.is_available():
        return False
    return select_backend(options.backend, True, options.device, will_build=False).on_gpu


def _time_partitions(options: Namespace) -> tuple[Backend, dict[str, _Result]]:
    loaded = load(
        options.dirpath,
        options.backend,
        plugins=options.plugin,
        device=options.device,
        allow_host_code=options.allow_host_code,
    )
    results = {}
    for runner in (runner for module in loaded.modules.values() for runner in module.runners):
        inputs = timing.generate_example_inputs(runner.partition)
        results[runner.partition.name] = result = {
            "shapes": _get_optimal_shapes(runner.partition),
            **asdict(timing.measure_latency(runner, inputs, options.seconds)),
            "memory_traffic_bytes": sum_traffic_bytes(runner.layers),
        }
        if options.layers:
            times = timing.profile_kernels(runner, inputs)
            result["layers"] = kernels.describe_kernels(runner.layers, times)
    return loaded.backend, results


def _estimate_traffic(options: Namespace, manifest: Manifest) -> dict[str, _Result]:
    results: dict[str, _Result] = {}
    for partition in manifest.partitions:
        onnx_path = export_store.get_verified_path(options.dirpath, partition.onnx_name)
        layers, baseline_layers = _compile_plans(onnx_path, manifest, partition)
        results[partition.name] = {
            "shapes": _get_optimal_shapes(partition),
            "memory_traffic_bytes": sum_traffic_bytes(layers),
            "baseline_memory_traffic_bytes": sum_traffic_bytes(baseline_layers),
            "baseline_precision": get_baseline_precision(onnx_path),
        }
        if options.layers:
            results[partition.name]["layers"] = kernels.describe_kernels(layers, {})
    return results


def _compile_plans(
    onnx_path: Path, manifest: Manifest, partition: Partition
) -> tuple[tuple[Layer, ...], tuple[Layer, ...]]:
    """Return the layers of `partition` and of its baseline. Empty if TensorRT-RTX cannot build."""
    cause = "its plugins are linked against the target's TensorRT"
    if not manifest.plugins:
        try:
            layers = compile_pinned_layers(onnx_path, partition)
            return layers, compile_pinned_layers(onnx_path, partition, RTX_BASELINE_LOWERINGS)
        except UnsupportedInRtxError as error:
            cause = error.cause
        except NotInstalledError as error:
            raise LightningTRTError(
                f"Cannot estimate the memory traffic of {onnx_path}: {error} To time it on the "
                "CPU, pass `--backend openvino` or `--backend onnxruntime` without `--layers`."
            ) from None
    message = f"TensorRT-RTX cannot compile {partition.onnx_name}, since {cause}."
    log.warning("%s", escape_unprintable(message))
    return (), ()


def _get_optimal_shapes(partition: Partition) -> dict[str, list[int]]:
    return {spec.name: list(spec.opt) for spec in partition.inputs}


def _show_result(name: str, result: _Result, backend_name: str, has_estimate: bool) -> None:
    shapes = ", ".join(f"{input_name} {shape}" for input_name, shape in result["shapes"].items())
    if result["median_ms"] is not None:
        print_line(
            f"{name} ({shapes}) on {backend_name}: median {result['median_ms']:.3f} ms, "
            f"p99 {result['p99_ms']:.3f} ms, {result['runs']} runs"
        )
    if has_estimate:
        traffic, baseline_traffic = (
            "unknown" if result[key] is None else formatting.format_bytes(result[key])
            for key in _TRAFFIC_KEYS
        )
        print_line(
            f"{name} ({shapes}): estimated memory traffic {traffic}, against {baseline_traffic} in "
            f"{formatting.format_precision(result['baseline_precision'])}"
        )
    if costs := kernels.format_costs(result.get("layers", ())):
        heading = kernels.get_cost_heading(result["layers"])
        rows = [["Modules", "Kernel", "Reads", heading, "Fraction"]]
        for cost in costs:
            label = escape_unprintable(cost.label)
            percent = formatting.format_percent(cost.fraction)
            rows.append([label, cost.type, cost.precision, cost.formatted_value, percent])
        for line in formatting.format_table(rows, text_columns=3):
            print_line(line)
