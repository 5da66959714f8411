"""Profile the components of the QAT overhead, each as a fraction of the rest of the training step.

python -m benchmarks.step_profile [NAME ...] [--small]
"""

import contextlib
import time
from collections import Counter
from unittest import mock

import pytorch_lightning as pl
import torch

from benchmarks.common import make_parser, print_header, print_row, select_models, suppress_stdout
from benchmarks.trainers import Classifier, make_loader, make_trainer
from benchmarks.training_cost import CALIBRATION_BATCHES, MODELS, WARMUP_STEPS
from lightning_trt import QATCallback
from lightning_trt.calibration.schedule import UPDATE_INTERVAL_BATCHES
from lightning_trt.quant import arithmetic, observer

PROFILED_METHODS = {
    "Activations": (arithmetic._FakeQuantizeActivation, "forward"),
    "Their gradients": (arithmetic._FakeQuantizeActivation, "backward"),
    "Weights": (arithmetic._FakeQuantizeWeight, "forward"),
    "Observers": (observer.ObservationBatch, "add_tensor"),
    "End of batch": (QATCallback, "on_train_batch_end"),
}


def profile_steps(net, inputs, interval_count):
    """Return the time fraction of each profiled method, over `interval_count` update intervals."""
    seconds = Counter()
    snapshots = []
    last_step = WARMUP_STEPS + interval_count * UPDATE_INTERVAL_BATCHES

    def wrap_with_timer(name, function):
        def call_timed(*args, **kwargs):
            start_time = time.thread_time()
            result = function(*args, **kwargs)
            seconds[name] += time.thread_time() - start_time
            return result

        return call_timed

    def record_snapshot(trainer, task, batch, batch_index):
        if batch_index in (WARMUP_STEPS, last_step):
            snapshots.append((time.thread_time(), seconds.copy()))

    batches = [(inputs, torch.zeros(len(inputs), dtype=torch.long))] * (last_step + 1)
    with contextlib.ExitStack() as stack, suppress_stdout():
        for name, (cls, method_name) in PROFILED_METHODS.items():
            wrapper = wrap_with_timer(name, getattr(cls, method_name))
            stack.enter_context(mock.patch.object(cls, method_name, wrapper))
        recorder = pl.callbacks.LambdaCallback(on_train_batch_start=record_snapshot)
        trainer = make_trainer(recorder, QATCallback(calibration_batches=CALIBRATION_BATCHES))
        trainer.fit(Classifier(net, 1e-6), make_loader(batches))
    (start_time, start_seconds), (end_time, end_seconds) = snapshots
    method_seconds = end_seconds - start_seconds
    other_seconds = end_time - start_time - method_seconds.total()
    return [method_seconds[name] / other_seconds for name in PROFILED_METHODS]


if __name__ == "__main__":
    parser = make_parser(__doc__)
    parser.add_argument("--small", action="store_true", help="batch 2 at 32×32, not 16 at 128×128")
    arguments = parser.parse_args()
    batch_size, image_size, interval_count = (2, 32, 5) if arguments.small else (16, 128, 1)
    torch.set_num_threads(1)
    print_header("Model", *PROFILED_METHODS)
    for name, (make_model, get_shape) in select_models(MODELS, arguments.names):
        net = make_model()
        fractions = profile_steps(
            net, torch.randn(batch_size, *get_shape(image_size)), interval_count
        )
        print_row(name, *(f"{fraction:.1%}" for fraction in fractions))
