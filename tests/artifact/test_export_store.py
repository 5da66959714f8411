"""Publishing an export is atomic, and overwrites only files that its manifest lists."""

import errno
import itertools
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from lightning_trt.artifact import export_store
from lightning_trt.artifact.manifest import Manifest, Partition
from lightning_trt.errors import LightningTRTError

OLD_FILES = ("model.onnx", "model.onnx.data", "model.engine", "head.onnx")
NEW_FILES = ("model.onnx", "model.onnx.data", "neck.onnx")


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "runs" / "export"


@pytest.fixture
def publish_version(tmp_path):
    """A function that publishes files whose content is `version` and their name."""

    def publish_files(directory, version, file_names, **options):
        work_directory = tmp_path / f"work-{version}"
        work_directory.mkdir(exist_ok=True)
        files = {name: work_directory / name for name in file_names}
        for name, path in files.items():
            path.write_text(f"{version} {name}")
        stems = [name.removesuffix(".onnx") for name in file_names if name.endswith(".onnx")]
        partitions = tuple(Partition(stem, stem, {}, {"constant": None}, (), ()) for stem in stems)
        manifest = Manifest(version, partitions)
        return export_store.publish_export(directory, manifest, files, **options)

    return publish_files


def read_consistent_version(directory):
    """Return the version that a reader sees, and assert that every file has that version."""
    manifest = export_store.read_manifest(directory)
    for name in manifest.files:
        path = export_store.get_verified_path(directory, name)
        assert path.read_text() == f"{manifest.fingerprint} {name}"
    onnx_path = export_store.get_verified_path(directory, "model.onnx")
    assert onnx_path.with_name("model.onnx.data").exists()
    return manifest.fingerprint


def list_names(directory):
    return {path.name for path in directory.iterdir()}


def call_before_each_write(monkeypatch, callback):
    def patch_function(module, name):
        original = getattr(module, name)

        def call_after_callback(*args, **kwargs):
            callback()
            return original(*args, **kwargs)

        monkeypatch.setattr(module, name, call_after_callback)

    for name in ("rename", "replace", "link", "unlink", "mkdir", "rmdir", "fsync"):
        patch_function(os, name)
    patch_function(shutil, "copyfile")


def test_publish_replaces_only_the_previous_export(directory, publish_version):
    publish_version(directory, "old", OLD_FILES)
    (directory / "notes.txt").write_text("user data")
    (directory / "other.onnx").write_text("user data")
    for name in export_store.REPORT_NAMES:
        export_store.write_file(directory, name, b"old report")

    manifest = publish_version(directory, "new", NEW_FILES)

    assert export_store.read_manifest(directory) == manifest
    assert read_consistent_version(directory) == "new"
    assert list_names(directory) == {*NEW_FILES, "manifest.json", "notes.txt", "other.onnx"}
    # onnx rejects external data that has several hard links.
    assert (directory / "model.onnx.data").stat().st_nlink == 1


def test_publish_with_keep_reports_preserves_the_report(directory, publish_version):
    publish_version(directory, "old", OLD_FILES)
    export_store.write_file(directory, "report.json", b"old report")
    publish_version(directory, "new", NEW_FILES, keep_reports=True)
    assert (directory / "report.json").read_bytes() == b"old report"


@pytest.mark.parametrize("name", ["model.onnx", "model.engine", *export_store.REPORT_NAMES])
def test_file_without_a_manifest_is_not_overwritten(directory, publish_version, name):
    export_store.write_file(directory, name, b"user data")
    message = rf"would overwrite \['{name}'\]"
    with pytest.raises(LightningTRTError, match=message):
        export_store.check_writable(directory)
    with pytest.raises(LightningTRTError, match=message):
        publish_version(directory, "old", OLD_FILES)
    assert list_names(directory) == {name}
    assert (directory / name).read_bytes() == b"user data"


def test_only_listed_files_and_reports_are_writable_in_an_export(directory, publish_version):
    publish_version(directory, "old", OLD_FILES)
    export_store.write_file(directory, "report.html", b"old report")
    (directory / "neck.onnx").symlink_to("missing")
    export_store.check_writable(directory)
    message = r"would overwrite \['neck.onnx'\]"
    with pytest.raises(LightningTRTError, match=message):
        export_store.check_writable(directory, export_store.list_file_names("neck"))
    with pytest.raises(LightningTRTError, match=message):
        publish_version(directory, "new", NEW_FILES)
    assert read_consistent_version(directory) == "old"


def test_publish_rejects_outdated_expected_previous(directory, publish_version):
    old_manifest = publish_version(directory, "old", OLD_FILES)
    publish_version(directory, "new", NEW_FILES, expected_previous=old_manifest)
    with pytest.raises(LightningTRTError, match="A newer export"):
        publish_version(directory, "rebuilt", OLD_FILES, expected_previous=old_manifest)
    assert read_consistent_version(directory) == "new"


