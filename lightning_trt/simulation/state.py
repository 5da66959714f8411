"""A plan with its quantizers, and their checkpoint format."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_trt.capture.modules import Modules, format_module_path
from lightning_trt.capture.operators import WEIGHTED_LAYOUTS
from lightning_trt.errors import LightningTRTError
from lightning_trt.planning.plan import Boundary, Plan, QuantizationPoint
from lightning_trt.quant.activations import ActivationQuantizer
from lightning_trt.quant.formats import FORMATS, Format
from lightning_trt.quant.observer import Observer
from lightning_trt.quant.weights import WeightQuantizer

# The checkpoint schema: each class's stored keys, as `key=field` where the two differ.
_STORED_KEYS: dict[type, str] = {
    QuantizationPoint: "name module kind index operand input_format weight_format why=reason "
    "range=group weight=weight_shape macs late=is_untraced hidden=is_hidden_in_training "
    "covered=uses_boundary exclusive=has_exclusive_weight repeated=is_repeated gains=call_scales "
    "merge_scopes",
    Boundary: "module argument range=group rectifies=fuses_relu",
    ActivationQuantizer: "scale smoothing=smoothing_scales shift by_token=is_per_token "
    "share=clip_ratio",
    WeightQuantizer: "moves=rounding_deltas chosen_for=weight_checksum bias=bias_correction",
}
_FIELD_BY_KEY = {
    cls: {entry.split("=")[0]: entry.split("=")[-1] for entry in entries.split()}
    for cls, entries in _STORED_KEYS.items()
}


class QuantizationState:
    """A plan and its quantizers. No part of it is stored on the model."""

    def __init__(self, plan: Plan, device: torch.device) -> None:
        self.device = device
        self.activation_quantizers: dict[str, ActivationQuantizer] = {}  # By group name.
        self.weight_quantizers: dict[str, WeightQuantizer] = {}  # By point name.
        self.set_plan(plan)

    def set_plan(self, plan: Plan, added: Mapping[str, ActivationQuantizer] | None = None) -> None:
        """Switch to `plan`, reusing the current quantizers and the `added` ones, by group name."""
        self.plan = plan
        by_group = self.activation_quantizers | dict(added or {})
        self.activation_quantizers = {
            p.group: by_group.get(p.group) or ActivationQuantizer(format, Observer(self.device))
            for p in plan.points
            if (format := p.input_format)
        }
        by_point = {(name, q.format): q for name, q in self.weight_quantizers.items()}
        self.weight_quantizers = {
            point.name: by_point.get((point.name, format))
            or WeightQuantizer(format, WEIGHTED_LAYOUTS[point.kind].output_axis)
            for point in plan.points
            if (format := point.weight_format)
        }

    def copy_with_plan(self, plan: Plan) -> QuantizationState:
        state = self.to(self.device)
        state.set_plan(plan)
        return state

    def get_input_quantizer(self, point: QuantizationPoint) -> ActivationQuantizer | None:
        return self.activation_quantizers[point.group] if point.input_format else None

    @property
    def active_points(self) -> list[QuantizationPoint]:
        """The points that run quantized. The others are float, or have no scale yet."""
        pairs = ((point, self.get_input_quantizer(point)) for point in self.plan.quantized_points)
        return [point for point, quantizer in pairs if not quantizer or quantizer.scale is not None]

    def clear_observers(self) -> None:
        for quantizer in self.activation_quantizers.values():
            quantizer.observer.clear_histogram()

    @torch.inference_mode(False)
    def to(self, device: torch.device, rename: Callable[[str], str] = str) -> QuantizationState:
        """Return a copy on `device`, with `rename` applied to all module paths."""

        def copy_quantizers(quantizers: dict[str, Any]) -> dict[str, Any]:
            return {rename(name): _copy_quantizer(q, device) for name, q in quantizers.items()}

        state = QuantizationState(Plan((), ()), device)
        state.plan = self.plan.rename_modules(rename)
        state.activation_quantizers = copy_quantizers(self.activation_quantizers)
        state.weight_quantizers = copy_quantizers(self.weight_quantizers)
        return state

    def to_dict(self, include_observers: bool = False) -> dict[str, Any]:
        """Return the state in types that `torch.load(weights_only=True)` reads."""
        activations = self.activation_quantizers.items()
        weights = self.weight_quantizers.items()
        return {
            "roots": self.plan.export_targets,
            "sites": list(map(_serialize_fields, self.plan.points)),
            "boundaries": list(map(_serialize_fields, self.plan.boundaries)),
            "activations": {name: _serialize_quantizer(q) for name, q in activations},
            "weights": {name: _serialize_quantizer(q) for name, q in weights},
            "observers": {key: q.observer.to_dict() for key, q in activations if include_observers},
        }

    @classmethod
    @torch.inference_mode(False)
    def from_dict(cls, stored: dict[str, Any]) -> QuantizationState:
        """Return the state that `to_dict` serialized, on the CPU."""
        points = [QuantizationPoint(**_parse_fields(QuantizationPoint, x)) for x in stored["sites"]]
        boundaries = tuple(Boundary(**_parse_fields(Boundary, x)) for x in stored["boundaries"])
        state = cls(Plan(tuple(stored["roots"]), tuple(points), boundaries), torch.device("cpu"))
        for name, quantizer in state.activation_quantizers.items():
            vars(quantizer).update(_parse_fields(ActivationQuantizer, stored["activations"][name]))
        for name, weight_quantizer in state.weight_quantizers.items():
            vars(weight_quantizer).update(_parse_fields(WeightQuantizer, stored["weights"][name]))
        for name, histogram in stored["observers"].items():
            state.activation_quantizers[name].observer.merge_dict(histogram)
        return state.to(state.device)

    def check_architecture(self, modules: Modules) -> None:
        """Raise unless the module paths and weight shapes of the plan match `modules`."""
        if mismatch := self._find_mismatch(modules):
            raise LightningTRTError(
                f"The ranges were made for another architecture than {type(modules.model).__name__}"
                f": {mismatch}. Use the model they were made for, or set new ones with "
                "`trainer.fit` or `QATCallback.calibrate`."
            )

    def _find_mismatch(self, modules: Modules) -> str | None:
        paths = (path for p in self.plan.points for path in (p.module, *p.merge_scopes))
        for path in (*self.plan.export_targets, *paths):
            if path not in modules:
                return f"the model has no module `{path}`"
        for point in self.plan.points:
            module = modules[point.module]
            weight = dict(module.named_parameters(recurse=False)).get("weight")
            # A subclass may pass any slice or transform of its weight to its operator.
            is_builtin = type(module).__module__.startswith("torch.nn.") and point.kind != "product"
            if not is_builtin or point.name != point.module or weight is None:
                continue
            if point.weight_shape and weight.shape[:2] != point.weight_shape[:2]:
                shapes = f"{tuple(weight.shape)}, not {point.weight_shape}"
                return f"{format_module_path(point.module)} has a weight of shape {shapes}"
        return None


def _serialize_fields(instance: Any) -> dict[str, Any]:
    values = {key: getattr(instance, field) for key, field in _FIELD_BY_KEY[type(instance)].items()}
    return {key: x.name if isinstance(x, Format) else x for key, x in values.items()}


def _serialize_quantizer(quantizer: ActivationQuantizer | WeightQuantizer) -> dict[str, Any]:
    fields = _serialize_fields(quantizer).items()
    tensors = {key: x.detach().to("cpu", copy=True) for key, x in fields if isinstance(x, Tensor)}
    return {key: x for key, x in fields if type(x) in (bool, float)} | tensors


def _parse_fields(cls: type, stored: dict[str, Any]) -> dict[str, Any]:
    formats = {key: x and FORMATS[x] for key, x in stored.items() if key.endswith("_format")}
    return {_FIELD_BY_KEY[cls][key]: x for key, x in (stored | formats).items()}


def _copy_quantizer(quantizer: Any, device: torch.device) -> Any:
    fields = vars(quantizer).items()
    changes: Any = {name: x.detach().to(device) for name, x in fields if isinstance(x, Tensor)}
    if isinstance(quantizer, ActivationQuantizer):
        changes["observer"] = quantizer.observer.to(device)
    return replace(quantizer, **changes)
