"""The run of each node in `test_distributed.py`. The nodes share no directory."""

import json
import time
from datetime import timedelta
from pathlib import Path

import torch
from pytorch_lightning.callbacks import LambdaCallback

from lightning_trt import QATCallback, TRTExportCallback
from lightning_trt.pipeline.partition_builder import PartitionBuilder
from tests.harness import (
    Run,
    Task,
    compute_relative_error,
    make_image_batches,
    make_loader,
    make_trainer,
)
from tests.models import make_conv_block

COLLECTIVE_TIMEOUT = timedelta(seconds=3)


class GatheringTask(Task):
    def test_step(self, batch):
        super().test_step(batch, 0)
        self.all_gather(self.results[-1].mean())


def get_gloo_backend():
    return torch.distributed.group.WORLD._get_backend(torch.device("cpu"))


def shorten_timeout(*_):
    """Set the timeout after training, since startup may exceed it on a busy machine."""
    torch.distributed.barrier()
    get_gloo_backend()._set_default_timeout(COLLECTIVE_TIMEOUT)


def run_with_slow_builds():
    build_engine = PartitionBuilder.build_engine

    def build_after_delay(*args):
        time.sleep(1.5 * COLLECTIVE_TIMEOUT.total_seconds())
        return build_engine(*args)

    callbacks = QATCallback(), TRTExportCallback("export", baseline=False)
    trainer = make_trainer(
        *callbacks,
        LambdaCallback(on_train_end=shorten_timeout),
        strategy="ddp",
        num_nodes=2,
        devices=1,
        use_distributed_sampler=False,
    )
    run = Run(GatheringTask(make_conv_block(3, 16)), trainer, *callbacks)
    batches = make_image_batches(4, 4, 4, seed=trainer.node_rank)
    # Node 0 is slow to export. Node 1, which has no export, is slow to begin its test.
    PartitionBuilder.build_engine = build_after_delay if trainer.node_rank == 0 else build_engine
    trainer.fit(run.task, make_loader(batches))
    PartitionBuilder.build_engine = build_after_delay if trainer.node_rank == 1 else build_engine
    engine_outputs = run.run_test(batches)
    results = {
        f"error_against_{run_on}": compute_relative_error(
            engine_outputs, run.run_test(batches, run_on)
        )
        for run_on in ("simulated", "float")
    }
    results["is_timeout_restored"] = get_gloo_backend().options._timeout == COLLECTIVE_TIMEOUT
    Path("results.json").write_text(json.dumps(results))
