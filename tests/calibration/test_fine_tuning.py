"""Quantized training that starts from trained weights."""

import copy
import json
from pathlib import Path

import pytest
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import nn

from lightning_trt import QATCallback
from lightning_trt.calibration.fine_tuning import classify_weights
from lightning_trt.capture.modules import Modules
from tests.harness import (
    Task,
    calibrate_model,
    compute_relative_error,
    export_ranges,
    make_loader,
    make_trainer,
    measure_quantization_error,
    train_model,
)

WIDTH = 128


def make_structured_network():
    """Return an MLP whose weights have a decaying spectrum, as trained weights do."""
    torch.manual_seed(0)
    layers = [nn.Linear(WIDTH, WIDTH) for _ in range(3)]
    for layer in layers:
        left, _, right = torch.linalg.svd(layer.weight.detach())
        layer.weight.data = left * (4 / torch.arange(1, WIDTH + 1) ** 0.5) @ right
    return nn.Sequential(layers[0], nn.GELU(), layers[1], nn.GELU(), layers[2])


def make_batches(batch_count, seed=0):
    """Return batches of correlated features, of which four are 30 times as large as the rest."""
    mixing = torch.randn(16, WIDTH, generator=torch.Generator().manual_seed(0)) / 4
    mixing[:, :4] *= 30
    generator = torch.Generator().manual_seed(seed + 1)
    return [(torch.randn(16, 16, generator=generator) @ mixing,) for _ in range(batch_count)]


@pytest.mark.parametrize(
    "initialize",
    [nn.init.kaiming_normal_, nn.init.xavier_uniform_, nn.init.orthogonal_, nn.init.zeros_],
)
def test_initialized_weights_are_classified_as_untrained(initialize):
    net = nn.ModuleList([nn.Linear(16, 16), nn.Linear(1024, 32), nn.Conv2d(8, 64, 3)])
    for layer in net:
        initialize(layer.weight)
    assert classify_weights(Modules(net)) == {"0": False, "1": False, "2": False}


def test_structured_weights_are_classified_as_trained_and_small_ones_are_skipped():
    net = nn.Sequential(*make_structured_network(), nn.Linear(WIDTH, 4))
    assert classify_weights(Modules(net)) == {"0": True, "2": True, "4": True}


# Four-bit weights are deployed as trained, so they equal GPTQ's only while they hardly move.
@pytest.mark.parametrize(
    ("formats", "lr"),
    [("int8", 1e-6), ("int8-weights", 1e-6), ("fp8", 1e-6), ("int4-weights", 1e-8)],
)
def test_fine_tuning_error_matches_calibration(formats, lr):
    options = {"formats": formats, "sensitivity": False, "calibration_batches": 8}
    task = Task(make_structured_network(), lr=lr)
    trained = train_model(task, make_batches(40), **options)
    assert not torch.equal(task.net[0].weight, make_structured_network()[0].weight)
    calibrated = calibrate_model(copy.deepcopy(task.net), make_batches(8), **options)

    test_batches = make_batches(16, seed=1)
    expected = measure_quantization_error(calibrated, test_batches)
    assert 0 < measure_quantization_error(trained, test_batches) < 1.1 * expected


@pytest.mark.parametrize("formats", ["int8", "int4-weights"])
def test_ranges_file_reproduces_fine_tuned_simulation(formats):
    task = Task(make_structured_network(), lr=1e-4)
    trained = train_model(task, make_batches(24), formats=formats, sensitivity=False)
    trained.qat.save_ranges("ranges.json")
    assert json.loads(Path("ranges.json").read_text())["rounding"].keys() >= {"net.2", "net.4"}

    batches = make_batches(2, seed=1)
    restored = calibrate_model(copy.deepcopy(task.net), batches, ranges="ranges.json")
    torch.testing.assert_close(
        restored.run_test(batches, "simulated"), trained.run_test(batches, "simulated")
    )
    trained.assert_matches_simulation(batches)


@pytest.mark.parametrize("formats", ["int8", "int4-weights"])
def test_resumed_fine_tuning_equals_uninterrupted_run(formats):
    def fit_task(*callbacks, ckpt_path=None):
        task = Task(make_structured_network(), lr=1e-4)
        qat = QATCallback(formats=formats, sensitivity=False, calibration_batches=4)
        trainer = make_trainer(qat, *callbacks, max_epochs=3)
        trainer.fit(task, make_loader(make_batches(6)), ckpt_path=ckpt_path)
        assert qat.controller.run_state.progress.is_fine_tuning
        export_ranges(qat)
        return task.state_dict(), Path("ranges.json").read_text()

    expected_weights, expected_ranges = fit_task(ModelCheckpoint(".", "{step}", save_top_k=-1))
    for step in (6, 12):
        weights, ranges = fit_task(ckpt_path=f"step={step}.ckpt")
        torch.testing.assert_close(weights, expected_weights, rtol=0, atol=0)
        assert ranges == expected_ranges


def test_training_from_scratch_is_not_fine_tuning_after_float_steps():
    net = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))
    run = train_model(Task(net, lr=0.02), make_batches(24), start=12)
    assert any(classify_weights(Modules(net)).values())
    assert not run.qat.controller.run_state.progress.is_fine_tuning


@pytest.mark.parametrize("is_trained", [False, True])
def test_steps_before_first_validation_use_selected_transforms(is_trained):
    net = make_structured_network() if is_trained else nn.Sequential(nn.Linear(WIDTH, WIDTH))
    # Without smoothing, rounding erases all but four features.
    magnitudes = torch.ones(WIDTH).index_fill(0, torch.arange(4), 300)
    net[0].weight.data /= magnitudes
    batches = [(torch.randn(16, WIDTH) * magnitudes,) for _ in range(12)]
    expected = net(*batches[-1]).detach()
    step_outputs = []

    class RecordingTask(Task):
        def training_step(self, batch):
            step_outputs.append(self.net(*batch))
            return step_outputs[-1].sum()

    run = train_model(RecordingTask(net, lr=0), batches, calibration_batches=4)
    assert run.qat.controller.run_state.progress.is_fine_tuning == is_trained
    assert 0 < compute_relative_error(step_outputs[-1].detach(), expected) < 0.1


@pytest.mark.parametrize("is_norm_training", [False, True])
def test_training_batch_norm_disables_fine_tuning(is_norm_training):
    net = make_structured_network().append(nn.BatchNorm1d(WIDTH).train(is_norm_training))
    run = train_model(Task(net, lr=1e-8), make_batches(16))
    assert run.qat.controller.run_state.progress.is_fine_tuning != is_norm_training


def test_fine_tuning_keeps_calibrated_scales_when_inputs_grow():
    def train_on_inputs(factor):
        batches = make_batches(8) + [(factor * x,) for (x,) in make_batches(24, seed=1)]
        task = Task(make_structured_network(), lr=0)
        run = train_model(task, batches, calibration_batches=8)
        quantizers = run.qat.controller.run_state.progress.state.activation_quantizers
        return {name: float(quantizer.scale) for name, quantizer in quantizers.items()}

    assert train_on_inputs(1.5) == train_on_inputs(1)
