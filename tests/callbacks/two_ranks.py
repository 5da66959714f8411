"""The DDP runs of `test_distributed.py`. Each rank writes its results to JSON files."""

import hashlib
import json
from pathlib import Path
from unittest import mock

import torch
from pytorch_lightning.callbacks import Callback, ModelCheckpoint

from lightning_trt import LightningTRTError, QATCallback, TRTExportCallback
from lightning_trt.artifact import export_store
from tests.harness import Task, export_ranges, make_image_batches, make_loader, make_trainer
from tests.models import BranchingNet, make_conv_block
from tests.processes import initialize_rank
from tests.stages import enable_stages

DDP = "ddp_find_unused_parameters_true"


def write_result(name, trainer, value):
    Path(f"{name}-{trainer.global_rank}.json").write_text(json.dumps(value))


class SkewedDataTask(Task):
    """Rank 1's data is ten times as large as rank 0's, and its mean is negative."""

    def train_dataloader(self):
        scale = -10 if self.global_rank else 1
        batches = make_image_batches(*[4] * 10, shape=(3, 8, 8), seed=self.global_rank)
        return make_loader([((x + 0.5) * scale,) for (x,) in batches])

    test_dataloader = train_dataloader


class RankRecorder(Callback):
    """Writes a rank's scales, ranges, weights and call counts under `run_name`."""

    def __init__(self, run_name, qat, export):
        self.run_name = run_name
        self.qat = qat
        self.export = export
        self.scales = []

    def setup(self, trainer, task, stage):
        initialize_rank(trainer.global_rank)  # For the workers that Lightning itself starts.

    def on_fit_start(self, trainer, task):
        gather = torch.distributed.all_gather_object
        self.gather = mock.patch.object(torch.distributed, gather.__name__, wraps=gather).start()

    def on_train_batch_end(self, *_):
        quantizers = self.qat.controller.training.progress.state.activation_quantizers.values()
        self.scales.append([None if x.scale is None else float(x.scale) for x in quantizers])
        self.gather_count = self.gather.call_count

    def on_fit_end(self, trainer, task):
        mock.patch.stopall()
        del self.gather
        weight_bytes = b"".join(x.detach().numpy().tobytes() for x in task.parameters())
        result = {
            "ranges": export_ranges(self.qat, f"ranges{trainer.global_rank}.json"),
            "weights": hashlib.sha256(weight_bytes).hexdigest(),
        }
        if self.run_name in ("fit", "learned"):
            result |= {"scales": self.scales, "gather_count": self.gather_count}
        write_result(self.run_name, trainer, result)

    def on_test_batch_end(self, trainer, *_):
        dispatcher = self.export._engine_run.dispatcher
        write_result("engine_calls", trainer, dispatcher.engine_call_count)


def fit_on_two_ranks(
    run_name, qat, *callbacks, make_net=BranchingNet, strategy=DDP, ckpt_path=None
):
    torch.manual_seed(0)
    task = SkewedDataTask(make_net())
    export = next((x for x in callbacks if isinstance(x, TRTExportCallback)), None)
    trainer = make_trainer(
        qat,
        RankRecorder(run_name, qat, export),
        *callbacks,
        strategy=strategy,
        devices=2,
        max_epochs=4,
        use_distributed_sampler=False,
    )
    trainer.fit(task, ckpt_path=ckpt_path)
    return task, trainer


def run_fit_and_test(strategy=DDP):
    qat = QATCallback(calibration="max", sensitivity=False)
    export = TRTExportCallback("export", baseline=False)
    task, trainer = fit_on_two_ranks("fit", qat, export, strategy=strategy)
    trainer.test(task, verbose=False)
    if trainer.is_global_zero:
        assert export.onnx_path.exists()
        export_ranges(qat, "main_process.json")


def run_resumed_and_learned():
    schedule = {"start": 5, "calibration_batches": 8, "freeze": 35}
    checkpoints = ModelCheckpoint(".", "{step}", save_top_k=-1)
    fit_on_two_ranks("uninterrupted", QATCallback(**schedule), checkpoints)
    fit_on_two_ranks("resumed", QATCallback(**schedule), ckpt_path="step=10.ckpt")
    fit_on_two_ranks("learned", QATCallback(learn_scales=True))


@enable_stages("dry_run")
def run_failing_export():
    export_store.publish_export = mock.Mock(side_effect=OSError("No space left on device"))
    callbacks = QATCallback(), TRTExportCallback("export")
    try:
        fit_on_two_ranks("failing", *callbacks, make_net=lambda: make_conv_block(3, 4))
    except LightningTRTError as error:
        Path(f"error-{torch.distributed.get_rank()}.json").write_text(json.dumps(str(error)))
