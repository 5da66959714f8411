import json
import re
import signal
import subprocess
import sys

import numpy as np
import pytest

from lightning_trt.artifact import export_store
from lightning_trt.cli import main
from lightning_trt.runtime import timing
from lightning_trt.runtime.tensorrt import cuda
from tests.artifact import graphs
from tests.fakes.installation import install_fake_gpu


@pytest.fixture(autouse=True)
def _hide_gpu(monkeypatch):
    monkeypatch.setattr(cuda, "is_available", lambda: False)


@pytest.fixture
def run_cli(capfd):
    """Return a function that runs a command, and returns its exit status, stdout and stderr."""

    def run_command(*arguments):
        status = main(list(map(str, arguments)))
        return status, *capfd.readouterr()

    return run_command


@pytest.fixture
def export_directory(tmp_path):
    saved_model = graphs.save_model(tmp_path / "work", graphs.make_block())
    return graphs.publish_export(tmp_path / "[bold]:smile: export", saved_model)


def test_build_writes_engine_once_and_keeps_report(run_cli, export_directory):
    export_store.write_file(export_directory, "report.html", b"<html>")
    status, stdout, stderr = run_cli("build", export_directory, "--backend", "tensorrt_rtx")
    assert (status, stderr) == (0, "")
    assert f"{export_directory}/model.engine was built by TensorRT-RTX" in stdout
    assert "int8" in stdout
    assert "no engine was run" in stdout
    assert export_store.get_verified_path(export_directory, "model.engine").stat().st_size > 9216
    assert (export_directory / "report.html").exists()
    assert "is up to date" in run_cli("build", export_directory, "--backend", "tensorrt_rtx")[1]


def test_build_without_tensorrt_requires_named_cpu_backend(run_cli, export_directory):
    status, _, stderr = run_cli("build", export_directory)
    assert status == 1
    assert "--backend tensorrt_rtx" in stderr
    status, stdout, _ = run_cli("build", export_directory, "--backend", "onnxruntime")
    assert status == 0
    assert "compiles with TensorRT-RTX" in stdout
    assert list(export_store.read_manifest(export_directory).files) == ["model.onnx"]


def test_failed_build_leaves_directory_unchanged(run_cli, tmp_path):
    valid = graphs.save_model(tmp_path / "work", graphs.make_block(), "good")
    invalid = graphs.save_model(tmp_path / "work", graphs.make_block(z=np.int8(3)), "bad")
    export_directory = graphs.publish_export(tmp_path / "out", valid, invalid)
    status, _, stderr = run_cli("build", export_directory, "--backend", "tensorrt_rtx")
    assert status == 1
    assert "cannot build bad.onnx" in stderr
    assert {path.name for path in export_directory.iterdir()} == {
        "good.onnx",
        "bad.onnx",
        "manifest.json",
    }


def test_inspect_summarizes_export_directory(run_cli, export_directory):
    status, stdout, _ = run_cli("inspect", export_directory)
    assert status == 0
    assert f"{export_directory}/model.onnx: opset 20, 1 of 1 weighted operators in INT8" in stdout
    (description,) = json.loads(run_cli("inspect", export_directory, "--json")[1]).values()
    assert description["weighted"][0]["module"] == "net.conv"


def test_inspect_shows_findings_and_fails_on_errors(run_cli, tmp_path):
    graph_text = """(float[2, 4] x) => (float[2, 4] y) {
        ["[red]fc"] m = MatMul(x, w)  y = custom.Decode(m)
    }"""
    path, _ = graphs.save_model(
        tmp_path, graphs.make_model(graph_text, w=np.ones((4, 4), "float32"))
    )
    status, stdout, _ = run_cli("inspect", path)
    assert status == 1
    assert stdout.count("[red]fc") == 3
    assert "FP32 remainder" in stdout
    assert "custom::Decode needs a TensorRT plugin" in stdout
    assert run_cli("inspect", path, "--plugins")[0] == 0


def test_bench_times_optimal_shape_and_names_backend(run_cli, export_directory):
    stdout = run_cli("bench", export_directory, "--seconds", 0.01, "--backend", "onnxruntime")[1]
    assert "model (x [2, 32, 8, 8]) on onnxruntime: median" in stdout
    assert "simulates INT8" in stdout
    result = json.loads(
        run_cli("bench", export_directory, "--seconds", 0.01, "--backend", "openvino", "--json")[1]
    )
    assert result["backend"] == "openvino"
    assert 0 < result["parts"]["model"]["median_ms"] <= result["parts"]["model"]["p99_ms"]


def test_bench_without_gpu_estimates_traffic_and_times_nothing(
    run_cli, export_directory, monkeypatch
):
    monkeypatch.delattr(timing, "measure_latency")
    status, stdout, _ = run_cli("bench", export_directory, "--layers")
    assert status == 0
    assert re.search(r"32, 8, 8\]\): estimated memory traffic .* kB, against .* kB in FP16", stdout)
    assert re.search(r"net\.conv.* correlation +INT8 .* kB .*%", stdout)
    result = json.loads(
        run_cli("bench", export_directory, "--layers", "--json", "--backend=tensorrt_rtx")[1]
    )
    partition = result["parts"]["model"]
    assert partition["median_ms"] is None and partition["baseline_memory_traffic_bytes"] > 0
    assert partition["memory_traffic_bytes"] == sum(
        x["memory_traffic_bytes"] for x in partition["layers"]
    )


