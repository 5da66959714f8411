"""The operators of `torch.ao.quantization.FakeQuantize`, as float arithmetic.

Q and DQ nodes cannot be used: TensorRT has no zero point, and the plan decides what is quantized.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from lightning_trt.export.rewrites.primitives import Rewrites, append_axes, run_in_fp32
from lightning_trt.export.rewrites.provenance import evaluate_constant, is_constant


@run_in_fp32
def _fake_quantize(x: Tensor, scale: Any, zero_point: Any, *bounds: int) -> Tensor:
    scaled = x * (1 / scale)
    if isinstance(zero_point, Tensor) and zero_point.is_floating_point():
        quantized = (scaled + zero_point).round()
    else:
        quantized = scaled.round() + zero_point
    result: Tensor = (quantized.clamp(*bounds) - zero_point) * scale
    return result.to(x.dtype)


def _quantize_per_tensor(
    input: Tensor, scale: Any, zero_point: Any, quant_min: int, quant_max: int
) -> Any:
    if is_constant(arguments := (input, scale, zero_point, quant_min, quant_max)):
        return evaluate_constant(torch.fake_quantize_per_tensor_affine, *arguments).clone()
    scale, zero_point = (x.reshape(()) if isinstance(x, Tensor) else x for x in (scale, zero_point))
    return _fake_quantize(input, scale, zero_point, quant_min, quant_max)


def _quantize_per_channel(
    input: Tensor, scale: Tensor, zero_point: Tensor, axis: int, quant_min: int, quant_max: int
) -> Any:
    if is_constant(arguments := (input, scale, zero_point, axis, quant_min, quant_max)):
        return evaluate_constant(torch.fake_quantize_per_channel_affine, *arguments).clone()
    trailing_count = input.ndim - 1 - axis % input.ndim
    scale, zero_point = (append_axes(x, trailing_count) for x in (scale, zero_point))
    return _fake_quantize(input, scale, zero_point, quant_min, quant_max)


def _quantize_with_frozen_observer(
    input: Tensor,
    observer_on: Tensor,
    fake_quant_on: Tensor,
    running_min: Tensor,
    running_max: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    averaging_const: float,
    quant_min: int,
    quant_max: int,
    ch_axis: int,
    per_row_fake_quant: bool = False,
    symmetric_quant: bool = False,
) -> Any:
    """Compute the fused operator of `prepare_qat`, whose scale comes from the observed range."""
    state = observer_on, fake_quant_on, running_min, running_max, scale, zero_point
    if not is_constant(state) or evaluate_constant(bool, observer_on):
        return NotImplemented
    if not evaluate_constant(bool, fake_quant_on):
        return input.clone()
    options = averaging_const, quant_min, quant_max, 0, per_row_fake_quant, symmetric_quant

    def compute_parameters(*tensors: Tensor) -> list[Tensor]:
        copies = [tensor.clone() for tensor in tensors]
        example = copies[-2].new_zeros(copies[-2].numel(), 1)
        arguments: list[Any] = [example, *copies, *options]
        torch.fused_moving_avg_obs_fake_quant(*arguments)
        return copies[-2:]

    scale, zero_point = evaluate_constant(compute_parameters, *state)
    if per_row_fake_quant:
        return _quantize_per_channel(input, scale, zero_point, ch_axis, quant_min, quant_max)
    return _quantize_per_tensor(input, scale, zero_point, quant_min, quant_max)


REWRITES: Rewrites = {
    torch.fake_quantize_per_tensor_affine: _quantize_per_tensor,
    torch.fake_quantize_per_channel_affine: _quantize_per_channel,
    torch.fused_moving_avg_obs_fake_quant: _quantize_with_frozen_observer,
}
