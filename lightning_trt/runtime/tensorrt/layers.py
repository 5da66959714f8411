"""Parse the layers of a compiled engine from TensorRT's inspector or its build log."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from lightning_trt.artifact.nodes import get_module_path

# TensorRT 10 names a dtype inside a sentence about the format. These take precedence over indices.
_DATA_TYPES = {
    "int8": "int8",
    "fp8": "fp8",
    **dict.fromkeys(("half", "fp16"), "float16"),
    **dict.fromkeys(("bf16", "bfloat16"), "bfloat16"),
    **dict.fromkeys(("float", "fp32"), "float32"),
}
_INDEX_TYPES = {name: name for name in ("int32", "int64", "uint8", "bool")}
_TENSOR_TYPES = _DATA_TYPES | _INDEX_TYPES | {"int4": "int4"}
_ELEMENT_BITS = {"int4": 4, "float16": 16, "bfloat16": 16, "float32": 32, "int32": 32, "int64": 64}
_ELEMENT_BITS |= dict.fromkeys(("int8", "uint8", "fp8", "bool"), 8)
# These layer types synchronize streams or alias memory, and launch no kernel.
_ZERO_TRAFFIC_TYPES = ("signal", "wait", "NoOp", "Constant")
_LOG_TENSOR = re.compile(r"Dimensions: \[(.*?)\].*?Datatype: ([^,}]*)")
_LOG_TYPE = re.compile(r"Datatype: ([^,}]*)")
_LOG_LINE = re.compile(
    r"^Name: (?P<name>.*?), LayerType: (?P<type>[^,]*), Inputs: (?P<inputs>.*?), "
    r"(?:Constants: (?P<constants>.*?), )?Outputs: (?P<outputs>.*)$",
    re.MULTILINE,
)

# A tensor's shape, in which -1 is a dynamic dimension, and its dtype. None if not reported.
_Tensor = tuple[Sequence[int] | None, str | None]


@dataclass(frozen=True)
class Layer:
    """One kernel of an engine, which may be several fused ONNX nodes."""

    name: str
    # TensorRT's name, such as "CaskConvolution", "correlation", "gemm", "kgen" or "Reformat".
    type: str
    # The dtype of the data that it reads, such as "int8" or "float16", or "int4-weights" for a
    # float kernel that unpacks its weights. None if it reads no data.
    precision: str | None
    nodes: tuple[str, ...]
    # The size of its input and output tensors, without constants. None if a dimension is dynamic,
    # as in the build log of a partition with dynamic shapes: `build.traffic` resolves those.
    traffic_bytes: int | None = None
    # The dtype of each output, such as "float32", or "unknown".
    output_types: tuple[str, ...] = ()

    @property
    def modules(self) -> tuple[str, ...]:
        """The paths of the user's modules that it computes."""
        return tuple(dict.fromkeys(map(get_module_path, self.nodes)))


def parse_inspector_json(text: str) -> tuple[Layer, ...]:
    return tuple(
        Layer(
            entry["Name"],
            entry.get("LayerType", ""),
            _infer_precision(_list_types(entry, "Inputs"), _list_types(entry, "Constants")),
            _parse_node_names(entry.get("Metadata", "")),
            *_describe_tensors(
                entry.get("LayerType", ""),
                *(_parse_inspector_tensors(entry.get(key, ())) for key in ("Inputs", "Outputs")),
            ),
        )
        # Strict JSON would reject the control characters that separate node names.
        for entry in json.loads(text, strict=False).get("Layers", ())
        if isinstance(entry, dict)
    )


def parse_build_log(message: str) -> tuple[Layer, ...]:
    """Parse the "Layers:" message of a verbose TensorRT-RTX build."""
    return tuple(
        Layer(
            line["name"],
            line["type"],
            _infer_precision(*(_LOG_TYPE.findall(line[k] or "") for k in ("inputs", "constants"))),
            _parse_node_names(line[0]),
            *_describe_tensors(
                line["type"], *(_parse_log_tensors(line[key]) for key in ("inputs", "outputs"))
            ),
        )
        for line in _LOG_LINE.finditer(message)
    )


def _parse_inspector_tensors(tensors: Iterable[dict[str, Any]]) -> list[_Tensor]:
    return [(tensor.get("Dimensions"), _parse_dtype(_get_type_text(tensor))) for tensor in tensors]


def _parse_log_tensors(text: str) -> list[_Tensor]:
    return [
        ([int(size) for size in shape.split(",") if size], _parse_dtype(dtype))
        for shape, dtype in _LOG_TENSOR.findall(text)
    ]


def _parse_dtype(text: str, dtypes: dict[str, str] = _TENSOR_TYPES) -> str | None:
    """Return the dtype for the first word of `text` that is a key of `dtypes`."""
    return next(filter(None, map(dtypes.get, re.findall(r"\w+", text.lower()))), None)


def _describe_tensors(
    layer_type: str, inputs: list[_Tensor], outputs: list[_Tensor]
) -> tuple[int | None, tuple[str, ...]]:
    """Return a layer's `traffic_bytes` and `output_types`."""
    traffic_bytes = 0 if layer_type in _ZERO_TRAFFIC_TYPES else _count_bytes(inputs + outputs)
    return traffic_bytes, tuple(dtype or "unknown" for _, dtype in outputs)


def _count_bytes(tensors: Iterable[_Tensor]) -> int | None:
    bit_count = 0
    for shape, dtype in tensors:
        if shape is None or dtype is None or any(size < 0 for size in shape):
            return None
        bit_count += math.prod(shape) * _ELEMENT_BITS[dtype]
    return bit_count // 8


def _get_type_text(tensor: dict[str, Any]) -> str:
    return tensor.get("Datatype") or tensor.get("Format/Datatype", "")


def _list_types(entry: dict[str, Any], key: str) -> list[str]:
    # While a shape is unknown, TensorRT 10 reports "N/A" for the tensors but not for the weights.
    return [*map(_get_type_text, entry.get(key, ())), entry.get("Weights", {}).get("Type", "")]


def _infer_precision(input_types: Iterable[str], constant_types: Iterable[str]) -> str | None:
    text = " ".join(input_types)
    dtype = _parse_dtype(text, _DATA_TYPES) or _parse_dtype(text, _INDEX_TYPES)
    constant_words = re.findall(r"\w+", " ".join(constant_types).lower())
    weight_dtype = next((name for name in ("int4", "int8") if name in constant_words), None)
    return f"{weight_dtype}-weights" if weight_dtype and dtype not in ("int8", "fp8") else dtype


def _parse_node_names(metadata: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(re.findall(r"\[ONNX Layer: (.*?)\](?=[\s\[]|$)", metadata)))
