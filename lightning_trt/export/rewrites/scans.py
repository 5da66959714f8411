"""Cumulative products, extrema and log-sums: each output reduces a masked copy of its dimension.

A doubling scan would need less arithmetic, but TensorRT would take minutes to compile it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_trt import internals
from lightning_trt.export.fallback import NotExportableError
from lightning_trt.export.rewrites import primitives

# Limits the total size of the masked copies at the example's shapes, to 1 GB in FP32.
_MAX_ELEMENT_COUNT = 2**28


@primitives.run_in_fp32
def _scan_along(x: Tensor, dim: int, reduce: Callable[..., Tensor], identity: Any = None) -> Tensor:
    """Reduce each prefix along `dim`, padded with `identity`, or else with its own last element."""
    if not x.ndim:
        return x.clone()
    dim %= x.ndim
    if (count := internals.get_size_hint(x.numel() * x.shape[dim])) > _MAX_ELEMENT_COUNT:
        raise NotExportableError(
            f"a cumulative `{reduce.__name__}` needs {count} intermediate elements; the limit is "
            f"{_MAX_ELEMENT_COUNT}"
        )
    output_index = primitives.create_positions(x.shape[dim], x, x.ndim - dim)
    input_index = primitives.create_positions(x.shape[dim], x, x.ndim - dim - 1)
    padding = x.unsqueeze(dim + 1) if identity is None else identity
    return reduce(x.unsqueeze(dim).where(input_index <= output_index, padding), dim + 1)


def _compute_cumprod(input: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    dtype = dtype or (input.dtype if input.is_floating_point() else torch.int64)
    return _scan_along(input.to(dtype), dim, torch.prod, 1).to(dtype)


def _compute_logcumsumexp(input: Tensor, dim: int) -> Tensor:
    """Avoid the exporter's form, which subtracts the global maximum and underflows at the start."""
    return _scan_along(input, dim, torch.logsumexp, -math.inf)


def _scan_extremum(reduce: Any, result_type: Any, input: Tensor, dim: int) -> Any:
    if not input.ndim or input.dtype == torch.bool:
        return NotImplemented
    values = _scan_along(input, dim, reduce)
    index = primitives.create_positions(input.shape[dim], input, input.ndim - 1 - dim % input.ndim)
    indices = _scan_along(torch.where(input == values, index, 0), dim, torch.amax)
    return result_type((values, indices))


REWRITES: primitives.Rewrites = primitives.map_aliases(
    cumprod=_compute_cumprod,
    logcumsumexp=_compute_logcumsumexp,
    cummax=partial(_scan_extremum, torch.amax, torch.return_types.cummax),
    cummin=partial(_scan_extremum, torch.amin, torch.return_types.cummin),
)
