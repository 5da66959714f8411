"""The rules of `findings.RULES` about the speed and the size of the engines."""

from __future__ import annotations

from collections.abc import Iterator

from lightning_trt.report import formatting, lowerings
from lightning_trt.report.formatting import (
    EQUALITY_TOLERANCE,
    QUANTIZED_LABELS,
    format_bytes,
    format_ms,
    format_paths,
    format_precision,
    suggest_exclusion,
)
from lightning_trt.report.layers import UNKNOWN
from lightning_trt.report.measurements import Finding
from lightning_trt.report.schema import Costs, FileKey, LayerRow, Report

# Below this, a layer reads pooled features, whose conversion costs nothing.
_MIN_ISLAND_MAC_FRACTION = 0.001
# Every engine may reformat each input and output, and a few other tensors.
_MIN_EXTRA_REFORMATS = 2
_EXTRA_REFORMAT_FRACTION = 0.1
_SLOWER_FIX = "Time a larger batch with `shapes=`, or export without QATCallback for FP16."


def find_slowdown(report: Report) -> Iterator[Finding]:
    speedup = report["speedup"]
    if not (baseline := _get_baseline(report)) or not speedup or speedup >= 1 - EQUALITY_TOLERANCE:
        return
    latency, baseline_latency = (format_ms(x["latency_ms"]) for x in (report["engine"], baseline))
    counts = {
        "float layer": len(_list_float_layers(report)),
        "float skip connection": sum(partition["float_skips"] for partition in report["parts"]),
        "requantizing concat": sum(partition["unequal_concats"] for partition in report["parts"]),
        "reformat layer": report["engine"]["reformats"],
    }
    causes = ", ".join(formatting.format_count(n, noun) for noun, n in counts.items() if n)
    label, baseline_label = _get_precision_labels(report)
    yield Finding(
        f"{label} is slower than {baseline_label}: {latency} against {baseline_latency}.",
        "Quantizing has an overhead that only large layers amortize."
        + (f" The engine has {causes}." if causes else ""),
        _SLOWER_FIX,
    )


def find_autotuning_slowdown(report: Report) -> Iterator[Finding]:
    """Use autotuning's latency of the baseline if no test has timed it."""
    for partition in report["parts"] if report["speedup"] is None else ():
        if (autotuning := partition["autotuning"]) and lowerings.is_baseline_faster(autotuning):
            latency, baseline_latency = map(format_ms, lowerings.get_latencies(autotuning))
            baseline_label = format_precision(autotuning["baseline_precision"])
            yield Finding(
                f"`{partition['name']}.engine` is slower than {baseline_label}: {latency} against "
                f"{baseline_latency}.",
                "Autotuning timed both, and no lowering closed the difference.",
                _SLOWER_FIX,
            )


def find_excess_traffic(report: Report) -> Iterator[Finding]:
    if report["backend"]["runs_engine"] or not (baseline := _get_baseline(report)):
        return
    traffic, baseline_traffic = (x["memory_traffic_bytes"] for x in (report["engine"], baseline))
    if traffic and baseline_traffic and traffic > baseline_traffic * (1 + EQUALITY_TOLERANCE):
        label, baseline_label = _get_precision_labels(report)
        yield Finding(
            f"{baseline_label} may be faster: {label} has an estimated {format_bytes(traffic)} of "
            f"memory traffic against {format_bytes(baseline_traffic)}.",
            formatting.TRAFFIC_NOTE,
            "Run `lightning-trt build --autotune` on the target GPU, which times both.",
        )


def find_size_increase(report: Report) -> Iterator[Finding]:
    if (baseline := _get_baseline(report)) is None:
        return
    costs = report["engine"], baseline
    is_compiled = all(cost["engine_bytes"]["total"] for cost in costs)
    key: FileKey = "engine_bytes" if is_compiled else "onnx_bytes"
    total, baseline_total = (cost[key]["total"] or 0 for cost in costs)
    weights, baseline_weights = (cost[key]["weights"] for cost in costs)
    weight_ratio = weights / baseline_weights if weights is not None and baseline_weights else 1
    if total <= baseline_total * (1 + EQUALITY_TOLERANCE) or (not is_compiled and weight_ratio < 1):
        return
    # A plan built without a GPU is mostly kernel source, as the note beside the sizes explains.
    if is_compiled and not report["backend"]["runs_engine"]:
        return
    texts = {
        name: " against ".join(format_bytes(cost[key][name]) for cost in costs)
        for name in ("total", "weights", "rest")
    }
    label, baseline_label = _get_precision_labels(report)
    file_kind = "engine" if is_compiled else "ONNX file"
    message = f"The {label} {file_kind} is larger than {baseline_label}: {texts['total']}"
    detail = "The compiler did not say how much of it is weights."
    fix = "Quantize the float layers, or export without QATCallback if size matters most."
    if None not in (weights, baseline_weights):
        rest = "kernel code and metadata" if is_compiled else "the graph, with its Q/DQ nodes"
        detail = f"Weights take {texts['weights']}. The rest, {rest}, takes {texts['rest']}."
    if weight_ratio < 1:
        message += f", although its weights take {weight_ratio:.0%} as much"
        fix = (
            "The rest is a fixed overhead for each layer. For a small download, ship the ONNX "
            "file and build on the target."
        )
    if is_compiled and all(kernel_counts := [cost["kernels"] for cost in costs]):
        detail += " There are {} kernels against {}.".format(*kernel_counts)
    if float_rows := _list_float_layers(report):
        detail += f" In float: {format_paths(_get_names(float_rows))}."
    yield Finding(f"{message}.", detail, fix, _get_names(float_rows))


