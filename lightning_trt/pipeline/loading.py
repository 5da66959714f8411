"""Load an export directory as a callable, without torch or the code that trained it."""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from lightning_trt import arguments
from lightning_trt.artifact import export_store
from lightning_trt.artifact.manifest import Manifest
from lightning_trt.build.backend import Backend
from lightning_trt.build.selection import select_backend
from lightning_trt.build.tensorrt.backend import TensorRTBackend
from lightning_trt.errors import LightningTRTError
from lightning_trt.runtime.routing import LoadedModule, group_runners
from lightning_trt.runtime.runner import Runner
from lightning_trt.runtime.tensorrt import cuda

if TYPE_CHECKING:
    from torch import nn

    from lightning_trt.runtime.attachment import Attachment

_log = logging.getLogger(__name__)


def load(
    dirpath: export_store.StrPath,
    backend: str = "auto",
    *,
    plugins: Sequence[export_store.StrPath] | export_store.StrPath = (),
    device: int = 0,
    allow_host_code: bool = False,
    cuda_graph: bool = True,
) -> LoadedExport:
    """Load an export directory as a callable.

    It takes the deployed module's arguments, as torch tensors, NumPy arrays or arrays with
    `__cuda_array_interface__`, and returns the same kind in built-in tuples and dicts. An omitted
    argument has the default of `forward`.

    Args:
        dirpath: The directory that `TRTExportCallback` wrote.
        backend: "auto", "tensorrt", "tensorrt_rtx", "onnxruntime" or "openvino".
        plugins: TensorRT plugin libraries. Those in the manifest are never loaded automatically.
        device: The index of the CUDA device.
        allow_host_code: Whether to trust a version-compatible engine, which contains native code.
        cuda_graph: Whether TensorRT replays a CUDA graph while the input shapes repeat.

    Example:
        >>> model = lightning_trt.load("export")  # doctest: +SKIP
        >>> logits = model(images)  # doctest: +SKIP
    """
    dirpath = arguments.expand_path(dirpath)
    export_store.read_manifest(dirpath)  # Reject a wrong path before the slow start of a backend.
    use_cuda = backend == "auto" and cuda.is_available()
    selected = select_backend(backend, use_cuda, device, will_build=False)
    if selected.reason and not selected.on_gpu:
        _log.warning("%s runs on the CPU with %s: %s.", dirpath, selected.name, selected.reason)
    if isinstance(selected, TensorRTBackend):
        selected = replace(selected, allow_host_code=allow_host_code is True, cuda_graph=cuda_graph)
    plugins = [plugins] if isinstance(plugins, str | os.PathLike) else plugins
    plugin_paths = list(map(arguments.expand_user, plugins))
    open_runner = partial(selected.open_published, dirpath, plugins=plugin_paths, device=device)
    return export_store.read_atomically(
        dirpath,
        lambda manifest: LoadedExport(manifest, selected, [*map(open_runner, manifest.partitions)]),
    )


class LoadedExport:
    """A loaded export. Call it, attach it to its model, or index it by module path."""

    def __init__(self, manifest: Manifest, backend: Backend, runners: Sequence[Runner]) -> None:
        self.manifest = manifest
        self.backend = backend
        self.modules = group_runners(runners)
        # By partition name, a callable from the file's inputs to its outputs, both by name.
        self.runners = {runner.partition.name: runner for runner in runners}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        outermost = self.modules[min(self.modules, key=len)]
        # A submodule that the test called directly has separate files, in addition to its parent's.
        prefix = f"{outermost.path}." if outermost.path else ""
        other_paths = {*self.modules, *self.manifest.fallback_modules} - {outermost.path}
        if not all(path.startswith(prefix) for path in other_paths):
            raise LightningTRTError(
                f"This export is partial: it contains {list(self.modules)} but not the code that "
                "calls them. Put them into the model with `attach(model)`, or call each by its "
                f"path, as in loaded[{outermost.path!r}](...)."
            )
        return outermost(*args, **kwargs)

    def attach(self, model: nn.Module) -> Attachment:
        """Run the exported modules of `model` on their engines, inside its Python code.

        `model` is the LightningModule, its deployed module, or the argument of `quantize`. Its
        results keep their classes, devices and dtypes. A call that no engine supports raises.

        Returns:
            A handle whose `remove()` detaches the engines, as leaving a `with` block does.
        """
        from lightning_trt.runtime.attachment import Attachment  # Unlike `load`, it needs torch.

        return Attachment(model, self.manifest, self.modules)

    def __getitem__(self, path: str) -> LoadedModule:
        if path not in self.modules:
            raise LightningTRTError(
                f"This export has no module {path!r}. Choose one of {list(self.modules)}."
            )
        return self.modules[path]

    def __repr__(self) -> str:
        return f"LoadedExport(backend={self.backend.name!r}, modules={list(self.modules)})"