@pytest.mark.parametrize("versions", [["new"], ["new", "old"]])
def test_read_atomically_retries_after_a_concurrent_publish(directory, publish_version, versions):
    publish_version(directory, "old", NEW_FILES)
    pending_versions = list(versions)

    def read_while_publishing(manifest):
        read_versions = set()
        for name in manifest.files:
            path = export_store.get_verified_path(directory, name)
            read_versions.add(path.read_text().split()[0])
            if pending_versions:
                publish_version(directory, pending_versions.pop(0), NEW_FILES)
        return read_versions

    assert export_store.read_atomically(directory, read_while_publishing) == {versions[-1]}
    counter = itertools.count()
    with pytest.raises(LightningTRTError, match="was replaced 20 times"):
        export_store.read_atomically(
            directory, lambda _: publish_version(directory, f"v{next(counter)}", NEW_FILES)
        )


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_kill_at_any_write_leaves_a_consistent_export(
    directory, publish_version, tmp_path, has_hard_links
):
    publish_version(directory, "old", OLD_FILES)
    export_store.write_file(directory, "report.json", b"old report")
    (directory / "notes.txt").write_text("user data")
    # A killed process runs no cleanup, so it leaves the directory as it was before some write.
    snapshots = []

    def record_snapshot():
        paths = filter(Path.is_file, directory.rglob("*"))
        snapshots.append({path.relative_to(directory): path.read_bytes() for path in paths})

    def reject_link(*_):
        raise OSError(errno.EPERM, "hard links are not supported")

    with pytest.MonkeyPatch.context() as monkeypatch:
        if not has_hard_links:
            monkeypatch.setattr(os, "link", reject_link)
        call_before_each_write(monkeypatch, record_snapshot)
        publish_version(directory, "new", NEW_FILES)

    versions = []
    for index, (snapshot, _) in enumerate(itertools.groupby(snapshots)):
        restored = tmp_path / f"killed-{index}"
        for name, content in snapshot.items():
            (restored / name).parent.mkdir(parents=True, exist_ok=True)
            (restored / name).write_bytes(content)
        versions.append(read_consistent_version(restored))
        assert versions[-1] == "new" or (restored / "report.json").exists()
        export_store.check_writable(restored, NEW_FILES)
        publish_version(restored, "next", NEW_FILES[:2])
        assert read_consistent_version(restored) == "next"
        assert list_names(restored) == {*NEW_FILES[:2], "manifest.json", "notes.txt"}
    assert [version for version, _ in itertools.groupby(versions)] == ["old", "new"]


def test_full_disk_at_any_write_leaves_a_consistent_export(directory, publish_version):
    versions = set()
    for max_write_count in itertools.count(1):
        shutil.rmtree(directory, ignore_errors=True)
        publish_version(directory, "old", OLD_FILES)
        counter = itertools.count()

        def fail_after_limit(counter=counter, max_write_count=max_write_count):
            if next(counter) >= max_write_count:
                raise OSError(errno.ENOSPC, "No space left on device")

        with pytest.MonkeyPatch.context() as monkeypatch:
            call_before_each_write(monkeypatch, fail_after_limit)
            try:
                publish_version(directory, "new", NEW_FILES)
                break
            except LightningTRTError as error:
                assert "No space left" in str(error)
        versions.add(read_consistent_version(directory))
    assert versions == {"old", "new"}


def test_concurrent_writers_are_serialized(directory, publish_version):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda index: publish_version(directory, f"v{index}", NEW_FILES), range(8)))
    assert read_consistent_version(directory).startswith("v")
    assert list_names(directory) == {*NEW_FILES, "manifest.json"}


@pytest.mark.parametrize(
    ("corrupt_file", "message"),
    [
        (lambda path: path.write_text("new"), "has 3 bytes instead of"),
        (lambda path: path.write_text(path.read_text().upper()), "has changed"),
        (Path.unlink, "cannot be read"),
    ],
)
@pytest.mark.parametrize("name", ["model.onnx", "model.onnx.data"])
def test_corrupted_file_is_reported(directory, publish_version, name, corrupt_file, message):
    publish_version(directory, "new", NEW_FILES)
    corrupt_file(directory / name)
    with pytest.raises(LightningTRTError, match=f"{name} {message}"):
        export_store.get_verified_path(directory, "model.onnx")


def test_manifest_of_another_program_is_not_overwritten(tmp_path, publish_version):
    (tmp_path / "manifest.json").write_text('{"name": "a web app"}')
    with pytest.raises(LightningTRTError, match="would overwrite"):
        export_store.check_writable(tmp_path)
    with pytest.raises(LightningTRTError, match="would overwrite"):
        publish_version(tmp_path, "new", NEW_FILES)
    assert (tmp_path / "manifest.json").read_text() == '{"name": "a web app"}'


def test_check_writable_creates_nothing_and_rejects_a_file_as_parent(tmp_path, directory):
    export_store.check_writable(directory)
    assert not list_names(tmp_path)
    directory.parent.write_text("a file")
    with pytest.raises(LightningTRTError, match="Cannot write the export to"):
        export_store.check_writable(directory)


@pytest.mark.parametrize("name", ["../report.json", "manifest.json"])
def test_write_file_rejects_parent_directory_and_manifest(directory, name):
    with pytest.raises(LightningTRTError, match="cannot name a file"):
        export_store.write_file(directory, name, b"")
