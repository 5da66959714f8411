"""GPTQ: round a layer's weights one input at a time, compensating each error in the other weights.

The method is from Frantar et al., "GPTQ" (2023), in the form of Chee et al., "QuIP" (2023), which
needs one Cholesky factor and no inverse.
"""

from __future__ import annotations

import torch
from torch import Tensor

from lightning_trt.quant.formats import Format

# Errors are compensated within blocks of at most this many inputs, which bounds time and memory.
_MAX_BLOCK_SIZE = 1024
_SAMPLES_PER_INPUT = 6
_MIN_SAMPLE_COUNT = 2048
_LAZY_BATCH_SIZE = 64
_DAMPING_FRACTION = 0.01
# The fraction of the weights' rounding error that typically remains after GPTQ.
RESIDUAL_ERROR_FRACTION = 0.5


class Covariance:
    """The block-diagonal covariance of a layer's inputs, `input_count` per convolution group."""

    def __init__(self, group_count: int, input_count: int, device: torch.device) -> None:
        size = max(n for n in range(1, _MAX_BLOCK_SIZE + 1) if input_count % n == 0)
        self.block_size = size
        self.group_count = group_count
        self.target_count = max(_SAMPLES_PER_INPUT * size, _MIN_SAMPLE_COUNT)
        self._count = 0
        self._products = torch.zeros(group_count * input_count // size, size, size, device=device)
        self._sums = torch.zeros(len(self._products), 1, size, device=device)
        self._origin: Tensor | None = None

    def add_vectors(self, vectors: Tensor) -> None:
        blocks = vectors.view(len(vectors), -1, self.block_size).transpose(0, 1)
        # Centering on a first estimate of the mean avoids catastrophic cancellation.
        self._origin = blocks.mean(1, keepdim=True) if self._origin is None else self._origin
        blocks = blocks - self._origin
        self._products.baddbmm_(blocks.mT, blocks)
        self._sums += blocks.sum(1, keepdim=True)
        self._count += len(vectors)

    def compute_matrices(self) -> Tensor:
        """Return centered blocks, shrunk to their diagonal. Bias correction handles the mean."""
        mean = self._sums / self._count
        matrices = self._products / self._count - mean.mT * mean
        variances = matrices.diagonal(0, 1, 2).clamp(min=0)
        matrices *= self._count / (self._count + self.block_size / 2)
        matrices.diagonal(0, 1, 2).copy_(variances)
        return matrices


def quantize_matrix(
    scaled: Tensor, scale: Tensor, covariance: Covariance, smoothing_scales: Tensor, format: Format
) -> Tensor:
    """Return quantized values for the weights `scaled * scale`, as outputs × inputs per group.

    The layer's inputs are divided by `smoothing_scales`, one for each input of each group.
    """
    size = covariance.block_size
    group_outputs = len(scaled) // covariance.group_count

    def to_blocks(x: Tensor) -> Tensor:
        """Reshape `x` to blocks × inputs × outputs."""
        grouped = x.expand_as(scaled).reshape(covariance.group_count, group_outputs, -1, size)
        return grouped.permute(0, 2, 3, 1).reshape(-1, size, group_outputs)

    inverse = smoothing_scales.reciprocal().view(-1, size)
    hessian = covariance.compute_matrices() * inverse[:, None] * inverse[:, :, None]
    variances = hessian.diagonal(0, 1, 2)
    variances += _DAMPING_FRACTION * (variances + variances.median(1, keepdim=True).values) + 1e-30
    # The input with the largest variance is rounded first, when all others can still compensate.
    order = variances.argsort(1)
    hessian = hessian.take_along_dim(order[:, None], 2).take_along_dim(order[..., None], 1)
    lower, status = torch.linalg.cholesky_ex(hessian)
    feedback = (lower / lower.diagonal(0, 1, 2)[:, None]).where(status[:, None, None] == 0, 0).mT
    scales = to_blocks(scale).take_along_dim(order[..., None], 1)
    weights = to_blocks(scaled).take_along_dim(order[..., None], 1) * scales
    quantized = torch.empty_like(weights)
    errors = torch.zeros_like(weights)
    for start in reversed(range(0, size, _LAZY_BATCH_SIZE)):
        batch = slice(start, end := min(start + _LAZY_BATCH_SIZE, size))
        targets = torch.baddbmm(weights[:, batch], feedback[:, batch, end:], errors[:, end:])
        batch_errors = errors[:, batch]
        tensors = [x[:, batch] for x in (weights, scales, quantized, errors, feedback[..., batch])]
        rows = zip(*(x.split(1, 1) for x in (*tensors, targets)), strict=True)
        for weight, row_scale, output, error, coefficients, target in reversed(list(rows)):
            compensated = torch.baddbmm(target, coefficients, batch_errors)
            rounded = format.quantize_values(compensated, row_scale, overwrite=True)
            torch.clamp(rounded, min=format.weight_quant_min, out=output)
            torch.addcmul(weight, output, row_scale, value=-1, out=error)
    result = torch.empty_like(quantized).scatter_(1, order[..., None].expand_as(weights), quantized)
    grouped = result.view(covariance.group_count, -1, size, group_outputs)
    return grouped.permute(0, 3, 1, 2).reshape(scaled.shape)
