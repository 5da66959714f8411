"""Precision, compilation, other callbacks, and the other entry points of a Trainer."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import lightning.pytorch
import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from pytorch_lightning import callbacks
from pytorch_lightning.cli import LightningCLI
from pytorch_lightning.tuner import Tuner
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch.optim.swa_utils import get_ema_avg_fn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from lightning_trt import LightningTRTError, QATCallback, TRTExportCallback
from tests.harness import (
    Run,
    Task,
    compute_relative_error,
    describe_modules,
    export_ranges,
    fit_model,
    make_image_batches,
    make_loader,
    make_trainer,
    train_model,
)
from tests.models import Encoder, Lambda, ResidualBlock, SmallResNet, make_conv_block

TEST_BATCHES = make_image_batches(4)


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "precision",
    ["16-mixed", "bf16-mixed", pytest.param("bf16-true", marks=pytest.mark.dry_run), "64-true"],
)
def test_any_trainer_precision_exports_float32_inputs(precision, accelerator):
    options = {"precision": precision}
    if (precision, accelerator) == ("16-mixed", "cpu"):
        scaler = torch.amp.GradScaler("cpu", 8)
        options = {"plugins": pl.plugins.MixedPrecision(precision, "cpu", scaler)}
    options |= {"accelerator": accelerator, "devices": 1, "accumulate_grad_batches": 2}
    run = fit_model(SmallResNet(), make_image_batches(4, 4, 4, 4), TEST_BATCHES, **options)
    output, _ = run.assert_matches_simulation(make_image_batches(4, 1))
    assert output.dtype == next(run.task.parameters()).dtype
    assert len(run.list_layers()) == 4 and run.manifest.partitions[0].inputs[0].dtype == "float32"


class GAN(Task):
    def __init__(self):
        super().__init__(nn.Sequential(make_conv_block(3, 8), nn.Conv2d(8, 3, 1)))
        self.discriminator = make_conv_block(3, 4)
        self.automatic_optimization = False
        self.is_discriminator_float = []

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        for optimizer, sign in zip(self.optimizers(), (1, -1), strict=True):
            self.toggle_optimizer(optimizer)
            generated = self(*batch)
            layer = self.discriminator[0]
            is_float = torch.equal(layer(generated), F.conv2d(generated, layer.weight, padding=1))
            self.is_discriminator_float.append(is_float)
            optimizer.zero_grad()
            self.manual_backward(sign * self.discriminator(generated).mean())
            optimizer.step()
            self.untoggle_optimizer(optimizer)

    def test_step(self, batch):
        self.results.append(self.discriminator(self(*batch)))

    def configure_optimizers(self):
        return [torch.optim.SGD(net.parameters(), 0.01) for net in (self.net, self.discriminator)]


@pytest.mark.dry_run  # It must not update the BatchNorm statistics.
def test_gan_discriminator_stays_in_float():
    run = fit_model(GAN(), make_image_batches(*[4] * 12), qat={"freeze": 0.5}, max_steps=24)
    run.assert_matches_simulation(TEST_BATCHES)
    assert run.list_layers() == ["net.0.0", "net.1"]
    assert run.task.is_discriminator_float == [True] * 24
    assert run.task.net[0][1].num_batches_tracked == 12


def test_multiple_dataloaders_each_log_engine_metrics():
    class CombinedLoaderTask(Task):
        def training_step(self, batch):
            return self.compute_loss(batch["small"]) + self.compute_loss(batch["large"])

    task = CombinedLoaderTask(SmallResNet())
    export = TRTExportCallback("export", baseline=False)
    trainer = make_trainer(export, QATCallback())
    small_loader = make_loader(make_image_batches(4, 4))
    large_loader = make_loader(make_image_batches(2, 2, shape=(3, 24, 24)))
    trainer.fit(task, {"small": small_loader, "large": large_loader}, [small_loader, large_loader])
    loader_metrics = trainer.test(task, [small_loader, large_loader], verbose=False)
    assert len(task.results) == 4
    assert all(metrics["engine/relative_error"] < 0.15 for metrics in loader_metrics)
    assert export.report["parts"][0]["name"] == "model"


@pytest.mark.parametrize("is_order_reversed", [False, True])
def test_averaged_weights_are_validated_calibrated_and_exported(is_order_reversed):
    class WeightJumpTask(Task):
        """The trained weights end far larger than their average."""

        def on_train_batch_end(self, *_):
            if self.global_step == 8:
                self.net[0].weight.data *= 50

        def validation_step(self, batch):
            self.validation_output = self.net(*batch)

    task = WeightJumpTask(nn.Sequential(nn.Conv2d(3, 8, 1), nn.Conv2d(8, 8, 1)), lr=1e-6)
    qat = QATCallback(freeze=4)
    export = TRTExportCallback("export", baseline=False)
    averaging = callbacks.WeightAveraging(avg_fn=get_ema_avg_fn(0.9))
    all_callbacks = [averaging, callbacks.ModelCheckpoint(".", "ema"), qat, export]
    if is_order_reversed:
        all_callbacks.reverse()
    trainer = make_trainer(*all_callbacks, max_epochs=3)
    trainer.fit(task, make_loader(make_image_batches(4, 4, 4, 4)), make_loader(TEST_BATCHES))
    run = Run(task, trainer, qat, export)
    final_ranges = export_ranges(qat)
    float_outputs = run.run_test(TEST_BATCHES, "float")
    assert 0 < compute_relative_error(task.validation_output, float_outputs) < 0.03
    run.assert_matches_simulation(TEST_BATCHES)
    averaged_weight = task.net[0].weight.clone()
    run.run_test(TEST_BATCHES, "simulated", ckpt_path="ema.ckpt")
    assert export_ranges(qat) == final_ranges and task.net[0].weight.equal(averaged_weight)

    # Calibration runs the validation loop, in which `averaging` swaps in the weights it holds.
    edited_checkpoint = torch.load("ema.ckpt")
    edited_checkpoint["state_dict"]["net.1.bias"] += 100
    torch.save(edited_checkpoint, "edited.ckpt")
    qat.calibrate(trainer, task, make_loader(TEST_BATCHES), ckpt_path="edited.ckpt")
    assert task.validation_output.mean() > 90 and task.net[1].bias.min() > 90


def test_builtin_callbacks_and_swa_batch_norm_epoch_are_supported():
    task = Task(SmallResNet())
    qat = QATCallback(freeze=0.3)
    export = TRTExportCallback(baseline=False)
    builtin_callbacks = [
        callbacks.StochasticWeightAveraging(1e-3, swa_epoch_start=2),
        callbacks.LearningRateMonitor(),
        callbacks.ModelSummary(),
        callbacks.Timer(),
        callbacks.GradientAccumulationScheduler({1: 2}),
    ]
    logger = pl.loggers.CSVLogger("logs")
    trainer = make_trainer(
        qat, *builtin_callbacks, export, max_epochs=3, logger=logger, enable_progress_bar=True
    )
    trainer.fit(task, make_loader(make_image_batches(4, 4, 4, 4)))
    Run(task, trainer, qat, export).assert_matches_simulation(TEST_BATCHES)
    assert task.net.stem[1].running_mean.abs().sum() > 0
    assert export.onnx_path == Path(logger.log_dir, "export/model.onnx").absolute()
    assert "engine/relative_error" in Path(logger.log_dir, "metrics.csv").read_text()


def test_tuner_runs_write_no_export():
    class TunableTask(Task):
        batch_size = 2

        def train_dataloader(self):
            return DataLoader(TensorDataset(*make_image_batches(16)[0]), self.batch_size)

    task = TunableTask(SmallResNet())
    qat = QATCallback()
    trainer = make_trainer(qat, TRTExportCallback("export"), limit_val_batches=0)
    Tuner(trainer).lr_find(task, num_training=12, update_attr=False)
    Tuner(trainer).scale_batch_size(task, max_trials=1, steps_per_trial=1)
    assert not Path("export").exists()
    trainer.fit(task)
    assert len(export_ranges(qat)) == 6 and Path("export/model.onnx").exists()


def test_callbacks_can_fit_again_after_test():
    batches = make_image_batches(4, 4, 4)
    run = fit_model(make_conv_block(3, 16), batches)
    run.assert_matches_simulation(TEST_BATCHES)
    first_fingerprint = run.manifest.fingerprint
    run.trainer.fit_loop.max_epochs = 3
    run.trainer.fit(run.task, make_loader(batches))
    assert run.manifest.fingerprint != first_fingerprint
    assert describe_modules(run.task) == describe_modules(Task(make_conv_block(3, 16)))
    other_task = Task(nn.Sequential(make_conv_block(3, 4)))
    make_trainer(run.qat, run.export).fit(other_task, make_loader(batches))
    assert run.list_layers() == ["net.0.0"]


class CLITask(Task):
    def __init__(self):
        super().__init__(SmallResNet())

    def train_dataloader(self):
        return make_loader(make_image_batches(4, 4))


CLI_CONFIG = """
trainer:
  max_epochs: 1
  accelerator: cpu
  callbacks:
    - class_path: lightning_trt.QATCallback
      init_args: {module: net, exclude: ["net.stem", "*.head"], start: 0, freeze: 0.9}
    - class_path: lightning_trt.TRTExportCallback
      init_args:
        dirpath: out
        shapes: {x: {min: [1, 3, 16, 16], opt: [4, 3, 16, 16], max: [9, 3, 16, 16]}}
