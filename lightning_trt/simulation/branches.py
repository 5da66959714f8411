"""Compute the weight and the bias of the one layer that equals a sum of affine branches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_trt.capture.affine_steps import AffineStep

Steps = Sequence[AffineStep]
Operands = tuple[Tensor, Tensor | None]
# By the number of spatial axes.
CONVOLUTIONS: dict[int, Any] = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}


def merge_branches(base: AffineStep, branches: Sequence[Steps]) -> Operands:
    """Return the weight and the bias of the sum of `branches`, in the layout and dtype of `base`.

    Both are differentiable with respect to the constants of all steps.
    """
    dtype = torch.promote_types(base.factor.dtype, torch.float32)
    weights = []
    biases = []
    with torch.autocast(base.factor.device.type, enabled=False):
        for steps in branches:
            weight, bias = _compose_steps(steps, dtype)
            sizes = list(zip(base.factor.shape[2:], weight.shape[2:], strict=True))
            padding = [(outer - inner) // 2 for outer, inner in reversed(sizes) for _ in range(2)]
            weights.append(F.pad(weight, padding) if any(padding) else weight)
            if bias is not None:
                biases.append(bias)
    weight = sum(weights[1:], weights[0]).to(base.factor.dtype)
    bias = sum(biases[1:], biases[0]).to(base.factor.dtype) if biases else None
    return (weight.T if base.is_transposed else weight).contiguous(), bias


def propagate_dropout(steps: Steps) -> Tensor | None:
    """Return the change in the output of `steps` that their dropout causes, if they have any.

    The `offset` of a dropout step is its output minus its input.
    """
    change = None
    for step in steps:
        if step.kind == "dropout":
            change = step.offset if change is None else step.offset + change.reshape_as(step.offset)
        elif change is not None and step.kind == "scale":
            change = change * _reshape_channels(step.factor, step.channel_axis or -1)
        elif change is not None and step.kind == "layer":
            change = _apply_weight(step, change.to(step.factor.dtype))
    return change


def _apply_weight(step: AffineStep, x: Tensor) -> Tensor:
    if (geometry := step.geometry) is None:
        return F.linear(x, _get_weight(step))
    is_symmetric = not any(total % 2 for total in geometry.padding)
    padding = [total // 2 for total in geometry.padding] if is_symmetric else "same"
    options = geometry.stride, padding, geometry.dilation, geometry.groups
    return CONVOLUTIONS[len(geometry.kernel)](x, step.factor, None, *options)


def _get_weight(step: AffineStep) -> Tensor:
    """Return a layer's weight as outputs × inputs per group × kernel."""
    return step.factor.T if step.is_transposed else step.factor


def _reshape_channels(constant: Any, axis: int) -> Any:
    """Put the values of a per-channel `constant` on the negative `axis`."""
    return constant.reshape(-1, *[1] * (-1 - axis)) if isinstance(constant, Tensor) else constant


def _compose_steps(steps: Steps, dtype: torch.dtype) -> Operands:
    """Return the weight, as outputs × inputs per group × kernel, and the bias of one branch."""

    def convert_constant(constant: Any) -> Any:
        return constant.to(dtype).flatten() if isinstance(constant, Tensor) else constant

    weight: Any = None
    # Until the first layer, these are numbers or have one value per input channel.
    input_scale: Any = None
    bias: Any = None
    for step in steps:
        if step.kind == "scale":
            factor = convert_constant(step.factor)
            bias = None if bias is None else bias * factor
            if weight is None:
                input_scale = factor if input_scale is None else input_scale * factor
            else:
                weight = weight * _reshape_channels(factor, -weight.ndim)
        elif step.kind == "layer":
            groups = step.geometry.groups if step.geometry else 1
            outer = _get_weight(step).to(dtype)
            if bias is not None:
                bias = _scale_inputs(outer, bias, groups).flatten(1).sum(1)
            if weight is not None:
                weight = _multiply_weights(outer, weight, groups)
            else:
                weight = outer if input_scale is None else _scale_inputs(outer, input_scale, groups)
        if step.has_offset:
            offset = convert_constant(step.offset)
            bias = offset if bias is None else bias + offset
    return weight, None if bias is None else weight.new_zeros(len(weight)) + bias


def _scale_inputs(weight: Tensor, scale: Any, groups: int) -> Tensor:
    if not isinstance(scale, Tensor) or scale.numel() == 1:
        return weight * scale
    grouped = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)
    return (grouped * scale.reshape(groups, 1, -1, 1)).reshape(weight.shape)


def _multiply_weights(outer: Tensor, inner: Tensor, groups: int) -> Tensor:
    """Return the weight of `outer` applied after `inner`. One of the two kernels has size 1."""
    left, right = (x.reshape(groups, len(x) // groups, x.shape[1], -1) for x in (outer, inner))
    kernel = [max(sizes) for sizes in zip(outer.shape[2:], inner.shape[2:], strict=True)]
    product = torch.einsum("gora,grib->goiab", left, right)
    return product.reshape(len(outer), inner.shape[1], *kernel)
