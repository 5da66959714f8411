"""The HTML page and the terminal summary of a report."""

import json
from dataclasses import replace

import pytest

from lightning_trt.build.selection import select_backend
from lightning_trt.report import (
    Origin,
    add_metrics,
    format_report,
    formatting,
    gather_report,
)
from lightning_trt.runtime.timing import Latency
from tests.report import samples
from tests.report.pages import MARKUP, ReportPage


def test_write_report_creates_json_and_offline_page(healthy, tmp_path):
    directory = tmp_path / "export"
    page = ReportPage(directory, healthy, {"accuracy": 0.9125})
    assert sorted(path.name for path in directory.iterdir()) == ["report.html", "report.json"]
    assert json.loads((directory / "report.json").read_text()) == add_metrics(
        gather_report(healthy), {"accuracy": 0.9125}
    )
    fragments = "Can ship", "0.9125", "99.0%", "[batch: 1..", "2.00×", "40.0 kB + 10.0 kB", "net.d"
    offsets = list(map(page.text.index, fragments))
    assert offsets == sorted(offsets)
    assert "svg" in page.tags
    assert not {"script", "link", "img"} & set(page.tags)
    anchors = {f"#{value}" for name, value in page.attributes if name == "id"}
    assert {value for name, value in page.attributes if name in ("href", "src")} <= anchors


def test_untested_report_shows_no_measurements(healthy, tmp_path):
    measurements = samples.remove_test_results(healthy)
    for text in (
        ReportPage(tmp_path, measurements).text,
        format_report(gather_report(measurements)),
    ):
        assert "real precision is unknown" in text
        assert not any(word in text for word in ("None", "latency", "agreement", "baseline"))


def test_user_text_is_escaped(tmp_path):
    measurements = samples.make_partial_measurements(tmp_path, reason=f"{MARKUP} `{MARKUP}`")
    measurements = samples.replace_point(
        measurements, "net.body.a", name=MARKUP, reason=MARKUP, clipped_fraction=0.5
    )
    measurements = replace(
        measurements, origin=Origin(MARKUP, MARKUP), settings={"exclude": [MARKUP]}
    )
    metrics = {f"\x1b[2J\n{MARKUP}": 1.0}
    page = ReportPage(tmp_path, measurements, metrics)
    assert not {"script", "img"} & set(page.tags)
    assert page.text.count(MARKUP) >= 8
    text = format_report(add_metrics(gather_report(measurements), metrics))
    assert MARKUP[:40] in text
    assert "\x1b" not in text


def test_report_files_contain_no_absolute_path(tmp_path):
    measurements = samples.make_partial_measurements(
        tmp_path, reason=f'it fails in "{tmp_path}/net.py", line 3'
    )
    backend = replace(measurements.backend, reason=r"C:\Users\me\nvinfer.dll does not load")
    page = ReportPage(tmp_path, replace(measurements, backend=backend))
    assert '"net.py", line 3' in page.text
    assert "because nvinfer.dll does not load" in page.text
    for name in ("report.json", "report.html"):
        assert tmp_path.name not in (tmp_path / name).read_text(encoding="utf-8")


def test_terminal_summary_shows_backend_and_baseline(healthy):
    backend = select_backend("auto", use_cuda=False)
    text = format_report(gather_report(replace(healthy, backend=backend)))
    lines = [" ".join(line.split()) for line in text.splitlines()]
    line_index = lines.index("INT8 export. Backend: onnxruntime, because no CUDA device is in use.")
    assert "says nothing about INT8" in lines[line_index + 1]
    assert "Median latency, batch 2 2 ms 4 ms" in lines
    assert "Engine (weights) 50.0 kB (40.0 kB) 90.0 kB (80.0 kB)" in lines
    assert lines[-1] == "No findings."


def test_terminal_summary_is_truncated_and_page_is_complete(tmp_path):
    measurements = samples.make_measurements(tmp_path, float_modules=["net.b"], dtype="float32")
    measurements = samples.replace_point(
        measurements, "net.c", clipped_fraction=0.2, local_error=0.4
    )
    measurements = samples.replace_point(measurements, "net.d", output_error=0.3)
    measurements = samples.replace_build(measurements, engine_bytes=10**6)
    measurements = replace(
        samples.replace_engine(measurements, latency=Latency(9, 9, 9)),
        manifest=replace(
            measurements.manifest, fallback_modules={"net": "it branches on its data"}
        ),
    )
    metrics = {f"metric_{index}": 0.5 for index in range(200)}
    report = add_metrics(gather_report(measurements), metrics)
    lines = format_report(report).splitlines()
    assert len(lines) <= 32
    assert max(map(len, lines)) <= 100
    shown_count = sum(line.startswith("  - ") for line in lines[:-1])
    assert lines[-1] == f"  - {len(report['findings']) - shown_count} more in report.html."
    text = ReportPage(tmp_path, measurements, metrics).text
    assert all(finding["remedy"].replace("`", "") in text for finding in report["findings"])


@pytest.mark.parametrize(
    ("fraction", "text"),
    [(0, "0%"), (1e-6, "<0.01%"), (0.0005, "0.05%"), (0.99996, ">99.9%"), (1, "100%")],
)
def test_percentage_does_not_round_to_zero_or_hundred(fraction, text):
    assert formatting.format_percent(fraction) == text
