"""Estimate the output error of candidate amax values and transforms for every quantizer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_trt import progress
from lightning_trt.calibration import smoothquant
from lightning_trt.calibration.channels import ChannelStatistics, get_channel_axis, view_by_sample
from lightning_trt.calibration.gptq import RESIDUAL_ERROR_FRACTION
from lightning_trt.calibration.sensitivity import GradientProbe, project_error
from lightning_trt.capture.calls import Call
from lightning_trt.capture.modules import Modules
from lightning_trt.planning.plan import QuantizationPoint
from lightning_trt.quant.activations import ActivationQuantizer
from lightning_trt.simulation.simulation import Args, Function, Points, call_operator
from lightning_trt.simulation.state import QuantizationState

Statistics = Mapping[str, ChannelStatistics]

# A transform is pruned once its error is this multiple of that of a candidate of no higher tier.
_PRUNING_RATIO = 1.5


@dataclass(eq=False)
class Candidate:
    quantizer: ActivationQuantizer
    # SmoothQuant's migration strength, or None for an untransformed quantizer.
    strength: float | None
    # The output error from both input and weights, as a mean over calls.
    error: float = 0.0
    input_error_sum: Tensor | float = 0.0

    @property
    def tier(self) -> int:
        """The latency class: 0 for no transform, then smoothing, shifting, per-token scaling."""
        if self.quantizer.is_per_token:
            return 3
        return 2 if self.quantizer.shift is not None else int(self.strength is not None)


@dataclass(eq=False)
class ReaderGroup:
    """Points of one kind that read one tensor, and so would share any transform of it."""

    points: list[QuantizationPoint]
    # In the same order for all reader groups of one quantizer group.
    amax_candidates: list[Candidate]
    transforms: list[Candidate] = field(default_factory=list)


@progress.show_phase("Searching ranges and smoothing")
def search_candidates(
    modules: Modules,
    state: QuantizationState,
    statistics: Statistics,
    calls: Sequence[Call],
    search_amax: bool,
    training: bool,
) -> list[ReaderGroup]:
    """Evaluate candidates on `calls`, which must be held out from the channel `statistics`."""
    points_by_key = defaultdict(list)
    for point in (point for point in state.active_points if point.input_format):
        layer = statistics.get(point.name)
        layout = (len(layer.minimum), layer.is_depthwise, layer.is_padded) if layer else point.name
        points_by_key[point.group, point.kind, layout].append(point)
    groups = []
    for points in points_by_key.values():
        base = state.activation_quantizers[points[0].group]
        quantizers = [base, *(_create_amax_variants(base) if search_amax else ())]
        group = ReaderGroup(points, [Candidate(quantizer, None) for quantizer in quantizers])
        if points[0].name in statistics and not base.has_transform:
            layers = [statistics[point.name] for point in points]
            transforms = smoothquant.generate_transforms(base, layers, training)
            group.transforms = [Candidate(q, strength) for strength, q in transforms]
        groups.append(group)
    probe = _CandidateProbe(state, groups, statistics, training)
    probe.replay_calls(modules, calls, training)
    return groups if probe.call_count else []


def _create_amax_variants(base: ActivationQuantizer) -> list[ActivationQuantizer]:
    """Return a copy of `base` with a smaller amax, then larger ones up to the absolute maximum."""
    if not (abs_max := float(base.observer.abs_max)):
        return []
    amax = float(base.amax)
    intermediate = [(amax / abs_max) ** power for power in (0.67, 0.33) if amax < 0.7 * abs_max]
    return [
        replace(base, scale=base.format.compute_scale(base.observer.abs_max * x), clip_ratio=x)
        for x in (0.7 * amax / abs_max, *intermediate, 1.0)
    ]


class _CandidateProbe(GradientProbe):
    def __init__(
        self,
        state: QuantizationState,
        groups: list[ReaderGroup],
        layers: Statistics,
        training: bool,
    ) -> None:
        super().__init__(state)
        self._groups = groups
        self._layers = layers
        self._weight_error_fraction = 1 if training else RESIDUAL_ERROR_FRACTION
        self._group_by_point = {point.name: group for group in groups for point in group.points}
        # By layer and output channel: the sums of squared gradients and of squared per-sample sums.
        self._gradient_sums: dict[str, Tensor] = {}
        self._weight_errors: dict[tuple[str, float, int], Tensor] = {}

    def run_call(self, call: Call, module: nn.Module) -> None:
        super().run_call(call, module)
        for group in self._groups:
            candidates = [*group.amax_candidates, *group.transforms]
            sums = [c.input_error_sum + self._estimate_weight_error(group, c) for c in candidates]
            errors = (torch.stack(sums) / self.call_count).nan_to_num(torch.inf, torch.inf).tolist()
            for candidate, error in zip(candidates, errors, strict=True):
                candidate.error = error
            minima = [min(c.error for c in candidates if c.tier <= tier) for tier in range(4)]
            # A large clip ratio helps only on rare values, so it is pruned later.
            group.transforms = [
                c
                for c in group.transforms
                if c.error < minima[c.tier] * _PRUNING_RATIO * (c.quantizer.clip_ratio or 1) ** 2
                and c.error < minima[c.tier - 1] * (c.quantizer.clip_ratio or 1) ** 2
            ]

    def probe_operator(self, points: Points, function: Function, args: Args, kwargs: Any) -> Any:
        operands = list(args)
        for bound in points:
            group = self._group_by_point.get(bound.point.name)
            if group is None or not (x := args[bound.operand]).numel():
                continue
            hook = partial(_accumulate_input_errors, group)
            operands[bound.operand] = self.attach_input_hook(bound, x, group, hook)
        output = call_operator(function, operands, args, kwargs)
        name = points[0].point.name
        if name in self._layers and output.requires_grad and output.numel():
            output.register_hook(partial(self._record_gradient, name, get_channel_axis(points[0])))
            self.record_layer_output(output)
        return output

    def _record_gradient(self, name: str, axis: int, gradient: Tensor | None) -> None:
        if gradient is not None:
            samples = view_by_sample(gradient, axis)
            between_samples = samples.sum(1).square().sum(0) * (samples.shape[1] > 1)
            sums = torch.stack([samples.square().sum((0, 1)), between_samples])
            self._gradient_sums[name] = sums + self._gradient_sums.get(name, 0)

    def _estimate_weight_error(self, group: ReaderGroup, candidate: Candidate) -> Tensor:
        """Weight each rounding error by its input's variance, within and between samples."""
        total = torch.zeros((), device=self.state.device)
        for point in (point for point in group.points if point.name in self._gradient_sums):
            layer = self._layers[point.name]
            if layer.weight is None or (format := point.weight_format) is None:
                continue
            key = point.name, candidate.strength or 0, candidate.tier if candidate.strength else 0
            if key not in self._weight_errors:
                scales = candidate.quantizer.smoothing_scales
                scales = torch.ones_like(layer.minimum) if scales is None else scales
                group_size = layer.weight.shape[1]
                weight = layer.weight.view(len(scales) // group_size, -1, *layer.weight.shape[1:])
                weight = weight.abs() * scales.view(-1, 1, group_size, 1)
                errors = format.estimate_rounding_error(weight, weight.amax((2, 3), True)).sum(3)
                variances = (layer.variances / scales.square()).view(2, -1, group_size)
                self._weight_errors[key] = (errors @ variances.permute(1, 2, 0)).flatten(0, 1).T
            total += (self._weight_errors[key] * self._gradient_sums[point.name]).sum()
        return total * self._weight_error_fraction


def _accumulate_input_errors(
    group: ReaderGroup, x: Tensor, axis: int, call_scale: float, gradient: Tensor
) -> None:
    x = view_by_sample(x / call_scale, axis)
    gradient = view_by_sample(gradient * call_scale, axis)
    for candidate in (*group.amax_candidates, *group.transforms):
        quantizer = candidate.quantizer
        assert quantizer.scale is not None
        values, token_scales = quantizer.apply_transform(x, 0)
        error = quantizer.format.quantize_values(values, quantizer.scale).mul_(quantizer.scale)
        error.sub_(values)
        error = error if token_scales is None else error.mul_(token_scales)
        weights = 1 if quantizer.smoothing_scales is None else quantizer.smoothing_scales.square()
        candidate.input_error_sum += (project_error(error, gradient) * weights).sum()
