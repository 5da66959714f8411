"""When the callback exports, which model a test runs on, and the files left by a failure."""

import re
import shutil
import socket
import struct
import subprocess
import sys
import warnings
from pathlib import Path
from unittest import mock

import onnx_ir as ir
import pytest
import torch
from pytorch_lightning.callbacks import ModelCheckpoint

import lightning_trt
from lightning_trt import LightningTRTError, QATCallback, TRTExportCallback
from lightning_trt.artifact.export_store import read_manifest
from lightning_trt.runtime.onnxruntime import create_session
from tests.fakes.installation import install_fake_gpu
from tests.harness import (
    Run,
    Task,
    calibrate_model,
    compute_relative_error,
    describe_modules,
    export_ranges,
    fit_model,
    make_image_batches,
    make_loader,
    make_trainer,
)
from tests.models import Inception, Lambda, SEResNet, SmallResNet, UNet, Yolo, make_conv_block

TRAIN_BATCHES = make_image_batches(4, 4)
TEST_BATCHES = make_image_batches(4)


@pytest.fixture(scope="module")
def fitted_run(tmp_path_factory):
    """A fitted and exported `SmallResNet`. Tests must not change its weights or its shapes."""
    torch.manual_seed(0)
    options = {"dirpath": tmp_path_factory.mktemp("fitted") / "export"}
    return fit_model(SmallResNet(), make_image_batches(4, 4, 4), export=options)


@pytest.mark.full_pipeline
def test_default_run_is_quiet_offline_and_exports_once(capfd):
    task = Task(SmallResNet())
    export = TRTExportCallback("export")
    trainer = make_trainer(QATCallback(), export)
    original_modules = describe_modules(task)
    with (
        warnings.catch_warnings(record=True) as caught_warnings,
        mock.patch.object(socket.socket, "connect") as connect,
    ):
        warnings.simplefilter("always")
        trainer.fit(task, make_loader(TRAIN_BATCHES))
        export_time = export.onnx_path.stat().st_mtime_ns
        with mock.patch("lightning_trt.internals.to_onnx", side_effect=AssertionError):
            (metrics,) = trainer.test(task, make_loader(make_image_batches(4, 1)), verbose=False)
    assert not connect.called and export.onnx_path.stat().st_mtime_ns == export_time
    assert not [x for x in caught_warnings if re.search("lightning_trt|onnx", x.filename)]
    stdout, stderr = capfd.readouterr()
    assert "onnxruntime" in stdout and "onnx" not in stderr.lower()
    assert metrics["engine/relative_error"] < 0.5 and "engine/latency_ms" not in metrics
    assert export.report["tested"] and export.report["parts"][0]["kernel_costs"]
    assert all(export.report[key]["memory_traffic_bytes"] > 0 for key in ("engine", "baseline"))
    assert export.engine_path is None and export.report["backend"]["name"] == "onnxruntime"
    assert {path.name for path in Path().rglob("*")} == {
        "export",
        "model.onnx",
        "model.reference.json",
        "manifest.json",
        "report.json",
        "report.html",
    }
    assert describe_modules(task) == original_modules


def test_engine_is_exported_again_from_tested_weights():
    class RisingLossTask(Task):
        def validation_step(self, batch):
            self.log("val_loss", float(self.current_epoch))

    task = RisingLossTask(SmallResNet(), lr=0.1)
    qat = QATCallback()
    export = TRTExportCallback("export", baseline=False)
    trainer = make_trainer(export, qat, ModelCheckpoint("saved", monitor="val_loss"), max_epochs=4)
    trainer.fit(task, make_loader(make_image_batches(4, 4, 4)), make_loader(make_image_batches(2)))
    run = Run(task, trainer, qat, export)
    last_outputs = run.run_test(TEST_BATCHES)
    last_ranges = export_ranges(qat)
    (best_output,) = run.run_test(TEST_BATCHES, ckpt_path="best")
    assert compute_relative_error(best_output, run.run_test(TEST_BATCHES, "simulated")) < 0.02
    assert compute_relative_error(best_output, last_outputs) > 0.2
    assert export_ranges(qat) != last_ranges
    assert torch.equal(lightning_trt.load("export")(*TEST_BATCHES[0]), best_output)
    with torch.no_grad():
        task.net.head.bias += 5
    assert compute_relative_error(run.run_test(TEST_BATCHES), best_output + 5) < 0.01


