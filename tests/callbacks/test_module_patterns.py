"""Patterns in real LightningModules that could make an engine silently differ from the model."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from PIL import Image
from pytorch_lightning.callbacks import LambdaCallback
from torch import nn

import lightning_trt
from lightning_trt import LightningTRTError, QATCallback, TRTExportCallback
from lightning_trt.calibration import calibrator
from lightning_trt.calibration.optimization import OptimizationResult, optimize_quantization
from tests.harness import (
    ForwardTask,
    Task,
    compute_relative_error,
    export_ranges,
    fit_model,
    make_image_batches,
    make_loader,
    make_trainer,
    measure_quantization_error,
    train_model,
)
from tests.models import Lambda, make_conv_block


def make_mlp():
    return nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Dropout(), nn.Linear(16, 16))


def make_vector_batches(*batch_sizes):
    return make_image_batches(*batch_sizes, shape=(16,))


@pytest.mark.parametrize(
    "make_norm", [nn.Identity, lambda: nn.BatchNorm1d(16, momentum=0.01)], ids=["no norm", "norm"]
)
def test_ranges_cover_early_batches_of_decaying_data(make_norm):
    batches = [
        (x * (3 - index / 20),) for index, (x,) in enumerate(make_vector_batches(*[32] * 40))
    ]
    run = train_model(nn.Sequential(*make_mlp()[:2], make_norm(), nn.Linear(16, 16)), batches)
    assert measure_quantization_error(run, batches[:2]) < 0.1


def test_file_names_in_batch_are_not_exported():
    def make_batch(batch_size, prefix):
        paths = [f"{prefix}{index}.png" for index in range(batch_size)]
        return ({"x": torch.randn(batch_size, 16), "path": paths},)

    net = Lambda(lambda self, batch: self.layer(batch["x"]), layer=nn.Linear(16, 16))
    run = fit_model(net, [make_batch(4, "train")] * 2, [make_batch(4, "a"), make_batch(4, "b")])
    run.assert_matches_simulation([make_batch(4, "c"), make_batch(1, "d")])
    assert len(run.manifest.partitions) == 1
    assert ".png" not in Path("export/manifest.json").read_text()
    loaded = lightning_trt.load("export")
    (batch,) = make_batch(2, "new")
    assert torch.equal(loaded(batch), loaded({"x": batch["x"]}))


def test_forward_that_reads_python_objects_falls_back_to_pytorch():
    def forward(self, x, images):
        return self.layer(x) * torch.tensor([image.width for image in images])[:, None]

    batches = [(torch.randn(2, 16), [Image.new("L", (width, 1))] * 2) for width in (1, 2, 3)]
    run = fit_model(Lambda(forward, layer=nn.Linear(16, 16)), batches)
    run.assert_matches_simulation(batches)
    assert "cannot be serialized" in run.manifest.fallback_modules["net"]


def test_feature_hook_receives_features_of_current_batch():
    features = {}

    class FeatureTask(Task):
        def test_step(self, batch):
            self.net(*batch)
            self.results.append(features["hidden"])

    net = make_mlp()
    net[1].register_forward_hook(lambda module, args, output: features.update(hidden=output))
    run = fit_model(FeatureTask(net), make_vector_batches(4, 4))
    run.assert_matches_simulation(make_vector_batches(4, 4, 4))


def test_pre_hook_that_changes_input_causes_fallback():
    net = make_mlp()
    net.register_forward_pre_hook(lambda module, args: (args[0] / 255,))
    run = fit_model(net, make_vector_batches(4, 4))
    assert "own hooks" in run.manifest.fallback_modules["net"]


def test_weight_computed_by_hook_is_exported_after_last_update():
    task = Task(nn.utils.weight_norm(nn.Linear(16, 16)), lr=0.5)
    fit_model(task, make_vector_batches(4, 4, 4))
    ((x,),) = make_vector_batches(4)
    assert compute_relative_error(lightning_trt.load("export")(x), task.net(x)) < 0.03


def test_weights_loaded_in_on_test_start_are_tested():
    class WeightLoadingTask(Task):
        def on_test_start(self):
            self.net.bias.data.fill_(0.3)

    run = fit_model(WeightLoadingTask(nn.Linear(16, 16)), make_vector_batches(4, 4))
    batches = make_vector_batches(4)
    assert compute_relative_error(run.run_test(batches), run.run_test(batches, "simulated")) < 0.005


def test_attribute_changed_after_fit_is_exported_again():
    def forward(self, x):
        return self.layer(x), self.layer(x) > self.config["threshold"]

    net = Lambda(forward, layer=make_mlp(), config={"threshold": 0})
    run = fit_model(net, make_vector_batches(4, 4))
    net.config["threshold"] = 100
    ((_, exceeds_threshold),) = run.run_test(make_vector_batches(4))
    assert not exceeds_threshold.any()


@pytest.mark.parametrize(
    ("mutate", "message"),
    [
        (lambda net: net.layer[2].train(), "`net.layer.2` is in training mode"),
        (lambda net: net.layer[0].weight[3, 4].neg_(), "weights of `net` have changed"),
        (
            lambda net: setattr(net.layer[0].bias, "data", net.layer[0].bias.flip(0)),
            "weights of `net` have changed",
        ),
        (lambda net: setattr(net, "sign", -1), "changes `sign`"),
        (lambda net: net.mask.data.fill_(-0.9), "changes `mask`"),
        (lambda net: net.layer.register_forward_hook(lambda _, x, y: -y), "a hook"),
    ],
    ids=["mode", "weight", "parameter data", "attribute", "buffer", "hook"],
)
def test_step_that_mutates_model_raises(mutate, message):
    class MutatingTask(Task):
        def test_step(self, batch, batch_idx):
            if batch_idx == 13:
                mutate(self.net)
            self.net(*batch)
            self.net.sign = 1

    net = Lambda(lambda self, x: self.layer(x * self.mask) * self.sign, layer=make_mlp(), sign=1)
    net.register_buffer("mask", torch.ones(16))
    run = fit_model(MutatingTask(net), make_vector_batches(16, 16))
    with pytest.raises(LightningTRTError, match=message):
        run.run_test(make_vector_batches(*[16] * 14))


def test_step_may_update_unread_buffer_and_enable_gradients():
    class CountingTask(ForwardTask):
        @torch.enable_grad()
        def test_step(self, batch):
            self.results.append(self(*batch))
            self.step_count.data += 1

    task = CountingTask(make_mlp())
    task.register_buffer("step_count", torch.tensor(0))
    run = fit_model(task, make_vector_batches(16, 16))
    run.assert_matches_simulation(make_vector_batches(*[4] * 12))


@pytest.mark.rtx_compile
@pytest.mark.parametrize("rnn_class", [nn.GRU, nn.LSTM])
def test_exported_recurrent_layer_matches_torch(rnn_class):
    net = Lambda(
        lambda self, x: (self.rnn(x)[0], self.out(x)), rnn=rnn_class(16, 16), out=make_mlp()
    )
    batches = make_image_batches(4, 4, shape=(5, 16))
    run = fit_model(net, batches)
    actual, expected = (run.run_test(batches, run_on)[0][0] for run_on in ("engine", "float"))
    assert compute_relative_error(actual, expected) < 0.005


def test_engine_fraction_counts_recurrent_fallback_layer():
    def forward(self, x):
        packed = nn.utils.rnn.pack_sequence(list(x))
        return self.out(self.rnn(packed)[1][0]) if x.isfinite().all() else x

    net = Lambda(forward, rnn=nn.GRU(16, 16), out=nn.Linear(16, 16))
    run = fit_model(net, make_image_batches(4, 4, shape=(5, 16)))
    # The GRU applies 6 matrices of the Linear's size at each of 5 time steps.
    assert run.manifest.engine_fraction == pytest.approx(1 / (1 + 5 * 6))


def test_ranges_adapt_to_another_model_instance(capsys):
    run = train_model(make_mlp(), make_vector_batches(16, 16))
    run.task = Task(make_mlp())
    run.task.net[0].weight.data *= 10
    assert measure_quantization_error(run, make_vector_batches(8)) < 0.05
    assert "adjusted" in capsys.readouterr().out


def test_second_dimension_is_dynamic_for_sequence_first_input():
    fit_model(nn.TransformerEncoderLayer(16, 2, 16), make_image_batches(6, 6, shape=(8, 16)))
    assert lightning_trt.load("export")(torch.randn(6, 1, 16)).shape == (6, 1, 16)


def test_second_dimension_is_dynamic_for_recurrent_state():
    def forward(self, x, state):
        return self.out(self.gru(x, state)[0])

    net = Lambda(forward, gru=nn.GRU(4, 16, batch_first=True), out=nn.Linear(16, 16))
    fit_model(net, [(torch.randn(8, 5, 4), torch.randn(1, 8, 16))] * 2)
    output = lightning_trt.load("export")(torch.randn(1, 5, 4), torch.randn(1, 1, 16))
    assert output.shape == (1, 5, 16)


@pytest.mark.rtx_compile
def test_uint8_input_and_autocast_in_forward_need_no_fallback():
    class AutocastTask(Task):
        def forward(self, pixels):
            with torch.autocast("cpu", torch.bfloat16):
                return self.net(pixels.to(self.dtype) / 255)

        def compute_loss(self, batch):
            return self(*batch).float().square().mean()

        def test_step(self, batch):
            self.results.append(self(*batch))

    batches = [(torch.randint(256, (4, 3, 8, 8), dtype=torch.uint8),)] * 2
    run = fit_model(AutocastTask(make_conv_block(3, 4)), batches, precision="bf16-true")
    run.assert_matches_simulation(batches)
    assert not run.manifest.fallback_modules


@pytest.mark.dry_run
def test_model_that_rejects_labels_in_eval_mode_is_exported():
    def forward(self, x, labels=None):
        assert self.training or labels is None
        return self.layer(x)

    net = Lambda(forward, layer=make_conv_block(3, 4))
    labelled_batches = [(x, x) for (x,) in make_image_batches(4, 4)]
    run = fit_model(net, labelled_batches, make_image_batches(4), max_epochs=2)
    run.assert_matches_simulation(make_image_batches(4))
    assert run.list_layers() == ["net.layer.0"]


def test_layers_created_in_setup_export_from_checkpoint():
    class SetupTask(Task):
        def setup(self, stage):
            self.net = self.net or make_mlp()

    run = fit_model(SetupTask(None), make_vector_batches(4, 4))
    run.trainer.save_checkpoint("saved.ckpt")
    export = TRTExportCallback("restored")
    export.export(make_trainer(QATCallback(), export), SetupTask(None), "saved.ckpt")
    assert export.onnx_path.read_bytes() == run.export.onnx_path.read_bytes()


def make_large_offset_task():
    """The first layer adds 300 to a signal of order 1, and the BatchNorm removes the offset."""
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(3, 8, 1), make_conv_block(8, 8, 1), nn.Conv2d(8, 8, 1))
    net[0].bias.data += 300
    net[1][1].momentum = None
    return Task(net, lr=1e-7)


def test_training_runs_in_float_only_while_error_is_too_large(monkeypatch, capsys):
    task = make_large_offset_task()
    qat = QATCallback(calibration_batches=2)
    phases = []

    def fake_optimization(*arguments):
        result = optimize_quantization(*arguments)
        return replace(result, final_error=1.0) if task.global_step < 8 else result

    def record_phase(*_):
        phases.append(qat.controller.training.phase)

    monkeypatch.setattr(calibrator, "optimize_quantization", fake_optimization)
    trainer = make_trainer(qat, LambdaCallback(on_train_batch_start=record_phase))
    trainer.fit(task, make_loader(make_image_batches(*[8] * 12)))
    assert phases == ["calibrate"] * 2 + ["float"] * 6 + ["train"] * 4
    assert capsys.readouterr().out.count("its steps run in float") == 1


@pytest.mark.parametrize("is_offset_removed", [False, True])
def test_transforms_are_replaced_only_by_clearly_better_ones(monkeypatch, is_offset_removed):
    task = make_large_offset_task()
    qat = QATCallback(calibration_batches=2)

    def fake_optimization(*arguments):
        """Select transforms at the first calibration, and none at later ones."""
        if task.global_step < 3:
            return optimize_quantization(*arguments)
        return OptimizationResult(0.01, 0.01)

    def remove_offset(*_):
        if is_offset_removed and task.global_step == 3:
            task.net[0].bias.data -= 300

    monkeypatch.setattr(calibrator, "optimize_quantization", fake_optimization)
    trainer = make_trainer(qat, LambdaCallback(on_train_batch_start=remove_offset))
    trainer.fit(task, make_loader(make_image_batches(*[8] * 12)))
    has_transforms = isinstance(export_ranges(qat)["net.1.0"], dict)
    assert has_transforms != is_offset_removed


def test_large_offset_is_shifted_and_trains_quantized(capsys):
    batches = make_image_batches(*[8] * 16)
    run = fit_model(make_large_offset_task(), batches)
    assert "steps run in float" not in capsys.readouterr().out
    assert min(export_ranges(run.qat)["net.1.0"]["shift"]) > 290 and len(run.list_layers()) == 3
    assert measure_quantization_error(run, batches[:1]) < 0.05
