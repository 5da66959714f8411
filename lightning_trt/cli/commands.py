"""The `doctor`, `build`, `inspect` and `triton` commands. Each returns the exit status."""

from __future__ import annotations

import json
from argparse import Namespace
from collections import Counter
from dataclasses import asdict, fields
from functools import partial
from pathlib import Path

from lightning_trt.artifact import export_store
from lightning_trt.artifact.build_options import BuildOptions
from lightning_trt.artifact.manifest import Manifest
from lightning_trt.build.autotuning import Autotuning
from lightning_trt.build.doctor import run_checks
from lightning_trt.build.rebuilding import rebuild_export
from lightning_trt.build.reshaping import apply_shape_profiles
from lightning_trt.build.selection import select_backend
from lightning_trt.build.tensorrt.backend import read_record
from lightning_trt.build.tensorrt.record import EngineRecord
from lightning_trt.build.triton.config import iterate_unenforced_constraints
from lightning_trt.build.triton.repository import write_repository
from lightning_trt.cli.console import print_line
from lightning_trt.errors import LightningTRTError
from lightning_trt.messages import escape_unprintable, format_names
from lightning_trt.report import lowerings, read_report
from lightning_trt.report.explanation import Explanation, explain_file
from lightning_trt.report.findings import collect_findings
from lightning_trt.report.formatting import format_bytes, format_precision, format_table
from lightning_trt.runtime.tensorrt import cuda

_MAX_SHOWN_NODES = 4
_STATUS_STYLES = {"ok": "green", "skipped": "yellow", "wrong": "red"}


def run_doctor(options: Namespace) -> int:
    counts: Counter[str] = Counter()
    for check in run_checks(options.device):
        counts[check.status] += 1
        print_line(f"{check.status:<8}{check.subject}: {check.text}", _STATUS_STYLES[check.status])
    print_line()
    print_line(f"{counts['ok']} ok, {counts['skipped']} skipped, {counts['wrong']} wrong.")
    return int(counts["wrong"] > 0)


def run_build(options: Namespace) -> int:
    directory = options.dirpath
    if len(shapes := dict(options.shapes)) < len(options.shapes):
        raise LightningTRTError("`--shapes` names an input twice. Pass each profile once.")
    # Reject a wrong path or profile before a backend takes seconds to start.
    apply_shape_profiles(export_store.read_manifest(directory), shapes)
    use_cuda = options.backend == "auto" and cuda.is_available()
    backend = select_backend(options.backend, use_cuda, options.device)
    if backend.reason and not backend.on_gpu:
        # Succeeding without an engine would mislead a deployment script.
        raise LightningTRTError(
            f"Cannot build an engine for {directory}: {backend.reason}. Run this on a machine with "
            "TensorRT and a GPU, or use `--backend tensorrt_rtx`, which needs no GPU. "
            "`--backend onnxruntime` changes only the manifest's shapes and options."
        )
    flags = {field.name: getattr(options, field.name) for field in fields(BuildOptions)}
    results = rebuild_export(
        directory,
        backend,
        plugins=options.plugin,
        device=options.device,
        should_check=not options.no_check,
        shapes=shapes,
        options={name: value for name, value in flags.items() if value is not None},
    )
    for result in results:
        partition = result.partition
        build = result.build
        if build.engine is not None:
            status = "is up to date for" if build.is_reused else "was built by"
            print_line(f"{directory / partition.engine_name} {status} {build.compiler}.")
        else:
            print_line(f"{backend.name} runs {directory / partition.onnx_name} without an engine.")
            if build.compiler is not None:
                print_line(f"  It also compiles with {build.compiler}.")
        profiles = ", ".join(f"{spec.name} {spec.profile_text}" for spec in partition.inputs)
        print_line(f"  It takes {profiles}.")
        if build.engine_bytes is not None and build.weights_bytes is not None:
            size, weights = map(format_bytes, (build.engine_bytes, build.weights_bytes))
            print_line(f"  Size: {size}, of which weights {weights}.")
        if counts := Counter(layer.precision for layer in build.layers if layer.precision):
            breakdown = ", ".join(f"{count} {name}" for name, count in counts.most_common())
            print_line(f"  Layers by input type: {breakdown}.")
        _show_lowerings(build.lowerings, build.autotuning)
        if result.reference_result is not None:
            print_line(f"  It matches the reference: {result.reference_result}.")
        elif build.engine is not None and backend.can_run:
            reason = "the export has no reference within its shape profile"
            reason = "--no-check was passed" if options.no_check else reason
            print_line(f"  The engine was not checked, because {reason}.")
    if not backend.can_run:
        print_line("There is no CUDA device here, so no engine was run or checked.")
    return 0


def _show_lowerings(names: tuple[str, ...], autotuning: Autotuning | None) -> None:
    if names:
        print_line(f"  {lowerings.format_lowerings(names)}")
    if autotuning is not None:
        stored = lowerings.describe_autotuning(autotuning)
        style = "yellow" if lowerings.is_baseline_faster(stored) else None
        print_line(f"  {lowerings.summarize_autotuning(stored)}", style)
        for line in format_table(lowerings.list_trial_rows(stored), text_columns=3):
            print_line(f"  {line}")


