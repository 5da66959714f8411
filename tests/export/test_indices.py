"""A loaded export rejects exactly the indices that torch rejects."""

from itertools import product

import numpy as np
import pytest
import torch
from torch import nn

from lightning_trt import LightningTRTError, load, quantize


class LookupNet(nn.Module):
    """Each argument after `x` is used as an index through different operators."""

    def __init__(self):
        super().__init__()
        self.large = nn.Embedding(8, 16)
        self.small = nn.Embedding(3, 16)
        self.bag = nn.EmbeddingBag(5, 16)
        self.layer = nn.Linear(16, 16)
        self.register_buffer("offsets", torch.tensor([0, 4]))

    def forward(self, x, columns, fields, signed, clamped, bagged, floats, positions, selected):
        first, second = columns.unbind(1)
        y = self.large(first) + self.small(second) + self.bag(bagged)
        y = y + self.large(floats[:, -1].long())
        pairs = self.large(fields + self.offsets) + self.small.weight[signed]
        y = y + (pairs + self.small(clamped.clamp(0, 2))).sum(1)
        y = self.layer(x + y[:, None])
        gathered = y.gather(1, positions[..., None].expand(-1, -1, 16))
        return gathered, torch.cat([y, y[:, :1]], 1).index_select(1, selected)


def make_batch(batch_size, length):
    columns, fields, signed, clamped, bagged, floats, positions = torch.randint(
        2, (7, batch_size, 2)
    )
    indices = columns, fields.int(), signed, clamped, bagged, floats.float(), positions
    return torch.randn(batch_size, length, 16), *map(torch.clone, indices), torch.tensor([0, 1, 1])


@pytest.mark.rtx_compile
def test_index_checks_agree_with_torch():
    model = LookupNet().eval()
    batches = [make_batch(4, 3), make_batch(4, 6)]
    assert not quantize(model, batches, "export", baseline=False, sensitivity=False)["partial"]
    loaded = load("export", "onnxruntime")
    outcomes = set()
    for length, argument_index, column, index in product(
        (3, 5), range(1, 9), (0, -1), range(-5, 9)
    ):
        batch = make_batch(4, length)
        batch[argument_index][..., column] = index
        try:
            model(*batch)
        except (IndexError, RuntimeError):
            outcomes.add((argument_index, False))
            with pytest.raises(LightningTRTError, match=f"holds the index {index} at"):
                loaded(*batch)
        else:
            outcomes.add((argument_index, True))
            assert np.isfinite(loaded(*(tensor.numpy() for tensor in batch))[0]).all()
    assert outcomes == set(product(range(1, 9), (False, True))) - {(4, False)}
