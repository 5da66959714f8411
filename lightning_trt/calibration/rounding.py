"""Apply GPTQ to the weights of a quantization state."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from lightning_trt import progress
from lightning_trt.calibration import gptq
from lightning_trt.calibration.channels import ChannelStatistics
from lightning_trt.simulation.simulation import BoundPoint
from lightning_trt.simulation.state import QuantizationState


def get_smoothed_weight(bound: BoundPoint, layer: ChannelStatistics) -> Tensor:
    """Return the weight that the quantizer of `bound` receives, in the layer's own layout."""
    assert layer.weight is not None and bound.weight_quantizer is not None
    if bound.weight_quantizer.axis == 1:
        return bound.smooth_weight(layer.weight[..., 0].T)
    return bound.smooth_weight(layer.weight.view(bound.point.weight_shape))


@torch.no_grad()
def apply_gptq(state: QuantizationState, statistics: Mapping[str, ChannelStatistics]) -> None:
    """Store GPTQ's rounding for each layer in `statistics`, and free its covariance."""
    for point in progress.track_items(state.active_points, "Rounding the weights"):
        layer = statistics.get(point.name)
        bound = BoundPoint(point, state)
        quantizer = bound.weight_quantizer
        if layer is None or layer.covariance is None or layer.weight is None or quantizer is None:
            continue
        is_transposed = quantizer.axis == 1
        weight = get_smoothed_weight(bound, layer)
        _, scale = quantizer.quantize_weight(weight)
        scaled, scale = (x.T if is_transposed else x.flatten(1) for x in (weight / scale, scale))
        divisors = bound.input_quantizer.smoothing_scales if bound.input_quantizer else None
        divisors = torch.ones_like(layer.minimum) if divisors is None else divisors
        divisors = divisors.repeat_interleave(layer.weight.shape[2])
        values = gptq.quantize_matrix(scaled, scale, layer.covariance, divisors, quantizer.format)
        quantizer.store_rounding(values.T if is_transposed else values.view(weight.shape), weight)
        layer.covariance = None
