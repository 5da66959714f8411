"""The latency, memory traffic and file sizes of engines."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from lightning_trt.artifact import export_store, nodes
from lightning_trt.artifact.manifest import Partition
from lightning_trt.build.baseline import count_stored_bytes
from lightning_trt.build.traffic import sum_traffic_bytes
from lightning_trt.report.measurements import BuiltFile
from lightning_trt.report.schema import Costs, FileKey, FileSize


def get_batch_size(partition: Partition) -> int:
    """Return the optimal batch size, preferring a dynamic input to a fixed-size table."""
    specs = sorted(partition.inputs, key=lambda spec: spec.batch_dim is None)
    return next((s.opt[s.batch_axis] for s in specs if s.opt and s.batch_axis is not None), 1)


def measure_costs(engine: BuiltFile, partition: Partition) -> Costs:
    stored_bytes = count_stored_bytes(nodes.load_model(engine.onnx_path))
    paths = export_store.list_onnx_files(engine.onnx_path).values()
    latency = engine.latency
    layers = engine.build.layers
    seconds = latency.median_ms / 1e3 if latency else 0
    return {
        "latency_ms": latency.median_ms if latency else None,
        "latency_p99_ms": latency.p99_ms if latency else None,
        "throughput": get_batch_size(partition) / seconds if seconds else None,
        "memory_traffic_bytes": sum_traffic_bytes(engine.optimal_layers),
        "kernels": len(layers) or None,
        "reformats": sum(layer.type == "Reformat" for layer in layers) if layers else None,
        "stored_bytes": dict(stored_bytes),
        "onnx_bytes": _split_size(sum(p.stat().st_size for p in paths), stored_bytes.total()),
        "engine_bytes": _split_size(engine.build.engine_bytes, engine.build.weights_bytes),
    }


def sum_costs(costs: Sequence[Costs]) -> Costs:
    """Return the cost of one call of each partition. A sum is None if any of its terms is."""

    def sum_sizes(key: FileKey) -> FileSize:
        total = _sum_terms(cost[key]["total"] for cost in costs)
        return _split_size(total, _sum_terms(cost[key]["weights"] for cost in costs))

    return {
        "latency_ms": _sum_terms(cost["latency_ms"] for cost in costs),
        "latency_p99_ms": _sum_terms(cost["latency_p99_ms"] for cost in costs),
        # Partitions count different units, such as images and boxes, and PyTorch runs between them.
        "throughput": costs[0]["throughput"] if len(costs) == 1 else None,
        "memory_traffic_bytes": _sum_terms(cost["memory_traffic_bytes"] for cost in costs),
        "kernels": _sum_terms(cost["kernels"] for cost in costs),
        "reformats": _sum_terms(cost["reformats"] for cost in costs),
        "stored_bytes": sum((Counter(cost["stored_bytes"]) for cost in costs), Counter[str]()),
        "onnx_bytes": sum_sizes("onnx_bytes"),
        "engine_bytes": sum_sizes("engine_bytes"),
    }


def _split_size(total: int | None, weights: int | None) -> FileSize:
    # TensorRT counts the weights in their memory layout, whose padding can exceed the file size.
    if total is None or weights is None or weights > total:
        return {"total": total, "weights": None, "rest": None}
    return {"total": total, "weights": weights, "rest": total - weights}


def _sum_terms(terms: Iterable[Any]) -> Any:
    values = list(terms)
    return None if None in values else sum(values)
