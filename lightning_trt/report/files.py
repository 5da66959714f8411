"""Write the report into its export directory, and read and migrate it."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from lightning_trt.artifact.export_store import REPORT_NAMES, StrPath, write_file
from lightning_trt.errors import LightningTRTError, check_format
from lightning_trt.messages import describe_exception
from lightning_trt.report.findings import RULES, collect_findings
from lightning_trt.report.page import render_page
from lightning_trt.report.schema import FORMAT, Report
from lightning_trt.report.verdict import compute_verdict


def write_report(directory: StrPath, report: Report) -> None:
    """Write report.json and report.html, each atomically."""
    texts = json.dumps(report, indent=2, allow_nan=False) + "\n", render_page(report)
    for name, text in zip(REPORT_NAMES, texts, strict=True):
        write_file(directory, name, text.encode(errors="replace"))


def read_report(directory: StrPath) -> Report | None:
    """Return the report of `directory` in the current format, or None if it has none."""
    if not (path := Path(directory, REPORT_NAMES[0])).exists():
        return None
    try:
        stored = json.loads(path.read_bytes())
        check_format(path, stored["format"], FORMAT)
        stored = _add_missing_fields(stored)
        return _migrate_format_1(stored) if stored["format"] == 1 else stored
    except (ValueError, LookupError, TypeError) as error:
        raise LightningTRTError(
            f"{path} is damaged ({describe_exception(error)}). `trainer.test` writes it again."
        ) from error


def _add_missing_fields(stored: Any) -> Any:
    """Return `stored` with empty values for the fields that were added within format 2."""
    defaults: Any = {"kernel_costs": [], "lowerings": [], "autotuning": None, "constants": []}
    for owner in (stored, *stored["parts"]):
        for costs in filter(None, (owner["engine"], owner["baseline"])):
            costs.setdefault("memory_traffic_bytes", None)
    stored["parts"] = [defaults | partition for partition in stored["parts"]]
    stored["layers"] = [{"lowered": False} | row for row in stored["layers"]]
    for summary in filter(None, stored["closeness"].values()):
        summary.setdefault("worst_call_error", None)
    return {"coverage": None, "metric_info": {}, "training_metrics": {}} | stored


def _migrate_format_1(old: Any) -> Report:
    """Add empty values for the fields that format 1 lacks, and keep its findings."""
    defaults: Any = {"uncompiled": None, "takes": [], "conditions": [], "gives": []}
    details = {"error_of": None, "agreement_of": None, "counted": "top classes", "choices": None}
    report: Report = old | {
        "format": FORMAT,
        "origin": dict.fromkeys(("model", "checkpoint", "date", "version")) | {"lightning": True},
        "settings": {},
        "tested": old["engine"]["latency_ms"] is not None,
        "float_metrics": {},
        "tolerance": None,
        "closeness": {key: error and error | details for key, error in old["closeness"].items()},
        "parts": [defaults | partition for partition in old["parts"]],
        "layers": [{"excluded": False, "held": False} | row for row in old["layers"]],
    }
    # Format 1 had no verdict, and so none of the rules that block one.
    blockers = [rule for rule in RULES if rule.severity == "blocker"]
    report["findings"] = collect_findings(report, blockers) + old["findings"]
    report["verdict"] = compute_verdict(report)
    return report
