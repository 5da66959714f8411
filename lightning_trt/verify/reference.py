"""Store a partition's outputs on generated inputs as a reference, and check engines against it.

Two correct runtimes differ element by element, since one flipped rounding propagates with depth.
Each output's tolerance is therefore measured, from its error when the graph rounds differently.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import inf
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import onnx_ir as ir
from pydantic import ConfigDict, TypeAdapter, with_config

from lightning_trt import progress
from lightning_trt.arguments import Shape
from lightning_trt.artifact import arrays, matching, nodes, synthetic
from lightning_trt.artifact.arrays import Array
from lightning_trt.artifact.comparator import REFERENCE, compare_arrays
from lightning_trt.artifact.fixed_point import encode_inputs
from lightning_trt.artifact.manifest import Partition
from lightning_trt.artifact.matching import NmsOutputs
from lightning_trt.artifact.synthetic import InputRecipe, ValueRanges, generate_inputs
from lightning_trt.errors import LightningTRTError, check_format
from lightning_trt.messages import describe_exception, log
from lightning_trt.runtime import onnxruntime
from lightning_trt.runtime.runner import Runner, ShapeError
from lightning_trt.verify.perturbation import perturb_model

FORMAT = 1
# The key in the file for each field of `Reference` and of the dataclasses that it contains.
_STORED_KEYS = {
    **{"format": "format", "sample_count": "samples", "inputs": "inputs", "outputs": "outputs"},
    **{"shape": "shape", "low": "low", "high": "high", "mask_value": "head"},
    **{"values": "values", "is_finite": "finite"},
    **{"variation": "variation", "tolerance": "tolerance"},
}

# The median sample decides, since one flipped rounding can change any single sample a lot. The
# larger count is used if the errors vary by more than the ratio, as those of a few logits do.
_MIN_SAMPLE_COUNT = 5
_MAX_SAMPLE_COUNT = 15
_MAX_ERROR_RATIO = 2.0
# The number of elements stored per sample, divided among the outputs, and the minimum per output.
_STORED_ELEMENT_COUNT = 512
_MIN_STORED_ELEMENT_COUNT = 32
# The number of top boxes stored per sample, which are matched against all boxes of an engine.
_STORED_BOX_COUNT = 16
# Tolerances for outputs that noise does not reach: those computed from shapes, and underflows.
_CONSTANT_TOLERANCE = 2.0**-8
_UNDERFLOW_TOLERANCE = 1e-6

# The outputs of one run, by name.
_Outputs = dict[str, Array]


@dataclass(frozen=True)
class OutputReference:
    """The reference of one output. Errors are RMS values, or mismatch fractions for integers."""

    shape: Shape
    # The stored elements of each sample, or its top boxes. None for a non-finite element.
    values: list[list[float | None]]
    # Whether all elements are finite, including those that are not stored.
    is_finite: bool
    # The standard deviation of an element across samples. 1 for integers.
    variation: float
    tolerance: float


@with_config(ConfigDict(alias_generator=_STORED_KEYS.__getitem__))
@dataclass(frozen=True)
class Reference:
    format: int
    sample_count: int
    inputs: dict[str, InputRecipe]
    # Excludes outputs that are empty, or whose shape depends on the data.
    outputs: dict[str, OutputReference]

    @property
    def relative_tolerance(self) -> float:
        return median(output.tolerance / output.variation for output in self.outputs.values())


@dataclass(frozen=True)
class ReferenceResult:
    """The error of an output against its reference and its tolerance, divided by its variation."""

    output: str
    error: float
    tolerance: float
    is_integer: bool

    @property
    def has_passed(self) -> bool:
        return self.error <= self.tolerance

    def __str__(self) -> str:
        if self.error == inf:
            return f"output {self.output!r} has infinities, NaN or the wrong shape"
        template = "in {:.1%} of its elements" if self.is_integer else "by {:.1%} of its variation"
        return (
            f"output {self.output!r} differs {template.format(self.error)}, "
            f"where rounding explains up to {self.tolerance:.1%}"
        )


_ADAPTER = TypeAdapter(Reference)


def write_reference(
    onnx_path: Path, partition: Partition, value_ranges: ValueRanges | None = None
) -> Path | None:
    """Write the reference of `partition` beside `onnx_path`, and return its path.

    Return None if ONNX Runtime cannot run the graph, as with plugins, or no output is comparable.
    """
    path = onnx_path.with_name(partition.reference_name)
    path.unlink(missing_ok=True)
    model = nodes.load_model(onnx_path)
    candidates = synthetic.list_recipe_candidates(model.graph, partition, value_ranges or {})
    perturb_model(model)
    noisy_path = onnx_path.with_name(f".noisy.{onnx_path.name}")  # Beside any external data.
    try:
        ir.save(model, noisy_path)
        try:
            sessions = [onnxruntime.create_session(source) for source in (onnx_path, noisy_path)]
        except Exception as error:  # ONNX Runtime's exception classes share no other base.
            log.info("%s has no reference (%s).", partition.onnx_name, describe_exception(error))
            return None
    finally:
        noisy_path.unlink(missing_ok=True)
    references = []
    for recipes in candidates:
        if reference := _measure_reference(sessions, partition, recipes):
            references.append(reference)
            if reference.relative_tolerance < 1:
                break
    if not references:
        log.info("%s has no reference, since no generated input is valid.", partition.onnx_name)
        return None
    tightest = min(references, key=lambda reference: reference.relative_tolerance)
    path.write_bytes(_ADAPTER.dump_json(tightest, by_alias=True))
    return path


def check_reference(path: Path, runner: Runner) -> ReferenceResult:
    """Run `runner` on the inputs of the reference at `path`, and return the worst output."""
    reference = _read_reference(path)
    partition = runner.partition
    samples = range(reference.sample_count)
    runs = [runner(generate_inputs(partition, reference.inputs, index)) for index in samples]
    results = []
    for spec in partition.outputs:
        if (expected := reference.outputs.get(spec.name)) is None:
            continue
        outputs = [run[spec.name] for run in runs]
        values = np.array(expected.values, float)
        if nms := next((nms for nms in partition.nms_outputs if nms.boxes == spec.name), None):
            error = median(_compute_box_errors(nms, runs, expected.shape, values))
        else:
            error = median(_compute_errors(outputs, expected.shape, values))
        if expected.is_finite and not all(np.isfinite(output).all() for output in outputs):
            error = inf
        relative = error / expected.variation, expected.tolerance / expected.variation
        results.append(ReferenceResult(spec.name, *relative, not arrays.is_floating(spec.dtype)))
    return max(results, key=lambda result: result.error / result.tolerance)


@progress.show_phase("Checking the engine against its reference")
def check_engine(onnx_path: Path, runner: Runner) -> ReferenceResult | None:
    """Check `runner` against the reference beside `onnx_path`. Return None if there is none."""
    partition = runner.partition
    if not (path := onnx_path.with_name(partition.reference_name)).exists():
        return None
    try:
        return check_reference(path, runner)
    except ShapeError:  # The stored shapes are outside the engine's profile.
        new_path = write_reference(onnx_path, replace(partition, name=f".{partition.name}"))
        return check_reference(new_path, runner) if new_path else None


def _read_reference(path: Path) -> Reference:
    try:
        stored = json.loads(path.read_bytes())
        check_format(path.name, stored["format"], FORMAT)
        return _ADAPTER.validate_python(stored)
    except (ValueError, LookupError, TypeError):
        raise LightningTRTError(f"{path.name} is damaged. Export the model again.") from None


def _measure_reference(
    sessions: Sequence[Any], partition: Partition, recipes: dict[str, InputRecipe]
) -> Reference | None:
    """Compute the reference for `recipes`, from `sessions` of the graph and of its noisy copy."""
    element_count = max(_STORED_ELEMENT_COUNT // len(partition.outputs), _MIN_STORED_ELEMENT_COUNT)
    # Of the outputs of an NMS, only the scores can be compared by position, since they are sorted.
    unordered = {name for nms in partition.nms_outputs for name in nms.names if name != nms.scores}
    exact_runs: list[_Outputs] = []
    noisy_runs: list[_Outputs] = []
    for sample_count in (_MIN_SAMPLE_COUNT, _MAX_SAMPLE_COUNT):
        for index in range(len(exact_runs), sample_count):
            inputs = encode_inputs(partition, generate_inputs(partition, recipes, index))
            try:
                exact_runs.append(onnxruntime.run_session(sessions[0], inputs))
                noisy_runs.append(onnxruntime.run_session(sessions[1], inputs))
            except Exception:  # The inputs are invalid, as an index may be. Other recipes may work.
                return None
        rank = -sample_count // _MIN_SAMPLE_COUNT  # The largest of 5 errors, or the third of 15.
        outputs = {
            nms.boxes: _create_box_reference(nms, exact_runs, noisy_runs, rank)
            for nms in partition.nms_outputs
        }
        needs_more_samples = False
        for name in (name for name in exact_runs[0] if name not in unordered):
            exact, noisy = ([run[name] for run in runs] for runs in (exact_runs, noisy_runs))
            if any(output.shape != exact[0].shape for output in (*exact, *noisy)):
                continue
            values = np.array([_sample_elements(output, element_count) for output in exact])
            errors = sorted(_compute_errors(noisy, exact[0].shape, values))
            if np.isfinite(values).any() and errors[-1] < inf:
                outputs[name] = _create_output_reference([*exact, *noisy], values, errors[rank])
                needs_more_samples |= errors[-1] > _MAX_ERROR_RATIO * errors[0]
        if not needs_more_samples:
            break
    return Reference(FORMAT, len(exact_runs), recipes, outputs) if outputs else None


def _create_output_reference(outputs: list[Array], stored: Array, noise: float) -> OutputReference:
    values = np.ma.masked_invalid(stored)
    variation = 1.0
    floor = 0.0
    if arrays.is_floating(outputs[0].dtype.name):
        variation = float(values.var(0).mean()) ** 0.5
        floor = _UNDERFLOW_TOLERANCE
        if variation < _UNDERFLOW_TOLERANCE:
            floor += _CONSTANT_TOLERANCE * float(np.square(values).mean()) ** 0.5
            variation = floor / REFERENCE.relative
    is_finite = all(np.isfinite(output).all() for output in outputs)
    tolerance = REFERENCE.compute_limit(variation, noise) + floor
    return OutputReference(outputs[0].shape, values.tolist(), is_finite, variation, tolerance)


def _create_box_reference(
    nms: NmsOutputs, exact: list[_Outputs], noisy: list[_Outputs], rank: int
) -> OutputReference:
    """Store the top boxes of each run's first image. The error of `rank` sets the tolerance."""
    values = np.array([nms.build_tables(run)[0, :_STORED_BOX_COUNT].ravel() for run in exact])
    shape = exact[0][nms.boxes].shape
    noise = sorted(_compute_box_errors(nms, noisy, shape, values))[rank]
    is_finite = all(np.isfinite(run[nms.boxes]).all() for run in (*exact, *noisy))
    tolerance = REFERENCE.compute_limit(noise=noise)
    return OutputReference(shape, values.tolist(), is_finite, 1.0, tolerance)


