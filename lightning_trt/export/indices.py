"""Find the inputs of an ONNX graph that are used as indices, so that a runner can check them.

An input is traced through casts, layout changes, constant slices and constant offsets. Any other
operator, such as a clamp or a `where`, may make an invalid value valid, and ends the search.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from lightning_trt.artifact import indices, nodes
from lightning_trt.artifact.arrays import Array
from lightning_trt.artifact.indices import IndexUse, Slice
from lightning_trt.artifact.shape_profile import Shapes
from lightning_trt.capture.calls import Call
from lightning_trt.capture.dataflow import Dataflow

# The torch operators that reject a negative index.
_UNSIGNED_OPS = {"embedding", "embedding_bag", "gather", "index_select", "scatter"}
_AXIS_LOOKUP_OPS = ("Gather", "GatherElements", "ScatterElements")
_ND_LOOKUP_OPS = ("GatherND", "ScatterND")
_RESHAPE_OPS = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
_FULL_SLICE = (None, None, 1)
# Limits the size of the manifest.
_MAX_OFFSET_ELEMENTS = 4096


@dataclass(frozen=True)
class _View:
    """A value whose elements are those of `input[slices] + offset`, in any layout."""

    value: ir.Value
    # The input axis of each axis of `value`; None for a new axis. None if axes were merged.
    axes: tuple[int | None, ...] | None
    slices: tuple[Slice, ...]
    offset: Array


def find_index_uses(graph: ir.Graph, call: Call, flow: Dataflow) -> tuple[IndexUse, ...]:
    """Return the lookups in `graph`, whose inputs are named after the tensors of `call`."""
    symbols = {
        str(dim): f"{value.name}_{axis}"
        for value in graph.inputs
        for axis, dim in enumerate(value.shape or ())
        if not isinstance(dim, int)
    }
    numbers = call.number_paths_by_name
    tensor_names = [name for name in call.tensor_names if name not in numbers]
    traced_inputs = dict(zip(tensor_names, flow.root.inputs, strict=True))
    shapes = {value.name: call.named_shapes[value.name] for value in graph.inputs if value.name}
    uses = []
    for value, (name, shape) in zip(graph.inputs, shapes.items(), strict=True):
        if name in numbers:  # In `flow`, the tensors that are computed from a number are static.
            operators = {op.name for op in flow.ops if all(x.is_static for x in op.inputs)}
        else:
            operators = {op.name for op in flow.find_downstream(traced_inputs[name])[0]}
        rank = len(shape)
        start = _View(value, tuple(range(rank)), (_FULL_SLICE,) * rank, np.zeros([1] * rank, int))
        for view, lookup, axis in _find_lookups(start):
            is_unsigned = lookup.op_type in _AXIS_LOOKUP_OPS and bool(operators & _UNSIGNED_OPS)
            size = _describe_size(lookup.inputs[0], axis, symbols, shapes)
            offset = view.offset.item() if view.offset.size == 1 else view.offset.tolist()
            use = IndexUse(name, size, not is_unsigned, view.slices, offset)
            if use not in uses and (size is not None or is_unsigned):
                uses.append(use)
    return tuple(uses)


def _find_lookups(view: _View) -> Iterator[tuple[_View, ir.Node, int]]:
    """Yield each view that is an index, with the node that reads it and the indexed axis."""
    for node, input_index in view.value.uses():
        if input_index == 1 and node.op_type in _AXIS_LOOKUP_OPS:
            yield view, node, node.attributes.get_int("axis", 0)
        elif input_index == 1 and node.op_type in _ND_LOOKUP_OPS and _is_column(view.value):
            yield view, node, node.attributes.get_int("batch_dims", 0)
        elif node.op_type == "Concat" and all(map(_is_column, node.inputs)):
            for lookup, operand_index in node.outputs[0].uses():
                is_coordinate_stack = operand_index == 1 and not _is_column(node.outputs[0])
                if is_coordinate_stack and lookup.op_type in _ND_LOOKUP_OPS:
                    yield view, lookup, lookup.attributes.get_int("batch_dims", 0) + input_index
        for output in node.outputs:
            if (propagated := _propagate_view(view, node, input_index, output)) is not None:
                yield from _find_lookups(replace(propagated, value=output))


def _is_column(value: ir.Value | None) -> bool:
    return value is not None and value.shape is not None and list(value.shape)[-1:] == [1]


def _propagate_view(view: _View, node: ir.Node, input_index: int, output: ir.Value) -> _View | None:
    """Return the view of `output`, given that `view` is input `input_index` of `node`."""
    op = node.op_type
    if op == "Add" or (op == "Sub" and input_index == 0):
        constant = nodes.get_constant(node.inputs[1 - input_index])
        if constant is None or constant.dtype.kind != "i":
            return None
        return _add_offset(view, constant if op == "Add" else -constant)
    if op == "Concat":
        return replace(view, axes=None)
    if input_index != 0:
        return None
    if op == "Cast":
        return view if _is_exact_cast(view.value.dtype, output.dtype) else None
    if op in _RESHAPE_OPS:
        return replace(view, axes=_match_axes(view, output))
    if op == "Tile":
        return replace(view, axes=None)
    if view.axes is None or view.value.shape is None or output.shape is None:
        return view if op in ("Transpose", "Expand") and view.axes is None else None
    if op == "Transpose":
        order = node.attributes.get_ints("perm") or reversed(range(len(view.axes)))
        return replace(view, axes=tuple(view.axes[axis] for axis in order))
    if op == "Expand":
        pairs = zip(view.axes, view.value.shape, strict=True)
        axes = [None if size == 1 else axis for axis, size in pairs]
        return replace(view, axes=(*[None] * (len(output.shape) - len(axes)), *axes))
    return _propagate_selection(view, node, output)


def _propagate_selection(view: _View, node: ir.Node, output: ir.Value) -> _View | None:
    """Propagate `view` through a Slice, a Split, or a Gather of one constant index."""
    assert view.axes is not None
    axis = node.attributes.get_int("axis", 0)
    if node.op_type == "Gather":
        index = nodes.get_constant(node.inputs[1])
        if index is None or index.size != 1:
            return None
        selected = _slice_view(view, axis, slice(index.item(), index.item() + 1 or None))
        axes = list(view.axes)
        axis %= len(axes)
        axes[axis : axis + 1] = [None] * index.ndim
        return selected and replace(selected, axes=tuple(axes))
    if node.op_type == "Split":
        outputs = node.outputs[: list(node.outputs).index(output) + 1]
        lengths = [value.shape[axis] if value.shape else None for value in outputs]
        static_lengths = [length for length in lengths if isinstance(length, int)]
        if len(static_lengths) < len(lengths):
            return None
        return _slice_view(view, axis, slice(sum(static_lengths[:-1]), sum(static_lengths)))
    operands = [nodes.get_constant(operand) for operand in node.inputs[1:]]
    constants = [operand.tolist() for operand in operands if operand is not None]
    if node.op_type != "Slice" or len(constants) != len(operands):
        return None
    count = len(constants[0])
    defaults = [list(range(count)), [1] * count][len(constants) - 2 :]
    sliced: _View | None = view
    for start, stop, axis, step in zip(*constants, *defaults, strict=True):
        sliced = sliced and _slice_view(sliced, axis, slice(start, stop, step))
    return sliced


def _slice_view(view: _View, axis: int, selection: slice) -> _View | None:
    """Restrict `view` along its `axis`. Returns None unless that is one slice of the input."""
    assert view.axes is not None
    input_axis = view.axes[axis]
    bounds = selection.start or None, selection.stop, selection.step or 1
    if input_axis is None or bounds[2] < 0:
        return None
    previous_start, _, previous_step = previous = view.slices[input_axis]
    if previous != _FULL_SLICE:
        length = view.value.shape[axis] if view.value.shape else None
        if not isinstance(length, int) or (previous_start or 0) < 0:
            return None
        first = previous_start or 0
        composed = range(first, first + length * previous_step, previous_step)[selection]
        bounds = composed.start, composed.stop, composed.step
    slices = list(view.slices)
    slices[input_axis] = bounds
    offset = view.offset
    if offset.shape[input_axis] > 1:
        offset = offset[(*[slice(None)] * input_axis, selection)]
    return replace(view, slices=tuple(slices), offset=offset)


def _add_offset(view: _View, constant: Array) -> _View | None:
    """Add `constant`, which broadcasts to `view.value`, in the layout of the input."""
    shape = view.value.shape
    if constant.size == 1:
        keeps_rank = shape is not None and constant.ndim <= len(shape)
        axes = view.axes if keeps_rank else None
        return replace(view, axes=axes, offset=view.offset + constant.item())
    if view.axes is None or shape is None or constant.ndim > len(shape):
        return None
    constant = np.array(constant, ndmin=len(shape))
    input_axes = []
    offset_shape = [1] * view.offset.ndim
    for input_axis, size, constant_size in zip(view.axes, shape, constant.shape, strict=True):
        if constant_size != 1:
            if input_axis is None or size != constant_size:
                return None
            input_axes.append(input_axis)
            offset_shape[input_axis] = constant_size
    constant = constant.squeeze().transpose(np.argsort(input_axes)).reshape(offset_shape)
    offset = view.offset + constant
    return replace(view, offset=offset) if offset.size <= _MAX_OFFSET_ELEMENTS else None


def _is_exact_cast(source: ir.DataType | None, target: ir.DataType | None) -> bool:
    """Whether a cast preserves integer values. A UINT8 input reaches INT32 through FP32."""
    if source is None or source == ir.DataType.BOOL:
        return False
    is_exact_float = source == ir.DataType.UINT8 and target == ir.DataType.FLOAT
    return is_exact_float or target in (ir.DataType.INT32, ir.DataType.INT64)


def _match_axes(view: _View, output: ir.Value) -> tuple[int | None, ...] | None:
    """Return the axes after a reshape, or None unless it only adds or removes axes of size 1."""
    if view.axes is None or view.value.shape is None or output.shape is None:
        return None
    non_unit = [pair for pair in zip(view.axes, view.value.shape, strict=True) if pair[1] != 1]
    sizes = [size for size in output.shape if size != 1]
    if output.shape.has_unknown_dim() or sizes != [size for _, size in non_unit]:
        return None
    remaining = (axis for axis, _ in non_unit)
    return tuple(None if size == 1 else next(remaining) for size in output.shape)


def _describe_size(
    table: ir.Value | None, axis: int, symbols: Mapping[str, str], shapes: Shapes
) -> str | None:
    """Return the length of `table` along `axis` as an `IndexUse.size`."""
    if table is None or table.shape is None:
        return None
    expression = re.sub(r"\w+", lambda m: symbols.get(m[0], m[0]), str(table.shape[axis]))
    try:
        indices.evaluate_size(expression, shapes)
    except Exception:  # It depends on the data, or has an operator that a manifest cannot store.
        return None
    return expression
