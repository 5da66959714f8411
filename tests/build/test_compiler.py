"""Real builds, with TensorRT-RTX, which needs no GPU."""

import io
import json
import signal
import sys

import numpy as np
import pytest

from lightning_trt import progress
from lightning_trt.build import traffic
from lightning_trt.build.backend import Build
from lightning_trt.build.selection import select_backend
from lightning_trt.build.tensorrt.record import EngineRecord
from lightning_trt.errors import LightningTRTError
from lightning_trt.runtime.tensorrt import cuda, layers, library
from lightning_trt.runtime.tensorrt.failures import BuildError
from tests.artifact import graphs

CONV = "(float16[batch, 32, 8, 8] x) => (float16[batch, 32, 6, 6] y) { y = Conv(x, w) }"


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setattr(cuda, "is_available", lambda: False)


@pytest.fixture(autouse=True)
def no_progress_output(monkeypatch):
    """A build on a loaded machine would otherwise print progress lines."""
    monkeypatch.setattr(progress, "DELAY_SECONDS", 3600)


@pytest.fixture
def cpu_backend():
    return select_backend("auto", use_cuda=False)


def test_cpu_backend_reports_int8_layers_without_console_output(cpu_backend, tmp_path, capfd):
    build = cpu_backend.build(*graphs.save_model(tmp_path, graphs.make_block()))
    (conv,) = (layer for layer in build.layers if "net.conv/Conv_0" in layer.nodes)
    assert conv.precision == "int8"
    assert "net.conv" in conv.modules
    assert 9216 <= build.weights_bytes < 2 * 9216 < build.engine_bytes
    assert build.compiler.startswith("TensorRT-RTX 1.")
    assert (build.engine, build.files) == (None, {})
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]
    assert capfd.readouterr() == ("", "")


def test_traffic_requires_pinned_shapes(cpu_backend, tmp_path):
    path, partition = graphs.save_model(
        tmp_path, graphs.make_model(CONV, w=np.ones((32, 32, 3, 3), "float16"))
    )
    assert traffic.sum_traffic_bytes(cpu_backend.build(path, partition).layers) is None
    pinned_layers = cpu_backend.build(path, traffic.pin_optimal_shapes(partition)).layers
    (conv,) = (layer for layer in pinned_layers if layer.type == "correlation")
    assert (conv.traffic_bytes, conv.output_types) == (2 * 32 * (64 + 36) * 2, ("float16",))
    assert traffic.sum_traffic_bytes(pinned_layers) >= conv.traffic_bytes


@pytest.mark.parametrize(
    ("layer_type", "output", "traffic_bytes", "output_type"),
    [
        ("gemm", {"Dimensions": [2, 4], "Datatype": "Float"}, 16 + 32, "float32"),
        ("gemm", {"Dimensions": [], "Format/Datatype": "Row major linear FP16"}, 16 + 2, "float16"),
        ("gemm", {"Dimensions": [-1, -1], "Datatype": "Half"}, None, "float16"),
        ("gemm", {"Dimensions": [2], "Format/Datatype": "N/A"}, None, "unknown"),
        ("NoOp", {"Dimensions": [16], "Datatype": "Int8"}, 0, "int8"),
    ],
)
def test_inspector_json_yields_traffic_and_output_type(
    layer_type, output, traffic_bytes, output_type
):
    tensors = {"Inputs": [{"Dimensions": [2, 8], "Datatype": "Int8"}], "Outputs": [output]}
    entry = {"Name": "n", "LayerType": layer_type, **tensors}
    (layer,) = layers.parse_inspector_json(json.dumps({"Layers": [entry]}))
    assert (layer.traffic_bytes, layer.output_types) == (traffic_bytes, (output_type,))


def test_engine_record_without_newer_fields_loads(tmp_path):
    stored_record = {
        "target": {"compiler": "TensorRT 10.3.0", "gpu": None},
        "source": {"onnx": [], "inputs": [], "plugins": []},
        "layers": [{"name": "n", "type": "gemm", "precision": "int8", "nodes": []}],
        "weights_bytes": None,
    }
    (path := tmp_path / "model.engine.json").write_text(json.dumps(stored_record))
    (layer,) = EngineRecord.read(path).layers
    assert (layer.traffic_bytes, layer.output_types) == (None, ())


