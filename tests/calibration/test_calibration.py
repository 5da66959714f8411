"""Calibration without training, the transforms that it selects, and ranges files."""

import json
from functools import partial
from pathlib import Path

import onnx_ir as ir
import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_trt import LightningTRTError, QATCallback, TRTExportCallback
from lightning_trt.calibration.error_budget import ErrorBudget
from lightning_trt.lowering import apply_lowerings
from lightning_trt.quant.amax import CALIBRATION_METHODS
from tests.harness import (
    Task,
    calibrate_model,
    export_ranges,
    fit_model,
    make_image_batches,
    make_loader,
    make_trainer,
    measure_quantization_error,
    train_model,
)
from tests.models import Lambda, SmallResNet, make_conv_block

TOKEN_BATCHES = make_image_batches(16, 16, shape=(10, 32))
HELD_OUT_BATCHES = make_image_batches(8, seed=1)


def make_uneven_depthwise_net(activation_class=nn.ELU):
    """Channel 0 is 50 times the others before the depthwise layer, and like them after it."""
    net = nn.Sequential(
        nn.Conv2d(3, 16, 1),
        activation_class(),
        nn.Conv2d(16, 16, 3, groups=16, bias=False),
        nn.Conv2d(16, 16, 1, bias=False),
    )
    with torch.no_grad():
        net[0].weight[0] *= 50
        net[2].weight[0] /= 50
    return net


def make_outlier_token_net(layer_class=nn.Linear, scale_shape=(10, 1)):
    """One position of the input of `sensitive` is 300 times the others, in every channel."""

    def forward(self, x):
        return self.last(self.sensitive(self.first(x) * self.scales) / self.scales)

    layers = {name: layer_class(32, 32, bias=False) for name in ("first", "sensitive", "last")}
    return Lambda(forward, scales=torch.tensor([300.0] + [1.0] * 9).view(scale_shape), **layers)


def make_offset_channel_net():
    """Every channel of the last layer's input has a mean of 60."""
    net = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.LayerNorm(32), nn.Linear(32, 32))
    nn.init.constant_(net[2].bias, 60)
    return net


def assert_no_transforms(run):
    assert all(isinstance(entry, float) for entry in export_ranges(run.qat).values())


@pytest.mark.parametrize("method", CALIBRATION_METHODS)
def test_calibration_changes_no_weight(method):
    net = SmallResNet()
    original_state = {name: tensor.clone() for name, tensor in net.state_dict().items()}
    run = calibrate_model(net, make_image_batches(*[16] * 8), calibration=method)
    torch.testing.assert_close(net.state_dict(), original_state, rtol=0, atol=0)
    assert not Path("export").exists()
    assert 0 < measure_quantization_error(run, HELD_OUT_BATCHES) < 0.03


@pytest.mark.parametrize(
    "missing_steps", [[], ["validation_step"], ["validation_step", "test_step"]]
)
def test_calibration_uses_training_loader_and_transfer_hook_of_datamodule(missing_steps):
    class ScalingDataModule(pl.LightningDataModule):
        def setup(self, stage):
            if stage == "fit":
                self.batches = make_image_batches(4, 4)

        def train_dataloader(self):
            return make_loader(self.batches)

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return (100 * batch[0],)

    task_class = type("PartialTask", (Task,), dict.fromkeys(missing_steps))
    qat = QATCallback()
    qat.calibrate(make_trainer(qat), task_class(SmallResNet()), datamodule=ScalingDataModule())
    assert 250 < export_ranges(qat)["net.stem.0"] < 500


@pytest.mark.rtx_compile
@pytest.mark.parametrize(("activation_class", "expected_mul_count"), [(nn.ReLU, 0), (nn.ELU, 1)])
def test_depthwise_input_is_smoothed_and_scales_fold_through_relu(
    activation_class, expected_mul_count
):
    net = make_uneven_depthwise_net(activation_class)
    run = calibrate_model(net, make_image_batches(16, 16), sensitivity=False)
    run.assert_matches_simulation(make_image_batches(8, 1, seed=1))
    smoothing_scales = export_ranges(run.qat)["net.2"]["factors"]
    assert max(smoothing_scales) == smoothing_scales[0] > 5
    assert measure_quantization_error(run, HELD_OUT_BATCHES) < 0.03
    mul_count = sum(node.op_type == "Mul" and "net.2" in node.name for node in run.graph)
    assert mul_count == expected_mul_count and len(run.list_layers()) == 3


def test_smoothing_survives_training_and_checkpoint():
    run = fit_model(Task(make_uneven_depthwise_net(), lr=1e-6), make_image_batches(*[8] * 20))
    trained_ranges = export_ranges(run.qat)
    run.trainer.save_checkpoint("qat.ckpt", weights_only=True)
    run.run_test(make_image_batches(4), ckpt_path="qat.ckpt")
    assert (
        export_ranges(run.qat) == trained_ranges and len(trained_ranges["net.2"]["factors"]) == 16
    )
    assert measure_quantization_error(run, HELD_OUT_BATCHES) < 0.03


