"""Measure how the float model's output depends on each weight and each activation range.

One backward pass of a random projection per batch gives second moments of the gradients. They are
the curvature of the squared output error, which a local statistic of a layer's input lacks: it
weights padding like text, and misses errors that add up over the positions of a sample.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_trt.calibration.channels import ChannelStatistics, get_channel_axis, view_by_sample
from lightning_trt.calibration.gptq import Covariance
from lightning_trt.calibration.range_fitting import RangeProfile, WeightSensitivity
from lightning_trt.calibration.sensitivity import GradientProbe
from lightning_trt.quant.formats import INT8
from lightning_trt.simulation.simulation import Args, BoundPoint, Function, Points, call_operator
from lightning_trt.simulation.state import QuantizationState

# The numbers of vectors that one call adds to a layer's covariance, which bound its cost.
_MAX_GRADIENT_ROWS = 128
_MAX_TOKENS = 256


class CurvatureProbe(GradientProbe):
    """Accumulates a `RangeProfile` per INT8 quantizer group, and a `LayerCurvature` per layer."""

    def __init__(
        self, state: QuantizationState, statistics: Mapping[str, ChannelStatistics]
    ) -> None:
        super().__init__(state)
        self.profiles = {
            group: RangeProfile(quantizer)
            for group, quantizer in state.activation_quantizers.items()
            # FP8's error hardly depends on amax, and a token's own scale never clips.
            if quantizer.format is INT8 and quantizer.scale is not None
            if not quantizer.is_per_token
        }
        self.layers = {
            name: LayerCurvature(layer, self._generator)
            for name, layer in statistics.items()
            if layer.weight is not None and name in state.weight_quantizers
        }

    def probe_operator(self, points: Points, function: Function, args: Args, kwargs: Any) -> Any:
        operands = list(args)
        for bound in points:
            operands[bound.operand] = self._profile_input(bound, args[bound.operand])
        bound = points[0]
        layer = self.layers.get(bound.point.name)
        if layer is None or bound.layout is None or not args[bound.operand].numel():
            return call_operator(function, operands, args, kwargs)
        index = bound.layout.weight_index
        output_sums: list[Tensor] = []
        hook = partial(layer.add_weight_gradient, bound.layout.output_axis == 1, output_sums)
        operands[index] = self.attach_gradient_hook(args[index], hook)
        output = function(*operands, **kwargs)
        if output.requires_grad:
            x = operands[bound.operand].detach()
            axis = get_channel_axis(bound)
            output.register_hook(partial(layer.add_output_gradient, x, axis, output_sums))
        return self.record_layer_output(output)

    def _profile_input(self, bound: BoundPoint, x: Tensor) -> Tensor:
        """Return `x`, with the gradient hook of its profile if it has one."""
        profile = self.profiles.get(bound.point.group) if bound.input_quantizer else None
        if profile is None or not x.numel() or x.ndim < (1 if bound.layout else 2):
            # A weight gradient needs the layer's input, which the model may overwrite.
            return self.attach_input_hook(bound, x, None, None) if bound.layout else x
        return self.attach_input_hook(bound, x, bound.point.group, profile.add_batch)


class LayerCurvature:
    """A covariance of one layer's inputs for GPTQ, weighted by their effect on the output.

    Its vectors are the rows of the weight gradient and, for a linear layer, each token times the
    norm of its output gradient. Both are centered, since the bias absorbs the mean error.
    """

    def __init__(self, layer: ChannelStatistics, generator: torch.Generator) -> None:
        assert layer.weight is not None
        output_count, group_size, self._kernel_size = layer.weight.shape
        self._mean = layer.mean.view(-1, 1, group_size)
        self._generator = generator
        group_count = len(self._mean)
        device = self._mean.device
        self.covariance = Covariance(group_count, group_size * self._kernel_size, device)
        self.sensitivity = WeightSensitivity(
            layer.weight.view(group_count, -1, group_size, self._kernel_size),
            torch.zeros(group_count, output_count // group_count, device=device),
            torch.zeros(group_count, group_size, device=device),
        )

    @property
    def has_data(self) -> bool:
        return bool(self.sensitivity.by_output.any())

    def add_output_gradient(
        self, x: Tensor, axis: int, output_sums: list[Tensor], gradient: Tensor | None
    ) -> None:
        if gradient is None:
            return
        gradient = view_by_sample(gradient, axis).flatten(0, 1)
        output_sums[:] = [gradient.sum(0)]
        if axis == -1:
            tokens = x.reshape(len(gradient), -1) - self._mean.flatten()
            self._add_vectors(tokens.mul_(gradient.norm(dim=1, keepdim=True)), _MAX_TOKENS)

    def add_weight_gradient(
        self, is_transposed: bool, output_sums: list[Tensor], gradient: Tensor
    ) -> None:
        group_count, _, group_size = self._mean.shape
        shape = group_count, -1, group_size, self._kernel_size
        mean_term = output_sums[0].view(group_count, -1, 1) * self._mean
        rows = (gradient.T if is_transposed else gradient).reshape(shape) - mean_term[..., None]
        squares = rows.square().sum(3).nan_to_num_(0.0, 0.0)
        self.sensitivity.by_output += squares.sum(2)
        self.sensitivity.by_input += squares.sum(1)
        self._add_vectors(rows.transpose(0, 1).flatten(1), _MAX_GRADIENT_ROWS)

    def _add_vectors(self, vectors: Tensor, max_count: int) -> None:
        if (count := len(vectors)) > max_count:
            indices = torch.randperm(count, generator=self._generator)[:max_count]
            vectors = vectors[indices.to(vectors.device)] * (count / max_count) ** 0.5
        self.covariance.add_vectors(vectors.nan_to_num(0.0, 0.0, 0.0).contiguous())
