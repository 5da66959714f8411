"""Short decompositions of operators that the exporter lacks or specializes to one size."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_trt.export.rewrites import primitives
from lightning_trt.export.rewrites.primitives import create_positions, to_int64_tensor
from lightning_trt.internals import tree_leaves, tree_map_only


def _compute_copysign(input: Tensor, other: Any) -> Any:
    if not input.is_floating_point():
        return NotImplemented
    if isinstance(other, int | float):
        return input.abs() * math.copysign(1, other)
    # The reciprocal distinguishes -0 from +0.
    return torch.where((other < 0) | (1 / other < 0), -input.abs(), input.abs())


def _clamp_mixed_bounds(input: Tensor, min: Any = None, max: Any = None) -> Any:
    """Make both bounds floats, since the exporter fails to promote an int and a float bound."""
    if {type(min), type(max)} != {int, float}:
        return NotImplemented
    return input.clamp(float(min), float(max))


def _combine_ignoring_nan(combine: Any, input: Tensor, other: Tensor) -> Tensor:
    return torch.where(input != input, other, combine(input, other).where(other == other, input))


def _fill_diagonal(input: Tensor, fill_value: float, wrap: bool = False) -> Any:
    if input.ndim != 2 or wrap:
        return NotImplemented
    rows = create_positions(input.shape[0], input, 1)
    return input.masked_fill(rows == create_positions(input.shape[1], input), fill_value)


def _compute_take_along_dim(input: Tensor, indices: Tensor, dim: int) -> Tensor:
    def broadcast_other_dims(x: Tensor, other: Tensor) -> Tensor:
        axes = [i for i in range(x.ndim) if i != dim % x.ndim and primitives.is_one(x.shape[i])]
        return x.expand([size if i in axes else -1 for i, size in enumerate(other.shape)])

    source = broadcast_other_dims(input, indices)
    indices = broadcast_other_dims(indices, input)
    return source.gather(dim, indices % to_int64_tensor(input.shape[dim], input))


def _compute_linspace(
    start: Any, end: Any, steps: Any, *, dtype: Any = None, device: Any = None
) -> Any:
    if type(steps) is int or not (dtype is None or dtype.is_floating_point):
        return NotImplemented
    index = torch.arange(steps, device=device)
    start = to_int64_tensor(start, index) if isinstance(start, torch.SymInt) else start
    end = to_int64_tensor(end, index) if isinstance(end, torch.SymInt) else end
    step = (end - start) / (to_int64_tensor(steps, index) - 1).clamp(min=1)
    # Each half is computed from its own endpoint, so that both endpoints are exact.
    is_first_half = index < torch.sym_max(steps // 2, 1)
    values = torch.where(is_first_half, start + step * index, end - step * (steps - 1 - index))
    return values.to(dtype or values.dtype)


def _split_chunks(input: Tensor, chunks: int, dim: int = 0) -> Any:
    if type(size := input.shape[dim]) is int:
        return NotImplemented
    chunk_size = (size + chunks - 1) // chunks
    if chunk_size * (chunks - 1) >= size:  # torch returns fewer chunks than requested.
        return NotImplemented
    lengths = [chunk_size] * (chunks - 1) + [size - chunk_size * (chunks - 1)]
    return tuple(input.narrow(dim, i * chunk_size, length) for i, length in enumerate(lengths))


def _compute_roll(input: Tensor, shifts: Any, dims: Any) -> Any:
    """Roll by dynamic `shifts`. torch's decomposition fails on a data-dependent size."""
    shifts = primitives.expand_per_axis(shifts, 1)
    if all(type(shift) is int for shift in shifts):
        return NotImplemented
    for shift, dim in zip(shifts, primitives.expand_per_axis(dims, 1), strict=True):
        size = input.shape[dim]
        indices = (create_positions(size, input) - shift) % to_int64_tensor(size, input)
        input = primitives.gather_along(input, dim, indices)
    return input


def _compute_fftshift(sign: int, input: Tensor, dim: Any = None) -> Any:
    dims = range(input.ndim) if dim is None else primitives.expand_per_axis(dim, 1)
    return _compute_roll(input, [sign * (input.shape[axis] // 2) for axis in dims], dims)


def _compute_rrelu(
    input: Tensor, lower: float, upper: float, training: bool = False, inplace: bool = False
) -> Any:
    return NotImplemented if training else F.leaky_relu(input, (lower + upper) / 2, inplace)


def _run_on_cpu(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Avoid a fused CUDA operator that ONNX lacks. The device copies produce no ONNX nodes."""
    device = next(x.device for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor))
    args, kwargs = tree_map_only(Tensor, lambda x: x.to("cpu"), (args, kwargs))
    return tree_map_only(Tensor, lambda x: x.to(device), function(*args, **kwargs))


_FUSED_ON_CUDA = (F.rms_norm, torch.rms_norm, torch.lstm_cell, torch.gru_cell)

REWRITES: primitives.Rewrites = {
    **{function: partial(_run_on_cpu, function) for function in _FUSED_ON_CUDA},
    F.rrelu: _compute_rrelu,
    Tensor.fill_diagonal_: primitives.make_in_place(_fill_diagonal),
    torch.fft.fftshift: partial(_compute_fftshift, 1),
    torch.fft.ifftshift: partial(_compute_fftshift, -1),
} | primitives.map_aliases(
    roll=_compute_roll,
    clamp=_clamp_mixed_bounds,
    clip=_clamp_mixed_bounds,
    copysign=_compute_copysign,
    fmax=partial(_combine_ignoring_nan, torch.maximum),
    fmin=partial(_combine_ignoring_nan, torch.minimum),
    take_along_dim=_compute_take_along_dim,
    linspace=_compute_linspace,
    chunk=_split_chunks,
)