def run_inspect(options: Namespace) -> int:
    if options.path.is_dir():
        results = export_store.read_atomically(options.path, partial(_explain_partitions, options))
    else:
        results = {str(options.path): (explain_file(options.path, options.plugins), None)}
    if options.json:
        print(json.dumps({path: _to_json(*result) for path, result in results.items()}, indent=2))
    else:
        for path, (explanation, record) in results.items():
            _show_explanation(path, explanation)
            if record is not None:
                print_line(f"Its engine was built by {record.target}.")
                _show_lowerings(record.lowerings, record.autotuning)
    return int(any(explanation.errors for explanation, _ in results.values()))


def _explain_partitions(
    options: Namespace, manifest: Manifest
) -> dict[str, tuple[Explanation, EngineRecord | None]]:
    paths = [export_store.get_verified_path(options.path, p.onnx_name) for p in manifest.partitions]
    has_plugins = options.plugins or bool(manifest.plugins)
    return {
        str(path): (explain_file(path, has_plugins), read_record(options.path, partition))
        for path, partition in zip(paths, manifest.partitions, strict=True)
    }


def _to_json(explanation: Explanation, record: EngineRecord | None) -> dict[str, object]:
    node_keys = ("name", "module", "op_type", "format", "weight_dtype", "weight_bytes")
    engine = record and {
        "compiler": record.target.compiler,
        "lowerings": record.lowerings,
        "autotuning": record.autotuning and asdict(record.autotuning),
    }
    return {
        "opset": explanation.opset,
        "weighted": [
            {key: getattr(node, key) for key in node_keys} | {"site": node.point_name}
            for node in explanation.weighted_nodes
        ],
        "weight_bytes": explanation.weight_bytes,
        "residual_adds": explanation.residual_adds,
        "findings": collect_findings(explanation),
        "errors": explanation.errors,
        "engine": engine,
    }


def _show_explanation(path: str, explanation: Explanation) -> None:
    nodes = explanation.weighted_nodes
    counts = Counter(node.format for node in nodes if node.format) or {"int8": 0}
    quantized = " and ".join(
        f"{count} of {len(nodes)} weighted operators in {format_precision(format_name)}"
        for format_name, count in counts.items()
    )
    size = format_bytes(explanation.weight_bytes)
    print_line(f"{path}: opset {explanation.opset}, {quantized}, {size} of weights", "bold")
    if nodes:
        rows = [["Module", "Operator", "Runs in", "Stored as", "Size"]]
        for node in nodes:
            precision = format_precision(node.format or "float")
            row = [escape_unprintable(node.module or node.name), node.op_type, precision]
            rows.append([*row, node.weight_dtype, format_bytes(node.weight_bytes)])
        for line in format_table(rows, text_columns=4):
            print_line(line)
    for finding in collect_findings(explanation):
        print_line()
        print_line(finding["message"], "yellow")
        print_line(f"  At {format_names(finding['layers'], _MAX_SHOWN_NODES)}.")
        print_line(f"  {finding['remedy']}")
    print_line()
    for error in explanation.errors:
        print_line(f"Error: {error}", "red")
    if not explanation.errors:
        print_line("No Q/DQ errors and no unsupported operators.", "green")


def _check_verdict(directory: Path) -> None:
    """Raise if the report in `directory` has the status "stop", or cannot be read."""
    try:
        report = read_report(directory)
    except LightningTRTError as error:
        raise LightningTRTError(f"{error} Pass `--force` to publish without a verdict.") from error
    if report is not None and (verdict := report["verdict"])["status"] == "stop":
        raise LightningTRTError(
            f'The verdict of {directory} is "{verdict["title"]}". {verdict["reason"]} '
            f"{verdict['first']} Pass `--force` to publish it as it is."
        )


def run_triton(options: Namespace) -> int:
    directory = options.dirpath
    if not options.force:
        _check_verdict(directory)
    manifest, models = write_repository(directory, options.repository, options.name, options.onnx)
    for model in models:
        partition = model.partition
        version = model.directory
        if (record := model.record) is None:
            print_line(f"{version} serves {partition.onnx_name} on ONNX Runtime, in float.")
        else:
            print_line(f"{version} serves {partition.engine_name}, built by {record.target}.")
            if record.source.options.version_compatible:
                flag = "--backend-config=tensorrt,version-compatible=true"
                print_line(f"  It contains host code, so start the server with {flag}.")
        if constraints := list(iterate_unenforced_constraints(partition, record is not None)):
            print_line("  Triton cannot enforce these, so its clients must:", "yellow")
            for constraint in constraints:
                print_line(f"    {constraint}")
    if manifest.plugins:
        flag = "--backend-config=tensorrt,plugins=PATH"
        print_line(f"The server needs the plugins {list(manifest.plugins)}: pass it {flag}.")
    if manifest.fallback_modules:
        print_line("The export is partial, and the code between its partitions is not served.")
    elif len(models) > 1:
        print_line("Each model supports different calls, and a client must choose among them.")
    return 0
