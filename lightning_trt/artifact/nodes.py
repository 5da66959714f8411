"""Load and save ONNX models, and query the nodes and values of any exporter's graph."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes.common import ShapeInferencePass

from lightning_trt.errors import LightningTRTError

Q = "QuantizeLinear"
DQ = "DequantizeLinear"
WEIGHTED_OPS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
# Node metadata in this package's files: the name of a weighted node's quantization point.
LAYER_KEY = "layer"
# The minimum and maximum quantized value of each activation format.
QUANTIZED_RANGES = {ir.DataType.INT8: (-128, 127), ir.DataType.FLOAT8E4M3FN: (-448, 448)}
DATA_MOVEMENT_OPS = (
    *("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Expand", "Identity"),
    *("Slice", "Split", "Concat", "Gather", "Pad"),
)

# Exporters wrap constants and dequantized tensors in these, and TensorRT folds them.
_WRAPPER_OPS = ("Identity", "Cast")
# Just below protobuf's 2 GiB limit for one message.
_PROTOBUF_LIMIT_BYTES = 2_000_000_000


def load_model(path: Path) -> ir.Model:
    """Read an ONNX file. External data stays on disk until it is used."""
    try:
        model = ir.load(path, format="protobuf")
    except OSError as error:
        raise LightningTRTError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except (DecodeError, ir.serde.SerdeError):
        model = None
    # Protobuf reads an empty file, and some other formats, as an empty model.
    if model is None or not model.graph.outputs or not model.opset_imports:
        raise LightningTRTError(f"{path} is truncated or is not an ONNX file. Copy it again.")
    return model


def save_model(model: ir.Model, path: Path) -> None:
    """Write an ONNX file, with external data if it has any or exceeds protobuf's limit."""
    tensors = [value.const_value for value in model.graph.initializers.values()]
    is_large = sum(t.nbytes for t in tensors if t is not None) > _PROTOBUF_LIMIT_BYTES
    is_external = is_large or any(isinstance(tensor, ir.ExternalTensor) for tensor in tensors)
    ir.save(model, path, external_data=f"{path.name}.data" if is_external else None)


def infer_types(model: ir.Model) -> None:
    """Infer, where possible, the dtypes and shapes that the exporter omitted."""
    logger = logging.getLogger(ShapeInferencePass.__module__)
    level = logger.level
    logger.setLevel(logging.ERROR)  # The pass logs tracebacks for errors that the checker reports.
    try:
        ShapeInferencePass(check_type=False, strict_mode=False)(model)
    finally:
        logger.setLevel(level)


def get_module_path(node_name: str) -> str:
    """Return the path of the module that a node came from, which is empty for the root module."""
    path = node_name.rpartition("/")[0]
    if not path.startswith("/"):
        return path
    # The legacy exporter writes /layer1/layer1.0/conv1/Conv for layer1.0.conv1.
    scopes = path[1:].split("/")
    pairs = zip(scopes, [*scopes[1:], ""], strict=True)
    return ".".join(scope for scope, child in pairs if not child.startswith(f"{scope}."))


def format_node(node: ir.Node) -> str:
    """Return the name of `node`, or its operator and output if it has no name."""
    return node.name or f"{node.op_type}({node.outputs[0].name})"


def get_operand(node: ir.Node, index: int) -> ir.Value | None:
    """Return input `index` of `node`, or None if that optional input is omitted."""
    return node.inputs[index] if index < len(node.inputs) else None


def get_producer(value: ir.Value | None, through: tuple[str, ...] = ()) -> ir.Node | None:
    """Return the node that computes `value`, skipping wrappers and the operators in `through`."""
    node = value.producer() if value is not None else None
    if node is not None and node.op_type in (*_WRAPPER_OPS, *through):
        return get_producer(node.inputs[0], through)
    return node


def get_dequantizer(value: ir.Value | None) -> ir.Node | None:
    """Return the DQ that `value` comes from, or None if `value` is not quantized."""
    node = get_producer(value, through=("Transpose", "Reshape", "Flatten"))
    return node if node is not None and node.op_type == DQ else None


def is_quantized_product(node: ir.Node) -> bool:
    """Whether `node` is a matrix product of two quantized operands."""
    return node.op_type in ("Gemm", "MatMul") and all(map(get_dequantizer, node.inputs[:2]))


def get_weight_dequantizer(layer: ir.Node) -> ir.Node | None:
    """Return the DQ of a constant weight that `layer` reads directly, if there is one."""
    weight = layer.inputs[1] if layer.op_type in WEIGHTED_OPS else None
    node = weight.producer() if weight is not None else None
    is_stored = node is not None and node.op_type == DQ and get_constant(node.inputs[0]) is not None
    return node if is_stored else None


def get_constant(value: ir.Value | None) -> np.ndarray[Any, Any] | None:
    """Return the data of an initializer or Constant node, or None if the graph computes it."""
    if value is None:
        return None
    node = value.producer()
    if node is None or node.op_type not in _WRAPPER_OPS:
        tensor = ir.convenience.get_const_tensor(value)
        return None if tensor is None else tensor.numpy()
    array = get_constant(node.inputs[0])
    if array is None or node.op_type == "Identity":
        return array
    with np.errstate(all="ignore"):
        return array.astype(ir.DataType(node.attributes["to"].as_int()).numpy())


def get_scalar_scale(node: ir.Node | None, op_type: str) -> float | None:
    """Return the per-tensor scale of `node` if it is the Q or DQ that `op_type` names, or None."""
    array = get_constant(node.inputs[1]) if node and node.op_type == op_type else None
    return array.item() if array is not None and array.size == 1 else None


def get_bounds(node: ir.Node) -> list[float] | None:
    """Return the interval to which a Relu or a Clip limits its input, or None for others."""
    if node.op_type == "Relu":
        return [0.0, np.inf]
    arrays = [get_constant(get_operand(node, index)) for index in (1, 2)]
    bounds = [array.item() for array in arrays if node.op_type == "Clip" and array is not None]
    return bounds if len(bounds) == 2 else None


def get_stored_tensor(value: ir.Value | None) -> ir.TensorProtocol | None:
    """Return the stored tensor that a weight comes from, or None for an activation."""
    if value is None:
        return None
    node = value.producer()
    if node is not None and node.op_type in (*_WRAPPER_OPS, "Transpose", "Reshape", Q, DQ):
        return get_stored_tensor(node.inputs[0])
    return ir.convenience.get_const_tensor(value)


def get_dtype(value: ir.Value | None) -> ir.DataType | None:
    """Return the dtype of `value`, if the file declares it or the producer determines it."""
    while value is not None and value.dtype is None:
        if (tensor := ir.convenience.get_const_tensor(value)) is not None:
            return tensor.dtype
        node = value.producer()
        if node is None:
            return None
        if node.op_type == "Cast":
            return ir.DataType(node.attributes["to"].as_int())
        if node.op_type not in (Q, DQ, "Identity", "Transpose", *WEIGHTED_OPS):
            return None
        value = get_operand(node, {Q: 2, DQ: 1}.get(node.op_type, 0))
    return None if value is None else value.dtype
