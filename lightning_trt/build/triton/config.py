"""Generate a partition's `config.pbtxt`, and list the constraints that it cannot express."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from google.protobuf.text_encoding import CEscape

from lightning_trt.artifact import fixed_point, nodes
from lightning_trt.artifact.condition_text import format_conditions
from lightning_trt.artifact.manifest import Input, Partition
from lightning_trt.build.triton.independence import find_batching_obstacle
from lightning_trt.errors import LightningTRTError

# The size of a fixed dimension, the name of a dynamic one, or None for an unnamed one.
Dims = Sequence[int | str | None]

_TRITON_TYPES = {"float16": "FP16", "bfloat16": "BF16", "float32": "FP32", "float64": "FP64"}
_TRITON_TYPES |= {t: t.upper() for t in ("bool", "uint8", "int8", "int16", "int32", "int64")}
# In Triton, level 2 disables ONNX Runtime's optimizer, which changes the results of Q/DQ graphs.
_DISABLE_OPTIMIZATION = "optimization { graph { level: 2 } }"


def render_config(
    name: str, partition: Partition, onnx_path: Path, use_engine: bool
) -> tuple[str, str | None]:
    """Return the configuration of the model `name`, which runs the engine or the ONNX file.

    The second result says why batching is disabled, if a batch axis or mixing is the cause.
    """
    inputs = {
        spec.name: [dim or size for dim, size in zip(spec.dims, spec.opt, strict=True)]
        for spec in partition.inputs
    }
    outputs = _read_output_dims(partition, onnx_path)
    batch_size = _compute_max_batch_size(partition, [*inputs.values(), *outputs.values()])
    obstacle = find_batching_obstacle(partition, onnx_path, batch_size) if batch_size > 1 else None
    if moved := next((spec for spec in partition.inputs if spec.batch_axis), None):
        obstacle = f"the batch of its input {moved.name!r} is on axis {moved.batch_axis}, not 0"
    if obstacle is not None:
        # Omitting `dynamic_batching` is not enough: Triton's backends add it for any batch over 1.
        batch_size = 0
    platform = "tensorrt_plan" if use_engine else "onnxruntime_onnx"
    lines = [f"name: {_format_string(name)}", f'platform: "{platform}"']
    lines.append(f"max_batch_size: {batch_size}")
    sections = ("input", partition.inputs, inputs), ("output", partition.outputs, outputs)
    for section, specs, dims in sections:
        for spec in specs:
            subject = f"The {section} {spec.name!r} of {partition.onnx_name}"
            dtype = "float32" if use_engine and spec.dtype == "float64" else spec.dtype
            if isinstance(spec, Input) and spec.fixed_point_unit:
                dtype = "int64"
            if dtype not in _TRITON_TYPES:
                raise LightningTRTError(f"{subject} is {dtype}, which Triton lacks. Convert it.")
            if use_engine and not dims[spec.name]:
                raise LightningTRTError(
                    f"{subject} is a scalar, which Triton's TensorRT backend does not support. "
                    "Add a dimension to it in `forward`, or export without it."
                )
            sizes = [n if isinstance(n, int) else -1 for n in dims[spec.name][bool(batch_size) :]]
            fields = f"name: {_format_string(spec.name)} data_type: TYPE_{_TRITON_TYPES[dtype]}"
            # Triton needs a dimension in addition to the batch.
            reshape = " reshape { shape: [] }" if batch_size and not sizes else ""
            lines.append(f"{section} {{ {fields} dims: {sizes or [1]}{reshape} }}")
    if batch_size > 1:
        lines.append("dynamic_batching {}")
    if not use_engine:
        lines.append(_DISABLE_OPTIMIZATION)
    return "\n".join(lines) + "\n", obstacle


def iterate_unenforced_constraints(partition: Partition, use_engine: bool) -> Iterator[str]:
    """Yield the input constraints that `load` checks and Triton does not."""
    axes_by_dim = defaultdict(list)
    for spec in partition.inputs:
        for axis, dim in enumerate(spec.dims):
            axes_by_dim[dim].append(f"{spec.name}[{axis}]")
        if not use_engine and any(spec.dims):  # An engine rejects shapes outside its profile.
            yield f"{spec.name} has a shape within {spec.profile_text}"
        if unit := spec.fixed_point_unit:
            limit = fixed_point.get_limit(spec)
            yield f"{spec.name} is sent as round(value / {unit}), for values within ±{limit:.3g}"
        if spec.rejects:
            yield f"{spec.name} holds no {' or '.join(spec.rejects)}"
        if any(use.input == spec.name for use in partition.indices):
            yield f"{spec.name} holds no index that is out of range"
    for dim, axes in axes_by_dim.items():
        if dim is not None and len(axes) > 1:
            yield f"{' and '.join(axes)} have one size"
    yield from format_conditions(partition.conditions, partition.inputs)


def _read_output_dims(partition: Partition, onnx_path: Path) -> Mapping[str, Dims]:
    shapes = {value.name: value.shape for value in nodes.load_model(onnx_path).graph.outputs}
    dims = {}
    for spec in partition.outputs:
        if (shape := shapes.get(spec.name)) is None:
            raise LightningTRTError(
                f"{partition.onnx_name} has no shape for its output {spec.name!r}. Export it again."
            )
        dims[spec.name] = [dim if isinstance(dim, int) else dim.value for dim in shape]
    return dims


def _compute_max_batch_size(partition: Partition, tensors: Sequence[Dims]) -> int:
    """Return how many samples Triton may batch, or 0 if it must run each request separately."""
    first = partition.inputs[0] if partition.inputs else None
    if first is None or (batch_dim := first.batch_dim) is None or first.min[0] > 1:
        return 0
    is_leading = all(d and d[0] == batch_dim and batch_dim not in d[1:] for d in tensors)
    is_free = batch_dim not in re.findall(r"\w+", " ".join(partition.conditions))
    return min(spec.max[0] for spec in partition.inputs) if is_leading and is_free else 0


def _format_string(text: str) -> str:
    return f'"{CEscape(text.encode(), as_utf8=False)}"'
