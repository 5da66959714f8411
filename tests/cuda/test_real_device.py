"""Features that the fake device lacks: NCCL, cuDNN's memory formats and fused attention."""

import pytest
import torch
from pytorch_lightning.strategies import ModelParallelStrategy
from torch import nn

from tests.callbacks.sharded_ranks import LazyTask
from tests.harness import fit_model, make_image_batches
from tests.models import SmallResNet

pytestmark = pytest.mark.gpu

CUDA_OPTIONS = {"accelerator": "cuda", "devices": 1}


@pytest.mark.parametrize("is_sharded", [False, True])
def test_single_rank_nccl_export_matches_simulation(is_sharded):
    strategy = ModelParallelStrategy(1, 1) if is_sharded else "ddp"
    batches = make_image_batches(8, 8, shape=(3, 16))
    try:
        run = fit_model(
            LazyTask(),
            batches * 3,
            qat={"calibration_batches": 2},
            strategy=strategy,
            **CUDA_OPTIONS,
        )
        run.assert_matches_simulation(batches, deep=True)
    finally:
        torch.distributed.destroy_process_group()


def test_channels_last_model_exports_in_int8():
    batches = [(x.to(memory_format=torch.channels_last),) for (x,) in make_image_batches(*[8] * 6)]
    net = SmallResNet().to(memory_format=torch.channels_last)
    run = fit_model(
        net, batches, qat={"calibration_batches": 2}, precision="bf16-mixed", **CUDA_OPTIONS
    )
    assert len(run.list_layers()) == 4 and run.run_test(batches[:1])[0].isfinite().all()


@pytest.mark.parametrize("formats", ["int8", "fp8", "int8-weights", "int4-weights"])
def test_transformer_matches_simulation_in_each_format(formats):
    net = nn.TransformerEncoderLayer(128, 4, 256, dropout=0.0, batch_first=True)
    batches = make_image_batches(*[8] * 6, shape=(16, 128))
    run = fit_model(
        net, batches, qat={"calibration_batches": 2, "formats": formats}, **CUDA_OPTIONS
    )
    run.assert_matches_simulation(batches[:2])
