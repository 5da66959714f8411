"""Analyze a Q/DQ file: the format of each layer, and patterns that slow or enlarge its engine."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from lightning_trt.artifact import checker, nodes, operators
from lightning_trt.artifact.nodes import DQ, Q

# The operators that may lie between a convolution and a residual add that TensorRT fuses with it.
_ACTIVATION_OPS = ("Relu", "LeakyRelu", "Clip", "HardSwish", "Sigmoid", "Mul")
_EPILOGUE_OPS = (Q, DQ, "BatchNormalization", *_ACTIVATION_OPS)
_FORMATS: dict[ir.DataType | None, str] = {
    ir.DataType.INT8: "int8",
    ir.DataType.FLOAT8E4M3FN: "fp8",
    ir.DataType.INT4: "int4",
}
_NON_ARITHMETIC_OPS = (Q, DQ, "Cast", "Identity", "Constant", "ConstantOfShape")


@dataclass(frozen=True)
class WeightedNode:
    """A convolution or matrix product with a stored weight."""

    name: str
    module: str
    op_type: str
    format: str | None  # As `formats=` would name it. None for float.
    # The dtype and size of the weight as the file stores it.
    weight_dtype: str
    weight_bytes: int
    # The name of its quantization point, in a file that this package wrote.
    point_name: str | None


@dataclass(frozen=True)
class Explanation:
    opset: int
    weighted_nodes: tuple[WeightedNode, ...]
    # A weight that several nodes share counts once.
    weight_bytes: int
    # The adds that follow an INT8 convolution, whether or not their skip is quantized.
    residual_adds: tuple[str, ...]
    # The nodes that match each pattern, by the kind of its rule in `findings.RULES`.
    patterns: dict[str, tuple[str, ...]]
    # The patterns that TensorRT would reject or miscompile.
    errors: tuple[str, ...]


def explain_file(onnx_path: Path, plugins: bool = False) -> Explanation:
    """Check and explain an ONNX file from any tool. With `plugins`, custom operators pass."""
    model = nodes.load_model(onnx_path)
    nodes.infer_types(model)
    graph = list(model.graph.all_nodes())
    weights = {node: weight for node in graph if (weight := _get_weight(node)) is not None}
    quantized = list(filter(_get_format, weights))
    adds = [node for node in graph if _is_residual(node)]
    nodes_by_kind = {
        "float_layer": [node for node in weights if not _get_format(node)],
        "float_skip": [node for node in adds if not _has_quantized_skip(node)],
        "unequal_concat": [node for node in graph if _is_requantizing_concat(node)],
        "fp32_remainder": [node for node in graph if _is_fp32_arithmetic(node)],
        "half_sums": [node for node in weights if _has_fp16_sums(node)],
        "unfolded_batch_norm": [node for node in graph if _is_foldable(node)],
        "float_weights": [n for n in quantized if weights[n].dtype not in _FORMATS],
    }
    unsupported = operators.find_unsupported_nodes(model, plugins)
    operator_errors = [f"{nodes.format_node(node)}: {cause}." for node, cause in unsupported]
    return Explanation(
        opset=model.opset_imports.get("", 0),
        weighted_nodes=tuple(_describe_node(node, weight) for node, weight in weights.items()),
        weight_bytes=sum({id(weight): weight.nbytes for weight in weights.values()}.values()),
        residual_adds=_format_nodes(adds),
        patterns={kind: _format_nodes(matches) for kind, matches in nodes_by_kind.items()},
        errors=(*checker.find_qdq_errors(model), *operator_errors),
    )


def _describe_node(node: ir.Node, weight: ir.TensorProtocol) -> WeightedNode:
    return WeightedNode(
        nodes.format_node(node),
        nodes.get_module_path(node.name or ""),
        node.op_type,
        _get_format(node),
        weight.dtype.numpy().name,
        weight.nbytes,
        node.metadata_props.get(nodes.LAYER_KEY),
    )


def _format_nodes(graph_nodes: Sequence[ir.Node]) -> tuple[str, ...]:
    return tuple(map(nodes.format_node, graph_nodes))


def _get_weight(node: ir.Node) -> ir.TensorProtocol | None:
    if node.op_type not in nodes.WEIGHTED_OPS:
        return None
    tensors = map(nodes.get_stored_tensor, node.inputs[1::-1])
    return next((tensor for tensor in tensors if tensor is not None), None)


def _get_format(node: ir.Node) -> str | None:
    if node.op_type not in nodes.WEIGHTED_OPS:
        return None
    operands = sorted(node.inputs[:2], key=lambda value: nodes.get_stored_tensor(value) is not None)
    values = (dq.inputs[0] if dq else None for dq in map(nodes.get_dequantizer, operands))
    input_format, weight_format = (_FORMATS.get(nodes.get_dtype(value)) for value in values)
    if weight_format and not input_format:
        return f"{weight_format}-weights"
    return weight_format if weight_format == input_format else None


def _is_int8_conv_output(value: ir.Value | None) -> bool:
    node = nodes.get_producer(value, through=_EPILOGUE_OPS)
    return node is not None and node.op_type == "Conv" and _get_format(node) == "int8"


def _is_residual(node: ir.Node) -> bool:
    return (
        node.op_type == "Add"
        and all(nodes.get_stored_tensor(value) is None for value in node.inputs)
        and any(map(_is_int8_conv_output, node.inputs))
    )


def _has_quantized_skip(add: ir.Node) -> bool:
    return any(
        _is_int8_conv_output(branch) and nodes.get_dequantizer(skip) is not None
        for branch, skip in (add.inputs, add.inputs[::-1])
    )


def _is_requantizing_concat(node: ir.Node) -> bool:
    if node.op_type != "Concat":
        return False
    quantizers = [consumer for consumer in node.outputs[0].consumers() if consumer.op_type == Q]
    quantizers += filter(None, map(nodes.get_dequantizer, node.inputs))
    scales = (nodes.get_constant(nodes.get_operand(quantizer, 1)) for quantizer in quantizers)
    return len({tuple(map(float, scale.ravel())) for scale in scales if scale is not None}) > 1


def _is_fp32_arithmetic(node: ir.Node) -> bool:
    if node.op_type in _NON_ARITHMETIC_OPS or _get_format(node) in _FORMATS.values():
        return False
    return any(nodes.get_dtype(value) == ir.DataType.FLOAT for value in node.outputs) and any(
        nodes.get_dtype(value) == ir.DataType.FLOAT and nodes.get_stored_tensor(value) is None
        for value in node.inputs
    )


def _has_fp16_sums(node: ir.Node) -> bool:
    weight_dq = nodes.get_dequantizer(nodes.get_operand(node, 1))
    return (
        nodes.is_quantized_product(node)
        and nodes.get_scalar_scale(weight_dq, DQ) is None  # A kernel applies a scalar scale itself.
        and _get_format(node) == "int8"
        and nodes.get_dtype(node.outputs[0]) == ir.DataType.FLOAT16
    )


def _is_foldable(node: ir.Node) -> bool:
    if node.op_type != "BatchNormalization":
        return False
    producer = nodes.get_producer(node.inputs[0])
    return producer is not None and producer.op_type in nodes.WEIGHTED_OPS
