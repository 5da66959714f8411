"""The activation quantizer, and the update of its scale from observed values."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_trt import internals
from lightning_trt.quant.amax import choose_amax
from lightning_trt.quant.formats import Format
from lightning_trt.quant.observer import Observer

# A scale is not updated while new / old is between these: weights and BatchNorm have adapted to it.
_MIN_STABLE_RATIO = 0.6
_MAX_STABLE_RATIO = 1.3
_FP16_MIN_NORMAL = 2.0**-14


@dataclass(eq=False)
class ActivationQuantizer:
    """The scale and the observer of a quantizer group: the points that read one tensor."""

    format: Format
    observer: Observer
    # None until calibrated. The group's points run in float until then.
    scale: Tensor | None = None
    # SmoothQuant: each input channel is divided by its scale, and its weights are multiplied by it.
    smoothing_scales: Tensor | None = None
    # Subtracted from each input channel, and compensated in the layer's bias.
    shift: Tensor | None = None
    # Whether each token is divided by its absolute maximum, and the layer's output multiplied.
    is_per_token: bool = False
    # amax / the observed absolute maximum. With None, the calibration method chooses amax.
    clip_ratio: float | None = None

    @property
    def has_transform(self) -> bool:
        return self.smoothing_scales is not None or self.shift is not None or self.is_per_token

    @property
    def amax(self) -> Tensor:
        """The magnitude at which values clip."""
        assert self.scale is not None
        return self.scale.detach() * self.format.quant_max

    def apply_transform(
        self, x: Tensor, trailing_axis_count: int, call_scale: float = 1
    ) -> tuple[Tensor, Tensor | None]:
        """Return the transformed `x` and, if `is_per_token`, each token's absolute maximum."""
        if not self.has_transform:
            return x, None
        dtype = x.dtype
        shape = (-1, *[1] * trailing_axis_count)
        inverse = None if self.smoothing_scales is None else self.smoothing_scales.reciprocal()
        # In this order, both operators fold into a preceding layer or norm.
        if inverse is not None:
            x = x * inverse.view(shape)
        if self.shift is not None:
            x = x + (-call_scale * self.shift * (1 if inverse is None else inverse)).view(shape)
        if not self.is_per_token:
            return x.to(dtype), None
        abs_max = x.detach().abs().amax(-1, keepdim=True)
        # Not `clamp`: TensorRT-RTX prints a warning for a Clip without an upper bound.
        abs_max = abs_max.maximum(abs_max.new_full((), _FP16_MIN_NORMAL))
        return (x / abs_max).to(dtype), abs_max.to(dtype)

    def update_amax(self, amax: Tensor) -> None:
        """Set the scale from `amax`, unless `amax` is 0 or the change is small."""
        assert self.scale is not None
        new_scale = self.format.compute_scale(amax).where(amax > 0, self.scale)
        self.scale = _apply_hysteresis(self.scale, new_scale)


def compute_target_amax(quantizers: Sequence[ActivationQuantizer], method: str) -> Tensor:
    """Return the amax that each quantizer's histogram implies, or 0 for an empty histogram."""
    amax: dict[ActivationQuantizer, Tensor] = {}
    for format in dict.fromkeys(q.format for q in quantizers if q.clip_ratio is None):
        subset = [q for q in quantizers if q.format == format and q.clip_ratio is None]
        values = choose_amax([q.observer for q in subset], method, format)
        amax.update(zip(subset, values, strict=True))
    if subset := [q for q in quantizers if q.clip_ratio is not None]:
        ratios = [q.clip_ratio or 1.0 for q in subset]
        products = internals.foreach_mul([q.observer.abs_max for q in subset], ratios)
        amax.update(zip(subset, products, strict=True))
    return torch.stack([amax[quantizer] for quantizer in quantizers])


def choose_scales(
    quantizers: Iterable[ActivationQuantizer], method: str, only_increase: bool = False
) -> None:
    """Set the scale of each quantizer whose observer has data, with no device synchronization."""
    by_format = defaultdict(list)
    for quantizer in (q for q in quantizers if q.observer.has_data):
        by_format[quantizer.format].append(quantizer)
    for format, subset in by_format.items():
        amax = compute_target_amax(subset, method)
        # After only zeros or overflows, the old scale is kept. Without an old scale, amax is 1.
        default = amax.new_full((), 1 / format.quant_max)
        old = torch.stack([default if q.scale is None else q.scale.detach() for q in subset])
        new = format.compute_scale(torch.where(amax > 0, amax, old * format.quant_max))
        stable = _apply_hysteresis(old, new.maximum(old) if only_increase else new)
        scales = [new[i] if q.scale is None else stable[i] for i, q in enumerate(subset)]
        # The product gives each scale a separate allocation, which is aligned for the kernels.
        for quantizer, scale in zip(subset, internals.foreach_mul(scales, 1.0), strict=True):
            quantizer.scale = scale


def _apply_hysteresis(old: Tensor, new: Tensor) -> Tensor:
    return old.where((new > old * _MIN_STABLE_RATIO) & (new < old * _MAX_STABLE_RATIO), new)
