"""The batch axis of each input is found from the model's behavior."""

import pytest
import torch
from torch import nn

from lightning_trt.capture.batch_axes import BatchAxisFinder
from lightning_trt.capture.calls import Call
from lightning_trt.capture.modules import Modules
from tests.models import Lambda


def annotate_call(net, *args):
    return BatchAxisFinder(Modules(net.eval())).annotate_call(
        Call.from_arguments("", net, args, {})
    )


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize(
    ("batch_size", "length", "layer_count"), [(8, 4, 2), (2, 5, 2), (3, 3, 3), (1, 1, 1), (1, 4, 2)]
)
@pytest.mark.parametrize("rnn_class", [nn.GRU, nn.LSTM])
def test_recurrent_state_has_its_batch_on_axis_1(
    rnn_class, batch_size, length, layer_count, batch_first
):
    x = torch.randn(batch_size, length, 8)
    states = tuple(torch.randn(2, layer_count, batch_size, 8))
    call = annotate_call(
        rnn_class(8, 8, layer_count, batch_first=batch_first),
        x if batch_first else x.transpose(0, 1),
        states if rnn_class is nn.LSTM else states[0],
    )
    state_count = 2 if rnn_class is nn.LSTM else 1
    assert list(call.batched_axes.values()) == [0 if batch_first else 1, *[1] * state_count]
    assert call.batch_size == batch_size


def test_mask_whose_length_equals_the_batch_size_has_no_batch_axis():
    padding = torch.arange(4) >= torch.tensor([4, 3, 2, 4])[:, None]
    causal = torch.ones(4, 4, dtype=torch.bool).triu(1)
    layer = nn.TransformerEncoderLayer(8, 2, 8)
    call = annotate_call(layer, torch.randn(4, 4, 8), causal, padding)
    assert call.batch_axes == {"src": 1, "src_mask": None, "src_key_padding_mask": 0}


def test_random_output_with_merged_axes_confirms_the_batch_axis():
    def forward(self, x):
        y = self.rnn(x)[0].flatten(0, 1)
        return y, y + torch.randn_like(y)

    call = annotate_call(Lambda(forward, rnn=nn.GRU(8, 8)), torch.randn(5, 6, 8))
    assert call.batched_axes == {"input_0": 1}


def test_model_that_mixes_samples_has_no_confirmed_batch_axis():
    net = Lambda(lambda self, x: self.layer(x - x.mean(0)), layer=nn.Linear(8, 8))
    call = annotate_call(net, torch.randn(6, 8))
    assert (call.batch_axes, call.batch_size) == (None, 6)


def test_split_batch_splits_each_tensor_along_its_own_axis():
    gru = nn.GRU(8, 8, 2, batch_first=True)
    call = annotate_call(gru, torch.randn(6, 4, 8), torch.randn(2, 6, 8))
    states = [part.run_module(gru)[1] for part in call.split_batch(2)]
    assert len(states) == 3
    torch.testing.assert_close(torch.cat(states, 1), call.run_module(gru)[1])
