"""The precision that the report assigns to each layer."""

from dataclasses import replace

import pytest

from lightning_trt.build.selection import select_backend
from lightning_trt.report import PointMeasurements, gather_report
from tests.report import samples
from tests.report.samples import make_kernel, make_point


def get_precisions(measurements):
    return {row["name"]: row["precision"] for row in gather_report(measurements)["layers"]}


def test_precision_comes_from_compiler(tmp_path):
    pytest.importorskip("tensorrt_rtx")
    measurements = samples.make_measurements(tmp_path, float_modules=["net.c"])
    (partition,) = measurements.partitions
    build = select_backend("onnxruntime", use_cuda=False).build(
        partition.engine.onnx_path, partition.partition
    )
    assert get_precisions(samples.replace_engine(measurements, build=build)) == {
        "net.a": "int8",
        "net.b": "int8",
        "net.c": "float16",
        "net.d": "int8",
    }


def test_precision_is_unknown_without_build(healthy):
    rows = gather_report(samples.remove_test_results(healthy))["layers"]
    assert [(row["planned"], row["precision"]) for row in rows] == [("int8", "unknown")] * 4


def test_precision_comes_from_multiplying_kernel(healthy):
    layers = (
        make_kernel("net.a", "float32", "kgen"),
        make_kernel("net.a", "int8", "correlation"),
        make_kernel("net.b", "float32", "Reformat"),
        make_kernel("net.b", "int8", "kgen"),
        make_kernel("net.c", "float32", "kgen"),
        make_kernel("net.c", "int8", "kgen"),
        make_kernel("net.d", "float32", "kgen"),
        make_kernel("net.d", "float16", "runtime_fusion"),
    )
    precisions = get_precisions(samples.replace_build(healthy, layers=layers))
    assert list(precisions.values()) == ["int8", "int8", "unknown", "float16"]


def test_nodes_of_one_module_map_to_shared_or_separate_points(tmp_path):
    measurements = samples.make_measurements(tmp_path, ("net.a", "net.a"))
    layers = make_kernel("net.a"), make_kernel("net.a", "float16", node_index=1)
    measurements = samples.replace_build(measurements, layers=layers)
    assert get_precisions(measurements) == {"net.a": "mixed"}
    points = make_point("net.a"), make_point("net.a", name="net.a:conv1")
    measurements = samples.make_measurements(
        tmp_path, ("net.a", "net.a"), points=("net.a", "net.a:conv1")
    )
    measurements = samples.replace_build(measurements, layers=layers)
    assert get_precisions(replace(measurements, points=points)) == {
        "net.a": "int8",
        "net.a:conv1": "float16",
    }


def test_node_named_after_batch_norm_maps_to_its_point(tmp_path):
    measurements = samples.make_measurements(
        tmp_path, ("net.a", "net.bn"), ["net.bn"], points=("net.a", "net.conv")
    )
    measurements = samples.replace_point(measurements, "net.bn", name="net.conv", module="net.conv")
    assert get_precisions(measurements) == {"net.a": "int8", "net.conv": "float16"}


def test_skip_connection_has_no_precision_and_unused_layer_no_row(healthy):
    skip = make_point("net", name="net:add0.1", kind="add", macs=0)
    unused = PointMeasurements("net.out_proj", "net.out_proj", "linear", 0)
    precisions = get_precisions(replace(healthy, points=(*healthy.points, skip, unused)))
    assert precisions == dict.fromkeys(samples.MODULES, "int8") | {"net:add0.1": None}


def test_layer_in_fallback_module_is_reported_as_pytorch(tmp_path):
    rows = gather_report(samples.make_partial_measurements(tmp_path))["layers"]
    assert [(row["part"], row["precision"]) for row in rows] == [
        ("net.body", "int8"),
        ("net.body", "int8"),
        (None, "pytorch"),
        ("net.head", "int8"),
    ]
