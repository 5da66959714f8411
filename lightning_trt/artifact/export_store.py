"""Read and atomically replace the export in a directory that may also hold the user's files.

A new export is written to a hidden staging directory, whose renaming is the commit point. The
committed files are then linked into place, and the committed directory is removed. While it exists,
readers use it instead of the export directory, and the next writer finishes the commit. So readers
see one complete export, whenever a writer dies. Readers take no lock, and retry after a change.
"""

from __future__ import annotations

import hashlib
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import TypeVar

from lightning_trt.artifact import nodes, targets
from lightning_trt.artifact.manifest import (
    FORMAT,
    REQUIREMENTS_REVISION,
    FileDigest,
    Manifest,
    is_safe_file_name,
)
from lightning_trt.errors import LightningTRTError

MANIFEST_NAME = "manifest.json"
REPORT_NAMES = ("report.json", "report.html")

_STAGING_NAME = ".lightning-trt-staging"
_COMMITTED_NAME = ".lightning-trt-committed"
_KEEP_REPORTS_NAME = ".keep-reports"
_MAX_READ_ATTEMPTS = 20
_LARGE_FILE_BYTES = 500_000_000
_SUFFIXES = (".onnx", ".onnx.data", ".reference.json", ".engine", ".engine.json", ".timing")

StrPath = str | os.PathLike[str]
T = TypeVar("T")


def list_file_names(partition_name: str) -> tuple[str, ...]:
    """Return the names of the graph, reference and engine files that a partition may have."""
    return tuple(partition_name + suffix for suffix in _SUFFIXES)


def read_manifest(directory: StrPath) -> Manifest:
    return read_atomically(directory, lambda manifest: manifest)


def read_atomically(directory: StrPath, reader: Callable[[Manifest], T]) -> T:
    """Return `reader(manifest)`. Call `reader` again if the export is replaced while it runs."""
    directory = Path(directory)
    for _ in range(_MAX_READ_ATTEMPTS):
        revision = _read_revision(directory)
        try:
            result = reader(_read_migrated_manifest(revision[0]))
        except Exception:  # A mixture of two exports' files can raise any exception.
            if _read_revision(directory) == revision:
                raise
        else:
            if _read_revision(directory) == revision:
                return result
            del result  # It may hold the GPU memory that the next attempt needs.
    raise LightningTRTError(
        f"The export in {directory} was replaced {_MAX_READ_ATTEMPTS} times while it was read. "
        "Try again once its writer has finished."
    )


def get_verified_path(directory: StrPath, name: str) -> Path:
    """Return the path of the file `name`. Raise unless it and its external data are unchanged."""
    current = _get_current_directory(Path(directory))
    files = _read_stored_manifest(current).files
    if name not in files:
        raise LightningTRTError(f"The export in {directory} has no file {name!r}. Export it again.")
    for member in (name, f"{name}.data"):
        if member in files and (cause := _describe_damage(current / member, files[member])):
            raise LightningTRTError(f"{current / member} {cause}. Copy or export it again.")
    return current / name


def list_existing_files(directory: StrPath) -> list[str]:
    """Return the file names in the manifest that exist in `directory`."""
    current = _get_current_directory(Path(directory))
    return [name for name in _read_stored_manifest(current).files if (current / name).exists()]


def compute_file_digest(path: Path) -> FileDigest:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return FileDigest(path.stat().st_size, digest.hexdigest())


def list_onnx_files(onnx_path: Path) -> dict[str, Path]:
    """Return the paths of an ONNX file and of its external data, if any, by file name."""
    data = onnx_path.with_name(f"{onnx_path.name}.data")
    return {onnx_path.name: onnx_path} | ({data.name: data} if data.exists() else {})


def is_large(onnx_path: Path) -> bool:
    """Whether the weights justify spending time to keep fewer copies of them in memory."""
    paths = list_onnx_files(onnx_path).values()
    return sum(path.stat().st_size for path in paths) > _LARGE_FILE_BYTES


def check_writable(directory: StrPath, names: Iterable[str] = list_file_names("model")) -> None:
    """Raise if `publish_export` could not write the files `names`. Nothing is left on disk."""
    directory = Path(directory).absolute()
    with _translate_write_errors(directory):
        nearest = next(path for path in (directory, *directory.parents) if os.path.lexists(path))
        tempfile.TemporaryFile(dir=nearest).close()
        _check_ownership(directory, names)


