"""The rules of `findings.RULES` about code and calls that the export directory cannot run."""

from __future__ import annotations

from collections.abc import Iterator

from lightning_trt.report.formatting import format_paths, format_percent, format_reasons
from lightning_trt.report.measurements import Finding
from lightning_trt.report.schema import Report


def find_rejected_calls(report: Report) -> Iterator[Finding]:
    if report["coverage"] and (rejected := report["coverage"]["rejected_calls"]):
        yield Finding(
            f"The export cannot run a call of {format_paths(rejected)} that the test made.",
            f"So the test's results are not those of these files. {format_reasons(rejected)}",
            "Change the code that prevents the export of that call, name modules that export "
            "whole in `module=`, or test only the calls that you deploy.",
            list(rejected),
        )


def find_unexported_modules(report: Report) -> Iterator[Finding]:
    if report["coverage"] and (unexported := report["coverage"]["unexported_modules"]):
        total = format_percent(sum(filter(None, unexported.values())))
        fraction = "an unknown fraction" if None in unexported.values() else total
        yield Finding(
            f"The test ran {format_paths(unexported)} in PyTorch, and no file contains that code: "
            f"{fraction} of the multiply-accumulates.",
            "The test's results include that work in float.",
            "If your deployment needs that code, add its module to `module=` and calibrate again.",
            list(unexported),
        )


def find_dropped_outputs(report: Report) -> Iterator[Finding]:
    if report["coverage"] and (dropped := report["coverage"]["dropped_outputs"]):
        module, outputs = next(iter(dropped.items()))
        yield Finding(
            f"The export omits {format_paths(outputs)} of {format_paths([module])}, which the "
            "test received.",
            "The test took such outputs from the simulation, and `load` returns None for them.",
            "If you deploy them, add them to `outputs=`, or compute them without labels.",
            list(dropped),
        )


def find_batch_1_rejections(report: Report) -> Iterator[Finding]:
    if report["coverage"] and (rejected := report["coverage"]["rejected_at_batch_1"]):
        yield Finding(
            f"The export cannot run {format_paths(rejected)} at batch size 1, as the model can.",
            format_reasons(rejected),
            "Pad requests to a supported batch size, or test with a batch of one sample.",
            list(rejected),
        )


def find_partial_export(report: Report) -> Iterator[Finding]:
    if report["partial"]:
        fraction = report["engine_share"]
        amount = "an unknown fraction" if fraction is None else format_percent(fraction)
        yield Finding(
            f"The export is partial: engines compute {amount} of the multiply-accumulates, and "
            f"the code of {format_paths(report['glue'])} stays in PyTorch.",
            format_reasons(report["glue"]),
            "Serve it inside your model with `load(dirpath).attach(model)`, or name a module that "
            "exports whole in `module=`.",
        )


def find_uncompiled_files(report: Report) -> Iterator[Finding]:
    for partition in (partition for partition in report["parts"] if partition["uncompiled"]):
        yield Finding(
            f"`{partition['name']}.onnx` was not compiled: {partition['uncompiled']}.",
            "So neither its kernels nor their precision are known.",
            "Run `lightning-trt build` on a machine with standard TensorRT.",
        )
