"""Parse torch's product functions as einsums, and find those that equal a linear layer."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_trt.capture.patching import Args, Kwargs

# The einsum label of each dimension of a tensor.
Term = list[str]


@dataclass(frozen=True)
class Product:
    """A torch call, expressed as an einsum of some of its arguments."""

    # The term of each factor, by its argument index.
    terms: dict[int, Term]
    result: Term
    # What the call applies to the einsum's result, such as a bias.
    epilogue: Callable[[Tensor], Tensor] | None = None

    def count_macs(self, args: Args) -> int:
        """Count the multiply-accumulates of contracting left to right: 0 if nothing is summed."""
        sizes: dict[str, int] = {}
        for index, term in self.terms.items():
            for label, size in zip(term, args[index].shape, strict=True):
                sizes[label] = max(size, sizes.get(label, 1))
        accumulated, *terms = self.terms.values()
        macs = 0
        for index, term in enumerate(terms):
            labels = {*accumulated, *term}
            later_labels = set(self.result).union(*terms[index + 1 :])
            if any(sizes[label] > 1 for label in labels - later_labels):
                macs += math.prod(sizes[label] for label in labels)
            accumulated = list(labels & later_labels)
        return macs

    def to_linear_form(self, args: Args, data_index: int) -> LinearForm | None:
        """Return the product as a linear layer on `args[data_index]`, or None if it is not one."""
        if len(self.terms) != 2 or data_index not in self.terms:
            return None
        weight_index = next(index for index in self.terms if index != data_index)
        data, weight = (args[index] for index in (data_index, weight_index))
        data_term, weight_term = (self.terms[index] for index in (data_index, weight_index))
        kept = [label for label in data_term if label in self.result]
        summed = [label for label in data_term if label not in self.result]
        features = [label for label in weight_term if label not in data_term]
        broadcast = [label for label in weight_term if label in kept]
        if any(len(set(term)) < len(term) for term in self.terms.values()):
            return None
        is_contraction = summed and set(summed) <= set(weight_term)
        if not is_contraction or not features or not set(features) <= set(self.result):
            return None
        for label in summed + broadcast:
            dim = weight_term.index(label)
            size = weight.shape[dim]
            is_mismatch = size != data.shape[data_term.index(label)]
            # The weight must be constant along a dimension that both keep, such as the batch.
            if label in broadcast and (weight.stride(dim) != 0 or is_mismatch) and size != 1:
                return None
            if label in summed and is_mismatch:
                return None
        weight = _reorder_dims(weight, weight_term, broadcast + summed + features)
        if any(weight.stride(dim) == 0 for dim in range(len(broadcast), weight.ndim)):
            return None
        weight = weight[(0,) * len(broadcast)]
        return LinearForm(self, data, weight, data_term, kept, summed, features)


@dataclass(frozen=True)
class LinearForm:
    """A product, expressed as `x @ weight` with a 2-D weight."""

    product: Product
    data: Tensor
    # Its dimensions are `summed_labels`, then `feature_labels`.
    weight: Tensor
    data_term: Term
    kept_labels: Term
    summed_labels: Term
    feature_labels: Term

    @property
    def shape(self) -> tuple[int, int]:
        split = len(self.summed_labels)
        return math.prod(self.weight.shape[:split]), math.prod(self.weight.shape[split:])

    def get_operands(self) -> tuple[Tensor, Tensor]:
        x = _reorder_dims(self.data, self.data_term, self.kept_labels + self.summed_labels)
        return x.flatten(len(self.kept_labels)), self.weight.reshape(self.shape)

    def restore_result(self, y: Tensor) -> Tensor:
        """Convert `y`, the matrix product of `get_operands`, to the original call's result."""
        if len(self.feature_labels) > 1:
            y = torch.unflatten(y, -1, self.weight.shape[len(self.summed_labels) :])
        term = self.kept_labels + self.feature_labels
        y = _reorder_dims(y, term, self.product.result).contiguous()
        return y if self.product.epilogue is None else self.product.epilogue(y)


def needs_linear_form(kind: str, data_index: int, args: Args) -> bool:
    """Whether a call of `kind`, with its data at `args[data_index]`, is not yet `x @ weight`."""
    return kind == "product" or (kind == "matmul" and (data_index != 0 or args[1].ndim != 2))