def publish_export(
    directory: StrPath,
    manifest: Manifest,
    files: Mapping[str, Path],
    *,
    keep_reports: bool = False,
    expected_previous: Manifest | None = None,
) -> Manifest:
    """Replace the export in `directory` with copies of `files`, and return the stored manifest.

    The previous export's other files are deleted, including reports unless `keep_reports`. Raise
    rather than overwrite a file that no manifest lists, or any export except `expected_previous`.
    """
    directory = Path(directory)
    for name in files:
        _check_file_name(name)
    if missing := [p.onnx_name for p in manifest.partitions if p.onnx_name not in files]:
        raise LightningTRTError(f"Cannot publish to {directory} without {missing} in `files`.")
    with _open_transaction(directory) as staging:
        _check_ownership(directory, files)
        # Manifests are compared as text, since a constant argument may be NaN.
        expected_json = expected_previous and expected_previous.to_json()
        if expected_json and _read_migrated_manifest(directory).to_json() != expected_json:
            raise LightningTRTError(
                f"A newer export was written to {directory} meanwhile, and is kept. Run this again."
            )
        for name, source in files.items():
            shutil.copyfile(source, staging / name)
        digests = {name: compute_file_digest(staging / name) for name in files}
        manifest = replace(manifest, format=FORMAT, files=digests)
        (staging / MANIFEST_NAME).write_text(manifest.to_json(), encoding="utf-8")
        _read_stored_manifest(staging)  # An unreadable commit would block every later writer.
        if keep_reports:
            (staging / _KEEP_REPORTS_NAME).touch()
        for path in (*staging.iterdir(), staging):
            _flush_path(path)
        staging.rename(directory / _COMMITTED_NAME)
        _flush_path(directory)
        _finish_commit(directory)
    return manifest


def write_file(directory: StrPath, name: str, data: bytes) -> Path:
    """Atomically write one file, such as a report, into the export directory."""
    _check_file_name(name)
    with _open_transaction(Path(directory)) as staging:
        (staging / name).write_bytes(data)
        _flush_path(staging / name)
        return (staging / name).replace(Path(directory, name))


def _get_current_directory(directory: Path) -> Path:
    committed = directory / _COMMITTED_NAME
    return committed if os.path.lexists(committed) else directory


def _read_revision(directory: Path) -> tuple[Path, tuple[int, int, bytes] | None]:
    """Return the export's current directory, and a key that differs for every other export."""
    current = _get_current_directory(directory)
    try:
        with (current / MANIFEST_NAME).open("rb") as file:
            status = os.fstat(file.fileno())
            return current, (status.st_ino, status.st_mtime_ns, file.read())
    except OSError:
        has_moved = _get_current_directory(directory) != current
        return _read_revision(directory) if has_moved else (current, None)


def _read_stored_manifest(directory: Path) -> Manifest:
    path = directory / MANIFEST_NAME
    try:
        return Manifest.from_json(path.read_bytes(), path)
    except OSError as error:
        raise LightningTRTError(
            f"Cannot read {path}: {error.strerror}. Pass a directory that TRTExportCallback wrote."
        ) from None


def _read_migrated_manifest(directory: Path) -> Manifest:
    """Read a manifest, and complete its FP8 requirements if an earlier release wrote it."""
    manifest = _read_stored_manifest(directory)
    if manifest.requirements_revision >= REQUIREMENTS_REVISION:
        return manifest
    partitions = []
    for partition in manifest.partitions:
        if targets.FP8 in partition.requirements:
            name = partition.onnx_name
            try:
                requirements = _derive_requirements(directory / name, manifest.files.get(name))
            except LightningTRTError:  # An engine runs without the file, and a build reports it.
                return manifest
            partition = replace(partition, requirements=requirements)
        partitions.append(partition)
    manifest = replace(manifest, partitions=tuple(partitions))
    return replace(manifest, requirements_revision=REQUIREMENTS_REVISION)


