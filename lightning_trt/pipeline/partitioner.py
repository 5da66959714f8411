"""Cover calls with partitions: widen one, else export a new one, else retry by submodule."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

from lightning_trt import progress
from lightning_trt.artifact import shapes
from lightning_trt.artifact.manifest import Manifest, Partition
from lightning_trt.artifact.shape_profile import ShapeProfile, Shapes
from lightning_trt.capture.calls import Call
from lightning_trt.capture.dataflow import Dataflow
from lightning_trt.capture.modules import format_module_path
from lightning_trt.capture.recorder import record_child_calls
from lightning_trt.capture.stateful_calls import StatefulCall
from lightning_trt.capture.tracer import trace_call
from lightning_trt.errors import LightningTRTError
from lightning_trt.export import dynamic_shapes, fallback, merging, probing, state_graphs
from lightning_trt.export.candidates import (
    Candidate,
    CandidateExporter,
    ShapeSets,
    can_bind,
    is_superseded,
    is_valid_for_profile,
    widen_to_shapes,
)
from lightning_trt.export.fallback import NotExportableError, reject_module
from lightning_trt.export.requested_profile import ProfileSampler
from lightning_trt.export.state_conversion import StateConverter
from lightning_trt.messages import describe_exception, log
from lightning_trt.pipeline.partition_builder import PartitionBuilder
from lightning_trt.simulation import replay

# A module that needs more graphs than this is exported child by child.
_MAX_VARIANT_COUNT = 6
# After this many rebuilds for larger shapes, later rebuilds add headroom to the profile.
_MAX_EXACT_REBUILD_COUNT = 2
# Limits the shapes tried inside a requested profile. Each costs at least one run of the model.
_MAX_ATTEMPTS = 64


class Partitioner:
    """Finds or exports a partition for each call, and tracks the modules left in PyTorch.

    `builder` verifies and builds each candidate. Without one, as in a dry run, all are accepted.
    """

    def __init__(
        self, exporter: CandidateExporter, builder: PartitionBuilder | None = None
    ) -> None:
        self.exporter = exporter
        self.export_targets = exporter.export_targets
        self.partitions: dict[str, Partition] = {}
        # The reason why each of these modules runs in PyTorch.
        self.fallback_modules: dict[str, str] = {}
        # Modules that run no layer, and so do not benefit from an engine.
        self.layerless_modules: set[str] = set()
        # The partitions of the export that this one replaces. Their profiles are carried over.
        self.previous_partitions: Sequence[Partition] = ()
        self.state_converter = StateConverter(exporter.modules)
        self._builder = builder
        self._modules = exporter.modules
        # During a test, a module keeps its partitions even if one call falls back to its children.
        self._is_testing = False
        self._flows: dict[str, Dataflow] = {}
        self._digests: dict[str, bytes | None] = {}
        self._rebuild_count = 0
        self._trace_count = 0

    def start_test(self, published: Manifest | None, is_current: bool) -> None:
        """Start from the `published` export: its partitions if it `is_current`, else its shapes."""
        self._is_testing = True
        self.exporter.number_inputs.observe_partitions(published.partitions if published else ())
        if published is not None and is_current:
            self.partitions = {partition.name: partition for partition in published.partitions}
            self.fallback_modules = dict(published.fallback_modules)
        elif published is not None:
            self.previous_partitions = published.partitions

    def add_fallback(self, path: str, reason: str) -> None:
        """Run the unsupported calls of the module at `path` on the partitions of its children."""
        self.fallback_modules.setdefault(path, reason)

    def find_partition(self, call: Call) -> Partition | None:
        """Return the partition that accepts `call`, a deployed call."""
        for variant in self._list_variants(call):
            is_supported = variant.supports_shapes(call.named_shapes)
            if is_supported or shapes.find_empty_batch_substitutes(variant, call.named_shapes):
                return variant
        return None

    def cover_calls(self, calls: Sequence[Call]) -> None:
        """Ensure that each call, or else the layers inside it, can run on a partition."""
        converted_calls = self.state_converter.convert_calls(calls)
        for path, module_calls in _group_calls(converted_calls, "path").items():
            try:
                self._cover_module_calls(module_calls)
            except NotExportableError as reason:
                self.fallback_modules[path] = str(reason)
                if not self._is_testing:
                    self.partitions = {n: x for n, x in self.partitions.items() if x.module != path}
            if path in self.fallback_modules:
                to_deployed_call = self.exporter.to_deployed_call
                child_calls = []
                for call in module_calls:
                    if call.batch_size and not self.find_partition(to_deployed_call(call)):
                        child_calls += record_child_calls(self._modules, call)
                self.cover_calls(child_calls)

    def retry_call(self, call: Call) -> None:
        """Cover `call` even if its module has fallen back to its children for another call."""
        reason = self.fallback_modules.pop(call.path, None)
        self.cover_calls([call])
        if reason is not None:
            self.fallback_modules[call.path] = reason

    def widen_to_match(self, call: Call, other: Partition) -> None:
        """Widen the partitions for the deployed `call` to the profile of `other`, where valid."""
        required = [{**call.named_shapes, **bound} for bound in other.profile]
        for variant in self._list_variants(call):
            if widen_to_shapes(variant, required) != variant:
                self._widen_partition(variant, call, required, allow_headroom=False)

    def select_publishable(self) -> tuple[list[Partition], dict[str, str]]:
        """Return the partitions and fallback modules, except those inside an exported module.

        Those exist only if a call during a test had to fall back to that module's children.
        """
        outer = self.get_exported_paths() & self.fallback_modules.keys()
        inner = {path for x in outer for path in self._modules.get_subtrees(x) if path != x}
        partitions = [x for x in self.partitions.values() if x.module not in inner]
        reasons = self.fallback_modules.items()
        return partitions, {path: reason for path, reason in reasons if path not in inner | outer}

    def validate_partitions(self) -> None:
        """Raise if there is no partition, or if `shapes` or `outputs` matches no partition."""
        reasons = {x: f"{format_module_path(x)}: {y}" for x, y in self.fallback_modules.items()}
        if not self.partitions:
            target_names = ", ".join(map(format_module_path, self.export_targets))
            details = "; ".join(reasons.values()) or "No layer runs in eval mode"
            raise LightningTRTError(
                f"No part of {target_names} can be exported. {details}. Move that operation out of "
                "the module that contains the layers, or select another module with `module=`."
            )
        partitions = self.partitions.values()
        keys = {
            self.exporter.get_input_key(x.module, spec.name)
            for x in partitions
            for spec in x.inputs
        }
        if unknown := sorted(self.exporter.requested.keys() - keys):
            raise LightningTRTError(f"`shapes` names {unknown}, but the inputs are {sorted(keys)}.")
        if self.exporter.outputs and self.get_exported_paths().isdisjoint(self.export_targets):
            details = "; ".join(reasons[path] for path in reasons if path in self.export_targets)
            raise LightningTRTError(
                f"`outputs` is not supported for a partial export ({details}). Omit `outputs`."
            )

    def compute_engine_fraction(self) -> float | None:
        """Return the fraction of the export targets' MACs in partitions, or None if unknown."""
        exported_paths = self.get_exported_paths()
        total_macs = sum(flow.macs for flow in self._flows.values())
        engine_macs = sum(flow.count_macs_inside(exported_paths) for flow in self._flows.values())
        return engine_macs / total_macs if total_macs else None

    @property
    def has_complete_mac_count(self) -> bool:
        """Whether `compute_engine_fraction` counts all the work that remains in PyTorch."""
        exported = self._modules.get_subtrees(*self.get_exported_paths())
        return all(x in exported for flow in self._flows.values() for x in flow.uncounted_modules)

    def get_exported_paths(self) -> set[str]:
        return {partition.module for partition in self.partitions.values()}

    def _list_variants(self, call: Call) -> list[Partition]:
        """Return the partitions that `call` binds to, regardless of its shapes."""
        return [x for x in self.partitions.values() if x.module == call.path and can_bind(x, call)]

    def _is_skipped(self, path: str) -> bool:
        return path in self.fallback_modules or path in self.layerless_modules

    def _cover_module_calls(self, calls: list[Call]) -> None:
        """Cover the `calls` of one module. If number inputs do not export, retry with constants."""
        deployed_calls = self.exporter.record_calls(calls)
        try:
            for group in _group_calls(deployed_calls, "graph_key").values():
                self._cover_signature(group)
        except NotExportableError:
            if any(call.number_paths for call in deployed_calls):
                self.exporter.number_inputs.keep_constants(deployed_calls)
                with suppress(NotExportableError):
                    return self._cover_module_calls(calls)
            raise

    def _list_constant_variants(self, call: Call) -> list[Partition]:
        """Return the partitions that `call` binds to, but for a constant where it has an input."""
        partitions = (x for x in self.partitions.values() if x.module == call.path)
        pairs = ((x, self.exporter.number_inputs.restore_first_values(call, x)) for x in partitions)
        return [x for x, constant_call in pairs if constant_call and can_bind(x, constant_call)]

    def _cover_signature(self, calls: list[Call]) -> None:
        """Cover `calls`, which share a signature, and then the rest of the requested profile."""
        if self._is_skipped(calls[0].path) or all(map(self.find_partition, calls)):
            return
        initial_trace_count = self._trace_count
        required = [call.named_shapes for call in calls]
        profile = self.exporter.compute_profile(calls[0], required)
        calls = sorted(calls, key=lambda x: dynamic_shapes.rank_example(x, profile), reverse=True)
        example = calls[0]
        nonempty = dynamic_shapes.fill_empty_dimensions(example, profile)
        if nonempty is not example and not self._list_variants(example):
            # A graph that is traced with an empty dimension accepts no other size there.
            with suppress(NotExportableError):
                if replay.can_run_call(self._modules, nonempty):
                    self._cover_call(nonempty, required)
                    example = nonempty
        for call in calls:
            self._cover_call(call, required)
        has_new_trace = self._trace_count > initial_trace_count
        if (
            has_new_trace
            and self._list_variants(example)
            and self.exporter.get_requested_profile(example)
        ):
            self._cover_requested_profile(example, required)

    def _cover_call(self, call: Call, required: ShapeSets) -> None:
        """Widen or export a partition for `call`, and for the `required` shapes where valid."""
        if self._is_skipped(call.path):
            return
        required = [call.named_shapes, *required]
        for variant in self._list_variants(call):
            if probing.supports_call(variant, call) and not self.find_partition(call):
                self._widen_partition(variant, call, required)
        if not self.find_partition(call):
            self._cover_growing_state(call, required)
        if not self.find_partition(call):
            self._export_partition(call, [*required, *state_graphs.list_variable_shapes(call)])

    def _cover_growing_state(self, call: Call, required: ShapeSets) -> None:
        """Export one graph for a prompt and the steps after it, if the state of `call` grows."""
        examples = state_graphs.create_examples(self._modules, call)
        examples = list(map(self.exporter.to_deployed_call, examples))
        if not examples or self.find_partition(examples[0]):
            return
        self.exporter.record_calls(examples[1:])
        required = [*required, *(example.named_shapes for example in examples)]
        required += state_graphs.list_variable_shapes(examples[0])
        self._export_partition(examples[0], required)

    def _cover_requested_profile(self, example: Call, required: ShapeSets) -> None:
        """Export a partition for each region into which conditions divide the requested profile.

        Raises unless the profile's bounds are covered. Between them, shapes that the model rejects
        are skipped, and other uncovered shapes cause a warning.
        """
        attempted: list[Shapes] = []
        warning = ""
        while True:
            variants = self._list_variants(example)
            sampler = ProfileSampler(
                self.exporter.get_requested_profile(example), example.named_shapes, variants
            )
            spanning = [x for variant in variants for x in sampler.find_spanning_shapes(variant)]
            for candidate in sampler.find_uncovered():
                is_bound = candidate in sampler.profile
                if candidate in attempted or (len(attempted) >= _MAX_ATTEMPTS and not is_bound):
                    continue
                attempted.append(candidate)
                try:
                    call = example.resize_inputs(candidate)
                    self._cover_generated_call(call, [*required, *spanning], is_bound)
                    break
                except NotExportableError as reason:
                    message = f"`shapes` asks for {candidate}, but {reason}."
                    if is_bound or sampler.has_fixed_axis():
                        raise LightningTRTError(f"{message} Narrow `shapes`.") from reason
                    warning = warning or f"{message} `load` rejects such shapes."
            else:
                break
        if warning:
            log.warning("%s", warning)

    def _cover_generated_call(self, call: Call, required: ShapeSets, is_required: bool) -> None:
        """Cover a call at shapes that were not observed, or raise `NotExportableError`.

        A call that the model itself rejects is skipped, unless it `is_required`.
        """
        required = [call.named_shapes, *required]
        if valid := [x for x in self._list_variants(call) if probing.supports_call(x, call)]:
            # Run the ONNX file before the model: on a GPU, an out-of-range index is fatal.
            self._widen_partition(valid[0], call, required, allow_headroom=False)
            if self.find_partition(call):
                return
            if not shapes.has_empty_dimension(valid[0], call.named_shapes):
                reject_module(call.path, "has a graph that fails there, or differs from the model")
        name = format_module_path(call.path)
        try:
            replay.run_call(self._modules, None, call)
        except Exception as error:
            if not is_required:
                return
            raise NotExportableError(f"{name} fails there ({describe_exception(error)})") from error
        variant_count = sum(x.module == call.path for x in self.partitions.values())
        if variant_count >= _MAX_VARIANT_COUNT and not is_required:
            reject_module(call.path, f"needs more than {_MAX_VARIANT_COUNT} files for that profile")
        try:
            self._export_partition(call, required)
        except NotExportableError as reason:
            raise NotExportableError(f"{name} cannot be exported there: {reason}") from reason

    def _widen_partition(
        self,
        previous: Partition,
        call: Call,
        required: ShapeSets,
        allow_headroom: bool = True,
        merged: Partition | None = None,
    ) -> None:
        """Widen the profile of `previous`. `merged` is that partition with weaker conditions."""
        if self._is_testing:
            self._rebuild_count += 1
        has_headroom = allow_headroom and self._rebuild_count > _MAX_EXACT_REBUILD_COUNT
        candidate = self.exporter.widen_partition(previous, call, required, has_headroom, merged)
        self.partitions[previous.name] = self._accept_candidate(candidate)

    def _accept_candidate(self, candidate: Candidate) -> Partition:
        return self._builder.build_candidate(candidate) if self._builder else candidate.partition

    @progress.show_phase("Tracing the model for ONNX")
    def _export_partition(self, call: Call, required: ShapeSets) -> None:
        path = call.path
        flow = trace_call(self._modules, call)
        if not flow.has_weights:
            self.layerless_modules.add(path)
            return
        for child in fallback.find_differentiated_modules(flow):
            self.fallback_modules[child] = f"{format_module_path(child)} needs a backward pass"
        if path in self.export_targets:
            self._flows[path] = flow
        variants = self._list_variants(call)
        previous = (x for x in self.previous_partitions if x.module == path and can_bind(x, call))
        constant_variants = self._list_constant_variants(call)
        earlier = [*variants, *constant_variants, *previous]
        draft = self.exporter.export_draft(call, flow, required, earlier, self._is_testing)
        self._trace_count += 1
        partition = draft.partition
        digest = merging.compute_graph_digest(draft.model.graph) if partition.conditions else None
        for variant in (x for x in variants if digest and self._digests.get(x.name) == digest):
            if merged := merging.merge_conditions(variant, partition):
                required = [call.named_shapes, *draft.required_shapes]
                self._widen_partition(variant, call, required, merged=merged)
                if self.find_partition(call):
                    return

        superseded = [x for x in variants if is_superseded(x, partition, call)]
        superseded += [x for x in constant_variants if is_valid_for_profile(partition, x, call)]
        retained = {name: x for name, x in self.partitions.items() if x not in superseded}
        requested = self.exporter.get_requested_profile(call)
        # The variants that cover a requested profile must leave room for those of observed calls.
        limit = 2 * _MAX_VARIANT_COUNT if requested else _MAX_VARIANT_COUNT
        if sum(x.module == path for x in retained.values()) >= limit:
            reject_module(path, f"needs more than {limit} graphs for its shapes and constants")
        is_extra = self._is_testing and path in self.get_exported_paths()
        is_extra = earlier[0].is_added_by_test if earlier else is_extra
        name = self._make_unique_name(call, retained)
        candidate = self.exporter.create_candidate(draft, call, name, is_added_by_test=is_extra)
        partition = self._accept_candidate(candidate)
        if not partition.supports_shapes(call.named_shapes):
            reason = partition.explain_rejection(call.named_shapes)
            reject_module(path, f"has a graph that rejects the traced example: {reason}")
        self._digests[partition.name] = digest
        self.partitions = retained | {partition.name: partition}
        if path in self.export_targets and not requested and call.batch_size > 1:
            self._cover_batch_size_one(call, partition, candidate.required_partition.profile)

    def _cover_batch_size_one(self, call: Call, partition: Partition, bounds: ShapeProfile) -> None:
        """Export another variant if the code branches at batch size 1, the usual deployed size."""
        single = call.resize_batch(1)
        if self.find_partition(single) is not None:
            return
        try:
            required = [call.named_shapes | probing.resize_batch(partition, x, 1) for x in bounds]
            self._export_partition(single, required)
        except Exception as error:
            name = format_module_path(call.path)
            log.warning("%s does not support batch size 1 (%s).", name, describe_exception(error))

    def _make_unique_name(self, call: Call, used_names: Collection[str]) -> str:
        path = call.path
        is_sole_target = list(self.export_targets) == [path]
        stem = "model" if is_sole_target or not path else re.sub(r"[^\w.]", "_", path)
        if isinstance(call, StatefulCall) and call.layout.is_initializer:
            stem += "-initializer"
        names = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
        return next(name for name in names if name not in used_names)


def _group_calls(calls: Iterable[Call], attribute: str) -> dict[Any, list[Call]]:
    groups = defaultdict(list)
    for call in calls:
        groups[getattr(call, attribute)].append(call)
    return groups
