"""The condition and the text of each kind of finding."""

from dataclasses import replace

import onnx_ir as ir
import pytest

from lightning_trt.build.backend import Build
from lightning_trt.build.selection import select_backend
from lightning_trt.report import contents, gather_report
from lightning_trt.runtime.tensorrt.layers import Layer
from lightning_trt.runtime.timing import Latency
from tests.report import samples
from tests.report.samples import make_kernel, replace_build, replace_engine, replace_point


def list_finding_kinds(measurements):
    return [finding["kind"] for finding in gather_report(measurements)["findings"]]


def get_single_finding(measurements, kind):
    (finding,) = gather_report(measurements)["findings"]
    assert finding["kind"] == kind
    return finding


def test_healthy_export_has_no_findings(healthy):
    assert list_finding_kinds(healthy) == []
    assert list_finding_kinds(samples.remove_test_results(healthy)) == []


def test_excluded_inner_layers_are_reported_as_float_island(tmp_path):
    measurements = samples.make_measurements(tmp_path, float_modules=["net.b", "net.c"])
    finding = get_single_finding(measurements, "float_island")
    assert finding["layers"] == ["net.b", "net.c"]
    assert "take it out of `exclude`" in finding["remedy"]
    assert list_finding_kinds(samples.remove_test_results(measurements)) == ["float_island"]


def test_float_layer_not_excluded_by_user_is_not_reported(tmp_path):
    measurements = samples.make_measurements(tmp_path, float_modules=["net.b"])
    sensitive = replace_point(measurements, "net.b", reason="sensitive", is_excluded=False)
    assert list_finding_kinds(sensitive) == []


def test_float_ends_side_heads_and_tiny_layers_are_not_islands(tmp_path):
    float_ends = samples.make_measurements(tmp_path, float_modules=["net.a", "net.d"])
    assert list_finding_kinds(float_ends) == []
    side_head = samples.make_measurements(tmp_path, float_modules=["net.b"], sources={"net.c": 1})
    assert list_finding_kinds(side_head) == []
    tiny_layer = replace_point(
        samples.make_measurements(tmp_path, float_modules=["net.b"]), "net.b", macs=1
    )
    assert list_finding_kinds(tiny_layer) == []


def test_int8_layer_compiled_in_float_is_reported(healthy):
    layers = [
        make_kernel(module, "float16" if module == "net.b" else "int8")
        for module in samples.MODULES
    ]
    finding = get_single_finding(replace_build(healthy, layers=tuple(layers)), "compiled_in_float")
    assert finding["layers"] == ["net.b"]
    assert "add `['net.b']` to `exclude`" in finding["remedy"]


def test_reformats_beyond_inputs_and_outputs_are_reported(healthy):
    layers = healthy.partitions[0].engine.build.layers
    reformat = Layer("copy", "Reformat", "float16", ("net.b/QuantizeLinear_0",))
    assert list_finding_kinds(replace_build(healthy, layers=layers + (reformat,) * 3)) == []
    finding = get_single_finding(
        replace_build(healthy, layers=layers + (reformat,) * 6), "reformats"
    )
    assert "6 of the 10 layers" in finding["message"]
    assert finding["layers"] == ["net.b"]


def test_slower_engine_is_reported_only_for_meaningful_latency(healthy):
    slow_measurements = replace_engine(healthy, latency=Latency(5.0, 6.0, 100))
    finding = get_single_finding(slow_measurements, "slower")
    assert "slower than FP16: 5 ms against 4 ms" in finding["message"]
    cpu_measurements = replace(
        slow_measurements, backend=select_backend("onnxruntime", use_cuda=False)
    )
    assert list_finding_kinds(cpu_measurements) == []
    assert list_finding_kinds(replace_engine(healthy, latency=Latency(4.1, 6.0, 100))) == []


def test_larger_engine_is_reported_with_size_breakdown(tmp_path):
    measurements = replace_build(
        samples.make_measurements(tmp_path, float_modules=["net.a"]), engine_bytes=200_000
    )
    finding = get_single_finding(measurements, "larger")
    assert "200.0 kB against 90.0 kB, although its weights take 50% as much" in finding["message"]
    assert "Weights take 40.0 kB against 80.0 kB" in finding["detail"]
    assert "160.0 kB against 10.0 kB" in finding["detail"]
    assert finding["layers"] == ["net.a"]
    finding = get_single_finding(replace_build(measurements, weights_bytes=None), "larger")
    assert "did not say" in finding["detail"]


def test_larger_engine_is_not_reported_for_cpu_backend(healthy):
    measurements = replace_build(healthy, engine_bytes=200_000)
    cpu_measurements = replace(measurements, backend=select_backend("onnxruntime", use_cuda=False))
    assert list_finding_kinds(cpu_measurements) == []


def test_onnx_sizes_are_compared_without_compiler(healthy, tmp_path):
    larger = samples.make_partition_measurements(tmp_path / "larger", samples.MODULES * 3)
    larger_path = larger.engine.onnx_path
    finding = get_single_finding(
        replace_engine(healthy, onnx_path=larger_path, build=Build()), "larger"
    )
    assert "ONNX file is larger" in finding["message"]


def test_clipping_is_reported_only_with_large_error(healthy):
    finding = get_single_finding(
        replace_point(healthy, "net.c", clipped_fraction=0.08, local_error=0.2), "clipping"
    )
    assert "8.0% of the values are clipped at `net.c`" in finding["message"]
    harmless_clipping = replace_point(healthy, "net.c", clipped_fraction=0.08, local_error=0.015)
    assert list_finding_kinds(harmless_clipping) == []


def test_dominant_layer_of_large_error_is_reported(healthy):
    measurements = replace_point(healthy, "net.c", output_error=0.1)
    finding = get_single_finding(measurements, "dominant_error")
    assert "`net.c` causes 97.1%" in finding["message"]
    assert "add `['net.c']` to `exclude`" in finding["remedy"]
    assert list_finding_kinds(replace_point(measurements, "net.d", output_error=0.1)) == []
    assert list_finding_kinds(replace_point(healthy, "net.c", output_error=0.03)) == []


def test_fp32_region_is_reported(tmp_path):
    measurements = samples.make_measurements(tmp_path, dtype="float32")
    assert get_single_finding(measurements, "fp32")["layers"] == list(samples.MODULES)
    assert gather_report(measurements)["baseline_precision"] == "float32"
    for float_dtype in ("float16", "float32"):
        configured = replace(measurements, settings={"float_dtype": float_dtype})
        suggested_fix = get_single_finding(configured, "fp32")["remedy"]
        assert ("float_dtype" in suggested_fix) == (float_dtype == "float32")


@pytest.mark.parametrize(("last_node", "expected"), [("Add(s, x)", True), ("Softmax(s)", False)])
def test_fp32_output_scaling_is_recognized(last_node, expected):
    header = '<ir_version: 10, opset_import: ["" : 21]>'
    text = f"{header} g (float[4] x) => (float[4] y) {{ s = Mul(x, x)  y = {last_node} }}"
    assert contents._is_output_scaling(ir.from_onnx_text(text).graph[0]) == expected


def test_partial_export_is_reported(tmp_path):
    finding = get_single_finding(samples.make_partial_measurements(tmp_path), "partial")
    assert "75.0% of the multiply-accumulates" in finding["message"]
    assert finding["detail"] == "`net`: it branches on its data."
