"""The float baseline of an ONNX file, with which its engine's speed is compared."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import onnx_ir as ir

from lightning_trt.artifact import nodes
from lightning_trt.lowering import RTX_LOWERINGS, apply_lowerings

BASELINE_LOWERINGS = ("float_all",)
# Float layers benefit from some of the lowerings of TensorRT-RTX too.
RTX_BASELINE_LOWERINGS = (*BASELINE_LOWERINGS, *RTX_LOWERINGS)


def get_baseline_precision(onnx_path: Path) -> str:
    """Return the dtype of most of the baseline's weights, such as "float16"."""
    model = nodes.load_model(onnx_path)
    apply_lowerings(model, BASELINE_LOWERINGS)
    return get_dominant_float_dtype(count_stored_bytes(model))


def count_stored_bytes(model: ir.Model) -> Counter[str]:
    """Return the size of all initializers by dtype, including embeddings, biases and scales."""
    byte_counts: Counter[str] = Counter()
    for value in model.graph.initializers.values():
        if (tensor := value.const_value) is not None:
            byte_counts[tensor.dtype.numpy().name] += tensor.nbytes
    return byte_counts


def get_dominant_float_dtype(stored_bytes: Mapping[str, int]) -> str:
    """Return the float dtype with the largest size in `stored_bytes`."""
    float_bytes = {name: count for name, count in stored_bytes.items() if "float" in name}
    return max(float_bytes, key=float_bytes.__getitem__, default="float16")
