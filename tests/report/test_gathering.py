"""`gather_report`, and the metrics that are logged from its result."""

import json
import math
import subprocess
import sys
from dataclasses import replace

import pytest

from lightning_trt.build.selection import select_backend
from lightning_trt.report import OutputErrorSummary, add_metrics, gather_report, get_logger_metrics
from tests.report import samples


def test_logger_metrics_of_tested_engine_are_complete(healthy):
    assert get_logger_metrics(gather_report(healthy)) == {
        "engine/agreement": 0.99,
        "engine/relative_error": 0.01,
        "engine/float_agreement": 0.97,
        "engine/latency_ms": 2.0,
        "engine/latency_p99_ms": 3.0,
        "engine/throughput": 1000.0,
        "engine/speedup": 2.0,
        "engine/size_mb": 0.05,
    }


def test_logger_metrics_omit_unknown_values(healthy):
    measurements = replace(
        samples.remove_test_results(healthy), backend=select_backend("auto", use_cuda=False)
    )
    onnx_bytes = measurements.partitions[0].engine.onnx_path.stat().st_size
    assert get_logger_metrics(gather_report(measurements)) == {"engine/size_mb": onnx_bytes / 1e6}


def test_float_export_is_compared_with_float_model(tmp_path):
    measurements = samples.make_measurements(tmp_path, float_modules=samples.MODULES)
    report = gather_report(replace(measurements, points=(), simulation_error=None))
    assert report["precision"] == "float16"
    assert get_logger_metrics(report)["engine/agreement"] == 0.97
    assert [(row["name"], row["precision"]) for row in report["layers"]] == [
        (module, "float16") for module in samples.MODULES
    ]
    assert report["findings"] == []


def test_onnxruntime_backend_is_named_and_has_no_speedup(healthy):
    report = gather_report(replace(healthy, backend=select_backend("auto", use_cuda=False)))
    assert report["backend"]["name"] == "onnxruntime"
    assert report["backend"]["reason"] == "no CUDA device is in use"
    assert "says nothing about INT8" in report["backend"]["caveat"]
    assert report["speedup"] is None
    assert (report["engine"]["latency_ms"], report["baseline"]["latency_ms"]) == (2, 4)


def test_report_is_strict_json_with_non_finite_measurements(healthy):
    measurements = replace(
        samples.replace_point(healthy, "net.a", amax=math.inf, output_error=math.nan),
        simulation_error=OutputErrorSummary(math.inf, None, 8),
    )
    report = add_metrics(gather_report(measurements), {"loss": math.nan})
    assert json.loads(json.dumps(report, allow_nan=False)) == report
    assert report["format"] == 2
    assert list(report)[-1] == "findings"
    assert report["metrics"] == {"loss": None}
    assert "engine/relative_error" not in get_logger_metrics(report)


def test_size_components_sum_to_total(healthy):
    report = gather_report(healthy)
    (partition,) = healthy.partitions
    weight_count = 4 * 32 * 32 * 9
    for key, engine in (("engine", partition.engine), ("baseline", partition.baseline)):
        sizes = report[key]["onnx_bytes"]
        assert sizes["weights"] + sizes["rest"] == sizes["total"] == engine.onnx_path.stat().st_size
    # Zero points, then scales.
    assert report["engine"]["stored_bytes"] == {"int8": weight_count + 33, "float16": 2 * 33}
    assert report["baseline"]["onnx_bytes"]["weights"] == 2 * weight_count
    assert report["engine"]["engine_bytes"] == {"total": 50_000, "weights": 40_000, "rest": 10_000}


@pytest.mark.parametrize("weights_bytes", [None, 50_001])
def test_engine_size_is_not_split_without_valid_weight_size(healthy, weights_bytes):
    report = gather_report(samples.replace_build(healthy, weights_bytes=weights_bytes))
    sizes = report["engine"]["engine_bytes"]
    assert sizes == {"total": 50_000, "weights": None, "rest": None}


def test_partition_values_are_summed_only_if_all_are_known(tmp_path):
    measurements = samples.make_partial_measurements(tmp_path)
    report = gather_report(measurements)
    assert (report["partial"], report["engine_share"]) == (True, 0.75)
    assert report["glue"] == {"net": "it branches on its data"}
    assert (report["engine"]["latency_ms"], report["engine"]["throughput"]) == (4, None)
    assert report["engine"]["engine_bytes"]["total"] == 100_000

    first, second = measurements.partitions
    second = replace(second, engine=replace(second.engine, latency=None), baseline=None)
    report = gather_report(replace(measurements, partitions=(first, second)))
    assert report["engine"]["latency_ms"] is report["baseline"] is report["speedup"] is None
    assert report["parts"][0]["engine"]["throughput"] == 1000


def test_report_package_does_not_import_torch():
    code = "import sys, lightning_trt.report; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
