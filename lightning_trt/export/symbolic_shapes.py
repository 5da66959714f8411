"""Name a traced graph's dynamic dimensions, and derive the shape conditions of its validity."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir
import sympy

from lightning_trt import internals
from lightning_trt.artifact import conditions, shapes
from lightning_trt.artifact.condition_text import Dimension, format_expression, list_dimensions
from lightning_trt.artifact.manifest import Input, OutputShape, Partition
from lightning_trt.artifact.shape_profile import ShapeProfile
from lightning_trt.capture.calls import Call
from lightning_trt.errors import LightningTRTError
from lightning_trt.export.fallback import reject_module
from lightning_trt.export.torch_export import OnnxTrace

BATCH_DIM = "batch"


def describe_inputs(
    trace: OnnxTrace, call: Call
) -> tuple[tuple[Input, ...], tuple[str, ...], tuple[str, ...]]:
    """Name the dynamic dimensions. Returns the inputs, all conditions, and the model's branches.

    Python code that tests a size (`if height % 2:`) leaves a guard in the exporter and nothing in
    the graph. Without the conditions, the graph would silently be wrong for the other branch.
    """
    graph = trace.model.graph
    names: dict[Any, str] = {}
    symbolic_size = None
    inputs = []
    for value in graph.inputs:
        assert value.name is not None and value.dtype is not None
        shape = call.named_shapes[value.name]
        dims: list[str | None] = []
        for axis, size in enumerate(trace.input_sizes[value.name]):
            if isinstance(expression := internals.get_size_expression(size), int):
                dims.append(None)
                continue
            symbolic_size = size
            is_batch = axis == call.get_batch_axis(value.name) and BATCH_DIM not in names.values()
            name = BATCH_DIM if is_batch else f"{value.name}_{axis}"
            dims.append(names.setdefault(expression, name))
        spec = Input(value.name, value.dtype.numpy().name, shape, shape, shape, tuple(dims))
        spec = replace(spec, batch_axis=call.get_batch_axis(value.name))
        is_batched = spec.batch_dim is not None or value.name in call.batched_axes
        inputs.append(spec if is_batched else replace(spec, batch_axis=None))
    renames: dict[str, str] = {}
    for value, spec in zip(graph.inputs, inputs, strict=True):
        assert value.shape is not None
        renames |= {str(old): new for old, new in zip(value.shape, spec.dims, strict=True) if new}
        value.shape = ir.Shape([dim or size for dim, size in zip(spec.dims, spec.opt, strict=True)])
    for y in (value for node in graph for value in node.outputs):
        if y.shape is not None:
            y.shape = ir.Shape([n if isinstance(n, int) else renames.get(str(n)) for n in y.shape])
    if symbolic_size is None:
        return tuple(inputs), (), ()
    dimensions = list_dimensions(inputs)
    guards, branches = (
        _rename_symbols(internals.list_size_guards(symbolic_size, x), names, dimensions, call.path)
        for x in (None, trace.branch_conditions)
    )
    nonempty_conditions = _find_nonempty_conditions(branches)
    all_conditions = _serialize_guards(guards, dimensions, call.path) | nonempty_conditions
    branch_conditions = _serialize_guards(branches, dimensions, call.path)
    return tuple(inputs), tuple(sorted(all_conditions)), tuple(sorted(branch_conditions))


def describe_output_shapes(
    trace: OnnxTrace, inputs: Sequence[Input], output_sizes: Sequence[tuple[Any, ...]]
) -> list[OutputShape]:
    """Return the traced `output_sizes` in terms of the dimension names of `inputs`."""
    symbols = {
        internals.get_size_expression(size): sympy.Symbol(dim, integer=True)
        for spec in inputs
        for dim, size in zip(spec.dims, trace.input_sizes[spec.name], strict=True)
        if dim
    }
    example_sizes = {dim.name: dim.max_size for dim in list_dimensions(inputs)}

    def describe_size(size: Any) -> int | str | None:
        if isinstance(expression := internals.get_size_expression(size), int):
            return expression
        text = internals.format_as_python(expression.xreplace(symbols))
        try:
            conditions.evaluate_expression(text, example_sizes)
        except LightningTRTError:  # It has a symbol that no input has.
            return None
        return text

    return [tuple(map(describe_size, sizes)) for sizes in output_sizes]


def remove_unused_inputs(graph: ir.Graph, trace: OnnxTrace, keeps_lengths: bool = False) -> None:
    """Remove the inputs that no node reads, unless the model may have branched on their shape.

    With `keeps_lengths`, one with a dynamic axis after the first stays too. The trace may have
    replaced that size by an equal one, as it does a cache's token count by the length of its keys.
    """
    unused = [value for value in graph.inputs if not value.uses() and not value.is_graph_output()]
    used_shapes = (trace.input_sizes[x.name or ""] for x in graph.inputs if x not in unused)
    used_sizes = {internals.get_size_expression(size) for shape in used_shapes for size in shape}
    tested_symbols = {symbol for x in trace.branch_conditions for symbol in x.free_symbols}

    def is_tested(size: Any) -> bool:
        expression = internals.get_size_expression(size)
        if isinstance(expression, int):  # An empty dimension is never traced as dynamic.
            return expression == 0 or (bool(tested_symbols) and not isinstance(size, int))
        return expression in tested_symbols and expression not in used_sizes

    is_constant = len(unused) == len(graph.inputs)
    for value in unused:
        sizes = trace.input_sizes[value.name or ""]
        has_length = any(not isinstance(internals.get_size_expression(x), int) for x in sizes[1:])
        if is_constant or not (any(map(is_tested, sizes)) or (keeps_lengths and has_length)):
            graph.inputs.remove(value)


def rename_dimensions(partition: Partition, graph: ir.Graph, names: Mapping[str, str]) -> Partition:
    """Apply `names`, a map from old to new names, to `graph` and to a copy of `partition`."""
    for value in (*graph.inputs, *(value for node in graph for value in node.outputs)):
        if value.shape is not None:
            value.shape = ir.Shape([names.get(str(dim), dim) for dim in value.shape])
    inputs = tuple(
        replace(spec, dims=tuple(names.get(dim or "", dim) for dim in spec.dims))
        for spec in partition.inputs
    )

    def rename_symbols(text: Any) -> Any:
        return re.sub(r"\w+", lambda m: names.get(m[0], m[0]), text) if type(text) is str else text

    outputs = tuple(
        replace(spec, shape=spec.shape and tuple(map(rename_symbols, spec.shape)))
        for spec in partition.outputs
    )
    renamed = tuple(sorted(set(map(rename_symbols, partition.conditions))))
    partition = replace(partition, inputs=inputs, outputs=outputs, conditions=renamed)
    return unify_dimension_bounds(partition)


def unify_dimension_bounds(partition: Partition) -> Partition:
    """Give dimensions with one name their widest bounds, and the first one's optimal size."""
    bounds: dict[str | None, list[Any]] = {}
    for spec in partition.inputs:
        for dim, *sizes in zip(spec.dims, spec.min, spec.opt, spec.max, strict=True):
            previous = bounds.get(dim, sizes)
            bounds[dim] = [min(sizes[0], previous[0]), previous[1], max(sizes[2], previous[2])]
    unified = (
        shapes.replace_dynamic_sizes(partition, x, {dim: bounds[dim][i] for dim in bounds if dim})
        for i, x in enumerate(partition.profile)
    )
    return partition.replace_profile(ShapeProfile(*unified))


