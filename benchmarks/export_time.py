"""Measure the time from the end of training to a tested engine, by model depth and width.

python -m benchmarks.export_time
"""

import tempfile
import time

import pytorch_lightning as pl
import torch
from torchvision.models.resnet import BasicBlock, ResNet, resnet18, wide_resnet101_2

from benchmarks.common import print_header, print_row, suppress_stdout
from benchmarks.trainers import Classifier, make_loader, make_trainer
from lightning_trt import QATCallback, TRTExportCallback

MODELS = {
    "ResNet-18": resnet18,
    "Ten times the layers": lambda: ResNet(BasicBlock, [48, 48, 2, 2], zero_init_residual=True),
    "Ten times the weights": lambda: wide_resnet101_2(zero_init_residual=True),
}


def measure_seconds(net):
    """Return the durations of the export and of the engine test."""
    times = []
    timer = pl.callbacks.LambdaCallback(on_train_end=lambda *_: times.append(time.perf_counter()))
    task = Classifier(net)
    loader = make_loader([(torch.randn(4, 3, 64, 64), torch.arange(4))] * 3)
    with tempfile.TemporaryDirectory() as directory, suppress_stdout():
        export = TRTExportCallback(directory)
        trainer = make_trainer(timer, QATCallback(), export, default_root_dir=directory)
        trainer.fit(task, loader)
        times.append(time.perf_counter())
        trainer.test(task, loader, verbose=False)
    return times[1] - times[0], time.perf_counter() - times[1]


if __name__ == "__main__":
    print_header("Model", "Layers", "Weights", "Export", "Test", "Both, against ResNet-18")
    baseline_seconds = None
    for name, make_model in MODELS.items():
        net = make_model()
        layer_count = sum(isinstance(m, torch.nn.Conv2d | torch.nn.Linear) for m in net.modules())
        weight_count = sum(parameter.numel() for parameter in net.parameters())
        export_seconds, test_seconds = measure_seconds(net)
        baseline_seconds = baseline_seconds or export_seconds + test_seconds
        ratio = (export_seconds + test_seconds) / baseline_seconds
        time_cells = f"{export_seconds:.1f} s", f"{test_seconds:.1f} s", f"{ratio:.1f}×"
        print_row(name, layer_count, f"{weight_count / 1e6:.0f} M", *time_cells)
