"""Export candidate partitions for calls. The pipeline decides which of them are deployed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir
import torch

from lightning_trt.arguments import ShapesArgument
from lightning_trt.artifact import shapes
from lightning_trt.artifact.binding import ArgumentMismatchError, Binding
from lightning_trt.artifact.manifest import Partition
from lightning_trt.artifact.shape_profile import ShapeProfile, Shapes
from lightning_trt.capture.batch_axes import BatchAxisFinder
from lightning_trt.capture.call_log import CallLog
from lightning_trt.capture.calls import Call, TensorSignature
from lightning_trt.capture.dataflow import Dataflow
from lightning_trt.capture.stateful_calls import StatefulCall, get_state_digest
from lightning_trt.errors import LightningTRTError
from lightning_trt.export import constants, dynamic_shapes, labels, probing
from lightning_trt.export.detectors.calls import DetectorCall, pack_detector_call
from lightning_trt.export.exporter import Exporter
from lightning_trt.export.fallback import reject_module
from lightning_trt.export.number_inputs import NumberInputs
from lightning_trt.export.requested_profile import ProfileSampler
from lightning_trt.export.state_graphs import add_state

# Sets of input shapes, each by input name.
ShapeSets = Sequence[Shapes]

# TensorRT has no such inputs, so an ONNX file declares them as INT32.
_WIDENED_DTYPES = dict.fromkeys((torch.int8, torch.int16, torch.uint16), torch.int32)
# Limits the memory for sample calls, per tensor signature.
_MAX_SAMPLE_CALL_COUNT = 8
# Limits the sizes per dimension at which two graphs' conditions are compared.
_MAX_SWEEP_SIZE_COUNT = 256


@dataclass(frozen=True)
class Draft:
    """A traced FP32 graph, whose `partition` has only the shapes of the traced call."""

    partition: Partition
    model: ir.Model
    required_shapes: ShapeSets
    requested_opt_shapes: Shapes | None = None


@dataclass(frozen=True)
class Candidate:
    """An unverified partition: a new one with its `draft_model`, or a widened previous one."""

    partition: Partition
    # Calls that the graph accepts, as verification data.
    calls: Sequence[Call]
    # The partition with only the profile that was observed or requested.
    required_partition: Partition
    draft_model: ir.Model | None = None
    previous_partition: Partition | None = None
    # The max shapes that `shapes=` requests for a partition with state.
    max_shapes: Shapes = field(default_factory=dict)


class CandidateExporter:
    """Exports candidates for the recorded calls, and for the user's `shapes=` and `outputs=`."""

    def __init__(
        self,
        exporter: Exporter,
        export_targets: Sequence[str],
        call_log: CallLog,
        requested: ShapesArgument,
        outputs: Collection[str],
    ) -> None:
        self.modules = exporter.modules
        self.export_targets = export_targets
        self.requested = requested
        self.outputs = outputs
        self.batch_axis_finder = BatchAxisFinder(exporter.modules)
        self.number_inputs = NumberInputs(exporter.modules, call_log)
        self._exporter = exporter
        self._call_log = call_log
        self._sample_calls: dict[TensorSignature, list[Call]] = defaultdict(list)
        self._labels: dict[TensorSignature, labels.Labels] = {}

    def to_deployed_call(self, call: Call) -> Call:
        """Return `call` as an engine takes it: no labels, images as a batch, numbers as tensors."""
        call = call.restore_numbers()
        if (detector_call := pack_detector_call(self.modules, call)) is not None:
            return detector_call
        if call.tensor_signature not in self._labels:
            self._labels[call.tensor_signature] = labels.find_labels(self.modules, call)
        call = self._labels[call.tensor_signature].remove_from_call(self.modules[call.path], call)
        return self.number_inputs.convert_call(self.batch_axis_finder.annotate_call(call))

    def record_calls(self, calls: Sequence[Call]) -> list[Call]:
        """Record the shapes and data of `calls` for later exports. Returns the deployed calls."""
        deployed_calls = []
        for call in calls:
            self.number_inputs.observe_call(call)
        # A detector's head may be called with an empty batch of proposals.
        for call in (x for x in calls if x.batch_size or pack_detector_call(self.modules, x)):
            deployed_calls.append(deployed := self.to_deployed_call(call))
            observed = self._call_log.get_profile(call)
            profile = None
            if isinstance(deployed, DetectorCall):
                profile = deployed.compute_default_profile(observed)
            elif deployed.tensor_signature != call.tensor_signature:
                # `decoder_input_ids` replaces the labels, and has their shape.
                names = deployed.tensor_names
                bounds = (
                    dict.fromkeys(deployed.number_paths_by_name, ()) | dict(x) for x in observed
                )
                selected = (
                    {name: x[name if name in x else "labels"] for name in names} for x in bounds
                )
                profile = ShapeProfile(*selected)
            self._call_log.add_call(deployed, False, profile)
            samples = self._sample_calls[deployed.tensor_signature]
            if len(samples) < _MAX_SAMPLE_CALL_COUNT and call.source == "step":
                samples.append(deployed.map_tensors(torch.Tensor.cpu))
        return deployed_calls

    def export_draft(
        self,
        call: Call,
        flow: Dataflow,
        required: ShapeSets,
        earlier: Sequence[Partition],
        is_testing: bool,
    ) -> Draft:
        """Trace `call` for the `required` shapes, the recorded ones and those of `earlier`.

        A requested profile replaces those shapes, except during a test.
        """
        masked_call = constants.validate_and_mask_constants(self.modules, call)
        if self._call_log.has_varying_constants(masked_call):
            reject_module(call.path, "reads an argument that has a new Python value in every call")
        observed = self._call_log.get_profile(call)
        carried = [{**call.named_shapes, **y} for x in earlier for y in x.profile]
        required = [observed.min, observed.max, *required, *carried]
        profile = self.compute_profile(call, required)
        outputs = self.outputs if call.path in self.export_targets else ()
        partition, model = self._exporter.export_call(masked_call, flow, profile, outputs)
        partition = add_state(partition, call, flow)
        if not (requested := self.get_requested_profile(call)):
            return Draft(partition, model, required)
        sampler = ProfileSampler(requested, call.named_shapes, [partition])
        required = required if is_testing else [call.named_shapes]
        required = [*required, *sampler.find_spanning_shapes(partition)]
        return Draft(partition, model, required, sampler.find_optimal(partition))

    def create_candidate(
        self, draft: Draft, call: Call, name: str, is_added_by_test: bool
    ) -> Candidate:
        """Give `draft`, which was traced from `call`, its name and its shape profile."""
        partition = replace(draft.partition, name=name, is_added_by_test=is_added_by_test)
        minimal = widen_to_shapes(partition, draft.required_shapes)
        if draft.requested_opt_shapes is None:
            partition = dynamic_shapes.extend_lower_bounds(minimal)
        else:
            profile = replace(minimal.profile, opt=draft.requested_opt_shapes)
            partition = minimal.replace_profile(profile)
            minimal = partition
        calls = self._list_sample_calls(partition, call)
        return Candidate(partition, calls, minimal, draft.model, None, self._read_shapes(call).max)

    def widen_partition(
        self,
        previous: Partition,
        call: Call,
        required: ShapeSets,
        has_headroom: bool,
        merged: Partition | None,
    ) -> Candidate:
        """Widen the profile of `previous`. `merged` is that partition with weaker conditions."""
        minimal = widen_to_shapes(merged or previous, required)
        partition = dynamic_shapes.add_headroom(minimal, previous) if has_headroom else minimal
        calls = self._list_sample_calls(partition, call)
        return Candidate(partition, calls, minimal, None, previous, self._read_shapes(call).max)

    def compute_profile(self, call: Call, required: ShapeSets) -> ShapeProfile:
        """Return the profile that spans the observed, the `required` and the requested shapes."""
        profile = self._call_log.get_profile(call)
        for input_shapes in (*required, *self.get_requested_profile(call)):
            profile |= ShapeProfile.from_shapes(call.named_shapes | dict(input_shapes))
        return profile

    def _list_sample_calls(self, partition: Partition, call: Call) -> list[Call]:
        samples = self._sample_calls[call.tensor_signature]
        return [call, *(sample for sample in samples if can_bind(partition, sample))]

    def get_requested_profile(self, call: Call) -> ShapeProfile:
        """Return the profile that `shapes=` sets. For a call with state, it only sets maxima."""
        profile = self._read_shapes(call)
        return ShapeProfile.from_inputs({}) if isinstance(call, StatefulCall) else profile

    def _read_shapes(self, call: Call) -> ShapeProfile:
        """Return the entries of `shapes=` for the inputs of `call`."""
        requested = {}
        for name, shape in call.named_shapes.items():
            if (bounds := self.requested.get(self.get_input_key(call.path, name))) is None:
                continue
            if len(bounds[0]) != len(shape):
                raise LightningTRTError(
                    f"`shapes` has {len(bounds[0])} dimensions for {name!r}, but that input has "
                    f"shape {list(shape)}. Include the batch dimension."
                )
            requested[name] = bounds
        profile = ShapeProfile.from_inputs(requested)
        return call.add_canvas_shapes(profile) if isinstance(call, DetectorCall) else profile

    def get_input_key(self, path: str, input_name: str) -> str:
        return input_name if list(self.export_targets) == [path] else f"{path}:{input_name}"


