"""Assignment through a boolean mask, without tensors of data-dependent shape.

`x[mask]` is traced unchanged. If it flows elementwise into an assignment through the same mask,
those operators are replayed on all of `x`, so that the selection itself has no consumer.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_trt.export.rewrites import primitives
from lightning_trt.export.rewrites.provenance import Origin, get_origin, is_equivalent, list_leaves

# Elementwise functions that lack torch's `pointwise` tag.
_UNTAGGED_ELEMENTWISE = frozenset(
    "to float long int bool type_as detach contiguous rdiv rtruediv truediv itruediv floordiv "  # noqa: SIM905
    "floor_divide mod rmod rpow ipow invert where softplus leaky_relu gelu".split()
)
_NONZERO_FUNCTIONS = (torch.where, torch.nonzero, Tensor.nonzero)


class _NotElementwiseError(Exception):
    """A value is not an elementwise function of masked selections."""


@dataclass(frozen=True)
class _Selection:
    """An index with one mask: it selects `view` at `mask`, starting at dimension `dim`."""

    view: Tensor
    mask: Any
    dim: int

    @classmethod
    def from_index(cls, x: Tensor, index: Any) -> _Selection | None:
        """Parse `x[index]`, where `index` may contain origins instead of tensors."""
        items = list(index) if isinstance(index, tuple) else [index]
        items = _find_source_mask(items) or items
        advanced = [i for i, item in enumerate(items) if not _is_basic_index(item)]
        if len(advanced) != 1 or not _is_mask(mask := _to_tensor(items[advanced[0]])):
            return None
        before = items[: advanced[0]]
        after = items[advanced[0] + 1 :]
        view = x[(*before, *[slice(None)] * mask.ndim, *after)]
        if any(item is ... for item in before):
            indexed_count = sum(item is not None and item is not ... for item in (*before, *after))
            before += [slice(None)] * (x.ndim - indexed_count - mask.ndim)
        return cls(view, items[advanced[0]], sum(i is None or isinstance(i, slice) for i in before))

    @property
    def trailing_count(self) -> int:
        return int(self.view.ndim - self.dim - _to_tensor(self.mask).ndim)


def expand_masked_rows(value: Tensor, mask: Tensor, trailing_count: int) -> Tensor:
    """Return a tensor with the rows of `value` where `mask` is true, and arbitrary rows elsewhere.

    The row dimension has `trailing_count` dimensions after it, and is replaced by those of `mask`.
    """
    try:
        return _replay_unmasked(get_origin(value), get_origin(mask), trailing_count, {})
    except _NotElementwiseError:
        dim = value.ndim - 1 - trailing_count
        indices = mask.flatten().int().cumsum(0, dtype=torch.int32).view(mask.shape) - 1
        # An extra row keeps the gather valid when the mask selects nothing.
        padding = value.new_zeros(*value.shape[:dim], 1, *value.shape[dim + 1 :])
        indices = indices.long().clamp(max=torch.sym_max(value.shape[dim] - 1, 0)).clamp(min=0)
        return primitives.gather_along(torch.cat([value, padding], dim), dim, indices)


def _replay_unmasked(
    origin: Origin, mask: Origin, trailing_count: int, cache: dict[Origin, Tensor]
) -> Tensor:
    """Recompute `origin` with each selection through `mask` replaced by the unmasked tensor."""
    if origin in cache:
        return cache[origin]
    x = origin.tensor
    row_dim = -trailing_count - 1
    if origin.is_current and (x.ndim <= trailing_count or primitives.is_one(x.shape[row_dim])):
        # The value broadcasts over the rows.
        result = x if x.ndim <= trailing_count else x.unflatten(row_dim, (1,) * mask.tensor.ndim)
    elif origin.function is Tensor.__getitem__ and (source := origin.args[0]).is_current:
        selection = _Selection.from_index(source.tensor, origin.args[1])
        if selection is None or selection.trailing_count != trailing_count:
            raise _NotElementwiseError
        if not (is_equivalent(selection.mask, mask) and mask.is_current):
            raise _NotElementwiseError
        result = selection.view
        if not (result.is_floating_point() or _is_mask(result)):
            # An unselected integer may be 0, and must not become a divisor.
            result = result.where(primitives.append_axes(mask.tensor, trailing_count), 1)
    elif _is_elementwise(origin.function) and not _is_nonzero_result(origin):
        result = origin.replay_call(lambda arg: _replay_unmasked(arg, mask, trailing_count, cache))
    else:
        raise _NotElementwiseError
    return cache.setdefault(origin, result)


def _find_source_mask(items: list[Any]) -> list[Origin]:
    """Return `[mask]` if the index `items` are the results of `torch.where(mask)`, or else `[]`."""
    origins = [get_origin(x) if isinstance(x, Tensor) else x for x in items]
    for index, x in enumerate(origins):
        if not _is_nonzero_result(x) or x.leaf_index != index:
            return []
        if x.args != origins[0].args or x.tensor.ndim != 1:
            return []
    masks = (x.args[0] for x in origins[:1])
    return [mask for mask in masks if mask.is_current and mask.tensor.ndim == len(items)]


def _is_nonzero_result(x: Any) -> bool:
    """Whether `x` is the origin of the indices of a tensor's true elements."""
    is_candidate = isinstance(x, Origin) and x.function in _NONZERO_FUNCTIONS
    return is_candidate and len(x.args) + len(x.kwargs.keys() - {"as_tuple"}) == 1