def test_bench_on_named_cpu_backend_reports_latency_and_traffic(run_cli, export_directory):
    arguments = "--backend=onnxruntime", "--seconds=0.01", "--layers", "--json"
    partition = json.loads(run_cli("bench", export_directory, *arguments)[1])["parts"]["model"]
    assert partition["median_ms"] > 0 and partition["layers"][0]["memory_traffic_bytes"] > 0


def test_bench_explains_missing_traffic_estimate(
    run_cli, export_directory, tmp_path, monkeypatch, caplog
):
    saved_model = graphs.save_model(tmp_path, graphs.make_block())
    status, stdout, _ = run_cli(
        "bench", graphs.publish_export("with_plugin", saved_model, plugins=("libdecode.so",))
    )
    assert status == 0 and "traffic unknown" in stdout and "its plugins" in caplog.text
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", None)
    status, _, stderr = run_cli("bench", export_directory)
    assert status == 1 and "pip install tensorrt-rtx" in stderr and "--backend openvino" in stderr


def test_bench_lists_kernel_times_on_gpu(run_cli, export_directory, monkeypatch):
    install_fake_gpu(monkeypatch)
    monkeypatch.setattr(cuda, "is_available", lambda: True)
    assert run_cli("build", export_directory)[0] == 0
    stdout = run_cli("bench", export_directory, "--layers", "--seconds=0.01")[1]
    assert "on tensorrt: median" in stdout and "estimate" not in stdout
    assert re.search(r"net\.conv +Conv +INT8 +0\.5 ms +50\.0%", stdout)


@pytest.mark.parametrize(
    "command",
    [["build", "--backend=tensorrt_rtx"], ["inspect"], ["bench", "--backend=onnxruntime"]],
    ids=lambda command: command[0],
)
@pytest.mark.parametrize("name", ["manifest.json", "model.onnx"])
@pytest.mark.parametrize("content", [None, b"", b'{"name": "foreign"}'])
def test_damaged_directory_prints_one_error_line(run_cli, export_directory, command, name, content):
    (export_directory / name).unlink()
    if content is not None:
        (export_directory / name).write_bytes(content)
    status, stdout, stderr = run_cli(*command, export_directory)
    assert (status, stdout, stderr.count("\n")) == (1, "", 1)
    assert str(export_directory / name) in stderr


@pytest.mark.parametrize(
    "content", [b"", b"PK\x03\x04", graphs.make_block().SerializeToString()[:5000]], ids=len
)
def test_damaged_onnx_file_prints_one_error_line(run_cli, tmp_path, content):
    (path := tmp_path / "other.onnx").write_bytes(content)
    message = f"lightning-trt: error: {path} is truncated or is not an ONNX file. Copy it again.\n"
    assert run_cli("inspect", path) == (1, "", message)


def test_package_runs_as_main_module(tmp_path, pytestconfig):
    command = [sys.executable, "-m", "lightning_trt", "inspect", tmp_path / "absent.onnx"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=pytestconfig.rootpath)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)


@pytest.mark.parametrize(
    "command",
    [
        ["inspect"],
        ["inspect", "--json"],
        ["bench", "--seconds=0.01", "--backend=onnxruntime"],
        ["bench", "--layers"],
        ["build", "--backend=onnxruntime"],
        ["build", "--backend=onnxruntime", "--shapes=y=1,1,1"],
    ],
    ids=" ".join,
)
@pytest.mark.parametrize("operator", ["MatMul", "Unknown"])
def test_control_characters_from_file_are_not_printed(run_cli, tmp_path, command, operator):
    name = "a\x1b[2J\x9b\x07\r\nforged"
    graph_text = f"(float[2, 4] x) => (float[2, 4] y) {{ y = {operator}(x, w) }}"
    model = graphs.make_model(graph_text, w=np.ones((4, 4), "float32"))
    model.graph.input[0].name = model.graph.node[0].input[0] = model.graph.node[0].name = name
    _, stdout, stderr = run_cli(
        *command, graphs.publish_export("out", graphs.save_model(tmp_path, model))
    )
    assert (stdout + stderr).replace("\n", "").isprintable()
    assert stdout + stderr and "\nforged" not in stdout + stderr


def test_keyboard_interrupt_exits_without_output(run_cli, export_directory, monkeypatch):
    monkeypatch.setattr(timing, "measure_latency", lambda *_: signal.raise_signal(signal.SIGINT))
    # A background job ignores SIGINT.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert run_cli("bench", export_directory, "--backend=onnxruntime") == (130, "", "")
    finally:
        signal.signal(signal.SIGINT, previous_handler)


def test_cli_import_defers_slow_imports(pytestconfig):
    script = "import sys, lightning_trt.cli; assert not {'numpy', 'tqdm'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", script], check=True, cwd=pytestconfig.rootpath)
