"""Compare the output error of calibration, distillation and QAT on pretrained models.

    python -m benchmarks.qat_error IMAGES SST2 NAME ... [--methods METHOD ...] [--formats int8]
        [--steps 300] [--batch-size 16] [--lr 3e-6]

IMAGES, SST2 and NAME are as in `benchmarks.accuracy`, for image classifiers and text models. Every
method calibrates on the same 8 batches. QAT is a default `fit` in eval mode whose loss is the
squared error to a frozen float copy. ModelOpt calibrates its first configuration for the format,
and then trains with the same steps and loss.

A cell is the squared error of the output in percent of its variance, on samples that no method
saw. In parentheses are the quantized fraction of the multiply-accumulates and the CPU time.
lightning_trt is evaluated on the exported file, and ModelOpt on its simulated model.
"""

import argparse
import copy
import itertools
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch
from torchvision.transforms import v2

from benchmarks.accuracy import FORMATS, OutputCollector
from benchmarks.common import print_header, print_row, suppress_stdout
from benchmarks.pretrained import MODELS, Datasets
from benchmarks.trainers import make_loader, make_trainer

METHODS = "calibration", "distillation", "qat", "modelopt"
BATCH_SIZE = 16
CALIBRATION_BATCH_COUNT = 8
TEST_BATCH_COUNT = 16


class TrainingDatasets(Datasets):
    """Returns all training samples as the calibration set: half of the images, or `train.tsv`."""

    def load_images(self, mean, std):
        subsets = super().load_images(mean, std, batch_size=1)
        samples = sorted(itertools.chain(*subsets), key=lambda sample: sample[1])
        images = torch.cat([inputs[0] for inputs, _ in samples])
        # In file order, a batch would hold neighbouring classes.
        images = images[torch.randperm(len(images), generator=torch.Generator().manual_seed(0))]
        batches = [((batch,), torch.zeros(len(batch))) for batch in images.split(BATCH_SIZE)]
        return batches[::2], batches[1::2]

    def load_sentences(self, calibration_count=None, test_count=None):
        return super().load_sentences(1 << 20, test_count)


class TrainingBatches(torch.utils.data.Dataset):
    """`step_count` batches that cycle through `batches`. Repeated images are augmented.

    Those after the calibration batches are truncated to `batch_size`.
    """

    def __init__(self, batches, step_count, batch_size):
        self.batch_size = batch_size
        self.batches = batches
        self.step_count = step_count
        self.augment = v2.Compose([v2.RandomResizedCrop(224, (0.4, 1)), v2.RandomHorizontalFlip()])

    def __len__(self):
        return self.step_count

    def __getitem__(self, index):
        inputs, labels = self.batches[index % len(self.batches)]
        if index >= CALIBRATION_BATCH_COUNT:
            inputs, labels = tuple(x[: self.batch_size] for x in inputs), labels[: self.batch_size]
        if inputs[0].ndim == 4 and index >= len(self.batches):
            inputs = (torch.stack([self.augment(image) for image in inputs[0]]),)
        return inputs, labels


class Student(OutputCollector):
    def __init__(self, net, teacher, learning_rate):
        super().__init__(net)
        self.teacher = [teacher]  # In a list, so that it is no submodule.
        self.learning_rate = learning_rate

    def training_step(self, batch):
        with torch.no_grad():
            expected = self.teacher[0](*batch[0])
        return (self.net(*batch[0]) - expected).square().mean() / expected.var()

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.learning_rate, fused=True)
        step_count = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, self.learning_rate, step_count, pct_start=0.1
        )
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def run_lightning_trt(task, method, training_loader, arguments):
    """Return the test outputs of the exported file, and its quantized fraction of the MACs."""
    from lightning_trt import QATCallback, TRTExportCallback

    model = Student(copy.deepcopy(task.net), task.net, arguments.lr)
    with tempfile.TemporaryDirectory() as directory:
        qat = QATCallback(
            "net", formats=arguments.formats, calibration_batches=CALIBRATION_BATCH_COUNT
        )
        export = TRTExportCallback(directory, baseline=False)
        trainer = make_trainer(qat, export)
        if method == "qat":
            trainer.fit(model, training_loader)
        else:
            step_count = arguments.steps if method == "distillation" else 0
            qat.calibrate(trainer, model, training_loader, distillation_steps=step_count)
        model.outputs.clear()
        trainer.test(model, make_loader(task.test_batches), verbose=False)
        layers = export.report["layers"]
    quantized_macs = sum(layer["macs"] for layer in layers if layer["planned"] in FORMATS)
    return torch.cat(model.outputs), quantized_macs / sum(layer["macs"] for layer in layers)


def run_modelopt(task, method, training_loader, arguments):
    from benchmarks import peer

    model = Student(peer.copy_with_untied_weights(task.net), task.net, arguments.lr)
    calibration_batches = task.calibration_batches[:CALIBRATION_BATCH_COUNT]
    apply_setting = next(iter(peer.SETTINGS[arguments.formats].values()))
    apply_setting(model.net, replace(task, calibration_batches=calibration_batches))
    make_trainer().fit(model, training_loader)
    fraction = peer.compute_mac_fraction(model.net, task, peer.is_quantized)
    return task.compute_outputs(model.net), fraction


def compute_cell(task, method, arguments):
    torch.manual_seed(0)
    batches = TrainingBatches(task.calibration_batches, arguments.steps, arguments.batch_size)
    training_loader = make_loader(batches)
    run_method = run_modelopt if method == "modelopt" else run_lightning_trt
    start_time = time.process_time()
    with suppress_stdout():
        actual, fraction = run_method(task, method, training_loader, arguments)
    seconds = time.process_time() - start_time
    expected = task.float_outputs
    error = (actual - expected).square().sum() / (expected - expected.mean(0)).square().sum()
    return f"{100 * error:.3g} ({fraction:.1%}, {seconds:.0f} s)"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("sst2", type=Path)
    parser.add_argument("names", nargs="+", choices=MODELS, metavar="name")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS[:3])
    parser.add_argument("--formats", choices=FORMATS, default="int8")
    parser.add_argument("--steps", type=int, default=300, help="the number of training steps")
    parser.add_argument("--batch-size", type=int, default=BATCH_SIZE, help="the most in a step")
    parser.add_argument("--lr", type=float, default=3e-6, help="the peak learning rate of QAT")
    arguments = parser.parse_args()
    print_header("Model", *arguments.methods)
    for name in arguments.names:
        task = MODELS[name](
            TrainingDatasets(arguments.images, arguments.sst2, sequence_count=1 << 20)
        )
        task = replace(task, test_batches=task.test_batches[:TEST_BATCH_COUNT])
        print_row(name, *(compute_cell(task, method, arguments) for method in arguments.methods))
