"""Quantize, export and verify an `nn.Module` without a Trainer."""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing
from difflib import get_close_matches
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from lightning_trt import arguments, progress
from lightning_trt.artifact import images
from lightning_trt.calibration.options import QuantizationOptions
from lightning_trt.calibration.ranks import Ranks
from lightning_trt.capture.calls import Call
from lightning_trt.capture.modules import Modules, get_module_device
from lightning_trt.capture.replica import Replica
from lightning_trt.capture.samples import SpacedSample
from lightning_trt.errors import LightningTRTError
from lightning_trt.export.detectors.families import find_sole_detector
from lightning_trt.messages import describe_exception
from lightning_trt.pipeline.calibration_loop import CalibrationSettings
from lightning_trt.pipeline.controller import Controller
from lightning_trt.pipeline.deployer import Deployer
from lightning_trt.pipeline.engine_run import EngineRun
from lightning_trt.pipeline.examples import bind_example
from lightning_trt.report import Origin, Report

_ORIGIN = Origin(lightning=False)
_TRAINING_OPTIONS = {"start", "freeze", "learn_scales"}
# This many evenly spaced calibration batches, and the last, also run on the engine to verify it.
_VERIFIED_BATCH_COUNT = 4


def quantize(
    model: nn.Module,
    batches: Iterable[Any],
    dirpath: str | os.PathLike,
    *,
    distillation_steps: int = 0,
    **options: Any,
) -> Report:
    """Calibrate `model`, export it to `dirpath`, verify the export, and return its report.

    A replica of the model runs in eval mode, on the model's device. If there is no GPU to
    run the engine on, the ONNX file is verified on ONNX Runtime.

    Args:
        model: The network, or with `module=` a module that calls it.
        batches: About 128 samples. A batch is a tensor, a tuple of `forward`'s arguments, or a
            dict of its keyword arguments. For a detector it may be a list of images.
        dirpath: The export directory, for `lightning_trt.load`.
        distillation_steps: As for `QATCallback.calibrate`. More `batches` then help.
        options: Arguments of `QATCallback` and `TRTExportCallback`, except those for training.

    Example::

        report = lightning_trt.quantize(net, [images for images, _ in loader], "export")
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"`model` is a {type(model).__name__}. Pass a `torch.nn.Module`.")
    if isinstance(batches, Tensor | Mapping | str) or not isinstance(batches, Iterable):
        raise TypeError(
            f"`batches` is a {type(batches).__name__}. Pass a list or a loader of batches, such "
            "as `[batch]` or `samples.split(16)`."
        )
    if (directory := arguments.parse_local_directory(dirpath)) is None:
        raise TypeError("`dirpath` is None. Pass the directory to export to.")
    target_paths = arguments.parse_strings(options.pop("module", None), "module")
    quantization_options, export_options = _split_options(options)
    quantization = QuantizationOptions(**quantization_options)
    quantization.check_distillation_steps(distillation_steps)
    settings = CalibrationSettings(quantization.calibration_batches, distillation_steps)
    controller = Controller(quantization)
    deployer = Deployer(**export_options)
    device_index = get_module_device(model).index or 0
    deployer.prepare_export(directory, device_index, controller.options, will_run=True)
    replica = Replica(Modules(model), "", precision="original")
    with ExitStack() as stack, torch.no_grad():
        stack.callback(controller.attach_model(replica.module, Ranks(), target_paths).detach_model)
        controller.start_calibration(settings)
        calls = _calibrate_replica(controller, replica, islice(batches, settings.total_batch_count))
        deployer.export_model(controller, _ORIGIN)
        engine_run = stack.enter_context(closing(EngineRun(deployer, controller)))
        for call in progress.track_items(calls, "Running the engine"):
            with replica.isolate_calls():
                call.run_module(replica.module, run_hooks=True)
        engine_run.finalize_run(_ORIGIN)
        report = engine_run.write_report({})
    assert report is not None
    return report


def _split_options(options: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the `options` of `QuantizationOptions`, and those of `Deployer`."""
    name_sets = [inspect.signature(cls).parameters for cls in (QuantizationOptions, Deployer)]
    valid_names = sorted({"module", "distillation_steps"}.union(*name_sets) - _TRAINING_OPTIONS)
    for name in options.keys() - valid_names:
        suggestions = get_close_matches(name, valid_names, n=1, cutoff=0.8) or valid_names
        raise TypeError(f"`quantize` has no option `{name}`. It accepts {suggestions}.")
    return [{name: options[name] for name in options if name in names} for names in name_sets]


@progress.show_phase("Calibrating")
def _calibrate_replica(
    controller: Controller, replica: Replica, batches: Iterable[Any]
) -> list[Call]:
    """Calibrate on `batches`, and return a sample of them as calls."""
    model = controller.modules.model
    is_detector = find_sole_detector(controller.modules, "") is not None
    sample = SpacedSample[Call](_VERIFIED_BATCH_COUNT)
    for index, batch in enumerate(batches):
        # A DataLoader collates the tuples of a dataset into lists.
        example = tuple(batch) if isinstance(batch, list) else batch
        example = (batch,) if is_detector and images.is_image_list(batch) else example
        call = bind_example(controller.modules, "", example, f"batches[{index}]")
        if not call.spans_devices:
            call = call.map_tensors(lambda tensor: tensor.to(get_module_device(model)))
        sample.add_item(call.map_tensors(Tensor.clone))
        controller.start_calibration_step(index)
        try:
            with replica.isolate_calls():
                call.map_tensors(Tensor.clone).run_module(model, run_hooks=True)
        except Exception as error:
            raise LightningTRTError(
                f"{type(model).__name__} fails on `batches[{index}]` ({describe_exception(error)})"
                ". A batch must contain only the arguments of `forward`: torch tensors of the "
                "dtypes it expects, with their batch dimension, and no labels."
            ) from error
        controller.finish_step()
    if not sample.items:
        raise ValueError("`batches` is empty. Pass about 128 samples.")
    controller.finish_calibration()
    return sample.items
