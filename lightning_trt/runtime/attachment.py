"""Attach the engines of a published export to a model, whose Python code then calls them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_trt.artifact.manifest import Manifest
from lightning_trt.capture.calls import Call
from lightning_trt.capture.modules import Modules, format_module_path
from lightning_trt.capture.stateful_calls import StatefulCall, get_state_digest
from lightning_trt.capture.structure import flatten_value
from lightning_trt.errors import LightningTRTError
from lightning_trt.export.detectors.families import find_sole_detector
from lightning_trt.export.signature import describe_signature
from lightning_trt.export.state_conversion import StateConverter
from lightning_trt.internals import Conv, is_in_func_transform
from lightning_trt.runtime import architecture, mutation_guard
from lightning_trt.runtime.routing import LoadedModule
from lightning_trt.runtime.substitution import Substitution, get_float_dtype

_WEIGHTED_LAYER_TYPES = (Conv, nn.Linear, nn.MultiheadAttention, nn.RNNBase)


class Attachment(Substitution):
    """A handle to the engines attached to a model, until `remove` or the end of a `with` block."""

    def __init__(
        self, model: nn.Module, manifest: Manifest, loaded_modules: Mapping[str, LoadedModule]
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"`model` is a {type(model).__name__}. Pass a `torch.nn.Module`.")
        modules = Modules(model)
        paths = architecture.locate_exported_modules(modules, manifest)
        fallback_paths = {paths[path] for path in manifest.fallback_modules}
        covered = modules.get_subtrees(*(path for path in paths.values() if path in modules))
        hooks: dict[str, Any] = {
            path: partial(_reject_float_call, path)
            for path, module in covered.items()
            if isinstance(module, _WEIGHTED_LAYER_TYPES) and path not in fallback_paths
        }
        for exported_path, loaded in loaded_modules.items():
            path = paths[exported_path]
            if any(runner.partition.state for runner in loaded.runners):
                run = partial(self._run_with_state, _group_by_state(loaded))
            elif loaded.runners[0].partition.resizing is None:
                run = partial(self._run_module, _add_missing_signatures(loaded, modules[path]))
            else:
                run = partial(self._run_detector, loaded)
                path = _find_detector_path(modules, path)
            hooks[path] = partial(self._handle_call, path, run)
        self._state_converter = StateConverter(modules)
        super().__init__(modules, hooks, fallback_paths & covered.keys())

    @torch.compiler.disable
    def _handle_call(
        self, path: str, run: Callable[[Call], Any], _: Any, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        module = self._modules[path]
        submodules = self._modules.get_subtrees(path)
        if module.training or mutation_guard.find_training_modules(submodules):
            raise LightningTRTError(
                f"An engine computes eval mode, but {format_module_path(path)} is in training "
                "mode. Call `model.eval()`, or remove the engines."
            )
        if is_in_func_transform():
            mutation_guard.reject_gradient(path)
        return run(Call.from_step(path, module, args, kwargs))

    def _run_module(self, loaded: LoadedModule, call: Call) -> Any:
        runner, tensors = loaded.route_call((), call.arguments)
        outputs = runner({name: tensor.detach() for name, tensor in tensors.items()})
        dtype = get_float_dtype(self._modules[call.path]) or torch.float32
        return self.build_result(runner, call, call, list(outputs.values()), dtype)

    def _run_with_state(self, variants: Mapping[str | None, LoadedModule], call: Call) -> Any:
        """Run a `call` that may mutate an argument. `variants` has the engines by state digest."""

        def run_deployed_call(deployed: Call) -> Any:
            if (loaded := variants.get(get_state_digest(deployed))) is None:
                raise _create_state_error(deployed)
            return self._run_module(loaded, deployed)

        update = self._state_converter.find_update(call)
        return update.run_calls(run_deployed_call) if update else run_deployed_call(call)

    def _run_detector(self, loaded: LoadedModule, call: Call) -> list[dict[str, Tensor]]:
        """Run the images of `call`. In eval mode a detector ignores its targets."""
        module = self._modules[call.path]
        tensors, structure = flatten_value(loaded([x.detach() for x in call.arguments["images"]]))
        guarded = mutation_guard.attach_gradient_guard(tensors, call, module)
        dtype = get_float_dtype(module)
        return structure.rebuild_value(x.to(dtype) if x.is_floating_point() else x for x in guarded)


def _group_by_state(loaded: LoadedModule) -> dict[str | None, LoadedModule]:
    groups = defaultdict(list)
    for runner in loaded.runners:
        groups[runner.partition.state_digest].append(runner)
    return {digest: LoadedModule(loaded.path, runners) for digest, runners in groups.items()}


def _create_state_error(call: Call) -> LightningTRTError:
    cause = "updates no cache or other state, unlike every exported call"
    if isinstance(call, StatefulCall):
        cause = f"has a `{call.layout.argument}` whose class or settings no exported call had"
    return LightningTRTError(
        f"This call of {format_module_path(call.path)} {cause}. Export again with such a call, as "
        "`trainer.test` does, or remove the engines."
    )


def _find_detector_path(modules: Modules, root_path: str) -> str:
    if (detector := find_sole_detector(modules, root_path)) is None:
        raise LightningTRTError(
            f"The engine of {format_module_path(root_path)} implements torchvision's own "
            "post-processing, which this model overrides or hooks. Remove that change, or "
            "export this model."
        )
    submodules = modules.get_subtrees(root_path)
    return next(path for path, module in submodules.items() if module is detector[0])


def _add_missing_signatures(loaded: LoadedModule, module: nn.Module) -> LoadedModule:
    """Add the signature of `module` to the partitions that format 1 or 2 exported without one."""
    partitions = [
        replace(p, signature=p.signature or describe_signature(module, p.arguments))
        for p in (runner.partition for runner in loaded.runners)
    ]
    return LoadedModule(loaded.path, loaded.runners, partitions)


def _reject_float_call(path: str, *_: Any) -> Any:
    raise LightningTRTError(
        f"This call reaches {format_module_path(path)} by a path that no exported call took, so "
        "that layer has no engine and would run in float. Export again with such a call, as "
        "`trainer.test` does, or remove the engines."
    )
