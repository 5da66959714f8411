"""The deployed form of a detector's call: a padded batch as input, padded detections as output."""

from __future__ import annotations

import inspect
import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from lightning_trt.artifact import comparator, images, matching
from lightning_trt.artifact.images import CANVAS, COUNT, PIXELS, SIZES, ResizeOptions
from lightning_trt.artifact.shape_profile import ShapeProfile
from lightning_trt.artifact.trees import PRIMITIVE_TYPES
from lightning_trt.capture.calls import Call
from lightning_trt.capture.modules import Modules, has_hooks
from lightning_trt.capture.patching import Patches
from lightning_trt.capture.replica import open_replica
from lightning_trt.errors import LightningTRTError
from lightning_trt.export.detectors.canvas import Canvas, get_resizing
from lightning_trt.export.detectors.families import Family, find_sole_detector
from lightning_trt.export.fallback import reject_module

# By default, an image side may be this multiple of the resized maximum, within the next two limits.
_MAX_SIDE_FACTOR = 4
_MAX_SIDE_FLOOR_PIXELS = 2048
_MAX_SIDE_CAP_PIXELS = 4096
# TensorRT 10.3's limit on the number of elements in a tensor.
_MAX_ELEMENT_COUNT = 2**31 - 1
# Enough images to expose code that forwards only the first few.
_PROBE_IMAGE_COUNT = 257


