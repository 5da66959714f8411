"""Measure the host overhead of QAT on the GPU code path, executed on the CPU.

    python -m benchmarks.host_cost [--modelopt]

The models are so small that overhead dominates a step, and the fused quantizers are compiled for
the CPU. A launch is a computing operator or a compiled kernel.
"""

import argparse
from collections import Counter
from itertools import pairwise
from unittest import mock

import pytorch_lightning as pl
import timm
import torch
import torchvision
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.common import print_header, print_row, suppress_stdout
from benchmarks.trainers import Classifier, make_loader, make_trainer
from benchmarks.training_cost import CALIBRATION_BATCHES, time_variants
from lightning_trt import QATCallback
from lightning_trt.calibration.schedule import UPDATE_INTERVAL_BATCHES
from lightning_trt.quant import fusion, weight_batch

CHANNEL_COUNT = 16
IMAGE_SHAPE = 3, 4, 4


def make_narrow_resnet50():
    net = torchvision.models.resnet50()
    for parent in list(net.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Conv2d):
                sizes = min(child.in_channels, CHANNEL_COUNT), CHANNEL_COUNT, child.kernel_size
                setattr(parent, name, nn.Conv2d(*sizes, padding=child.padding, bias=False))
            elif isinstance(child, nn.BatchNorm2d):
                setattr(parent, name, nn.BatchNorm2d(CHANNEL_COUNT))
    net.fc = nn.Linear(CHANNEL_COUNT, 100)
    return net


def make_narrow_vit():
    sizes = {"img_size": 4, "patch_size": 4, "embed_dim": CHANNEL_COUNT, "num_heads": 2}
    return timm.create_model("vit_base_patch16_224", num_classes=100, **sizes)


class LaunchCounter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()
        self.is_in_kernel = False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        is_view = op.is_view or "unsafe_view" in op.name()
        if not (is_view or op.namespace == "profiler" or "empty" in op.name() or self.is_in_kernel):
            self.counts[op.name()] += 1
        return op(*args, **kwargs or {})

    def run_kernel(self, function, *operands):
        """Run `function` and count its GPU kernels: three for the batched weights, else one."""
        self.counts[function.__name__] += 3 if function.__module__ == weight_batch.__name__ else 1
        with mock.patch.object(self, "is_in_kernel", True):
            return function(*operands)


def count_launches(make_model, *callbacks):
    """Return the launch count of each training step."""
    counter = LaunchCounter()
    totals = []
    recorder = pl.callbacks.LambdaCallback(
        on_train_batch_start=lambda *_: totals.append(counter.counts.total())
    )
    batch = torch.randn(2, *IMAGE_SHAPE), torch.zeros(2).long()
    loader = make_loader([batch] * (CALIBRATION_BATCHES + UPDATE_INTERVAL_BATCHES + 1))
    with counter, mock.patch.object(fusion, "run_compiled", counter.run_kernel):
        make_trainer(recorder, *callbacks).fit(Classifier(make_model(), 1e-6), loader)
    return [after - before for before, after in pairwise(totals)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--modelopt", action="store_true", help="also run nvidia-modelopt")
    use_modelopt = parser.parse_args().modelopt
    fusion.FUSING_DEVICES.add("cpu")
    extra_columns = ["ModelOpt", "Our overhead / ModelOpt's"] if use_modelopt else []
    print_header("Model", "Launches added", "When observing", "Float step", "Ours", *extra_columns)
    for name, make_model in {"ResNet-50": make_narrow_resnet50, "ViT-B": make_narrow_vit}.items():
        with suppress_stdout():
            float_count = count_launches(make_model)[-1]
            qat = QATCallback(calibration_batches=CALIBRATION_BATCHES)
            *_, steady_count, observing_count = count_launches(make_model, qat)
            baseline, timers = time_variants(make_model, (2, *IMAGE_SHAPE), 8, use_modelopt)
        qat_ratio = timers["Ranges moving"].step_seconds / baseline.step_seconds
        cells = [f"{baseline.step_seconds * 1e3:.1f} ms", f"{qat_ratio:.2f}×"]
        if use_modelopt:
            modelopt_ratio = timers["ModelOpt"].step_seconds / baseline.step_seconds
            cells += [f"{modelopt_ratio:.2f}×", f"{(qat_ratio - 1) / (modelopt_ratio - 1):.2f}"]
        print_row(name, steady_count - float_count, observing_count - float_count, *cells)
