"""Fit an activation quantizer's scale, smoothing scales and shift to the output error they cause.

The error is that of rounding and clipping the activation, plus that of rounding the smoothed
weights. It is a smooth function of a few accumulated statistics. Straight-through gradients of the
same parameters are mostly rounding noise, and rarely see the samples that clip.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lightning_trt.calibration.channels import view_by_sample
from lightning_trt.calibration.gptq import RESIDUAL_ERROR_FRACTION
from lightning_trt.calibration.sensitivity import project_error
from lightning_trt.quant.activations import ActivationQuantizer
from lightning_trt.quant.formats import INT8, round_scale_to_fp16

# Clipping is tabulated at multiples of amax / _BINS_PER_AMAX, up to _MAX_RATIO times amax.
_BINS_PER_AMAX = 16
_MAX_RATIO = 3
_BIN_COUNT = _BINS_PER_AMAX * _MAX_RATIO
# This fraction of the clipping error is pooled over all channels. The samples hold few outliers of
# any one channel, so its own table underestimates the error of a range that ends just beyond them.
_POOLED_FRACTION = 0.5
_ITERATION_COUNT = 30


@dataclass
class WeightSensitivity:
    """A layer's weight, and the marginal sums of its squared gradients."""

    weight: Tensor  # Groups × outputs × inputs × kernel positions.
    by_output: Tensor
    by_input: Tensor


