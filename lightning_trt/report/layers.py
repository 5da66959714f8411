"""Join the quantization points to the nodes of the ONNX files and the kernels of the engines."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from lightning_trt.report import lowerings
from lightning_trt.report.contents import GraphContents
from lightning_trt.report.explanation import WeightedNode
from lightning_trt.report.measurements import PointMeasurements
from lightning_trt.report.schema import LayerRow
from lightning_trt.runtime.tensorrt.layers import Layer

UNKNOWN = "unknown"

# The kind of point that each weighted ONNX operator comes from, with all matrix products as one.
_KINDS = {"Conv": "conv", "ConvTranspose": "conv_transpose", "Gemm": "linear", "MatMul": "linear"}
# These are never quantized, and one point represents all such operators of its module.
_FLOAT_KINDS = ("recurrent", "deformable", "constant_product", "uncounted")
_WEIGHTED_KINDS = (*_KINDS.values(), "matmul", "addmm", "product", *_FLOAT_KINDS)
_PRODUCT_KERNEL_TYPE = re.compile("conv|correlation|gemm|matmul|matrix|fusion", re.IGNORECASE)
_COPY_KERNEL_TYPES = ("Reformat", "NoOp", "Constant")


@dataclass(frozen=True)
class _Use:
    """One node that computes a layer. A module that is called twice has two."""

    graph: GraphContents
    node: WeightedNode
    precision: str


def describe_layers(
    points: Sequence[PointMeasurements], graphs: list[GraphContents]
) -> list[LayerRow]:
    """Return a row for each of `points` in order, then one for each layer that has no point."""
    uses: dict[PointMeasurements, list[_Use]] = {point: [] for point in points}
    by_name: dict[str | None, PointMeasurements] = {point.name: point for point in points}
    float_points = {point.module: point for point in points if point.kind in _FLOAT_KINDS}
    for graph in graphs:
        kernels = defaultdict(list)
        for kernel in graph.measurements.engine.build.layers:
            for name in kernel.nodes:
                kernels[name].append(kernel)
        for node in graph.explanation.weighted_nodes:
            point = by_name.get(node.point_name) or float_points.get(node.module)
            use = _Use(graph, node, _get_compute_precision(kernels[node.name]))
            uses.setdefault(point or _create_unplanned_point(node, graph), []).append(use)
    rows = []
    for point, point_uses in uses.items():
        # A layer that never ran, such as attention's `out_proj` module, is not in the export.
        has_run = point_uses or point.macs or point.amax is not None
        if has_run or point.kind in _FLOAT_KINDS or point.kind not in _WEIGHTED_KINDS:
            rows.append(_describe_layer(point, point_uses, graphs))
    return rows


def _create_unplanned_point(node: WeightedNode, graph: GraphContents) -> PointMeasurements:
    """Describe a layer that has no quantization point, as in a float export."""
    node_count = sum(other.module == node.module for other in graph.explanation.weighted_nodes)
    name = node.module if node.module and node_count == 1 else node.name
    return PointMeasurements(name, node.module, _KINDS[node.op_type], 0)


def _get_compute_precision(kernels: Sequence[Layer]) -> str:
    """Return the precision in which the `kernels` of a weighted node multiply.

    The kernels that quantize its input and scale its sums name the node too, and they read floats.
    """
    compute_kernels = [kernel for kernel in kernels if kernel.type not in _COPY_KERNEL_TYPES]
    product_kernels = [k for k in compute_kernels if _PRODUCT_KERNEL_TYPE.search(k.type)]
    precisions = {kernel.precision for kernel in product_kernels or compute_kernels}
    return (precisions.pop() if len(precisions) == 1 else None) or UNKNOWN


def _describe_layer(
    point: PointMeasurements, uses: list[_Use], graphs: list[GraphContents]
) -> LayerRow:
    partitions = [use.graph.measurements.partition for use in uses]
    for partition in (graph.measurements.partition for graph in graphs):
        if not partition.module or f"{point.module}.".startswith(f"{partition.module}."):
            partitions.append(partition)
    precisions = {use.precision for use in uses}
    if not partitions:
        precision: str | None = "pytorch"
    elif point.kind not in _WEIGHTED_KINDS:
        # A skip connection or a squeeze-excite multiplier is an operand of another layer's kernel.
        precision = None
    elif not precisions and point.kind in _FLOAT_KINDS:
        precision = "float"
    elif not precisions or UNKNOWN in precisions:
        precision = UNKNOWN
    else:
        precision = precisions.pop() if len(precisions) == 1 else "mixed"
    formats = {use.node.format for use in uses} or {point.format}
    reason = point.reason
    builds = ((use.node.name, use.graph.measurements.engine.build) for use in uses)
    lowered_build = next((build for name, build in builds if name in build.dequantized_nodes), None)
    if lowered_build is not None:
        reason = lowerings.explain_dequantization(lowered_build.lowerings)
    return {
        "name": point.name,
        "module": point.module,
        "kind": point.kind,
        "macs": point.macs,
        "reason": reason,
        "range": point.amax,
        "migrated": point.is_smoothed,
        "clipped": point.clipped_fraction,
        "error": point.local_error,
        "output_error": point.output_error,
        "excluded": point.is_excluded,
        "held": point.is_float_for_tolerance,
        "part": partitions[0].name if partitions else None,
        "weighted": point.kind in _WEIGHTED_KINDS,
        "planned": (formats.pop() if len(formats) == 1 else None) or "float",
        "precision": precision,
        "lowered": lowered_build is not None,
        "island": any(use.node.name in use.graph.float_islands for use in uses),
        "fp32": any(use.node.name in use.graph.fp32_nodes for use in uses),
    }
