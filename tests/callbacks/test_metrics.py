"""The user's metrics: comparison with float, tolerances, and logging."""

import csv
import json
import pickle
import sys
from argparse import Namespace
from pathlib import Path
from unittest import mock

import pytest
import pytorch_lightning as pl
import torch
from omegaconf import OmegaConf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_trt import LightningTRTError, QATCallback, TRTExportCallback, quantize
from tests.harness import export_ranges, make_trainer


class Classifier(pl.LightningModule):
    """The class weights are so similar that quantizing the last layer changes predictions."""

    def __init__(self, width=32):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(32, width), nn.ReLU(), nn.Linear(width, 32))
        with torch.no_grad():
            self.net[2].weight.copy_(self.net[2].weight[:1] + 0.002 * torch.randn(32, width))
            self.net[2].bias.zero_()

    def test_step(self, batch):
        self.log("acc", (self.net(batch[0]).argmax(1) == batch[1]).float().mean())

    def predict_step(self, batch):
        return self.net(batch[0])


def make_labelled_loader(model):
    """Return a loader on which the float `model` has an accuracy of 1."""
    inputs = torch.randn(256, 32)
    return DataLoader(TensorDataset(inputs, model.net(inputs).argmax(1)), 64)


@pytest.fixture
def model():
    return Classifier()


@pytest.fixture
def loader(model):
    return make_labelled_loader(model)


def make_callbacks_and_trainer(**trainer_options):
    qat = QATCallback(sensitivity=False)
    export = TRTExportCallback("export", baseline=False, stages=["test", "predict"])
    return qat, export, make_trainer(qat, export, **trainer_options)


def list_quantized_points(qat):
    return [point.name for point in qat.controller.run_state.state.active_points]


def save_float_checkpoint(model, path):
    torch.save(
        {"state_dict": model.state_dict(), "pytorch-lightning_version": pl.__version__}, path
    )


def test_compare_reports_and_logs_float_and_engine_metrics(model, loader, capsys):
    logger = pl.loggers.CSVLogger("logs")
    qat, export, trainer = make_callbacks_and_trainer(logger=logger)
    qat.calibrate(trainer, model, loader)
    assert not Path(logger.log_dir, "metrics.csv").exists()
    metrics = export.compare(trainer, model, loader)
    assert metrics["float"] == {"acc": 1.0} and metrics["engine"]["acc"] < 0.95
    report = export.report
    assert (report["float_metrics"], report["metrics"]) == (metrics["float"], metrics["engine"])
    assert report["findings"][0]["kind"] == "far_from_float"
    assert report["closeness"]["float"]["agreement"] == metrics["engine"]["acc"]
    assert "Do not ship yet" in capsys.readouterr().out
    with Path(logger.log_dir, "metrics.csv").open() as file:
        float_row, engine_row = csv.DictReader(file)
    assert (float_row["float/acc"], float_row["acc"], engine_row["float/acc"]) == ("1.0", "", "")
    assert float(engine_row["acc"]) == metrics["engine"]["acc"]

    with pytest.raises(LightningTRTError, match=r"`acc` goes from 1 in float to 0\..*calibrate"):
        export.compare(trainer, model, loader, tolerance={"acc": 0.02})
    with pytest.raises(LightningTRTError, match=r"logged \['acc'\]"):
        export.compare(trainer, model, loader, tolerance={"accuracy": 0.02})
    report = export.report
    trainer.predict(model, loader)
    assert export.report == report and capsys.readouterr().out.count("Findings") == 1
    assert "log_metrics" not in vars(logger) and export.run_on == "engine"


def test_metric_with_engine_inside_its_name_is_reported(loader):
    class Ranker(Classifier):
        def test_step(self, batch):
            self.log("search_engine/acc", self.net(batch[0]).mean())

    export = TRTExportCallback("export", baseline=False)
    metrics = export.compare(make_trainer(export), Ranker(), loader)
    assert list(metrics["engine"]) == list(export.report["metrics"]) == ["search_engine/acc"]


def test_later_test_keeps_comparison_and_origin_of_export(model, loader):
    qat, export, trainer = make_callbacks_and_trainer()
    save_float_checkpoint(model, "float.ckpt")
    qat.calibrate(trainer, model, loader, ckpt_path="float.ckpt")
    with pytest.raises(LightningTRTError, match="goes from 1"):
        export.compare(trainer, model, loader, ckpt_path="float.ckpt", tolerance=0.02)
    trainer.test(model, loader, verbose=False)
    report = export.report
    assert (report["float_metrics"], report["tolerance"]) == ({"acc": 1.0}, 0.02)
    other_dataset = TensorDataset(torch.randn(64, 32), torch.full((64,), -1))
    trainer.test(model, DataLoader(other_dataset, 64), verbose=False)
    assert not export.report["float_metrics"]
    assert export.report["origin"]["checkpoint"] == "float.ckpt"


