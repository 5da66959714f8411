"""The export target is the module that evaluation calls: an EMA, a teacher or a shared encoder."""

import copy
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lightning_trt
from lightning_trt import LightningTRTError, QATCallback
from tests.harness import (
    Run,
    Task,
    compute_relative_error,
    export_ranges,
    fit_model,
    make_image_batches,
    make_trainer,
    train_model,
)
from tests.models import Lambda, make_conv_block

TRAIN_BATCHES = make_image_batches(*[4] * 8)
VALIDATION_BATCHES = make_image_batches(4, 4)


class EMATask(Task):
    """Evaluates a moving average of `net`. `wrap` returns the object that holds the average."""

    def __init__(self, wrap=lambda net: net):
        super().__init__(nn.Sequential(make_conv_block(3, 16), nn.Conv2d(16, 16, 1)), lr=0.1)
        self.ema = wrap(copy.deepcopy(self.net).requires_grad_(False).eval())

    @property
    def ema_module(self):
        return getattr(self.ema, "module", self.ema)

    def on_train_batch_end(self, *_):
        for average, weight in zip(
            self.ema_module.parameters(), self.net.parameters(), strict=True
        ):
            average.lerp_(weight.detach(), 0.1)

    def validation_step(self, batch):
        self.results.append(self.ema_module(*batch))

    test_step = validation_step


def assert_ema_exported(run, module_path):
    ((x,),) = make_image_batches(4, seed=1)
    assert [partition.module for partition in run.manifest.partitions] == [module_path]
    assert len(run.list_layers()) == 2
    expected = run.task.ema_module.eval()(x)
    assert compute_relative_error(lightning_trt.load("export")(x), expected) < 0.04
    run.assert_matches_simulation([(x,)])


@pytest.mark.parametrize(
    ("wrap", "module_path", "sanity_steps"),
    [
        pytest.param(lambda net: net, "ema", 2, id="child"),
        pytest.param(
            lambda net: SimpleNamespace(module=net),
            "ema.module",
            0,
            id="wrapped",
            marks=pytest.mark.dry_run,
        ),
    ],
)
def test_ema_is_exported_and_its_source_trains_quantized(wrap, module_path, sanity_steps):
    run = fit_model(
        EMATask(wrap), TRAIN_BATCHES, VALIDATION_BATCHES, num_sanity_val_steps=sanity_steps
    )
    assert run.qat.controller.run_state.progress.state.active_points[0].module == "net.0.0"
    assert_ema_exported(run, module_path)


def test_module_argument_selects_ema_before_training():
    assert_ema_exported(fit_model(EMATask(), TRAIN_BATCHES, qat={"module": "ema"}), "ema")


def test_module_argument_selects_ema_from_checkpoint():
    run = fit_model(EMATask(), TRAIN_BATCHES)
    run.trainer.save_checkpoint("saved.ckpt")
    with pytest.raises(LightningTRTError, match=r"never called `net`.*`module=`"):
        run.run_test(make_image_batches(4))
    qat = QATCallback(module="ema")
    run = Run(EMATask(), make_trainer(qat, run.export), qat, run.export)
    run.export.export(run.trainer, run.task, "saved.ckpt")
    assert_ema_exported(run, "ema")


@pytest.mark.parametrize("is_called_in_training", [False, True])
def test_teacher_called_by_validation_is_exported(is_called_in_training):
    class DistillationTask(EMATask):
        on_train_batch_end = Task.on_train_batch_end

        def compute_loss(self, batch):
            output = self.net(*batch)
            return F.mse_loss(output, self.ema(*batch) if is_called_in_training else torch.ones(()))

    task = DistillationTask(lambda _: nn.Sequential(nn.Conv2d(3, 8, 1), nn.Conv2d(8, 16, 1)))
    assert_ema_exported(fit_model(task, TRAIN_BATCHES, VALIDATION_BATCHES), "ema")


def test_each_call_of_shared_encoder_has_its_own_scale():
    encoder = nn.Sequential(nn.Linear(16, 16, bias=False), nn.ReLU(), nn.Linear(16, 16, bias=False))
    net = Lambda(lambda self, a, b: [self.encoder(x) for x in (a, b)], encoder=encoder)
    batches = [(x, 100 * x.flip(1)) for (x,) in make_image_batches(*[16] * 4, shape=(16,))]
    run = fit_model(Task(net, lr=0), batches)
    assert export_ranges(run.qat)["net.encoder.0"]["gains"] == [1 / 64, 1]
    assert len(run.list_layers()) == 4
    restored_run = train_model(Task(net, lr=0), batches, ranges="ranges.json")
    (engine_outputs,) = run.assert_matches_simulation(batches[:1])
    (restored_outputs,) = restored_run.run_test(batches[:1], "simulated")
    for outputs in (engine_outputs, restored_outputs):
        assert max(map(compute_relative_error, outputs, net(*batches[0]))) < 0.04
