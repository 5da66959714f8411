"""Write samples of the current file formats: `python -m tests.stored.write DIRECTORY`."""

import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

import lightning_trt
from lightning_trt import QATCallback, TRTExportCallback
from tests.harness import Task, make_image_batches, make_loader, make_trainer
from tests.models import ResidualBlock, make_conv_block

BATCHES = make_image_batches(4, 4, 4, 4, shape=(3, 8, 8))
MIXED_BATCHES = make_image_batches(*[8] * 4, shape=(64, 128))
FORMATS = {"net.0": "int4-weights", "net.1": "fp8"}


def make_task():
    """Return a task with a skip connection, and a depthwise layer that needs smoothing."""
    torch.manual_seed(0)
    uneven_layers = nn.Conv2d(4, 4, 1), nn.ELU(), nn.Conv2d(4, 4, 3, groups=4, bias=False)
    with torch.no_grad():
        uneven_layers[0].weight[0] *= 50
        uneven_layers[2].weight[0] /= 50
    return Task(nn.Sequential(make_conv_block(3, 4), ResidualBlock(4), *uneven_layers), lr=1e-6)


def make_mixed_task():
    """Return a task for `FORMATS`. One channel of the last layer's input has an offset of 100."""
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(128, 16), nn.Linear(16, 16), nn.Linear(16, 16))
    with torch.no_grad():
        net[1].bias[0] = 100
    return Task(net)


def write_mixed_samples(directory):
    task = make_mixed_task()
    qat = QATCallback(formats=FORMATS | {"net.2": "int8"}, sensitivity=False)
    export = TRTExportCallback(directory / "export", "onnxruntime", baseline=False)
    trainer = make_trainer(qat, export)
    qat.calibrate(trainer, task, make_loader(MIXED_BATCHES))
    trainer.test(task, make_loader(MIXED_BATCHES[:1]), verbose=False)
    trainer.save_checkpoint(directory / "calibrated.ckpt", weights_only=True)
    qat.save_ranges(directory / "ranges.json")
    np.save(directory / "result.npy", task.results[-1][:1])
    (directory / "export/report.html").unlink()


def write_samples(directory):
    write_mixed_samples(directory / "mixed")
    task = make_task()
    qat = QATCallback()
    export = TRTExportCallback(directory / "export", "onnxruntime", baseline=False)
    trainer = make_trainer(qat, export, max_epochs=2)
    trainer.fit(task, make_loader(BATCHES))
    trainer.save_checkpoint(directory / "trained.ckpt")
    qat.save_ranges(directory / "ranges.json")
    np.save(directory / "result.npy", lightning_trt.load(directory / "export")(BATCHES[0][0]))
    (directory / "export/report.html").unlink()


if __name__ == "__main__":
    write_samples(Path(sys.argv[1]))