def test_tolerance_names_metric_of_one_validation_loader(loader):
    class TwoLoaderClassifier(Classifier):
        def validation_step(self, batch, batch_idx, dataloader_idx):
            self.test_step(batch)

        def train_dataloader(self):
            return loader

        def val_dataloader(self):
            return [loader, loader]

    qat, _, trainer = make_callbacks_and_trainer()
    qat.calibrate(trainer, TwoLoaderClassifier(), tolerance={"acc/dataloader_idx_1": 1})
    assert list_quantized_points(qat) == ["net.0", "net.2"]
    with pytest.raises(LightningTRTError, match=r"logged \['acc/dataloader_idx_0'"):
        qat.calibrate(trainer, TwoLoaderClassifier(), tolerance={"accuracy": 1})


def test_calibration_error_names_loader_and_step(model):
    model.train_dataloader = lambda: DataLoader(TensorDataset(torch.randn(4, 2)))
    qat, _, trainer = make_callbacks_and_trainer()
    with pytest.raises(LightningTRTError, match=r"training loader's.*test_step.*`dataloaders=`"):
        qat.calibrate(trainer, model)


def test_checkpoint_with_objects_loads_with_suggested_safe_globals(model, loader):
    torch.save({"state_dict": model.state_dict(), "config": Namespace()}, "objects.ckpt")
    qat, _, trainer = make_callbacks_and_trainer()
    with pytest.raises(LightningTRTError, match=r"argparse\.Namespace.*add_safe_globals"):
        qat.calibrate(trainer, model, loader, ckpt_path="objects.ckpt")
    with torch.serialization.safe_globals([Namespace]):
        qat.calibrate(trainer, model, loader, ckpt_path="objects.ckpt")
    assert list_quantized_points(qat) == ["net.0", "net.2"]


def test_report_shows_constant_argument(capsys):
    class FlaggedLinear(nn.Linear):
        def forward(self, x, probs=True):
            return super().forward(x).softmax(1) if probs else super().forward(x)

    quantize(FlaggedLinear(32, 32), [(torch.randn(8, 32), False)], "export", baseline=False)
    assert "always with probs=False" in capsys.readouterr().out
    assert "<code>probs=False</code>" in Path("export/report.html").read_text()


@pytest.mark.rtx_compile  # Some findings come from the compiled plan.
def test_calibration_tolerance_moves_sensitive_layer_to_float(model, loader, capsys):
    qat, export, trainer = make_callbacks_and_trainer()
    qat.calibrate(trainer, model, loader, tolerance={"acc": 0.04})
    assert "holds with net.2 in float, and 50.0%" in capsys.readouterr().out
    export.compare(trainer, model, loader, tolerance=0.06)
    assert export.report["verdict"]["status"] == "ship" and not export.report["findings"]
    assert [row["planned"] for row in export.report["layers"]] == ["int8", "float"]

    qat.calibrate(trainer, model, loader, tolerance=0.9)
    assert list_quantized_points(qat) == ["net.0", "net.2"]
    with pytest.raises(LightningTRTError, match=r"logged \['acc'\]"):
        qat.calibrate(trainer, model, loader, tolerance={"val_acc": 0.1})
    with pytest.raises(LightningTRTError, match=r"Only the float model.*`acc` goes from 1 in"):
        qat.calibrate(trainer, model, loader, tolerance=0)
    assert list_quantized_points(qat) == ["net.0"]


def test_tolerance_uses_validation_data_and_logs_nothing(loader):
    batch_sizes = []

    class ValidatedClassifier(Classifier):
        def validation_step(self, batch):
            batch_sizes.append(len(batch[0]))
            self.log("val_loss", self.net(batch[0]).square().mean())

    logger = pl.loggers.CSVLogger("logs")
    datamodule = pl.LightningDataModule.from_datasets(*[loader.dataset] * 2, batch_size=128)
    datamodule.val_dataloader = lambda: DataLoader(loader.dataset, 256)
    qat, _, trainer = make_callbacks_and_trainer(logger=logger)
    qat.calibrate(trainer, ValidatedClassifier(), datamodule=datamodule, tolerance={"val_loss": 1})
    assert batch_sizes == [256, 128, 128, 256]
    assert not Path(logger.log_dir, "metrics.csv").exists()


def test_compare_and_calibrate_reject_invalid_arguments(model, loader):
    qat, export, trainer = make_callbacks_and_trainer()
    for tolerance in ({}, {"acc": -1}, "acc", {"acc": float("nan")}, True):
        with pytest.raises(ValueError, match="`tolerance` is"):
            export.compare(trainer, model, loader, tolerance=tolerance)
    with pytest.raises(TypeError, match="more than once"):
        export.compare(trainer, model, iter(loader))
    with pytest.raises(LightningTRTError, match="Add this TRTExportCallback"):
        export.compare(make_trainer(qat), model, loader)
    with pytest.raises(TypeError, match=r"lightning_trt\.quantize"):
        qat.calibrate(trainer, model.net, loader)


