"""Find modules with equal architectures, such as a network and its moving average."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch.nn.parameter import is_lazy

from lightning_trt.capture.modules import Modules


def find_structural_copies(modules: Modules, path: str) -> list[str]:
    """Return the other modules with the class, submodule names and parameter shapes of `path`."""
    layers = _list_layers(modules, path)
    paths = (p for p, m in modules.get_all_modules().items() if type(m) is type(modules[path]))
    return [other for other in paths if other != path and _list_layers(modules, other) == layers]


def make_path_mapper(
    modules: Modules, originals: Sequence[str] | None, copies: Sequence[str] | None
) -> Callable[[str], str] | None:
    """Map module and quantization point names from `originals` to `copies`, if they are copies."""
    if not originals or not copies or len(originals) != len(copies):
        return None
    pairs = dict(zip(originals, copies, strict=True)).items()
    for old, new in pairs:
        if old not in modules or new not in find_structural_copies(modules, old):
            return None

    def map_path(name: str) -> str:
        for old, new in pairs:
            if name == old or name.startswith((f"{old}.", f"{old}:")):
                return new + name.removeprefix(old)
        return name

    return map_path


def _list_layers(modules: Modules, path: str) -> list[object]:
    return [
        (name.removeprefix(path), [is_lazy(p) or p.shape for p in module.parameters(False)])
        for name, module in modules.get_subtrees(path).items()
    ]
