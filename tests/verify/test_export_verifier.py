"""A loaded export either matches the model or raises an error."""

import random
from itertools import product
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_trt import LightningTRTError, QATCallback, TRTExportCallback, load, quantize
from lightning_trt.artifact import export_store
from lightning_trt.export import exporter
from lightning_trt.simulation import replay
from lightning_trt.verify.export_verifier import ExportVerifier
from tests.harness import Task, compute_relative_error, fit_model, make_image_batches, make_trainer
from tests.mlp import make_mlp, make_vector_batches
from tests.models import Lambda, make_conv_block


def compute_normalized_rmse(actual, expected):
    """Return the RMSE, divided by the standard deviation of `expected` over the batch."""
    return float((actual - expected).norm() / (expected - expected.mean(0)).norm())


def make_output_offset_net():
    return Lambda(lambda self, x: self.mlp(x) / 10 + 293, mlp=make_mlp())


def make_bias_offset_net():
    net = make_mlp()
    net[2].bias.data[3] = 293
    return net


def make_warping_net():
    def forward(self, x):
        columns = torch.arange(x.shape[-1]) + self.flow(x)[:, 0]
        grid = torch.stack([2 * columns / (x.shape[-1] - 1) - 1, torch.zeros_like(columns)], -1)
        return self.last(F.grid_sample(x, grid, align_corners=True))

    return Lambda(forward, flow=make_conv_block(4, 1), last=nn.Conv2d(4, 4, 1))


@pytest.mark.parametrize(
    ("make_net", "shape", "channel"),
    [
        (make_output_offset_net, (16,), 0),
        (make_bias_offset_net, (16,), 3),
        (make_warping_net, (4, 1, 1920), 0),
    ],
    ids=["offset", "offset-in-one-channel", "coordinates"],
)
def test_values_that_need_more_precision_than_fp16_are_accurate(make_net, shape, channel):
    run = fit_model(Task(make_net(), lr=0), make_image_batches(8, 8, shape=shape))
    run.trainer.save_checkpoint("saved.ckpt")
    export = TRTExportCallback("from_checkpoint")
    export.export(make_trainer(QATCallback(), export), Task(make_net()), "saved.ckpt")
    (x,) = make_image_batches(8, shape=shape, seed=1)[0]
    expected = run.task.net.eval()(x).detach()[:, channel]
    for directory in ("export", "from_checkpoint"):
        assert compute_normalized_rmse(load(directory)(x)[:, channel], expected) < 0.1


def test_export_from_checkpoint_uses_stored_statistics_or_stays_in_fp32(capsys):
    def make_task():
        net = nn.Sequential(nn.Embedding(9, 16), *make_mlp(), nn.Linear(16, 16))
        net[0].weight.data[2:] *= 1e5
        return Task(net, lr=0)

    tokens = torch.randint(9, (32,))
    run = fit_model(make_task(), [(tokens,)] * 2)
    run.trainer.save_checkpoint("complete.ckpt")
    checkpoint = torch.load("complete.ckpt")
    checkpoint["lightning_trt"]["statistics"] = {"inputs": {}, "peaks": {}, "coarse": []}
    torch.save(checkpoint, "no_statistics.ckpt")
    for name in ("complete", "no_statistics"):
        export = TRTExportCallback(name)
        export.export(make_trainer(QATCallback(), export), make_task(), f"{name}.ckpt")
        assert compute_relative_error(load(name)(tokens), run.task.net(tokens)) < 0.05
        assert ("stays in FP32" in capsys.readouterr().out) == (name == "no_statistics")


def test_incorrect_graph_is_not_published():
    def corrupt_graph(graph):
        for node in graph:
            node.op_type = "Sigmoid" if node.op_type == "Tanh" else node.op_type

    net = Lambda(lambda self, x: self.b(self.a(x).tanh()), a=make_mlp(), b=make_mlp())
    with mock.patch.object(exporter, "canonicalize_operators", corrupt_graph):
        run = fit_model(net, make_vector_batches(8, 8))
    assert "graph is wrong" in run.manifest.fallback_modules["net"]
    assert {partition.module for partition in run.manifest.partitions} == {"net.a", "net.b"}


def test_shape_profile_excludes_shapes_at_which_the_graph_is_incorrect():
    def forward(self, x):
        # For lengths up to 2, the traced graph differs from eager execution.
        return self.mlp(x if torch.compiler.is_exporting() or x.shape[1] > 2 else -x)

    batches = [(torch.randn(4, length, 16),) for length in (5, 8)]
    (partition,) = fit_model(Lambda(forward, mlp=make_mlp()), batches).manifest.partitions
    assert partition.inputs[0].profile_text == "[1..4, 5..8, 16]"


def test_requested_shape_at_which_the_file_fails_is_not_published():
    def forward(self, x):
        # The table has 8 rows, but tracing records no shape condition for that limit.
        return self.layer(x + self.table(torch.arange(x.shape[1], device=x.device)))

    net = Lambda(forward, table=nn.Embedding(8, 16), layer=nn.Linear(16, 16))
    shapes = {"input_0": [(1, 2, 16), (4, 6, 16), (4, 12, 16)]}
    with pytest.raises(LightningTRTError, match=r"asks for .*12, 16\).* graph that fails there"):
        quantize(net, [torch.randn(4, 6, 16)], "export", shapes=shapes)
    assert not Path("export/manifest.json").exists()