def parse_product(function: Any, args: Args, kwargs: Kwargs) -> Product | None:
    parser = _PARSERS.get(function)
    return parser(args, kwargs) if parser is not None and kwargs.get("out") is None else None


def _reorder_dims(x: Tensor, term: Term, new_term: Term) -> Tensor:
    return x if term == new_term else x.permute([term.index(label) for label in new_term])


def _make_batch_labels(count: int) -> Term:
    """Label `count` dimensions from the right, so that those which broadcast get equal labels."""
    return [str(count - index) for index in range(count)]


def _parse_term(text: str, rank: int) -> Term:
    before, _, after = text.partition("...")
    return [*before, *_make_batch_labels(rank - len(before) - len(after)), *after]


def _parse_einsum(args: Args, kwargs: Kwargs) -> Product:
    left, arrow, right = args[0].replace(" ", "").partition("->")
    terms = {i: _parse_term(text, args[i].ndim) for i, text in enumerate(left.split(","), 1)}
    batch_rank = max(sum(label.isdigit() for label in term) for term in terms.values())
    if not arrow:
        right = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    result = _parse_term(right, len(right) - 3 + batch_rank) if "..." in right else [*right]
    return Product(terms, result)


def _parse_matmul(args: Args, kwargs: Kwargs, start: int = 0, epilogue: Any = None) -> Product:
    left_rank, right_rank = (factor.ndim for factor in args[start : start + 2])
    rows = ["i"] if left_rank > 1 else []
    columns = ["j"] if right_rank > 1 else []
    left = [*_make_batch_labels(left_rank - 2), *rows, "k"]
    right = [*_make_batch_labels(right_rank - 2), "k", *columns]
    result = [*_make_batch_labels(max(left_rank, right_rank) - 2), *rows, *columns]
    return Product({start: left, start + 1: right}, result, epilogue)


def _parse_addmm(args: Args, kwargs: Kwargs) -> Product:
    alpha, beta = (kwargs.get(name, 1) for name in ("alpha", "beta"))

    def add_bias(y: Tensor) -> Tensor:
        y = y if alpha == 1 else y * alpha
        return y if beta == 0 else y + (args[0] if beta == 1 else args[0] * beta).to(y.dtype)

    return _parse_matmul(args, kwargs, 1, add_bias)


def _parse_linear(args: Args, kwargs: Kwargs) -> Product:
    rows = _make_batch_labels(args[0].ndim - 1)
    columns = ["j"] if args[1].ndim > 1 else []
    return Product({0: [*rows, "k"], 1: [*columns, "k"]}, rows + columns)


def _parse_bilinear(args: Args, kwargs: Kwargs) -> Product:
    def multiply_second_input(y: Tensor) -> Tensor:
        total = (y * args[1].unsqueeze(-2)).sum(-1)
        return (total if len(args) < 4 or args[3] is None else total + args[3]).to(y.dtype)

    rows = _make_batch_labels(args[0].ndim - 1)
    return Product({0: [*rows, "i"], 2: ["o", "i", "j"]}, [*rows, "o", "j"], multiply_second_input)


def _parse_tensordot(args: Args, kwargs: Kwargs) -> Product | None:
    dims = args[2] if len(args) > 2 else kwargs.get("dims", 2)
    if isinstance(dims, Tensor):
        return None
    left_dims, right_dims = (range(-dims, 0), range(dims)) if isinstance(dims, int) else dims
    left, right = ([f"{side}{dim}" for dim in range(args[side].ndim)] for side in (0, 1))
    for left_dim, right_dim in zip(left_dims, right_dims, strict=True):
        right[right_dim] = left[left_dim]
    return Product({0: left, 1: right}, [x for x in left + right if (x in left) != (x in right)])


_PARSERS: dict[Any, Callable[[Args, Kwargs], Product | None]] = {
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), _parse_matmul),
    **dict.fromkeys((torch.mm, Tensor.mm, torch.bmm, Tensor.bmm), _parse_matmul),
    **dict.fromkeys((torch.mv, Tensor.mv), _parse_matmul),
    **dict.fromkeys((torch.addmm, Tensor.addmm, torch.baddbmm, Tensor.baddbmm), _parse_addmm),
    torch.einsum: _parse_einsum,
    torch.tensordot: _parse_tensordot,
    F.linear: _parse_linear,
    F.bilinear: _parse_bilinear,
}
