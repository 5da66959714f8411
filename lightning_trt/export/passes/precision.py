"""Decide which nodes compute in FP16: those that no rule keeps in FP32.

Each reason to stay in FP32 is one function. Those that depend only on the graph are listed in
`_GRAPH_RULES`, and those that test a single node are applied by `select_half_nodes`.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np
import onnx
import onnx_ir as ir
from networkx.utils import UnionFind

from lightning_trt.artifact import editing, nodes, operators
from lightning_trt.export.passes.epsilons import find_epsilon_nodes
from lightning_trt.export.passes.lower import get_format
from lightning_trt.quant.formats import MIN_FP16_SCALE

# A quarter of FP16's maximum, since other data may be larger than the sample.
_MAX_MAGNITUDE = 16376.0
_MIN_MAGNITUDE = float(np.finfo(np.float16).smallest_normal)
# Powers, sums, roots, and functions with a pole or exponential growth.
_SENSITIVE_OPS = {
    *("Pow", "Sqrt", "Reciprocal", "Exp", "Log", "CumSum", "Mod"),
    *("Sinh", "Cosh", "Tan", "Asin", "Acos", "Asinh", "Acosh", "Atanh"),
    *(f"Reduce{name}" for name in ("Sum", "SumSquare", "L1", "L2", "Prod")),
}
_SENSITIVITY_PROPAGATING_OPS = {"ReduceMean", "Add", "Clip", "Max", "Min", "Expand", "Div"}
_RECURRENT_OPS = {"LSTM", "GRU", "RNN"}
_UNCAST_INPUT_OPS = {*_RECURRENT_OPS, *nodes.DATA_MOVEMENT_OPS}
_LAYER_OPS = {*nodes.WEIGHTED_OPS, nodes.DQ, *_RECURRENT_OPS}


def select_half_nodes(
    model: ir.Model, abs_maxima: Mapping[ir.Value, float], fp32_modules: Collection[str] = ()
) -> set[ir.Node]:
    """Return the nodes to convert to FP16, given each tensor's measured absolute maximum.

    The nodes of `fp32_modules`, which compute with coordinates or offsets, for example, stay FP32.
    """
    fp32_nodes = {node for rule in _GRAPH_RULES for node in rule(model.graph)}
    half_nodes = {
        node
        for node in model.graph
        if node not in fp32_nodes
        and not _is_in_modules(node, fp32_modules)
        and not _exceeds_half_range(node, abs_maxima)
        and list_convertible_inputs(model, node)
    }
    return half_nodes - _find_mixed_kernel_nodes(model.graph, half_nodes)


def _find_preprocessing_nodes(graph: ir.Graph) -> set[ir.Node]:
    """Find the nodes before any layer, which prepare inputs, shapes, positions or masks."""
    selected = set()
    layer_results: set[ir.Value] = set()
    for node in graph:
        if node.op_type == nodes.Q or _is_layer(node) or not layer_results.isdisjoint(node.inputs):
            layer_results.update(filter(_is_fp32, node.outputs))
        else:
            selected.add(node)
    return selected


def _find_postprocessing_nodes(graph: ir.Graph) -> set[ir.Node]:
    """Find the nodes after all layers. They decode outputs, which are FP32 in any case."""
    selected = set(graph)
    for node in reversed(graph):
        if _is_layer(node) or not selected.issuperset(node.successors()):
            selected.remove(node)
    return selected


def _find_sensitive_arithmetic(graph: ir.Graph) -> set[ir.Node]:
    """Find `_SENSITIVE_OPS` after a layer, and the rest of their formula, up to a Div."""
    preprocessing_nodes = _find_preprocessing_nodes(graph)
    selected = set()
    sensitive_values: set[ir.Value] = set()
    for node in (node for node in graph if node not in preprocessing_nodes):
        can_propagate = node.op_type in _SENSITIVITY_PROPAGATING_OPS
        if node.op_type in _SENSITIVE_OPS or (can_propagate and sensitive_values & {*node.inputs}):
            selected.add(node)
            if node.op_type != "Div":
                sensitive_values.update(filter(_is_fp32, node.outputs))
    return selected


def _find_fp32_only_nodes(graph: ir.Graph) -> set[ir.Node]:
    """Find the nodes for which ONNX or TensorRT 10.3 has no FP16 implementation."""
    selected: set[ir.Node] = set()
    for node in reversed(graph):
        # TensorRT-RTX cannot build an FP32 recurrent layer that reads a Cast, even a reshaped one.
        consumers = selected.intersection(node.successors())
        if operators.needs_fp32(node) or any(x.op_type in _UNCAST_INPUT_OPS for x in consumers):
            selected.add(node)
    return selected


def _find_marked_nodes(graph: ir.Graph) -> set[ir.Node]:
    """Find the nodes that a rewrite or a translation marked as FP32."""
    return {node for node in graph if editing.KEEP_FP32_KEY in node.metadata_props}


def _find_grid_nodes(graph: ir.Graph) -> set[ir.Node]:
    """Find GridSample nodes and their grids' arithmetic: FP16 cannot address a large image."""
    selected = {node for node in graph if node.op_type == "GridSample"}
    pending = [node.inputs[1] for node in selected]
    while pending:
        node = value.producer() if (value := pending.pop()) else None
        if node and node not in selected and node.op_type != "Shape" and not _is_layer(node):
            selected.add(node)
            pending += (x for inner in (node, *_list_subgraph_nodes(node)) for x in inner.inputs)
    return selected


