"""Rewrite the graph patterns that OpenVINO 2026.5 miscomputes or cannot load."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from lightning_trt.artifact import editing, nodes
from lightning_trt.errors import LightningTRTError
from lightning_trt.lowering.pooling import remove_ceil_mode

_FP32 = ir.DataType.FLOAT
_FP16 = ir.DataType.FLOAT16
_MAX_STORED_INTEGER = 2**31 - 1  # OpenVINO stores integers in INT32.
_MAX_COMPUTED_INTEGER = 2**24  # It computes with them in FP32.
_VALUE_PRESERVING_OPS = (*nodes.DATA_MOVEMENT_OPS, "Cast")


def apply_workarounds(onnx_path: Path, directory: Path, widen_half: bool = False) -> Path:
    """Return `onnx_path` if it needs no change, or else an equivalent file in `directory`.

    With `widen_half`, that file computes in FP32 throughout. OpenVINO does so anyway, but some of
    its transformations fail on a graph that has both dtypes.
    """
    model = nodes.load_model(onnx_path)
    is_changed = False
    for node in list(model.graph):
        for workaround in _WORKAROUNDS.get(node.op_type, ()):
            is_changed |= workaround(node)
    if widen_half:
        _convert_to_fp32(model.graph)
    elif not is_changed:
        return onnx_path
    ir.save(model, directory / "model.onnx", external_data="model.onnx.data")
    return directory / "model.onnx"


def find_integer_limits(onnx_path: Path) -> dict[str, int]:
    """Return the largest magnitude that OpenVINO handles exactly, for each wide integer input."""
    return {
        value.name: _MAX_COMPUTED_INTEGER if _has_arithmetic_use(value) else _MAX_STORED_INTEGER
        for value in nodes.load_model(onnx_path).graph.inputs
        if value.name and value.dtype and value.dtype.is_integer() and value.dtype.itemsize >= 4
    }


def _has_arithmetic_use(value: ir.Value) -> bool:
    """Return whether an operator does more with the integer `value` than copy it or index by it."""
    if value.dtype is not None and not value.dtype.is_integer():
        return False
    return any(
        node.op_type not in _VALUE_PRESERVING_OPS or any(map(_has_arithmetic_use, node.outputs))
        for node in value.consumers()
        if node.op_type != "Shape"
    )


def _reject_large_constant(node: ir.Node) -> bool:
    for value in node.inputs:
        dtype = nodes.get_dtype(value)
        array = nodes.get_constant(value) if dtype is not None and dtype.is_integer() else None
        if array is not None and np.abs(array.astype(float)).max(initial=0) > _MAX_COMPUTED_INTEGER:
            raise LightningTRTError(
                f"{nodes.format_node(node)} computes with integers above {_MAX_COMPUTED_INTEGER}, "
                "which OpenVINO rounds."
            )
    return False


def _convert_to_fp32(graph: ir.Graph) -> None:
    """Upcast every FP16 tensor but the inputs. The runner casts the outputs to their dtypes."""
    for value in graph.inputs:
        if value.dtype == _FP16 and not value.is_initializer() and (uses := list(value.uses())):
            upcast = editing.add_cast(graph[0], value, _FP32)
            for use in uses:
                use.node.replace_input_with(use.idx, upcast)
    editing.convert_to_fp32(graph, _FP16)


def _quantize_concat(concat: ir.Node) -> bool:
    """Concatenate before the DQ. OpenVINO miscomputes a Conv after a Concat that it makes INT8."""
    producers: list[Any] = [value and value.producer() for value in concat.inputs]
    scales = {nodes.get_scalar_scale(producer, nodes.DQ) for producer in producers}
    if len(scales) > 1 or None in scales:
        return False
    int8_concat = ir.node("Concat", [dq.inputs[0] for dq in producers], concat.attributes)
    dq = ir.node(nodes.DQ, [int8_concat.outputs[0], *producers[0].inputs[1:]])
    for consumer in concat.successors():
        if nodes.get_scalar_scale(consumer, nodes.Q) in scales:
            consumer.outputs[0].replace_all_uses_with(int8_concat.outputs[0])
    assert concat.graph is not None
    ir.convenience.replace_nodes_and_values(
        concat.graph, concat, [concat], [int8_concat, dq], concat.outputs, dq.outputs
    )
    return True


def _prevent_int8_pool(pool: ir.Node) -> bool:
    """Keep an average pool in float, since OpenVINO's INT8 kernel can corrupt other outputs."""
    return nodes.get_dequantizer(pool.inputs[0]) is not None and _insert_fusion_barrier(pool)


def _prevent_shift_fusion(quantizer: ir.Node) -> bool:
    """Keep a per-channel shift out of `quantizer`, where OpenVINO may apply one shift to all."""
    producer = nodes.get_producer(quantizer.inputs[0], through=("Cast",))
    if producer is None or producer.op_type not in ("Add", "Sub", "BatchNormalization"):
        return False
    shifts = map(nodes.get_constant, producer.inputs)
    return any(x is not None and x.size > 1 for x in shifts) and _insert_fusion_barrier(quantizer)


def _insert_fusion_barrier(node: ir.Node) -> bool:
    """Pass the first input of `node` through `Max(x, x)`, across which OpenVINO does not fuse."""
    barrier = ir.node("Max", [node.inputs[0]] * 2)
    node.prepend(barrier)
    node.replace_input_with(0, barrier.outputs[0])
    return True


def _reject_sequence_lengths(layer: ir.Node) -> bool:
    """Raise for lengths with a dynamic shape, which OpenVINO ignores. No rewrite avoids that."""
    sequence = layer.inputs[0]
    is_static = sequence and sequence.shape and sequence.shape.is_static()
    if nodes.get_operand(layer, 4) is not None and not is_static:
        raise LightningTRTError("OpenVINO miscomputes packed sequences of a dynamic shape.")
    return False


# By operator. Each returns whether it changed the graph.
_WORKAROUNDS: dict[str, tuple[Callable[[ir.Node], bool], ...]] = {
    "Concat": (_quantize_concat,),
    "AveragePool": (_prevent_int8_pool, remove_ceil_mode),
    "MaxPool": (remove_ceil_mode,),
    nodes.Q: (_prevent_shift_fusion,),
    **dict.fromkeys(("Add", "Sub", "Mul", "Div", "Mod"), (_reject_large_constant,)),
    **dict.fromkeys(("RNN", "GRU", "LSTM"), (_reject_sequence_lengths,)),
}