"""


def test_lightning_cli_configures_callbacks_from_yaml(monkeypatch):
    Path("config.yaml").write_text(CLI_CONFIG)
    monkeypatch.setattr(sys, "argv", ["train", "fit", "--config", "config.yaml"])
    cli = LightningCLI(CLITask)
    run = Run(cli.model, cli.trainer, *cli.trainer.callbacks[:2])
    assert len(run.list_layers()) == 2 and run.manifest.partitions[0].inputs[0].max[0] == 9


def test_lightning_pytorch_namespace_is_supported():
    class UnifiedPackageTask(lightning.pytorch.LightningModule):
        lr = 0.01
        compute_loss = Task.compute_loss
        training_step = Task.training_step
        test_step = Task.test_step
        configure_optimizers = Task.configure_optimizers

        def __init__(self):
            super().__init__()
            self.net = make_conv_block(3, 4)

    task = UnifiedPackageTask()
    run = fit_model(task, make_image_batches(2, 2), trainer_class=lightning.pytorch.Trainer)
    run.assert_matches_simulation(make_image_batches(2))


@pytest.mark.parametrize(
    ("installed", "missing"),
    [("pytorch_lightning", "lightning"), ("lightning.pytorch", "pytorch_lightning")],
)
def test_callbacks_import_with_either_lightning_package(installed, missing):
    code = (
        f"import gc, sys; gc.disable(); sys.modules[{missing!r}] = None;"
        f"import {installed} as pl, lightning_trt;"
        "assert isinstance(lightning_trt.QATCallback(), pl.Callback); gc.freeze()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_fsdp1_strategy_is_rejected():
    qat = QATCallback()
    trainer = make_trainer(qat)
    # As an argument, Lightning itself would reject this strategy on a CPU.
    trainer._accelerator_connector.strategy = pl.strategies.FSDPStrategy()
    with pytest.raises(LightningTRTError, match=r"FSDPStrategy. Use `ModelParallelStrategy"):
        qat.setup(trainer, Task(SmallResNet()), "fit")


def train_parameters(task, batches):
    """Fit `task` with a default `QATCallback`, and return its parameters."""
    return list(train_model(task, batches).task.parameters())


@pytest.mark.dry_run  # It must cause no recompilation.
@pytest.mark.parametrize("target", ["task", "child", "attention", "checkpointed"])
def test_torch_compile_has_no_graph_break_and_matches_eager(target):
    is_convolutional = target in ("task", "child")

    def make_task():
        torch.manual_seed(0)
        net = SmallResNet() if is_convolutional else Encoder(1)
        if target == "checkpointed":
            net = Lambda(lambda self, x: checkpoint(self.layer, x, use_reentrant=False), layer=net)
        return Task(net, lr=0.02)

    token_batches = [(torch.arange(32).view(4, 8),)] * 30
    batches = make_image_batches(*[4] * 30) if is_convolutional else token_batches
    torch.compiler.reset()
    counters.clear()
    task = make_task()
    backend = CompileCounterWithBackend("aot_eager")
    if target == "task":
        model = torch.compile(task, backend=backend)
    else:
        task.net = torch.compile(task.net, backend=backend, fullgraph=True)
        model = task
    qat = QATCallback()
    export = TRTExportCallback("export", baseline=False)
    trainer = make_trainer(qat, export) if is_convolutional else make_trainer(qat)
    trainer.fit(model, make_loader(batches))
    # One graph each for calibration, training, and training with observers.
    assert backend.frame_count == 3 and not counters["graph_break"]
    assert "round" in str(backend.graphs[-1].print_readable(False))
    eager_parameters = train_parameters(make_task(), batches)
    assert compute_relative_error(list(task.parameters()), eager_parameters) < 1e-4
    if is_convolutional:
        Run(task, trainer, qat, export).assert_matches_simulation(TEST_BATCHES)
        assert "net.stem.0" in export_ranges(qat)


@pytest.mark.parametrize("level", ["block", "layer", "function"])
def test_activation_checkpointing_preserves_gradients(level):
    def make_task(call):
        def forward(self, x):
            x = self.stem(x)
            if level == "block":
                return call(self.block, x)
            if level == "layer":
                return call(self.block.b, call(self.block.a, x)).tanh() + x.tanh()
            return call(lambda y: self.block.b(self.block.a(y)) + self.side(y), x)

        torch.manual_seed(0)
        stem = make_conv_block(3, 16)
        net = Lambda(forward, stem=stem, block=ResidualBlock(), side=make_conv_block(16, 16))
        return Task(net, lr=0.02)

    batches = make_image_batches(*[4] * 12)
    expected = train_parameters(make_task(lambda function, x: function(x)), batches)
    for use_reentrant in (False, True):
        task = make_task(partial(checkpoint, use_reentrant=use_reentrant))
        # Recomputation updates BatchNorm's running statistics twice, which affects no parameter.
        torch.testing.assert_close(train_parameters(task, batches), expected)


def test_direct_call_of_checkpointed_child_is_not_observed():
    class AuxiliaryLossTask(Task):
        def compute_loss(self, batch):
            return super().compute_loss(batch) + self.net.encoder(batch[0] * 100).mean()

    def train_checkpointed(use_reentrant):
        def encode_images(self, x):
            return checkpoint(self.block, self.stem(x), use_reentrant=use_reentrant)

        torch.manual_seed(0)
        encoder = Lambda(encode_images, stem=nn.Conv2d(3, 16, 1), block=ResidualBlock())
        task = AuxiliaryLossTask(Lambda(lambda self, x: self.encoder(x), encoder=encoder))
        run = train_model(task, make_image_batches(*[4] * 8), module="net")
        assert export_ranges(run.qat)["net.encoder.block.a.0"] < 10
        return list(task.parameters())

    torch.testing.assert_close(train_checkpointed(False), train_checkpointed(True))
