"""Run an ONNX file against the simulation and the user's model, and return how it fails.

`_RULES` lists the verification rules. `pipeline/partition_builder.py` decides what to retry.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from lightning_trt.arguments import Shape
from lightning_trt.artifact import comparator, nodes, shapes
from lightning_trt.artifact.manifest import Partition
from lightning_trt.artifact.shape_profile import Shapes
from lightning_trt.capture.calls import Call
from lightning_trt.capture.modules import Modules
from lightning_trt.capture.replica import Replica
from lightning_trt.export import probing
from lightning_trt.export.fallback import NotExportableError
from lightning_trt.export.probing import Arrays
from lightning_trt.export.symbolic_shapes import BATCH_DIM
from lightning_trt.messages import describe_exception, log
from lightning_trt.runtime import onnxruntime
from lightning_trt.simulation import replay
from lightning_trt.simulation.simulation import Simulation
from lightning_trt.simulation.state import QuantizationState
from lightning_trt.verify import divergence, output_error
from lightning_trt.verify.output_error import (
    ErrorStatistics,
    is_within_tolerance,
    measure_errors,
)
from lightning_trt.verify.probes import evaluate_onnx

# The multiply-accumulates that one verification may cost, unless it has the minimum batch size.
_MAC_BUDGET = 8e9
_MIN_BATCH_SIZE = 2
_MAX_BATCH_SIZE = 16
MAX_CALL_COUNT = 4
# Above this normalized RMSE, quantization noise could hide a fault, so each layer is checked.
_LAYER_CHECK_THRESHOLD = 0.5


class Outcome(Enum):
    """The result of verifying a file at one set of input shapes."""

    PASSED = auto()
    FAILED = auto()  # The file raised, or its outputs differ from the model's.
    UNVERIFIED = auto()  # The file ran, but the model has no outputs for that data.


@dataclass(frozen=True)
class Failure:
    """Why a file is wrong on the sample calls. `reason` is a clause, such as "output `y` ..."."""

    reason: str
    is_nan_mismatch: bool = False


@dataclass(frozen=True)
class _SampleRun:
    """The input of a rule: a file's `model`, and for each output its error on each sample."""

    modules: Modules
    state: QuantizationState | None
    partition: Partition
    model: ir.Model
    first_call: Call
    errors: dict[str, list[ErrorStatistics]]


def _check_shapes_and_nans(run: _SampleRun) -> Failure | None:
    for name, errors in run.errors.items():
        if math.isinf(max(item.error for item in errors)):
            reason = (
                f"output `{name}` differs from the model's in its shape or its non-finite elements"
            )
            return Failure(reason, is_nan_mismatch=True)
    return None


def _check_tolerances(run: _SampleRun) -> Failure | None:
    for name, errors in run.errors.items():
        variation = output_error.pool_variation(errors)
        for item in errors:
            if not item.error <= (tolerance := output_error.compute_tolerance(item, errors)):
                return Failure(
                    f"output `{name}` has a normalized error of {item.error / variation:.2g}, "
                    f"tolerance {tolerance / variation:.2g}"
                )
    return None


def _check_layers(run: _SampleRun) -> Failure | None:
    """Compare each layer, if the quantization noise of an output could hide a fault."""
    is_noisy = any(
        max(x.error for x in errors) > _LAYER_CHECK_THRESHOLD * output_error.pool_variation(errors)
        for errors in run.errors.values()
        if not errors[0].is_discrete
    )
    if run.state is None or not is_noisy:
        return None
    call = probing.truncate_batch(run.partition, run.first_call, _MIN_BATCH_SIZE)
    layer_errors = divergence.compare_layers(
        run.modules, run.state, run.model, run.partition, call, evaluate_onnx
    )
    if (layer := divergence.find_first_divergence(layer_errors)) is None:
        return None
    limit = f"tolerance {comparator.LAYER.relative}"
    return Failure(f"{layer.name} has a relative error of {layer.relative_error:.2g}, {limit}")


# The verification rules, in order. The first failure is returned.
_RULES = (_check_shapes_and_nans, _check_tolerances, _check_layers)


@dataclass(frozen=True)
class _ExpectedOutputs:
    call: Call
    simulated: list[Tensor]
    unquantized: list[Tensor]


