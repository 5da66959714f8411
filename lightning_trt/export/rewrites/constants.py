"""Trace Python code that reads a tensor's values, as `if (std == 0).any()` or `x[: self.n]`."""

from __future__ import annotations

import operator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_trt import internals
from lightning_trt.export.rewrites import provenance
from lightning_trt.export.rewrites.primitives import Rewrites
from lightning_trt.export.rewrites.provenance import evaluate_constant, is_constant, map_leaves

# These return Python values or a data-dependent shape, or have no ONNX translation.
_EAGER_FUNCTIONS = frozenset(
    """
    __bool__ __int__ __float__ __index__ __contains__ __format__ __array__ item tolist numpy
    is_nonzero equal allclose nonzero argwhere masked_select unique unique_consecutive bincount
    inverse det logdet slogdet linalg_inv linalg_pinv linalg_det linalg_slogdet linalg_solve
    linalg_solve_triangular linalg_cholesky linalg_qr linalg_svd linalg_eigh linalg_matrix_exp
    matrix_exp erfinv lgamma hann_window hamming_window blackman_window kaiser_window
    """.split()  # noqa: SIM905
)


def should_run_eagerly(function: Any) -> bool:
    """Whether `function` runs outside the trace when its arguments are constant."""
    return getattr(function, "__name__", "") in _EAGER_FUNCTIONS


def _resolve_scalar(x: Any) -> Any:
    is_integer = isinstance(x, Tensor) and not x.ndim and x.dtype in (torch.int32, torch.int64)
    return evaluate_constant(int, x) if is_integer and is_constant(x) else x


def _resolve_index(index: Any) -> tuple[Any, ...]:
    """Replace constant scalar tensors in `index` with ints, and constant masks with indices."""
    items: list[Any] = []
    for item in index if isinstance(index, tuple) else (index,):
        if isinstance(item, Tensor) and item.dtype == torch.bool and item.ndim:
            items += evaluate_constant(torch.where, item) if is_constant(item) else [item]
        else:
            items.append(item if isinstance(item, list) else map_leaves(_resolve_scalar, item))
    return tuple(items)


def _rewrite_indexing(method: Any, x: Tensor, index: Any, *value: Any) -> Any:
    resolved = _resolve_index(index)
    old_leaves, new_leaves = map(provenance.list_leaves, (index, resolved))
    if len(old_leaves) == len(new_leaves) and all(map(operator.is_, old_leaves, new_leaves)):
        return NotImplemented
    return method(x, resolved, *value)


def _skip_causal_test(tensor: Tensor) -> Any:
    """Skip the test with which `nn.Transformer` and its submodules detect a causal mask.

    The test reads the mask's values, and only yields the hint `is_causal`. Without the hint,
    attention applies the mask itself, which is correct for every mask.
    """
    return False if internals.is_detecting_causal_mask() else NotImplemented


REWRITES: Rewrites = {
    Tensor.__getitem__: partial(_rewrite_indexing, Tensor.__getitem__),
    Tensor.__setitem__: partial(_rewrite_indexing, Tensor.__setitem__),
    Tensor.__bool__: _skip_causal_test,
}