@pytest.mark.parametrize(
    ("method_name", "failing_shape", "expected_profiles"),
    [
        ("_run_session", (1, 6, 16), ["[2..4, 1..8, 16]"]),
        ("_run_session", (4, 8, 16), ["[1..4, 1..6, 16]", "[1..2, 1..8, 16]"]),
        ("_compute_expected", (1, 1, 16), ["[1..4, 6..8, 16]"]),
    ],
    ids=["file-at-batch-1", "file-at-max-shape", "model-at-min-shape"],
)
def test_shape_that_cannot_be_run_is_excluded_from_the_profile(
    method_name, failing_shape, expected_profiles, monkeypatch
):
    """As on a GPU, `can_run_call` does not confirm that `failing_shape` is valid."""
    original = getattr(ExportVerifier, method_name)

    def run_or_fail(self, call, **options):
        if call.shapes[0] == failing_shape:
            raise RuntimeError("out of range")
        return original(self, call, **options)

    monkeypatch.setattr(ExportVerifier, method_name, run_or_fail)
    monkeypatch.setattr(replay, "can_run_call", lambda _, call: call.shapes[0] != failing_shape)
    batches = [torch.randn(4, 6, 16), torch.randn(2, 8, 16)]
    quantize(nn.Linear(16, 16), batches, "export", baseline=False)
    partitions = export_store.read_manifest("export").partitions
    assert [partition.inputs[0].profile_text for partition in partitions] == expected_profiles


@pytest.mark.rtx_compile
def test_padded_transformer_encoder_matches_eval_mode():
    layer = nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 1, nn.LayerNorm(16))
    nn.init.normal_(encoder.norm.bias)
    net = Lambda(lambda self, x, mask: self.encoder(x, src_key_padding_mask=mask), encoder=encoder)
    x = torch.randn(4, 8, 16)
    right_padding = torch.arange(8) >= torch.tensor([[8], [4], [2], [3]])
    run = fit_model(net, [(x, right_padding)] * 2)
    run.assert_matches_simulation([(x, right_padding)])
    loaded = load("export")
    for padding in (right_padding, right_padding.flip(1)):
        with torch.no_grad():
            assert compute_relative_error(loaded(x, padding), net.eval()(x, padding)) < 0.03


@pytest.mark.rtx_compile
def test_nan_is_propagated_or_rejected():
    def forward(self, x, incomplete):
        return self.mlp((x + 9).log() + incomplete.nan_to_num())

    (x,) = make_vector_batches(8)[0]
    with_nans = torch.randn(8, 16).where(torch.rand(8, 16) < 0.8, torch.nan)
    run = fit_model(Lambda(forward, mlp=make_mlp()), [(x, with_nans)] * 2)
    loaded = load("export")
    outside_domain = x.clone()
    outside_domain[2, 5] = -10
    for result in (loaded(outside_domain, with_nans), *run.run_test([(outside_domain, with_nans)])):
        assert result.isnan().all(1).tolist() == [row == 2 for row in range(8)]
    message = "input 'input_0' holds NaN"
    with pytest.raises(LightningTRTError, match=message):
        loaded(with_nans.numpy(), with_nans.numpy())
    with pytest.raises(LightningTRTError, match=message):
        run.run_test([(with_nans, with_nans)])


BRANCHES = [
    lambda y, n: y if y.shape[1] > n else -y,
    lambda y, n: y if y.shape[1] == n else y.flip(1),
    lambda y, n: y if y.shape[1] % 3 else y / 2,
    lambda y, n: y - y.mean(0 if len(y) > 1 else 1, keepdim=True),
    lambda y, n: -y if len(y) == 1 and y.shape[1] == n else y,
    lambda y, n: y[:, :n] if y.shape[1] > n else y,
    lambda y, n: y * (0.5 if len(y) == 1 else 1),
]


class RandomNet(nn.Module):
    """Has shape-dependent branches, magnitudes and a call counter that `rng` selects."""

    def __init__(self, rng):
        super().__init__()
        self.first = nn.Linear(16, 16)
        self.shared = nn.Linear(16, 16, bias=False)
        self.branches = [(branch, rng.randrange(3, 12)) for branch in rng.sample(BRANCHES, 2)]
        self.scale = rng.choice([1, 0.02, 40])
        self.offset = rng.choice([0, 300, -5000])
        self.counter_use = rng.choice(["none", "write", "write", "read"])
        self.call_count = 0

    def forward(self, x):
        self.call_count += self.counter_use != "none"
        y = self.first(x)
        for branch, size in self.branches:
            y = branch(y, size)
        y = self.shared(y).tanh() + self.shared(self.scale * y.roll(1, 2)) / self.scale
        return y * (1 + self.call_count % 2 if self.counter_use == "read" else 1) + self.offset


@pytest.mark.parametrize("seed", range(8))
def test_loaded_export_matches_a_random_model_or_raises(seed):
    net = RandomNet(random.Random(seed))
    batches = [torch.randn(6, length, 16) for length in (4, 13, 13)]
    quantize(net, batches, "export", baseline=False)
    is_stateful = net.counter_use == "read"
    assert bool(export_store.read_manifest("export").fallback_modules) == is_stateful
    loaded = load("export")
    accepted_count = 0
    for batch_size, length in product(range(1, 8), range(1, 16)):
        x = torch.randn(batch_size, length, 16)
        try:
            actual = loaded(x)
        except LightningTRTError:
            continue
        accepted_count += 1
        expected = net(x).detach()
        assert actual.shape == expected.shape
        assert (actual - expected).square().mean().sqrt() < 0.05
    assert accepted_count >= (0 if is_stateful else 10)