@pytest.mark.rtx_compile
def test_residual_stream_outliers_are_smoothed_inside_layer_norm():
    def forward(self, x):
        x = x + self.outliers
        normalized = self.norm(x)
        return (
            x + self.out(self.q(normalized) * self.k(normalized).sigmoid()) - self.outliers
        ) * 1.0

    layers = {name: nn.Linear(32, 32) for name in ("q", "k", "out")}
    outliers = nn.Parameter(torch.eye(32)[0] * 60)
    net = Lambda(forward, norm=nn.LayerNorm(32), outliers=outliers, **layers)
    with torch.no_grad():
        for layer in (net.q, net.k):
            layer.weight *= 30
            layer.weight[:, 0] /= 100
    run = calibrate_model(net, TOKEN_BATCHES)
    run.assert_matches_simulation(TOKEN_BATCHES)
    ranges = export_ranges(run.qat)
    assert ranges.keys() == {"net.q", "net.k", "net.out"} and ranges["net.q"] == ranges["net.k"]
    assert "factors" in ranges["net.q"] and run.op_counts["QuantizeLinear"] == 2
    (norm,) = (node for node in run.graph if node.op_type == "LayerNormalization")
    assert "Mul" not in [node.op_type for node in norm.successors()]


def test_sensitive_layer_stays_in_float(capsys):
    batches = make_image_batches(16, 16, shape=(32, 10))
    make_net = partial(make_outlier_token_net, partial(nn.Conv1d, kernel_size=1), (10,))
    run = calibrate_model(make_net(), batches)
    assert "Float: net.sensitive (sensitive" in capsys.readouterr().out
    run.assert_matches_simulation(batches)
    assert run.list_layers(int8=False) == ["net.sensitive"]
    assert measure_quantization_error(run, batches) < 0.03
    unprotected_run = calibrate_model(make_net(), batches, sensitivity=False)
    assert measure_quantization_error(unprotected_run, batches) > 0.2


@pytest.mark.rtx_compile
def test_outlier_token_gets_per_token_scale_that_baseline_omits():
    run = calibrate_model(make_outlier_token_net(), TOKEN_BATCHES)
    run.assert_matches_simulation(TOKEN_BATCHES)
    assert export_ranges(run.qat)["net.sensitive"]["by_token"]
    assert measure_quantization_error(run, TOKEN_BATCHES) < 0.03
    assert [row["precision"] for row in run.export.report["layers"]] == ["int8"] * 3
    baseline = ir.load(run.export.onnx_path)
    apply_lowerings(baseline, ["float_all"])
    assert run.op_counts["ReduceMax"] and "ReduceMax" not in [x.op_type for x in baseline.graph]


@pytest.mark.rtx_compile
def test_offset_channels_are_shifted_inside_norm():
    run = calibrate_model(make_offset_channel_net(), TOKEN_BATCHES, {"float_dtype": "float32"})
    actual, _ = run.assert_matches_simulation(TOKEN_BATCHES)
    assert all(abs(shift - 60) < 2 for shift in export_ranges(run.qat)["net.3"]["shift"])
    (expected,) = run.run_test(TOKEN_BATCHES[:1], "float")
    assert (actual - expected).std() < 0.03 * expected.std(0).mean()


def test_offset_channels_are_shifted_even_if_output_error_is_small():
    net = Lambda(lambda self, x: 10 * x + self.layers(x), layers=make_offset_channel_net())
    run = calibrate_model(net, TOKEN_BATCHES)
    assert "shift" in export_ranges(run.qat)["net.layers.3"]


def test_network_without_outliers_keeps_nine_tenths_quantized(monkeypatch):
    monkeypatch.setattr(ErrorBudget, "compute_latency_cost", lambda *_: 0.0)
    net = nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(16)))
    for layer in net:
        nn.init.orthogonal_(layer.weight)
    run = calibrate_model(net, make_image_batches(64, 64, shape=(10, 32)))
    entries = [entry for entry in export_ranges(run.qat).values() if isinstance(entry, dict)]
    assert sum("float" in entry for entry in entries) == 1


def test_network_with_small_error_gets_no_transform():
    assert_no_transforms(calibrate_model(SmallResNet(), make_image_batches(*[16] * 4)))


