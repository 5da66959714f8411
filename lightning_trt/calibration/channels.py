"""Per-channel statistics of each layer's input, from one pass over the samples."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_trt import progress
from lightning_trt.calibration.gptq import Covariance
from lightning_trt.capture.calls import Call
from lightning_trt.capture.modules import Modules
from lightning_trt.simulation.replay import replay_calls
from lightning_trt.simulation.simulation import Args, BoundPoint, Function, Points, Simulation
from lightning_trt.simulation.state import QuantizationState


def view_by_sample(x: Tensor, channel_axis: int) -> Tensor:
    """Reshape `x` to samples × positions × channels."""
    x = x.movedim(channel_axis, -1)
    return x.reshape(x.shape[0] if x.ndim > 1 else 1, -1, x.shape[-1])


def get_channel_axis(bound: BoundPoint) -> int:
    """Return the channel axis of both the operand and the output of a point."""
    if bound.layout is None:
        return 1
    return -1 if bound.layout.channel_axis == -1 else 1 - len(bound.point.weight_shape or range(4))


@dataclass
class ChannelStatistics:
    """One layer's weight, and statistics of each of its input channels."""

    # Output channels × input channels per group × kernel positions. None if transposed.
    weight: Tensor | None
    is_padded: bool
    supports_per_token: bool
    minimum: Tensor
    maximum: Tensor
    # Sums over samples of each sample's mean, mean square and squared mean.
    moment_sums: Tensor
    sample_count: int = 0
    covariance: Covariance | None = None

    @property
    def mean(self) -> Tensor:
        return (self.moment_sums[0] / self.sample_count).float()

    @property
    def variances(self) -> Tensor:
        """For each channel, the variance of a value and the variance of a sample's mean."""
        moments = self.moment_sums / self.sample_count
        return (moments[1:] - moments[0].square()).clamp(min=0).float()

    @property
    def is_depthwise(self) -> bool:
        return self.weight is not None and self.weight.shape[1] == 1 < len(self.minimum)


@progress.show_phase("Measuring each layer's channels")
def measure_channels(
    modules: Modules, state: QuantizationState, calls: Sequence[Call], training: bool
) -> dict[str, ChannelStatistics]:
    """Return statistics by layer name. Without `training`, they include GPTQ's covariance."""
    collector = _ChannelCollector(state, 0 if training else len(calls))
    replay_calls(modules, collector, calls, training)
    return collector.layers


class _ChannelCollector(Simulation):
    def __init__(self, state: QuantizationState, covariance_call_count: int) -> None:
        super().__init__(state)
        self.layers: dict[str, ChannelStatistics] = {}
        self._call_count = covariance_call_count
        self._generator = torch.Generator().manual_seed(0)

    def run_operator(self, points: Points, function: Function, args: Args, kwargs: Any) -> Any:
        bound = points[0]
        if bound.layout is not None and bound.point.weight_shape and args[bound.operand].numel():
            self._record_input(bound, function, args, kwargs)
        return function(*args, **kwargs)

    def _record_input(self, bound: BoundPoint, function: Function, args: Args, kwargs: Any) -> None:
        assert bound.layout is not None
        x = args[bound.operand] / bound.call_scale
        weight = args[bound.layout.weight_index]
        axis = get_channel_axis(bound)
        samples = view_by_sample(x, axis)
        low = samples.amin((0, 1))
        high = samples.amax((0, 1))
        if not (high - low).isfinite().all():
            return
        is_padded, dilation = _get_geometry(bound, function, args, kwargs)
        if (layer := self.layers.get(bound.point.name)) is None:
            output_axis = bound.layout.output_axis
            matrix = weight.T if output_axis == 1 else weight
            matrix = None if output_axis is None else matrix.reshape(*matrix.shape[:2], -1)
            sums = low.new_zeros(3, len(low), dtype=torch.float64)
            is_linear = bound.layout.channel_axis == -1 and not (kwargs or bound.call_scales)
            layer = ChannelStatistics(matrix, is_padded, is_linear, low, high, sums)
            self.layers[bound.point.name] = layer
            if self._call_count and matrix is not None:
                group_count = len(low) // matrix.shape[1]
                layer.covariance = Covariance(group_count, matrix[0].numel(), x.device)
        mean = samples.mean(1)
        variance = (samples - mean[:, None]).square_().mean(1).double()
        mean = mean.double()
        layer.moment_sums += torch.stack([mean, variance + mean**2, mean**2]).sum(1)
        layer.minimum = layer.minimum.minimum(low)
        layer.maximum = layer.maximum.maximum(high)
        layer.sample_count += len(samples)
        if layer.covariance is not None:
            kernel = weight.shape[2:] if axis != -1 else ()
            patches = _unfold_patches(x.reshape(-1, *x.shape[axis:]), kernel, is_padded, dilation)
            count = -(-layer.covariance.target_count // self._call_count)
            layer.covariance.add_vectors(self._sample_patches(patches, 1 + len(kernel), count))

    def _sample_patches(self, patches: Tensor, leading_axis_count: int, count: int) -> Tensor:
        """Return up to `count` of the vectors that the layer multiplies by its weights."""
        shape = patches.shape[:leading_axis_count]
        if (total := math.prod(shape)) > count:
            flat = torch.randint(total, (count,), generator=self._generator)
            patches = patches[tuple(i.to(patches.device) for i in torch.unravel_index(flat, shape))]
        return patches.reshape(min(total, count), -1)


def _unfold_patches(x: Tensor, kernel: Sequence[int], is_padded: bool, dilation: Any) -> Tensor:
    """View `x`, batch × channels × positions, as batch × positions × channels × `kernel`."""
    spans = [(size - 1) * step + 1 for size, step in zip(kernel, dilation, strict=True)]
    if is_padded:
        x = F.pad(x, [side for span in reversed(spans) for side in (span // 2, span // 2)])
    for dim, (span, step) in enumerate(zip(spans, dilation, strict=True), 2):
        x = x.unfold(dim, span, 1)[..., ::step]
    return x.movedim(1, 1 + len(kernel))


def _get_geometry(bound: BoundPoint, function: Any, args: Args, kwargs: Any) -> tuple[bool, Any]:
    """Return whether a convolution pads its input, and its dilation along each axis."""
    if bound.point.kind != "conv":
        return bound.point.kind == "conv_transpose", ()
    if (layer := getattr(function, "__self__", None)) is not None:
        options = {"padding": layer.padding, "dilation": layer.dilation}
    else:
        options = dict(zip(("padding", "dilation"), args[4:], strict=False)) | kwargs
    padding = options.get("padding", 0)
    kernel = bound.point.weight_shape[2:]
    is_padded = max(kernel) > 1 if padding == "same" else padding != "valid" and np.any(padding)
    return bool(is_padded), np.broadcast_to(options.get("dilation", 1), len(kernel)).tolist()
