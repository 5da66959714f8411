"""Format numbers and names for the findings, the terminal and the HTML page."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from lightning_trt.messages import format_names
from lightning_trt.report.schema import LayerRow, OutputError

MISSING = "-"
# Latencies and sizes that differ by less than this fraction are reported as equal.
EQUALITY_TOLERANCE = 0.05

TRAFFIC_NOTE = (
    "Memory traffic is the size of the kernels' inputs and outputs in TensorRT-RTX's plan. It is "
    "an estimate of speed that ignores arithmetic and caches, and standard TensorRT fuses more."
)

QUANTIZED_LABELS = {"int8": "INT8", "fp8": "FP8"}
QUANTIZED_LABELS |= {"int8-weights": "INT8 weights", "int4-weights": "INT4 weights"}
_FLOAT_LABELS = {"float16": "FP16", "bfloat16": "BF16", "float32": "FP32", "pytorch": "PyTorch"}
_MAX_SHOWN_PATHS = 3
_MAX_SHOWN_EXCLUSIONS = 5


def format_number(value: float | None, unit: str = "") -> str:
    """Format `value` to three significant digits, with no exponent for a large number."""
    if value is None:
        return MISSING
    return (f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}") + unit


def format_ms(milliseconds: float | None) -> str:
    return format_number(milliseconds, " ms")


def format_metric(value: float | None) -> str:
    """Format a user's metric to five digits, since INT8 may change only the fourth."""
    return "not finite" if value is None else f"{value:.5g}"


def format_percent(fraction: float | None) -> str:
    """Format `fraction` as a percentage that is 0% or 100% only if it is exactly that."""
    if fraction is None:
        return MISSING
    if 0 < fraction < 0.0001:
        return "<0.01%"
    if 0.999 < fraction < 1:
        return ">99.9%"
    decimal_count = 0 if fraction in (0, 1) else 2 if fraction < 0.01 else 1
    return f"{fraction:.{decimal_count}%}"


def format_bytes(count: int | None) -> str:
    if count is None or count < 1000:
        return MISSING if count is None else format_count(count, "byte")
    power = min((len(str(count)) - 1) // 3, 3)
    return f"{count / 1000**power:,.1f} {' kMG'[power]}B"


def format_precision(name: str | None) -> str:
    return MISSING if name is None else (QUANTIZED_LABELS | _FLOAT_LABELS).get(name, name)


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_path(path: str) -> str:
    return path or "(root)"


def format_paths(paths: Iterable[str]) -> str:
    return format_names((f"`{format_path(path)}`" for path in paths), _MAX_SHOWN_PATHS)


def format_reasons(reasons: Mapping[str, str]) -> str:
    """Format one sentence for each module path in `reasons`."""
    return " ".join(f"`{format_path(path)}`: {text.rstrip('.')}." for path, text in reasons.items())


def format_agreement(summary: OutputError) -> str:
    location = f" in {_format_output(*summary['agreement_of'])}" if summary["agreement_of"] else ""
    return f"{format_percent(summary['agreement'])} of the {summary['counted']}{location} agree"


def format_error(summary: OutputError) -> str:
    output = _format_output(*summary["error_of"]) if summary["error_of"] else "the output"
    if summary["relative_error"] is None:
        return f"{output} is not finite"
    mean = format_percent(summary["relative_error"])
    worst = format_percent(summary["worst_call_error"] or summary["relative_error"])
    suffix = "" if worst == mean else f" (worst call: {worst})"
    return f"{output} has a relative error of {mean}{suffix}"


def _format_output(partition_name: str, output_name: str) -> str:
    return f"`{output_name}` of `{partition_name}.onnx`"


def suggest_exclusion(rows: Sequence[LayerRow]) -> str:
    """Return how to keep the layers in `rows` in float."""
    modules = list(dict.fromkeys(row["module"] for row in rows))
    if "" in modules:
        return "move the operator into a module of its own, and add that to `exclude`"
    names = f"`{modules}`" if len(modules) <= _MAX_SHOWN_EXCLUSIONS else "these layers"
    return f"add {names} to `exclude`"


def format_table(rows: Sequence[Sequence[str]], text_columns: int = 1) -> list[str]:
    """Return the lines of a table. Only the first `text_columns` columns are left-aligned."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligns = "<" * text_columns + ">" * (len(widths) - text_columns)
    return ["  " + "   ".join(map("{:{}{}}".format, row, aligns, widths)).rstrip() for row in rows]
