"""Recognize the detectors with a fixed-shape implementation: those with torchvision's own logic."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from lightning_trt.capture.modules import Modules, has_hooks
from lightning_trt.capture.patching import strip_patches
from lightning_trt.export.detectors import one_stage, two_stage
from lightning_trt.export.detectors.canvas import Canvas
from lightning_trt.ops import Detections

_TRAINING_METHOD_PATTERN = re.compile(
    r"__(?!call).*|_load_.*|compute_loss|assign_targets_.*|select_training_samples|subsample"
    r"|add_gt_proposals|check_targets|torch_choice"
)


@dataclass(frozen=True)
class Family:
    # Maps the detector, its canvas and its backbone's features to detections on that canvas.
    detect: Callable[[Any, Canvas, dict[str, Tensor]], Detections]
    # The children whose code `detect` replaces, each with its allowed class names.
    replaced_children: Mapping[str, tuple[str, ...]]
    # The keys of a result, in torchvision's order.
    keys: tuple[str, ...] = ("boxes", "scores", "labels")
    is_supported: Callable[[Any], bool] = lambda detector: True


_TRANSFORM = {"transform": ("GeneralizedRCNNTransform",)}
_ANCHOR_CLASSES = ("AnchorGenerator", "DefaultBoxGenerator")
_ONE_STAGE_CHILDREN = _TRANSFORM | {"anchor_generator": _ANCHOR_CLASSES}
_RCNN_CHILDREN = _TRANSFORM | {
    "rpn": ("RegionProposalNetwork",),
    "rpn.anchor_generator": _ANCHOR_CLASSES,
    "roi_heads": ("RoIHeads",),
    "roi_heads.box_roi_pool": ("MultiScaleRoIAlign",),
}
_RCNN_KEYS = ("boxes", "labels", "scores")
_FAMILIES = {
    "RetinaNet": Family(one_stage.run_retinanet, _ONE_STAGE_CHILDREN),
    "FCOS": Family(one_stage.run_fcos, _ONE_STAGE_CHILDREN),
    "SSD": Family(one_stage.run_ssd, _ONE_STAGE_CHILDREN),
    "GeneralizedRCNN": Family(
        two_stage.run_faster_rcnn, _RCNN_CHILDREN, _RCNN_KEYS, two_stage.is_supported
    ),
}


def find_sole_detector(modules: Modules, path: str) -> tuple[nn.Module, Family] | None:
    """Return the only detector at or below `path`, if it has a fixed-shape implementation."""
    matches = [
        (module, cls.__name__)
        for module in modules.get_subtrees(path).values()
        for cls in _iterate_torchvision_bases(module)
        if cls.__name__ in _FAMILIES
    ]
    if len(matches) != 1:
        return None
    detector, class_name = matches[0]
    family = _FAMILIES[class_name]
    children = dict(detector.named_modules(remove_duplicate=False))
    for child_path, class_names in {"": (class_name,), **family.replaced_children}.items():
        if child_path not in children or not _is_unmodified(children[child_path], class_names):
            return None
    return (detector, family) if family.is_supported(detector) else None


def _is_unmodified(module: nn.Module, class_names: tuple[str, ...]) -> bool:
    """Whether in eval mode `module` runs only the code of one of these torchvision classes."""
    instance_attributes = strip_patches(vars(module))
    return not has_hooks(module) and any(
        all(
            name not in instance_attributes and _is_from_torchvision(getattr(type(module), name))
            for name, method in vars(cls).items()
            if inspect.isfunction(method) and not _TRAINING_METHOD_PATTERN.fullmatch(name)
        )
        for cls in _iterate_torchvision_bases(module)
        if cls.__name__ in class_names
    )


def _iterate_torchvision_bases(module: nn.Module) -> Iterator[type]:
    return filter(_is_from_torchvision, type(module).__mro__)


def _is_from_torchvision(member: Any) -> bool:
    # A wrapper copies the `__module__` of the wrapped function, but keeps its own globals.
    name = member.__globals__.get("__name__") if inspect.isfunction(member) else member.__module__
    return str(name).startswith("torchvision.")
