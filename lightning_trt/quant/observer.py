"""A streaming histogram of magnitudes, in fixed memory.

A value's bin is the top bits of its FP32 representation: 32 bins per octave, over all of FP32's
range. So the histogram is never rebinned, counts stay exact, and ranks merge by addition.
"""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from typing import Any

import torch
from torch import Tensor

from lightning_trt import internals
from lightning_trt.quant import fusion
from lightning_trt.quant.arithmetic import apply_relu

BINS_PER_OCTAVE = 32
BIN_COUNT = 256 * BINS_PER_OCTAVE
_DROPPED_BITS = 18  # Of FP32's 23 mantissa bits, 5 select the bin within an octave.
_MAX_SAMPLE_SIZE = 1 << 17
# The count of one value, so that a single outlier remains after several decays by half.
_COUNT_UNIT = 16
_MAX_PENDING_TENSORS = 64


def get_lower_edges(bins: Tensor) -> Tensor:
    return (bins.int() << _DROPPED_BITS).view(torch.float32)


def find_top_bin(counts: Tensor) -> Tensor:
    """Return each histogram's highest occupied bin, where its cumulative sum first is maximal."""
    return counts.cumsum(-1).argmax(-1)


def _to_bins(values: Tensor) -> Tensor:
    return ((values.float().view(torch.int32) >> _DROPPED_BITS) & (BIN_COUNT - 1)).long()


