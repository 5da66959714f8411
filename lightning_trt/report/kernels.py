"""The time and the memory traffic of each kernel, under the user's module names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lightning_trt.messages import format_names
from lightning_trt.report import formatting
from lightning_trt.report.formatting import format_path
from lightning_trt.report.schema import Kernel
from lightning_trt.runtime.tensorrt.layers import Layer

_MAX_SHOWN_MODULES = 3


@dataclass(frozen=True)
class KernelCost:
    """One kernel's time or traffic, formatted for a table or a chart."""

    label: str
    type: str
    precision: str
    is_quantized: bool
    value: float
    formatted_value: str
    fraction: float  # Of the total over the partition's kernels.


def describe_kernels(layers: Sequence[Layer], times: Mapping[str, float]) -> list[Kernel]:
    """Return a JSON row for each kernel that has a time or traffic, in execution order."""
    # The profiler may report a fused region under a name that the inspector does not list.
    listed_names = {layer.name for layer in layers}
    unlisted = [Layer(name, "", None, ()) for name in times if name not in listed_names]
    return [
        {
            "name": layer.name,
            "modules": list(layer.modules),
            "type": layer.type,
            "precision": layer.precision,
            "time_ms": times.get(layer.name),
            "memory_traffic_bytes": layer.traffic_bytes,
        }
        for layer in (*layers, *unlisted)
        if times.get(layer.name) or layer.traffic_bytes
    ]


def get_cost_heading(rows: Sequence[Kernel]) -> str:
    """Return the name of the quantity that `format_costs` returns for `rows`."""
    return "Time" if any(row["time_ms"] for row in rows) else "Memory traffic"


def format_costs(rows: Sequence[Kernel]) -> list[KernelCost]:
    """Return the times of the rows from `describe_kernels`, or their traffic if none is timed."""
    is_timed = any(row["time_ms"] for row in rows)
    values = [(row["time_ms"] if is_timed else row["memory_traffic_bytes"]) or 0 for row in rows]
    total = sum(values)
    return [
        KernelCost(
            format_names(map(format_path, row["modules"]), _MAX_SHOWN_MODULES) or row["name"],
            row["type"] or formatting.MISSING,
            formatting.format_precision(row["precision"]),
            row["precision"] in formatting.QUANTIZED_LABELS,
            value,
            formatting.format_ms(value) if is_timed else formatting.format_bytes(int(value)),
            value / total,
        )
        for row, value in zip(rows, values, strict=True)
        if value
    ]
