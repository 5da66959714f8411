"""Reject calls that might export, but whose engine would not compute what the module does."""

from __future__ import annotations

from typing import NoReturn

from lightning_trt.capture.dataflow import Dataflow
from lightning_trt.capture.modules import format_module_path
from lightning_trt.capture.tracer import is_random
from lightning_trt.errors import LightningTRTError

_GRADIENT_OPS = ("grad", "backward")


class NotExportableError(LightningTRTError):
    """A module cannot be one engine, though its children may. The message is the reason."""


def reject_module(path: str, reason: str) -> NoReturn:
    """Raise `NotExportableError` for the module at `path`, which is the subject of `reason`."""
    raise NotExportableError(f"{format_module_path(path)} {reason}")


def check_dataflow(flow: Dataflow, path: str) -> None:
    """Raise if the module at `path`, whose call has the dataflow `flow`, must run in PyTorch."""
    for op in flow.ops:
        if is_random(op) and not flow.find_downstream(*op.outputs)[1].isdisjoint(flow.root.outputs):
            reject_module(op.frame.path, f"draws random numbers with `{op.name}`")
        if op.name in _GRADIENT_OPS:
            reject_module(path, f"computes a gradient with `{op.name}`")
    if not flow.root.inputs or not flow.root.outputs:
        reject_module(path, f"has no tensor {'output' if flow.root.inputs else 'input'}")


def find_differentiated_modules(flow: Dataflow) -> list[str]:
    """Return the modules that the call backpropagates through, which an engine cannot do."""
    leaves = [value for op in flow.ops if op.name == "requires_grad" for value in op.outputs]
    paths = []
    for gradient in (op for op in flow.ops if op.name in _GRADIENT_OPS):
        downstream_ops = flow.find_downstream(*gradient.inputs, *leaves)[0]
        layer_numbers = {op.sequence_number for op in downstream_ops if op.macs}
        finished = (x for x in flow.root.walk_frames() if x.end <= gradient.sequence_number)
        paths += [x.path for x in finished if not layer_numbers.isdisjoint(range(x.start, x.end))]
    return paths
