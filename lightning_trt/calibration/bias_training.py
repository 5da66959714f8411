"""Train the bias corrections end to end, against the outputs of the float model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_trt.calibration.channels import get_channel_axis, view_by_sample
from lightning_trt.calibration.holdout import compute_output_error
from lightning_trt.calibration.sensitivity import enable_eval_backward
from lightning_trt.capture.calls import Call
from lightning_trt.capture.modules import Modules
from lightning_trt.simulation.replay import replay_calls
from lightning_trt.simulation.simulation import Args, BoundPoint, Function, Points, Simulation
from lightning_trt.simulation.state import QuantizationState

# Adam's peak rate, in standard deviations of each output channel, so that it suits any model.
_LEARNING_RATE = 3e-4
_WARM_UP_FRACTION = 0.1


class BiasTrainer:
    """Trains a copy of the bias corrections of `state`, with one optimizer step for each call."""

    def __init__(self, state: QuantizationState, step_count: int) -> None:
        self._student = _Student(state)
        self._optimizer = torch.optim.Adam([torch.zeros(())], betas=(0.9, 0.99), eps=1e-15)
        self._step_count = step_count
        self._completed_count = 0

    def run_steps(self, modules: Modules, calls: Sequence[Call]) -> None:
        replay_calls(modules, self._student, calls, runner=self._run_step)

    def _run_step(self, call: Call, module: nn.Module) -> None:
        try:
            self._update_offsets(call, module)
        except torch.OutOfMemoryError:
            self._step_count += 1  # `replay_calls` replaces the call by its two halves.
            raise
        self._completed_count += 1

    def _update_offsets(self, call: Call, module: nn.Module) -> None:
        student = self._student
        student.quantizing = False
        expected = call.map_tensors(Tensor.clone).run_module(module)
        student.quantizing = True
        elapsed = (self._completed_count + 1) / (self._step_count + 1)
        factor = min(elapsed / _WARM_UP_FRACTION, (1 - elapsed) / (1 - _WARM_UP_FRACTION))
        parameters = [parameter for parameter, _ in student.offsets.values()]
        self._optimizer.param_groups[0].update(params=parameters, lr=_LEARNING_RATE * factor)
        self._optimizer.zero_grad()
        with enable_eval_backward(module):
            loss = compute_output_error(call.run_module(module), expected)
            if loss.requires_grad and loss.isfinite():
                loss.backward(inputs=parameters)
        # A non-finite sample is masked in the loss, but not in the gradients.
        for gradient in (x.grad for x in parameters if x.grad is not None):
            gradient.nan_to_num_(0.0, 0.0, 0.0)
        self._optimizer.step()

    def create_state(self) -> QuantizationState:
        state = self._student.state.to(self._student.state.device)
        for name, (parameter, unit) in self._student.offsets.items():
            quantizer = state.weight_quantizers[name]
            previous = 0 if quantizer.bias_correction is None else quantizer.bias_correction
            quantizer.bias_correction = previous + parameter.detach() * unit
        return state


class _Student(Simulation):
    """Adds a trainable offset to each layer. While not `quantizing`, it is the float teacher."""

    def __init__(self, state: QuantizationState) -> None:
        super().__init__(state)
        # By layer name: the parameter, and its unit.
        self.offsets: dict[str, tuple[Tensor, Tensor]] = {}

    def run_operator(self, points: Points, function: Function, args: Args, kwargs: Any) -> Any:
        if self.quantizing:
            return super().run_operator(points, function, args, kwargs)
        output = function(*args, **kwargs)
        point = points[0].point
        if point.weight_shape and output.numel() and point.name not in self.offsets:
            samples = view_by_sample(output.nan_to_num(0.0, 0.0, 0.0), get_channel_axis(points[0]))
            unit = samples.std((0, 1), correction=0)
            self.offsets[point.name] = torch.zeros_like(unit, requires_grad=True), unit.nan_to_num()
        return output

    def compute_bias_offset(self, bound: BoundPoint, weight: Tensor) -> Tensor | None:
        offset = super().compute_bias_offset(bound, weight)
        if bound.point.name not in self.offsets or bound.call_scale != 1:
            return offset
        return torch.mul(*self.offsets[bound.point.name]) + (0 if offset is None else offset)
