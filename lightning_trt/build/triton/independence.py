"""Test whether an ONNX file computes each sample of a batch independently of the others.

Triton concatenates the requests of different clients, which is correct only for such a file. It is
run on generated inputs without quantization or FP16, which would hide a weak dependence:

1. The size of every tensor that depends on input values is proportional to the batch size. This
   finds reductions, slices and pairwise products over the batch, whatever the values are.
2. Replacing one sample changes no bit that belongs to another, in the outputs or in intermediate
   tensors. This finds a softmax, scan, sort or permutation along the batch.
3. A sample has the same outputs alone and in a batch. This finds uses of its index, or of the
   batch size.

The loop of `ops.nms` is the one exception. It runs until every image is finished, and further
iterations change its state but not its detections.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, product
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx_ir as ir

from lightning_trt import progress
from lightning_trt.arguments import Shape
from lightning_trt.artifact import arrays, nodes, synthetic
from lightning_trt.artifact.arrays import Array
from lightning_trt.artifact.comparator import BATCH_INVARIANCE, compare_arrays
from lightning_trt.artifact.fixed_point import encode_input
from lightning_trt.artifact.manifest import Input, Partition
from lightning_trt.artifact.synthetic import InputRecipe
from lightning_trt.build.triton.float_graph import remove_rounding
from lightning_trt.messages import describe_exception
from lightning_trt.runtime import onnxruntime

# Arrays by tensor name.
Tensors = dict[str, Array]

_SMALL_BATCH_SIZE = 3
# The large batch is the largest that Triton forms, within these limits.
_MAX_BATCH_SIZE = 64
_MAX_INPUT_ELEMENTS = 1 << 21
# The limit on the intermediate tensors that are compared. The smallest come first.
_MAX_COMPARED_ELEMENTS = 1 << 25
_NMS_OPERATORS = {"TopK", "GatherElements", "Min", "Max", "Div", "ArgMax"}


@progress.show_phase("Checking that the samples of a batch are independent")
def find_batching_obstacle(partition: Partition, onnx_path: Path, batch_size: int) -> str | None:
    """Return why requests must not share a batch, or None if all three tests pass.

    Axis 0 of every input and output of `partition` is the batch, of at most `batch_size`.
    """
    model = nodes.load_model(onnx_path)
    candidates = synthetic.list_recipe_candidates(model.graph, partition, {})
    with TemporaryDirectory(prefix="lightning-trt-") as directory:
        # ONNX Runtime's exception classes share no other base.
        try:
            probe = _Probe(model, Path(directory, "probe.onnx"))
        except Exception as error:
            return _describe_failure(error)
        failures = []
        for recipes, offset in product(candidates, (1, -1)):
            try:
                return _run_tests(probe, _SampleGenerator(partition, recipes, offset), batch_size)
            except Exception as error:  # These inputs are invalid, as with an index out of range.
                failures.append(error)
    return _describe_failure(failures[0])


def _describe_failure(error: Exception) -> str:
    return f"the independence of its samples could not be tested ({describe_exception(error)})"


@dataclass(frozen=True)
class _SampleGenerator:
    """Generates numbered samples of a partition's inputs."""

    partition: Partition
    recipes: Mapping[str, InputRecipe]
    # The value that a replacement adds to an input whose recipe is a constant.
    offset: int

    def generate_batch(self, indices: Sequence[int], replaced: int | None = None) -> Tensors:
        """Concatenate samples. The one whose index is `replaced` differs in every input."""
        return {
            spec.name: np.concatenate([self._make_sample(spec, i, i == replaced) for i in indices])
            for spec in self.partition.inputs
        }

    def _make_sample(self, spec: Input, index: int, is_replaced: bool) -> Array:
        recipe = self.recipes[spec.name]
        recipe = replace(recipe, shape=(1, *recipe.shape[1:]))
        sample = recipe.generate_array(spec, index)
        if is_replaced:
            original = sample
            sample = recipe.generate_array(spec, -1 - index)
            if np.array_equal(original, sample):  # A mask, a constant, or equal by chance.
                last = sample.flat[-1]
                other_bound = recipe.high if last == recipe.low else recipe.low
                sample.flat[-1] = last + self.offset if recipe.low == recipe.high else other_bound
        sample = encode_input(spec, sample)
        return sample.astype(np.float32) if spec.dtype in ("float16", "bfloat16") else sample


