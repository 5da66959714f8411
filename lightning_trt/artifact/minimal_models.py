"""Minimal ONNX models, written in ONNX's text syntax, and the partitions that describe them."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from lightning_trt.artifact.manifest import Input, Output, Partition


def parse_model(text: str, opset: int = 20, **initializers: Any) -> onnx.ModelProto:
    """Parse `text`, which starts at the graph's signature, and add `initializers` to the model."""
    header = f'<ir_version: 10, opset_import: ["": {opset}]> minimal_model '
    proto = onnx.parser.parse_model(header + text)
    for name, value in initializers.items():
        proto.graph.initializer.append(ir.to_proto(ir.tensor(np.asarray(value), name=name)))
    return proto


def describe_partition(
    proto: onnx.ModelProto, name: str = "model", low: int = 1, high: int = 4, **fields: Any
) -> Partition:
    """Return the partition for `proto`, whose named dimensions span `low` to `high`."""
    results = [{"tensor": value.name} for value in proto.graph.output]
    partition = Partition(
        name,
        module="",
        arguments={value.name: {"tensor": value.name} for value in proto.graph.input},
        result=results[0] if len(results) == 1 else {"tuple": results},
        inputs=tuple(_describe_input(value, low, high) for value in proto.graph.input),
        outputs=tuple(Output(value.name, _get_dtype_name(value)) for value in proto.graph.output),
    )
    return replace(partition, **fields)


def save_model(
    directory: Path, proto: onnx.ModelProto, name: str = "model", **fields: Any
) -> tuple[Path, Partition]:
    """Write `proto` to `directory`, and return its path and its partition."""
    partition = describe_partition(proto, name, **fields)
    directory.mkdir(parents=True, exist_ok=True)
    onnx.save(proto, directory / partition.onnx_name)
    return directory / partition.onnx_name, partition


def _get_dtype_name(value: onnx.ValueInfoProto) -> str:
    return ir.DataType(value.type.tensor_type.elem_type).numpy().name


def _describe_input(value: onnx.ValueInfoProto, low: int, high: int) -> Input:
    dims = value.type.tensor_type.shape.dim
    sizes = (low, max(low, 2), high)
    min_shape, opt_shape, max_shape = (tuple(dim.dim_value or n for dim in dims) for n in sizes)
    names = tuple(dim.dim_param or None for dim in dims)
    return Input(value.name, _get_dtype_name(value), min_shape, opt_shape, max_shape, names)