@lru_cache  # By path and digest, since parsing a large file takes seconds.
def _derive_requirements(path: Path, digest: FileDigest | None) -> tuple[targets.Requirement, ...]:
    if digest is None or _describe_damage(path, digest):
        raise LightningTRTError(f"{path} does not match its manifest. Copy it again.")
    return targets.list_graph_requirements(nodes.load_model(path).graph)


def _read_previous_manifest(directory: Path) -> Manifest | None:
    try:
        return _read_stored_manifest(directory) if (directory / MANIFEST_NAME).exists() else None
    except LightningTRTError as error:
        raise LightningTRTError(
            f"An export to {directory} would overwrite a {MANIFEST_NAME} that this version of "
            "lightning-trt cannot read. Choose another directory, or remove that file."
        ) from error


def _check_ownership(directory: Path, names: Iterable[str]) -> None:
    """Raise if one of `names` exists but no manifest lists it. A manifest also owns the reports."""
    manifests = filter(None, map(_read_previous_manifest, (directory / _COMMITTED_NAME, directory)))
    owned_names = {name for manifest in manifests for name in (*manifest.files, *REPORT_NAMES)}
    other_names = {*names, *REPORT_NAMES} - owned_names
    if conflicts := sorted(name for name in other_names if os.path.lexists(directory / name)):
        raise LightningTRTError(
            f"Writing to {directory} would overwrite {conflicts}, which no manifest there lists. "
            "Move them away, or choose another directory."
        )


def _describe_damage(path: Path, expected: FileDigest) -> str | None:
    try:
        if (size := path.stat().st_size) != expected.size:
            return f"has {size} bytes instead of {expected.size}"
        is_intact = compute_file_digest(path) == expected
    except OSError as error:
        return f"cannot be read: {error.strerror}"
    return None if is_intact else "has changed since it was exported"


def _check_file_name(name: str) -> None:
    if name == MANIFEST_NAME or not is_safe_file_name(name):
        raise LightningTRTError(
            f"{name!r} cannot name a file of an export. Use a base name other than {MANIFEST_NAME}."
        )


@contextmanager
def _translate_write_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LightningTRTError(
            f"Cannot write the export to {directory}: {error}. "
            "Choose a writable directory with enough free space."
        ) from error


@contextmanager
def _open_transaction(directory: Path) -> Iterator[Path]:
    """Lock `directory`, finish any interrupted commit, and yield an empty staging directory."""
    staging = directory / _STAGING_NAME
    with _translate_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
        with _lock_directory(directory):
            shutil.rmtree(staging, ignore_errors=True)
            try:
                if (directory / _COMMITTED_NAME).exists():
                    _finish_commit(directory)
                staging.mkdir(exist_ok=True)
                yield staging
            finally:
                shutil.rmtree(staging, ignore_errors=True)


def _finish_commit(directory: Path) -> None:
    """Move the committed export into `directory`. Idempotent after an interruption at any line."""
    committed = directory / _COMMITTED_NAME
    staging = directory / _STAGING_NAME
    names = _read_stored_manifest(committed).files.keys()
    if previous := _read_previous_manifest(directory):
        reports = () if (committed / _KEEP_REPORTS_NAME).exists() else REPORT_NAMES
        for name in {*previous.files, *reports} - names:
            (directory / name).unlink(missing_ok=True)
    staging.mkdir()
    # The manifest is replaced last, because the old one is the only record of the stale files.
    for name in (*names, MANIFEST_NAME):
        try:
            os.link(committed / name, staging / name)
        except OSError:  # FAT and many network file systems have no hard links.
            shutil.copyfile(committed / name, staging / name)
            _flush_path(staging / name)
        (staging / name).replace(directory / name)
    _flush_path(directory)
    # Readers must never see a partially deleted committed directory.
    committed.rename(staging / _COMMITTED_NAME)
    shutil.rmtree(staging, ignore_errors=True)


def _flush_path(path: Path) -> None:
    if path.is_file():
        with path.open("rb+") as file:
            os.fsync(file)
        return
    with suppress(OSError), _open_directory(path) as descriptor:  # Not every system supports this.
        os.fsync(descriptor)


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Lock the directory itself, which leaves no lock file and is released on process exit."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    with _open_directory(directory) as descriptor:
        with suppress(OSError):  # Some network file systems cannot lock a directory.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


@contextmanager
def _open_directory(directory: Path) -> Iterator[int]:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
