"""The ranges file: each point's amax and transforms as readable JSON, keyed by point name."""

from __future__ import annotations

import json
import math
import zlib
from base64 import b64encode
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
import torch
from pydantic import Field, FiniteFloat

from lightning_trt.capture.modules import Modules
from lightning_trt.capture.operators import WEIGHTED_LAYOUTS
from lightning_trt.errors import LightningTRTError, check_format
from lightning_trt.planning.plan import Plan, QuantizationPoint
from lightning_trt.quant.activations import ActivationQuantizer
from lightning_trt.quant.formats import FP8, INT4, INT8, SCHEMES, Scheme, Shape
from lightning_trt.quant.observer import Observer
from lightning_trt.simulation.state import QuantizationState

FORMAT = 2

_PositiveFloat = Annotated[float, Field(gt=0, lt=3e38, allow_inf_nan=False, strict=True)]


# These three models are the file's schema. A field's key is its alias, or else its name.
class _PointEntry(pydantic.BaseModel, extra="forbid"):
    format: Literal[tuple(SCHEMES)] | None = None  # type: ignore[valid-type]
    amax: _PositiveFloat | None = Field(None, alias="range")
    smoothing_scales: list[_PositiveFloat] | None = Field(None, alias="factors")
    shift: list[FiniteFloat] | None = None
    is_per_token: bool = Field(False, alias="by_token")
    call_scales: list[_PositiveFloat] = Field([], alias="gains")
    float_reason: str | None = Field(None, alias="float")

    @pydantic.model_validator(mode="before")
    @classmethod
    def _normalize_entry(cls, value: Any) -> Any:
        value = value if isinstance(value, dict) else {"range": value}
        is_weight_only = str(value.get("format")).endswith("-weights")
        if (value.get("range") is not None) + bool(value.get("float")) + is_weight_only != 1:
            raise ValueError('expected a positive number, {"range": number} or {"float": "reason"}')
        return value


class _RoundingEntry(pydantic.BaseModel, extra="forbid"):
    format: str
    checksum: tuple[float, float]
    # `WeightQuantizer.rounding_deltas`: one byte per weight, compressed by zlib.
    deltas: pydantic.Base64Bytes = Field(alias="moves")


class _FileContent(pydantic.BaseModel, extra="forbid"):
    format: int = Field(FORMAT, ge=1)
    points: dict[str, _PointEntry] = Field(min_length=1, alias="ranges")
    bias_corrections: dict[str, list[FiniteFloat]] = Field({}, alias="offsets")
    rounding: dict[str, _RoundingEntry] = {}


def serialize_ranges(state: QuantizationState) -> str:
    """Return the text of a ranges file, with one point per line."""
    active = set(state.active_points)
    entries = {
        point.name: _create_entry(point, state) if point in active else {"float": point.reason}
        for point in state.plan.points
        if point in active or not (point.is_quantized or point.is_untraced)
    }
    sections: dict[str, Any] = {"ranges": entries, "offsets": {}, "rounding": {}}
    for name, quantizer in state.weight_quantizers.items():
        deltas = quantizer.rounding_deltas
        if name in entries and quantizer.bias_correction is not None:
            sections["offsets"][name] = quantizer.bias_correction.tolist()
        if name in entries and deltas is not None and quantizer.weight_checksum is not None:
            sections["rounding"][name] = {
                "format": quantizer.format.name,
                "checksum": quantizer.weight_checksum.tolist(),
                "moves": b64encode(zlib.compress(deltas.numpy(force=True).tobytes(), 1)).decode(),
            }
    texts = (_format_section(key, section) for key, section in sections.items() if section)
    return "{\n" + ",\n".join([f'  "format": {FORMAT}', *texts]) + "\n}\n"


def _create_entry(point: QuantizationPoint, state: QuantizationState) -> Any:
    scheme_name = point.scheme.name if point.scheme else "int8"
    entry: dict[str, Any] = {"format": None if scheme_name == "int8" else scheme_name}
    if (quantizer := state.get_input_quantizer(point)) is not None:
        entry["range"] = float(quantizer.amax)
        entry |= {"by_token": quantizer.is_per_token, "gains": point.call_scales}
        vectors = {"factors": quantizer.smoothing_scales, "shift": quantizer.shift}
        entry |= {key: vector.tolist() for key, vector in vectors.items() if vector is not None}
    entry = {key: value for key, value in entry.items() if value}
    return entry["range"] if entry.keys() == {"range"} else entry


def _format_section(key: str, entries: dict[str, Any]) -> str:
    lines = ",\n".join(f"    {json.dumps(name)}: {json.dumps(x)}" for name, x in entries.items())
    return f'  "{key}": {{\n{lines}\n  }}'


