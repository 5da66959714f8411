"""Run one evaluation loop on the engines, from their substitution to the report."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import torch

from lightning_trt import report
from lightning_trt.artifact import export_store
from lightning_trt.artifact.manifest import Partition
from lightning_trt.capture.modules import format_module_path
from lightning_trt.errors import LightningTRTError
from lightning_trt.export.detectors.calls import pack_detector_call
from lightning_trt.pipeline import examples, reporting
from lightning_trt.pipeline.controller import Controller
from lightning_trt.pipeline.deployer import Deployer
from lightning_trt.pipeline.deployment import Deployment
from lightning_trt.pipeline.dispatcher import Dispatcher
from lightning_trt.pipeline.partitioner import Partitioner
from lightning_trt.report.metrics import MetricInfo, Tolerance
from lightning_trt.simulation import replay
from lightning_trt.verify.comparison import EngineComparison


class EngineRun:
    """Runs a controller's model on its engines, and exports them first if they are stale.

    The engines are substituted at the first step or call, since a start hook may load weights.
    """

    def __init__(self, deployer: Deployer, controller: Controller) -> None:
        self._deployer = deployer
        self._controller = controller
        self.dispatcher: Dispatcher | None = None
        self._comparison: EngineComparison | None = None
        self._stack = ExitStack()
        self._report: report.Report | None = None
        # The report in the export directory, if this run does not change the export.
        self._previous_report: report.Report | None = None
        self._is_in_step = self._has_run_step = False
        # Why this run must not replace the published export, or "" if it may.
        self._publish_blocker = ""
        controller.call_before_target_runs(self._substitute_engines)

    def start_step(self) -> None:
        self._is_in_step = self._has_run_step = True

    def finish_step(self, batch: object = None) -> None:
        """Compare the sampled calls of the step with PyTorch. `batch` supplies their labels."""
        self._is_in_step = False
        if self._comparison is not None:
            self._comparison.compare_pending(batch)

    def merge_shape_profiles(self) -> None:
        """Widen rank 0's export to cover the published export and the calls of all other ranks."""
        ranks = self._controller.ranks
        partitioner = self.dispatcher and self.dispatcher.deployment.partitioner
        gathered = ranks.gather_objects(partitioner.select_publishable()[0] if partitioner else [])
        remote = [partition for partitions in gathered[1:] for partition in partitions]
        ranks.run_on_all(
            lambda: partitioner and not ranks.rank and self._cover_partitions(partitioner, remote)
        )

    @torch.inference_mode(False)
    def finalize_run(self, origin: report.Origin, should_measure: bool = True) -> dict[str, float]:
        """Verify that the engines ran correctly, publish them, and return the metrics to log.

        Without `should_measure`, the report is rewritten only if the export has changed.
        """
        controller = self._controller
        directory = self._deployer.directory
        if controller.ranks.rank and not self._has_run_step:
            return {}
        dispatcher = self.dispatcher
        comparison = self._comparison
        if dispatcher is None or comparison is None or not dispatcher.engine_call_count:
            raise self._create_not_called_error()
        deployment = dispatcher.deployment
        builder = deployment.builder
        dispatcher.run_deferred_checks()
        partitions = deployment.partitioner.partitions
        comparison.check_errors(partitions, builder.work_directory, builder.backend.name)
        if controller.ranks.rank:
            return {}
        has_changed = self._publish_export(deployment)
        if not should_measure:
            if has_changed:
                self._deployer.write_build_report(controller, deployment, origin)
            return {}
        measurements = reporting.measure_engines(dispatcher, comparison, self._deployer.baselines)
        is_blocked = bool(self._publish_blocker)
        manifest = deployment.manifest if is_blocked else export_store.read_manifest(directory)
        coverage = reporting.measure_coverage(dispatcher, manifest)
        measurements = replace(measurements, coverage=coverage)
        self._report = self._deployer.create_report(controller, measurements, origin)
        return report.get_logger_metrics(self._report)

    def write_report(
        self,
        metrics: Mapping[str, Any],
        float_metrics: Mapping[str, float] | None = None,
        tolerance: Tolerance | None = None,
        metric_info: Mapping[str, MetricInfo] | None = None,
    ) -> report.Report | None:
        """Write, log and return the report with the final `metrics`. Only rank 0 has a report."""
        if self._report is None:
            return None
        content = report.add_metrics(
            self._report, metrics, float_metrics, tolerance, self._previous_report, metric_info
        )
        footer = ""
        if not self._publish_blocker:
            report.write_report(self._deployer.directory, content)
            footer = f"\nReport: {self._deployer.directory / export_store.REPORT_NAMES[1]}"
        self._controller.ranks.log_info(report.format_report(content) + footer)
        return content

    def close(self) -> None:
        self._stack.close()

    def _substitute_engines(self) -> None:
        self.close()
        controller = self._controller
        # A step may call a part of the export target, such as its encoder, before the target.
        records = self.dispatcher.records.values() if self.dispatcher else ()
        earlier_calls = [record.call for record in records if record.is_outermost]
        with torch.inference_mode(False), torch.no_grad():
            deployment = self._stack.enter_context(self._deployer.open_deployment(controller))
            partitioner = deployment.partitioner
            targets = partitioner.export_targets
            calls = controller.get_example_calls(*targets)
            deployment.start_test()
            parts = controller.modules.get_subtrees(*targets).keys() - {*targets}
            partitioner.cover_calls([call for call in earlier_calls if call.path in parts])
            if (example_input := self._deployer.example_input) is not None:
                partitioner.exporter.record_calls(calls)
                partitioner.cover_calls(examples.select_calls(controller, targets, example_input))
        builder = deployment.builder
        comparison = EngineComparison(builder.modules, builder.state, builder.settings.uses_half)

        def observe_call(*args: Any) -> None:
            comparison.sample_call(*args)
            if not self._is_in_step:  # The hook that made this call may swap the weights next.
                comparison.compare_pending()

        self._comparison = comparison
        self.dispatcher = Dispatcher(deployment, calls, controller.ranks.log_info, observe_call)
        self._stack.callback(self.dispatcher.close)

    def _publish_export(self, deployment: Deployment) -> bool:
        """Publish `deployment` unless that is blocked, and return whether the export changed."""
        log_info = self._controller.ranks.log_info
        directory = self._deployer.directory
        change = ""
        if self._publish_blocker:
            log_info(
                f"{directory} keeps its earlier export, which is not the tested one, because "
                f"{self._publish_blocker}. `TRTExportCallback.export` replaces it."
            )
        elif change := deployment.publish_export():
            log_info(f"The test {change} the export in {directory}.")
        else:
            with suppress(LightningTRTError):  # A damaged report is rewritten.
                self._previous_report = report.read_report(directory)
        partitioner = deployment.partitioner
        fallbacks = partitioner.fallback_modules
        for path in fallbacks.keys() - partitioner.select_publishable()[1].keys():
            if path in partitioner.get_exported_paths():
                log_info(
                    f"Some calls of {format_module_path(path)} ran on engines of its children "
                    f"({fallbacks[path]}). The export is not partitioned."
                )
        return bool(change)

    @torch.inference_mode(False)
    @torch.no_grad()
    def _cover_partitions(self, partitioner: Partitioner, remote: list[Partition]) -> None:
        """Widen the export to cover the published partitions and other ranks' `remote` ones."""
        modules = self._controller.modules
        published = partitioner.previous_partitions
        subtree = modules.get_subtrees(*partitioner.export_targets)
        for partition in (*published, *remote) if partitioner.partitions else ():
            if (path := partition.module) not in subtree:
                continue
            call = examples.create_partition_call(self._controller, partition)
            if call is None or not replay.can_run_call(modules, call):
                continue  # The partition belongs to another model.
            deployed_call = pack_detector_call(modules, call) or call
            if path in partitioner.export_targets:
                partitioner.retry_call(call)
                if partitioner.find_partition(deployed_call) is None and partition in published:
                    reason = partitioner.fallback_modules.get(path)
                    self._publish_blocker = f"the new export would be partial: {reason}"
            partitioner.widen_to_match(deployed_call, partition)

    def _create_not_called_error(self) -> LightningTRTError:
        if self.dispatcher is not None and self.dispatcher.deployment.partitioner.fallback_modules:
            self.dispatcher.deployment.partitioner.validate_partitions()
        if (resolved := self._controller.resolve_targets()) is None:
            return self._controller.create_no_target_error()
        return LightningTRTError(
            f"The step never called {' or '.join(map(format_module_path, resolved[0]))}, so no "
            "engine ran and the results are PyTorch's. Call it in the step, or name the module "
            "that the step calls with `module=`."
        )
