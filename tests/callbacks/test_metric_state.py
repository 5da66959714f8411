"""Compared runs share no state, and each metric has its declared direction."""

import threading

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import TensorDataset
from torchmetrics import Accuracy, HammingDistance

from lightning_trt import QATCallback, TRTExportCallback
from lightning_trt.callbacks.state_copy import copy_state
from tests.callbacks.test_metrics import Classifier, list_quantized_points, make_labelled_loader
from tests.harness import make_trainer


class AccumulatingClassifier(Classifier):
    """Never resets its metrics or its list of correct predictions."""

    def __init__(self):
        super().__init__()
        self.accuracy = Accuracy("multiclass", num_classes=32, average="micro")
        self.distance = HammingDistance("multiclass", num_classes=32, average="micro")
        self.correct_masks = []

    def test_step(self, batch):
        inputs, labels = batch
        logits = self.net(inputs)
        self.correct_masks.append(logits.argmax(1) == labels)
        self.accuracy.update(logits, labels)
        # The names "acc_distance" and "mistakes" suggest the opposite of their true directions.
        self.log("acc_distance", self.distance(logits, labels))
        self.log_dict({"test_gap": logits.mean(), "constant_acc": 0.5})

    def on_test_epoch_end(self):
        self.log("mistakes", self.accuracy.compute().item())
        self.log("listed", torch.cat(self.correct_masks).float().mean())


class BatchCounter(pl.Callback):
    batch_count = 0

    def on_test_batch_end(self, *_):
        self.batch_count += 1


def test_compare_shares_no_state_and_reads_declared_directions():
    model = AccumulatingClassifier()
    counter = BatchCounter()
    qat = QATCallback(sensitivity=False)
    export = TRTExportCallback("export", baseline=False)
    trainer = make_trainer(qat, export, counter, pl.callbacks.EarlyStopping("val/gap", mode="max"))
    loader = make_labelled_loader(model)
    qat.calibrate(trainer, model, loader)
    model.accuracy.reset()
    model.correct_masks.clear()
    counter.batch_count = 0
    metrics = export.compare(trainer, model, loader)
    expected = pytest.approx(1 - metrics["engine"]["acc_distance"])
    assert metrics["engine"]["mistakes"] == expected and metrics["engine"]["listed"] == expected
    assert metrics["float"]["listed"] == 1 > metrics["engine"]["listed"]
    assert len(model.correct_masks) == counter.batch_count == 4
    assert trainer.lightning_module is model
    info = export.report["metric_info"]
    directions = {"mistakes": 1, "acc_distance": -1, "test_gap": 1, "constant_acc": 0, "listed": 0}
    assert {name: fields["direction"] for name, fields in info.items()} == directions
    assert (info["test_gap"]["varies"], info["constant_acc"]["varies"]) == (True, False)
    assert not any(fields["stale"] for fields in info.values())

    trainer.test(model, make_labelled_loader(model), verbose=False)
    stale_names = [name for name, fields in export.report["metric_info"].items() if fields["stale"]]
    assert stale_names == ["mistakes"]


def test_tolerance_search_shares_no_state_between_validations():
    model = AccumulatingClassifier()
    qat = QATCallback(sensitivity=False)
    loader = make_labelled_loader(model)
    qat.calibrate(make_trainer(qat), model, loader, tolerance={"mistakes": 0.04})
    assert list_quantized_points(qat) == ["net.0"] and len(model.correct_masks) == 4
    assert qat._metric_info["mistakes"].direction == 1


def test_state_copy_rebinds_hooks_and_shares_resources():
    class Meter:
        __slots__ = ("total",)

    class Model(pl.LightningModule):
        class_outputs = []  # noqa: RUF012

        def __init__(self):
            super().__init__()
            layer = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))
            self.net = nn.Sequential(torch.compile(layer, backend="eager"), nn.LazyLinear(2))
            self.features = []
            self.lock = threading.Lock()
            self.meter = Meter()
            self.meter.total = torch.zeros(())
            self.dataset = TensorDataset(torch.zeros(2))
            self.net.register_forward_hook(lambda *arguments: self.features.append(arguments[2]))

    model = Model()
    duplicate, _ = copy_state(model, [])
    with torch.compiler.set_stance("force_eager"):
        for _ in range(2):
            duplicate.class_outputs.append(duplicate.net(torch.ones(2)))
            duplicate.meter.total += 1
        assert len(duplicate.features) == 2 and not model.features
        assert not model.class_outputs and model.meter.total == 0
        assert duplicate.lock is model.lock and duplicate.dataset is model.dataset
        assert torch.equal(model.net(torch.ones(2)), duplicate.features[0])
