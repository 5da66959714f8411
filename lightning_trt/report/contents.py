"""Analyze the ONNX file of one partition: its float islands, FP32 layers and output shapes."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from lightning_trt.artifact.nodes import format_node, load_model
from lightning_trt.report.explanation import Explanation, explain_file
from lightning_trt.report.measurements import PartitionMeasurements
from lightning_trt.report.schema import OutputShape


@dataclass(frozen=True)
class GraphContents:
    measurements: PartitionMeasurements
    explanation: Explanation
    float_islands: frozenset[str]
    # Weighted nodes that compute in FP32, or pass their output to a node that does. Other FP32
    # nodes are intentional: they prepare inputs, decode outputs or sum squares.
    fp32_nodes: frozenset[str]
    output_shapes: dict[str, OutputShape | None]


def read_contents(measurements: PartitionMeasurements) -> GraphContents:
    explanation = explain_file(measurements.engine.onnx_path, plugins=True)
    graph = load_model(measurements.engine.onnx_path).graph
    weighted_names = {node.name for node in explanation.weighted_nodes}
    remainder = set(explanation.patterns["fp32_remainder"])
    fp32_nodes = set()
    for node in (node for node in graph if format_node(node) in weighted_names):
        consumers = [other for other in node.successors() if not _is_output_scaling(other)]
        if not remainder.isdisjoint(map(format_node, (node, *consumers))):
            fp32_nodes.add(format_node(node))
    input_dims = {dim for spec in measurements.partition.inputs for dim in spec.dims}
    shapes = {value.name or "": _get_shape(value, input_dims) for value in graph.outputs}
    islands = find_float_islands(graph, explanation)
    return GraphContents(measurements, explanation, islands, frozenset(fp32_nodes), shapes)


def find_float_islands(graph: ir.Graph, explanation: Explanation) -> frozenset[str]:
    """Return the names of the float weighted nodes that lie between quantized ones."""
    formats = {node.name: node.format for node in explanation.weighted_nodes}
    quantized = {node for node in graph if formats.get(format_node(node))}
    downstream = set(quantized)
    for node in graph:
        if not downstream.isdisjoint(node.predecessors()):
            downstream.add(node)
    upstream = set(quantized)
    for node in reversed(graph):
        if not upstream.isdisjoint(node.successors()):
            upstream.add(node)
    return frozenset(map(format_node, (downstream & upstream) - quantized)).intersection(formats)


def _get_shape(value: ir.Value, input_dims: set[str | None]) -> OutputShape | None:
    if value.shape is None:
        return None
    sizes = (dim if isinstance(dim, int) else dim.value for dim in value.shape)
    return [size if isinstance(size, int) or size in input_dims else None for size in sizes]


def _is_output_scaling(node: ir.Node) -> bool:
    """Return whether only Mul and Add lead from `node` to an output, which is FP32 by design."""
    return node.op_type in ("Mul", "Add") and all(map(_is_output_scaling, node.successors()))
