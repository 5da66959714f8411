"""One export of a model: its partitions and manifest, and their atomic publication."""

from __future__ import annotations

import shutil
from contextlib import suppress
from pathlib import Path

from lightning_trt import progress
from lightning_trt.artifact import export_store, nodes
from lightning_trt.artifact.manifest import Manifest, Partition
from lightning_trt.capture.call_log import CallLog
from lightning_trt.errors import LightningTRTError
from lightning_trt.export import implicit
from lightning_trt.export.candidates import CandidateExporter
from lightning_trt.export.exporter import Exporter
from lightning_trt.export.fingerprint import compute_fingerprint
from lightning_trt.pipeline.partition_builder import PartitionBuilder, list_graph_files
from lightning_trt.pipeline.partitioner import Partitioner


class Deployment:
    """`partitioner` chooses the partitions, and `builder` has their unpublished files."""

    def __init__(
        self, builder: PartitionBuilder, targets: tuple[str, ...], call_log: CallLog
    ) -> None:
        settings = builder.settings
        exporter = Exporter(builder.modules, builder.state, bool(settings.plugins))
        self.builder = builder
        self.partitioner = Partitioner(
            CandidateExporter(exporter, targets, call_log, settings.shapes, settings.outputs),
            builder,
        )
        self._fingerprint = compute_fingerprint(builder.modules, targets, builder.state, settings)
        # The export in the directory when a test starts, and the same if it is of this model.
        self._existing: Manifest | None = None
        self._published: Manifest | None = None
        self._has_new_engine = False

    @progress.show_phase("Opening the export")
    def start_test(self) -> None:
        """Use the published files as they are, if their fingerprint is that of this model."""
        with suppress(LightningTRTError, OSError):
            manifest = export_store.read_atomically(
                self.builder.directory, self._copy_published_files
            )
            self._published = manifest if manifest.fingerprint == self._fingerprint else None
        for partition in self._published.partitions if self._published else ():
            build = self.builder.build_file(partition)
            self._has_new_engine |= build.engine is not None and not build.is_reused
        self.partitioner.start_test(self._existing, is_current=self._published is not None)

    def _copy_published_files(self, manifest: Manifest) -> Manifest:
        """Copy the files of `manifest` to the work directory, if its fingerprint is the model's."""
        self._existing = manifest
        directory = self.builder.directory
        for path in self.builder.work_directory.iterdir():
            path.unlink()  # Left by a read that a concurrent writer interrupted.
        if manifest.fingerprint != self._fingerprint:
            return manifest
        for partition in manifest.partitions:
            for name in manifest.files.keys() & _list_source_files(partition):
                try:
                    source = export_store.get_verified_path(directory, name)
                except LightningTRTError:  # The user has edited the file; the test verifies it.
                    source = directory / name
                shutil.copyfile(source, self.builder.work_directory / name)
            nodes.load_model(self.builder.get_onnx_path(partition))
        return manifest

    @property
    def manifest(self) -> Manifest:
        publishable, fallbacks = self.partitioner.select_publishable()
        partitions = tuple(sorted(publishable, key=lambda partition: partition.macs, reverse=True))
        default_fraction = self._published.engine_fraction if self._published else 1.0
        fraction = self.partitioner.compute_engine_fraction() or default_fraction
        fraction = fraction if self.partitioner.has_complete_mac_count else None
        plugins = tuple(Path(plugin).name for plugin in self.builder.settings.plugins)
        build = self.builder.settings.build
        return Manifest(self._fingerprint, partitions, fraction, fallbacks, plugins, build=build)

    @progress.show_phase("Writing the export directory")
    def publish_export(self) -> str:
        """Update the export directory, and return a verb for the change, or "" if there is none."""
        manifest = self.manifest
        is_same = self._published is not None and self._published.partitions == manifest.partitions
        if is_same and not self._has_new_engine:
            return ""
        files: dict[str, Path] = {}
        for partition in manifest.partitions:
            paths = (self.builder.work_directory / name for name in _list_source_files(partition))
            files |= {path.name: path for path in paths if path.exists()}
            files |= self.builder.builds[partition.name].files
        export_store.publish_export(self.builder.directory, manifest, files)
        if self._published is not None:
            return "rebuilt the engine of" if is_same else "widened"
        return "replaced" if self._existing else "wrote"


def _list_source_files(partition: Partition) -> list[str]:
    """Return the names of all files that `partition` may have, except the builder's outputs."""
    float_name, cache_name = implicit.get_file_names(partition.name)
    return [*list_graph_files(partition), float_name, f"{float_name}.data", cache_name]
