"""Export one call of one module as a Q/DQ graph in FP32."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from lightning_trt.artifact import editing, operators, targets
from lightning_trt.artifact.manifest import Input, Output, OutputShape, Partition
from lightning_trt.artifact.shape_profile import ShapeProfile
from lightning_trt.artifact.trees import Structure
from lightning_trt.capture.calls import Call, make_unique_names
from lightning_trt.capture.dataflow import Dataflow, Value
from lightning_trt.capture.modules import Modules, format_module_path, get_module_device
from lightning_trt.capture.replica import Precision
from lightning_trt.capture.stateful_calls import StatefulCall
from lightning_trt.errors import LightningTRTError
from lightning_trt.export import constants, dynamic_shapes, indices, labels, symbolic_shapes
from lightning_trt.export.detectors.calls import DetectorCall
from lightning_trt.export.fallback import check_dataflow, reject_module
from lightning_trt.export.float64_inputs import choose_fixed_point_units
from lightning_trt.export.number_inputs import describe_numbers
from lightning_trt.export.passes import attention, commute, fold, fp32_regions, lower, masks, naming
from lightning_trt.export.passes.canonicalize import canonicalize_operators
from lightning_trt.export.passes.fixed_point import convert_to_fixed_point
from lightning_trt.export.passes.narrow_integers import widen_integers
from lightning_trt.export.ranked_outputs import find_ranked_outputs
from lightning_trt.export.side_effects import check_side_effects
from lightning_trt.export.signature import add_signature
from lightning_trt.export.torch_export import OnnxTrace, trace_to_onnx
from lightning_trt.internals import UNBACKED_SYMBOL_PATTERN, get_size_expression
from lightning_trt.planning.adapters import merge_adapters
from lightning_trt.planning.planner import make_float_plan
from lightning_trt.simulation.state import QuantizationState


@dataclass(frozen=True)
class Exporter:
    """Exports calls of one model. If `state` is None, nothing is quantized."""

    modules: Modules
    state: QuantizationState | None
    plugins: bool = False
    # Whether a call with batch size 1 may be traced with batch size 2.
    can_double_batch: bool = True

    def export_call(
        self, call: Call, flow: Dataflow, profile: ShapeProfile, outputs: Collection[str] = ()
    ) -> tuple[Partition, ir.Model]:
        """Export `call`, whose dataflow is `flow`, with all its results or the named `outputs`.

        The axes that vary in `profile` are dynamic, but the returned partition's profile contains
        only the shapes of `call`. Raises `NotExportableError` with the reason.
        """
        merge_adapters(flow)
        if self.state is None and (plan := make_float_plan(flow)) is not None:
            state = QuantizationState(plan, get_module_device(self.modules.model))
            return replace(self, state=state).export_call(call, flow, profile, outputs)
        check_dataflow(flow, call.path)
        check_side_effects(self.modules, call)
        if isinstance(call, DetectorCall):
            call.verify_detections(self.modules, outputs)
        units = choose_fixed_point_units(self.modules, call)
        trace = self._trace_call(call, profile, "simulation" if units else "export")
        constants.check_result_strings(trace.result_structure, call)
        graph = trace.model.graph
        result, output_values = _select_outputs(graph, trace.result_structure, call, flow, outputs)
        ragged_axes = [_find_ragged_axis(value) for value in graph.outputs]
        output_sizes = [trace.output_sizes[value] for value in graph.outputs]
        _run_passes(trace, call.path)
        for value, name in zip(list(graph.inputs), dict.fromkeys(call.tensor_names), strict=True):
            value.name = name
        if units:
            convert_to_fixed_point(trace.model, units)
        symbolic_shapes.remove_unused_inputs(graph, trace, isinstance(call, StatefulCall))
        if not graph.inputs:
            reject_module(call.path, "returns a result that does not depend on its input")
        index_uses = indices.find_index_uses(graph, call, flow)
        inputs, conditions, branches = symbolic_shapes.describe_inputs(trace, call)
        inputs = tuple(
            replace(x, dtype="float64", fixed_point_unit=units[x.name]) if x.name in units else x
            for x in inputs
        )
        output_shapes = symbolic_shapes.describe_output_shapes(trace, inputs, output_sizes)
        dtypes = (y.dtype.numpy().name for y in graph.outputs)  # type: ignore[union-attr]
        output_fields = zip(output_values, dtypes, ragged_axes, output_shapes, strict=True)
        partition = Partition(
            name="",
            module=call.path,
            arguments=call.to_trees(),
            result=result.to_tree(iter(output_values), include_strings=True),
            inputs=inputs,
            outputs=tuple(
                Output(name, dtype, axis, _find_batch_input(call, inputs, shape), shape)
                for name, dtype, axis, shape in output_fields
            ),
            conditions=conditions,
            macs=flow.macs,
            requirements=targets.list_graph_requirements(graph),
            resizing=call.resizing if isinstance(call, DetectorCall) else None,
            nms_outputs=tuple(find_ranked_outputs(flow, output_values)),
            indices=index_uses,
        )
        for node, cause in operators.find_unsupported_nodes(trace.model, self.plugins):
            path = node.metadata_props.get(editing.MODULE_KEY, call.path)
            reject_module(path, f"runs `{node.op_type}`: {cause}")
        partition = dynamic_shapes.drop_size_one_conditions(self.modules, partition, call, branches)
        may_be_doubled = call.batch_size == 1 and self.can_double_batch
        if not partition.supports_shapes(call.named_shapes) and may_be_doubled:
            return replace(self, can_double_batch=False).export_call(call, flow, profile, outputs)
        partition = describe_numbers(self.modules, partition, call)
        return add_signature(self.modules, partition, call), trace.model

    def _trace_call(self, call: Call, profile: ShapeProfile, precision: Precision) -> OnnxTrace:
        axes = dynamic_shapes.find_dynamic_axes(self.modules, call, profile)
        batched_axes = call.batched_axes
        batches = [call.resize_batch(batch_size) for batch_size in (1, 2, 3)]
        # A call that differs in every dynamic dimension fills each shape-keyed cache again.
        resized = batches[2 if call.batch_size < 3 else 1]
        other_shapes = {}
        for name, shape in resized.named_shapes.items():
            sizes = zip(call.named_shapes[name], profile.min[name], profile.max[name], strict=False)
            other_shapes[name] = tuple(
                shape[axis] if axis == call.get_batch_axis(name) else high if size < high else low
                for axis, (size, low, high) in enumerate(sizes)
            )
        resized = resized.resize_inputs(other_shapes)
        if call.batch_size == 1:
            if self.can_double_batch and dynamic_shapes.is_same_computation(self.modules, batches):
                # At size 1, the exporter treats a batch dimension as a broadcast dimension.
                trace = trace_to_onnx(
                    self.modules, self.state, batches[1], axes, resized, precision
                )
                batch_sizes = (trace.input_sizes[name][axis] for name, axis in batched_axes.items())
                if not any(isinstance(get_size_expression(size), int) for size in batch_sizes):
                    return trace
            axes = axes | {name: axes[name] - {axis} for name, axis in batched_axes.items()}
            resized = resized.resize_batch(1)
        return trace_to_onnx(self.modules, self.state, call, axes, resized, precision)


def _run_passes(trace: OnnxTrace, target_path: str) -> None:
    graph = trace.model.graph
    naming.assign_modules(graph, trace.scope_paths, target_path)
    fp32_regions.mark_fp32_regions(trace.model)
    widen_integers(graph)
    lower.lower_markers(trace.model, trace.markers)
    fold.fold_constants(graph)
    attention.move_row_masks(graph)
    commute.merge_padding(graph)
    commute.propagate_quantizers(graph)
    masks.clamp_mask_constants(graph)
    canonicalize_operators(graph)
    editing.simplify_model(trace.model)


def _find_ragged_axis(value: ir.Value) -> int | None:
    """Return the first axis of `value` whose size depends on the data."""
    sizes = enumerate(value.shape or ())
    return next((axis for axis, size in sizes if UNBACKED_SYMBOL_PATTERN.search(str(size))), None)


def _find_batch_input(call: Call, inputs: Sequence[Input], shape: OutputShape) -> str | None:
    """Return the input whose batch is one axis of `shape`, if the samples are independent."""
    if call.batch_axes is None:
        return None
    return next((x.name for x in inputs if x.batch_dim and shape.count(x.batch_dim) == 1), None)


def _select_outputs(
    graph: ir.Graph, result: Structure, call: Call, flow: Dataflow, requested: Collection[str]
) -> tuple[Structure, dict[str, Value]]:
    """Remove losses from `graph`, and, if any outputs are `requested`, all other outputs.

    Returns `result` with the removed outputs marked as ignored, and the remaining values by name.
    """
    paths = list(result.iterate_tensor_paths())
    # An output is named after its field or key, and otherwise after its index.
    name_paths = (path if path and type(path[0]) is str else ("output", *path) for path in paths)
    names = make_unique_names(name_paths, call.tensor_names)
    loss_indices = labels.find_loss_indices(flow)
    if len(loss_indices) == len(names) or labels.has_only_class_losses(flow):
        reject_module(call.path, "takes labels and returns only a loss")
    matches = {key: {x for x in names if x == key or x.startswith(f"{key}_")} for key in requested}
    available = [name for index, name in enumerate(names) if index not in loss_indices]
    if unknown := [key for key in matches if matches[key].isdisjoint(available)]:
        module_name = format_module_path(call.path)
        raise LightningTRTError(
            f"`outputs` names {unknown}, but the outputs of {module_name} are {available}."
        )
    matched = {name for key in matches for name in ([key] if key in names else matches[key])}
    selected = {name for name in available if name in matched or not requested}
    for index in reversed(range(len(names))):
        if names[index] not in selected:
            graph.outputs.pop(index)
    removed = [path for path, name in zip(paths, names, strict=True) if name not in selected]
    if removed:
        result = result.replace_subtrees(dict.fromkeys(removed, Structure("ignored")))
    named_values = zip(names, flow.root.outputs, strict=True)
    return result, {name: value for name, value in named_values if name in selected}
