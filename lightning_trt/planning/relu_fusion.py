"""Find the ReLUs that can be fused into the following quantizer, which also clamps."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise

from torch import nn

from lightning_trt.capture.dataflow import Dataflow
from lightning_trt.capture.modules import Modules, has_hooks
from lightning_trt.capture.patching import uses_forward_of

_CLAMP_MAX_BY_TYPE = {nn.ReLU: math.inf, nn.ReLU6: 6.0}
# These modules return a new tensor and keep no reference to it.
_PRODUCER_TYPES = (
    *(nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm, nn.GroupNorm),
)


def get_clamp_max(module: nn.Module) -> float | None:
    """Return the upper bound of an unmodified ReLU or ReLU6, or None for any other module."""
    return _CLAMP_MAX_BY_TYPE.get(type(module)) if uses_forward_of(module, type(module)) else None


def find_fusible_relus(modules: Modules, flows: Sequence[Dataflow]) -> set[str]:
    """Return the paths of the ReLUs whose input, in every call, no other code can access.

    The quantizer saves that input and leaves it unchanged, which an in-place ReLU does not.
    """
    frames = [frame for flow in flows for frame in flow.root.walk_frames()]
    hooked_values = {value for f in frames if has_hooks(modules[f.path]) for value in f.outputs}
    sole_readers = {
        frame
        for parent in frames
        if uses_forward_of(modules[parent.path], nn.Sequential)
        for producer, frame in pairwise(parent.children)
        if uses_forward_of(modules[producer.path], *_PRODUCER_TYPES)
        and hooked_values.isdisjoint([producer.result, frame.result])
    }
    paths = {frame.path for frame in sole_readers if get_clamp_max(modules[frame.path]) is not None}
    return paths - {frame.path for frame in frames if frame not in sole_readers}