def find_layers_compiled_in_float(report: Report) -> Iterator[Finding]:
    rows = _list_float_layers(report)
    if rows := [row for row in rows if row["planned"] != "float" and not row["lowered"]]:
        yield Finding(
            f"Planned in {format_precision(rows[0]['planned'])} but compiled in float: "
            f"{format_paths(_get_names(rows))}.",
            f"{report['backend']['compiler']} chose no such kernel there, so the rounding costs "
            "accuracy and gains no speed.",
            f"If the target's TensorRT does the same, {suggest_exclusion(rows)}.",
            _get_names(rows),
        )


def find_float_islands(report: Report) -> Iterator[Finding]:
    """Report only layers that the user excluded, since any other float layer is unavoidable."""
    min_macs = _MIN_ISLAND_MAC_FRACTION * sum(row["macs"] for row in report["layers"])
    rows = [row for row in report["layers"] if row["island"] and row["excluded"]]
    if rows := [row for row in rows if row["macs"] >= min_macs]:
        yield Finding(
            f"An excluded layer lies between quantized ones: {format_paths(_get_names(rows))}.",
            "The engine converts to float before it and quantizes again after it.",
            "Keep it if accuracy needs it; otherwise take it out of `exclude`.",
            _get_names(rows),
        )


def find_fp32_layers(report: Report) -> Iterator[Finding]:
    if rows := [row for row in report["layers"] if row["fp32"]]:
        if report["settings"].get("float_dtype") == "float32":
            fix = 'Use `float_dtype="float16"`, which keeps FP32 only where it is needed.'
        elif report["tested"]:
            fix = "FP16 lacks the range or the precision for the values there. Normalize them."
        else:
            fix = "Test on real data. Where FP32 remains, normalize the values to fit FP16."
        count = formatting.format_count(len(rows), "layer")
        message = f"An FP32 region contains {count}: {format_paths(_get_names(rows))}."
        detail = "FP32 has twice the memory traffic of FP16, and can cancel the speedup of INT8."
        yield Finding(message, detail, fix, _get_names(rows))


def find_excess_reformats(report: Report) -> Iterator[Finding]:
    for partition in report["parts"]:
        count = partition["engine"]["reformats"]
        total = partition["engine"]["kernels"] or 0
        io_count = len(partition["inputs"]) + len(partition["outputs"])
        if count and count - io_count > max(_MIN_EXTRA_REFORMATS, _EXTRA_REFORMAT_FRACTION * total):
            modules = partition["reformatted"]
            yield Finding(
                f"{count} of the {total} layers of `{partition['name']}.engine` only reformat"
                + (f", at {format_paths(modules)}." if modules else "."),
                "Each copies a tensor to change its dtype or layout. Inputs and outputs explain "
                f"{io_count} of them.",
                "Make channel counts multiples of 32, and keep float layers next to each other.",
                modules,
            )


def _list_float_layers(report: Report) -> list[LayerRow]:
    """Return the weighted layers of the engines that are known not to run quantized."""
    rows = [row for row in report["layers"] if row["weighted"] and row["part"] is not None]
    return [
        r for r in rows if r["planned"] == "float" or r["precision"] not in (r["planned"], UNKNOWN)
    ]


def _get_baseline(report: Report) -> Costs | None:
    """Return the costs of the baseline, if the export is quantized and has one."""
    return report["baseline"] if report["precision"] in QUANTIZED_LABELS else None


def _get_precision_labels(report: Report) -> tuple[str, str]:
    return format_precision(report["precision"]), format_precision(report["baseline_precision"])


def _get_names(rows: list[LayerRow]) -> list[str]:
    return [row["name"] for row in rows]
