"""Compute a report's verdict: whether the export can ship, and the first action to take.

The verdict is the worst that any measurement implies, and "Can ship" needs an informative metric.
"""

from __future__ import annotations

from lightning_trt.report import accuracy, metrics
from lightning_trt.report.findings import get_first_finding
from lightning_trt.report.formatting import format_agreement, format_error
from lightning_trt.report.schema import Report, Status, Verdict

UNTESTED: Verdict = {
    "status": "untested",
    "title": "Not tested yet",
    "reason": "The file has been checked on a few samples, but not on your test data.",
    "first": "Run `export.compare(trainer, model, ...)`, or `trainer.test`.",
}
_MAX_SHOWN_METRICS = 3


def compute_verdict(report: Report) -> Verdict:
    if blocker := get_first_finding(report, "blocker"):
        return _create_verdict("stop", "Do not ship yet", blocker["message"], blocker["remedy"])
    if not report["tested"]:
        return UNTESTED.copy()
    float_error = report["closeness"]["float"]
    classes_differ = accuracy.has_disagreement(float_error, metrics.SCORE_DECREASE)
    changes = metrics.rank_changes(metrics.get_changes(report))
    defects = {change.name: change.explain_uninformative(classes_differ) for change in changes}
    informative = next((change for change in changes if defects[change.name] is None), None)
    if informative is not None:
        reason = f"On the engine, {informative}."
    elif float_error is not None:
        format_summary = format_error if float_error["agreement"] is None else format_agreement
        reason = f"Against the float model, {format_summary(float_error)}."
    else:
        reason = "Rounding explains how its outputs differ from the float model's."
    if drawback := get_first_finding(report, "drawback"):
        reason = f"{reason} {drawback['message']}"
        return _create_verdict("check", "Can ship, with a drawback", reason, drawback["remedy"])
    if informative is None:
        if defects:
            items = [f"`{name}` {defect}" for name, defect in defects.items()][:_MAX_SHOWN_METRICS]
            action = f"Log a metric that shows the quality of the outputs: {'; '.join(items)}."
        elif report["origin"]["lightning"]:
            action = "Run `export.compare(trainer, model, ...)` to see your metrics beside float's."
        else:
            action = "Measure your own metric on `lightning_trt.load(dirpath)`."
        return _create_verdict("check", "Can ship if your metric holds", reason, action)
    if change := next((change for change in changes if change.is_unexplained), None):
        reason = f"On the engine, {change}."
        action = f"Check `{change.name}`, which has no known direction, or give it a `tolerance`."
        return _create_verdict("check", "Can ship if your metric holds", reason, action)
    if report["backend"]["runs_engine"]:
        action = "Copy the directory to the target, and run `lightning-trt build` there."
    else:
        action = "No GPU has run it. On the target, run `lightning-trt build` and `bench`."
    return _create_verdict("ship", "Can ship", reason, action)


def _create_verdict(status: Status, title: str, reason: str, action: str) -> Verdict:
    return {"status": status, "title": title, "reason": reason, "first": action}
