"""The user's quantization options."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from lightning_trt import arguments
from lightning_trt.capture.modules import Modules
from lightning_trt.quant.amax import CALIBRATION_METHODS
from lightning_trt.quant.formats import FP8, INT8, SCHEMES, Scheme
from lightning_trt.simulation.ranges_file import RangesFile

_INT8_NOT_NAMED_REASON = "it would be INT8, which `formats` does not name next to FP8"
# The keys of `settings`, which reports and loggers store.
_KEYS = "formats exclude start calibration_batches freeze calibration sensitivity learn_scales"


class QuantizationOptions:
    """The validated arguments of `QATCallback`, which documents them."""

    def __init__(
        self,
        exclude: str | list[str] | None = None,
        start: float = 0,
        calibration_batches: int | None = None,
        freeze: float = 1.0,
        calibration: str = "auto",
        sensitivity: bool = True,
        learn_scales: bool = False,
        ranges: str | os.PathLike | None = None,
        formats: str | Mapping[str, str] = "int8",
    ) -> None:
        self.formats = arguments.parse_pattern_choices(formats, SCHEMES, "formats")
        self.exclude = arguments.parse_strings(exclude, "exclude")
        self.start = arguments.check_schedule_point(start, "start", end_allowed=False)
        self.calibration_batches = arguments.check_positive_count(
            calibration_batches, "calibration_batches"
        )
        self.freeze = arguments.check_schedule_point(freeze, "freeze", end_allowed=True)
        if type(start) is type(freeze) and freeze < start:
            raise ValueError(f"`freeze` ({freeze}) is before `start` ({start}). Increase `freeze`.")
        self.calibration = arguments.check_choice(calibration, CALIBRATION_METHODS, "calibration")
        self.sensitivity = sensitivity
        self.learn_scales = learn_scales and ranges is None
        self.ranges = None if ranges is None else RangesFile(arguments.expand_path(ranges))

    @property
    def settings(self) -> dict[str, Any]:
        """The arguments as primitive types, by their documented names and without paths."""
        settings = {key: _to_primitive(getattr(self, key)) for key in _KEYS.split()}
        return settings | {"ranges": self.ranges is not None}

    def check_distillation_steps(self, step_count: int) -> None:
        if type(step_count) is not int or step_count < 0:
            raise ValueError(f"`distillation_steps` is {step_count!r}. Pass a positive int, or 0.")
        if step_count and self.ranges is not None:
            raise ValueError(
                "`distillation_steps` would change the ranges, which `ranges` fixes. Omit one."
            )

    def get_requested_schemes(self) -> set[Scheme]:
        """Return the schemes that `formats` and the `ranges` file name."""
        from_formats = {SCHEMES[name] for name in self.formats.values()}
        return self.ranges.merge_schemes(from_formats) if self.ranges else from_formats

    def get_module_schemes(self, modules: Modules, targets: Sequence[str]) -> dict[str, Scheme]:
        """Resolve `formats` by module path. Later patterns take precedence; the default is INT8.

        Combining INT8 with FP8 needs SM 10.0. So unless both are named, a layer that would get INT8
        by default or as a fallback stays in float.
        """
        schemes = dict.fromkeys(modules.get_subtrees(*targets), SCHEMES["int8"])
        for pattern, name in self.formats.items():
            paths = modules.match_patterns([pattern], targets, "formats")
            schemes |= dict.fromkeys(paths, SCHEMES[name])
        requested_formats = {scheme.weight_format for scheme in self.get_requested_schemes()}
        if FP8 not in requested_formats or INT8 in requested_formats:
            return schemes
        return {path: s.disable_format(INT8, _INT8_NOT_NAMED_REASON) for path, s in schemes.items()}


def _to_primitive(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _to_primitive(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_to_primitive, value))
    return value if isinstance(value, int | float | None) else str(value)