def _compute_box_errors(
    nms: NmsOutputs, runs: Sequence[_Outputs], shape: Shape, values: Array
) -> Iterator[float]:
    """Yield, for each run, the fraction of its reference boxes in `values` that are unmatched."""
    for run, expected in zip(runs, values, strict=False):
        if run[nms.boxes].shape != shape:
            yield inf
            continue
        table = nms.build_tables(run)[0]
        matches = matching.match_boxes(expected.reshape(-1, table.shape[1]), table)
        yield matching.summarize_matches([matches]).error


def _sample_elements(output: Array, count: int) -> Array:
    """Return all elements of `output`, or `count` at fixed random indices if it has more."""
    flat = output.ravel()
    if flat.size > count:  # The seed "kept" is part of the file format.
        flat = flat[(synthetic.generate_uniform("kept", (count,)) * flat.size).astype(np.int64)]
    return flat.astype(np.float64)


def _compute_errors(outputs: Sequence[Array], shape: Shape, values: Array) -> Iterator[float]:
    """Yield the error of each output against the finite elements of its reference in `values`."""
    for output, expected in zip(outputs, values, strict=True):
        if output.shape != shape:
            yield inf
            continue
        is_finite = np.isfinite(expected)
        actual = _sample_elements(output, len(expected))
        errors = compare_arrays(actual[is_finite], expected[is_finite])
        yield errors.rmse if arrays.is_floating(output.dtype.name) else errors.mismatch_fraction