class _Probe:
    """Runs a graph without rounding, and returns its intermediate tensors or their shapes."""

    def __init__(self, model: ir.Model, path: Path) -> None:
        self._model = model
        self._path = path
        remove_rounding(model)
        self.output_names = [value.name or "" for value in model.graph.outputs]
        loops = list(filter(_is_nms_loop, model.graph))
        conditions = {value for loop in loops for value in _find_condition_scalars(loop)}
        activations = _find_dependents(model.graph, model.graph.inputs)
        # By name, in execution order.
        self.values = {value.name or "": value for value in activations if value not in conditions}
        # These may differ with the iteration count, and so are not compared bit by bit.
        states = [value for loop in loops for value in loop.outputs]
        self.names_after_nms = {v.name for v in (*states, *_find_dependents(model.graph, states))}
        self._shape_names = {name: f"{name}/probed_shape" for name in self.values}
        shapes = [ir.val(name, ir.DataType.INT64) for name in self._shape_names.values()]
        for value, shape in zip(self.values.values(), shapes, strict=True):
            value.producer().append(ir.node("Shape", [value], outputs=[shape]))  # type: ignore[union-attr]
        self._session = self._open_session(shapes)

    def run_with_shapes(self, inputs: Tensors) -> tuple[Tensors, dict[str, Shape]]:
        """Return the graph's outputs, and the shape of each activation."""
        results = onnxruntime.run_session(self._session, inputs)
        shapes = {name: tuple(results[key].tolist()) for name, key in self._shape_names.items()}
        return {name: results[name] for name in self.output_names}, shapes

    def run_with_values(self, names: Sequence[str], batches: list[Tensors]) -> Iterator[Tensors]:
        """Yield, for each batch, the graph's outputs and the activations in `names`."""
        session = self._open_session([self.values[name] for name in names])
        return (onnxruntime.run_session(session, inputs) for inputs in batches)

    def describe_tensor(self, name: str) -> str:
        node = self.values[name].producer() if name in self.values else None
        if node is None or name in self.output_names:
            return f"the output {name!r}"
        return f"the result of the node {nodes.format_node(node)!r}"

    def _open_session(self, extra_outputs: Sequence[ir.Value]) -> Any:
        outputs = self._model.graph.outputs
        outputs.extend([value for value in extra_outputs if not value.is_graph_output()])
        # A new name each time, since an open session may map the external data of the last.
        self._path = self._path.with_stem(f"{self._path.stem}_")
        try:
            ir.save(self._model, self._path, external_data=f"{self._path.name}.data")
        finally:
            while len(outputs) > len(self.output_names):
                outputs.pop()
        return onnxruntime.create_session(self._path)


def _is_nms_loop(node: ir.Node) -> bool:
    """Recognize the Loop of `ops.nms` by its state and operators, since files do not label it."""
    if node.op_type != "Loop":
        return False
    state_types = [value.dtype for value in node.outputs]
    operators = {inner.op_type for inner in node.attributes["body"].as_graph()}
    return state_types == [ir.DataType.FLOAT, ir.DataType.BOOL] and operators >= _NMS_OPERATORS


def _find_condition_scalars(loop: ir.Node) -> Iterator[ir.Value]:
    """Yield the chain of scalars whose only use is the initial condition of `loop`."""
    value = loop.inputs[1]
    while value is not None and value.shape == () and len(value.uses()) == 1:
        yield value
        producer = value.producer()
        value = nodes.get_operand(producer, 0) if producer is not None else None


