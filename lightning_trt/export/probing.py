"""Convert calls to the inputs of a partition's graph, and results to its outputs."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import compress
from typing import Any

import numpy as np
from torch import Tensor

from lightning_trt.arguments import Shape
from lightning_trt.artifact import arrays, fixed_point, shapes
from lightning_trt.artifact.manifest import Partition
from lightning_trt.artifact.shape_profile import replace_size
from lightning_trt.capture.calls import Call
from lightning_trt.capture.structure import flatten_value
from lightning_trt.export.symbolic_shapes import BATCH_DIM

Arrays = Mapping[str, np.ndarray]


def supports_call(partition: Partition, call: Call) -> bool:
    """Whether the partition's graph is valid at the shapes of `call`, regardless of its profile."""
    return shapes.widen_profile(partition, call.named_shapes) is not None


def resize_batch(
    partition: Partition, input_shapes: Mapping[str, Shape], batch_size: int
) -> dict[str, Shape]:
    """Return the partition's `input_shapes` with their batch dimensions set to `batch_size`."""
    opt_batch_size = _get_batch_size(partition, partition.profile.opt)
    opt_sizes = shapes.get_dynamic_sizes(partition, partition.profile.opt)
    sizes = {dim: batch_size for dim in partition.batch_dims if opt_sizes[dim] == opt_batch_size}
    return shapes.replace_dynamic_sizes(partition, input_shapes, sizes)


def truncate_batch(partition: Partition, call: Call, batch_size: int) -> Call:
    """Return the first `batch_size` samples of `call`, or all if the graph rejects that size."""
    truncated = resize_batch(partition, call.named_shapes, batch_size)
    is_smaller = batch_size < (_get_batch_size(partition, call.named_shapes) or 0)
    if is_smaller and shapes.widen_profile(partition, truncated):
        return reshape_call(partition, call, truncated)
    return call


def reshape_call(partition: Partition, call: Call, input_shapes: Mapping[str, Shape]) -> Call:
    """Resize the partition's inputs in `call`. Other tensors follow the new batch size."""
    old_size = _get_batch_size(partition, call.named_shapes)
    new_size = _get_batch_size(partition, input_shapes)
    resized = {}
    for name, shape in call.named_shapes.items():
        axis = call.get_batch_axis(name)
        if new_size and axis is not None and shape[axis : axis + 1] == (old_size,):
            resized[name] = replace_size(shape, axis, new_size)
    return call.resize_inputs(resized | {x.name: input_shapes[x.name] for x in partition.inputs})


def _get_batch_size(partition: Partition, input_shapes: Mapping[str, Shape]) -> int | None:
    return shapes.get_dynamic_sizes(partition, input_shapes).get(BATCH_DIM)


def get_input_arrays(partition: Partition, call: Call) -> Arrays:
    """Return copies of the tensors of `call`, as the partition's ONNX file takes them."""
    tensors = call.named_tensors
    inputs = {
        spec.name: np.array(arrays.to_numpy(tensors[spec.name]), spec.dtype)
        for spec in partition.inputs
    }
    return fixed_point.encode_inputs(partition, inputs)


def select_exported_outputs(partition: Partition, result: Any) -> list[Tensor]:
    """Return the tensors in the module's `result` that are also outputs of `partition`."""
    tensors, structure = flatten_value(result)
    return list(compress(tensors, structure.iterate_tensor_mask(partition.result_structure)))
