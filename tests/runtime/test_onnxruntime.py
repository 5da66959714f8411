"""ONNX Runtime sessions compute FP16 and Q/DQ graphs as the ONNX specification does."""

import os

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from lightning_trt.build.selection import select_backend
from lightning_trt.errors import LightningTRTError
from lightning_trt.runtime import onnxruntime
from tests.artifact import graphs

# Patterns that its optimizers rewrite: bias, Clip and pooling next to Q/DQ, a transposed weight.
SEPARABLE_CONV_GRAPH = """(float16[n, 16, 6, 6] x) => (float16[n, 16] y) {
    q0 = QuantizeLinear(x, s, z)  d0 = DequantizeLinear(q0, s, z)
    w0 = DequantizeLinear<axis = 0>(depthwise, ws, wz)
    c0 = Conv<group = 16, pads = [1, 1, 1, 1]>(d0, w0, bias)  a = Clip(c0, low, high)
    q1 = QuantizeLinear(a, fine, z)  d1 = DequantizeLinear(q1, fine, z)
    w1 = DequantizeLinear<axis = 0>(w, ws, wz)
    c1 = Conv(d1, w1, bias)  sum = Add(c1, d0)  r = Relu(sum)
    q2 = QuantizeLinear(r, s, z)  d2 = DequantizeLinear(q2, s, z)
    p = MaxPool<kernel_shape = [2, 2]>(d2)  g = GlobalAveragePool(p)  f = Flatten(g)
    q3 = QuantizeLinear(f, s, z)  d3 = DequantizeLinear(q3, s, z)
    w3 = DequantizeLinear<axis = 0>(linear, ws, wz)  t = Transpose(w3)
    m = MatMul(d3, t)  y = Add(m, bias)
}"""


def test_graph_optimizers_preserve_fp16_quantized_outputs():
    generator = np.random.default_rng(0)
    proto = graphs.make_model(
        SEPARABLE_CONV_GRAPH,
        **graphs.make_quantizer_parameters(channels=16, kernel=1)
        | {
            # Dead filters have tiny scales, with which an INT32 bias would overflow.
            "ws": np.array([*generator.uniform(2e-3, 4e-3, 8), *[2**-22] * 8], "float16"),
            "depthwise": generator.integers(-127, 128, (16, 1, 3, 3), dtype="int8"),
            "linear": generator.integers(-127, 128, (16, 16), dtype="int8"),
            "bias": generator.standard_normal(16).astype("float16"),
            "fine": np.float16(1 / 64),
            "low": np.float16(0),
            "high": np.float16(1.5),
        },
    )
    inputs = {"x": generator.standard_normal((2, 16, 6, 6)).astype("float16")}
    (expected,) = ReferenceEvaluator(proto).run(None, inputs)
    (actual,) = onnxruntime.create_session(proto.SerializeToString()).run(None, inputs)
    assert np.linalg.norm(actual - expected) < 0.01 * np.linalg.norm(expected)


def test_fp16_quantization_rounds_half_to_even(tmp_path):
    text = "(float16[n] x) => (int8[n] y) { y = QuantizeLinear(x, s, z) }"
    proto = graphs.make_model(text, s=np.float16(1), z=np.int8(0))
    x = np.array([0.4, 0.5, 0.75, 1.5, 2.5, -0.75, 300], "float16")
    for source in (proto.SerializeToString(), graphs.save_model(tmp_path, proto)[0]):
        (y,) = onnxruntime.create_session(source).run(None, {"x": x})
        assert y.tolist() == [0, 0, 1, 2, 2, -1, 127]


@pytest.mark.parametrize(("initial_value", "expected"), [(None, "1"), ("0", "0")])
def test_telemetry_is_disabled_unless_configured(monkeypatch, initial_value, expected):
    select_backend("onnxruntime", False)  # Imports ONNX Runtime while telemetry is still off.
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    if initial_value is not None:
        monkeypatch.setenv("ORT_DISABLE_TELEMETRY", initial_value)
    select_backend("onnxruntime", False)
    assert os.environ["ORT_DISABLE_TELEMETRY"] == expected


@pytest.mark.parametrize("name", ["onnxruntime", "openvino"])
def test_cpu_backend_rejects_plugin_operator(tmp_path, name):
    saved_model = graphs.save_model(
        tmp_path, graphs.make_model("(float[2] x) => (float[2] y) { y = custom.Op(x) }")
    )
    with pytest.raises(LightningTRTError, match="plugin operators run only on TensorRT"):
        select_backend(name, False).open(*saved_model)


@pytest.mark.parametrize(
    ("body", "x", "expected"),
    [
        ("sum = Add(h, big)  r = Sub(sum, big)", [0.1, 0.6], [0.0, 0.5]),
        ("product = Mul(h, big)  flat = Relu(product)  r = Div(flat, big)", [2, 200], [2, np.inf]),
        ("r = Identity(h)", [1e-9, 1e5], [0, np.inf]),
    ],
    ids=["cancellation", "overflow", "input-cast"],
)
def test_every_fp16_intermediate_is_rounded(tmp_path, body, x, expected):
    text = f"(float[n] x) => (float[n] y) {{ h = Cast<to = 10>(x)  {body}  y = Cast<to = 1>(r) }}"
    path, _ = graphs.save_model(tmp_path, graphs.make_model(text, big=np.float16(1000)))
    (y,) = onnxruntime.create_session(path).run(None, {"x": np.float32(x)})
    assert y.tolist() == expected