def _find_dependents(graph: ir.Graph, sources: Sequence[ir.Value]) -> Iterator[ir.Value]:
    """Yield the tensors that depend on the values of `sources`, and not only on their shapes."""
    dependent: set[ir.Value | None] = {v for v in sources if not v.is_initializer()}
    for node in graph:
        operands = list(node.inputs[:1] if node.op_type == "CastLike" else node.inputs)
        for attribute in node.attributes.values():
            if attribute.type == ir.AttributeType.GRAPH:
                operands += [x for inner in attribute.as_graph().all_nodes() for x in inner.inputs]
        if node.op_type not in ("Shape", "Size") and not dependent.isdisjoint(operands):
            dependent.update(node.outputs)
            yield from (value for value in node.outputs if value.uses() or value.is_graph_output())


def _run_tests(probe: _Probe, generator: _SampleGenerator, max_batch_size: int) -> str | None:
    sample_elements = sum(array.size for array in generator.generate_batch([0]).values())
    size_limit = min(_MAX_BATCH_SIZE, _MAX_INPUT_ELEMENTS // max(sample_elements, 1))
    large_size = max(min(max_batch_size, size_limit), _SMALL_BATCH_SIZE)
    runs = {
        size: probe.run_with_shapes(generator.generate_batch(range(size)))
        for size in sorted({1, _SMALL_BATCH_SIZE, large_size})
    }
    shapes = {size: run[1] for size, run in runs.items()}
    for name in probe.values:
        if any(prod(shapes[size][name]) != size * prod(shapes[1][name]) for size in shapes):
            return f"the size of {probe.describe_tensor(name)} is not proportional to the batch"
    for name, array in runs[large_size][0].items():
        if np.isnan(array).any():  # It would hide any change.
            raise ValueError(f"the output {name!r} has NaN for generated inputs")
    mixed = _find_mixed_tensor(probe, generator, shapes[1], shapes[_SMALL_BATCH_SIZE])
    if mixed is not None:
        return f"it mixes the samples of a batch in {probe.describe_tensor(mixed)}"
    for index in (0, 1, large_size - 1):
        single, _ = probe.run_with_shapes(generator.generate_batch([index])) if index else runs[1]
        for name, expected in single.items():
            if not _is_close(runs[large_size][0][name][index : index + 1], expected):
                return f"{probe.describe_tensor(name)} differs for a sample alone and in a batch"
    return None


def _find_mixed_tensor(
    probe: _Probe, generator: _SampleGenerator, single: dict[str, Shape], batched: dict[str, Shape]
) -> str | None:
    """Return a tensor in which one sample affects another, given `single` and `batched` shapes."""
    counts = {name: prod(batched[name]) for name in batched if name not in probe.names_after_nms}
    names = sorted(counts, key=counts.__getitem__)
    totals = accumulate(counts[name] for name in names)
    compared = names[: sum(total <= _MAX_COMPARED_ELEMENTS for total in totals)]
    indices = range(_SMALL_BATCH_SIZE)
    batches = [generator.generate_batch(indices, replaced) for replaced in (None, *indices)]
    runs = probe.run_with_values(compared, batches)
    baseline = next(runs)
    # The elements that the replacement of an earlier sample changed.
    affected = {name: np.zeros(array.shape, bool) for name, array in baseline.items()}
    for index, results in enumerate(runs):
        for name in (name for name in probe.values if name in results):
            before = baseline[name]
            after = results[name]
            if before.shape != after.shape:
                return name
            changed = (before != after) & ~(np.isnan(before) & np.isnan(after))
            # Where the batch is merged with another axis, only an overlap shows mixing.
            if (changed & affected[name]).any():
                return name
            affected[name] |= changed
            for axis, sizes in enumerate(zip(single[name], batched[name], strict=False)):
                if sizes == (1, _SMALL_BATCH_SIZE) and np.delete(changed, index, axis).any():
                    return name
    return None


def _is_close(actual: Array, expected: Array) -> bool:
    errors = compare_arrays(actual, expected)
    if not arrays.is_floating(expected.dtype.name):
        return errors.mismatch_fraction == 0
    abs_max = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return errors.max_error <= BATCH_INVARIANCE.compute_limit(float(abs_max))