_GRAPH_RULES = (
    _find_preprocessing_nodes,
    _find_postprocessing_nodes,
    _find_sensitive_arithmetic,
    _find_fp32_only_nodes,
    _find_marked_nodes,
    _find_grid_nodes,
    find_epsilon_nodes,
)


def _is_in_modules(node: ir.Node, module_paths: Collection[str]) -> bool:
    return node.metadata_props.get(editing.MODULE_KEY) in module_paths


def _exceeds_half_range(node: ir.Node, abs_maxima: Mapping[ir.Value, float]) -> bool:
    """Whether a tensor, constant or scale of `node` is too large or too small for FP16."""
    values = (x for x in (*node.inputs, *node.outputs) if x is not None and _is_fp32(x))
    return not all(_can_be_half(value, node, abs_maxima) for value in values)


def _can_be_half(value: ir.Value, node: ir.Node, abs_maxima: Mapping[ir.Value, float]) -> bool:
    if (array := nodes.get_constant(value)) is None:
        return is_in_half_range(abs_maxima.get(value, 0.0))
    abs_max = float(np.abs(array).max(initial=0.0, where=np.isfinite(array)))
    if node.op_type in (nodes.Q, nodes.DQ):
        return MIN_FP16_SCALE <= abs_max <= _MAX_MAGNITUDE / get_format(node).quant_max
    if node.op_type in nodes.WEIGHTED_OPS and value is node.inputs[1]:
        return is_in_half_range(abs_max)
    # A clamp bound beyond FP16's range is equivalent to FP16's maximum.
    return abs_max <= _MAX_MAGNITUDE or node.op_type in ("Clip", "Max", "Min")


def _find_mixed_kernel_nodes(graph: ir.Graph, half_nodes: set[ir.Node]) -> set[ir.Node]:
    """Find each layer with its Q and DQ nodes, one TensorRT kernel, if any of them is FP32."""
    kernels = UnionFind()
    for dq in (node for node in graph if node.op_type == nodes.DQ):
        layers = [node for node in dq.successors() if node.op_type in nodes.WEIGHTED_OPS]
        kernels.union(dq, *dq.predecessors(), *layers)
    return {node for kernel in kernels.to_sets() if not kernel <= half_nodes for node in kernel}


def is_in_half_range(abs_max: float) -> bool:
    """Whether FP16 represents a tensor with this absolute maximum, with headroom."""
    return abs_max == 0 or _MIN_MAGNITUDE <= abs_max <= _MAX_MAGNITUDE


def list_convertible_inputs(model: ir.Model, node: ir.Node) -> list[int]:
    """Return the indices of the FP32 inputs of `node` for which its ONNX schema allows FP16."""
    is_typed = all(value.dtype is not None for value in (*node.inputs, *node.outputs) if value)
    if node.domain or _list_subgraph_nodes(node) or not is_typed:
        return []
    formals = onnx.defs.get_schema(node.op_type, model.opset_imports[""]).inputs
    indices = (index for index, value in enumerate(node.inputs) if _is_fp32(value))
    return [i for i in indices if "tensor(float16)" in formals[min(i, len(formals) - 1)].types]


def _is_fp32(value: ir.Value | None) -> bool:
    return value is not None and value.dtype == ir.DataType.FLOAT


def _list_subgraph_nodes(node: ir.Node) -> list[ir.Node]:
    graphs = (x.as_graph() for x in node.attributes.values() if x.type == ir.AttributeType.GRAPH)
    return [inner for graph in graphs for inner in graph.all_nodes()]


def _is_layer(node: ir.Node) -> bool:
    if node.op_type == "Gather" and (table := nodes.get_constant(node.inputs[0])) is not None:
        return table.ndim == 2 and table.dtype == np.float32
    if node.op_type == "MatMul":
        # An outer product of positions and frequencies is not a layer.
        weight = nodes.get_stored_tensor(node.inputs[1])
        return weight is not None and min(weight.shape.numpy()) > 1
    return node.op_type in _LAYER_OPS
