"""The histogram observer, and the calibration methods that choose an amax from it."""

import math

import pytest
import torch
from hypothesis import given, settings, strategies

from lightning_trt.quant.activations import ActivationQuantizer, choose_scales
from lightning_trt.quant.amax import CALIBRATION_METHODS, choose_amax
from lightning_trt.quant.formats import INT8
from lightning_trt.quant.observer import Observer, decay_observers

EXTREME_FLOATS = strategies.one_of(
    strategies.sampled_from([0.0, math.nan, math.inf, -math.inf]),
    strategies.builds(
        lambda sign, exponent: sign * 10.0**exponent,
        strategies.sampled_from([1, -1]),
        strategies.floats(-30, 30),
    ),
)


def observe_batches(*batches, device="cpu"):
    observer = Observer(torch.device(device))
    for batch in batches:
        observer.observe_tensor(batch.to(device))
    return observer


def compute_amax(observer, method):
    return choose_amax([observer], method).item()


@pytest.mark.parametrize("method", CALIBRATION_METHODS)
@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(strategies.lists(strategies.lists(EXTREME_FLOATS, max_size=6), min_size=1, max_size=6))
def test_scale_is_positive_and_memory_is_constant_for_any_batches(method, batches):
    quantizer = ActivationQuantizer(INT8, Observer(torch.device("cpu")))
    histogram_bytes = quantizer.observer.counts.nbytes
    for batch in batches:
        quantizer.observer.observe_tensor(torch.tensor(batch))
        choose_scales([quantizer], method)
        assert 0 < quantizer.scale < math.inf
        assert quantizer.observer.counts.nbytes == histogram_bytes
    finite_batches = [batch for batch in batches if all(map(math.isfinite, batch))]
    abs_max = max((abs(value) for batch in finite_batches for value in batch), default=0)
    if abs_max:
        assert quantizer.scale * 127 <= abs_max * 1.05
        assert method != "max" or quantizer.scale * 127 >= abs_max * 0.95


@pytest.mark.parametrize("method", CALIBRATION_METHODS)
def test_amax_is_unaffected_by_a_first_batch_of_tiny_values(method):
    observer = observe_batches(torch.rand(5000) * 1e-19, torch.rand(5000) * 10)
    assert 8 < compute_amax(observer, method) <= 10


@pytest.mark.parametrize("method", CALIBRATION_METHODS)
def test_amax_of_a_constant_is_its_magnitude(method):
    observer = observe_batches(torch.full((100,), -3.3))
    assert compute_amax(observer, method) == pytest.approx(3.3, rel=0.04)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_calibration_methods_match_their_definitions(device):
    x = torch.distributions.Laplace(0.0, 1.0).sample((100_000,))
    observer = observe_batches(x, device=device)
    assert compute_amax(observer, "max") == x.abs().max()
    percentile = x.abs().quantile(0.9999).item()
    assert compute_amax(observer, "percentile") == pytest.approx(percentile, rel=0.04)

    def compute_mse(amax):
        return ((x / amax * 127).round().clamp(-128, 127) * amax / 127 - x).square().mean()

    min_mse = min(map(compute_mse, torch.linspace(3, 15, 100).tolist()))
    assert compute_mse(compute_amax(observer, "mse")) < 1.03 * min_mse
    outlier_observer = observe_batches(x, torch.tensor([100.0]), device=device)
    assert 5 < compute_amax(outlier_observer, "entropy") < 20


def test_observer_samples_every_channel_of_a_large_tensor_and_keeps_abs_max():
    x = torch.ones(64, 32, 32, 8)
    x[..., 5] = 4
    x[3, 3, 3, 3] = 100
    observer = observe_batches(x.permute(0, 3, 1, 2))
    counts = observer.counts[observer.counts > 0]
    assert observer.abs_max == 100
    assert counts[1] / counts.sum() == pytest.approx(1 / 8, rel=0.01)


def test_histogram_counts_are_exact_beyond_2_to_the_24():
    unit_count = observe_batches(torch.ones(1)).counts.max()
    observer = observe_batches(*[torch.ones(1 << 17)] * 129, torch.ones(1))
    assert observer.counts.max() == unit_count * ((129 << 17) + 1)


def test_merged_observers_equal_one_observer_of_all_batches():
    small = torch.randn(1000)
    large = torch.randn(1000) * 10
    merged = observe_batches(small)
    merged.merge_dict(observe_batches(large).to_dict())
    assert torch.equal(merged.counts, observe_batches(small, large).counts)
    assert merged.abs_max == large.abs().max()


def test_decay_removes_an_old_outlier():
    observer = observe_batches(torch.tensor([1000.0]))
    for _ in range(6):
        decay_observers([observer])
        observer.observe_tensor(torch.rand(100))
    assert compute_amax(observer, "max") < 1.1
