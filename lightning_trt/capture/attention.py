"""Reproduce the results of `nn.Transformer`'s fused fast path while calling its submodules."""

from __future__ import annotations

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import BaseTorchFunctionMode, has_torch_function

from lightning_trt.capture.patching import Args, Function, Kwargs, Patches

_ENCODER_PARAMETERS = list(inspect.signature(nn.TransformerEncoder.forward).parameters)[1:]
_FUSED_CLASSES = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)


def disable_fast_path(module: nn.Module) -> Patches:
    """Return patches that make the attention layers in `module` run unfused.

    Padded positions equal the fast path's. Other modules and torch's global flag are unaffected.
    """
    patches = Patches()
    for child in module.modules() if torch.backends.mha.get_fastpath_enabled() else ():
        if isinstance(child, _FUSED_CLASSES):
            patches.add(child, partial(_run_unfused, child))
            has_encoder_forward = type(child).forward is nn.TransformerEncoder.forward
            if has_encoder_forward and getattr(child, "use_nested_tensor", False):
                patches.add(child, partial(_clear_padding, child))
    return patches


def _run_unfused(module: nn.Module, forward: Function, args: Args, kwargs: Kwargs) -> Any:
    """Call `forward` under a torch function mode, which disables the fast path."""
    if module.training or has_torch_function(tuple(module.parameters())[:1]):
        return forward(*args, **kwargs)
    with BaseTorchFunctionMode():
        return forward(*args, **kwargs)


def _clear_padding(encoder: Any, forward: Function, args: Args, kwargs: Kwargs) -> Tensor:
    """Call `forward`, and zero the trailing padding before the final norm, like the fast path."""
    result = forward(*args, **kwargs)
    if encoder.layers[0].training:
        return result
    arguments = dict(zip(_ENCODER_PARAMETERS, args, strict=False)) | kwargs
    padding_mask = arguments.get("src_key_padding_mask")
    if padding_mask is None or arguments.get("mask") is not None or result.ndim != 3:
        return result
    is_padded = padding_mask.bool()
    if encoder.mask_check:
        follows_padding = is_padded.to(torch.int32).cumsum(1) > 0
        is_padded = is_padded & ((follows_padding & ~is_padded).to(torch.int32).sum() == 0)
    zeros = result.new_zeros(1, 1, result.shape[-1])
    return torch.where(is_padded[..., None], encoder.norm(zeros) if encoder.norm else zeros, result)