class RangesFile:
    """The validated content of a ranges file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            data = json.loads(path.read_bytes(), object_pairs_hook=self._reject_duplicates)
        except (OSError, ValueError) as error:
            raise self._make_error(f"cannot be read as JSON: {error}. Check the file.") from None
        has_sections = isinstance(data, dict) and isinstance(data.get("ranges"), dict)
        if has_sections:
            check_format(f"The ranges file {path}", data.get("format"), FORMAT)
        try:
            self._content = _FileContent.model_validate(data if has_sections else {"ranges": data})
        except pydantic.ValidationError as error:
            detail = error.errors()[0]
            keys = detail["loc"][1:2] or detail["loc"][:has_sections] or ["the top level"]
            raise self._make_error(f"is invalid at {keys[0]}: {detail['msg']}.") from None
        # `serialize_ranges` omits the format of an INT8 layer. In a file without FP8, such as
        # another tool's, `formats` determines the format of an entry that has none.
        self._has_fp8 = any(entry.format == "fp8" for entry in self._content.points.values())
        self._layer_schemes = {
            name: SCHEMES[entry.format or "int8"]
            for name, entry in self._content.points.items()
            if entry.format or (self._has_fp8 and entry.amax and not _is_weightless_point(name))
        }

    def merge_schemes(self, from_formats: set[Scheme]) -> set[Scheme]:
        """Return the schemes that apply when this file is used together with `formats`."""
        return set(self._layer_schemes.values()) | (set() if self._has_fp8 else from_formats)

    def get_module_schemes(self, modules: Modules, targets: Sequence[str]) -> dict[str, Scheme]:
        """Return the schemes that the file determines, by module path. They override `formats`."""
        by_module = defaultdict(list)
        for name, scheme in self._layer_schemes.items():
            by_module[_resolve_name(name, targets, modules).partition(":")[0]].append(scheme)
        # A float layer is planned as INT8, since the file may have an amax for its add or pool.
        paths = modules.get_subtrees(*targets) if self._has_fp8 else ()
        schemes = {path: _select_module_scheme(by_module[path]) for path in by_module}
        return dict.fromkeys(paths, SCHEMES["int8"]) | schemes

    def count_matches(self, plan: Plan, modules: Modules) -> int:
        """Return the number of points of `plan` for which the file has an entry."""
        names = {_resolve_name(x, plan.export_targets, modules) for x in self._content.points}
        return sum(point.name in names for point in plan.points if not point.is_untraced)

    def check_names(self, state: QuantizationState, modules: Modules) -> None:
        point_names = dict.fromkeys(point.name for point in state.plan.points)
        content = self._content
        for name in (*content.points, *content.bias_corrections, *content.rounding):
            if _resolve_name(name, state.plan.export_targets, modules) not in point_names:
                matches = get_close_matches(name, point_names, 3, 0.4) or list(point_names)[:3]
                hint = f"Did you mean {matches}?"
                raise self._make_error(f"names {name!r}, which matches no layer. {hint}")

    def apply_ranges(self, state: QuantizationState, modules: Modules) -> None:
        """Load the file into a newly planned `state`. A point without an amax stays in float."""
        targets = state.plan.export_targets
        entries = self._content.points.items()
        self._apply_entries(state, {_resolve_name(key, targets, modules): x for key, x in entries})
        layers = {point.name: point for point in state.active_points if point.weight_shape}
        for name, values in self._content.bias_corrections.items():
            if layer := layers.get(_resolve_name(name, targets, modules)):
                correction = self._parse_bias_correction(layer, values).to(state.device)
                state.weight_quantizers[layer.name].bias_correction = correction
        for name, rounding in self._content.rounding.items():
            layer = layers.get(_resolve_name(name, targets, modules))
            quantizer = state.weight_quantizers[layer.name] if layer else None
            if layer and quantizer and quantizer.format.name == rounding.format:
                quantizer.rounding_deltas = self._parse_deltas(layer, rounding).to(state.device)
                quantizer.weight_checksum = torch.tensor(rounding.checksum, device=state.device)

    def _apply_entries(self, state: QuantizationState, entries: dict[str, _PointEntry]) -> None:
        missing_reason = f"{self.path.name} has no range for it"
        amax_by_group: dict[str, float] = defaultdict(float)
        changes: dict[str, dict[str, Any]] = defaultdict(dict)
        new_groups: dict[object, str] = {}
        reasons = {}
        new_quantizers = {}
        for point in state.plan.quantized_points:
            entry = entries.get(point.name)
            if entry and (entry.float_reason or (entry.amax is None and point.input_format)):
                reasons[point.name] = entry.float_reason or missing_reason
            if entry and entry.format == "int8-weights" and point.weight_format is INT4:
                changes[point.name]["weight_format"] = INT8  # Its module also has an INT4 layer.
            if entry is None or entry.amax is None or point.input_format is None:
                continue
            if entry.call_scales:
                changes[point.name]["call_scales"] = tuple(entry.call_scales)
            group = point.group
            if any(transform := (entry.smoothing_scales, entry.shift, entry.is_per_token)):
                group = new_groups.setdefault((group, repr(transform)), f"{point.name}:smoothed")
                new_quantizers[group] = self._create_quantizer(point, entry, state.device)
                changes[point.name]["group"] = group
            amax_by_group[group] = max(amax_by_group[group], entry.amax)
        for point in state.plan.quantized_points:
            if point.name not in entries and (point.has_weight or point.group not in amax_by_group):
                reasons[point.name] = missing_reason
        state.set_plan(state.plan.replace_points(changes).disable_points(reasons), new_quantizers)
        for group, quantizer in state.activation_quantizers.items():
            amax = torch.tensor(amax_by_group[group], device=state.device)
            quantizer.scale = quantizer.format.compute_scale(amax)

    def _create_quantizer(
        self, point: QuantizationPoint, entry: _PointEntry, device: torch.device
    ) -> ActivationQuantizer:
        assert point.input_format is not None
        quantizer = ActivationQuantizer(point.input_format, Observer(device))
        layout = WEIGHTED_LAYOUTS.get(point.kind)
        if entry.is_per_token and not (layout and layout.channel_axis == -1):
            raise self._make_error(f"sets `by_token` for {point.name!r}, not a linear layer.")
        if entry.smoothing_scales:
            self._check_channel_count(point, len(entry.smoothing_scales), "factors")
            quantizer.smoothing_scales = torch.tensor(entry.smoothing_scales, device=device)
        if entry.shift:
            self._check_channel_count(point, len(entry.shift), "shifts")
            quantizer.shift = torch.tensor(entry.shift, device=device)
        quantizer.is_per_token = entry.is_per_token
        return quantizer

    def _parse_bias_correction(self, point: QuantizationPoint, values: list[float]) -> torch.Tensor:
        axis = WEIGHTED_LAYOUTS[point.kind].output_axis
        # A transposed convolution has no `output_axis`; its output channels are on axis 1.
        if len(values) != (expected := point.weight_shape[1 if axis is None else axis]):
            raise self._make_error(
                f"has {len(values)} offsets for {point.name!r}, expected {expected}. Remove them."
            )
        return torch.tensor(values)

    def _parse_deltas(self, point: QuantizationPoint, rounding: _RoundingEntry) -> torch.Tensor:
        count = math.prod(point.weight_shape)
        try:
            deltas = zlib.decompressobj().decompress(rounding.deltas, count + 1)
        except zlib.error:
            deltas = b""
        if len(deltas) != count:
            raise self._make_error(
                f"has a rounding for {point.name!r} without {count} values. Remove it."
            )
        return torch.frombuffer(bytearray(deltas), dtype=torch.int8).view(point.weight_shape)

    def _check_channel_count(self, point: QuantizationPoint, count: int, label: str) -> None:
        shape = point.weight_shape
        axis = WEIGHTED_LAYOUTS[point.kind].output_axis if shape else None
        channel_count = 0 if axis is None else shape[1 - axis]
        is_grouped = point.kind == "conv" and channel_count and count % channel_count == 0
        if count != channel_count and not (is_grouped and shape[0] % (count // channel_count) == 0):
            raise self._make_error(
                f"has {count} {label} for {point.name!r}, expected one per input channel of its "
                f"weight {shape}. Remove them, or use the model that the file was made for."
            )

    def _reject_duplicates(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        keys = [key for key, _ in pairs]
        if len(set(keys)) < len(keys):
            raise self._make_error(f"has {max(keys, key=keys.count)!r} twice. Keep one.")
        return dict(pairs)

    def _make_error(self, message: str) -> LightningTRTError:
        return LightningTRTError(f"The ranges file {self.path} {message}")


class _Fp8WithInt8Fallback(Scheme):
    """The rule by which 0.2.0 chose between FP8 and INT8 for the layers of one module."""

    def select_for_layer(self, kind: str, shape: Shape, groups: int) -> tuple[Scheme | None, str]:
        use_int8 = FP8.explain_missing_kernel(kind, shape, groups) or max(shape[2:], default=1) > 5
        scheme = replace(SCHEMES["int8" if use_int8 else "fp8"], is_pinned=True)
        return scheme.select_for_layer(kind, shape, groups)


def _select_module_scheme(layer_schemes: Sequence[Scheme]) -> Scheme:
    """Return the scheme that gives each layer of one module the format that is stored for it."""
    if {scheme.input_format for scheme in layer_schemes} == {FP8, INT8}:
        return _Fp8WithInt8Fallback("fp8", FP8, FP8)
    return replace(max(layer_schemes, key=lambda s: s.fallback is not None), is_pinned=True)


def _is_weightless_point(name: str) -> bool:
    """Return whether `name` denotes an operand such as `block:add0.1`, and not a layer."""
    return "." in name.partition(":")[2]


def _resolve_name(name: str, targets: Sequence[str], modules: Modules) -> str:
    """Canonicalize the module path in `name`: any alias, relative to the model or to a target."""
    path, colon, suffix = name.partition(":")
    paths = [x for x in (path, *(f"{target}.{path}" for target in targets)) if x in modules]
    return modules.resolve_paths(paths[:1], "ranges")[0] + colon + suffix if paths else name
