"""Describe the lowerings of an engine, and the `autotuning` entry of report.json behind them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from lightning_trt.build import autotuning as autotuner
from lightning_trt.messages import strip_directories
from lightning_trt.report.formatting import EQUALITY_TOLERANCE, format_ms, format_precision
from lightning_trt.report.schema import Autotuning, Trial


def describe_autotuning(result: autotuner.Autotuning) -> Autotuning:
    def describe_trial(trial: autotuner.Trial) -> Trial:
        failure = trial.failure and strip_directories(trial.failure)
        return {"lowerings": trial.lowerings, "median_ms": trial.median_ms, "failure": failure}

    return {
        "trials": list(map(describe_trial, result.trials)),
        "selected_index": result.selected_index,
        "baseline": describe_trial(result.baseline) if result.baseline else None,
        "baseline_precision": result.baseline_precision,
    }


def format_lowerings(names: Iterable[str]) -> str:
    return f"Lowerings applied: {', '.join(names)}."


def explain_dequantization(names: Sequence[str]) -> str:
    """Return why a layer that the ONNX file quantizes is in float after the lowerings `names`."""
    causes = " or ".join(f"`{name}`" for name in names if name.startswith("float_"))
    return f"lowered to float for speed by {causes or 'the backend'}"


def get_latencies(autotuning: Autotuning) -> tuple[float | None, float | None]:
    """Return the median milliseconds of the selected engine and of the float baseline."""
    selected = autotuning["trials"][autotuning["selected_index"]]
    baseline = autotuning["baseline"]
    return selected["median_ms"], baseline["median_ms"] if baseline else None


def is_baseline_faster(autotuning: Autotuning) -> bool:
    engine_ms, baseline_ms = get_latencies(autotuning)
    return bool(engine_ms and baseline_ms and baseline_ms < engine_ms * (1 - EQUALITY_TOLERANCE))


def summarize_autotuning(autotuning: Autotuning) -> str:
    engine_ms, baseline_ms = get_latencies(autotuning)
    if engine_ms is None:
        return "No autotuning candidate passed the reference check, so the default lowerings apply."
    names = autotuning["trials"][autotuning["selected_index"]]["lowerings"]
    summary = f"Autotuning selected {', '.join(names) or 'no lowerings'}: {format_ms(engine_ms)}."
    baseline_label = format_precision(autotuning["baseline_precision"])
    if is_baseline_faster(autotuning):
        fix = "Export without QATCallback to deploy it."
        return f"{summary} {baseline_label} is faster, at {format_ms(baseline_ms)}. {fix}"
    return f"{summary} {baseline_label} takes {format_ms(baseline_ms)}." if baseline_ms else summary


def list_trial_rows(autotuning: Autotuning) -> list[list[str]]:
    """Return a header row, and a row for each trial and for the baseline."""
    trials = [(", ".join(trial["lowerings"]) or "none", trial) for trial in autotuning["trials"]]
    if (baseline := autotuning["baseline"]) is not None:
        trials.append((f"{format_precision(autotuning['baseline_precision'])} baseline", baseline))
    rows = [["Lowerings", "Median latency", "Result"]]
    for index, (label, trial) in enumerate(trials):
        results = ["selected"] if index == autotuning["selected_index"] else []
        results += [f"failed: {trial['failure']}"] if trial["failure"] else []
        rows.append([label, format_ms(trial["median_ms"]), ", ".join(results)])
    return rows
