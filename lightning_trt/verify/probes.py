"""Inspect a graph's intermediate values by running it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx_ir as ir

from lightning_trt.export.probing import Arrays
from lightning_trt.runtime import onnxruntime

# Runs an ONNX file on the CPU, once for each set of inputs.
Evaluator = Callable[[Path, Sequence[Arrays]], Iterator[Arrays]]

# Larger initializers are saved as external data, so that loading the graph does not copy them.
_MAX_INLINE_BYTES = 1 << 16


def evaluate_onnx(path: Path, samples: Sequence[Arrays]) -> Iterator[Arrays]:
    session = onnxruntime.create_session(path)
    return (onnxruntime.run_session(session, dict(sample)) for sample in samples)


def measure_abs_max(model: ir.Model, samples: Sequence[Arrays]) -> dict[ir.Value, float]:
    """Return the absolute maximum of each float activation, or 0 if not finite, as in a mask."""
    values = [*model.graph.inputs, *(value for node in model.graph for value in node.outputs)]
    values = [x for x in values if x.name and x.dtype is not None and x.dtype.is_floating_point()]
    probe_nodes = []
    for index, value in enumerate(values):
        magnitude = ir.node("Abs", [value], outputs=[ir.val(f"probe_abs_{index}")])
        abs_max = ir.val(f"probe_abs_max_{index}", value.dtype, ())
        reduction = ir.node("ReduceMax", magnitude.outputs, {"keepdims": 0}, outputs=[abs_max])
        probe_nodes += [magnitude, reduction]
        # Insert after the producer, or an in-order runtime would keep every activation alive.
        if (producer := value.producer()) is not None:
            producer.append([magnitude, reduction])
        else:
            model.graph.extend([magnitude, reduction])
    try:
        probes = [node.outputs[0] for node in probe_nodes[1::2]]
        runs = evaluate_values(model, probes, evaluate_onnx, samples)
        measured = np.array([[run[x.name or ""] for x in probes] for run in runs], np.float64)
    finally:
        model.graph.remove(probe_nodes, safe=True)
    maxima = np.nan_to_num(measured, posinf=0, neginf=0).max(0)
    return dict(zip(values, maxima.tolist(), strict=True))


def evaluate_values(
    model: ir.Model, values: Sequence[ir.Value], evaluate: Evaluator, samples: Sequence[Arrays]
) -> Iterator[Arrays]:
    """Yield, for each sample, the graph's outputs and `values`, by name."""
    extra_outputs = [value for value in values if not value.is_graph_output()]
    with TemporaryDirectory() as directory:
        path = Path(directory, "probe.onnx")
        model.graph.outputs.extend(extra_outputs)
        try:
            ir.save(model, path, external_data="probe.data", size_threshold_bytes=_MAX_INLINE_BYTES)
        finally:
            for _ in extra_outputs:
                model.graph.outputs.pop()
        yield from evaluate(path, samples)
