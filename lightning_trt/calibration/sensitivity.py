"""Estimate each point's contribution to the output error, in one pass for a model of any depth.

The model runs in float, and a random projection of its output is differentiated. A point's error
times the gradient there is then the projection of the resulting output change. Errors are squared,
and relative to the variance of the output.
"""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_trt import internals, progress
from lightning_trt.calibration.channels import get_channel_axis, view_by_sample
from lightning_trt.capture.calls import Call
from lightning_trt.capture.modules import Modules
from lightning_trt.capture.structure import flatten_value
from lightning_trt.simulation import replay, simulation
from lightning_trt.simulation.simulation import Args, BoundPoint, Function, Points, Simulation
from lightning_trt.simulation.state import QuantizationState

# Takes an operand, its channel axis, its call scale and its gradient.
InputHook = Callable[[Tensor, int, float, Tensor], None]


@dataclass(frozen=True)
class PointError:
    # The squared relative errors at the point's own output and at the model's output.
    local_error: float
    output_error: float
    # The fraction of the point's input values that exceed amax.
    clipped_fraction: float
    # The squared relative noise in all channels with the same output error. 0.01² is typical.
    equivalent_noise: float


@progress.show_phase("Measuring each layer's error")
def measure_errors(
    modules: Modules,
    state: QuantizationState,
    calls: Sequence[Call],
    training: bool = False,
    rounds_int8_weights: bool = True,
) -> dict[str, PointError]:
    probe = _ErrorProbe(state)
    probe.rounds_int8_weights = rounds_int8_weights
    probe.replay_calls(modules, calls, training)
    rows = torch.stack([*probe.sums.values(), torch.zeros(6, device=state.device)])
    errors = {}
    for name, row in zip(probe.sums, rows.nan_to_num(0.0, 0.0).tolist(), strict=False):
        local, signal, output, clipped_count, value_count, unit_noise = row
        ratios = clipped_count / (value_count or 1), output / (unit_noise or 1)
        errors[name] = PointError(local / (signal or 1), output / (probe.call_count or 1), *ratios)
    return errors


def project_error(error: Tensor, gradient: Tensor) -> Tensor:
    """Return each channel's output error, for samples × positions × channels. Overwrites `error`.

    Errors add coherently over positions, as in a uniform image region. Channels are treated as
    independent, which greatly reduces the variance of the estimate.
    """
    return error.mul_(gradient).sum(1).square_().sum(0)


def compute_signal_norm(output: Tensor) -> Tensor:
    """Return the norm of the variation in `output`: between samples, if there are several."""
    x = output.detach().nan_to_num(0.0, 0.0, 0.0)
    is_batch = x.ndim and len(x) > 1
    norm = (x.var(0).sum() * len(x)).sqrt() if is_batch else (x - x.mean()).norm()
    return norm.where(norm > 0, x.norm()).maximum(x.norm() / 1000).clamp(min=1e-30)


def select_predictions(output: Any) -> list[Tensor]:
    """Return the float tensors of `output`. Next to other tensors, a scalar is taken for a loss."""
    tensors = [x for x in flatten_value(output)[0] if x.is_floating_point() and x.numel()]
    return [x for x in tensors if x.ndim] or tensors


class GradientProbe(Simulation):
    """Runs in float, and backpropagates a random projection of the output to subclasses' hooks."""

    def __init__(self, state: QuantizationState) -> None:
        super().__init__(state)
        self.call_count = 0
        self._layer_outputs: list[Tensor] = []
        self._generator = torch.Generator().manual_seed(0)
        # By tensor id, version and group: the tensor, which keeps its id valid, and its copy.
        self._copies: dict[tuple[int, int, Hashable], tuple[Tensor, Tensor]] = {}

    def replay_calls(self, modules: Modules, calls: Sequence[Call], training: bool) -> None:
        replay.replay_calls(modules, self, calls, training, runner=self.run_call)

    def run_call(self, call: Call, module: nn.Module) -> None:
        with enable_eval_backward(module) as stack:
            stack.callback(self._copies.clear)
            self._layer_outputs = []
            outputs = [x for x in select_predictions(call.run_module(module)) if x.requires_grad]
            outputs += _find_disconnected_outputs(outputs, self._layer_outputs)
            self._layer_outputs = []
            directions = [self._sample_direction(x) / len(outputs) ** 0.5 for x in outputs]
            if outputs:
                torch.autograd.backward(outputs, directions)
        self.call_count += 1

    def run_operator(self, points: Points, function: Function, args: Args, kwargs: Any) -> Any:
        # The model may run frozen layers under `no_grad`. This lasts until the end of that block.
        torch.set_grad_enabled(True)
        return self.probe_operator(points, function, args, kwargs)

    def probe_operator(self, points: Points, function: Function, args: Args, kwargs: Any) -> Any:
        """Call the operator `function` in float, and attach the gradient hooks of its `points`."""
        raise NotImplementedError

    def record_layer_output(self, output: Tensor) -> Tensor:
        """Record `output`, which replaces the model's output if no gradient flows from there."""
        if output.requires_grad:
            self._layer_outputs.append(output)
        return output

    def attach_input_hook(
        self, bound: BoundPoint, x: Tensor, group: Hashable, hook: InputHook | None
    ) -> Tensor:
        """Return a copy of the operand `x`, which later in-place writes to `x` do not affect.

        The readers in one `group` share the copy and its `hook`, since they share its error.
        """
        key = id(x), internals.get_tensor_version(x), group
        if key not in self._copies:
            if hook is None:
                self._copies[key] = x, x.clone()
            else:
                saved = x.detach().clone(), get_channel_axis(bound), bound.call_scale
                self._copies[key] = x, self.attach_gradient_hook(x, partial(hook, *saved))
        return self._copies[key][1]

    def attach_gradient_hook(self, x: Tensor, hook: Callable[[Tensor], None]) -> Tensor:
        """Return a copy of `x` whose gradient is passed to `hook`."""
        copy = x.clone() if x.requires_grad else x.detach().requires_grad_().clone()
        if copy.requires_grad:  # It does not inside the model's own `inference_mode`.
            copy.register_hook(lambda gradient: None if gradient is None else hook(gradient))
        return copy

    def _sample_direction(self, output: Tensor) -> Tensor:
        signs = torch.randint(2, output.shape, generator=self._generator).to(output) * 2 - 1
        return signs.where(output.isfinite(), 0) / compute_signal_norm(output)


