"""Stored and newly gathered reports have exactly the keys and the types of `Report`."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
from pydantic import TypeAdapter

from lightning_trt.build.autotuning import Autotuning, Trial
from lightning_trt.report import Report, add_metrics, gather_report, read_report
from lightning_trt.report.findings import RULES
from lightning_trt.report.metrics import MetricInfo
from lightning_trt.verify.results import Coverage
from tests.report import samples

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
REPORT_ADAPTER = TypeAdapter(Report)


def assert_matches_schema(report):
    # Validation raises for a missing key, and drops an unknown one.
    assert REPORT_ADAPTER.validate_json(json.dumps(report), strict=True) == report


@pytest.mark.parametrize(
    "name", ["format-1", "format-2", "format-2/mixed", "format-2/fp8-fallback", "manifest-3"]
)
def test_stored_report_matches_schema(name):
    assert_matches_schema(read_report(STORED_DIRECTORY / name / "export"))


def test_tested_report_matches_schema(healthy):
    trials = Trial((), 2.0), Trial(("float_stem",), failure="the output differs")
    measurements = samples.replace_build(healthy, autotuning=Autotuning(trials, 0, trials[0], "x"))
    measurements = samples.replace_engine(measurements, kernel_times={"net.a": 0.5})
    coverage = Coverage(None, {"a": "rejected"}, {"b": None}, {"c": ("y",)}, {"d": "rejected"})
    report = add_metrics(
        gather_report(replace(measurements, coverage=coverage)),
        {"acc": 0.9, "loss": float("nan")},
        {"acc": 0.9, "loss": 0.1},
        {"acc": 0.01},
        metric_info={"acc": MetricInfo(1, varies=True)},
    )
    assert report["findings"] and report["parts"][0]["kernel_costs"]
    assert_matches_schema(report)


def test_untested_partial_report_matches_schema(tmp_path):
    measurements = samples.remove_test_results(samples.make_partial_measurements(tmp_path))
    assert_matches_schema(gather_report(measurements))


def test_documented_finding_kinds_equal_report_rules(pytestconfig):
    page = (pytestconfig.rootpath / "docs/report.md").read_text("utf-8")
    table = page.partition("\n## Findings")[2].partition("\n## ")[0]
    kinds = {rule.kind for rule in RULES if rule.subject_type is dict}
    assert set(re.findall(r"^\| `(\w+)`", table, re.MULTILINE)) == kinds
