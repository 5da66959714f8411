"""The report of a real run, with real TensorRT-RTX builds."""

import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

from lightning_trt import QATCallback, TRTExportCallback
from tests.models import Yolo


class Detector(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Yolo(32)

    def test_step(self, images):
        self.log("max_output", self.net(images)[0].max())


@pytest.mark.rtx_compile
def test_yolo_report_accounts_for_layers_and_sizes(tmp_path):
    pytest.importorskip("tensorrt_rtx")
    torch.manual_seed(0)
    model = Detector()
    loader = DataLoader(torch.randn(8, 3, 32, 32), batch_size=4)
    qat = QATCallback(sensitivity=False)
    export = TRTExportCallback(tmp_path, backend="onnxruntime")
    trainer_options = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    trainer = pl.Trainer(accelerator="cpu", callbacks=[qat, export], **trainer_options)
    qat.calibrate(trainer, model, loader)
    (logged_metrics,) = trainer.test(model, loader, verbose=False)

    report = export.report
    assert report["metrics"] == {"max_output": logged_metrics["max_output"]}
    convolutions = {
        name for name, module in model.named_modules() if isinstance(module, torch.nn.Conv2d)
    }
    precisions = {row["name"]: row["precision"] for row in report["layers"] if row["weighted"]}
    assert precisions == dict.fromkeys(convolutions, "int8")
    assert [row["name"] for row in report["layers"] if row["lowered"]] == []

    int8_sizes, fp16_sizes = (report[key]["engine_bytes"] for key in ("engine", "baseline"))
    assert 0.5 < int8_sizes["weights"] / fp16_sizes["weights"] < 0.6
    assert report["engine"]["onnx_bytes"]["total"] == export.onnx_path.stat().st_size
    # In a model this small, extra kernel code exceeds the saving in weights. That is no finding.
    assert int8_sizes["rest"] - fp16_sizes["rest"] > fp16_sizes["weights"] - int8_sizes["weights"]
    assert {finding["kind"] for finding in report["findings"]} <= {"far_from_float", "more_traffic"}