class ExportVerifier:
    """Verifies the file of `partition` on `calls`, the first of which it was exported from."""

    def __init__(
        self,
        modules: Modules,
        state: QuantizationState | None,
        partition: Partition,
        calls: Sequence[Call],
    ) -> None:
        self._modules = modules
        self._state = state
        self._partition = partition
        calls = [call for call in calls if probing.supports_call(partition, call)]
        # A call with an empty dimension only decides whether the profile starts at 0.
        nonempty = [c for c in calls if not shapes.has_empty_dimension(partition, c.named_shapes)]
        # With an empty state it is the prompt, whose first position has the largest activations.
        calls = calls if partition.state else nonempty or calls
        # The calls that the graph accepts. The first supplies the data for other shapes.
        self.calls = [call for call in calls if call.source == "step"] or calls
        self._session: Any = None
        # For each output, the file's error on each sample.
        self._sample_errors: list[list[ErrorStatistics]] = []
        self._outcomes: dict[tuple[Call, tuple[Shape, ...]], Outcome] = {}

    @cached_property
    def _expected_samples(self) -> list[_ExpectedOutputs]:
        return [self._compute_expected(call, check_hooks=True) for call in self._select_samples()]

    def list_valid_inputs(self) -> list[Arrays]:
        """Return the inputs of the sample calls for which the model returns no NaN."""
        samples = self._expected_samples
        calls = (e.call for e in samples if not any(x.isnan().any() for x in e.unquantized))
        return [probing.get_input_arrays(self._partition, call) for call in calls]

    @property
    def has_session(self) -> bool:
        return self._session is not None

    def open_session(self, path: Path) -> None:
        """Load the file into ONNX Runtime. A file that needs a plugin gets no session."""
        try:
            self._session = onnxruntime.create_session(path)
        except Exception as error:  # ONNX Runtime's exception classes share no other base.
            if not any(node.domain for node in nodes.load_model(path).graph.all_nodes()):
                cause = describe_exception(error)
                raise NotExportableError(f"ONNX Runtime rejects the graph ({cause})") from error
            log.warning("%s needs a plugin, so only `trainer.test` can verify it.", path.name)

    def find_failure(self, model: ir.Model) -> Failure | None:
        """Run the open file, which contains `model`, on the samples, and apply `_RULES`."""
        expected = self._expected_samples
        try:
            actual = [self._run_session(sample.call) for sample in expected]
        except Exception as error:
            return Failure(f"ONNX Runtime cannot run the graph ({describe_exception(error)})")
        by_sample = map(self._measure_errors, actual, expected)
        self._sample_errors = list(map(list, zip(*by_sample, strict=True)))
        partition = self._partition
        errors = dict(zip((x.name for x in partition.outputs), self._sample_errors, strict=True))
        run = _SampleRun(self._modules, self._state, partition, model, expected[0].call, errors)
        return next(filter(None, (rule(run) for rule in _RULES)), None)

    def find_tied_dimensions(self) -> dict[str, str]:
        """Map each dynamic dimension that the open file needs equal to another to that other."""
        partition = self._partition
        call = self._select_samples()[0]
        all_sizes = [shapes.get_dynamic_sizes(partition, c.named_shapes) for c in self.calls]
        sizes = shapes.get_dynamic_sizes(partition, call.named_shapes)
        new_names = {}
        for first, second in combinations(sizes, 2):
            if first not in new_names and all(x[first] == x[second] for x in all_sizes):
                for dim in (first, second):
                    if second not in new_names and not self._can_resize(call, dim, sizes[dim] + 1):
                        new_names[second] = first
        return new_names

    def _can_resize(self, call: Call, dim: str, size: int) -> bool:
        """Whether the file runs with `dim` of `call` at `size`, or its conditions exclude that."""
        resized = shapes.replace_dynamic_sizes(self._partition, call.named_shapes, {dim: size})
        is_excluded = not shapes.widen_profile(self._partition, resized)
        return is_excluded or self.can_run_file(call.resize_inputs(resized))

    def can_run_file(self, call: Call) -> bool:
        """Whether the open file runs `call` without an error."""
        try:
            return bool(self._run_session(call))
        except Exception:
            return False

    def _select_samples(self) -> list[Call]:
        """Return calls truncated to fit `_MAC_BUDGET`, with at least `_MIN_BATCH_SIZE` samples."""
        sample_macs = max(self._estimate_macs(self.calls[0].resize_batch(1).named_shapes), 1)
        affordable_count = max(int(_MAC_BUDGET / sample_macs), _MIN_BATCH_SIZE)
        remaining_count = min(affordable_count, MAX_CALL_COUNT * _MAX_BATCH_SIZE)
        calls = []
        for call in self.calls[:MAX_CALL_COUNT]:
            if (batch_size := min(remaining_count, _MAX_BATCH_SIZE)) > 0:
                calls.append(probing.truncate_batch(self._partition, call, batch_size))
                remaining_count -= calls[-1].batch_size
        return calls

    def _estimate_macs(self, input_shapes: Shapes) -> float:
        specs = self._partition.inputs
        ratios = (math.prod(input_shapes[s.name]) / max(math.prod(s.opt), 1) for s in specs)
        return self._partition.macs * max(ratios)

    def _compute_expected(self, call: Call, check_hooks: bool = False) -> _ExpectedOutputs:
        """Run the model. With `check_hooks`, raise if hooks or fast paths change its outputs."""
        replica = Replica(self._modules, call.path, [call], precision="reference")
        with replica.isolate_calls():
            outputs = traced = self._select_outputs(replica.run_call(call))
        if check_hooks:
            with replica.isolate_calls(uses_fast_path=True):
                outputs = self._select_outputs(replica.run_call(call, run_hooks=True))
        if len(traced) != len(outputs) or not all(
            map(is_within_tolerance, measure_errors(self._partition, traced, outputs, outputs))
        ):
            raise NotExportableError("the module's own hooks or a torch fast path alter its output")
        if self._state is None:
            return _ExpectedOutputs(call, outputs, outputs)
        result = replay.run_call(self._modules, Simulation(self._state), call)
        return _ExpectedOutputs(call, self._select_outputs(result), outputs)

    def _select_outputs(self, result: Any) -> list[Tensor]:
        return [tensor.cpu() for tensor in probing.select_exported_outputs(self._partition, result)]

    def _run_session(self, call: Call) -> list[Tensor]:
        inputs = dict(probing.get_input_arrays(self._partition, call))
        outputs = onnxruntime.run_session(self._session, inputs)
        return [torch.from_numpy(np.array(outputs[spec.name])) for spec in self._partition.outputs]

    def _measure_errors(
        self, actual: list[Tensor], expected: _ExpectedOutputs
    ) -> list[ErrorStatistics]:
        outputs = actual, expected.simulated, expected.unquantized
        is_real = expected.call.source != "synthetic"
        return measure_errors(self._partition, *outputs, is_real=is_real)

    def verify_shapes(self, partition: Partition, call: Call, target: Shapes) -> Outcome:
        """Verify the file on `call` at the `target` shapes, with a smaller batch if costly."""
        min_shapes = partition.profile.min
        min_batch_size = shapes.get_dynamic_sizes(partition, min_shapes).get(BATCH_DIM)
        if min_batch_size and self._estimate_macs(target) > 4 * _MAC_BUDGET:
            size = shapes.get_dynamic_sizes(partition, target)[BATCH_DIM]
            size = min(size, max(min_batch_size, _MIN_BATCH_SIZE))
            smaller = probing.resize_batch(partition, target, size)
            target = smaller if partition.supports_shapes(smaller) else target
        key = call, tuple(target[spec.name] for spec in partition.inputs)
        if key not in self._outcomes:
            outcome = self._verify_call(probing.reshape_call(partition, call, target))
            batch_size = shapes.get_dynamic_sizes(partition, target).get(BATCH_DIM)
            if outcome is Outcome.UNVERIFIED and batch_size and batch_size < call.batch_size:
                # `reshape_call` clamps integers that may index the batch, but they may be lengths.
                truncated = call.resize_batch(batch_size)
                outcome = self._verify_call(probing.reshape_call(partition, truncated, target))
            self._outcomes[key] = outcome
        return self._outcomes[key]

    def _verify_call(self, call: Call) -> Outcome:
        # The file runs first: on a GPU, an index out of range in the model would end the process.
        try:
            actual = self._run_session(call)
        except Exception:
            return Outcome.FAILED
        try:
            expected = self._compute_expected(call)
        except Exception:
            return Outcome.UNVERIFIED
        if not self._sample_errors:
            sample = self._compute_expected(self._select_samples()[0])
            errors = self._measure_errors(self._run_session(sample.call), sample)
            self._sample_errors = [[item] for item in errors]
        # A truncated sample may be NaN in the model. Only the other samples are compared.
        for index, float_output in enumerate(expected.unquantized):
            is_nan = float_output.isnan()
            if is_nan.numel() and is_nan.all() and actual[index].isfinite().any():
                return Outcome.UNVERIFIED
            if actual[index].shape == is_nan.shape and is_nan.any():
                actual[index] = actual[index].where(~is_nan, float_output)
        # Repeated samples vary less than real ones, so their variation is ignored.
        errors = [replace(item, sample_count=0) for item in self._measure_errors(actual, expected)]
        has_passed = all(map(is_within_tolerance, errors, self._sample_errors))
        return Outcome.PASSED if has_passed else Outcome.FAILED
