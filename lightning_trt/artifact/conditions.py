"""Evaluate expressions over dimension sizes at a bounded cost, without executing them as code.

A shape condition and the length of an indexed table are such expressions. A size is a Python
integer, or a NumPy array to evaluate many shapes at once.
"""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, reduce
from typing import Any

import numpy as np

from lightning_trt.artifact.arrays import Array
from lightning_trt.errors import LightningTRTError

# Conditions are checked on every call of an engine, mostly with the same few shapes.
_CACHE_SIZE = 4096
# These four limits are documented in docs/deployment.md, under "Plugins and trust".
_MAX_CHARACTERS = 4000
_MAX_TOTAL_CHARACTERS = 100_000
_MAX_DEPTH = 150
# For a power or a shift. No other operator makes a number much longer than its operands.
_MAX_BITS = 256
_ARITHMETIC_NODES = (
    *(ast.BoolOp, ast.BinOp, ast.UnaryOp, ast.Compare, ast.IfExp, ast.Call, ast.Name),
    *(ast.boolop, ast.operator, ast.unaryop, ast.cmpop, ast.Load),
)
_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
# The functions, and the other operators: the implementation for numbers, then that for arrays.
_FUNCTIONS: dict[object, tuple[Callable[..., Any], Callable[..., Any]]] = {
    ast.Not: (operator.not_, np.logical_not),
    ast.Pow: (lambda a, b: _compute_power(a, b), np.float_power),
    ast.LShift: (lambda a, b: a * _compute_power(2, b), operator.lshift),
    **dict.fromkeys(("min", "Min"), (min, lambda *values: reduce(np.minimum, values))),
    **dict.fromkeys(("max", "Max"), (max, lambda *values: reduce(np.maximum, values))),
    "abs": (abs, np.abs),
    "float": (float, np.float64),
    "trunc": (math.trunc, np.trunc),
    "floor": (math.floor, np.floor),
    "ceil": (math.ceil, np.ceil),
    "round": (lambda value: round(value), np.rint),  # With a number of digits, cost has no bound.
}


def evaluate_expression(expression: str, sizes: Mapping[str, int | Array]) -> Any:
    """Return the value of `expression` for `sizes`, or None if it divides a number by zero."""
    try:
        return _evaluate_node(parse_condition(expression), sizes)
    except ZeroDivisionError:
        return None
    except (LookupError, TypeError, ValueError, OverflowError) as error:
        cause = f"is not arithmetic over the dimensions {list(sizes)}"
        if isinstance(error, OverflowError):
            cause = f"needs numbers of more than {_MAX_BITS} bits"
        raise LightningTRTError(
            f"The shape condition {expression!r:.80} {cause}. Export the model again."
        ) from error


def evaluate_condition(condition: str, sizes: Mapping[str, int]) -> bool:
    """Return whether `condition`, an expression over dimension names, is true for `sizes`."""
    return _evaluate_cached(condition, tuple(sizes.items()))


def compute_truth_table(condition: str, sizes: Mapping[str, Array]) -> Array:
    """Return where `condition` holds. The arrays in `sizes` broadcast to the result's shape.

    Integers have 64 bits here, so the result only guides searches and messages.
    """
    with np.errstate(all="ignore"):
        table = np.asarray(evaluate_expression(condition, sizes), bool)
    return np.broadcast_to(table, np.broadcast_shapes(*(x.shape for x in sizes.values())))


def validate_conditions(conditions: Sequence[str]) -> None:
    """Raise `ValueError` unless a partition's `conditions` are arithmetic and within the limits."""
    if (total := sum(map(len, conditions))) > _MAX_TOTAL_CHARACTERS:
        raise ValueError(f"the conditions have {total} characters; limit {_MAX_TOTAL_CHARACTERS}")
    for condition in conditions:
        try:
            parse_condition(condition)
        except ValueError as error:
            raise ValueError(f"the condition {condition!r:.80} {error}") from None


@lru_cache(maxsize=_CACHE_SIZE)
def _evaluate_cached(condition: str, sizes: tuple[tuple[str, int], ...]) -> bool:
    return bool(evaluate_expression(condition, dict(sizes)))


def _evaluate_node(node: ast.expr, sizes: Mapping[str, int | Array]) -> Any:
    def apply_function(key: Any, *children: ast.expr) -> Any:
        operands = [_evaluate_node(child, sizes) for child in children]
        has_array = any(isinstance(operand, np.ndarray) for operand in operands)
        return (_OPERATORS.get(key) or _FUNCTIONS[key][has_array])(*operands)

    match node:
        case ast.Name():
            return sizes[node.id]
        case ast.Constant():
            return node.value
        case ast.UnaryOp():
            return apply_function(type(node.op), node.operand)
        case ast.BinOp():
            return apply_function(type(node.op), node.left, node.right)
        case ast.Call(func=ast.Name(id=name)):
            return apply_function(name, *node.args)
        # For numbers, these three skip an operand as Python does, since it may divide by zero.
        case ast.Compare():
            left = _evaluate_node(node.left, sizes)
            result: Any = True
            for comparison, child in zip(node.ops, node.comparators, strict=True):
                if result is not False:
                    right = _evaluate_node(child, sizes)
                    result = result & _OPERATORS[type(comparison)](left, right)
                    left = right
            return result
        case ast.IfExp():
            if isinstance(test := _evaluate_node(node.test, sizes), np.ndarray):
                return np.where(test, *(_evaluate_node(x, sizes) for x in (node.body, node.orelse)))
            return _evaluate_node(node.body if test else node.orelse, sizes)
        case ast.BoolOp():
            is_or = isinstance(node.op, ast.Or)
            result = _evaluate_node(node.values[0], sizes)
            for child in node.values[1:]:
                if isinstance(result, np.ndarray):
                    is_decided = result.astype(bool) == is_or
                    result = np.where(is_decided, result, _evaluate_node(child, sizes))
                elif bool(result) != is_or:
                    result = _evaluate_node(child, sizes)
            return result
    raise TypeError(f"{type(node).__name__} is not arithmetic")


@lru_cache(maxsize=_CACHE_SIZE)
def parse_condition(condition: str) -> ast.expr:
    """Return the syntax tree, which is cached. Raise `ValueError` unless it is arithmetic."""
    if len(condition) > _MAX_CHARACTERS:
        raise ValueError(f"has {len(condition)} characters; limit {_MAX_CHARACTERS}")
    try:
        root = ast.parse(condition, mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):  # The last two: deep nesting.
        raise ValueError("is not arithmetic") from None
    level: list[ast.AST] = [root]
    for _ in range(_MAX_DEPTH):
        if not all(isinstance(node, _ARITHMETIC_NODES) or _is_number(node) for node in level):
            raise ValueError("is not arithmetic")
        if not (level := [child for node in level for child in ast.iter_child_nodes(node)]):
            return root
    raise ValueError(f"is nested more than {_MAX_DEPTH} deep")


def _is_number(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and isinstance(node.value, int | float)


def _compute_power(base: float, exponent: float) -> float:
    if int(base).bit_length() * abs(exponent) > _MAX_BITS:
        raise OverflowError
    return base**exponent