def test_checkpoint_alone_reproduces_export_and_test(fitted_run):
    fitted_run.trainer.save_checkpoint("qat.ckpt", weights_only=True)
    (expected,) = fitted_run.run_test(TEST_BATCHES)
    export = TRTExportCallback("from_export")
    export.export(make_trainer(QATCallback(), export), Task(SmallResNet()), "qat.ckpt")
    assert export.onnx_path.read_bytes() == fitted_run.export.onnx_path.read_bytes()
    task = Task(SmallResNet())
    trainer = make_trainer(QATCallback(), TRTExportCallback("from_test", baseline=False))
    trainer.test(task, make_loader(TEST_BATCHES), "qat.ckpt")
    assert torch.equal(task.results[0], expected)

    Path("short.ckpt").write_bytes(Path("qat.ckpt").read_bytes()[:5000])
    with pytest.raises(LightningTRTError, match=r"short\.ckpt is missing, truncated"):
        export.export(make_trainer(QATCallback(), export), task, "short.ckpt")


def test_exclude_and_module_can_change_without_retraining(fitted_run):
    fitted_run.trainer.save_checkpoint("qat.ckpt")
    shutil.copytree(fitted_run.export.onnx_path.parent, "export")
    callbacks = QATCallback(module="net.block", exclude="a"), TRTExportCallback("export")
    run = Run(Task(SmallResNet()), make_trainer(*callbacks), *callbacks)
    run.export.export(run.trainer, run.task, "qat.ckpt")
    assert run.list_layers() == ["net.block.b.0"]
    assert run.list_layers(int8=False) == ["net.block.a.0"]


@pytest.mark.parametrize("is_fitted", [False, True])
def test_engine_without_qat_callback_is_fp16(is_fitted):
    export = TRTExportCallback("export")
    run = Run(Task(SmallResNet()), make_trainer(export), None, export)
    if is_fitted:
        run.trainer.fit(run.task, make_loader(TRAIN_BATCHES))
    batches = make_image_batches(4, 1)
    assert 0 < compute_relative_error(run.run_test(batches), run.run_test(batches, "float")) < 0.003
    layers = ["net.stem.0", "net.block.a.0", "net.block.b.0", "net.head"]
    assert run.list_layers(int8=False) == layers
    assert {x.outputs[0].dtype.name for x in run.graph if x.op_type == "Conv"} == {"FLOAT16"}


def test_example_input_sets_shape_profile():
    class ImageTask(Task):
        def forward(self, image):
            return self.net(image)

    task = ImageTask(make_conv_block(3, 4))
    export = TRTExportCallback("export")
    with pytest.raises(LightningTRTError, match="example_input"):
        export.export(make_trainer(export), task)
    task.example_input_array = torch.randn(5, 3, 8, 8)
    export.export(make_trainer(export), task)
    assert read_manifest("export").partitions[0].inputs[0].profile_text == "[1..5, 3, 8, 8]"

    options = {"example_input": {"input": torch.randn(7, 3, 16, 16)}}
    run = fit_model(make_conv_block(3, 4), make_image_batches(2, 2), export=options)
    assert run.manifest.partitions[0].inputs[0].max[0] == 7


