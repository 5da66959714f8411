"""Look up a model's modules by path, and by the wildcard patterns in a user's arguments."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase
from types import ModuleType

import torch
from torch import nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torchmetrics import Metric, MetricCollection

from lightning_trt import internals
from lightning_trt.capture.patching import Patch
from lightning_trt.errors import LightningTRTError

_UNTRACED_CLASSES = (Metric, MetricCollection, torch.jit.ScriptModule)
WEIGHT_HOOKS = (WeightNorm, SpectralNorm, BasePruningMethod)
# The attribute behind `LightningModule.dtype`.
LIGHTNING_DTYPE = "_dtype"
# The methods of a `LightningModule` that do nothing in a replica.
LOGGING_METHODS = ("log", "log_dict", "print")
# Attributes that torch and Lightning store on a module, and update themselves.
FRAMEWORK_ATTRIBUTES = {
    *vars(nn.Module()),
    *internals.FLAT_WEIGHTS,
    *("_trainer", "_current_fx_name", "_metric_attributes", "_hparams_initial", "_device"),
    *(LIGHTNING_DTYPE, "_param_requires_grad_state", "_example_input_array"),
}


class Modules:
    """A model's modules by path. Paths are the same with and without `torch.compile`."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.rebuild_index()

    def rebuild_index(self) -> None:
        """Index the modules again, after some may have been replaced."""
        self._by_path = dict(_walk_modules(self.model, "", ()))
        # A custom moving average is often an attribute of a helper object that is not a module.
        helpers = (item for item in vars(self.model).items() if item[0] not in FRAMEWORK_ATTRIBUTES)
        registered_ids = set(map(id, self._by_path.values()))
        self._helper_modules = {
            f"{name}.{key}": module
            for name, helper in helpers
            if not isinstance(helper, type | ModuleType | Patch)
            for key, module in getattr(helper, "__dict__", {}).items()
            if isinstance(module, nn.Module) and id(module) not in registered_ids
        }
        for path, module in self._helper_modules.items():
            self._by_path.update(_walk_modules(module, path, (self.model,)))
        # A module that is registered twice is identified by its first path.
        self._paths = {id(module): path for path, module in reversed(self._by_path.items())}

    def __getitem__(self, path: str) -> nn.Module:
        return self._by_path[path]

    def __contains__(self, path: str) -> bool:
        return path in self._by_path

    def get_subtrees(self, *paths: str) -> dict[str, nn.Module]:
        """Return the modules at `paths` and all their descendants, each once."""
        modules = (module for path in paths for _, module in _walk_modules(self[path], path, ()))
        return {self._paths[id(module)]: module for module in modules}

    def get_all_modules(self) -> dict[str, nn.Module]:
        """Return every module once, those in helper objects included."""
        return self.get_subtrees("", *(path for path in self._helper_modules if path in self))

    def resolve_paths(self, paths: Sequence[str], argument: str) -> tuple[str, ...]:
        """Return the canonical form of the `paths` that the user passed as `argument`."""
        paths = [internals.strip_compile_wrappers(path) for path in paths]
        for path in paths:
            if path not in self:
                raise self._make_match_error(argument, path)
        return tuple(dict.fromkeys(self._paths[id(self[path])] for path in paths))

    def match_patterns(
        self, patterns: Sequence[str], targets: Sequence[str], argument: str = "exclude"
    ) -> set[str]:
        """Return the modules that `patterns` match by any of their paths, and their descendants.

        A pattern is relative to the model, or else to one of the export `targets`.
        """
        matched_paths: set[str] = set()
        for pattern in map(internals.strip_compile_wrappers, patterns):
            variants = (pattern, *(f"{target}.{pattern}" for target in targets if target))
            matches = ([p for p in self._by_path if fnmatchcase(p, glob)] for glob in variants)
            if (paths := next(filter(None, matches), None)) is None:
                raise self._make_match_error(argument, pattern)
            matched_paths.update(self.get_subtrees(*paths))
        return matched_paths

    def _make_match_error(self, argument: str, pattern: str) -> LightningTRTError:
        paths = [path for path in self._by_path if path]
        similar = [path for path in paths if fnmatchcase(path, f"*.{pattern}")][:5]
        similar = similar or get_close_matches(pattern, paths, n=5, cutoff=0.4) or paths[:5]
        return LightningTRTError(
            f"`{argument}` has {pattern!r}, which matches no module of "
            f"{type(self.model).__name__}. Did you mean one of {similar}?"
        )


def has_forward(module: nn.Module) -> bool:
    """Whether `module` overrides the placeholder `forward` of torch and Lightning."""
    owner = next(cls for cls in type(module).__mro__ if "forward" in vars(cls))
    return owner is not nn.Module and not _is_lightning_base(owner)


def has_hooks(module: nn.Module) -> bool:
    """Whether `module` has forward hooks, other than those that compute its weight."""
    return any(not isinstance(hook, WEIGHT_HOOKS) for hook in internals.list_forward_hooks(module))


def is_lightning_module(value: object) -> bool:
    """Whether `value` is a `LightningModule` of either namespace. Lightning is not imported."""
    return any(map(_is_lightning_base, type(value).__mro__))


def _is_lightning_base(cls: type) -> bool:
    return cls.__name__ == "LightningModule" and cls.__module__.endswith(".core.module")


def get_module_device(module: nn.Module) -> torch.device:
    tensors = itertools.chain(module.parameters(), module.buffers())
    return next((tensor.device for tensor in tensors), torch.device("cpu"))


def format_module_path(path: str) -> str:
    return f"`{path}`" if path else "the model"


def _walk_modules(
    module: nn.Module, path: str, ancestors: tuple[nn.Module, ...]
) -> Iterator[tuple[str, nn.Module]]:
    module = internals.unwrap_compiled(module)
    if isinstance(module, _UNTRACED_CLASSES) or any(module is ancestor for ancestor in ancestors):
        return
    yield path, module
    for name, child in internals.get_registered_children(module).items():
        yield from _walk_modules(child, f"{path}.{name}" if path else name, (*ancestors, module))
