"""The float graph and calibration cache of TensorRT 10's implicit INT8 mode (Jetson DLA)."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping
from itertools import permutations

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from lightning_trt.artifact import nodes
from lightning_trt.lowering.baseline import strip_quantizers
from lightning_trt.quant.formats import INT8, MIN_SCALE

# The version is that of JetPack 6.1's TensorRT, 10.3.0.
_CACHE_HEADER = "TRT-100300-EntropyCalibration2"
# Between a Conv and an Add, the DLA compiler interprets this scale as "fuse without rounding".
_FUSION_SCALE = 1.0


def get_file_names(partition_name: str) -> tuple[str, str]:
    """Return the names of a partition's float graph and of its calibration cache."""
    return f"{partition_name}.float.onnx", f"{partition_name}.cache"


def convert_to_float(model: ir.Model) -> dict[ir.Value, float]:
    """Remove the quantizers of an FP32 Q/DQ `model`, and return the scales that are known.

    Those are the trained one where there was a quantizer, and 1.0 where a Conv fuses with an Add.
    """
    fusion_scales = dict.fromkeys(_find_fused_conv_outputs(model.graph), _FUSION_SCALE)
    scales = fusion_scales | strip_quantizers(model.graph)
    RemoveUnusedNodesPass()(model)
    return scales


def format_cache(scales: Mapping[ir.Value, float], abs_maxima: Mapping[ir.Value, float]) -> str:
    """Return a calibration cache. The builder may quantize any tensor, so each gets a scale."""
    lines = [_CACHE_HEADER]
    for value, abs_max in abs_maxima.items():
        scale = scales.get(value) or max((abs_max or 1.0) / INT8.quant_max, MIN_SCALE)
        lines.append(f"{value.name}: {struct.pack('>f', scale).hex()}")
    return "\n".join(lines) + "\n"


def _find_fused_conv_outputs(graph: ir.Graph) -> Iterator[ir.Value]:
    """Yield each output of an INT8 Conv whose only consumer adds a quantized residual to it."""
    for add in (node for node in graph if node.op_type == "Add"):
        for value, residual in permutations(add.inputs):
            if value is None or value.is_graph_output() or len(value.uses()) > 1:
                continue
            conv = value.producer()
            if conv is None or conv.op_type != "Conv":
                continue
            if all(map(nodes.get_dequantizer, (*conv.inputs[:2], residual))):
                yield value
