"""Add noise to a graph wherever two correct runtimes may round differently.

1. The output of each arithmetic node is off by a few units in the last place (ULPs).
2. Outputs of weighted nodes and inputs of Q are off by at least as much as in FP16, since
   TensorRT multiplies in TF32 and quantizes with an FP16 reciprocal.
3. NaN and overflow become large random numbers, since runtimes differ in how Q, Relu and Max
   handle them.
4. Arithmetic on shapes and constants stays exact, except for the angles of position encodings.
5. Random operators get different seeds.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import count
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from lightning_trt.artifact import nodes

# Rounding is off by at most half a ULP. The rest allows for sums that accumulate in FP16.
_NOISE_ULPS = 2
_OVERFLOW_SCALE = 2.0**20
_FLOAT_TYPES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.FLOAT, ir.DataType.DOUBLE)
# Noise on these would corrupt masks, and comparisons such as `x == max_pool(x)`.
_EXACT_OPS = {
    *nodes.DATA_MOVEMENT_OPS,
    *(nodes.Q, nodes.DQ, "Cast", "CastLike", "Where", "Tile", "Trilu", "OneHot", "TopK"),
    *("GatherElements", "GatherND", "ScatterElements", "ScatterND", "DepthToSpace", "SpaceToDepth"),
    *("Relu", "Clip", "Max", "Min", "MaxPool", "GlobalMaxPool", "ReduceMax", "ReduceMin"),
    *("Abs", "Neg", "Sign", "Floor", "Ceil", "Round", "If", "Loop"),
}


def perturb_model(model: ir.Model) -> None:
    """Modify `model` to return a different, equally correct result on each run."""
    if any(value.dtype is None for node in model.graph.all_nodes() for value in node.outputs):
        nodes.infer_types(model)
    counter = count()
    for node in model.graph.all_nodes():
        if node.op_type.startswith("Random"):
            seed = node.attributes.get_float("seed", 0) + 1 + next(counter)
            node.attributes["seed"] = ir.AttrFloat32("seed", seed)
    for value, node in dict(_iterate_rounded_values(model.graph)).items():
        if value.dtype in _FLOAT_TYPES:
            _add_noise(value, node, counter)


def _iterate_rounded_values(graph: ir.Graph) -> Iterator[tuple[ir.Value, ir.Node]]:
    """Yield each value that gets noise, with a node that computes or reads it."""
    static_values: set[ir.Value] = set()
    for node in graph.all_nodes():
        is_static = all(x is None or x in static_values or x.is_initializer() for x in node.inputs)
        is_quantizer = node.op_type == nodes.Q and not is_static
        rounds_operand = is_quantizer or node.op_type in ("Sin", "Cos")
        if rounds_operand and node.inputs[0] is not None:
            yield node.inputs[0], node
        if node.op_type in ("Shape", "Size") or (is_static and node.op_type not in ("If", "Loop")):
            static_values.update(node.outputs)
        elif node.op_type not in _EXACT_OPS:
            yield from ((value, node) for value in node.outputs if value.name)


def _add_noise(value: ir.Value, node: ir.Node, counter: Iterator[int]) -> None:
    assert value.dtype is not None
    limits = ml_dtypes.finfo(np.float32 if value.dtype.itemsize > 4 else value.dtype.numpy())
    epsilon = float(limits.eps)
    if node.op_type in (nodes.Q, *nodes.WEIGHTED_OPS, "Einsum", "LSTM", "GRU", "RNN"):
        epsilon = max(epsilon, float(np.finfo(np.float16).eps))
    new_nodes: list[ir.Node] = []

    def add_node(op: str, *inputs: Any, to: ir.DataType = ir.DataType.FLOAT, **options: Any) -> Any:
        output = ir.val(f"perturbed_{next(counter)}", to)
        attributes = {"to": to.value} if op == "Cast" else options
        new_nodes.append(ir.node(op, inputs, attributes, outputs=[output]))
        return output

    is_result = value.producer() is node
    uses = list(value.uses()) if is_result else [(node, 0)]
    upcast = add_node("Cast", value)
    bound = _NOISE_ULPS * epsilon
    noise = add_node("RandomUniformLike", upcast, low=-bound, high=bound, seed=float(next(counter)))
    noisy = add_node("Add", upcast, add_node("Mul", upcast, noise))
    # Only positive overflow is replaced, since masks use very negative values.
    max_value = add_node("Constant", value_float=float(limits.max))
    is_in_range = add_node("LessOrEqual", noisy, max_value, to=ir.DataType.BOOL)
    overflow_noise = add_node("Mul", noise, add_node("Constant", value_float=_OVERFLOW_SCALE))
    result = add_node("Cast", add_node("Where", is_in_range, noisy, overflow_noise), to=value.dtype)
    (node.append if is_result else node.prepend)(new_nodes)
    for consumer, index in uses:
        consumer.replace_input_with(index, result)
    if is_result and value.is_graph_output():
        assert node.graph is not None
        value.name, result.name = f"perturbed_{next(counter)}", value.name  # Keep the output name.
        node.graph.outputs[node.graph.outputs.index(value)] = result
