"""Locate the exported modules in a model by their architecture."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import takewhile

from torch import nn

from lightning_trt import opaque
from lightning_trt.artifact.manifest import Manifest, Partition
from lightning_trt.capture.modules import Modules, format_module_path
from lightning_trt.errors import LightningTRTError
from lightning_trt.internals import BatchNorm


def compute_architecture_digest(modules: Modules, path: str) -> str:
    """Hash the layer types, weight shapes and strides under `path`, but not the weight values."""
    layers = []
    for module in modules.get_subtrees(path).values():
        # A container's class may be renamed, and Lightning replaces the class of SyncBatchNorm.
        type_name = type(module).__name__ if next(module.children(), None) is None else ""
        type_name = "BatchNorm" if isinstance(module, BatchNorm) else type_name
        shapes = [p.shape for p in module.parameters(False) if not nn.parameter.is_lazy(p)]
        layers.append((type_name, shapes, getattr(module, "stride", None) if type_name else None))
    return opaque.compute_digest(layers)


def locate_exported_modules(modules: Modules, manifest: Manifest) -> dict[str, str]:
    """Map each module path of `manifest` to its path in `modules`.

    The model may be the exported one, its deployed module, or a parent of either.
    """
    partitions = manifest.partitions
    exported = [*(partition.module for partition in partitions), *manifest.fallback_modules]
    levels = zip(*map(_split_path, exported), strict=False)
    common_depth = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))

    def iterate_matches(prefixes: list[str]) -> Iterator[dict[str, str]]:
        for prefix in map(_split_path, prefixes):
            for depth in range(common_depth + 1):
                paths = {path: ".".join(prefix + _split_path(path)[depth:]) for path in exported}
                if not any(_explain_mismatch(modules, p, paths[p.module]) for p in partitions):
                    yield paths

    if top_level_match := next(iterate_matches([""]), None):
        return top_level_match
    # Without a digest, as in format 1, every submodule would match.
    prefixes = list(modules.get_all_modules()) if all(p.architecture for p in partitions) else []
    matches = list({str(paths): paths for paths in iterate_matches(prefixes)}.values())
    if len(matches) == 1:
        return matches[0]
    model_name = type(modules.model).__name__
    if matches:
        candidates = " and ".join(format_module_path(paths[exported[0]]) for paths in matches)
        raise LightningTRTError(
            f"The export matches {candidates} of {model_name}. Attach it to the one that you mean."
        )
    mismatch = next(filter(None, (_explain_mismatch(modules, p, p.module) for p in partitions)))
    raise LightningTRTError(
        f"This {model_name} does not have the exported architecture: {mismatch}. Attach the export "
        "to the model that it came from, or to its deployed module."
    )


def _explain_mismatch(modules: Modules, partition: Partition, path: str) -> str | None:
    if path not in modules:
        return f"{format_module_path(path)} is missing"
    if (digest := partition.architecture) and digest != compute_architecture_digest(modules, path):
        return f"{format_module_path(path)} has other layers"
    return None


def _split_path(path: str) -> list[str]:
    return path.split(".") if path else []
