"""Change the shape profiles of an export, and check that its graphs run at the new bounds."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from math import prod
from pathlib import Path

import numpy as np

from lightning_trt.arguments import Shape, ShapesArgument
from lightning_trt.artifact import shapes
from lightning_trt.artifact.manifest import Manifest, Partition
from lightning_trt.artifact.shape_profile import ShapeProfile, Shapes
from lightning_trt.build.backend import Backend
from lightning_trt.build.selection import select_backend
from lightning_trt.errors import LightningTRTError
from lightning_trt.messages import describe_exception, log
from lightning_trt.runtime.runner import Runner

_MAX_TENSOR_ELEMENTS = 2**31 - 1  # TensorRT's limit.
# Of all inputs together. A larger trial run could take minutes, or all of the host's memory.
_MAX_TRIAL_ELEMENTS = 2**24


def apply_shape_profiles(manifest: Manifest, requested: ShapesArgument) -> Manifest:
    """Return `manifest` with the `requested` profiles, whose keys are as in `shapes=`.

    If several partitions have an input, those that cannot support its new profile keep the old one.
    """
    has_one_module = len({partition.module for partition in manifest.partitions}) == 1
    valid_keys: set[str] = set()
    partitions = []
    # For each key that no partition has accepted yet, the first error.
    errors = dict.fromkeys(requested, "")
    for partition in manifest.partitions:
        prefix = "" if has_one_module else f"{partition.module}:"
        names = {prefix + spec.name: spec.name for spec in partition.inputs}
        valid_keys |= names.keys()
        keys = [key for key in requested if key in names]
        profile = ShapeProfile.from_inputs({names[key]: requested[key] for key in keys})
        try:
            partitions.append(_apply_profile(partition, profile))
        except LightningTRTError as error:
            partitions.append(partition)
            errors |= {key: str(error) for key in keys if errors.get(key) == ""}
        else:
            errors = {key: message for key, message in errors.items() if key not in keys}
    for key, message in errors.items():
        default = f"`--shapes` names {key!r}, but the inputs are {sorted(valid_keys)}."
        raise LightningTRTError(message or default)
    return replace(manifest, partitions=tuple(partitions))


def check_profile_bounds(onnx_path: Path, old: Partition, new: Partition, backend: Backend) -> None:
    """Raise if the graph fails at a bound of the `new` profile, as with a short position table.

    It runs on ONNX Runtime if possible, since other backends read zeros past the end of a table.
    """
    if not (bounds := [bound for bound in _list_bounds(new) if not old.supports_shapes(bound)]):
        return
    union = old.replace_profile(old.profile | new.profile)
    name = new.onnx_name
    if (runner := _open_cpu_runner(onnx_path, union, backend)) is None:
        log.warning("%s is not run at its new profile bounds: ONNX Runtime cannot load it.", name)
        return
    for bound in bounds:
        if sum(map(prod, bound.values())) > _MAX_TRIAL_ELEMENTS:
            log.warning("%s is not run at %s, which is too large for a trial.", name, bound)
            continue
        # Ones are valid masks and lengths, and zeros valid indices. Only a new failure counts.
        for fill_value in (1, 0):
            cause = _find_failure(runner, bound, fill_value)
            if cause and not _find_failure(runner, old.profile.opt, fill_value):
                raise LightningTRTError(
                    f"{name} fails at the shapes {bound}, so the directory is unchanged. Pass "
                    "`--shapes` that fit the model's tables, for every input that must grow. "
                    f"{cause}"
                )


def _apply_profile(partition: Partition, requested: ShapeProfile) -> Partition:
    for spec in (spec for spec in partition.inputs if spec.name in requested.opt):
        min_shape, _, max_shape = (bound[spec.name] for bound in requested)
        if len(max_shape) != len(spec.dims):
            raise LightningTRTError(
                f"`--shapes` gives {spec.name!r} {len(max_shape)} dimensions, but it takes "
                f"{spec.profile_text}. Specify all of them, including the batch."
            )
        if any(new == 0 < old for new, old in zip(min_shape, spec.min, strict=True)):
            raise LightningTRTError(
                f"`--shapes` gives {spec.name!r} a dimension of size 0, but it was verified only "
                f"for {spec.profile_text}. Export the model again with that profile in `shapes=`."
            )
        if prod(max_shape) > _MAX_TENSOR_ELEMENTS:
            raise LightningTRTError(
                f"`--shapes` gives {spec.name!r} up to {prod(max_shape)} elements, and TensorRT's "
                f"limit is {_MAX_TENSOR_ELEMENTS}. Reduce the maximum shape."
            )
    return shapes.apply_requested_profile(partition, requested) if requested else partition


def _list_bounds(partition: Partition) -> list[dict[str, Shape]]:
    """Return the minimum shapes, those with the maximum batch, and those with the maximum rest."""
    min_shapes, _, max_shapes = partition.profile
    max_sizes = shapes.get_dynamic_sizes(partition, max_shapes)
    batch_dims = partition.batch_dims
    bounds: list[dict[str, Shape]] = []
    for maximized_dims in (set(), batch_dims, max_sizes.keys() - batch_dims):
        sizes = {dim: size for dim, size in max_sizes.items() if dim in maximized_dims}
        target = shapes.replace_dynamic_sizes(partition, min_shapes, sizes)
        if (bound := shapes.find_nearest_accepted(partition, target)) not in bounds:
            bounds.append(bound)
    return bounds


def _open_cpu_runner(onnx_path: Path, partition: Partition, backend: Backend) -> Runner | None:
    for name in dict.fromkeys(["onnxruntime", *([] if backend.on_gpu else [backend.name])]):
        with suppress(LightningTRTError):  # It is not installed, or the graph has plugins.
            return select_backend(name, use_cuda=False).open(onnx_path, partition)
    return None


def _find_failure(runner: Runner, input_shapes: Shapes, fill_value: int) -> str | None:
    specs = runner.partition.inputs
    try:
        runner({s.name: np.full(input_shapes[s.name], fill_value, s.dtype) for s in specs})
    except LightningTRTError as error:
        return describe_exception(error.__cause__ or error)
    return None
