"""The log messages that summarize the export targets and their quantized and float layers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import compress

from lightning_trt.capture.modules import Modules, format_module_path, has_forward
from lightning_trt.capture.operators import UNCOUNTED, UNQUANTIZED_WORK_REASONS
from lightning_trt.messages import format_names
from lightning_trt.planning.plan import QuantizationPoint
from lightning_trt.simulation.state import QuantizationState

UNREACHED_REASON = "no training batch reached it"
FLOAT_TRAINING_MESSAGE = (
    "The estimated quantization error is too large to train this network, so its steps run in "
    "float until that error decreases. Validation, checkpoints and the export are always quantized."
)
_TRANSFORM_LABELS = "Smoothed", "Shifted", "Scaled by token"


def summarize_quantization(modules: Modules, state: QuantizationState) -> str:
    plan = state.plan
    # An untraced layer has run once its input has a format.
    active = [point for point in state.active_points if point.input_format or not point.is_untraced]
    layers = [p for p in plan.points if _is_layer(p) and (not p.is_untraced or p in active)]
    quantized = [point for point in active if point.has_weight]
    mac_fraction = sum(p.macs for p in quantized) / max(sum(p.macs for p in layers), 1)
    qualifier = "counted " if any(point.kind == UNCOUNTED for point in layers) else ""
    formats = " and ".join(dict.fromkeys(str(point.scheme) for point in quantized))
    targets = (
        f"{format_module_path(path)} ({type(modules[path]).__name__})"
        for path in plan.export_targets
    )
    lines = [f"Quantizing {', '.join(targets)}"]
    if "" not in plan.export_targets and has_forward(modules.model):
        lines.append(f"  {type(modules.model).__name__}'s own `forward` is not part of the export.")
    lines.append(
        f"  {formats}: {len(quantized)} of {len(layers)} layers ({mac_fraction:.1%} of "
        f"their {qualifier}multiply-accumulates) and {len(active) - len(quantized)} skips, "
        "gates and pools"
    )
    # The names of the points for each label and reason.
    groups: dict[tuple[str, str | None], list[str]] = defaultdict(list)
    for point in layers:
        if point.merge_scopes:
            groups["Merged with adapters", None].append(point.name)
    for point in quantized:
        if point.reason:
            groups[str(point.scheme), point.reason].append(point.name)
        if (quantizer := state.get_input_quantizer(point)) is not None:
            is_used = quantizer.smoothing_scales is not None, quantizer.shift is not None
            for label in compress(_TRANSFORM_LABELS, (*is_used, quantizer.is_per_token)):
                groups[label, None].append(point.name)
    for point in layers:
        if point not in quantized:
            reason = UNREACHED_REASON if point.is_quantized else point.reason
            groups["Float", reason].append(point.name)
    for point in plan.points:
        if not point.is_quantized and not _is_layer(point):
            groups["Float", point.reason.partition(":")[0]].append(point.name)
    for (label, cause), names in groups.items():
        lines.append(f"  {label}: {format_names(names)}" + ("" if cause is None else f" ({cause})"))
    return "\n".join(lines)


def _is_layer(point: QuantizationPoint) -> bool:
    return point.has_weight or point.kind in UNQUANTIZED_WORK_REASONS


def describe_export_targets(trained: Sequence[str] | None, evaluated: Sequence[str] | None) -> str:
    message = f"The export target is {format_names(map(format_module_path, evaluated or ()))}"
    if trained:
        message += f", and not {format_names(map(format_module_path, trained))}, which is trained"
    return f"{message}."
