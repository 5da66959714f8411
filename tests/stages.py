"""Skip the expensive stages of the export pipeline, except in the tests that enable them.

A test enables a stage with the marker of that name, and all of them with `full_pipeline`. Direct
calls of the patched functions, from a test or from the command line, are never skipped.
"""

import inspect
import sys
from contextlib import contextmanager
from functools import cache, wraps

from lightning_trt.build.backend import Build
from lightning_trt.build.cpu import CpuBackend
from lightning_trt.pipeline.deployer import Deployer
from lightning_trt.runtime import timing
from lightning_trt.verify import reference

STAGES = {
    "dry_run": "exports the float model after the first training step",
    "rtx_compile": "compiles each export of a CPU backend with TensorRT-RTX",
    "reference": "writes a reference file for each partition",
    "timing": "times engines for the full duration, instead of for three calls",
}
_PIPELINE_PACKAGES = ("lightning_trt.pipeline", "lightning_trt.callbacks")

_enabled_stages = set()


@contextmanager
def enable_stages(*names):
    """Run the stages in `names`, which are keys of `STAGES`, inside the context."""
    assert set(names) <= STAGES.keys(), f"{names} has a name that is not in {list(STAGES)}"
    added_stages = set(names) - _enabled_stages
    _enabled_stages.update(added_stages)
    try:
        yield
    finally:
        _enabled_stages.difference_update(added_stages)


@cache
def install_stage_patches():
    """Disable every stage for the rest of this process, except inside `enable_stages`."""
    measure_latency = timing.measure_latency
    _patch_stage("dry_run", Deployer, Deployer.try_export_once, lambda *_, **__: None)
    _patch_stage("rtx_compile", CpuBackend, CpuBackend.build, lambda *_, **__: Build())
    _patch_stage("reference", reference, reference.write_reference, lambda *_, **__: None)
    _patch_stage(
        "timing", timing, measure_latency, lambda runner, inputs: measure_latency(runner, inputs, 0)
    )


def _patch_stage(stage, owner, function, replacement):
    """Make the pipeline call `replacement` for `function` of `owner` while `stage` is disabled."""

    @wraps(function)
    def dispatch_call(*args, **kwargs):
        is_skipped = stage not in _enabled_stages and _is_called_by_pipeline()
        return (replacement if is_skipped else function)(*args, **kwargs)

    # A module that imported the function by name has its own reference to it.
    modules = [module for name, module in sys.modules.items() if name.startswith("lightning_trt.")]
    for namespace in (owner, *modules):
        if vars(namespace).get(function.__name__) is function:
            setattr(namespace, function.__name__, dispatch_call)


def _is_called_by_pipeline():
    frame = inspect.currentframe()
    while frame and not frame.f_globals.get("__name__", "").startswith(_PIPELINE_PACKAGES):
        frame = frame.f_back
    return frame is not None