def test_ranges_survive_test_of_calibrated_float_checkpoint(model, loader):
    save_float_checkpoint(model, "float.ckpt")
    save_float_checkpoint(Classifier(), "other.ckpt")
    qat, export, trainer = make_callbacks_and_trainer()
    restored_model = Classifier()
    qat.calibrate(trainer, restored_model, loader, ckpt_path="float.ckpt")
    assert restored_model.net[0].weight.equal(model.net[0].weight)
    calibrated_ranges = export_ranges(qat)
    metrics = export.compare(trainer, Classifier(), loader, ckpt_path="float.ckpt")
    assert metrics["float"]["acc"] == 1 and export_ranges(qat) == calibrated_ranges
    origin = export.report["origin"]
    assert (origin["model"], origin["checkpoint"]) == ("Classifier", "float.ckpt")
    with pytest.raises(LightningTRTError, match="no ranges yet"):
        trainer.test(restored_model, loader, ckpt_path="other.ckpt")


def test_loggers_receive_settings_report_and_export_directory(model, loader, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setitem(sys.modules, "wandb", wandb := mock.Mock())
    tensorboard_logger = pl.loggers.TensorBoardLogger("tensorboard")
    mlflow_logger = pl.loggers.MLFlowLogger(tracking_uri=Path("mlflow").absolute().as_uri())
    wandb_logger = mock.MagicMock(pl.loggers.WandbLogger)
    loggers = [tensorboard_logger, mlflow_logger, wandb_logger]
    qat, export, trainer = make_callbacks_and_trainer(logger=loggers)
    qat.calibrate(trainer, model, loader)
    export.compare(trainer, model, loader)
    directory = export.onnx_path.parent

    events = EventAccumulator(tensorboard_logger.log_dir).Reload()

    def read_text_summary(name):
        (event,) = events.Tensors(f"lightning_trt/{name}/text_summary")
        return event.tensor_proto.string_val[0].decode().strip()

    assert json.loads(read_text_summary("QATCallback"))["sensitivity"] is False
    assert read_text_summary("export") == str(directory)
    assert read_text_summary("report").startswith("Do not ship yet")
    assert [event.value for event in events.Scalars("float/acc")] == [1]
    assert Path(tensorboard_logger.log_dir, "hparams.yaml").read_text() == "width: 32\n"

    mlflow_run = mlflow_logger.experiment.get_run(mlflow_logger.run_id).data
    assert mlflow_run.params["lightning_trt/TRTExportCallback/float_dtype"] == "float16"
    assert mlflow_run.tags["lightning_trt/export"] == str(directory)
    assert mlflow_run.metrics["float/acc"] == 1
    (report_artifact,) = Path("mlflow").glob("**/lightning_trt/report.json")
    assert json.loads(report_artifact.read_text()) == export.report

    wandb_run = wandb_logger.experiment
    (settings,), _ = wandb_run.config.update.call_args_list[0]
    assert settings["lightning_trt/QATCallback/sensitivity"] is False
    assert wandb_run.summary.update.call_args[0][0]["lightning_trt/export"] == str(directory)
    assert wandb.Html.call_args[0][0] == (directory / "report.html").read_text("utf-8")

    wandb_run.summary.update.side_effect = ConnectionError("unreachable")
    (directory / "report.json").unlink()
    trainer.test(model, loader, verbose=False)
    assert export.report["tested"]


def test_omegaconf_arguments_are_converted_and_pickle_excludes_model(model, loader):
    shapes = {"input": {"min": [1, 32], "opt": [8, 32], "max": [64, 32]}}
    options = {"shapes": shapes, "build": {"workspace": "1GiB"}, "outputs": ["output"]}
    export = TRTExportCallback("export", baseline=False, **OmegaConf.create(options))
    qat = QATCallback(**OmegaConf.create({"exclude": ["net.2"], "module": ["net"]}))
    trainer = make_trainer(qat, export)
    qat.calibrate(trainer, model, loader)
    export.compare(trainer, model, loader, tolerance=OmegaConf.create({"acc": 0.2}))
    assert export.report["settings"]["exclude"] == ["net.2"]
    (partition,) = export.report["parts"]
    (input_spec,) = partition["takes"]
    assert (input_spec["min"], input_spec["max"]) == ([1, 32], [64, 32])
    assert partition["gives"][0]["shape"] == [input_spec["dims"][0], 32]
    pickled = pickle.dumps([qat, export])
    assert not any(name in pickled for name in (b"omegaconf", b"Classifier", b"Trainer"))
    assert export_ranges(pickle.loads(pickled)[0]) == export_ranges(qat)