def test_cpu_backend_without_rtx_returns_empty_build(cpu_backend, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", None)
    assert cpu_backend.build(*graphs.save_model(tmp_path, graphs.make_block())) == Build()


def test_rtx_backend_without_gpu_builds_but_cannot_run(tmp_path):
    backend = select_backend("tensorrt_rtx", use_cuda=False)
    saved_model = graphs.save_model(tmp_path, graphs.make_block())
    build = backend.build(*saved_model)
    assert build.engine.stat().st_size == build.engine_bytes
    assert "int8" in {layer.precision for layer in build.layers}
    assert not backend.can_run
    with pytest.raises(LightningTRTError, match="cannot run them"):
        backend.open(*saved_model)


def test_parser_error_names_module(cpu_backend, tmp_path):
    saved_model = graphs.save_model(tmp_path, graphs.make_block(wz=np.ones(32, "int8")))
    with pytest.raises(BuildError, match=r"at 'net\.conv'.*zero") as error_info:
        cpu_backend.build(*saved_model)
    assert error_info.value.modules == ("net.conv",)
    assert "\n" not in str(error_info.value)


@pytest.mark.parametrize(
    ("text", "fields", "message"),
    [
        ('(float[n] x) => (float[n] y) { ["head/Op_0"] y = custom.Op(x) }', {}, "'head'.*--plugin"),
        ("(float[4] x, int64[2] s) => (float[?, ?] y) { y = Reshape(x, s) }", {}, "'s'.*shape of"),
        ("(float[n] x) => (float[n] y) { y = Neg(x) }", {"high": 1}, "'x'.*never decrease"),
    ],
)
def test_build_error_includes_suggested_fix(cpu_backend, tmp_path, text, fields, message):
    with pytest.raises(BuildError, match=message):
        cpu_backend.build(*graphs.save_model(tmp_path, graphs.make_model(text), **fields))


def test_missing_plugin_library_is_named(tmp_path):
    backend = select_backend("tensorrt_rtx", use_cuda=False)
    with pytest.raises(LightningTRTError, match=r"absent\.so does not load"):
        backend.build(
            *graphs.save_model(tmp_path, graphs.make_block()), plugins=[f"{tmp_path}/absent.so"]
        )


def test_build_shows_progress_on_terminal(cpu_backend, tmp_path, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    cpu_backend.build(*graphs.save_model(tmp_path, graphs.make_block()))
    assert "Building model" in terminal.getvalue()


@pytest.mark.parametrize("trigger", ["Parsing node", "Original:"])
def test_sigint_aborts_build(cpu_backend, tmp_path, monkeypatch, capfd, trigger):
    messages = []

    def record_and_interrupt(template, message):
        messages.append(message)
        if trigger in message:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(library._log, "debug", record_and_interrupt)
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            cpu_backend.build(*graphs.save_model(tmp_path, graphs.make_block()))
    finally:
        assert signal.signal(signal.SIGINT, previous_handler) is signal.default_int_handler
    assert not any(message.startswith("Layers:") for message in messages)
    assert capfd.readouterr() == ("", "")


def test_precision_falls_back_to_weight_type():
    inputs = [{"Format/Datatype": "N/A due to dynamic shapes"}]
    entry = {"Name": "n", "Inputs": inputs, "Weights": {"Type": "Int8", "Count": 9}}
    (layer,) = layers.parse_inspector_json(json.dumps({"Layers": [entry]}))
    assert layer.precision == "int8"


@pytest.mark.parametrize(
    ("inputs", "precision"),
    [
        ([{"Format/Datatype": "Thirty-two wide channel vectorized row major Int8 format"}], "int8"),
        ([{"Format/Datatype": "Channel major FP16 format where channel % 8 == 0"}], "float16"),
        ([{"Datatype": "Int64"}, {"Datatype": "Float", "Format": "linear"}], "float32"),
        ([{"Datatype": "UInt8"}], "uint8"),
        ([], None),
    ],
)
def test_inspector_json_of_tensorrt_10_and_11_is_parsed(inputs, precision):
    metadata = "[ONNX Layer: a/Conv_0]\x1e[ONNX Layer: b[0]/Relu_0]"
    entry = {"Name": "n", "LayerType": "CaskConvolution", "Inputs": inputs, "Metadata": metadata}
    (layer,) = layers.parse_inspector_json(json.dumps({"Layers": [entry]}))
    assert (layer.precision, layer.modules) == (precision, ("a", "b[0]"))
