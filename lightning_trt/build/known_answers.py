"""Known-answer tests: small INT8 graphs in the form of an export, with NumPy references."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from lightning_trt.arguments import Shape
from lightning_trt.artifact.arrays import Array
from lightning_trt.artifact.comparator import compare_arrays
from lightning_trt.artifact.minimal_models import parse_model
from lightning_trt.artifact.synthetic import generate_uniform
from lightning_trt.lowering import apply_lowerings
from lightning_trt.runtime.runner import Runner
from lightning_trt.runtime.tensorrt.cuda_graph import FIRST_CAPTURE_CALL_COUNT

NODE_NAME = "layer"  # Of each graph's weighted node.

_INPUT_SCALE = 1 / 32
_CONVOLUTION = """(float[{0}] x) => (float[{0}] y) {{
    half = Cast<to = 10>(x)
    quantized = QuantizeLinear(half, scale, zero)
    input = DequantizeLinear(quantized, scale, zero)
    weight = DequantizeLinear<axis = 0>(integers, scales, zeros)
    ["layer"] sums = Conv<pads = [1, 1, 1, 1]>(input, weight, bias)
    rectified = Relu(sums)
    y = Cast<to = 1>(rectified)
}}"""
_LINEAR = """(float[4, 16, 256] x) => (float[4, 16, 64] y) {
    half = Cast<to = 10>(x)
    quantized = QuantizeLinear(half, scale, zero)
    input = DequantizeLinear(quantized, scale, zero)
    weight = DequantizeLinear<axis = 1>(integers, scales, zeros)
    ["layer"] sums = MatMul(input, weight)
    biased = Add(sums, bias)
    y = Cast<to = 1>(biased)
}"""


@dataclass(frozen=True)
class Case:
    name: str
    model: onnx.ModelProto
    shapes: tuple[Shape, ...]
    # Takes the quantized values of the input.
    compute_expected: Callable[[Array], Array]

    def measure_error(self, runner: Runner) -> float:
        """Return the maximum error over the expected standard deviation. NaN counts as inf."""
        errors = []
        # The first shape repeats until a runner that uses a CUDA graph has replayed it.
        for index, shape in enumerate([*[self.shapes[0]] * FIRST_CAPTURE_CALL_COUNT, *self.shapes]):
            # Some values are clipped, and none is near a tie, which runtimes may round either way.
            values = np.floor(generate_uniform(f"{self.name} {index}", shape) * 300) - 150.25
            expected = self.compute_expected(np.clip(np.rint(values), -128, 127))
            actual = runner({"x": (values * _INPUT_SCALE).astype(np.float32)})["y"]
            errors.append(compare_arrays(actual, expected).max_error / expected.std())
        return float(max(errors))


def create_cases() -> list[Case]:
    kernel = _create_parameters((32, 32, 3, 3), 32)
    # About half of this layer's integer sums exceed FP16's maximum of 65,504.
    matrix = _create_parameters((256, 64), 64)
    static = parse_model(_CONVOLUTION.format("2, 32, 8, 8"), **kernel)
    dynamic = parse_model(_CONVOLUTION.format("batch, 32, height, width"), **kernel)
    shapes = (1, 32, 1, 1), (16, 32, 16, 16), (3, 32, 5, 9)
    linear = ir.from_proto(onnx.shape_inference.infer_shapes(parse_model(_LINEAR, **matrix)))
    apply_lowerings(linear, ["split_scales"])  # As an export writes it.
    return [
        Case("convolution", static, ((2, 32, 8, 8),), partial(_compute_convolution, kernel)),
        Case("linear", ir.to_proto(linear), ((4, 16, 256),), partial(_compute_linear, matrix)),
        Case("dynamic shapes", dynamic, shapes, partial(_compute_convolution, kernel)),
    ]


def _create_parameters(shape: Shape, channel_count: int) -> dict[str, Any]:
    return {
        "scale": np.array(_INPUT_SCALE, np.float16),
        "zero": np.int8(0),
        "integers": (np.floor(generate_uniform("integers", shape) * 255) - 127).astype(np.int8),
        "scales": ((1 + generate_uniform("scales", (channel_count,))) / 256).astype(np.float16),
        "zeros": np.zeros(channel_count, np.int8),
        "bias": (generate_uniform("bias", (channel_count,)) * 8 - 4).astype(np.float16),
    }


def _compute_convolution(layer: dict[str, Any], quantized: Array) -> Array:
    padded = np.pad(quantized, [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), axis=(2, 3))
    sums = np.tensordot(windows, layer["integers"], ((1, 4, 5), (1, 2, 3)))
    outputs = sums * _INPUT_SCALE * layer["scales"] + layer["bias"]
    return np.maximum(outputs, 0).transpose(0, 3, 1, 2)


def _compute_linear(layer: dict[str, Any], quantized: Array) -> Array:
    return (quantized @ layer["integers"]) * _INPUT_SCALE * layer["scales"] + layer["bias"]
