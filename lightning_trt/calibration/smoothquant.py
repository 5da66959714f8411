"""Input transforms that reduce the quantization error and do not change the float output.

Smoothing divides each channel by a scale and multiplies the weights by it (Xiao et al.,
"SmoothQuant", 2023). Shifting centres each channel and compensates in the bias (Wei et al.,
"Outlier Suppression+", 2023). Per-token scaling divides each token by its absolute maximum, and
multiplies the layer's output by that.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from lightning_trt.calibration.channels import ChannelStatistics
from lightning_trt.quant.activations import ActivationQuantizer

# Relative to the median channel. A channel that is near zero in the samples may be larger later.
_MIN_CHANNEL_MAGNITUDE = 1 / 8
# SmoothQuant's migration strengths, without and with per-token scaling.
_STRENGTHS = (0.5, 0.75, 1.0)
_PER_TOKEN_STRENGTHS = (0.0, 0.25, 0.5)
_CLIP_RATIOS = (0.6, 1.0, 1.5)
# Keeps the maximum below the last quantization level, where the gradient would be zero.
_HEADROOM_RATIO = 1.01


def generate_transforms(
    base: ActivationQuantizer, layers: Sequence[ChannelStatistics], training: bool
) -> Iterator[tuple[float, ActivationQuantizer]]:
    """Yield migration strengths and quantizers for `layers`, which all read the tensor of `base`.

    In `training` the channels drift, so clip ratios below 1 are omitted.
    """
    low = torch.stack([layer.minimum for layer in layers]).amin(0)
    high = torch.stack([layer.maximum for layer in layers]).amax(0)
    if layers[0].weight is None or len(low) < 2 or not (high > low).any():
        return
    weight_maxima = torch.stack([_compute_weight_maxima(layer) for layer in layers]).amax(0)
    if layers[0].is_depthwise:  # Its weight scale per input channel absorbs any smoothing scale.
        weight_maxima = torch.ones_like(weight_maxima)
    weight_maxima = _normalize_magnitudes(weight_maxima)
    mean = layers[0].mean.clamp(low, high)

    def create_quantizer(
        magnitudes: Tensor, strength: float, shift: Tensor | None, ratio: float
    ) -> ActivationQuantizer:
        divisors = _normalize_magnitudes(magnitudes) ** strength / weight_maxima ** (1 - strength)
        divisors = divisors if strength else torch.ones_like(magnitudes)
        scale = base.format.compute_scale((magnitudes / divisors).max() * ratio)
        if shift is not None:  # Zero, a frequent output of ReLU, stays exactly representable.
            shift = (shift / (scale * divisors)).round() * (scale * divisors)
        tensors = scale, divisors if strength else None, shift
        return ActivationQuantizer(base.format, base.observer, *tensors, clip_ratio=max(ratio, 1.0))

    for ratio in _CLIP_RATIOS[1:] if training else _CLIP_RATIOS:
        for strength in _STRENGTHS:
            yield strength, create_quantizer(high.maximum(-low), strength, None, ratio)
        # The ratio applies only to the longer tail. The other end is often a hard bound.
        is_upper_longer = high - mean > mean - low
        upper = mean + (high - mean) * ratio**is_upper_longer
        lower = mean - (mean - low) * ratio**~is_upper_longer
        center = (upper + lower) / 2
        for strength in () if layers[0].is_padded else (0.0, *_STRENGTHS):
            quantizer = create_quantizer((upper - lower) / 2, strength, center, _HEADROOM_RATIO)
            yield strength, replace(quantizer, clip_ratio=max(ratio, 1.0))
    scale = base.format.compute_scale(mean.new_full((), _HEADROOM_RATIO))
    for strength in _PER_TOKEN_STRENGTHS if all(x.supports_per_token for x in layers) else ():
        quantizer = create_quantizer(layers[0].variances[0].sqrt(), strength, None, _HEADROOM_RATIO)
        for shift in [mean] if strength else [mean, None]:
            yield strength, replace(quantizer, scale=scale, shift=shift, is_per_token=True)


def _normalize_magnitudes(magnitudes: Tensor) -> Tensor:
    median = magnitudes.where(magnitudes > 0, torch.nan).nanmedian().nan_to_num(1.0)
    return (magnitudes / median).clamp(min=_MIN_CHANNEL_MAGNITUDE)


def _compute_weight_maxima(layer: ChannelStatistics) -> Tensor:
    """Return each input channel's largest weight, relative to that weight's output channel."""
    assert layer.weight is not None
    magnitudes = layer.weight.abs().amax(2)
    fractions = magnitudes / magnitudes.amax(1, keepdim=True).clamp(min=1e-30)
    group_size = layer.weight.shape[1]
    return fractions.view(len(layer.minimum) // group_size, -1, group_size).amax(1).flatten()
