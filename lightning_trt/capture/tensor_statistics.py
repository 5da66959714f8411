"""Summary statistics of a user's tensors, rounded so that a checkpoint may store them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_trt.artifact.synthetic import generate_uniform

# The statistics of fewer elements would reveal their values.
_MIN_ELEMENT_COUNT = 16


class TensorStatistics(NamedTuple):
    """Checkpoints store the fields as a tuple, in this order."""

    minimum: float
    maximum: float
    mean: float
    std: float

    @classmethod
    def from_tensors(cls, tensors: Sequence[Tensor]) -> TensorStatistics | None:
        """Summarize the finite elements to a fraction of `std`. Return None if they are too few."""
        dense = [t.detach().flatten().cpu() for t in tensors if t.layout is torch.strided]
        values = torch.cat([t.float() for t in dense] or [torch.zeros(0)])
        if not values.sum().isfinite():
            values = values[values.isfinite()]
        if len(values) < _MIN_ELEMENT_COUNT:
            return None
        minimum, maximum = map(float, values.aminmax())
        std, mean = map(float, torch.std_mean(values[:: len(values) // 99_991 | 1].double()))
        if not std:
            return cls(minimum, maximum, mean, 0.0)
        step = 2.0 ** math.floor(math.log2(std / 16))
        step_counts = math.floor(minimum / step), math.ceil(maximum / step), round(mean / step)
        return cls._make(count * step for count in (*step_counts, round(std / step)))

    def scale_standardized(self, standardized: Tensor) -> Tensor:
        """Map values with mean 0 and standard deviation 1 to these statistics."""
        return (standardized * self.std + self.mean).clamp(self.minimum, self.maximum)


NamedStatistics = dict[str, TensorStatistics]


def generate_tensor(
    like: Tensor, seed: str = "", statistics: TensorStatistics | None = None
) -> Tensor:
    """Return a host tensor with the shape of `like`, which may be a meta tensor.

    Floats are FP32 noise: normal with `statistics`, else uniform from 0 to 1. Integers are ones and
    booleans are False, which are valid as indices, lengths and masks.
    """
    if not like.is_floating_point():
        return torch.full(like.shape, like.dtype != torch.bool, dtype=like.dtype)
    noise = torch.as_tensor(generate_uniform(seed, like.shape))
    if statistics is not None:
        noise = statistics.scale_standardized(torch.special.ndtri(noise.clamp(min=1e-10)))
    return noise.float()


def summarize_tensors(groups: Mapping[str, Sequence[Tensor]]) -> NamedStatistics:
    """Return the statistics of each named group of tensors that has enough elements."""
    summaries = {name: TensorStatistics.from_tensors(group) for name, group in groups.items()}
    return {name: summary for name, summary in summaries.items() if summary}


def to_tuples(statistics: NamedStatistics) -> dict[str, tuple[float, ...]]:
    return {name: tuple(summary) for name, summary in statistics.items()}


def from_tuples(stored: Mapping[str, Sequence[float]]) -> NamedStatistics:
    return {name: TensorStatistics(*fields) for name, fields in stored.items()}
