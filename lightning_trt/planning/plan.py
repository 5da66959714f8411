"""A plan: a model's quantization points, their formats and their quantizer groups."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from lightning_trt.capture.operators import WEIGHTED_LAYOUTS
from lightning_trt.quant.formats import SCHEMES, Format, Scheme

# `Op.key`: the module path, the operator kind, and the index among that kind in the module.
OperatorKey = tuple[str, str | None, int]


@dataclass(frozen=True)
class QuantizationPoint:
    """One operand of the `index`-th operator of one `kind` in a module."""

    # The module path for its first layer; otherwise like `path:add0.1` (kind, index, operand).
    name: str
    module: str
    kind: str
    index: int
    operand: int
    # The formats of the operand and of the operator's weight. None is float.
    input_format: Format | None = None
    weight_format: Format | None = None
    # Why the point is not in the requested format, for display.
    reason: str = ""
    # The name of its quantizer group. All points of a group share one activation quantizer.
    group: str = ""
    # Empty if the operator has no weight or has not run.
    weight_shape: tuple[int, ...] = ()
    macs: int = 0
    # Whether it is a layer that did not run when the plan was made.
    is_untraced: bool = False
    # Whether a function mode would miss it in a training step, so that it needs a boundary there.
    is_hidden_in_training: bool = False
    # Whether boundaries have already quantized the operand.
    uses_boundary: bool = False
    # Whether only layers access its weight, which can then be rounded ahead of time.
    has_exclusive_weight: bool = False
    # Whether one call of an export target runs it several times, and each run's scale multiplier.
    is_repeated: bool = False
    call_scales: tuple[float, ...] = ()
    # For a layer that is merged with adapters: the paths of the modules that compute the sum.
    merge_scopes: tuple[str, ...] = ()

    @property
    def key(self) -> OperatorKey:
        return self.module, self.kind, self.index

    @property
    def has_weight(self) -> bool:
        return self.kind in WEIGHTED_LAYOUTS

    @property
    def is_quantized(self) -> bool:
        return self.input_format is not None or self.weight_format is not None

    @property
    def scheme(self) -> Scheme | None:
        """The scheme of a quantized layer, or None for any other point."""
        key = self.input_format, self.weight_format
        return next((s for s in SCHEMES.values() if (s.input_format, s.weight_format) == key), None)


@dataclass(frozen=True)
class Boundary:
    """A module's argument or output that is quantized once, for all the points that read it."""

    module: str
    # The index of the argument, or None for the output.
    argument: int | None
    group: str
    # Whether the module is a ReLU that is fused into the quantizer.
    fuses_relu: bool = False


@dataclass(frozen=True)
class Plan:
    """The quantization points inside the `export_targets`, in execution order."""

    export_targets: tuple[str, ...]
    points: tuple[QuantizationPoint, ...]
    boundaries: tuple[Boundary, ...] = ()

    @property
    def quantized_points(self) -> list[QuantizationPoint]:
        return [point for point in self.points if point.is_quantized]

    def rename_modules(self, rename: Callable[[str], str]) -> Plan:
        """Return a copy with `rename` applied to all module paths, point names and group names."""

        def rename_fields(item: Any, *fields: str) -> Any:
            return replace(item, **{field: rename(getattr(item, field)) for field in fields})

        renamed = (rename_fields(point, "name", "module", "group") for point in self.points)
        points = tuple(replace(p, merge_scopes=tuple(map(rename, p.merge_scopes))) for p in renamed)
        boundaries = tuple(rename_fields(item, "module", "group") for item in self.boundaries)
        return Plan(tuple(map(rename, self.export_targets)), points, boundaries)

    def disable_points(self, reasons: Mapping[str, str]) -> Plan:
        """Return a copy in which the points named in `reasons` are float."""
        formats = {"input_format": None, "weight_format": None}
        return self.replace_points({name: formats | {"reason": reasons[name]} for name in reasons})

    def replace_points(self, changes: Mapping[str, Mapping[str, Any]]) -> Plan:
        """Return a copy with `changes`, which maps point names to new field values.

        A boundary quantizes for a whole group, so the changed groups lose their boundaries.
        """
        groups = {point.group for point in self.points if point.name in changes}
        points = (
            replace(p, uses_boundary=False, **changes.get(p.name, {})) if p.group in groups else p
            for p in self.points
        )
        boundaries = (boundary for boundary in self.boundaries if boundary.group not in groups)
        return Plan(self.export_targets, tuple(points), tuple(boundaries))
