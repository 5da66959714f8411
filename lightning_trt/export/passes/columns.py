"""Trace the output channels of a linear layer through the operators that split them into heads."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from lightning_trt.artifact import nodes

_RESHAPE_OPS = ("Reshape", "Squeeze", "Unsqueeze", "Flatten")
_LAYOUT_OPS = (*_RESHAPE_OPS, "Transpose", "Slice", "Split", "Gather")
# A view that mixes a dynamic axis with the columns reads different columns at these two sizes.
_DYNAMIC_SIZES = (1, 3)


def find_exclusive_columns(consumer: ir.Node, x: ir.Value) -> tuple[ir.Value, np.ndarray] | None:
    """Return the tensor that `x` is a view of, and a mask of the columns that `x` contains.

    Columns are the last axis. Returns None if a node other than `consumer` may read one of them.
    """
    source = x
    while (node := source.producer()) and node.op_type in _LAYOUT_OPS and node.inputs[0]:
        source = node.inputs[0]
    if source.shape is None or len(source.shape) == 0 or source.shape.is_dynamic(-1):
        return None
    first, second = (_find_read_columns(source, consumer, size) for size in _DYNAMIC_SIZES)
    if first is None or second is None or (first != second).any() or first.all(0).any():
        return None
    return source, first[1]


def _find_read_columns(source: ir.Value, consumer: ir.Node, dynamic_size: int) -> np.ndarray | None:
    """Return two boolean rows: the columns that other nodes read, and those `consumer` reads."""
    if (shape := _evaluate_shape(source, dynamic_size)) is None:
        return None
    is_read = np.zeros((2, shape[-1]), bool)
    source_columns = np.broadcast_to(np.arange(shape[-1]), shape)
    for node, columns in _trace_consumers(source, source_columns, dynamic_size):
        is_read[int(node is consumer), columns.ravel()] = True
    return is_read


def _trace_consumers(
    value: ir.Value, columns: np.ndarray, dynamic_size: int
) -> Iterator[tuple[ir.Node | None, np.ndarray]]:
    """Yield each node that computes with `value` (None for a graph output) and its columns.

    `columns` contains the source column index of each element of `value`.
    """
    if value.is_graph_output():
        yield None, columns
    for node, index in value.uses():
        is_view = index == 0 and node.op_type in _LAYOUT_OPS
        if is_view and (results := _apply_layout(node, columns, dynamic_size)) is not None:
            for output, output_columns in zip(node.outputs, results, strict=True):
                yield from _trace_consumers(output, output_columns, dynamic_size)
        elif node.op_type not in ("Shape", "Size"):
            yield node, columns


def _apply_layout(node: ir.Node, columns: np.ndarray, dynamic_size: int) -> list[np.ndarray] | None:
    """Apply the layout operator `node` to `columns`. Returns None if the result is unknown."""
    shapes = [_evaluate_shape(output, dynamic_size) for output in node.outputs]
    if node.op_type in _RESHAPE_OPS:
        has_shape = shapes[0] is not None and np.prod(shapes[0]) == columns.size
        return [columns.reshape(shapes[0] if has_shape else -1)]
    if columns.shape != _evaluate_shape(node.inputs[0], dynamic_size):
        return [columns] if node.op_type == "Transpose" else None
    if node.op_type == "Transpose":
        return [columns.transpose(node.attributes.get_ints("perm"))]
    axis = node.attributes.get_int("axis", 0)
    if node.op_type == "Split":
        sizes = [shape[axis] for shape in shapes if shape]
        is_static = len(sizes) == len(shapes) and _is_static(node, axis)
        return np.split(columns, np.cumsum(sizes)[:-1], axis) if is_static else None
    operands = [array for array in map(nodes.get_constant, node.inputs[1:]) if array is not None]
    if len(operands) < len(node.inputs) - 1:
        return None
    if node.op_type == "Gather":
        return [columns.take(operands[0], axis, mode="wrap")] if _is_static(node, axis) else None
    if len(operands) < 3 or operands[2].size != 1:
        return None
    start, end, axis, *step = (operand.item() for operand in operands)
    indices = np.arange(columns.shape[axis])[slice(start, end, *step)]
    return [columns.take(indices, axis)] if _is_static(node, axis) else None


def _evaluate_shape(value: ir.Value | None, dynamic_size: int) -> tuple[int, ...] | None:
    """Return the shape of `value` with `dynamic_size` for each symbol, or None if unknown."""
    if value is None or value.shape is None or value.shape.has_unknown_dim():
        return None
    try:
        shape = value.shape.evaluate(dict.fromkeys(value.shape.free_symbols(), dynamic_size))
    except ValueError:  # The exporter wrote an expression that does not parse.
        return None
    return shape.numpy() if shape.is_static() and min(shape.numpy(), default=1) > 0 else None


def _is_static(node: ir.Node, axis: int) -> bool:
    """Whether the size of `axis` in the first input of `node` is the same in every call."""
    value = node.inputs[0]
    return value is not None and value.shape is not None and value.shape.is_static(axis)
