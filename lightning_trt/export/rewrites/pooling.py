"""Adaptive pools at any size, and pools with indices, dilation or `divisor_override`.

torch's decompositions of adaptive pools guard on the input size modulo the output size.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_trt import internals
from lightning_trt.export.rewrites import primitives
from lightning_trt.export.rewrites.primitives import create_positions, expand_per_axis, is_one


def _pair_sizes(rank: int, x: Tensor, output_size: Any) -> list[tuple[Any, Any]]:
    """Return the input size and the output size of each pooled dimension."""
    pairs = zip(x.shape[-rank:], expand_per_axis(output_size, rank), strict=True)
    return [(size, size if new_size is None else new_size) for size, new_size in pairs]


def _find_kernel_size(sizes: list[tuple[Any, Any]]) -> list[int] | None:
    """Return the kernel size of the equivalent non-adaptive pool, if there is one."""
    is_divisible = all(type(old) is type(new) is int and not old % new for old, new in sizes)
    return [old // new for old, new in sizes] if is_divisible else None


def _compute_window_bounds(size: Any, new_size: Any, like: Tensor) -> tuple[Tensor, Tensor]:
    """Return, as columns, the start and the exclusive end of each window of an adaptive pool."""
    index = create_positions(new_size, like, 1)
    start = primitives.divide_integers(index * size, new_size)
    return start, primitives.divide_integers((index + 1) * size + new_size - 1, new_size)


def compute_adaptive_avg_pool(rank: int, input: Tensor, output_size: Any) -> Any:
    sizes = _pair_sizes(rank, input, output_size)
    if all(is_one(new_size) for _, new_size in sizes):
        return input.mean(list(range(-rank, 0)), keepdim=True)
    if kernel_size := _find_kernel_size(sizes):
        return getattr(F, f"avg_pool{rank}d")(input, kernel_size)
    for dim, (size, new_size) in enumerate(sizes, -rank):
        if is_one(new_size):
            input = input.mean(dim, keepdim=True)
        elif new_size is not size:
            start, end = _compute_window_bounds(size, new_size, input)
            index = create_positions(size, input)
            weights = ((index >= start) & (index < end)) / (end - start)
            input = primitives.multiply_along(input, dim, weights.T)
    return input


def _compute_adaptive_max_pool(
    rank: int, input: Tensor, output_size: Any, return_indices: bool = False
) -> Any:
    sizes = _pair_sizes(rank, input, output_size)
    if not return_indices and all(is_one(new_size) for _, new_size in sizes):
        return input.amax(list(range(-rank, 0)), keepdim=True)
    if not return_indices and (kernel_size := _find_kernel_size(sizes)):
        return getattr(F, f"max_pool{rank}d")(input, kernel_size)
    windows = []
    for size, new_size in sizes:
        start, end = _compute_window_bounds(size, new_size, input)
        windows.append((start + create_positions(size // new_size + 2, input)).minimum(end - 1))
    return _reduce_windows(input, windows, return_indices)


def _count_windows(size: Any, span: int, stride: int, padding: int, ceil_mode: bool) -> Any:
    """Return the number of windows. With `ceil_mode`, none may start in the trailing padding."""
    overhang = min(stride - 1, span - padding - 1) if ceil_mode else 0
    internals.assume_true(size + 2 * padding - span + overhang >= 0)
    return (size + 2 * padding - span + overhang) // stride + 1


def _compute_max_pool(
    rank: int,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    if not return_indices and set(expand_per_axis(dilation, rank)) == {1}:
        return NotImplemented
    options = kernel_size, stride or kernel_size, padding, dilation
    axes = zip(input.shape[-rank:], *(expand_per_axis(x, rank) for x in options), strict=True)
    windows = []
    for size, kernel_size, stride, padding, dilation in axes:
        count = _count_windows(size, dilation * (kernel_size - 1) + 1, stride, padding, ceil_mode)
        start = create_positions(count, input, 1) * stride - padding
        index = start + create_positions(kernel_size, input) * dilation
        is_valid = (index >= 0) & (index < size)
        windows.append(index.where(is_valid, index.where(is_valid, 0).amax(1, keepdim=True)))
    return _reduce_windows(input, windows, return_indices)


def _reduce_windows(x: Tensor, windows: Sequence[Tensor], return_indices: bool) -> Any:
    """Max-pool the last dimensions. Each of `windows` has a row of input indices per output."""
    sizes = x.shape[-len(windows) :]
    indices = create_positions(math.prod(sizes), x).view(sizes)
    for dim, window in enumerate(windows, -len(windows)):
        candidates = primitives.gather_along(x, dim, window)
        x = candidates.amax(dim)
        # Among equal values, torch selects the lowest index.
        end_index = primitives.to_int64_tensor(math.prod(sizes), x)
        indices = primitives.gather_along(indices, dim, window)
        indices = torch.where(candidates < x.unsqueeze(dim), end_index, indices).amin(dim)
    return (x, indices) if return_indices else x


def _compute_avg_pool(
    rank: int,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    """Apply `divisor_override`, which the exporter silently ignores."""
    if divisor_override is None:
        return NotImplemented
    options = kernel_size, stride or kernel_size, padding
    axes = zip(*(expand_per_axis(option, rank) for option in options), strict=True)
    for dim, (kernel_size, stride, padding) in enumerate(axes, -rank):
        count = _count_windows(input.shape[dim], kernel_size, stride, padding, ceil_mode)
        index = create_positions(input.shape[dim], input, 1) + padding
        offset = index - create_positions(count, input) * stride
        input = primitives.multiply_along(input, dim, (offset >= 0) & (offset < kernel_size))
    return input / divisor_override


_REWRITES_BY_NAME: dict[str, Callable[..., Any]] = {
    "adaptive_avg_pool{}d": compute_adaptive_avg_pool,
    "adaptive_max_pool{}d": _compute_adaptive_max_pool,
    "adaptive_max_pool{}d_with_indices": _compute_adaptive_max_pool,
    "max_pool{}d": _compute_max_pool,
    "max_pool{}d_with_indices": _compute_max_pool,
    "avg_pool{}d": _compute_avg_pool,
}
REWRITES: primitives.Rewrites = {
    getattr(F, name.format(rank)): partial(rewrite, rank)
    for name, rewrite in _REWRITES_BY_NAME.items()
    for rank in (1, 2, 3)
}
