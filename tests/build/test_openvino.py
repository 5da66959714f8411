"""The OpenVINO backend computes what ONNX Runtime does, or raises."""

import numpy as np
import pytest

from lightning_trt.build import openvino
from lightning_trt.build.selection import select_backend
from lightning_trt.errors import LightningTRTError
from lightning_trt.verify import reference
from tests.artifact import graphs


def open_runner(saved_model, backend="openvino"):
    return select_backend(backend, False).open(*saved_model)


@pytest.mark.parametrize(
    "pool",
    [
        "AveragePool<kernel_shape = [3], strides = [2], pads = [1, 1], count_include_pad = 1",
        "MaxPool<kernel_shape = [2], strides = [2], pads = [1, 1]",
    ],
)
def test_stored_pool_with_ceil_mode_matches_onnxruntime(tmp_path, pool):
    text = f"(float[1, 2, n] x) => (float[1, 2, ?] y) {{ y = {pool}, ceil_mode = 1>(x) }}"
    saved_model = graphs.save_model(tmp_path, graphs.make_model(text), high=9)
    runners = [open_runner(saved_model, backend) for backend in ("openvino", "onnxruntime")]
    for size in (8, 9):
        inputs = {"x": np.arange(2 * size, dtype="float32").reshape(1, 2, size)}
        np.testing.assert_allclose(*(runner(inputs)["y"] for runner in runners), rtol=1e-6)


def test_fp16_quantizer_after_transpose_loads(tmp_path):
    text = """(float[n, 8, 32] x) => (float[n, 32, 8] y) {
        h = Cast<to = 10>(x)  l = LayerNormalization(h, gain)  t = Transpose<perm = [0, 2, 1]>(l)
        q = QuantizeLinear(t, s, z)  d = DequantizeLinear(q, s, z)  y = Cast<to = 1>(d)
    }"""
    proto = graphs.make_model(text, gain=np.ones(32, "float16"), s=np.float16(1 / 32), z=np.int8(0))
    saved_model = graphs.save_model(tmp_path, proto)
    inputs = {"x": np.random.default_rng(0).standard_normal((2, 8, 32), "float32")}
    actual, expected = (
        open_runner(saved_model, backend)(inputs)["y"] for backend in ("openvino", "onnxruntime")
    )
    np.testing.assert_allclose(actual, expected, atol=1 / 32)


@pytest.fixture
def miscomputed_file(tmp_path):
    """An ONNX file whose reference was written for a different graph."""
    signature = "(float[n, 8] x) => (float[n, 8] y)"
    reference.write_reference(
        *graphs.save_model(tmp_path, graphs.make_model(f"{signature} {{ y = Tanh(x) }}"))
    )
    return graphs.save_model(tmp_path, graphs.make_model(f"{signature} {{ y = Neg(x) }}"))


def test_deviation_from_reference_is_rejected(miscomputed_file):
    with pytest.raises(LightningTRTError, match="OpenVINO miscomputes the file: output 'y'"):
        open_runner(miscomputed_file)


def test_wrong_int8_kernels_fall_back_to_float(miscomputed_file, monkeypatch, caplog):
    def compile_model(path, widen_half, use_int8):
        text = f"(float[n, 8] x) => (float[n, 8] y) {{ y = {'Neg' if use_int8 else 'Tanh'}(x) }}"
        other_path, _ = graphs.save_model(path.parent / "other", graphs.make_model(text))
        return original_compile(other_path, False, False)

    original_compile = openvino._compile_model
    monkeypatch.setattr(openvino, "_compile_model", compile_model)
    runner = openvino.OpenVinoBackend("openvino", runs_int8=True).open(*miscomputed_file)
    assert (runner({"x": np.ones((1, 8), "float32")})["y"] > 0).all()
    assert "simulates INT8 in float" in caplog.text


def test_integers_that_would_be_rounded_are_rejected(tmp_path):
    text = "(int64[n] x) => (int64[n] y) { y = Mod(x, divisor) }"
    runner = open_runner(graphs.save_model(tmp_path, graphs.make_model(text, divisor=np.int64(7))))
    assert runner({"x": np.int64([-1, 1000])})["y"].tolist() == [6, 6]
    with pytest.raises(LightningTRTError, match="'x' holds an integer of magnitude 16777217"):
        runner({"x": np.int64([2**24 + 1])})
    with pytest.raises(LightningTRTError, match="computes with integers above 16777216"):
        open_runner(
            graphs.save_model(tmp_path, graphs.make_model(text, divisor=np.int64(2**31 - 1)))
        )
