"""Fake-quantize all of a model's weights in a few GPU launches, instead of one per layer."""

from __future__ import annotations

from itertools import accumulate

import torch
from torch import Tensor, nn

from lightning_trt import internals
from lightning_trt.quant import fusion
from lightning_trt.quant.formats import MIN_SCALE, Format
from lightning_trt.quant.fusion import VECTOR_WIDTH
from lightning_trt.quant.weights import WeightQuantizer

_MAX_WEIGHT_ELEMENTS = 1 << 22  # For a larger weight, the launch overhead is negligible.
_MAX_TOTAL_ELEMENTS = 1 << 26  # Bounds the extra memory.


class WeightBatch:
    """Rounds together the weights that earlier calls of the model passed to `fake_quantize`."""

    def __init__(self) -> None:
        # By weight id: the rounded buffer, the weight's offset in it, and its version.
        self._rounded: dict[int, tuple[Tensor, int, tuple[int, int]]] = {}
        self._clear_registry()

    def _clear_registry(self) -> None:
        self._registry: dict[tuple[Format, torch.dtype, torch.device], dict[int, Tensor]] = {}
        self._groups: list[_WeightGroup] | None = None
        self._addresses: list[tuple[Tensor, int]] = []
        self._element_count = 0

    def round_weights(self) -> None:
        # A weight that was moved, replaced or freed, as under sharding, must be registered again.
        if any(weight.data_ptr() != address for weight, address in self._addresses):
            self._clear_registry()
        if self._groups is None:
            entries = [(key[0], list(weights.values())) for key, weights in self._registry.items()]
            self._groups = [_WeightGroup(*entry) for entry in entries if len(entry[1]) > 1]
        for group in self._groups:
            buffer = group.round_weights()
            for weight, offset in zip(group.weights, group.offsets, strict=False):
                self._rounded[id(weight)] = buffer, offset, _get_version(weight)

    def release_weights(self) -> None:
        self._rounded.clear()

    def fake_quantize(self, quantizer: WeightQuantizer, weight: Tensor) -> Tensor:
        """Return `quantizer.fake_quantize(weight)`."""
        entry = self._rounded.get(id(weight))
        if entry is not None and entry[2] == _get_version(weight):
            # A view has the identity gradient whatever its data, with no Python in backward.
            result = weight.view_as(weight)
            result.data = entry[0].as_strided(weight.shape, weight.stride(), entry[1])
            return result
        has_capacity = self._element_count + weight.numel() <= _MAX_TOTAL_ELEMENTS
        if has_capacity and _can_batch(quantizer, weight):
            weights = self._registry.setdefault((quantizer.format, weight.dtype, weight.device), {})
            if id(weight) not in weights:
                weights[id(weight)] = weight
                self._groups = None
                self._addresses.append((weight, weight.data_ptr()))
                self._element_count += weight.numel()
        return quantizer.fake_quantize(weight)


def _get_version(weight: Tensor) -> tuple[int, int]:
    return weight.data_ptr(), internals.get_tensor_version(weight)


def _can_batch(quantizer: WeightQuantizer, weight: Tensor) -> bool:
    """Return whether `weight` is a parameter of contiguous rows, each a whole number of vectors."""
    if type(weight) is not nn.Parameter or not fusion.can_fuse(weight):
        return False
    if quantizer.axis != 0 or quantizer.format.block_size or quantizer.rounding_deltas is not None:
        return False
    row_size = weight.numel() // len(weight)
    is_aligned = weight.stride(0) == row_size and not row_size % VECTOR_WIDTH
    is_dense = weight.permute(fusion.get_memory_order(weight)).is_contiguous()
    return is_aligned and is_dense and weight.numel() <= _MAX_WEIGHT_ELEMENTS


class _WeightGroup:
    """Weights of one format, dtype and device, as chunks of `VECTOR_WIDTH` values of one row."""

    def __init__(self, format: Format, weights: list[Tensor]) -> None:
        self.format = format
        self.weights = weights
        self.offsets = [0, *accumulate(weight.numel() for weight in weights)]
        flat = [weight.detach().as_strided((weight.numel(),), (1,)) for weight in weights]
        self._chunks = [x.view(-1, VECTOR_WIDTH) for x in flat]
        counts = [weight.numel() // VECTOR_WIDTH // len(weight) for weight in weights]
        row_lengths = torch.tensor(counts).repeat_interleave(torch.tensor(list(map(len, weights))))
        ends = row_lengths.cumsum(0)
        rows = torch.repeat_interleave(row_lengths).int()
        tables = ends - row_lengths, ends - 1, torch.arange(max(counts)), rows
        self._tables = [table.to(weights[0].device, non_blocking=True) for table in tables]

    def round_weights(self) -> Tensor:
        return fusion.run_compiled(_round_rows, torch.cat(self._chunks), *self._tables, self.format)


def _round_rows(
    chunks: Tensor, first: Tensor, last: Tensor, offsets: Tensor, rows: Tensor, format: Format
) -> Tensor:
    """Fake-quantize `chunks`. Row r spans chunks `first[r]` to `last[r]`; `rows` is the inverse."""
    abs_max = chunks.abs().amax(1).float()
    amax = abs_max[torch.minimum(first[:, None] + offsets, last[:, None])].amax(1)
    scale = (amax / format.quant_max).clamp(min=MIN_SCALE)[rows][:, None]
    return (format.round_values_(chunks.float() / scale) * scale).to(chunks.dtype)