@dataclass(frozen=True, eq=False, kw_only=True)
class DetectorCall(Call):
    """A call of a detector, or of a module that only forwards its images to one.

    Its only argument is a padded batch, and it runs the detector's fixed-shape implementation.
    """

    # Relative to the called module.
    detector_path: str
    family: Family = field(repr=False)
    resizing: ResizeOptions

    @property
    def batch(self) -> dict[str, Tensor]:
        return next(iter(self.arguments.values()))

    @cached_property
    def tensor_names(self) -> list[str]:
        (argument,) = self.arguments
        return [argument if key == PIXELS else f"{argument}_{key}" for key in self.batch]

    def run_module(self, module: nn.Module, run_hooks: bool = False) -> Any:
        detector = module.get_submodule(self.detector_path)
        with Patches() as patches:
            patches.add(module, lambda *_: self._run_detector(detector), innermost=True)
            return super().run_module(module, run_hooks)

    def compute_default_profile(self, observed: ShapeProfile | None = None) -> ShapeProfile:
        """Return the profile without `shapes=`. The engine resizes, so large images cost little."""
        batch_size, channel_count, *sides = self.batch[PIXELS].shape
        for name, shape in observed.max.items() if observed else ():
            if name.startswith(self.tensor_names[0]):
                sides += shape[-2:]
        side = max(int(_MAX_SIDE_FACTOR * self.resizing.max_size), _MAX_SIDE_FLOOR_PIXELS)
        side_limit = math.isqrt(_MAX_ELEMENT_COUNT // (batch_size * channel_count))
        side = max(min(side, _MAX_SIDE_CAP_PIXELS, side_limit), *sides)

        def get_shapes(side: int, cell_count: int) -> dict[str, tuple[int, ...]]:
            sizes = {PIXELS: (channel_count, side, side), SIZES: (4,), CANVAS: (cell_count,) * 2}
            keys = zip(self.tensor_names, self.batch, strict=True)
            return {name: (batch_size, *sizes[key]) for name, key in keys}

        max_shapes = get_shapes(side, self.resizing.count_cells(self.resizing.max_size))
        return ShapeProfile(get_shapes(1, 1), self.named_shapes, max_shapes)

    def add_canvas_shapes(self, requested: ShapeProfile) -> ShapeProfile:
        """Complete the `requested` image shapes with those of the internal canvas input."""
        pixels_name, *_, canvas_name = self.tensor_names
        if pixels_name not in requested.opt or CANVAS not in self.batch:
            return requested
        min_shape, opt_shape, max_shape = (bound[pixels_name] for bound in requested)
        profile = self.compute_default_profile()
        opt_size = self.resizing.compute_resized_size(*opt_shape[2:])
        canvas_bounds = (
            (min_shape[0], *profile.min[canvas_name][1:]),
            (opt_shape[0], *map(self.resizing.count_cells, opt_size)),
            (max_shape[0], *profile.max[canvas_name][1:]),
        )
        pairs = zip(canvas_bounds, requested, strict=True)
        return ShapeProfile(*({canvas_name: shape, **bound} for shape, bound in pairs))

    def verify_detections(self, modules: Modules, outputs: Collection[str]) -> None:
        """Raise if the user selected `outputs`, or if torchvision's code detects other boxes."""
        if outputs:
            raise LightningTRTError(
                f"A detector's engine returns all of {list(self.family.keys)}. Omit `outputs`."
            )
        sizes = self.batch[SIZES].tolist()
        with open_replica(modules, self) as replica:
            call = replica.prepare_call(self)
            actual = images.trim_detections(call.run_module(replica.module))
            unpadded = [x[:, :h, :w] for x, (h, w, *_) in zip(call.tensors[0], sizes, strict=True)]
            expected = replica.module.get_submodule(self.detector_path)(unpadded)
        match = matching.match_detections(actual, expected)
        tolerance = comparator.DETECTIONS.compute_limit(count=match.effective_row_count + 2)
        if match.error > tolerance:
            reject_module(
                self.path,
                "detects other boxes with fixed-shape post-processing than with torchvision's "
                f"(matching error {match.error:.3f}, tolerance {tolerance:.3f})",
            )

    def _run_detector(self, detector: Any) -> dict[str, Tensor]:
        canvas = Canvas.from_batch(detector.transform, self.batch)
        features = detector.backbone(canvas.pixels)
        features = {"0": features} if isinstance(features, Tensor) else features
        detections = self.family.detect(detector, canvas, features)
        detections = detections._replace(boxes=canvas.restore_boxes(detections.boxes))
        return {key: getattr(detections, key) for key in (*self.family.keys, COUNT)}


def pack_detector_call(modules: Modules, call: Call) -> DetectorCall | None:
    """Return the deployed form of `call`, or None unless it only runs a supported detector."""
    if isinstance(call, DetectorCall):
        return call
    names = [name for name, x in call.arguments.items() if images.is_image_list(x) and len(x)]
    if not names or (match := find_sole_detector(modules, call.path)) is None:
        return None
    detector, family = match
    module = modules[call.path]
    image_list = call.arguments[names[0]]
    # `load` takes only the images, so the defaults of `forward` must reach the detector too.
    variants = dict.fromkeys((call, _remove_optional_constants(module, call)))
    is_pass_through = (_is_pass_through(modules, detector, x, names[0]) for x in variants)
    if detector is not module and not all(is_pass_through):
        return None
    resizing = get_resizing(detector.transform)
    return DetectorCall(
        call.path,
        {names[0]: images.make_padded_batches(image_list, resizing, len(image_list))[0]},
        positional_count=0,
        source=call.source,
        batch_axes={},
        detector_path=next(path for path, child in module.named_modules() if child is detector),
        family=family,
        resizing=resizing,
    )


def _remove_optional_constants(module: nn.Module, call: Call) -> Call:
    parameters = inspect.signature(module.forward).parameters.values()
    optional = {x.name for x in parameters if x.default is not x.empty}
    names = optional & {name for name, x in call.arguments.items() if type(x) in PRIMITIVE_TYPES}
    arguments = {name: x for name, x in call.arguments.items() if name not in names}
    return replace(call, arguments=arguments, positional_count=0) if names else call


class _OpaqueValue:
    """A placeholder for an image or its detections. Code that inspects it raises."""

    def __bool__(self) -> bool:
        raise TypeError


def _is_pass_through(modules: Modules, detector: nn.Module, call: Call, argument: str) -> bool:
    """Whether `call` passes `argument` to `detector` and returns the result, reading neither."""
    inputs = [_OpaqueValue() for _ in range(_PROBE_IMAGE_COUNT)]
    outputs = [_OpaqueValue() for _ in inputs]
    received = []

    def fake_forward(forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        received.append(list(args[0] if args else kwargs["images"]))
        return list(outputs)

    with open_replica(modules, call) as replica:
        Patches().add(replica.get_copy(detector), fake_forward)
        try:
            result = replica.run_call(call.replace_constants({(argument,): list(inputs)}))
        except Exception:
            return False
    is_unchanged = received == [inputs] and type(result) is list and result == outputs
    return is_unchanged and not has_hooks(replica.module)
