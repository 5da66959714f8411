"""Replay a test's calls against the published manifest, to find what the export lacks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import torch

from lightning_trt import progress
from lightning_trt.artifact.manifest import Manifest, Partition
from lightning_trt.capture.calls import Call
from lightning_trt.capture.recorder import record_child_calls
from lightning_trt.capture.structure import flatten_value
from lightning_trt.capture.tracer import trace_call
from lightning_trt.errors import LightningTRTError
from lightning_trt.export import probing
from lightning_trt.export.candidates import CandidateExporter
from lightning_trt.export.symbolic_shapes import BATCH_DIM
from lightning_trt.messages import strip_directories
from lightning_trt.runtime.routing import REJECTION_ADVICE, LoadedModule, group_runners
from lightning_trt.runtime.runner import Runner
from lightning_trt.simulation import replay
from lightning_trt.verify.results import Coverage

_UNPUBLISHED_REASON = "the engine is not published, since a call of its parent is not exportable"


@dataclass(eq=False)
class RecordedCall:
    """The first of a module's calls that share a tensor signature and ran on the same partition."""

    call: Call
    # Whether the test step made the call, as opposed to another module.
    is_outermost: bool
    # The sum of the batch sizes of all those calls.
    sample_count: int = 0


@dataclass(frozen=True)
class _MacCount:
    """The multiply-accumulates of one kind of outermost call, summed over the test."""

    total: float
    in_engines: float
    # False if an operator that stays in PyTorch could not be counted.
    is_complete: bool


