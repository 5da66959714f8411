"""Scaled dot-product attention, decomposed into the operators that TensorRT fuses."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import CausalBias, CausalVariant

# The operands of attention's two matrix products, as values of `QuantizationPoint.operand`.
QUERY, KEY, VALUE, PROBABILITIES = range(4)
# Added to a masked score. It is finite in FP16, and its exponential is zero.
MASKED_SCORE = -1e4
# Replaces minus infinity, which excludes a score even from a row in which all others are masked.
HIDDEN_SCORE = -1.5e4


def compute_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    quantize: Callable[[int, Tensor], Tensor] = lambda operand, x: x,
) -> Tensor:
    """Compute `F.scaled_dot_product_attention`, passing each operand through `quantize`.

    Fusion permits only one finite mask and Softmax between the two products. So the zeros that
    torch returns for a fully masked row are set in the output, not in the probabilities.
    """
    if enable_gqa:
        key, value = (_repeat_heads(x, query.shape[-3]) for x in (key, value))
    query = query * (query.shape[-1] ** -0.5 if scale is None else scale)
    scores = quantize(QUERY, query) @ quantize(KEY, key.transpose(-2, -1))
    diagonal = 0
    if isinstance(attn_mask, CausalBias):  # A CausalBias has no data.
        if attn_mask.variant == CausalVariant.LOWER_RIGHT:
            diagonal = scores.shape[-1] - scores.shape[-2]
        is_causal = True
        attn_mask = None
    bias, is_visible = _split_mask(attn_mask)
    may_mask_rows = is_visible is not None or isinstance(diagonal, torch.SymInt) or diagonal < 0
    if is_causal:
        rows, columns = (torch.arange(size, device=scores.device) for size in scores.shape[-2:])
        is_past = rows[:, None] + diagonal >= columns
        is_visible = is_past if is_visible is None else is_visible & is_past
    if is_visible is not None:
        scores = scores + torch.where(is_visible, bias, HIDDEN_SCORE).to(scores.dtype)
    probabilities = quantize(PROBABILITIES, scores.softmax(-1))
    if dropout_p:
        probabilities = F.dropout(probabilities, dropout_p)
    output = probabilities @ quantize(VALUE, value)
    if is_visible is None or not may_mask_rows:
        return output
    return output.where(is_visible.any(-1, keepdim=True), 0.0)


def _split_mask(mask: Tensor | None) -> tuple[Tensor | float, Tensor | None]:
    """Split `mask` into a finite additive bias and a boolean mask of the visible scores."""
    if mask is None or not mask.is_floating_point():
        return 0.0, mask
    return mask.maximum(mask.new_full((), MASKED_SCORE)), mask != -torch.inf


def _repeat_heads(x: Tensor, head_count: int) -> Tensor:
    shape = (*x.shape[:-2], head_count // x.shape[-3], *x.shape[-2:])
    return x.unsqueeze(-3).expand(shape).flatten(-4, -3)
