"""Calibration methods: choose amax from a batch of histograms, on their device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_trt.quant.formats import INT8, Format
from lightning_trt.quant.observer import BINS_PER_OCTAVE, Observer, find_top_bin, get_lower_edges

# Only the top 20 octaves of a histogram are used. All octaves are binned identically, so one table
# of errors, normalized to end at 1.0, applies to every histogram.
_WINDOW_BINS = 20 * BINS_PER_OCTAVE
_MSE_CANDIDATE_BINS = 9 * BINS_PER_OCTAVE
# As in TensorRT's entropy calibrator, amax is at least 1/16 of the largest value.
_ENTROPY_CANDIDATE_BINS = 4 * BINS_PER_OCTAVE
_BIN_OF_ONE = 127 * BINS_PER_OCTAVE  # 127 is FP32's exponent bias.
_PERCENTILE = 0.9999


def choose_amax(observers: Sequence[Observer], method: str, format: Format = INT8) -> Tensor:
    """Return the clipping magnitude for each observer, or 0 for one without data."""
    counts = torch.stack([observer.counts for observer in observers])
    abs_max = torch.stack([observer.abs_max for observer in observers])
    # The window ends with the highest occupied octave.
    last_bins = find_top_bin(counts) | (BINS_PER_OCTAVE - 1)
    bins = (last_bins[:, None] + _get_window_offsets(counts.device)).clamp_(min=0)
    counts[:, 0].zero_()  # Bin 0 counts zeros, which are exact at any amax.
    window = counts.gather(1, bins)
    frequencies = window / window.sum(1, keepdim=True).clamp_(min=1)
    indices = CALIBRATION_METHODS[method](frequencies, format)
    return torch.minimum(get_lower_edges(bins.gather(1, indices[:, None])[:, 0] + 1), abs_max)


@cache
def _get_window_offsets(device: torch.device) -> Tensor:
    return torch.arange(1 - _WINDOW_BINS, 1, device=device)


def _compute_window_edges(device: torch.device) -> Tensor:
    return get_lower_edges(torch.arange(_BIN_OF_ONE - _WINDOW_BINS, _BIN_OF_ONE + 1, device=device))


@cache
def _compute_error_table(device: torch.device, format: Format) -> Tensor:
    """Return the mean squared quantization error of one value, as bins × amax candidates."""
    edges = _compute_window_edges(device)
    centers = (edges[:-1, None] + edges[1:, None]) / 2
    amax = edges[-_MSE_CANDIDATE_BINS:]
    rounding_error = format.estimate_rounding_error(centers, amax)
    return torch.where(centers > amax, (centers - amax).square() + rounding_error, rounding_error)


def _select_max_bin(frequencies: Tensor, format: Format) -> Tensor:
    return torch.full((len(frequencies),), _WINDOW_BINS - 1, device=frequencies.device)


def _select_percentile_bin(frequencies: Tensor, format: Format) -> Tensor:
    tail_mass = frequencies.flip(1).cumsum(1)
    return (_WINDOW_BINS - 1 - (tail_mass <= 1 - _PERCENTILE).sum(1)).clamp(min=0)


def _select_mse_bin(frequencies: Tensor, format: Format) -> Tensor:
    errors = frequencies @ _compute_error_table(frequencies.device, format)
    return errors.argmin(1) + (_WINDOW_BINS - _MSE_CANDIDATE_BINS)


def _select_entropy_bin(frequencies: Tensor, format: Format) -> Tensor:
    """Minimize the KL divergence between the clipped distribution and its quantized form."""
    edges = _compute_window_edges(frequencies.device)
    level_count = format.quant_max + 1
    unit_grid = torch.linspace(0, 1, level_count * 8 + 1, device=frequencies.device)
    grid = edges[-_ENTROPY_CANDIDATE_BINS:, None] * unit_grid
    bins = (torch.bucketize(grid, edges, right=True) - 1).clamp(0, _WINDOW_BINS - 1)
    fractions = ((grid - edges[bins]) / (edges[bins + 1] - edges[bins])).clamp(0, 1)
    indices = []
    for mass, cumulative in zip(frequencies, pad(frequencies.cumsum(1), (1, 0)), strict=True):
        clipped = (cumulative[bins] + mass[bins] * fractions).diff(dim=1).clamp(min=0)
        # The spike near zero after an activation function is irrelevant to clipping.
        clipped[:, 0] = clipped[:, 1]
        levels = clipped.view(-1, level_count, 8)
        is_used = levels > 0
        quantized = (is_used * levels.sum(2, True) / is_used.sum(2, True).clamp(min=1)).flatten(1)
        clipped[:, -1] += (cumulative[-1] - cumulative[-_ENTROPY_CANDIDATE_BINS:]).clamp(min=0)
        p, q = (x / x.sum(1, keepdim=True).clamp(min=1e-30) for x in (clipped, quantized))
        indices.append((p.xlogy(p) - p * q.clamp(min=1e-12).log()).sum(1).argmin())
    return torch.stack(indices) + _WINDOW_BINS - _ENTROPY_CANDIDATE_BINS


# Each method maps normalized histogram windows to the index of the last unclipped bin.
CALIBRATION_METHODS: dict[str, Callable[[Tensor, Format], Tensor]] = {
    "auto": _select_mse_bin,  # The initial amax, which `optimize_quantization` then refines.
    "mse": _select_mse_bin,
    "max": _select_max_bin,
    "percentile": _select_percentile_bin,
    "entropy": _select_entropy_bin,
}
