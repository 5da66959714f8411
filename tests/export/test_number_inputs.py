"""A Python number that varies between calls is an input if it only enters arithmetic."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lightning_trt
from lightning_trt import LightningTRTError
from lightning_trt.capture.call_log import CallLog
from lightning_trt.capture.calls import Call
from lightning_trt.capture.modules import Modules
from lightning_trt.export.number_inputs import NumberInputs
from tests.harness import Task, calibrate_model, compute_relative_error
from tests.models import Lambda


def ignore_conversion_error(x, t):
    try:
        return x * t * len(range(t))
    except Exception:
        return x * t


ARITHMETIC_USES = {
    "operators": lambda self, x, t: (1 - t / 10) * x + 2**-t - x / (t % 4 + 1) ** 2,
    "tensor": lambda self, x, t: x + torch.tensor([[t], [3], [t + 1], [0]], dtype=x.dtype),
    "full": lambda self, x, t: x + torch.full((len(x), 1), float(t)) + x.new_full((8,), t),
    "math": lambda self, x, t: x * math.cos(t) * max(t, 0.5),
    "lookup": lambda self, x, t: x * self.layer.bias[t],
    "type test": lambda self, x, t: x * t if isinstance(t, int) else x,
}
CONSTANT_USES = {
    "branch": lambda self, x, t: x * t if t > 100 else x + t,
    "loop": lambda self, x, t: sum(x * t for _ in range(t)),
    "size": lambda self, x, t: x.repeat(t, 1) * t,
    "slice": lambda self, x, t: x[:t] * t,
    "key": lambda self, x, t: x * t * {50: 2}.get(t, 1),
    "weight": lambda self, x, t: F.linear(x, self.layer.weight * t),
    "adapter scale": lambda self, x, t: self.layer(x) + t * self.up(self.down(x)),
    "merged scale": lambda self, x, t: (self.layer(x) + self.up(self.down(x))) * t,
    "exact type test": lambda self, x, t: x * t if type(t) is int else x - t,
    "caught error": lambda self, x, t: ignore_conversion_error(x, t),
    "unread": lambda self, x, t: x,
}


@pytest.mark.parametrize("name", ARITHMETIC_USES | CONSTANT_USES)
def test_varying_number_is_converted_only_for_arithmetic(name):
    use = (ARITHMETIC_USES | CONSTANT_USES)[name]
    layers = {"layer": nn.Linear(8, 8), "down": nn.Linear(8, 2), "up": nn.Linear(2, 8)}
    net = Lambda(lambda self, x, t: self.layer(use(self, x, t).relu()), **layers).eval()
    number_inputs = NumberInputs(Modules(net), CallLog())
    calls = [Call.from_arguments("", net, (torch.randn(4, 8), t), {}) for t in (2, 2, 3)]
    is_converted = [bool(number_inputs.convert_call(call).number_paths) for call in calls]
    assert is_converted == [False, False, name in ARITHMETIC_USES]
    assert "float" not in globals() and math.cos.__module__ == "math"


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Linear(16, 16)
        self.first = nn.Conv2d(16, 16, 1)
        self.second = nn.Conv2d(16, 16, 1)
        self.register_buffer("noise_levels", torch.linspace(1, 0.1, 1000))

    def forward(self, x, timestep, guidance=1.0):
        angles = torch.full((x.shape[0], 1), timestep) * 0.5 ** torch.arange(8)
        embedding = self.embedding(torch.cat([angles.sin(), angles.cos()], 1))
        hidden = self.first(x * self.noise_levels[timestep]) + embedding[:, :, None, None]
        return self.second(hidden.relu()) * math.sqrt(guidance)


@pytest.mark.rtx_compile
@pytest.mark.reference
@torch.no_grad()
def test_quantized_export_accepts_unseen_numbers_in_load_and_attach():
    net = Denoiser().eval()
    batches = [(torch.randn(4, 16, 4, 4), t, 1 + t / 500) for t in range(0, 1000, 80)]
    report = lightning_trt.quantize(net, batches, "export", baseline=False)
    errors = report["closeness"]["float"]
    assert errors["worst_call_error"] > 1.2 * errors["relative_error"]
    assert not report["parts"][0]["uncompiled"]
    loaded = lightning_trt.load("export")
    (partition,) = loaded.manifest.partitions
    assert [spec.number_types for spec in partition.inputs] == [(), ("int",), ("float", "int")]
    x = torch.randn(1, 16, 4, 4)
    for numbers in [(7, 2.5), (333, 2), (501,)]:
        actual = loaded(x, *numbers)
        assert compute_relative_error(actual, net(x, *numbers)) < 0.05
        assert (loaded(x.numpy(), *numbers) == actual.numpy()).all()
        with loaded.attach(net):
            assert net(x, *numbers).equal(actual)
    with pytest.raises(LightningTRTError, match=r"timestep must be a Python int, not 2\.5"):
        loaded(x, 2.5)
    with pytest.raises(LightningTRTError, match=r"index 1000 .* out of range"):
        loaded(x, 1000)


def test_sampling_loop_in_a_test_step_publishes_one_partition():
    class SamplingTask(Task):
        def test_step(self, batch):
            self.results += [self.net(batch[0], timestep) for timestep in np.arange(0, 1000, 25)]

    batches = [(torch.randn(4, 16, 4, 4), np.int64(0))] * 2
    run = calibrate_model(SamplingTask(Denoiser()), batches)
    run.assert_matches_simulation(batches[:1])
    (partition,) = run.manifest.partitions
    assert (partition.name, partition.inputs[1].number_types) == ("model", ("int",))
    # Calls beyond the first 8 are compared too.
    assert run.export.report["closeness"]["float"]["samples"] > 4 * 8


@torch.no_grad()
def test_number_that_selects_a_branch_has_a_partition_for_each_value():
    def forward(self, x, t):
        return self.layer(x) * t if t > 2 else -self.layer(x)

    net = Lambda(forward, layer=nn.Linear(16, 16)).eval()
    x = torch.randn(8, 16)
    lightning_trt.quantize(net, [(x, 1), (x, 3)], "export", baseline=False)
    loaded = lightning_trt.load("export")
    assert all(compute_relative_error(loaded(x, t), net(x, t)) < 0.03 for t in (1, 3))
    with pytest.raises(LightningTRTError, match="exported as 3, not 4"):
        loaded(x, 4)
