"""`distillation_steps` of `calibrate` and `quantize`."""

import copy
import json
from pathlib import Path

import pytest
import torch
from torch import nn

import lightning_trt
from lightning_trt import LightningTRTError, QATCallback
from lightning_trt.calibration import bias_training, distillation, float_fallback
from lightning_trt.calibration.holdout import compute_output_error
from lightning_trt.calibration.range_fitting import RangeProfile, fit_quantizer
from lightning_trt.quant.activations import ActivationQuantizer
from lightning_trt.quant.formats import INT4, INT8
from lightning_trt.quant.observer import Observer
from tests.harness import (
    Task,
    calibrate_model,
    compute_relative_error,
    export_ranges,
    make_image_batches,
    make_loader,
    make_trainer,
    measure_quantization_error,
)

WIDTH = 128


class MaskedEncoder(nn.Module):
    """Pools the unmasked tokens, so that a statistic of all of a layer's inputs misleads."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))

    def forward(self, tokens, mask):
        return (self.layers(tokens) * mask[..., None]).sum(1)


def make_token_batches(batch_count, seed=0):
    """Return tokens from a small subspace, followed by padding that is noise of a larger norm."""
    basis = torch.randn(8, WIDTH, generator=torch.Generator().manual_seed(0)) / 3
    generator = torch.Generator().manual_seed(seed + 1)
    mask = (torch.arange(8) < 4).float().expand(8, 8)

    def make_batch():
        tokens = torch.randn(8, 4, 8, generator=generator) @ basis
        return torch.cat([tokens, torch.randn(8, 4, WIDTH, generator=generator)], 1), mask

    return [make_batch() for _ in range(batch_count)]


def make_convolutional_network():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(3, 16, 3, stride=2, padding=1),
        nn.BatchNorm2d(16),
        nn.ReLU(inplace=True),
        nn.Conv2d(16, 16, 3, padding=1, groups=16),
        nn.ReLU6(),
        nn.Conv2d(16, 32, 1, groups=2),
        nn.ConvTranspose2d(32, 8, 2, stride=2),
    ).eval()


def test_distillation_halves_the_error_of_four_bit_weights_and_keeps_the_model():
    net = MaskedEncoder()
    original = copy.deepcopy(net.state_dict())
    batches = make_token_batches(24)
    options = {"formats": "int4-weights", "sensitivity": False}
    test_batches = make_token_batches(4, seed=1)
    calibrated = measure_quantization_error(calibrate_model(net, batches, **options), test_batches)

    run = calibrate_model(net, batches, distillation_steps=30, **options)

    assert measure_quantization_error(run, test_batches) < 0.5 * calibrated
    torch.testing.assert_close(net.state_dict(), original, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in net.parameters())
    expected = run.run_test(test_batches, "simulated")
    export_ranges(run.qat)
    restored = calibrate_model(net, batches[:1], ranges="ranges.json")
    assert compute_relative_error(restored.run_test(test_batches, "simulated"), expected) == 0


@pytest.mark.parametrize("formats", ["int8", "fp8", "int8-weights"])
def test_distillation_lowers_the_error_of_each_format(formats):
    batches = make_token_batches(24)
    runs = (
        calibrate_model(MaskedEncoder(), batches, distillation_steps=steps, formats=formats)
        for steps in (0, 30)
    )
    before, after = (measure_quantization_error(x, make_token_batches(4, seed=1)) for x in runs)
    assert after < before


def test_distillation_supports_each_kind_of_convolution(recwarn):
    batches = make_image_batches(*[8] * 12)
    runs = (
        calibrate_model(make_convolutional_network(), batches, distillation_steps=steps)
        for steps in (0, 12)
    )
    test_batches = make_image_batches(64, seed=1)
    before, after = (measure_quantization_error(run, test_batches) for run in runs)
    assert after < 1.02 * before
    assert not [x for x in recwarn if "Optimizing the ranges" in str(x.message)]


def test_each_stage_is_discarded_if_it_is_worse_on_held_out_batches(monkeypatch):
    def clip_everything(profile, layers):
        quantizer = copy.copy(profile.quantizer)
        quantizer.scale = quantizer.scale / 16
        return quantizer

    def add_large_biases(modules, state, calls):
        for quantizer in state.weight_quantizers.values():
            quantizer.bias_correction = torch.ones(())

    def distill_ranges(step_count):
        net = make_convolutional_network()
        batches = make_image_batches(*[8] * 12)
        run = calibrate_model(net, batches, distillation_steps=step_count, calibration_batches=2)
        run.qat.save_ranges("ranges.json")
        return json.loads(Path("ranges.json").read_text())

    calibrated = distill_ranges(0)
    monkeypatch.setattr(distillation, "fit_quantizer", clip_everything)
    distilled = distill_ranges(6)
    assert distilled["ranges"] == calibrated["ranges"]
    assert distilled["offsets"] != calibrated["offsets"]

    monkeypatch.setattr(distillation, "correct_biases", add_large_biases)
    monkeypatch.setattr(bias_training, "_LEARNING_RATE", 1.0)
    assert distill_ranges(6) == calibrated


def test_distillation_covers_the_last_batches_of_long_data():
    batches = make_image_batches(*[4] * 100, shape=(16, 4, 4))
    batches[50:] = [(x * 4,) for (x,) in batches[50:]]
    torch.manual_seed(0)
    run = calibrate_model(nn.Conv2d(16, 16, 1), batches, distillation_steps=12)
    assert measure_quantization_error(run, batches[-8:]) < 0.02


def test_bias_training_tolerates_non_finite_samples(monkeypatch):
    errors = []
    measure_errors = distillation.measure_output_errors

    def record_errors(*args):
        errors[:] = measure_errors(*args)
        return errors

    monkeypatch.setattr(distillation, "measure_output_errors", record_errors)
    batches = make_token_batches(8)
    for tokens, _ in batches[1:]:
        tokens[0, 0, 0] = torch.nan
    calibrate_model(MaskedEncoder(), batches, distillation_steps=6)
    assert errors[2] < 2 * errors[1]


def test_bias_training_keeps_its_schedule_if_batches_are_halved(monkeypatch):
    class MemoryLimitedEncoder(MaskedEncoder):
        def forward(self, tokens, mask):
            output = super().forward(tokens, mask)
            if output.requires_grad and len(tokens) > 4:
                raise torch.OutOfMemoryError
            return output

    rates = []
    monkeypatch.setattr(torch.optim.Adam, "step", lambda x: rates.append(x.param_groups[0]["lr"]))
    calibrate_model(MemoryLimitedEncoder(), make_token_batches(8), distillation_steps=9)
    assert len(rates) == 6
    assert rates == sorted(rates, reverse=True)
    assert rates[-1] > 0


@pytest.mark.filterwarnings("error:Optimizing the ranges")
def test_distillation_supports_writes_to_the_input_of_a_layer():
    class InPlaceResidual(nn.Linear):
        def forward(self, x):
            x += super().forward(x)
            return x

    layer = InPlaceResidual(16, 16)
    net = nn.Sequential(nn.Linear(16, 16), layer, layer)
    batches = make_image_batches(*[8] * 8, shape=(16,))
    run = calibrate_model(net, batches, distillation_steps=6, formats="int8-weights")
    assert measure_quantization_error(run, batches) < 0.02


@pytest.mark.parametrize("actual", [[], [torch.ones(0)], [torch.arange(2.0)]])
def test_missing_output_or_other_shape_counts_as_an_error(actual):
    assert float(compute_output_error(actual, [torch.arange(3.0)])) == 1


@pytest.mark.parametrize("is_still_needed", [True, False])
def test_fallback_is_dropped_only_if_the_error_stays_below_calibration(
    monkeypatch, is_still_needed
):
    """The first selection gives a layer INT8 weights, and the one after distillation does not."""
    reasons = iter([{"net.layers.2": "sensitive"}, {}])
    apply_fallbacks = float_fallback.apply_fallbacks
    monkeypatch.setattr(
        float_fallback,
        "apply_fallbacks",
        lambda plan, errors, _: apply_fallbacks(plan, errors, next(reasons)),
    )
    # The errors of calibration, the fitted state, the trained state and the one without fallback.
    errors = [1.0, 0.9, 0.8, 1.1 if is_still_needed else 0.801]
    monkeypatch.setattr(
        distillation, "measure_output_errors", lambda _, __, states, ___: errors[: len(states)]
    )
    batches = make_token_batches(8)
    run = calibrate_model(MaskedEncoder(), batches, distillation_steps=3, formats="int4-weights")
    formats = [point.weight_format for point in run.qat.controller.run_state.state.active_points]
    assert formats == [INT4, INT8 if is_still_needed else INT4]


def test_output_without_floats_has_its_fraction_of_differing_values():
    assert float(compute_output_error(torch.tensor([0, 1, 2, 0]), torch.arange(4))) == 0.25


def test_quantize_distills_on_a_generator(tmp_path):
    net = MaskedEncoder().eval()
    options = {"formats": "int4-weights", "sensitivity": False, "baseline": False}
    inputs = make_token_batches(1, seed=1)[0]
    errors = []
    for steps in (0, 30):
        batches = iter(make_token_batches(24))
        lightning_trt.quantize(
            net, batches, tmp_path / "export", distillation_steps=steps, **options
        )
        errors.append(
            compute_relative_error(
                lightning_trt.load(tmp_path / "export")(*inputs), net(*inputs).detach()
            )
        )
    assert errors[1] < 0.5 * errors[0]


@pytest.mark.parametrize(
    ("batch_count", "steps", "error", "message"),
    [
        (3, 10, LightningTRTError, "needs at least 4 batches.*the data has 3"),
        (8, -1, ValueError, "`distillation_steps` is -1"),
        (8, 0.5, ValueError, "`distillation_steps` is 0.5"),
    ],
)
def test_invalid_distillation_arguments_are_rejected(batch_count, steps, error, message):
    with pytest.raises(error, match=message):
        calibrate_model(MaskedEncoder(), make_token_batches(batch_count), distillation_steps=steps)


def test_distillation_rejects_fixed_ranges(tmp_path):
    (path := tmp_path / "ranges.json").write_text('{"net.layers.0": 1.0}')
    qat = QATCallback(ranges=path)
    loader = make_loader(make_token_batches(4))
    with pytest.raises(ValueError, match="which `ranges` fixes"):
        qat.calibrate(make_trainer(qat), Task(MaskedEncoder()), loader, distillation_steps=4)


@pytest.mark.parametrize("initial_amax", [0.5, 2.0])
def test_fitted_range_ends_at_a_hard_bound(initial_amax):
    generator = torch.Generator().manual_seed(0)
    scale = torch.tensor(initial_amax / INT8.quant_max)
    profile = RangeProfile(ActivationQuantizer(INT8, Observer(scale.device), scale))
    values = torch.rand(64, 16, 8, generator=generator) * 2 - 1
    profile.add_batch(values, -1, 1.0, torch.randn(values.shape, generator=generator))
    assert float(fit_quantizer(profile, []).amax) == pytest.approx(1.0, abs=0.05)