def test_module_without_forward_exports_its_only_child():
    task = Task(make_conv_block(3, 4))
    (example,) = make_image_batches(2)
    export = TRTExportCallback("export", example_input=example)
    export.export(make_trainer(export), task)
    assert read_manifest("export").partitions[0].module == "net"

    task.teacher = make_conv_block(3, 4)
    export = TRTExportCallback("export", example_input=example)
    with pytest.raises(LightningTRTError, match=r"`module=`, out of \['net', 'teacher'\]"):
        export.export(make_trainer(export), task)


def test_stages_argument_runs_validate_and_predict_on_engine():
    run = fit_model(make_conv_block(3, 16), TRAIN_BATCHES)
    loader = make_loader(TEST_BATCHES)
    (simulated_output,) = run.run_test(TEST_BATCHES, "simulated")
    (engine_output,) = run.run_test(TEST_BATCHES)
    assert not torch.equal(simulated_output, engine_output)
    assert torch.equal(run.trainer.predict(run.task, loader)[0], simulated_output)
    trainer = make_trainer(run.qat, TRTExportCallback("export", stages=["validate", "predict"]))
    assert torch.equal(trainer.predict(run.task, loader)[0], engine_output)
    (metrics,) = trainer.validate(run.task, loader, verbose=False)
    assert {"val_loss", "engine/relative_error"} <= metrics.keys()


def test_unwritable_directory_raises_before_training():
    Path("export").write_text("a file")
    task = Task(SmallResNet())
    with pytest.raises(LightningTRTError, match="Cannot write the export"):
        fit_model(task, TRAIN_BATCHES)
    assert task.trainer.global_step == 0


def test_failed_export_keeps_previous_files_and_saves_checkpoint():
    def read_export_files():
        return {path: path.read_bytes() for path in Path("export").iterdir()}

    run = fit_model(make_conv_block(3, 16), TRAIN_BATCHES)
    previous_files = read_export_files()
    failing_task = Task(make_conv_block(3, 16))
    with (
        mock.patch("shutil.copyfile", side_effect=OSError(28, "No space left on device")),
        pytest.raises(LightningTRTError) as raised,
    ):
        fit_model(failing_task, TRAIN_BATCHES)
    assert read_export_files() == previous_files
    (path,) = re.findall(r"export\.export\(trainer, model, ckpt_path='(.*?)'\)", str(raised.value))
    run.export.export(run.trainer, run.task, path)
    torch.testing.assert_close(run.task.state_dict(), failing_task.state_dict())
    run.assert_matches_simulation(TEST_BATCHES)


def test_tensorrt_backend_builds_times_and_reports_on_fake_gpu(monkeypatch):
    gpu = install_fake_gpu(monkeypatch)
    run = fit_model(SmallResNet(), TRAIN_BATCHES, export={"backend": "tensorrt", "baseline": True})
    build_time = run.export.engine_path.stat().st_mtime_ns
    run.assert_matches_simulation(make_image_batches(4, 1))
    assert gpu.execution_count and run.export.engine_path.stat().st_mtime_ns == build_time
    engine, baseline = (run.export.report[key] for key in ("engine", "baseline"))
    assert "int8" in engine["stored_bytes"] and "int8" not in baseline["stored_bytes"]
    speedup = baseline["latency_ms"] / engine["latency_ms"]
    assert run.metrics["engine/speedup"] == pytest.approx(speedup)
    assert gpu.capture_count == 2 and gpu.replay_count
    kernel_costs = run.export.report["parts"][0]["kernel_costs"]
    assert 0.5 in [row["time_ms"] for row in kernel_costs if row["modules"] == ["net.stem.0"]]

    gpu.build_failure = "Could not find any implementation for node net.stem.0/Conv_0"
    with pytest.raises(LightningTRTError, match=r"exclude=\['net.stem.0'\]"):
        fit_model(SmallResNet(), TRAIN_BATCHES, export={"backend": "tensorrt"})


@pytest.mark.gpu
@pytest.mark.full_pipeline
def test_engine_on_gpu_returns_cuda_tensors():
    run = fit_model(SmallResNet(), make_image_batches(4, 4, 4, 4), accelerator="cuda", devices=1)
    assert run.assert_matches_simulation(make_image_batches(4, 3, 1))[0].is_cuda


