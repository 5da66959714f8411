"""Files that a release wrote open in every later release. The samples are never rewritten."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import lightning_trt
from lightning_trt import LightningTRTError, QATCallback, TRTExportCallback
from lightning_trt.artifact import targets
from lightning_trt.artifact.export_store import read_manifest
from lightning_trt.artifact.manifest import FORMAT
from lightning_trt.cli import main
from tests.export.test_formats import set_compute_capability
from tests.harness import compute_relative_error, export_ranges, make_loader, make_trainer
from tests.stored import fp8_fallback, manifest_3
from tests.stored.write import BATCHES, FORMATS, MIXED_BATCHES, make_mixed_task, make_task

SAMPLES = Path(__file__).parent
SM_10_ERROR = "FP8 needs a GPU of compute capability 10.0 or later, and this is 8.9"


def copy_sample(directory):
    return Path(shutil.copytree(directory, "stored"))


@pytest.fixture(params=sorted(SAMPLES.glob("format-*")), ids=lambda path: path.name)
def sample_directory(request):
    return copy_sample(request.param)


@pytest.fixture
def fallback_directory():
    return copy_sample(SAMPLES / "format-2/fp8-fallback")


def read_stored_ranges(directory):
    return json.loads((directory / "ranges.json").read_text())["ranges"]


def read_stored_output(directory):
    return torch.from_numpy(np.load(directory / "result.npy"))


def assert_matches_stored_output(output, directory):
    # Format 1's output was computed without FP16 rounding, which changes a few quantized values.
    assert compute_relative_error(output, read_stored_output(directory)) < 0.005


def test_stored_export_runs_and_builds(sample_directory):
    export_directory = sample_directory / "export"
    output = lightning_trt.load(export_directory, "onnxruntime")(*BATCHES[0])
    assert_matches_stored_output(output, sample_directory)
    assert main(["build", str(export_directory), "--backend", "tensorrt_rtx"]) == 0
    manifest = read_manifest(export_directory)
    assert manifest.format == FORMAT and manifest.partitions[0].signature is None


def test_manifest_3_keeps_defaults_and_index_checks():
    directory = SAMPLES / "manifest-3"
    loaded = lightning_trt.load(directory / "export", "onnxruntime")
    assert_matches_stored_output(loaded(manifest_3.IDS, 1.0, True), directory)
    with pytest.raises(LightningTRTError, match="returns_logits is omitted"):
        loaded(manifest_3.IDS)
    with pytest.raises(LightningTRTError, match="holds the index -1"):
        loaded(manifest_3.IDS - 1, returns_logits=True)


def test_stored_checkpoint_exports_same_model(sample_directory):
    qat = QATCallback()
    export = TRTExportCallback("export", "onnxruntime")
    export.export(make_trainer(qat, export), make_task(), sample_directory / "trained.ckpt")
    assert export_ranges(qat) == read_stored_ranges(sample_directory)
    output = lightning_trt.load("export", "onnxruntime")(*BATCHES[0])
    assert_matches_stored_output(output, sample_directory)


def test_stored_checkpoint_resumes(sample_directory):
    qat = QATCallback()
    trainer = make_trainer(qat, max_epochs=3)
    trainer.fit(make_task(), make_loader(BATCHES), ckpt_path=sample_directory / "trained.ckpt")
    assert trainer.global_step == 12
    expected_scales = read_stored_ranges(sample_directory)["net.4"]["factors"]
    assert export_ranges(qat)["net.4"]["factors"] == expected_scales


def test_stored_ranges_file_gives_same_model(sample_directory):
    task = make_task()
    task.load_state_dict(torch.load(sample_directory / "trained.ckpt")["state_dict"])
    qat = QATCallback(ranges=sample_directory / "ranges.json")
    export = TRTExportCallback("export", "onnxruntime", baseline=False)
    make_trainer(qat, export).test(task, make_loader(BATCHES[:1]), verbose=False)
    assert_matches_stored_output(task.results[0], sample_directory)


@pytest.mark.parametrize("source", ["export", "calibrated.ckpt", "ranges.json"])
@pytest.mark.parametrize(
    "sample", sorted(SAMPLES.glob("format-*/mixed")), ids=lambda path: path.parent.name
)
def test_stored_mixed_formats_and_transforms_give_same_model(sample, source):
    directory = copy_sample(sample)
    task = make_mixed_task()
    task.load_state_dict(torch.load(directory / "calibrated.ckpt")["state_dict"])
    export = TRTExportCallback("export", "onnxruntime", example_input=MIXED_BATCHES[0])
    if source == "export":
        shutil.move(directory / source, "export")
    elif source == "ranges.json":
        export.export(make_trainer(QATCallback(ranges=directory / source), export), task)
    else:
        export.export(make_trainer(QATCallback(formats=FORMATS), export), task, directory / source)
    actual = lightning_trt.load("export", "onnxruntime")(MIXED_BATCHES[0][0][:1])
    expected = read_stored_output(directory)
    # The stored output is 2.5% from its simulation, since its graph holds the offset 100 in FP16.
    # A new export folds that offset away.
    tolerance = 0.02 if source == "export" else 0.03
    assert (actual - expected).norm() < tolerance * (expected - expected.mean(1)).norm()


@pytest.mark.parametrize("sample_name", ["mixed", "fp8-fallback"])
def test_old_manifest_gains_int8_with_fp8_requirement(sample_name, monkeypatch, capsys):
    shutil.copytree(SAMPLES / "format-2" / sample_name / "export", "export")
    manifest_path = Path("export/manifest.json")
    original_text = manifest_path.read_text()
    assert "int8+fp8" not in original_text
    requirements = read_manifest("export").partitions[0].requirements
    assert requirements[:2] == (targets.INT8_WITH_FP8, targets.FP8)
    set_compute_capability(monkeypatch, "8.9")
    assert main(["build", "export", "--backend", "tensorrt_rtx"]) == 1
    assert SM_10_ERROR in " ".join(capsys.readouterr().err.split())
    assert manifest_path.read_text() == original_text
    set_compute_capability(monkeypatch, "12.0")
    assert main(["build", "export", "--backend", "tensorrt_rtx"]) == 0
    assert "int8+fp8" in manifest_path.read_text()


def test_old_fp8_manifest_opens_without_onnx_file(fallback_directory):
    (fallback_directory / "export/model.onnx").unlink()
    assert read_manifest(fallback_directory / "export").partitions[0].requirements == (targets.FP8,)


@pytest.mark.parametrize("formats", ["int8", "fp8"])
@pytest.mark.parametrize("source", ["trained.ckpt", "ranges.json"])
def test_old_fp8_run_keeps_int8_layers(fallback_directory, source, formats):
    task = fp8_fallback.make_task()
    task.load_state_dict(torch.load(fallback_directory / "trained.ckpt")["state_dict"])
    path = fallback_directory / source
    is_ranges_file = source == "ranges.json"
    qat = QATCallback(formats=formats, ranges=path if is_ranges_file else None)
    export = TRTExportCallback("export", "onnxruntime", example_input=fp8_fallback.BATCHES[0])
    export.export(make_trainer(qat, export), task, None if is_ranges_file else path)
    assert export_ranges(qat) == read_stored_ranges(fallback_directory)
    assert targets.INT8_WITH_FP8 in read_manifest("export").partitions[0].requirements
    output = lightning_trt.load("export", "onnxruntime")(*fp8_fallback.BATCHES[0])
    assert_matches_stored_output(output, fallback_directory)


@pytest.mark.parametrize("source", ["trained.ckpt", "ranges.json"])
def test_old_fp8_run_trains_only_on_sm_10(fallback_directory, source, monkeypatch):
    task = fp8_fallback.make_task()
    path = fallback_directory / source
    is_ranges_file = source == "ranges.json"

    def fit_task():
        qat = QATCallback(formats="fp8", ranges=path if is_ranges_file else None)
        export = TRTExportCallback("export", "tensorrt_rtx", baseline=False)
        trainer = make_trainer(qat, export, max_epochs=2)
        loader = make_loader(fp8_fallback.BATCHES)
        trainer.fit(task, loader, ckpt_path=None if is_ranges_file else path)

    set_compute_capability(monkeypatch, "8.9")
    with pytest.raises(LightningTRTError, match=SM_10_ERROR):
        fit_task()
    assert task.global_step == (0 if is_ranges_file else 4)
    set_compute_capability(monkeypatch, "10.0")
    fit_task()
    assert task.global_step == 8
