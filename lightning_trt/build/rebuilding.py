"""Build the engines of an export directory on the machine that will run them."""

from __future__ import annotations

import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from lightning_trt.arguments import ShapesArgument
from lightning_trt.artifact import export_store
from lightning_trt.artifact.manifest import Manifest, Partition
from lightning_trt.build.backend import Backend, Build
from lightning_trt.build.reshaping import apply_shape_profiles, check_profile_bounds
from lightning_trt.build.tensorrt.backend import create_missing_plugins_error, get_engine_file_names
from lightning_trt.errors import LightningTRTError
from lightning_trt.messages import log
from lightning_trt.verify.reference import ReferenceResult, check_engine

# Paths by file name.
_Files = dict[str, Path]


@dataclass(frozen=True)
class RebuildResult:
    partition: Partition
    build: Build
    # None if the engine was not checked.
    reference_result: ReferenceResult | None


def rebuild_export(
    directory: Path,
    backend: Backend,
    *,
    plugins: Sequence[str] = (),
    device: int = 0,
    should_check: bool = True,
    shapes: ShapesArgument | None = None,
    options: Mapping[str, Any] | None = None,
) -> list[RebuildResult]:
    """Build every partition, and check it against its reference.

    `shapes` and `options` override the manifest. `directory` changes only once all partitions have
    passed. A CPU backend changes only the manifest, and removes engines with an outdated profile.
    """
    should_check = should_check and backend.on_gpu and backend.can_run
    with TemporaryDirectory(prefix="lightning-trt-") as temporary_directory:
        staging = Path(temporary_directory)
        copy_sources = partial(_copy_sources, directory, staging)
        old, files = export_store.read_atomically(directory, copy_sources)
        new = apply_shape_profiles(old, shapes or {})
        new = replace(new, build=old.build.apply_overrides(options))
        if old.plugins and not plugins:
            raise create_missing_plugins_error(directory, old.plugins)
        if backend.on_gpu or new != old:
            engine_files = _list_engine_files(old) if backend.on_gpu else []
            export_store.check_writable(directory, engine_files)
        backend.check_options(new.build, device)
        for previous, partition in zip(old.partitions, new.partitions, strict=True):
            if partition != previous:
                check_profile_bounds(files[partition.onnx_name], previous, partition, backend)
            if new != old and not backend.on_gpu:
                files |= _copy_engine(directory, staging, previous, partition == previous)
        build_engine = partial(backend.build, plugins=plugins, device=device)
        results = []
        for partition in new.partitions:
            path = files[partition.onnx_name]
            build = build_engine(path, partition, previous=directory, options=new.build)
            result = None
            if should_check and partition.reference_name in files:
                runner = backend.open(path, partition, plugins=plugins, device=device)
                result = check_engine(path, runner)
                del runner  # The next build needs its memory.
                if result is not None and not result.has_passed:
                    raise _create_mismatch_error(directory / partition.onnx_name, build, result)
            results.append(RebuildResult(partition, build, result))
            files |= build.files
        if new != old or any(r.build.engine and not r.build.is_reused for r in results):
            export_store.publish_export(
                directory, new, files, keep_reports=True, expected_previous=old
            )
    return results


def _list_engine_files(manifest: Manifest) -> list[str]:
    return [name for partition in manifest.partitions for name in get_engine_file_names(partition)]


def _copy_file(source: Path, target: Path, name: str) -> Path:
    return shutil.copyfile(export_store.get_verified_path(source, name), target / name)


def _copy_sources(source: Path, target: Path, manifest: Manifest) -> tuple[Manifest, _Files]:
    """Copy all files but the engines. A file that the graphs do not need may be absent."""
    for stale_path in target.iterdir():
        stale_path.unlink()
    names = {*export_store.list_existing_files(source), *(p.onnx_name for p in manifest.partitions)}
    names -= set(_list_engine_files(manifest))
    return manifest, {name: _copy_file(source, target, name) for name in sorted(names)}


def _copy_engine(source: Path, target: Path, partition: Partition, is_valid: bool) -> _Files:
    """Copy the intact files of an engine, or only its timing cache unless it `is_valid`."""
    engine, record, timing_cache = get_engine_file_names(partition)
    if not is_valid and engine in export_store.list_existing_files(source):
        log.warning("%s has the old shape profile and is removed. Build it with TensorRT.", engine)
    files = {}
    for name in (engine, record, timing_cache) if is_valid else (timing_cache,):
        with suppress(LightningTRTError):
            files[name] = _copy_file(source, target, name)
    return files


def _create_mismatch_error(onnx_path: Path, build: Build, result: ReferenceResult) -> Exception:
    outcome = "Do not use that engine" if build.is_reused else "That engine was discarded"
    return LightningTRTError(
        f"The engine that {build.compiler} built from {onnx_path} differs from the reference "
        f"stored at export: {result}. {outcome}, and the directory is unchanged. Run "
        "`lightning-trt doctor`, then try another TensorRT version, or export with "
        '`float_dtype="float32"`. To keep the engine and evaluate it yourself, pass `--no-check`.'
    )