@pytest.mark.reference  # OpenVINO selects its workarounds by comparing with the reference.
@pytest.mark.parametrize("model_class", [SmallResNet, Yolo, UNet, Inception, SEResNet])
def test_openvino_matches_simulation(model_class):
    run = fit_model(model_class(), make_image_batches(*[4] * 20), export={"backend": "openvino"})
    run.assert_matches_simulation(make_image_batches(4, 1), deep=model_class in (Yolo, SEResNet))


@pytest.mark.parametrize("deep", [False, True])
def test_harness_rejects_float_outputs_as_engine_outputs(deep):
    run = calibrate_model(SmallResNet(), TRAIN_BATCHES)
    run_test = run.run_test
    run.run_test = lambda batches, run_on: run_test(batches, run_on.replace("engine", "float"))
    with pytest.raises(AssertionError):
        run.assert_matches_simulation(TEST_BATCHES, deep)


def test_rtx_backend_builds_engine_without_gpu():
    run = fit_model(SmallResNet(), TRAIN_BATCHES, export={"backend": "tensorrt_rtx"})
    assert run.export.engine_path.stat().st_size > 10_000


def test_calibration_cache_has_scale_for_every_activation():
    run = fit_model(SmallResNet(), TRAIN_BATCHES, export={"calibration_cache": True})
    header, *lines = Path("export/model.cache").read_text().splitlines()
    assert re.fullmatch(r"TRT-\d+-EntropyCalibration2", header)
    scales = {
        name: struct.unpack(">f", bytes.fromhex(hex_digits))[0]
        for name, hex_digits in (line.rsplit(": ") for line in lines)
    }
    float_path = Path("export/model.float.onnx")
    graph = ir.load(float_path).graph
    assert scales.keys() == {"x", *(value.name for node in graph for value in node.outputs)}
    assert min(scales.values()) > 0
    assert scales["x"] * 127 == pytest.approx(export_ranges(run.qat)["net.stem.0"])
    assert {node.outputs[0].dtype.name for node in graph} == {"FLOAT"}
    (actual,) = create_session(float_path).run(None, {"x": TEST_BATCHES[0][0].numpy()})
    expected = run.run_test(TEST_BATCHES, "float")
    assert compute_relative_error(torch.from_numpy(actual), expected) < 0.02


def test_moved_export_loads_without_torch(fitted_run):
    ((x,),) = make_image_batches(3)
    (expected,) = fitted_run.run_test([(x,)])
    code = (
        "import sys, numpy, lightning_trt;"
        f"print(lightning_trt.load('moved')(numpy.array({x.tolist()}, 'float32')).sum());"
        "assert 'torch' not in sys.modules"
    )
    original_directory = fitted_run.export.onnx_path.parent
    shutil.move(original_directory, "moved")
    try:
        stdout = subprocess.check_output([sys.executable, "-c", code])
    finally:
        shutil.move("moved", original_directory)
    assert float(stdout) == pytest.approx(float(expected.sum()), rel=1e-4)


@pytest.mark.full_pipeline
@pytest.mark.parametrize("plugins", [None, "libdecode.so"])
def test_plugin_operator_is_exported_only_with_its_library(plugins):
    def forward(self, x):
        y = self.layer(x)
        if torch.onnx.is_in_onnx_export():
            return torch.onnx.ops.symbolic(
                "trt::Decode", [y], dtype=y.dtype, shape=y.shape, version=1
            )
        return y.sigmoid()

    net = Lambda(forward, layer=make_conv_block(3, 4))
    run = fit_model(net, TRAIN_BATCHES, export={"plugins": plugins})
    if plugins:
        assert run.op_counts["Decode"] == 1 and run.manifest.plugins == (plugins,)
    else:
        assert "Decode" in run.manifest.fallback_modules["net"]
