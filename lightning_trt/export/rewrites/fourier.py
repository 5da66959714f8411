"""Fourier transforms, as products with DFT matrices of cosines and sines."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_trt import internals
from lightning_trt.export.fallback import NotExportableError
from lightning_trt.export.rewrites import primitives
from lightning_trt.export.rewrites.col2im import sum_overlapping_patches
from lightning_trt.export.rewrites.complex_numbers import Pair, join_complex, split_complex
from lightning_trt.export.rewrites.primitives import create_positions, multiply_along, run_in_fp32

# A transform of this length needs two matrices of 64 MB.
_MAX_TRANSFORM_LENGTH = 4096


def _create_basis(x: Tensor, dim: int, n: Any, count: Any, is_inverse: bool, norm: Any) -> Pair:
    """Return the DFT matrix from `dim` of `x`, truncated or padded to `n`, to `count` outputs."""
    if (point_count := internals.get_size_hint(n)) > _MAX_TRANSFORM_LENGTH:
        raise NotExportableError(
            f"a Fourier transform has {point_count} points; the limit is {_MAX_TRANSFORM_LENGTH}"
        )
    rows = create_positions(x.shape[dim], x, 1)
    length = primitives.to_int64_tensor(n, x)
    angles = (rows * create_positions(count, x) % length) * (2 * math.pi) / length
    is_scaled = (norm == "forward") != is_inverse
    divisor = length.float().sqrt() if norm == "ortho" else length if is_scaled else 1
    weights = (rows < n).float() / divisor
    return angles.cos() * weights, angles.sin() * (weights if is_inverse else -weights)


@run_in_fp32
def _compute_dft(z: Pair, dim: int, n: Any, count: Any, is_inverse: bool, norm: Any) -> Pair:
    """Compute `count` outputs of an `n`-point DFT. The imaginary component of `z` may be None."""
    cos, sin = _create_basis(z[0], dim, n, count, is_inverse, norm)
    real, imag = (multiply_along(z[0], dim, matrix) for matrix in (cos, sin))
    if z[1] is None:
        return real, imag
    return real - multiply_along(z[1], dim, sin), imag + multiply_along(z[1], dim, cos)


@run_in_fp32
def _compute_irfft(z: Pair, dim: int, n: Any, norm: str | None) -> Tensor:
    """Invert a one-sided spectrum, in which each bin except DC and Nyquist counts twice."""
    doubled_bins = 2 * create_positions(z[0].shape[dim], z[0], 1)
    weights = (doubled_bins <= n).float() + ((doubled_bins > 0) & (doubled_bins < n)).float()
    cos, sin = (matrix * weights for matrix in _create_basis(z[0], dim, n, n, True, norm))
    result = multiply_along(z[0], dim, cos)
    return result if z[1] is None else result - multiply_along(z[1], dim, sin)


def _compute_fftn(
    is_real: bool, is_inverse: bool, input: Tensor, s: Any = None, dim: Any = None, norm: Any = None
) -> Tensor:
    """Compute an N-D DFT. If the signal `is_real`, the last of `dim` has a one-sided spectrum."""
    default_dims = range(-len(s) if s is not None else -input.ndim, 0)
    dims: Sequence[int] = default_dims if dim is None else primitives.expand_per_axis(dim, 1)
    requested = [None] * len(dims) if s is None else primitives.expand_per_axis(s, 1)
    requested = [None if type(n) is int and n == -1 else n for n in requested]
    sizes = [input.shape[axis] if n is None else n for axis, n in zip(dims, requested, strict=True)]
    z = split_complex(input) if input.is_complex() else (input.float(), None)
    if is_real and not is_inverse:
        z = _compute_dft(z, dims[-1], sizes[-1], sizes[-1] // 2 + 1, False, norm)
    for axis, n in zip(dims[:-1] if is_real else dims, sizes, strict=False):
        z = _compute_dft(z, axis, n, n, is_inverse, norm)
    if is_real and is_inverse:
        n = 2 * (sizes[-1] - 1) if requested[-1] is None else sizes[-1]
        return _compute_irfft(z, dims[-1], n, norm)
    return join_complex(*z)


def _compute_fft(
    is_real: bool, is_inverse: bool, input: Tensor, n: Any = None, dim: int = -1, norm: Any = None
) -> Tensor:
    return _compute_fftn(is_real, is_inverse, input, [n], [dim], norm)


def _compute_fft2(
    real: bool, inverse: bool, input: Tensor, s: Any = None, dim: Any = (-2, -1), norm: Any = None
) -> Tensor:
    return _compute_fftn(real, inverse, input, s, dim, norm)


def _pad_window(window: Tensor | None, length: int | None, n_fft: int, like: Tensor) -> Tensor:
    window = torch.ones(length or n_fft, device=like.device) if window is None else window
    padding = n_fft - window.shape[0]
    return F.pad(window, (padding // 2, padding - padding // 2))


def _compute_stft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Any:
    if align_to_window or input.is_complex() or (window is not None and window.is_complex()):
        return NotImplemented
    if center:
        input = F.pad(input.unsqueeze(-2), (n_fft // 2, n_fft // 2), pad_mode).squeeze(-2)
    hop_length = hop_length or n_fft // 4
    starts = create_positions((input.shape[-1] - n_fft) // hop_length + 1, input) * hop_length
    frames = primitives.gather_along(input, -1, create_positions(n_fft, input, 1) + starts)
    frames = run_in_fp32(torch.mul)(frames, _pad_window(window, win_length, n_fft, input)[:, None])
    norm = "ortho" if normalized else None
    z = _compute_fft(onesided is not False, False, frames, dim=-2, norm=norm)
    return z if return_complex else torch.stack(split_complex(z), -1)


def _compute_istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Any = None,
    return_complex: bool = False,
) -> Any:
    if return_complex:
        return NotImplemented
    frames = _compute_fft(True, True, input, n_fft, -2, "ortho" if normalized else None)
    weights = _pad_window(window, win_length, n_fft, frames)[:, None]
    stride = hop_length or n_fft // 4
    start = n_fft // 2 if center else 0
    full_length = n_fft + stride * (frames.shape[-1] - 1)
    index = create_positions(full_length - 2 * start if length is None else length, frames) + start

    @run_in_fp32
    def restore_signal(frames: Tensor, weights: Tensor) -> Tensor:
        terms = frames * weights, (weights * weights).expand(frames.shape[-2:])
        sums = (sum_overlapping_patches(x, [(full_length, n_fft, 1, 0, stride)]) for x in terms)
        clamped = index.clamp(max=full_length - 1)
        signal, envelope = (primitives.gather_along(total, -1, clamped) for total in sums)
        return (signal / envelope).where(index < full_length, 0)

    return restore_signal(frames, weights)


_FFTS: dict[str, Callable[..., Tensor]] = {"": _compute_fft, "2": _compute_fft2, "n": _compute_fftn}

REWRITES: primitives.Rewrites = primitives.map_aliases(stft=_compute_stft, istft=_compute_istft) | {
    getattr(torch.fft, f"{prefix}fft{suffix}"): partial(rewrite, "r" in prefix, "i" in prefix)
    for prefix in ("", "i", "r", "ir")
    for suffix, rewrite in _FFTS.items()
}