def _summarize_columns(rows: Tensor, clamp_max: float | None) -> tuple[Tensor, Tensor]:
    """Return each column's absolute maximum, and one sampled value per column."""
    columns = torch.arange(rows.shape[1], device=rows.device)
    # The prime keeps a channel from always being sampled in the same row.
    row_indices = (columns + columns // 61) % len(rows)
    if torch.compiler.is_compiling():  # As a reduction, the sampling fuses with the maximum.
        is_sampled = torch.arange(len(rows), device=rows.device)[:, None] == row_indices
        sample = rows.where(is_sampled, 0).sum(0)
    else:
        sample = rows.gather(0, row_indices[None])[0]
    return apply_relu(rows, clamp_max).abs().amax(0), apply_relu(sample, clamp_max)


def _reshape_to_rows(x: Tensor) -> Tensor:
    """Reshape `x` to the fewest rows that leave at most `_MAX_SAMPLE_SIZE` columns."""
    flat = x.permute(fusion.get_memory_order(x)).reshape(-1).contiguous()
    row_counts = range(-(-len(flat) // _MAX_SAMPLE_SIZE), len(flat) + 1)
    return flat.view(next(count for count in row_counts if not len(flat) % count), -1)


def _compute_histograms(maxima: Tensor, samples: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Return a histogram and an absolute maximum per row of stacked `_summarize_columns`."""
    abs_max = maxima.abs().amax(1, keepdim=True).float()
    # A tensor that overflowed also has finite values that are far too large, so it is skipped.
    weights = (abs_max < torch.inf) * counts[:, None]
    histograms = counts.new_zeros(len(counts), BIN_COUNT)
    histograms.scatter_add_(1, _to_bins(samples), weights.expand_as(samples))
    # The sample may not contain the maximum.
    histograms.scatter_add_(1, _to_bins(abs_max), (weights > _COUNT_UNIT) * _COUNT_UNIT)
    return histograms, abs_max[:, 0].nan_to_num(0.0, 0.0)


# A custom operator, so that torch.compile does not specialize on the size of `x`.
@torch.library.custom_op("lightning_trt::observe", mutates_args=("counts", "abs_max"))
def _update_histogram(x: Tensor, counts: Tensor, abs_max: Tensor) -> None:
    if x.numel():
        rows = _reshape_to_rows(x)
        maxima, sample = (rows[0], rows[0]) if len(rows) == 1 else _summarize_columns(rows, None)
        weight = counts.new_full((1,), len(rows) * _COUNT_UNIT)
        histograms, new_abs_max = _compute_histograms(maxima[None], sample[None], weight)
        counts += histograms[0]
        torch.maximum(abs_max, new_abs_max[0], out=abs_max)


class ObservationBatch:
    """Batches observer updates on a GPU: one launch per tensor, and a few in `flush_pending`."""

    def __init__(self) -> None:
        self._pending: dict[Observer, tuple[Tensor, Tensor, int]] = {}

    def add_tensor(self, observer: Observer, x: Tensor, clamp_max: float | None = None) -> None:
        """Add `apply_relu(x, clamp_max)` to the histogram of `observer`."""
        if type(x) is not Tensor or not fusion.can_fuse(x):
            observer.observe_tensor(apply_relu(x.detach(), clamp_max))
            return
        if observer in self._pending or len(self._pending) == _MAX_PENDING_TENSORS:
            self.flush_pending()
        rows = _reshape_to_rows(x.detach())
        observer.has_data = True
        maxima, sample = fusion.run_compiled(_summarize_columns, rows, clamp_max)
        self._pending[observer] = maxima, sample, len(rows)

    def flush_pending(self) -> None:
        if not (pending := self._pending):
            return
        self._pending = {}
        maxima, samples, row_counts = zip(*pending.values(), strict=True)
        # Zero padding goes to bin 0, which does not affect amax.
        zeros = maxima[0].new_zeros(max(map(len, maxima)))
        padded = [piece for x in (*maxima, *samples) for piece in (x, zeros[len(x) :])]
        weights = torch.tensor([count * _COUNT_UNIT for count in row_counts])
        weights = weights.to(zeros.device, non_blocking=True)
        stacked = torch.cat(padded).view(2, len(row_counts), -1)
        histograms, abs_max = _compute_histograms(stacked[0], stacked[1], weights)
        internals.foreach_add_([observer.counts for observer in pending], histograms.unbind())
        internals.foreach_maximum_([observer.abs_max for observer in pending], abs_max.unbind())


class Observer:
    """The histogram of one quantizer's input. Only `to_dict` synchronizes the device."""

    def __init__(self, device: torch.device) -> None:
        self.counts = torch.zeros(BIN_COUNT, dtype=torch.int64, device=device)
        self.abs_max = torch.zeros((), dtype=torch.float32, device=device)
        self.has_data = False

    def observe_tensor(self, x: Tensor) -> None:
        _update_histogram(x.detach(), self.counts, self.abs_max)
        self.has_data = True

    def clear_histogram(self) -> None:
        self.counts.zero_()
        self.abs_max.zero_()
        self.has_data = False

    def to(self, device: torch.device) -> Observer:
        """Return a copy on `device`."""
        clone = copy(self)
        clone.counts = self.counts.to(device, copy=True)
        clone.abs_max = self.abs_max.to(device, copy=True)
        return clone

    def to_dict(self) -> dict[str, Any]:
        """Return the nonzero bins. The keys are part of the checkpoint format."""
        counts = self.counts.cpu()
        bins = counts.nonzero()[:, 0]
        histogram = {"bins": bins.short(), "counts": counts[bins]}
        return {**histogram, "peak": float(self.abs_max), "seen": self.has_data}

    def merge_dict(self, stored: dict[str, Any]) -> None:
        device = self.counts.device
        self.counts.index_add_(0, stored["bins"].long().to(device), stored["counts"].to(device))
        self.abs_max.clamp_(min=stored["peak"])
        self.has_data |= stored["seen"]


def decay_observers(observers: Sequence[Observer]) -> None:
    """Halve all counts, and lower each absolute maximum to the highest bin still occupied."""
    if not observers:
        return
    counts = [observer.counts for observer in observers]
    maxima = [observer.abs_max for observer in observers]
    halved = torch.stack(counts) >> 1
    internals.foreach_copy_(counts, halved.unbind())
    limits = get_lower_edges(find_top_bin(halved) + 1)
    internals.foreach_copy_(maxima, torch.stack(maxima).minimum(limits).unbind())
    for observer in observers:
        observer.has_data = False
