"""The sentences and tables that both the terminal and the HTML page show."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any

from lightning_trt.report import formatting, lowerings, metrics
from lightning_trt.report.formatting import format_bytes, format_count, format_ms, format_precision
from lightning_trt.report.schema import Costs, FileKey, FileSize, Input, Report

FILE_LABELS: dict[FileKey, str] = {"onnx_bytes": "ONNX file", "engine_bytes": "Engine"}

_MAX_TRAINING_METRICS = 2

_Table = list[list[str]]


def format_title(report: Report) -> str:
    suffix = ", partial" if report["partial"] else ""
    return f"{format_precision(report['precision'])} export{suffix}"


def describe_backend(report: Report) -> list[str]:
    """Return sentences on which backend ran, why, and the limits of its numbers."""
    backend = report["backend"]
    sentences = [f"Backend: {backend['name']}, because {backend['reason']}."]
    if not backend["can_run"]:
        sentences.append("There is no CUDA device, so the engine was built and never run.")
    if backend["caveat"]:
        sentences.append(backend["caveat"])
    return sentences


def summarize_layers(report: Report) -> str:
    rows = [row for row in report["layers"] if row["weighted"] and row["part"] is not None]
    total = format_count(len(rows), "layer")
    if (compiler := report["backend"]["compiler"]) is None:
        planned_count = sum(row["planned"] != "float" for row in rows)
        return (
            f"{planned_count} of {total} are planned in {format_precision(report['precision'])}. "
            "Nothing compiled them, so their real precision is unknown."
        )
    counts = Counter(format_precision(row["precision"]) for row in rows).most_common()
    breakdown = ", ".join(f"{count} {precision}" for precision, count in counts)
    summary = f"{compiler} compiled {total}" + (f": {breakdown}." if breakdown else ".")
    return summary if report["backend"]["runs_engine"] else f"{summary} That engine was not run."


def describe_lowerings(report: Report) -> list[str]:
    """Return a sentence on the lowerings of all partitions, or no sentence if there are none."""
    names = dict.fromkeys(name for partition in report["parts"] for name in partition["lowerings"])
    sentence = lowerings.format_lowerings(names)
    if count := sum(row["lowered"] for row in report["layers"]):
        sentence += f" They put {format_count(count, 'quantized layer')} in float for speed."
    return [sentence] if names else []


def describe_origin(report: Report) -> str:
    origin = report["origin"]
    weights = f"from `{origin['checkpoint']}`" if origin["checkpoint"] else "as it was in memory"
    fields = [
        origin["model"] and f"`{origin['model']}`, {weights}",
        origin["date"] and f"{origin['date'][:16].replace('T', ' ')} UTC",
        origin["version"] and f"lightning-trt {origin['version']}",
    ]
    return " · ".join(filter(None, fields))


def list_metric_rows(report: Report) -> _Table:
    """Return a header and the user's metrics, with any float values. Failed ones come first."""
    if not (changes := metrics.get_changes(report)):
        rows = [[name, formatting.format_metric(x)] for name, x in report["metrics"].items()]
        return rows and [["Your metrics", "Engine"], *rows]
    rows = [["Your metrics", "Float", "Engine", "Change"]]
    for change in sorted(changes, key=lambda change: not change.has_failed):
        values = map(formatting.format_metric, (change.float_value, change.quantized_value))
        rows.append([change.name, *values, _format_difference(change)])
    return rows


def _format_difference(change: metrics.MetricChange) -> str:
    if change.float_value is None or change.quantized_value is None:
        return formatting.MISSING
    difference = change.quantized_value - change.float_value
    return f"{difference:+.3g}" if difference else "0"


def describe_training(report: Report) -> list[str]:
    """Return a sentence on the validation metrics around `fit`, if they are known."""
    changes = metrics.get_training_changes(report)[:_MAX_TRAINING_METRICS]
    values = " and ".join(change.format_values() for change in changes)
    return [f"Training and quantization together took {values}."] if changes else []


def describe_output_errors(report: Report) -> list[str]:
    sentences = []
    for model in ("float", "simulated"):
        if (summary := report["closeness"][model]) is None:
            continue
        agreement = ""
        if summary["agreement"] is not None:
            agreement = f"{formatting.format_agreement(summary)}, and "
            if summary["error_of"] == summary["agreement_of"]:  # Name that output only once.
                summary = summary | {"error_of": None}
        samples = format_count(summary["samples"], "sample")
        error = formatting.format_error(summary)
        sentences.append(f"Against the {model} model, on {samples}: {agreement}{error}.")
    return sentences


def format_profile(spec: Input) -> str:
    """Format the shape profile of an input, as in ``[batch: 1..32, 3, 224, 224]``."""
    bounds = zip(spec["dims"], spec["min"], spec["max"], strict=True)
    return format_shape([a if a == b else f"{dim}: {a}..{b}" for dim, a, b in bounds])


def format_shape(sizes: list[Any] | None) -> str:
    if sizes is None:
        return formatting.MISSING
    return f"[{', '.join('?' if size is None else str(size) for size in sizes)}]"


def explain_size_overhead(report: Report) -> str:
    if report["engine"]["engine_bytes"]["total"] and not report["backend"]["runs_engine"]:
        return (
            "The engine was compiled without a GPU, so it contains the source of its kernels. That "
            "overhead is fixed for each layer, and can make a small quantized model the larger."
        )
    return "In addition to its weights, each layer has a fixed overhead."


def get_cost_columns(report: Report) -> dict[str, Costs]:
    """Return the costs of the export and of its baseline, by column heading."""
    columns = {format_precision(report["precision"]): report["engine"]}
    if report["baseline"] is not None:
        columns[f"{format_precision(report['baseline_precision'])} baseline"] = report["baseline"]
    return columns


def list_speed_rows(report: Report) -> _Table:
    """Return rows of a label and a cell for each cost column, for the known quantities."""
    costs = get_cost_columns(report).values()
    count = len(report["parts"])
    batch_size = report["parts"][0]["batch_size"]
    scope = f"sum of {count} partitions" if count > 1 else f"batch {batch_size}"
    rows = [
        [f"Median latency, {scope}", *(format_ms(cost["latency_ms"]) for cost in costs)],
        ["p99 latency", *(format_ms(cost["latency_p99_ms"]) for cost in costs)],
        ["Samples per second", *(formatting.format_number(cost["throughput"]) for cost in costs)],
    ]
    if report["speedup"] is not None:
        rows.append(["Speedup", f"{report['speedup']:.2f}×", ""])
    label = "Memory traffic" + ("" if report["backend"]["runs_engine"] else " (estimate)")
    rows.append([f"{label}, {scope}", *(format_bytes(c["memory_traffic_bytes"]) for c in costs)])
    return _drop_empty_rows(rows)


def list_size_rows(report: Report) -> _Table:
    costs = get_cost_columns(report).values()
    scope = f", sum of {count} partitions" if (count := len(report["parts"])) > 1 else ""
    return _drop_empty_rows(
        [f"{label} (weights){scope}", *(_format_file_size(cost[key]) for cost in costs)]
        for key, label in FILE_LABELS.items()
    )


def _format_file_size(size: FileSize) -> str:
    weights = "" if size["weights"] is None else f" ({format_bytes(size['weights'])})"
    return format_bytes(size["total"]) + weights


def _drop_empty_rows(rows: Iterable[list[str]]) -> _Table:
    return [row for row in rows if set(row[1:]) != {formatting.MISSING}]
