"""The weight quantizer."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_trt.quant.arithmetic import fake_quantize_weight, quantize_weight
from lightning_trt.quant.formats import Format


@dataclass(eq=False)
class WeightQuantizer:
    """Quantizes one layer's weight. Training and export use the same `quantize_weight`."""

    format: Format
    # The output channel axis, along which each slice has a scale. None for a per-tensor scale.
    axis: int | None
    # GPTQ's quantized values minus the nearest ones, in levels. They apply only to the weight whose
    # checksum is `weight_checksum`. Any other weight is rounded to nearest. Without a checksum, as
    # in fine-tuning, they apply to every weight.
    rounding_deltas: Tensor | None = None
    weight_checksum: Tensor | None = None
    bias_correction: Tensor | None = None

    def store_rounding(self, quantized: Tensor, weight: Tensor) -> None:
        """Use the values `quantized` for as long as the layer's weight equals `weight`."""
        nearest, _ = quantize_weight(weight.detach(), self.axis, self.format)
        deltas = self.format.compute_deltas(nearest, quantized)
        self.rounding_deltas = deltas.clamp_(-128, 127).to(torch.int8).contiguous()
        self.weight_checksum = compute_checksum(weight)

    def quantize_weight(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Return the quantized values as FP32, and scales that broadcast against them."""
        quantized, scale = quantize_weight(weight.detach(), self.axis, self.format)
        deltas = self.rounding_deltas
        if deltas is None or deltas.numel() != weight.numel():
            return quantized, scale
        if self.weight_checksum is not None:
            deltas = deltas * is_same_checksum(compute_checksum(weight), self.weight_checksum)
        return self.format.apply_deltas(quantized, deltas.view(quantized.shape)), scale

    def fake_quantize(self, weight: Tensor) -> Tensor:
        """Return the engine's dequantized weight, with the identity gradient."""
        if self.rounding_deltas is None:
            return fake_quantize_weight(weight, self.axis, self.format)
        rounded = Tensor.mul_(*self.quantize_weight(weight)).to(weight.dtype)
        return rounded + (weight - weight.detach()) if weight.requires_grad else rounded


@torch.no_grad()
def compute_checksum(tensor: Tensor) -> Tensor:
    """Return the norm and a fixed projection, to detect edits, sign flips and permutations."""
    flat = tensor.detach().flatten().float()
    column_count = max(tensor.shape[-1:], default=1) or 1
    right, left = (
        torch.arange(1, size + 1, device=flat.device, dtype=flat.dtype).mul_(2.4).sin_()
        for size in (column_count, len(flat) // column_count)
    )
    with torch.autocast(flat.device.type, enabled=False):
        return torch.stack([flat.norm(), left @ (flat.view(-1, column_count) @ right)])


def is_same_checksum(actual: Tensor, expected: Tensor) -> Tensor:
    """Compare checksums, or stacks of them, up to rounding and with no device synchronization."""
    difference = (actual - expected).abs().nan_to_num(0.0)
    return (difference <= 1e-5 * expected[..., :1].nan_to_num(0.0)).all()
