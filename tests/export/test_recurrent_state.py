"""Inputs whose batch is not axis 0 serve any batch size, and the manifest has output shapes."""

import pytest
import torch
from torch import nn

import lightning_trt
from lightning_trt.artifact import conditions, shapes
from lightning_trt.cli import main
from tests.build.triton_config import parse_config
from tests.harness import compute_relative_error, fit_model
from tests.models import Lambda


def make_streaming_net(rnn):
    def forward(self, x, state):
        return self.rnn(self.encoder(x), state)

    return Lambda(forward, encoder=nn.Linear(16, 16), rnn=rnn).eval()


def make_lstm_arguments(batch_size):
    return torch.randn(batch_size, 4, 16), tuple(torch.randn(2, 2, batch_size, 16))


@pytest.mark.reference
@pytest.mark.parametrize("batch_size", [8, 2], ids=["distinct", "equal-to-layer-count"])
def test_lstm_state_serves_batch_1(batch_size, capsys):
    net = make_streaming_net(nn.LSTM(16, 16, 2, batch_first=True))
    batches = [make_lstm_arguments(batch_size) for _ in range(4)]
    report = lightning_trt.quantize(net, batches, "export", baseline=False)
    assert not report["coverage"]["rejected_at_batch_1"]
    assert report["parts"][0]["batch_size"] == batch_size
    loaded = lightning_trt.load("export")
    (partition,) = loaded.manifest.partitions
    assert [spec.batch_axis for spec in partition.inputs] == [0, 1, 1]
    assert [spec.shape for spec in partition.outputs[1:]] == [(2, "batch", 16)] * 2
    arguments = make_lstm_arguments(1)
    with torch.no_grad():
        assert compute_relative_error(loaded(*arguments), net(*arguments)) < 0.03
    assert loaded(*make_lstm_arguments(0))[1][0].shape == (2, 0, 16)
    assert main(["triton", "export", "repo", "--onnx"]) == 0
    assert parse_config().max_batch_size == 0
    assert "is on axis 1" in capsys.readouterr().err


def test_sequence_first_gru_widens_its_batch_in_a_test():
    def make_arguments(batch_size):
        return torch.randn(5, batch_size, 16), torch.randn(3, batch_size, 16)

    run = fit_model(make_streaming_net(nn.GRU(16, 16, 3)), [make_arguments(3)] * 2)
    run.assert_matches_simulation([make_arguments(size) for size in (3, 1, 6)])
    (partition,) = run.manifest.partitions
    assert [spec.profile_text for spec in partition.inputs] == ["[1..5, 1..6, 16]", "[3, 1..6, 16]"]
    assert [partition.find_batch_axis(spec) for spec in partition.outputs] == [1, 1]


def test_output_shape_expressions_give_the_actual_shapes():
    def forward(self, x):
        y = self.layer(x)
        return y, y.flatten(0, 1), y.mean(), y[y > 0]

    net = Lambda(forward, layer=nn.Conv1d(4, 8, 3, stride=2)).eval()
    lightning_trt.quantize(net, [torch.randn(4, 4, n) for n in (9, 20)], "export", baseline=False)
    loaded = lightning_trt.load("export")
    (partition,) = loaded.manifest.partitions
    *dense_specs, ragged_spec = partition.outputs
    assert ragged_spec.shape == (None,)
    for shape in [(1, 4, 9), (3, 4, 14), (4, 4, 19)]:
        sizes = shapes.get_dynamic_sizes(partition, {"input_0": shape})
        for spec, output in zip(dense_specs, loaded(torch.randn(shape)), strict=False):
            predicted = [conditions.evaluate_expression(str(size), sizes) for size in spec.shape]
            assert predicted == list(output.shape)