class CoverageReplay:
    """Replays calls as `load` would, on `manifest`. Only the engines that they reach are opened."""

    def __init__(
        self,
        exporter: CandidateExporter,
        manifest: Manifest,
        open_runner: Callable[[Partition], Runner],
    ) -> None:
        self._exporter = exporter
        self._modules = exporter.modules
        self._manifest = manifest
        self._open_runner = open_runner
        self._partitions: dict[str, list[Partition]] = {}
        for partition in manifest.partitions:
            self._partitions.setdefault(partition.module, []).append(partition)
        self._loaded: dict[str, LoadedModule] = {}

    @progress.show_phase("Replaying the test's calls")
    @torch.no_grad()
    def measure_coverage(
        self, records: Collection[RecordedCall], errors: Mapping[str, str], tested_paths: set[str]
    ) -> Coverage:
        """Return which calls in `records` the export cannot make.

        `errors` has the reason for each module whose export failed in the test. `tested_paths` are
        the modules that the test exported or split.
        """
        rejected = {path: strip_directories(error) for path, error in errors.items()}
        dropped: dict[str, list[str]] = {}
        supported: list[RecordedCall] = []
        for record in records:
            path = record.call.path
            if path not in self._partitions or path in errors:
                continue
            try:
                partition = self._find_partition(record.call)
            except LightningTRTError as error:
                rejected.setdefault(path, _describe_error(error))
                continue
            supported.append(record)
            if names := self._find_dropped_outputs(partition, record.call):
                dropped[path] = names

        outermost = [record for record in records if record.is_outermost]
        published = {*self._partitions, *self._manifest.fallback_modules}
        for record in outermost:
            if record.call.path in tested_paths - published:
                rejected.setdefault(record.call.path, _UNPUBLISHED_REASON)
        engine_fraction, fractions = self._measure_fractions(outermost, supported)
        accounted = {*published, *rejected}
        unexported = {path: x for path, x in fractions.items() if path not in accounted}

        rejected_at_batch_1: dict[str, str] = {}
        # With `shapes`, the user has chosen the smallest batch size.
        for record in () if self._exporter.requested else outermost:
            if record.call.path not in rejected.keys() | unexported.keys():
                rejected_at_batch_1 |= self._replay_batch_1(record.call)
        return Coverage(engine_fraction, rejected, unexported, dropped, rejected_at_batch_1)

    def _find_partition(self, call: Call) -> Partition:
        """Return the partition to which `load` routes `call`. Raises if there is none."""
        if (first := self._partitions[call.path][0]).resizing:  # A detector accepts any images.
            return first
        arguments = self._exporter.to_deployed_call(call).arguments
        return self._load_module(call.path).route_call((), arguments)[0].partition

    def _load_module(self, path: str) -> LoadedModule:
        if path not in self._loaded:
            self._loaded |= group_runners([*map(self._open_runner, self._partitions[path])])
        return self._loaded[path]

    def _find_dropped_outputs(self, partition: Partition, call: Call) -> list[str]:
        """Return the names of the outputs that `partition` omits, except losses of its labels."""
        if partition.resizing is not None or not partition.result_structure.ignored_paths:
            return []
        deployed_call = self._exporter.to_deployed_call(call)
        tensors, structure = flatten_value(replay.run_call(self._modules, None, deployed_call))
        has_labels = len(deployed_call.named_tensors) > len(partition.inputs)
        paths = structure.iterate_tensor_paths()
        mask = structure.iterate_tensor_mask(partition.result_structure)
        return [
            ".".join(map(str, path))
            for path, tensor, is_exported in zip(paths, tensors, mask, strict=True)
            if not is_exported and not (has_labels and tensor.numel() == 1)
        ]

    def _replay_batch_1(self, call: Call) -> dict[str, str]:
        """Return, by module, why the export rejects the first sample of `call`, if it is valid."""
        call = self._exporter.batch_axis_finder.annotate_call(call)
        if call.batch_size < 2:
            return {}
        if call.path not in self._partitions:
            single_call = call.resize_batch(1)
            is_fallback = call.path in self._manifest.fallback_modules
            is_valid = is_fallback and replay.can_run_call(self._modules, single_call)
            return self._replay_children(single_call) if is_valid else {}
        partition = self._find_partition(call)
        if partition.resizing is not None:
            return {}
        single_call = self._exporter.to_deployed_call(call)
        if any(BATCH_DIM in spec.dims for spec in partition.inputs):
            shapes = probing.resize_batch(partition, single_call.named_shapes, 1)
            single_call = probing.reshape_call(partition, single_call, shapes)
        else:
            single_call = single_call.resize_batch(1)
        failures = self._replay_call(single_call)
        return failures if failures and replay.can_run_call(self._modules, single_call) else {}

    def _replay_children(self, call: Call) -> dict[str, str]:
        failures: dict[str, str] = {}
        for child_call in record_child_calls(self._modules, call):
            if child_call.path in self._partitions:
                failures |= self._replay_call(self._exporter.to_deployed_call(child_call))
            elif child_call.path in self._manifest.fallback_modules:
                failures |= self._replay_children(child_call)
        return failures

    def _replay_call(self, deployed_call: Call) -> dict[str, str]:
        if self._partitions[deployed_call.path][0].resizing:
            return {}
        try:
            self._load_module(deployed_call.path)(**deployed_call.copy_to_host().arguments)
        except Exception as error:  # A backend raises its own exception types.
            return {deployed_call.path: _describe_error(error)}
        return {}

    def _measure_fractions(
        self, outermost: Sequence[RecordedCall], supported: Sequence[RecordedCall]
    ) -> tuple[float | None, dict[str, float | None]]:
        """Return the engines' fraction of all MACs, and by module the fraction left in PyTorch."""
        if all(record in supported for record in outermost):
            return 1.0, {}
        counts = [self._count_macs(record, record in supported) for record in outermost]
        total = sum(count.total for count in counts)
        in_pytorch: dict[str, float] = defaultdict(float)
        for record, count in zip(outermost, counts, strict=True):
            if count.total > count.in_engines or not count.is_complete:
                in_pytorch[record.call.path] += count.total - count.in_engines
        if not in_pytorch:
            return 1.0, {}
        if not total or not all(count.is_complete for count in counts):
            return None, dict.fromkeys(in_pytorch)
        engine_fraction = sum(count.in_engines for count in counts) / total
        return engine_fraction, {path: macs / total for path, macs in in_pytorch.items()}

    def _count_macs(self, record: RecordedCall, is_supported: bool) -> _MacCount:
        try:
            flow = trace_call(self._modules, record.call)
        except Exception:  # The call depends on state that the test has changed since.
            return _MacCount(0, 0, is_complete=is_supported)
        scale = record.sample_count / max(record.call.batch_size, 1)
        if is_supported:
            return _MacCount(flow.macs * scale, flow.macs * scale, is_complete=True)
        is_partial = record.call.path in self._manifest.fallback_modules
        in_engines = flow.count_macs_inside(self._partitions) if is_partial else 0
        exported = self._modules.get_subtrees(*self._partitions) if is_partial else {}
        is_complete = all(path in exported for path in flow.uncounted_modules)
        return _MacCount(flow.macs * scale, in_engines * scale, is_complete)


def _describe_error(error: Exception) -> str:
    """Return the cause of `error` without advice, since a finding has its own suggested fix."""
    return strip_directories(str(error).removesuffix(REJECTION_ADVICE))