def _find_disconnected_outputs(outputs: list[Tensor], layer_outputs: list[Tensor]) -> list[Tensor]:
    """Return the last `layer_outputs` before a non-differentiable operator, such as argmax."""
    visited: set[Any] = set()
    disconnected = []
    for index, tensor in enumerate((*outputs, *reversed(layer_outputs))):
        pending = [tensor.grad_fn]
        if index >= len(outputs) and pending[0] not in visited and tensor.numel():
            disconnected.append(tensor)
        while pending:
            if (node := pending.pop()) is not None and node not in visited:
                visited.add(node)
                pending += (source for source, _ in node.next_functions)
    return disconnected


def enable_eval_backward(module: nn.Module) -> ExitStack:
    """Permit an eval-mode backward pass of `module` on a GPU, until the result is closed."""
    stack = ExitStack()
    stack.enter_context(torch.enable_grad())
    stack.enter_context(internals.bypass_reentrant_checkpoints())
    if any(isinstance(child, nn.RNNBase) for child in module.modules()):
        stack.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
        torch.backends.cudnn.enabled = False
    if torch.are_deterministic_algorithms_enabled():
        warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
        stack.callback(torch.use_deterministic_algorithms, True, warn_only=warn_only)
        torch.use_deterministic_algorithms(True, warn_only=True)
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", ".*deterministic")
    return stack


class _ErrorProbe(GradientProbe):
    def __init__(self, state: QuantizationState) -> None:
        super().__init__(state)
        # By point name: local error, local signal, output error, clipped count, value count, and
        # the output error of noise with each channel's variance.
        self.sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros(6, device=state.device))

    def quantize_input(self, bound: BoundPoint, x: Tensor) -> Tensor:
        if bound.input_quantizer is not None and (scale := bound.scale) is not None:
            sums = self.sums[bound.point.name]
            sums[3] += (x.abs() > scale * (bound.input_quantizer.format.quant_max + 0.5)).sum()
            sums[4] += x.numel()
        return super().quantize_input(bound, x)

    def probe_operator(self, points: Points, function: Function, args: Args, kwargs: Any) -> Any:
        if points[0].layout is not None:
            with torch.no_grad():
                rounded = Simulation.run_operator(self, points, function, args, kwargs)
            output = self._track_error(points[0], function(*args, **kwargs), rounded)
            return self.record_layer_output(output)
        operands = list(args)
        for bound in points:
            x = args[bound.operand]
            rounded = self.quantize_input(bound, x.detach())
            operands[bound.operand] = self._track_error(bound, x, rounded)
        return simulation.call_operator(function, operands, args, kwargs)

    def _track_error(self, bound: BoundPoint, exact: Tensor, rounded: Tensor) -> Tensor:
        if not exact.numel() or not exact.ndim:
            return exact
        error = rounded - exact.detach()
        axis = get_channel_axis(bound)
        sums = self.sums[bound.point.name]
        sums[:2] += torch.stack([error.norm(), exact.detach().norm()]).square()
        variances = view_by_sample(exact.detach(), axis).var((0, 1), correction=0)

        def accumulate_errors(gradient: Tensor) -> None:
            gradient = view_by_sample(gradient, axis)
            sums[5] += gradient.square().sum((0, 1)) @ variances
            sums[2] += project_error(view_by_sample(error, axis), gradient).sum()

        return self.attach_gradient_hook(exact, accumulate_errors)
