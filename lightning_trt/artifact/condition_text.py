"""Format shape conditions for messages and reports, as in `x.shape[2] % 4 == 0`."""

from __future__ import annotations

import ast
import math
from collections.abc import Iterable
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from lightning_trt.artifact import conditions
from lightning_trt.artifact.arrays import Array
from lightning_trt.errors import LightningTRTError

if TYPE_CHECKING:
    from lightning_trt.artifact.manifest import Input

# A condition over more combinations of sizes is formatted from its syntax alone.
_MAX_TABLE_SIZE = 2**18
# The largest modulus that is searched for in a truth table.
_MAX_PERIOD = 256
# A condition with no more operators, such as `n % 2 == 0`, is not reformulated.
_MAX_SIMPLE_OPERATOR_COUNT = 2


class Dimension(NamedTuple):
    """A dynamic dimension: its name in conditions, its text in messages, and its range."""

    name: str
    label: str
    min_size: int
    max_size: int


def list_dimensions(inputs: Iterable[Input]) -> tuple[Dimension, ...]:
    """Return each dynamic dimension, labelled after the first of `inputs` that has it."""
    dimensions: dict[str, Dimension] = {}
    for spec in inputs:
        for axis, name in enumerate(spec.dims):
            if name and name not in dimensions:
                label = f"{spec.name}.shape[{axis}]"
                dimensions[name] = Dimension(name, label, spec.min[axis], spec.max[axis])
    return tuple(dimensions.values())


def format_conditions(stored: Iterable[str], inputs: Iterable[Input]) -> list[str]:
    """Format each of the `stored` conditions that excludes a shape in the range of `inputs`."""
    dimensions = list_dimensions(inputs)
    texts = (format_condition(condition, dimensions) for condition in stored)
    return list(dict.fromkeys(filter(None, texts)))


@lru_cache(maxsize=1024)
def format_condition(condition: str, dimensions: tuple[Dimension, ...]) -> str:
    """Return a Python expression that equals `condition` within the ranges of `dimensions`.

    The result is empty if `condition` is true for all sizes in those ranges.
    """
    nodes = list(ast.walk(conditions.parse_condition(condition)))
    names = {node.id for node in nodes if isinstance(node, ast.Name)}
    used = [dimension for dimension in dimensions if dimension.name in names]
    table = _tabulate_condition(condition, used)
    if table is not None and table.all():
        return ""
    operator_count = sum(isinstance(node, ast.operator | ast.cmpop | ast.Call) for node in nodes)
    is_simple = operator_count <= _MAX_SIMPLE_OPERATOR_COUNT
    if table is not None and not is_simple and (text := _format_table(table, used)):
        return text
    return format_expression(condition, used)


def format_expression(expression: str, dimensions: Iterable[Dimension]) -> str:
    """Return `expression` with the labels of `dimensions`, and no redundant syntax."""
    return ast.unparse(_Simplifier(dimensions).visit(ast.parse(expression, mode="eval")))


def _tabulate_condition(condition: str, dimensions: list[Dimension]) -> Array | None:
    """Return the truth table, with an axis for each of `dimensions`, or None if it is too large."""
    if not 0 < math.prod(abs(d.max_size - d.min_size) + 1 for d in dimensions) <= _MAX_TABLE_SIZE:
        return None
    try:
        grid = np.ix_(*(np.arange(d.min_size, d.max_size + 1) for d in dimensions))
        sizes = {dimension.name: axis for dimension, axis in zip(dimensions, grid, strict=True)}
        return conditions.compute_truth_table(condition, sizes)
    except (ValueError, LightningTRTError):
        return None


def _format_table(table: Array, dimensions: list[Dimension]) -> str | None:
    """Format a table as a conjunction or a disjunction of terms with one dimension each."""
    for is_conjunction in (True, False):
        # The table of a conjunction is a Cartesian product, as is the complement of a disjunction.
        product = table if is_conjunction else ~table
        factors = [
            np.moveaxis(product, a, 0).reshape(n, -1).any(1) for a, n in enumerate(table.shape)
        ]
        if not 0 < product.sum() == math.prod(factor.sum() for factor in factors):
            continue
        terms = [
            _format_sizes(factor if is_conjunction else ~factor, dimension)
            for factor, dimension in zip(factors, dimensions, strict=True)
            if not factor.all()
        ]
        if all(terms):
            return (" and " if is_conjunction else " or ").join(map(str, terms))
    return None


def _format_sizes(is_allowed: Array, dimension: Dimension) -> str | None:
    """Format the allowed sizes of one dimension as an interval, or as remainders of a division."""
    if text := _format_interval(is_allowed, dimension.label, dimension.min_size):
        return text
    for period in range(2, min(len(is_allowed) - 1, _MAX_PERIOD + 1)):
        if np.array_equal(is_allowed[period:], is_allowed[:-period]):
            by_remainder = np.roll(is_allowed[:period], dimension.min_size)
            label = f"{dimension.label} % {period}"
            remainders = tuple(np.flatnonzero(by_remainder).tolist())
            if text := _format_interval(by_remainder, label, 0):
                return text
            return f"{label} in {remainders}" if len(remainders) <= 8 else None
    return None


def _format_interval(is_allowed: Array, label: str, start: int) -> str | None:
    """Format the allowed values, counted from `start`, if they or the others are consecutive."""
    allowed = np.flatnonzero(is_allowed) + start
    excluded = np.flatnonzero(~is_allowed) + start
    if len(allowed) == 1:
        return f"{label} == {allowed[0]}"
    if len(excluded) == 1 and not excluded[0] == start > 0:
        return f"{label} != {excluded[0]}"
    if allowed[0] > excluded[-1]:
        return f"{label} >= {allowed[0]}"
    if allowed[-1] < excluded[0]:
        return f"{label} <= {allowed[-1]}"
    if np.ptp(allowed) < len(allowed):
        return f"{allowed[0]} <= {label} <= {allowed[-1]}"
    if np.ptp(excluded) < len(excluded):
        return f"not {excluded[0]} <= {label} <= {excluded[-1]}"
    return None


class _Simplifier(ast.NodeTransformer):
    """Labels the dimensions, and removes the factors of -1 and the casts that SymPy prints."""

    def __init__(self, dimensions: Iterable[Dimension]) -> None:
        self._labels = {dimension.name: dimension.label for dimension in dimensions}

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Name(self._labels.get(node.id, "int" if node.id == "trunc" else node.id))

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        is_cast = ast.unparse(node.func) == "float" and len(node.args) == 1
        return node.args[0] if is_cast else node

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        match node.left, node.op, node.right:
            case ast.UnaryOp(ast.USub(), ast.Constant(1)), ast.Mult(), factor:
                return ast.UnaryOp(ast.USub(), factor)
            case term, ast.Add(), ast.UnaryOp(ast.USub(), subtrahend):
                return ast.BinOp(term, ast.Sub(), subtrahend)
            case ast.UnaryOp(ast.USub(), subtrahend), ast.Add(), term:
                return ast.BinOp(term, ast.Sub(), subtrahend)
        return node