class RangeProfile:
    """The output error that each channel causes by rounding, and by clipping at each bound.

    Values are transformed, and in units of the quantizer's amax. A quantizer without a transform
    has one row for all its channels.
    """

    def __init__(self, quantizer: ActivationQuantizer) -> None:
        self.quantizer = quantizer
        self.rounding_errors = quantizer.amax.new_zeros(1)
        self.clipping_errors = quantizer.amax.new_zeros(1, 2 * _BIN_COUNT + 1)

    def add_batch(self, x: Tensor, axis: int, call_scale: float, gradient: Tensor) -> None:
        quantizer = self.quantizer
        smoothing = 1 if quantizer.smoothing_scales is None else quantizer.smoothing_scales
        values = quantizer.apply_transform(view_by_sample(x, axis) / call_scale, 0)[0]
        values = values.div_(quantizer.amax).nan_to_num_(0.0, 0.0, 0.0)
        gradient = view_by_sample(gradient, axis) * (call_scale * quantizer.amax * smoothing)
        levels = values * quantizer.format.quant_max
        rounding = project_error(levels.round().sub_(levels), gradient)
        rounding /= quantizer.format.quant_max**2
        # Clipping an outlier is too large a change for its own gradient, which may be zero, to
        # predict. So each value also gets the gradient of an unrelated one in its channel.
        unrelated = gradient.roll((1, gradient.shape[1] // 3), (0, 1))
        clipping = _tabulate_clipping(values, unrelated.add_(gradient))
        if not quantizer.has_transform:
            rounding, clipping = rounding.sum(0, True), clipping.sum(0, True)
        self.rounding_errors = self.rounding_errors + rounding.nan_to_num(0.0, 0.0)
        self.clipping_errors = self.clipping_errors + clipping.nan_to_num(0.0, 0.0)

    def estimate_error(self, extents: Tensor) -> Tensor:
        """Return the error if each channel's range has the `extents` below and above zero."""
        bounds = torch.stack([-extents[:, 0], extents[:, 1]], 1)
        positions = (bounds * _BINS_PER_AMAX + _BIN_COUNT).clamp(0, 2 * _BIN_COUNT)
        indices = positions.long().clamp(max=2 * _BIN_COUNT - 1)
        fractions = self.rounding_errors / self.rounding_errors.sum().clamp(min=1e-30)
        pooled = fractions[:, None] * self.clipping_errors.sum(0)
        errors = self.clipping_errors.lerp(pooled, _POOLED_FRACTION)
        # The root of the clipping error is nearly linear in the bound.
        below, above = (errors.gather(1, indices + i).sqrt() for i in (0, 1))
        clipping = below.lerp(above, positions - indices).square().sum()
        return clipping + (self.rounding_errors * extents.mean(1).square()).sum()


def _tabulate_clipping(values: Tensor, gradient: Tensor) -> Tensor:
    """Return channels × bounds: the error of clipping below a negative or above a positive one."""
    bins = (values * _BINS_PER_AMAX).floor_().clamp_(-_BIN_COUNT - 1, _BIN_COUNT)
    bins = bins.add_(_BIN_COUNT + 1).long()
    bounds = torch.arange(-_BIN_COUNT, _BIN_COUNT + 1, device=values.device)[:, None]
    tails = []
    for terms in (gradient * values, gradient):
        sums = terms.new_zeros(len(terms), 2 * _BIN_COUNT + 2, terms.shape[2])
        lower, upper = sums.scatter_add_(1, bins, terms).chunk(2, 1)
        tails.append(torch.cat([lower[:, :-1].cumsum(1), upper.flip(1).cumsum(1).flip(1)], 1))
    return (tails[0] - tails[1] * (bounds / _BINS_PER_AMAX)).square_().sum(0).T


def fit_quantizer(
    profile: RangeProfile, layers: Sequence[WeightSensitivity]
) -> ActivationQuantizer:
    """Return the quantizer of `profile` with the least error. `layers` are the ones it feeds."""
    quantizer = profile.quantizer
    assert quantizer.scale is not None
    smoothing = quantizer.smoothing_scales
    # Without smoothing scales, all channels have one range. Without a shift, it is symmetric.
    shape = (1, 1) if smoothing is None else (len(smoothing), 1 if quantizer.shift is None else 2)
    log_extents = quantizer.scale.new_zeros(shape)
    # A depthwise layer's weight scales absorb the smoothing scales.
    layers = [x for x in layers if x.weight.shape[2] > 1]
    magnitudes = [layer.weight.abs().amax(3) for layer in layers]

    def estimate_error() -> Tensor:
        extents = log_extents.exp().expand(len(profile.rounding_errors), 2)
        error = profile.estimate_error(extents)
        if smoothing is not None:
            scales = extents.mean(1) * smoothing
            for layer, magnitude in zip(layers, magnitudes, strict=True):
                error = error + _estimate_weight_error(layer, magnitude, scales)
        return error

    if not profile.rounding_errors.any():
        return quantizer
    initial_error = estimate_error()
    # Rprop uses only signs, so it is not stalled by the steep side of a hard bound, as at a ReLU.
    optimizer = torch.optim.Rprop([log_extents.requires_grad_()], 0.03, step_sizes=(1e-3, 0.2))
    for _ in range(_ITERATION_COUNT):
        optimizer.zero_grad()
        with torch.enable_grad():
            (estimate_error() / initial_error).backward()
        optimizer.step()
        log_extents.detach().clamp_(-math.log(_MAX_RATIO), math.log(_MAX_RATIO))
    extents = log_extents.detach().exp()
    scale = round_scale_to_fp16(quantizer.scale * extents.mean(1).median())
    fitted = replace(quantizer, scale=scale)
    step = scale
    if smoothing is not None:
        step = quantizer.scale * extents.mean(1) * smoothing
        fitted.smoothing_scales = step / scale
    if quantizer.shift is not None:
        center = (extents[:, -1] - extents[:, 0]) / 2 * quantizer.amax
        shift = quantizer.shift + center * (1 if smoothing is None else smoothing)
        fitted.shift = (shift / step).round() * step  # Zero stays exactly representable.
    return fitted


def _estimate_weight_error(
    layer: WeightSensitivity, magnitudes: Tensor, smoothing: Tensor
) -> Tensor:
    """Return the error of rounding the weights of `layer`, given their `magnitudes` by input."""
    smoothing = smoothing.view_as(layer.by_input)
    steps = (magnitudes * smoothing[:, None]).max(2).values / INT8.quant_max
    noise = (layer.by_output * steps.square()).sum(1) / 12
    gains = (layer.by_input / smoothing.square()).sum(1) / layer.by_input.sum(1).clamp(min=1e-30)
    return RESIDUAL_ERROR_FRACTION * (noise * gains).sum()
