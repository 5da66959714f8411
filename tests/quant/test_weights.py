import pytest
import torch

from lightning_trt.quant.formats import INT8
from lightning_trt.quant.weights import WeightQuantizer, compute_checksum, is_same_checksum


@pytest.mark.parametrize("axis", [0, 1, None])
def test_fake_quantized_weight_equals_exported_weight(axis):
    quantizer = WeightQuantizer(INT8, axis)
    weight = torch.randn(8, 12)
    quantized, scale = quantizer.quantize_weight(weight)
    assert quantized.abs().max() == 127
    assert torch.equal(quantizer.fake_quantize(weight), quantized * scale)


def test_stored_rounding_applies_only_to_its_weight():
    quantizer = WeightQuantizer(INT8, 0)
    weight = torch.randn(8, 12, requires_grad=True)
    nearest, scale = quantizer.quantize_weight(weight)
    truncated = (weight.detach() / scale).trunc()
    quantizer.store_rounding(truncated, weight)
    assert not torch.equal(truncated, nearest)
    assert torch.equal(quantizer.quantize_weight(weight)[0], truncated)
    assert torch.equal(quantizer.fake_quantize(weight), truncated * scale)
    assert (torch.autograd.grad(quantizer.fake_quantize(weight).sum(), weight)[0] == 1).all()
    assert torch.equal(quantizer.quantize_weight(-weight)[0], -nearest)


@pytest.mark.parametrize(
    "modify", [torch.neg, lambda w: w.flip(0), lambda w: w.roll(1, 1), lambda w: w * 1.001]
)
def test_checksum_detects_modified_weight(modify):
    weight = torch.randn(64, 48)
    assert is_same_checksum(compute_checksum(weight.clone()), compute_checksum(weight))
    assert not is_same_checksum(compute_checksum(modify(weight)), compute_checksum(weight))
