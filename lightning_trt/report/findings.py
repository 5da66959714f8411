"""All finding rules. To add one, write a generator of `Finding`s and list it in `RULES`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from lightning_trt.report import accuracy, coverage, performance, schema
from lightning_trt.report.explanation import Explanation
from lightning_trt.report.measurements import Finding

# A blocker means that the export is incorrect, or is not the one that was tested. A drawback means
# that it is correct but incomplete, slow or unchecked. A note does not change the verdict.
Severity = Literal["blocker", "drawback", "note"]


@dataclass(frozen=True)
class Rule:
    kind: str
    find: Callable[[Any], Iterator[Finding]]
    severity: Severity = "note"
    # What `find` takes: a report, or the `Explanation` of any ONNX file for the `inspect` command.
    subject_type: type = dict


def _create_pattern_rule(kind: str, template: str, fix: str) -> Rule:
    def find_pattern(explanation: Explanation) -> Iterator[Finding]:
        if names := explanation.patterns[kind]:
            totals = {
                "weighted": len(explanation.weighted_nodes),
                "adds": len(explanation.residual_adds),
            }
            yield Finding(template.format(count=len(names), **totals), "", fix, names)

    return Rule(kind, find_pattern, subject_type=Explanation)


# Findings are shown in this order.
RULES = (
    Rule("far_from_float", accuracy.find_accuracy_loss, "blocker"),
    Rule("rejected_call", coverage.find_rejected_calls, "blocker"),
    Rule("worse_after_training", accuracy.find_training_damage, "drawback"),
    Rule("unexported_module", coverage.find_unexported_modules, "drawback"),
    Rule("dropped_output", coverage.find_dropped_outputs, "drawback"),
    Rule("rejected_batch_1", coverage.find_batch_1_rejections, "drawback"),
    Rule("dominant_error", accuracy.find_dominant_error),
    Rule("clipping", accuracy.find_heavy_clipping),
    Rule("partial", coverage.find_partial_export, "drawback"),
    Rule("uncompiled", coverage.find_uncompiled_files, "drawback"),
    Rule("slower", performance.find_slowdown, "drawback"),
    Rule("slower", performance.find_autotuning_slowdown, "drawback"),
    Rule("more_traffic", performance.find_excess_traffic),
    Rule("compiled_in_float", performance.find_layers_compiled_in_float),
    Rule("float_island", performance.find_float_islands),
    Rule("fp32", performance.find_fp32_layers),
    Rule("reformats", performance.find_excess_reformats),
    Rule("larger", performance.find_size_increase),
    _create_pattern_rule(
        "float_layer",
        "Float layers: {count} of {weighted} weighted operators are not quantized.",
        "Quantize the input and the weight of each, unless it is in float for accuracy.",
    ),
    _create_pattern_rule(
        "float_skip",
        "Float skips: {count} of {adds} residual adds take their skip in float, which forces a "
        "float output from the convolution before them.",
        "Put Q/DQ on each skip input, and none between the convolution and the add.",
    ),
    _create_pattern_rule(
        "unequal_concat",
        "Unequal concat scales: {count} Concat nodes requantize their inputs.",
        "Give the inputs and the output of each one scale.",
    ),
    _create_pattern_rule(
        "fp32_remainder",
        "FP32 remainder: {count} nodes outside INT8 are FP32. A strongly typed build keeps those "
        "that it cannot fuse in FP32, which can make INT8 slower than FP16.",
        "Convert the graph to FP16, scales included, where its values fit.",
    ),
    _create_pattern_rule(
        "half_sums",
        "FP16 sums: {count} INT8 matrix products have an FP16 scale for each channel. "
        "TensorRT-RTX writes their integer sums as FP16 before it scales them, and those "
        "above 65,504 become infinite.",
        "Give each weight's DQ one scale, and apply the channels' ratios in a Mul after it.",
    ),
    _create_pattern_rule(
        "unfolded_batch_norm",
        "Unfolded BatchNorm: {count} BatchNormalization nodes follow a weighted operator, which "
        "leaves the folding to the compiler.",
        "Fold them into the weight scales and the bias.",
    ),
    _create_pattern_rule(
        "float_weights",
        "Float weights: {count} quantized operators store their weight in float, with Q/DQ. "
        "The engine is the same, but the file is two to four times as large.",
        "Store INT8 initializers, each with a DQ.",
    ),
)


def collect_findings(
    subject: schema.Report | Explanation, rules: Sequence[Rule] = RULES
) -> list[schema.Finding]:
    """Apply those of `rules` that take the type of `subject`."""
    return [
        {
            "kind": rule.kind,
            "message": finding.message,
            "detail": finding.detail,
            "remedy": finding.suggested_fix,
            "layers": list(finding.layers),
        }
        for rule in rules
        if isinstance(subject, rule.subject_type)
        for finding in rule.find(subject)
    ]


def get_first_finding(report: schema.Report, severity: Severity) -> schema.Finding | None:
    kinds = {rule.kind for rule in RULES if rule.severity == severity}
    if report["settings"].get("outputs"):  # The user chose which outputs to drop.
        kinds.discard("dropped_output")
    return next((finding for finding in report["findings"] if finding["kind"] in kinds), None)
