"""Kernel times and memory traffic in the report."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from lightning_trt.build.selection import select_backend
from lightning_trt.report import format_report, gather_report, read_report, write_report
from lightning_trt.runtime.tensorrt.layers import Layer
from tests.report import samples
from tests.report.pages import MARKUP, ReportPage


def make_estimate(measurements, traffic_bytes, baseline_traffic_bytes):
    """Return `measurements` as tested on ONNX Runtime, with `traffic_bytes` for each kernel."""

    def set_pinned_layers(built_file, byte_count):
        layers = tuple(
            replace(layer, traffic_bytes=byte_count) for layer in built_file.build.layers
        )
        return replace(built_file, latency=None, pinned_layers=layers)

    (partition,) = measurements.partitions
    engine = set_pinned_layers(partition.engine, traffic_bytes)
    partition = replace(
        partition,
        engine=engine,
        baseline=set_pinned_layers(partition.baseline, baseline_traffic_bytes),
    )
    return replace(
        measurements, partitions=(partition,), backend=select_backend("auto", use_cuda=False)
    )


def test_traffic_is_shown_as_estimate_with_baseline(healthy, tmp_path):
    measurements = make_estimate(healthy, 1000, 2000)
    report = gather_report(measurements)
    assert [report[key]["memory_traffic_bytes"] for key in ("engine", "baseline")] == [4000, 8000]
    assert report["tested"] and report["findings"] == []
    lines = [" ".join(line.split()) for line in format_report(report).splitlines()]
    assert "Memory traffic (estimate), batch 2 4.0 kB 8.0 kB" in lines
    text = ReportPage(tmp_path, measurements).text
    assert "no GPU has run them" in text and "net.a: 1.0 kB" in text
    assert "Median latency" not in text


def test_higher_traffic_is_reported_without_changing_verdict(healthy):
    measurements = make_estimate(healthy, 3000, 2000)
    report = gather_report(measurements)
    (finding,) = report["findings"]
    assert finding["message"].startswith("FP16 may be faster: INT8 has an estimated 12.0 kB")
    assert report["verdict"] == gather_report(make_estimate(healthy, 1000, 2000))["verdict"]
    assert gather_report(replace(measurements, backend=samples.TENSORRT))["findings"] == []


def test_kernel_times_override_traffic_and_names_are_escaped(healthy, tmp_path):
    layers = (Layer("k", MARKUP, "int8", (f"{MARKUP}/Conv_0",), 1000), Layer("w", "wait", None, ()))
    measurements = samples.replace_build(healthy, layers=layers)
    measurements = samples.replace_engine(
        measurements, kernel_times={"k": 0.75, "{ForeignNode}": 0.25}
    )
    rows = gather_report(measurements)["parts"][0]["kernel_costs"]
    assert [(row["name"], row["time_ms"]) for row in rows] == [("k", 0.75), ("{ForeignNode}", 0.25)]
    page = ReportPage(tmp_path, measurements)
    assert f"{MARKUP}: 0.75 ms" in page.text and "75.0%" in page.text
    assert not {"script", "img"} & set(page.tags)


@pytest.mark.parametrize("name", ["format-1/export", "format-2/export", "format-2/mixed/export"])
def test_stored_report_renders(name):
    shutil.copytree(Path(__file__).parents[1] / "stored" / name, "export")
    report = read_report("export")
    assert report["engine"]["memory_traffic_bytes"] is None
    write_report("export", report)
    assert report["verdict"]["title"] in format_report(report)
    assert read_report("export") == report
