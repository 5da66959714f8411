"""Add an export's partitions to a Triton model repository, without overwriting foreign files.

Each changed file becomes a new version of its model. A configuration starts with a header that has
the digest of the generated text, which distinguishes it from a foreign or an edited one.
"""

from __future__ import annotations

import hashlib
import os
import re
import shlex
import shutil
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from lightning_trt.artifact import export_store
from lightning_trt.artifact.manifest import Manifest, Partition, is_safe_file_name
from lightning_trt.build.tensorrt.backend import read_record
from lightning_trt.build.tensorrt.record import EngineRecord
from lightning_trt.build.triton.config import render_config
from lightning_trt.errors import LightningTRTError
from lightning_trt.messages import escape_unprintable, log
from lightning_trt.runtime.tensorrt.library import DISPLAY_NAMES

_CONFIG_NAME = "config.pbtxt"
_HEADER_PREFIX = "# Written by lightning-trt: "
_NOT_BATCHED_WARNING = (
    "Triton will not batch requests to %s, because %s. Its configuration has `max_batch_size: 0`, "
    "so each request runs alone, with its own batch dimension."
)


@dataclass
class TritonModel:
    """A partition as a model of the repository."""

    name: str
    partition: Partition
    # None if the ONNX file is served.
    record: EngineRecord | None
    config: str
    # The directory of its files: first a staging directory, then a version in the repository.
    directory: Path
    batching_obstacle: str | None


def write_repository(
    export_directory: Path, repository: Path, name: str | None = None, use_onnx: bool = False
) -> tuple[Manifest, list[TritonModel]]:
    """Add each partition's engine or ONNX file. With several partitions, `name` is a prefix."""
    if name is not None and not (is_safe_file_name(name) and name == name.strip()):
        raise LightningTRTError(f"{name!r} cannot name a model's directory. Change `--name`.")
    # Stage on the repository's file system, so that a running server sees each version atomically.
    ancestor = next(p for p in (repository, *repository.absolute().parents) if os.path.lexists(p))
    if not ancestor.is_dir():
        raise LightningTRTError(f"{ancestor} is not a directory. Choose another repository.")
    with TemporaryDirectory(prefix=".lightning-trt-", dir=ancestor) as staging:
        stage_models = partial(_stage_models, export_directory, Path(staging), name, use_onnx)
        manifest, models = export_store.read_atomically(export_directory, stage_models)
        outdated = [_should_write_config(repository / model.name, model.config) for model in models]
        for model, is_outdated in zip(models, outdated, strict=True):
            (model_directory := repository / model.name).mkdir(parents=True, exist_ok=True)
            if is_outdated:
                text = f"{_format_header(model.config)}\n{model.config}"
                Path(staging, _CONFIG_NAME).write_bytes(text.encode())
                shutil.move(Path(staging, _CONFIG_NAME), model_directory / _CONFIG_NAME)
            model.directory = _add_version(model_directory, model.directory)
            if (obstacle := model.batching_obstacle) is not None:
                log.warning(_NOT_BATCHED_WARNING, *map(escape_unprintable, (model.name, obstacle)))
    return manifest, models


def _stage_models(
    export_directory: Path, staging: Path, name: str | None, use_onnx: bool, manifest: Manifest
) -> tuple[Manifest, list[TritonModel]]:
    get_path = partial(export_store.get_verified_path, export_directory)
    models = []
    for index, partition in enumerate(manifest.partitions):
        prefixed_name = "-".join(filter(None, [name, partition.name]))
        model_name = name if name and len(manifest.partitions) == 1 else prefixed_name
        onnx_path = get_path(partition.onnx_name)
        record = None if use_onnx else _read_servable_record(export_directory, partition)
        if use_onnx:  # The graph references its external data by name, so that name must stay.
            files = export_store.list_onnx_files(onnx_path)
            sources = {key: path for key, path in files.items() if key in manifest.files}
            sources = {"model.onnx": sources.pop(partition.onnx_name), **sources}
        else:
            sources = {"model.plan": get_path(partition.engine_name)}
        shutil.rmtree(directory := staging / str(index), ignore_errors=True)
        directory.mkdir()
        for file_name, source in sources.items():
            shutil.copyfile(source, directory / file_name)
        config, obstacle = render_config(model_name, partition, onnx_path, not use_onnx)
        models.append(TritonModel(model_name, partition, record, config, directory, obstacle))
    return manifest, models


def _read_servable_record(directory: Path, partition: Partition) -> EngineRecord:
    """Return the record of the engine of `partition`, or raise if Triton cannot load the engine."""
    cause = "is missing or damaged"
    if (record := read_record(directory, partition)) is not None:
        with suppress(LightningTRTError, OSError, ValueError):
            export_store.get_verified_path(directory, partition.engine_name)
            if record.target.product == DISPLAY_NAMES["tensorrt"]:
                return record
            cause = f"was built by {record.target}, whose engines Triton does not load"
    command = shlex.join(["lightning-trt", "build", str(directory), "--backend", "tensorrt"])
    raise LightningTRTError(
        f"{directory / partition.engine_name} {cause}. Run `{command}` with the server's GPU and "
        "TensorRT, as in its container. Or pass `--onnx` to serve the ONNX file in float."
    )


def _format_header(config: str) -> str:
    return _HEADER_PREFIX + hashlib.sha256(config.encode(errors="replace")).hexdigest()[:16]


def _should_write_config(directory: Path, config: str) -> bool:
    """Return whether the model in `directory` lacks `config`. Raise if writing would lose edits."""
    if not os.path.lexists(directory) or (directory.is_dir() and not any(directory.iterdir())):
        return True
    path = directory / _CONFIG_NAME
    header, _, body = (path.read_text("utf-8", "replace") if path.is_file() else "").partition("\n")
    if header == _format_header(config):  # Any edits of the same configuration still apply.
        return False
    if header == _format_header(body):
        return True
    if header.startswith(_HEADER_PREFIX):
        raise LightningTRTError(
            f"{path} was edited, and this export needs another configuration. Move it to another "
            "directory with the model's versions, or choose another `--name`."
        )
    raise LightningTRTError(
        f"{directory} was not written by lightning-trt. Choose another `--name` or repository."
    )


def _add_version(model_directory: Path, staged_directory: Path) -> Path:
    """Make `staged_directory` the model's latest version, unless that has the same files."""

    def compute_digests(directory: Path) -> dict[str, object]:
        paths = filter(Path.is_file, directory.glob("*"))
        return {path.name: export_store.compute_file_digest(path) for path in paths}

    names = (path.name for path in model_directory.iterdir())
    latest = max((int(name) for name in names if re.fullmatch("[0-9]+", name)), default=0)
    if compute_digests(model_directory / str(latest)) == compute_digests(staged_directory):
        return model_directory / str(latest)
    return Path(shutil.move(staged_directory, model_directory / str(latest + 1)))
