"""The rules of `findings.RULES` about the accuracy of the engines."""

from __future__ import annotations

from collections.abc import Iterator

from lightning_trt.report import formatting, metrics
from lightning_trt.report.formatting import format_paths, format_percent, suggest_exclusion
from lightning_trt.report.measurements import Finding
from lightning_trt.report.schema import LayerRow, OutputError, Report

_LARGE_ERROR = 0.05  # Ordinary rounding causes an error of 1 to 2%.
_MAX_CLIPPED_FRACTION = 0.01  # A good amax clips about 0.05% of the values.
# Among fewer quantization points, one always causes most of the error.
_MIN_POINTS_FOR_DOMINANCE = 4
# Above these limits the output error is a finding, regardless of the user's metrics.
_MAX_DISAGREEMENT = 0.1
_MAX_RELATIVE_ERROR = 0.2
_MAX_CLASS_SCORE_ERROR = 0.4  # If the top classes agree, the size of their scores matters less.
_MAX_TIES = 2  # This many differing top classes may be ties.
# The dominant layers are the fewest that cause this fraction of the squared output error.
_DOMINANT_FRACTION = 0.8
_MAX_DOMINANT_LAYERS = 5


def find_accuracy_loss(report: Report) -> Iterator[Finding]:
    """Yield a finding if any metric, any loss or the output error exceeds its limit."""
    changes = metrics.rank_changes(metrics.get_changes(report))
    if failures := [change for change in changes if change.has_failed]:
        symptom = "; ".join(map(str, failures[:2]))
        detail = "Both values come from your test, on the same weights and data."
    elif symptom := _describe_excess_error(report["closeness"]["float"]):
        detail = "That is measured on the outputs, against the same weights in float."
        if report["origin"]["lightning"] and not changes:
            detail += " `export.compare(...)` shows the effect on your metrics."
    else:
        return
    dominant_rows = _find_dominant_layers(report)
    if names := [row["name"] for row in dominant_rows]:
        detail += f" Most of the error comes from {format_paths(names)}."
    message = f"The engine is far from the float model: {symptom}."
    fix = _suggest_fix(report, failures, dominant_rows)
    yield Finding(message, detail, fix, names)


def find_training_damage(report: Report) -> Iterator[Finding]:
    if failures := [x for x in metrics.get_training_changes(report) if x.has_failed]:
        yield Finding(
            f"Validation is worse after training: {failures[0].format_values()}.",
            "The float model of `compare` has the trained weights, so it does not show this.",
            "Lower the learning rate, or use `qat.calibrate` on the original weights.",
        )


def find_dominant_error(report: Report) -> Iterator[Finding]:
    measured = [row for row in report["layers"] if row["output_error"] is not None]
    for partition in report["parts"]:  # Each error is relative to the output of its partition.
        rows = [row for row in measured if row["part"] == partition["name"]]
        if len(rows) < _MIN_POINTS_FOR_DOMINANCE:
            continue
        worst = max(rows, key=_get_squared_error)
        if (error := worst["output_error"] or 0) < _LARGE_ERROR:
            continue
        if (fraction := error**2 / sum(map(_get_squared_error, rows))) > 0.5:
            names = [worst["name"]]
            yield Finding(
                f"{format_paths(names)} causes {format_percent(fraction)} of the quantization "
                "error.",
                f"In INT8 it alone changes the output by {format_percent(error)}.",
                f"If your metric degrades, {suggest_exclusion([worst])}.",
                names,
            )


def find_heavy_clipping(report: Report) -> Iterator[Finding]:
    rows = [row for row in report["layers"] if (row["clipped"] or 0) > _MAX_CLIPPED_FRACTION]
    if rows := [row for row in rows if row["error"] is None or row["error"] >= _LARGE_ERROR]:
        rows.sort(key=lambda row: row["clipped"] or 0, reverse=True)
        names = [row["name"] for row in rows]
        fraction = format_percent(rows[0]["clipped"])
        uses_max = report["settings"].get("calibration") == "max"
        alternative = "" if uses_max else ', or try `calibration="max"`'
        yield Finding(
            f"Up to {fraction} of the values are clipped at {format_paths(names)}.",
            "The test data exceeds the ranges that were calibrated on the training data.",
            f"Calibrate on data like the test data{alternative}.",
            names,
        )


def has_disagreement(summary: OutputError | None, fraction: float) -> bool:
    """Return whether over `fraction` of the top classes differ, and more than ties explain."""
    if summary is None or (agreement := summary["agreement"]) is None:
        return False
    count = summary["choices"]
    return agreement < 1 - fraction and (not count or round((1 - agreement) * count) > _MAX_TIES)


def _describe_excess_error(summary: OutputError | None) -> str:
    if summary is None:
        return ""
    if has_disagreement(summary, _MAX_DISAGREEMENT):
        return f"only {formatting.format_agreement(summary)}"
    error = summary["worst_call_error"] or summary["relative_error"]
    limit = _MAX_RELATIVE_ERROR if summary["agreement"] is None else _MAX_CLASS_SCORE_ERROR
    return formatting.format_error(summary) if error is None or error > limit else ""


def _get_squared_error(row: LayerRow) -> float:
    return (row["output_error"] or 0) ** 2


def _find_dominant_layers(report: Report) -> list[LayerRow]:
    rows = sorted(
        filter(_get_squared_error, report["layers"]), key=_get_squared_error, reverse=True
    )
    squares = list(map(_get_squared_error, rows))
    for count in range(1, _MAX_DOMINANT_LAYERS + 1):
        if sum(squares[:count]) >= _DOMINANT_FRACTION * sum(squares):
            return rows[:count]
    return []


def _suggest_fix(
    report: Report, failures: list[metrics.MetricChange], dominant: list[LayerRow]
) -> str:
    is_fp32 = report["settings"].get("float_dtype") == "float32"
    if report["closeness"]["simulated"] is None:
        if is_fp32:
            return "Nothing is rounded on purpose, so try another `backend`."
        return 'Export with `float_dtype="float32"`.'
    if any(row["held"] for row in report["layers"]):
        return "Calibrate with a smaller `tolerance`, on more validation data" + (
            "." if is_fp32 else ', or keep the float layers exact with `float_dtype="float32"`.'
        )
    # A search for a metric that is already within its tolerance would change nothing.
    logged = {} if report["float_metrics"] else {k: x for k, x in report["metrics"].items() if x}
    changes = failures or metrics.rank_changes(metrics.pair_metrics(logged, logged, None, {}))
    if report["origin"]["lightning"] and changes:
        limit = changes[0].tolerance
        limit = float(f"{changes[0].default_tolerance:.1g}") if limit is None else limit
        return (
            f"Run `qat.calibrate(..., tolerance={{{changes[0].name!r}: {limit:g}}})`, which keeps "
            "the fewest layers in float that meet that tolerance, and test again."
        )
    quantized = [row for row in report["layers"] if row["weighted"] and row["planned"] != "float"]
    if dominant and any(row not in dominant for row in quantized):
        return f"To keep that in float, {suggest_exclusion(dominant)}."
    return (
        "No small set of layers causes the error. Calibrate on more data like the test data, or "
        'keep the activations in float with `formats="int8-weights"`.'
    )
