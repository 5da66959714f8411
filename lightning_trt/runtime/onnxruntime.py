"""Run ONNX files on ONNX Runtime's CPU provider, which simulates INT8 in float and is slow."""

from __future__ import annotations

import ctypes
import os
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from lightning_trt.artifact import editing, export_store, nodes
from lightning_trt.artifact.arrays import Array
from lightning_trt.artifact.manifest import Partition
from lightning_trt.runtime import packages
from lightning_trt.runtime.runner import Runner

_SEVERITY_FATAL = 4  # ORT_LOGGING_LEVEL_FATAL
_FP16 = ir.DataType.FLOAT16
_FP32 = ir.DataType.FLOAT
# These only move or select values, so their outputs need no rounding.
_EXACT_OPS = {*nodes.DATA_MOVEMENT_OPS, "Where", "Relu", "Clip", "MaxPool"}


def create_session(model: Path | bytes) -> Any:
    """Return an `InferenceSession` that computes a Q/DQ graph exactly as it is written."""
    ort = packages.import_package("onnxruntime")
    options = ort.SessionOptions()
    # The Q/DQ optimizer silently changes the results of FP16 graphs that have small scales.
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    # Idle threads would otherwise spin while PyTorch computes the user's metrics.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # The default is one thread for each core of the host, even in a small container.
    if (thread_count := os.environ.get("OMP_NUM_THREADS", "")).isdigit():
        options.intra_op_num_threads = int(thread_count)
    options.log_severity_level = _SEVERITY_FATAL  # Errors are also raised as exceptions.
    if isinstance(model, Path):
        key = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(key, str(model.absolute().parent))
        if export_store.is_large(model):
            _reduce_memory(ort, options)
    # These optimizers delete a ReLU before an FP8 quantizer, or fail on a Clip there.
    disabled = ["ReluQuantRewrite", "ClipQuantRewrite"]
    providers = ["CPUExecutionProvider"]
    serialized = _simulate_fp16(model)
    return ort.InferenceSession(serialized, options, providers, disabled_optimizers=disabled)


def _reduce_memory(ort: Any, options: Any) -> None:
    """Upcast each weight on use, which is slower than keeping all weights in FP32."""
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_prepacking", "1")
    # This is the order of the file, in which a weight's cast directly precedes its use.
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    options.enable_mem_pattern = False


def _simulate_fp16(source: Path | bytes) -> bytes:
    """Return the graph with each FP16 node computed in FP32 and its outputs rounded to FP16.

    By default ONNX Runtime runs whole FP16 regions in FP32, which hides overflow and precision
    loss. Its few FP16 kernels are slow, and before version 1.30 that of QuantizeLinear truncates.
    """
    if isinstance(source, Path):
        model = nodes.load_model(source)
    else:
        model = ir.from_proto(onnx.load_from_string(source))
    if any(value.dtype is None for node in model.graph for value in node.outputs):
        nodes.infer_types(model)
    fp32_values: dict[ir.Value, ir.Value] = {}
    for node in list(model.graph):
        inputs = [(i, x) for i, x in enumerate(node.inputs) if x and nodes.get_dtype(x) == _FP16]
        is_cast = node.op_type in ("Cast", "CastLike")
        has_subgraph = any(a.type == ir.AttributeType.GRAPH for a in node.attributes.values())
        # An embedding's whole table would be upcast to read a few rows.
        is_lookup = node.op_type == "Gather" and node.inputs[0].is_initializer()  # type: ignore[union-attr]
        if not inputs or node.domain or has_subgraph or is_lookup or is_cast:
            continue
        for index, value in inputs:
            if value not in fp32_values:
                fp32_values[value] = upcast = ir.Value(name=f"{value.name}/wide")
                node.prepend(ir.node("Cast", [value], {"to": _FP32.value}, outputs=[upcast]))
            node.replace_input_with(index, fp32_values[value])
        for output in [value for value in node.outputs if value.dtype == _FP16]:
            # A layer's INT8 kernel reads the quantized values, without rounding to FP16.
            consumer_ops = {consumer.op_type for consumer in output.consumers()}
            is_fused_dq = node.op_type == nodes.DQ and consumer_ops <= set(nodes.WEIGHTED_OPS)
            name = output.name
            output.name = f"{name}/exact"
            output.dtype = _FP32
            rounded = ir.Value(name=name, type=ir.TensorType(_FP16))
            output.replace_all_uses_with(rounded, replace_graph_outputs=True)
            node.append(ir.node("Cast", [output], {"to": _FP16.value}, outputs=[rounded]))
            if is_fused_dq or node.op_type in _EXACT_OPS:
                fp32_values[rounded] = output
    for node in [node for node in model.graph if node.op_type == "Sigmoid"]:
        _expand_sigmoid(node)
    RemoveUnusedNodesPass()(model)
    return ir.to_proto(model).SerializeToString()


def _expand_sigmoid(node: ir.Node) -> None:
    """Rewrite as `1 / (1 + exp(-x))`. The fast kernel's 0 below -18 is harmless only in a Mul."""
    if node.domain or node.outputs[0].dtype != _FP32 or _is_only_multiplied(node.outputs[0]):
        return
    assert node.graph is not None
    exponent = editing.add_node(node, "Neg", node.inputs, _FP32)
    power = editing.add_node(node, "Exp", [exponent], _FP32)
    one = editing.add_constant(node.graph, np.ones((), np.float32))
    node.replace_input_with(0, editing.add_node(node, "Add", [power, one], _FP32))
    node.op_type = "Reciprocal"


def _is_only_multiplied(value: ir.Value) -> bool:
    return not value.is_graph_output() and all(
        node.op_type == "Mul" or (node.op_type == "Cast" and _is_only_multiplied(node.outputs[0]))
        for node in value.consumers()
    )


def run_session(session: Any, inputs: dict[str, Array]) -> dict[str, Array]:
    """Run `session` on contiguous arrays. Unlike `session.run`, this supports bfloat16."""
    ort = packages.import_package("onnxruntime")
    wrap_array = ort.OrtValue.ortvalue_from_numpy_with_onnx_type
    feed = {k: wrap_array(x, ir.DataType.from_numpy(x.dtype).value) for k, x in inputs.items()}
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, map(_to_array, session.run_with_ort_values(names, feed)), strict=True))


def _to_array(value: Any) -> Array:
    array = np.empty(value.shape(), ir.DataType(value.element_type()).numpy())
    if array.size:
        ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return array


class OnnxRuntimeRunner(Runner):
    def __init__(self, partition: Partition, session: Any) -> None:
        super().__init__(partition)
        self._session = session
        self._output_names = [spec.name for spec in partition.outputs]
        dtypes = {s.dtype for s in partition.inputs} | {s.dtype for s in partition.outputs}
        self._has_bfloat16 = "bfloat16" in dtypes

    def _run_numpy(self, inputs: dict[str, Array]) -> dict[str, Array]:
        try:
            if self._has_bfloat16:
                return run_session(self._session, inputs)
            outputs = self._session.run(self._output_names, inputs)
            return dict(zip(self._output_names, outputs, strict=True))
        except Exception as error:
            cause = f"ONNX Runtime failed with {error}. Check the inputs"
            raise self._create_error(cause) from error
