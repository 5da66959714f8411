"""Fake quantization: quantize and dequantize a tensor, with a straight-through gradient."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_trt import internals
from lightning_trt.quant import fusion
from lightning_trt.quant.formats import INT8, MIN_SCALE, Format

_hardtanh_backward = torch.ops.aten.hardtanh_backward


def fake_quantize(
    x: Tensor,
    scale: Tensor,
    inplace_gradient: bool = False,
    clamp_max: float | None = None,
    format: Format = INT8,
) -> Tensor:
    """Fake-quantize `apply_relu(x, clamp_max)`. The gradient is zero where the result saturates.

    `inplace_gradient` permits overwriting the gradient, so only one layer may read the result.
    """
    if scale.requires_grad:
        return _FakeQuantizeLearnedScale.apply(apply_relu(x, clamp_max), scale, format)
    return _FakeQuantizeActivation.apply(x, scale, inplace_gradient, clamp_max, format)


def fake_quantize_weight(weight: Tensor, axis: int | None, format: Format = INT8) -> Tensor:
    """Fake-quantize as `quantize_weight` does. Nothing clips, so the gradient is the identity."""
    return _FakeQuantizeWeight.apply(weight, axis, format)


def quantize_weight(weight: Tensor, axis: int | None, format: Format) -> tuple[Tensor, Tensor]:
    """Return the quantized values, and one scale per slice along `axis` (None: per tensor)."""
    if format.block_size and axis is not None:
        return _quantize_blocks(weight, axis, format)
    magnitudes = weight.abs().float()
    reduced_axes = [dim for dim in range(weight.ndim) if dim != axis]
    # Non-negative floats have the same order as their bits, and integers compare faster.
    amax = magnitudes.view(torch.int32).amax(reduced_axes, keepdim=True).view(torch.float32)
    scale = (amax / format.quant_max).clamp_(min=MIN_SCALE)
    # Reuse the allocation, except under torch.compile, which cannot write into every layout.
    scaled = torch.div(weight, scale, out=None if torch.compiler.is_compiling() else magnitudes)
    return format.round_values_(scaled), scale


def _quantize_blocks(weight: Tensor, axis: int, format: Format) -> tuple[Tensor, Tensor]:
    """Quantize a matrix or a pointwise kernel with one scale per block, expanded to its shape."""
    blocks = (weight.T if axis else weight.flatten(1)).float().unflatten(1, (-1, format.block_size))
    # With so few levels, `quant_min` and the half step beyond each bound reduce the error.
    positive_scale = blocks.amax(2, True) / (format.quant_max + 0.49)
    negative_scale = blocks.amin(2, True) / (format.quant_min - 0.49)
    scale = torch.maximum(positive_scale, negative_scale).clamp_(min=MIN_SCALE)
    quantized = format.quantize_values(blocks, scale).flatten(1)
    scale = scale.expand_as(blocks).flatten(1)
    return (quantized.T, scale.T) if axis else (quantized.view_as(weight), scale.view_as(weight))


def apply_relu(x: Tensor, clamp_max: float | None) -> Tensor:
    """Return ReLU of `x` for an infinite `clamp_max`, ReLU6 for 6, and `x` itself for None."""
    return x if clamp_max is None else F.hardtanh(x, 0.0, clamp_max)


def _cast_result(result: Tensor, dtype: torch.dtype) -> Tensor:
    # torch.compile can lose the gradient of a function whose result is also an intermediate, as
    # that of an in-place operator is. The compiler eliminates the copy.
    return result.to(dtype, copy=torch.compiler.is_compiling())


def _round_activation(x: Tensor, scale: Tensor, clamp_max: float | None, format: Format) -> Tensor:
    quantized = format.quantize_values(apply_relu(x, clamp_max), scale, clamp_max is not None)
    return _cast_result(quantized.mul_(scale), x.dtype)


def _round_weight(weight: Tensor, axis: int | None, format: Format) -> Tensor:
    quantized, scale = quantize_weight(weight, axis, format)
    return _cast_result(quantized.mul_(scale), weight.dtype)


def _get_unsaturated_bounds(format: Format) -> tuple[float, float]:
    return format.quant_min + 0.5, format.quant_max - 0.5


def _mask_gradient(
    values: Tensor, gradient: Tensor, scale: Tensor, clamp_max: float | None, format: Format
) -> Tensor:
    if clamp_max is not None:
        gradient = _hardtanh_backward.default(gradient, values, 0.0, clamp_max)
    bounds = _get_unsaturated_bounds(format)
    return _hardtanh_backward.default(gradient, values.float() / scale, *bounds).to(gradient.dtype)


def _mask_gradient_on_cpu(values: Tensor, gradient: Tensor, scale: Tensor, ctx: Any) -> Tensor:
    """Compute `_mask_gradient` in one pass. Reading `scale` would synchronize a GPU."""
    scale_value: Any = scale.tolist()
    low, high = (bound * scale_value for bound in _get_unsaturated_bounds(ctx.format))
    bounds = (low, high) if ctx.clamp_max is None else (0.0, min(high, ctx.clamp_max))
    if ctx.inplace_gradient and internals.is_dense_tensor(gradient):
        return _hardtanh_backward.grad_input(gradient, values, *bounds, grad_input=gradient)
    return _hardtanh_backward.default(gradient, values, *bounds)


class _FakeQuantizeActivation(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, scale: Tensor, inplace: bool, clamp_max: float | None, format: Format
    ) -> Tensor:
        if fusion.can_fuse(x):
            result = fusion.run_elementwise(_round_activation, (x,), scale, clamp_max, format)
        else:
            result = _round_activation(x, scale, clamp_max, format)
        # This needs no extra memory: the next layer saves `result`, and a ReLU would save as much.
        ctx.save_for_backward(result if clamp_max is None else x, scale)
        ctx.inplace_gradient = inplace
        ctx.clamp_max = clamp_max
        ctx.format = format
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        values, scale = ctx.saved_tensors
        settings = scale, ctx.clamp_max, ctx.format
        # Double backward and torch.compile need operators that torch can trace.
        is_traced = torch.is_grad_enabled() or torch.compiler.is_compiling()
        if not is_traced and fusion.can_fuse(values, gradient):
            masked = fusion.run_elementwise(_mask_gradient, (values, gradient), *settings)
        elif not is_traced and values.is_cpu:
            masked = _mask_gradient_on_cpu(values, gradient, scale, ctx)
        else:
            masked = _mask_gradient(values, gradient, *settings)
        return masked, None, None, None, None


class _FakeQuantizeLearnedScale(torch.autograd.Function):
    """Also computes the gradient of the scale, as in LSQ."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, format: Format) -> Tensor:
        ctx.save_for_backward(x, scale)
        ctx.format = format
        return _round_activation(x, scale, None, format)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        x, scale = ctx.saved_tensors
        quantized = ctx.format.quantize_values(x, scale)
        bounds = _get_unsaturated_bounds(ctx.format)
        masked = _hardtanh_backward.default(gradient, quantized, *bounds).to(gradient.dtype)
        return masked, (gradient * quantized - masked * (x.float() / scale)).sum(), None


class _FakeQuantizeWeight(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, axis: int | None, format: Format) -> Tensor:
        if axis == 0 and fusion.can_fuse(weight):
            return fusion.run_rowwise(_round_weight, weight, format)
        return _round_weight(weight, axis, format)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient, None, None