def is_superseded(old: Partition, new: Partition, call: Call) -> bool:
    """Whether `new`, which was traced from `call`, makes `old` unnecessary."""
    # If `old` is valid for `call`, it failed verification there, and `new` may be narrowed too.
    return not probing.supports_call(old, call) and is_valid_for_profile(new, old, call)


def is_valid_for_profile(new: Partition, old: Partition, call: Call) -> bool:
    """Whether the graph of `new` is valid at the profile bounds of `old`, and along each axis."""
    samples = list(old.profile)
    min_shapes, opt_shapes, max_shapes = samples
    max_sizes = shapes.get_dynamic_sizes(old, max_shapes)
    for dim, min_size in shapes.get_dynamic_sizes(old, min_shapes).items():
        sizes = range(min_size, max_sizes[dim], max_sizes[dim] // _MAX_SWEEP_SIZE_COUNT + 1)
        samples += [shapes.replace_dynamic_sizes(old, opt_shapes, {dim: size}) for size in sizes]
    supported = filter(old.supports_shapes, samples)
    return all(shapes.widen_profile(new, {**call.named_shapes, **sample}) for sample in supported)


def can_bind(partition: Partition, call: Call) -> bool:
    """Whether `load` would bind `call` to `partition` without omitting or converting anything."""
    if partition.state_digest != get_state_digest(call):
        return False
    try:
        binding = Binding(partition, (), call.arguments)
    except (ArgumentMismatchError, LightningTRTError):
        return False
    pairs = zip(call.tensor_names, call.graph_key[1], strict=True)
    types = {name: (_WIDENED_DTYPES.get(dtype, dtype), rank) for name, (dtype, rank) in pairs}
    if any(x.name in call.number_paths_by_name and not x.number_types for x in partition.inputs):
        return False
    if binding.omitted_count or binding.tensors.keys() != types.keys():
        return False
    # `graph_key` has FP32 for every floating-point type.
    dtypes = {x.name: "float32" if x.fixed_point_unit else x.dtype for x in partition.inputs}
    return all(
        types[x.name] == (getattr(torch, dtypes[x.name]), len(x.opt)) for x in partition.inputs
    )


def widen_to_shapes(partition: Partition, required: ShapeSets) -> Partition:
    """Widen `partition` to those of the `required` shapes at which its graph is valid."""
    for input_shapes in required:
        partition = shapes.widen_profile(partition, input_shapes) or partition
    return partition
