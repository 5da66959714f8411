"""Measure the QAT overhead of a short validation and a checkpoint, relative to a 500-step epoch.

    python -m benchmarks.validation_cost

Both require scales that are refitted in eval mode. Each model trains with and without the callback
for the first of two epochs, because the scales are frozen and not refitted after the last epoch.
"""

import contextlib
import tempfile
import time
from unittest import mock

import pytorch_lightning as pl
import torch
import torchvision

from benchmarks.common import print_header, print_row, suppress_stdout
from benchmarks.trainers import Classifier, make_loader, make_trainer
from lightning_trt import QATCallback
from lightning_trt.calibration.calibrator import Calibrator
from tests.models import SmallResNet

STEP_COUNT = 500
BATCH_SIZE = 32
# Each value is `(make_model, image_size)`.
MODELS = {"Four layers": (SmallResNet, 16), "SqueezeNet": (torchvision.models.squeezenet1_1, 32)}


class ValidatingClassifier(Classifier):
    def validation_step(self, batch):
        self.compute_logits(batch[0])


class StopTraining(Exception):
    pass


class EpochTimer(pl.Callback):
    """Records the CPU time at the start of epoch 0, after its last step, and at epoch 1."""

    def __init__(self):
        self.timestamps = []

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == STEP_COUNT:
            self.timestamps.append(time.process_time())

    def on_train_epoch_start(self, trainer, _):
        self.timestamps.append(time.process_time())
        if trainer.current_epoch:
            raise StopTraining


def measure_epoch(make_model, image_size, *callbacks):
    """Return the CPU seconds of an epoch's training steps, and of its validation and checkpoint."""
    batch = torch.randn(BATCH_SIZE, 3, image_size, image_size), torch.randint(10, (BATCH_SIZE,))
    timer = EpochTimer()
    with tempfile.TemporaryDirectory() as directory, suppress_stdout():
        options = {"max_epochs": 2, "enable_checkpointing": True, "default_root_dir": directory}
        trainer = make_trainer(*callbacks, timer, **options)
        task = ValidatingClassifier(make_model(), 1e-4)
        with contextlib.suppress(StopTraining):
            trainer.fit(task, make_loader([batch] * STEP_COUNT), make_loader([batch] * 2))
    start_time, last_step_time, end_time = timer.timestamps
    return last_step_time - start_time, end_time - last_step_time


if __name__ == "__main__":
    print_header(
        "Model", "Float epoch", "Its end", "With QAT", "Added, of the float epoch", "Adjustments"
    )
    for name, (make_model, image_size) in MODELS.items():
        epoch_seconds, float_seconds = measure_epoch(make_model, image_size)
        with mock.patch.object(
            Calibrator, "refit_scales", autospec=True, side_effect=Calibrator.refit_scales
        ) as refit_spy:
            _, qat_seconds = measure_epoch(make_model, image_size, QATCallback())
        end_cells = (f"{seconds * 1e3:.0f} ms" for seconds in (float_seconds, qat_seconds))
        overhead = f"{(qat_seconds - float_seconds) / epoch_seconds:.1%}"
        print_row(name, f"{epoch_seconds:.1f} s", *end_cells, overhead, refit_spy.call_count)