def test_network_that_only_amplifies_noise_gets_no_transform():
    blocks = (
        nn.Sequential(nn.Conv2d(16, 16, size, padding=size // 2), nn.BatchNorm2d(16), nn.ReLU())
        for size in (1, 3) * 12
    )
    net = nn.Sequential(*blocks)
    batches = make_image_batches(16, 16, shape=(16, 8, 8))
    torch.optim.swa_utils.update_bn(batches, net)
    run = calibrate_model(net, batches)
    assert measure_quantization_error(run, batches) > 0.1
    assert_no_transforms(run)


def test_layers_with_amplified_error_are_smoothed():
    def make_branch():
        layers = make_uneven_depthwise_net()[:3]
        with torch.no_grad():
            layers[2].weight[0] *= 500
        return nn.Sequential(layers, nn.BatchNorm2d(16))

    def forward(self, x):
        return torch.cat([branch(x) for branch in self.branches], 1)

    net = Lambda(forward, branches=nn.ModuleList(make_branch() for _ in range(3)))
    batches = make_image_batches(64, 64, shape=(3, 4, 4))
    torch.optim.swa_utils.update_bn(batches, net)
    run = calibrate_model(net, batches)
    ranges = export_ranges(run.qat)
    assert all("factors" in ranges[f"net.branches.{index}.0.2"] for index in range(3))
    assert measure_quantization_error(run, make_image_batches(16, shape=(3, 4, 4), seed=1)) < 0.05


def test_learned_scales_change_without_entering_optimizer():
    task = Task(SmallResNet(), lr=0.02)
    observed_run = train_model(
        SmallResNet(), make_image_batches(4, 4), freeze=0, calibration_batches=2
    )
    options = {"learn_scales": True, "calibration_batches": 2}
    run = fit_model(task, make_image_batches(*[4] * 20), qat=options)
    run.assert_matches_simulation(make_image_batches(4))
    (parameter_group,) = run.trainer.optimizers[0].param_groups
    assert len(parameter_group["params"]) == len(list(task.parameters()))
    learned_amax = export_ranges(run.qat)["net.stem.0"]
    assert 0 < abs(learned_amax / export_ranges(observed_run.qat)["net.stem.0"] - 1) < 0.25


@pytest.mark.parametrize("make_net", [SmallResNet, make_uneven_depthwise_net])
def test_ranges_file_reproduces_export_without_calibration(make_net):
    run = calibrate_model(make_net(), make_image_batches(16, 16))
    batches = make_image_batches(4)
    run.run_test(batches)
    calibrated_ranges = export_ranges(run.qat, "saved.json")
    qat = QATCallback(ranges="saved.json")
    trainer = make_trainer(TRTExportCallback("restored", baseline=False), qat)
    trainer.test(run.task, make_loader(batches), verbose=False)
    assert export_ranges(qat) == calibrated_ranges and torch.equal(*run.task.results)


@pytest.mark.parametrize("make_net", [make_outlier_token_net, make_offset_channel_net])
def test_ranges_file_stores_every_transform(make_net):
    run = calibrate_model(make_net(), TOKEN_BATCHES)
    run.run_test(TOKEN_BATCHES[:1], "simulated")
    run.qat.save_ranges("saved.json")
    trainer = make_trainer(QATCallback(ranges="saved.json"))
    trainer.test(run.task, make_loader(TOKEN_BATCHES[:1]), verbose=False)
    assert torch.equal(*run.task.results)


def test_imported_ranges_stay_fixed_during_training(capsys):
    Path("imported.json").write_text(json.dumps({"stem.0": 127 / 32, "net.block.a.0": 127 / 64}))
    run = fit_model(SmallResNet(), make_image_batches(*[4] * 12), qat={"ranges": "imported.json"})
    ranges = export_ranges(run.qat)
    assert ranges["net.stem.0"] == 127 / 32
    assert ranges["net.block.a.0"] == ranges["net.block:add0.1"] == 127 / 64
    assert run.list_layers(int8=False) == ["net.block.b.0", "net.head"]
    assert "imported.json has no range" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"net.O": 1}', r"names 'net.O', which matches no layer. Did you mean \['net.0'\]"),
        ('{"net.0": 0}', "invalid at net.0"),
        ('{"net.0": NaN}', "invalid at net.0"),
        ('{"net.0": {"scale": 1}}', "invalid at net.0"),
        ('{"net.0": 1, "net.0": 2}', "twice"),
        ('{"net.0": {"range": 1, "factors": [1, 1]}}', "2 factors"),
        ('{"format": 3, "ranges": {}}', "format 3"),
        ('{"net.0": 1', "cannot be read as JSON"),
        ("[1]", "top level"),
    ],
)
def test_invalid_ranges_file_is_rejected(content, message):
    Path("invalid.json").write_text(content)
    loader = make_loader(make_image_batches(2))
    with pytest.raises(LightningTRTError, match=message):
        make_trainer(QATCallback(ranges="invalid.json")).test(Task(make_conv_block(3, 4)), loader)


@pytest.mark.filterwarnings("error:Optimizing the ranges")
def test_layers_that_run_without_gradients_are_calibrated_like_others():
    def calibrate_ranges(call_module):
        torch.manual_seed(0)
        net = Lambda(lambda self, x: call_module(self.body, x), body=make_uneven_depthwise_net())
        return export_ranges(calibrate_model(net, make_image_batches(16, 16)).qat)

    expected = calibrate_ranges(nn.Module.__call__)
    assert "factors" in expected["net.body.2"]
    assert calibrate_ranges(torch.no_grad()(nn.Module.__call__)) == expected
    assert calibrate_ranges(partial(checkpoint, use_reentrant=True)) == expected
    assert calibrate_ranges(torch.inference_mode()(nn.Module.__call__)).keys() == expected.keys()
