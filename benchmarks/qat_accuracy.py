"""Compare float, calibration only and QAT after equal training, on Fashion-MNIST at 32×32.

    python -m benchmarks.qat_accuracy DIRECTORY [--pretrained NAME] [--rows [ROW ...]]
        [--schedules] [--modelopt]

DIRECTORY is as in `examples/fashion_mnist.py`. MobileNetV3-Small trains from scratch for one epoch,
or a pretrained timm model for 200 steps. INT8 is evaluated on the exported file, with all 10,000
test images. ModelOpt calibrates its default configuration on eight training batches, trains in the
same way, and is evaluated on its simulated model. An empty `--rows` runs only the optional rows.
"""

import argparse
import statistics
import sys
import tempfile
from collections import defaultdict
from functools import partial
from itertools import islice
from pathlib import Path

import pytorch_lightning as pl
import torch

from benchmarks.common import print_header, print_row, suppress_stdout
from benchmarks.trainers import make_trainer
from examples.fashion_mnist import Classifier, FashionMNIST
from lightning_trt import QATCallback, TRTExportCallback

SEEDS = 0, 1, 2
DEFAULT_ROWS = "float", "calibration", "qat"
SCHEDULES = {
    "QAT, `freeze=0.8`": {"freeze": 0.8},
    "QAT, `learn_scales=True`": {"learn_scales": True},
}


def make_modelopt_model(make_model, datamodule):
    from benchmarks import peer

    model = make_model()
    with torch.random.fork_rng():  # Keeps the training batch order equal to that of the other rows.
        batches = islice(datamodule.train_dataloader(), 8)
        peer.quantize_model(model.net, [((images,), labels) for images, labels in batches])
    return model


def evaluate_variants(make_model, datamodule, seed, arguments, directory):
    """Yield the title and the test accuracy, in percent, of each row that `arguments` selects."""

    def train_model(*callbacks, make_model=make_model):
        pl.seed_everything(seed, verbose=False)
        model = make_model()
        trainer = make_trainer(*callbacks, default_root_dir=directory)
        trainer.fit(model, datamodule)
        return trainer, model

    def measure_accuracy(trainer, model):
        return 100 * trainer.test(model, datamodule, verbose=False)[0]["accuracy"]

    def make_callbacks(**options):
        return QATCallback(**options), TRTExportCallback(directory, baseline=False)

    if {"float", "calibration"} & set(arguments.rows):
        trainer, model = train_model()
        yield "Float", measure_accuracy(trainer, model)
    if "calibration" in arguments.rows:
        qat, export = make_callbacks()
        trainer = make_trainer(qat, export)
        qat.calibrate(trainer, model, datamodule=datamodule)
        yield "Calibration alone", measure_accuracy(trainer, model)
    if "qat" in arguments.rows:
        yield "QAT", measure_accuracy(*train_model(*make_callbacks()))
    if arguments.schedules:
        for title, options in SCHEDULES.items():
            yield title, measure_accuracy(*train_model(*make_callbacks(**options)))
    if arguments.modelopt:
        factory = partial(make_modelopt_model, make_model, datamodule)
        yield "ModelOpt QAT", measure_accuracy(*train_model(make_model=factory))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--rows", nargs="*", choices=DEFAULT_ROWS, default=DEFAULT_ROWS)
    parser.add_argument("--modelopt", action="store_true", help="also train with nvidia-modelopt")
    parser.add_argument("--schedules", action="store_true", help="also run the other schedules")
    parser.add_argument("--pretrained", metavar="NAME", help="fine-tune this timm model instead")
    arguments = parser.parse_args()
    if arguments.pretrained:
        make_model = partial(Classifier, arguments.pretrained)
    else:
        make_model = partial(Classifier, "mobilenetv3_small_100", pretrained=False, lr=5e-3)
    train_size = 12_800 if arguments.pretrained else 60_000
    datamodule = FashionMNIST(arguments.directory, train_size, image_size=32)
    accuracies = defaultdict(list)
    for seed in SEEDS:
        with tempfile.TemporaryDirectory() as directory, suppress_stdout():
            results = evaluate_variants(make_model, datamodule, seed, arguments, directory)
            for title, accuracy in results:
                accuracies[title].append(accuracy)
                print(seed, title, f"{accuracy:.2f}", file=sys.stderr)
    print_header("Run", *(f"Seed {seed}" for seed in SEEDS), "Mean")
    for title, scores in accuracies.items():
        print_row(title, *(f"{score:.2f}" for score in (*scores, statistics.mean(scores))))