def _is_elementwise(function: Any) -> bool:
    name = getattr(function, "__name__", "").strip("_")
    if name in _UNTAGGED_ELEMENTWISE:
        return True
    operator = getattr(torch.ops.aten, name, None) if name else None
    overloads = [getattr(operator, x) for x in operator.overloads()] if operator else []
    # `max` and `min` are elementwise only with two tensors.
    return name not in ("max", "min") and any(torch.Tag.pointwise in x.tags for x in overloads)


def _is_basic_index(item: Any) -> bool:
    if isinstance(item, slice):
        return all(map(_is_basic_index, list_leaves(item)))
    return item is None or item is ... or type(item) in (int, torch.SymInt)


def _is_mask(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype == torch.bool and x.ndim > 0


def _to_tensor(item: Any) -> Any:
    return item.tensor if isinstance(item, Origin) else item


def _assign_masked(x: Tensor, index: Any, value: Any) -> Any:
    if (target := _Selection.from_index(x, index)) is None:
        return NotImplemented
    view = target.view
    mask = _to_tensor(target.mask)
    if isinstance(value, Tensor):
        value = expand_masked_rows(value, mask, target.trailing_count).to(view)
        while value.ndim > view.ndim:
            value = value[0]
    else:
        value = torch.full((), value, dtype=view.dtype, device=view.device)
    mask = primitives.append_axes(mask.to(view.device), target.trailing_count)
    view.copy_(_select_values(mask, value, view))
    return None


def _select_values(mask: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Compute `torch.where`, also for booleans, which ONNX Runtime's Where does not support."""
    return (mask & a) | (~mask & b) if a.dtype == torch.bool else torch.where(mask, a, b)


def _put_masked(input: Tensor, indices: Any, values: Tensor, accumulate: bool = False) -> Any:
    if len(indices) != 1 or not _is_mask(indices[0]):
        return NotImplemented
    result = input.clone()
    _assign_masked(result, indices[0], input[indices[0]] + values if accumulate else values)
    return result


def _compute_masked_scatter(input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    input, mask = torch.broadcast_tensors(input, mask)
    return _select_values(mask, expand_masked_rows(source.flatten(), mask, 0), input)


REWRITES: primitives.Rewrites = {Tensor.__setitem__: _assign_masked} | primitives.map_aliases(
    index_put=_put_masked, masked_scatter=_compute_masked_scatter
)
