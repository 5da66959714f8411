"""Convert measurements to the content of report.json, and select its metrics for loggers."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from datetime import datetime, timezone
from importlib.metadata import version
from typing import Any

from lightning_trt.artifact.condition_text import format_conditions
from lightning_trt.build.baseline import get_dominant_float_dtype
from lightning_trt.messages import strip_directories
from lightning_trt.report import (
    contents,
    costs,
    findings,
    kernels,
    layers,
    lowerings,
    schema,
    verdict,
)
from lightning_trt.report.formatting import QUANTIZED_LABELS
from lightning_trt.report.measurements import Measurements
from lightning_trt.report.metrics import MetricInfo, Tolerance
from lightning_trt.report.schema import Report
from lightning_trt.verify.results import Coverage, OutputErrorSummary

# The limits of a backend's latency, by its `name` and `runs_int8`.
_CAVEATS = {
    ("onnxruntime", False): "ONNX Runtime simulates INT8 in float, so its latency says nothing "
    "about INT8 and is not measured.",
    ("openvino", False): "This CPU's INT8 kernels saturate, so OpenVINO simulates INT8 in float.",
    ("openvino", True): "OpenVINO times CPU kernels, with FP32 for all that is not INT8. "
    "A GPU differs.",
}


def gather_report(measurements: Measurements) -> Report:
    """Return the content of report.json, in JSON types. This reads the ONNX files."""
    graphs = list(map(contents.read_contents, measurements.partitions))
    partitions = list(map(_describe_partition, graphs))
    engine = costs.sum_costs([partition["engine"] for partition in partitions])
    baselines = [partition["baseline"] for partition in partitions if partition["baseline"]]
    baseline = costs.sum_costs(baselines) if len(baselines) == len(partitions) else None
    rows = layers.describe_layers(measurements.points, graphs)
    macs_by_format = Counter[str]()
    for row in rows:
        if row["weighted"] and row["part"] is not None and row["planned"] != "float":
            macs_by_format[row["planned"]] += row["macs"] + 1
    float_dtype = get_dominant_float_dtype(engine["stored_bytes"])
    engine_ms = engine["latency_ms"] if measurements.backend.runs_int8 else None
    baseline_ms = baseline["latency_ms"] if baseline else None
    manifest = measurements.manifest
    coverage = measurements.coverage
    report: Report = {
        "format": schema.FORMAT,
        "verdict": verdict.UNTESTED,
        "origin": {
            "model": measurements.origin.model,
            "checkpoint": measurements.origin.checkpoint,
            "lightning": measurements.origin.lightning,
            "date": datetime.now(timezone.utc).isoformat(timespec="seconds"),
            "version": version("lightning-trt"),
        },
        "settings": measurements.settings,
        "tested": any(partition.is_tested for partition in measurements.partitions),
        "backend": _describe_backend(measurements),
        "precision": macs_by_format.most_common()[0][0] if macs_by_format else float_dtype,
        "baseline_precision": get_dominant_float_dtype(baseline["stored_bytes"])
        if baseline
        else None,
        "partial": bool(manifest.fallback_modules),
        "engine_share": coverage.engine_mac_fraction if coverage else manifest.engine_fraction,
        "coverage": _describe_coverage(coverage) if coverage else None,
        "glue": {path: strip_directories(text) for path, text in manifest.fallback_modules.items()},
        "metrics": {},
        "float_metrics": {},
        "metric_info": {},
        "training_metrics": dict(measurements.training_metrics),
        "tolerance": None,
        "closeness": {
            "simulated": _describe_error(measurements.simulation_error),
            "float": _describe_error(measurements.float_error),
        },
        "engine": engine,
        "baseline": baseline,
        "speedup": baseline_ms / engine_ms if engine_ms and baseline_ms else None,
        "parts": partitions,
        "layers": rows,
        "findings": [],
    }
    return _finalize_report(report)


def add_metrics(
    report: Report,
    metrics: Mapping[str, float],
    float_metrics: Mapping[str, float] | None = None,
    tolerance: Tolerance | None = None,
    earlier: Report | None = None,
    metric_info: Mapping[str, MetricInfo] | None = None,
) -> Report:
    """Return `report` with the user's `metrics`, which are final only once the loop has ended.

    An `earlier` report of the same export contributes its checkpoint, and its comparison with float
    if equal metrics show that it was the same test.
    """
    report = report.copy()
    report["metrics"] = _to_json_types({name: float(x) for name, x in metrics.items()})
    report["float_metrics"] = {name: float(x) for name, x in (float_metrics or {}).items()}
    report["tolerance"] = tolerance
    report["metric_info"] = {
        name: {"direction": info.direction, "varies": info.varies, "stale": info.stale}
        for name, info in (metric_info or {}).items()
    }
    if earlier is not None:
        checkpoint = report["origin"]["checkpoint"] or earlier["origin"]["checkpoint"]
        report["origin"] = report["origin"] | {"checkpoint": checkpoint}
        if not float_metrics and _has_same_metrics(report["metrics"], earlier["metrics"]):
            report["float_metrics"] = earlier["float_metrics"]
            report["tolerance"] = earlier["tolerance"]
            report["metric_info"] = earlier["metric_info"]
    return _finalize_report(report)


def _has_same_metrics(current: Mapping[str, Any], earlier: Mapping[str, Any]) -> bool:
    return current.keys() == earlier.keys() and all(
        math.isclose(x or 0, earlier[name] or 0, rel_tol=1e-4) for name, x in current.items()
    )


def _finalize_report(report: Report) -> Report:
    """Return a copy of `report` in JSON types, with its findings and its verdict computed."""
    report = _to_json_types(report)
    report["findings"] = findings.collect_findings(report)
    report["verdict"] = verdict.compute_verdict(report)
    return report


def get_logger_metrics(report: Report) -> dict[str, float]:
    engine = report["engine"]
    float_error = report["closeness"]["float"]
    is_quantized = report["precision"] in QUANTIZED_LABELS
    nearest = report["closeness"]["simulated"] if is_quantized else float_error
    size = engine["engine_bytes"] if report["backend"]["runs_engine"] else engine["onnx_bytes"]
    values = {
        "agreement": nearest["agreement"] if nearest else None,
        "relative_error": nearest["relative_error"] if nearest else None,
        "float_agreement": float_error["agreement"] if float_error else None,
        **{key: engine[key] for key in ("latency_ms", "latency_p99_ms", "throughput")},
        "speedup": report["speedup"],
        "size_mb": size["total"] and size["total"] / 1e6,
    }
    return {f"engine/{key}": float(value) for key, value in values.items() if value is not None}


def _describe_backend(measurements: Measurements) -> schema.Backend:
    backend = measurements.backend
    compilers = (partition.engine.build.compiler for partition in measurements.partitions)
    return {
        "name": backend.name,
        "reason": strip_directories(backend.reason) or "it was requested by name",
        "compiler": next(filter(None, compilers), None),
        "runs_engine": backend.on_gpu,
        "can_run": backend.can_run,
        "times_int8": backend.runs_int8,
        "caveat": _CAVEATS.get((backend.name, backend.runs_int8)),
    }


def _describe_partition(graph: contents.GraphContents) -> schema.Partition:
    partition = graph.measurements.partition
    engine = graph.measurements.engine
    baseline = graph.measurements.baseline
    autotuning = engine.build.autotuning
    reformats = (layer for layer in engine.build.layers if layer.type == "Reformat")
    return {
        "name": partition.name,
        "module": partition.module,
        "macs": partition.macs,
        "uncompiled": engine.build.uncompiled_reason,
        "lowerings": engine.build.lowerings,
        "autotuning": lowerings.describe_autotuning(autotuning) if autotuning else None,
        "inputs": {spec.name: spec.opt for spec in partition.inputs},
        "outputs": [spec.name for spec in partition.outputs],
        "takes": [
            schema.Input(name=x.name, dtype=x.dtype, dims=x.dims, min=x.min, opt=x.opt, max=x.max)
            for x in partition.inputs
        ],
        "conditions": format_conditions(partition.conditions, partition.inputs),
        "constants": partition.constant_descriptions,
        "gives": [
            {"name": spec.name, "dtype": spec.dtype, "shape": graph.output_shapes.get(spec.name)}
            for spec in partition.outputs
        ],
        "batch_size": costs.get_batch_size(partition),
        "engine": costs.measure_costs(engine, partition),
        "baseline": costs.measure_costs(baseline, partition) if baseline else None,
        "kernel_costs": kernels.describe_kernels(engine.optimal_layers, engine.kernel_times),
        "reformatted": list(dict.fromkeys(path for layer in reformats for path in layer.modules)),
        "float_skips": len(graph.explanation.patterns["float_skip"]),
        "unequal_concats": len(graph.explanation.patterns["unequal_concat"]),
    }


def _describe_error(summary: OutputErrorSummary | None) -> schema.OutputError | None:
    if summary is None:
        return None
    return {
        "relative_error": summary.relative_error,
        "worst_call_error": summary.worst_call_error or summary.relative_error,
        "agreement": summary.agreement,
        "samples": summary.sample_count,
        "error_of": summary.error_output,
        "agreement_of": summary.agreement_output,
        "counted": summary.agreement_unit,
        "choices": summary.prediction_count,
    }


def _describe_coverage(coverage: Coverage) -> schema.Coverage:
    return {
        "rejected_calls": coverage.rejected_calls,
        "unexported_modules": coverage.unexported_modules,
        "dropped_outputs": coverage.dropped_outputs,
        "rejected_at_batch_1": coverage.rejected_at_batch_1,
    }


def _to_json_types(value: Any) -> Any:
    """Return `value` as JSON would read it back, with no NaN, infinity or NumPy scalar."""
    if isinstance(value, Mapping):
        return {str(key): _to_json_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_types(item) for item in value]
    value = value.item() if hasattr(value, "item") else value
    return None if isinstance(value, float) and not math.isfinite(value) else value