def _rename_symbols(
    guards: list[Any], names: dict[Any, str], dimensions: tuple[Dimension, ...], path: str
) -> list[Any]:
    """Return the `guards` on input sizes, rewritten with `names`, the dimensions by expression."""
    symbols = {expression: sympy.Symbol(name, integer=True) for expression, name in names.items()}
    renames = {expression: symbol for expression, symbol in symbols.items() if expression.is_Symbol}
    for expression in symbols.keys() - renames.keys():
        if unknown := expression.free_symbols - renames.keys():
            size = format_expression(names[expression], dimensions)
            generic = expression.xreplace(renames | dict.fromkeys(unknown, sympy.Symbol("k")))
            form = format_expression(internals.format_as_python(generic), dimensions)
            reject_module(path, f"needs `{size}` to be of the form `{form}`")
        guards.append(sympy.Eq(symbols[expression], expression))
    renamed = (guard.xreplace(renames) for guard in guards)
    return [x for x in renamed if x.free_symbols and x.free_symbols <= set(symbols.values())]


def _serialize_guards(guards: list[Any], dimensions: tuple[Dimension, ...], path: str) -> set[str]:
    """Return a condition for each of `guards` that is not proved for all positive sizes."""
    serialized = set()
    for guard in guards:
        _check_rounding(guard, dimensions, path)
        if internals.is_always_true(guard):
            continue
        condition = internals.format_as_python(guard)
        try:
            conditions.evaluate_condition(condition, {dim.name: 2 for dim in dimensions})
        except LightningTRTError:
            text = format_expression(condition, dimensions)
            reject_module(path, f"has the shape condition `{text}`, which `load` cannot evaluate")
        serialized.add(condition)
    return serialized


def _check_rounding(guard: Any, dimensions: tuple[Dimension, ...], path: str) -> None:
    """Raise if the graph rounds a size in FP32, with a constant that only FP64 represents."""
    for term in guard.atoms(sympy.Function):
        is_rounding = type(term).__name__ in ("FloorToInt", "CeilToInt", "RoundToInt")
        constants = map(float, term.atoms(sympy.Float))
        if is_rounding and any(float(np.float32(constant)) != constant for constant in constants):
            size = format_expression(internals.format_as_python(term), dimensions)
            fix = "Use integer arithmetic, or `scale_factor=`"
            reject_module(path, f"computes the size `{size}`, which FP32 rounds differently. {fix}")


def _find_nonempty_conditions(branches: list[Any]) -> set[str]:
    """Return `dim > 0` for each of the model's `branches` that only an empty dimension changes.

    Torch's branches of that kind are shortcuts, and the export verifier tests the graph at size 0.
    """
    nonempty = set()
    for branch in filter(internals.is_always_true, branches):
        sizes = {symbol.name: 1 for symbol in branch.free_symbols}
        for name in sizes.keys() - {BATCH_DIM}:
            with suppress(LightningTRTError):  # If evaluation fails, size 0 is excluded.
                condition = internals.format_as_python(branch)
                if conditions.evaluate_condition(condition, sizes | {name: 0}):
                    continue
            nonempty.add(f"{name} > 0")
    return nonempty
