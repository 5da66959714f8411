"""The verdict of a report, from logged metrics and the output error."""

import math
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from lightning_trt import LightningTRTError
from lightning_trt.cli import main
from lightning_trt.report import (
    Origin,
    OutputErrorSummary,
    add_metrics,
    format_report,
    gather_report,
    read_report,
    write_report,
)
from lightning_trt.report.metrics import MetricChange, MetricInfo
from tests.artifact import graphs
from tests.report import samples


def test_worst_call_decides_the_verdict_despite_a_small_mean_error(healthy):
    summary = OutputErrorSummary(0.08, None, 64, worst_call_error=0.3)
    verdict = gather_report(replace(healthy, float_error=summary))["verdict"]
    assert verdict["status"] == "stop"
    assert re.search(r"error of 8(\.0)?% \(worst call: 30(\.0)?%\)", verdict["reason"])


def get_status(measurements, *metrics):
    return add_metrics(gather_report(measurements), *metrics or [{}])["verdict"]["status"]


@pytest.mark.parametrize(
    ("direction", "names"),
    [
        (1, ["val_acc", "test/mAP_50", "acc1", "test_MulticlassJaccardIndex", "F1Score", "top1"]),
        (
            -1,
            [
                "val_loss/dataloader_idx_0",
                "test_RMSE",
                "MeanAbsoluteError",
                "dice_loss",
                "iou_loss",
                "top1_error",
            ],
        ),
        (0, ["peak", "neg_loss", "mapped", "answer", "error_detection_f1", "loss_iou"]),
    ],
)
def test_metric_direction_is_inferred_from_name(direction, names):
    assert {MetricChange(name, 0, 0).direction for name in names} == {direction}


def test_verdict_is_worst_of_metrics_loss_and_output_error(healthy):
    inaccurate = replace(healthy, float_error=OutputErrorSummary(0.1, 0.7, 64, prediction_count=64))
    assert get_status(samples.remove_test_results(healthy)) == "untested"
    assert get_status(healthy, {"acc": 0.9}) == "check"
    assert get_status(inaccurate, {"acc": 0.9}) == "stop"
    assert get_status(inaccurate, {"acc": 0.91}, {"acc": 0.9}) == "stop"
    assert get_status(healthy, {"acc": 0.9, "loss": 0.02}, {"acc": 0.9, "loss": 0.01}) == "ship"
    assert get_status(healthy, {"acc": 0.9, "mcc": 0.4}, {"acc": 0.9, "mcc": 0.9}) == "check"
    assert get_status(healthy, {"acc": 0.9, "loss": 0.4}, {"acc": 0.9, "loss": 0.3}) == "stop"
    assert get_status(healthy, {"acc": 0.9, "mse": 0.02}, {"acc": 0.9, "mse": 0.01}) == "stop"
    assert (
        get_status(healthy, {"acc": 0.9, "f1": 0.5}, {"acc": 0.9, "f1": 0.9}, {"acc": 0}) == "stop"
    )
    assert get_status(healthy, {"error_detection_f1": 0.6}, {"error_detection_f1": 1}) == "stop"
    assert get_status(healthy, {"acc": 0.8}, {"acc": 0.9}) == "stop"
    assert get_status(healthy, {"acc": 0.8}, {"acc": 0.9}, 0.1) == "ship"
    assert get_status(healthy, {"acc": 0.95}, {"acc": 0.9}, {"acc": 0}) == "ship"
    assert get_status(healthy, {"peak": 0.95}, {"peak": 0.9}, {"peak": 0.01}) == "stop"
    assert get_status(healthy, {"loss": math.nan}, {"loss": 0.9}) == "stop"


@pytest.mark.parametrize(
    ("name", "float_value", "quantized_value", "info", "expected_reason"),
    [
        ("iou", math.nan, math.nan, MetricInfo(), "is not finite"),
        ("recall", 0, 0, MetricInfo(), "is zero"),
        ("acc", 0.5, 0.5, MetricInfo(varies=False), "is constant"),
        ("loss", 0.5, 0.5, MetricInfo(), "is constant"),
        ("peak", 0.5, 0.501, MetricInfo(), "no known direction"),
        ("acc", 0.9, 0.899, MetricInfo(1, True, stale=True), "reset()"),
    ],
)
def test_uninformative_metric_does_not_affect_verdict(
    healthy, name, float_value, quantized_value, info, expected_reason
):
    def get_verdict(agreement):
        report = gather_report(
            replace(healthy, float_error=OutputErrorSummary(0.02, agreement, 64))
        )
        report = add_metrics(
            report, {name: quantized_value}, {name: float_value}, metric_info={name: info}
        )
        return report["verdict"]

    assert get_verdict(1.0)["status"] == "check" and expected_reason in get_verdict(1.0)["first"]
    assert get_verdict(0.6)["status"] == "stop"


@pytest.mark.parametrize(
    ("agreement", "varies", "expected"),
    [(1.0, False, "ship"), (0.95, True, "ship"), (0.95, False, "check")],
)
def test_unchanged_accuracy_counts_if_it_varies_or_classes_agree(
    healthy, agreement, varies, expected
):
    report = gather_report(replace(healthy, float_error=OutputErrorSummary(0.02, agreement, 64)))
    info = {"acc": MetricInfo(varies=varies)}
    report = add_metrics(report, {"acc": 1}, {"acc": 1}, metric_info=info)
    assert report["verdict"]["status"] == expected


def test_triton_rejects_stop_verdict_without_force(healthy, capsys):
    graphs.publish_export(
        "export", (healthy.partitions[0].engine.onnx_path, healthy.partitions[0].partition)
    )
    write_report("export", add_metrics(gather_report(healthy), {"acc": 0.5}, {"acc": 0.9}))
    command = ["triton", "export", "models", "--onnx"]
    assert main(command) == 1 and not Path("models").exists()
    assert re.search(r"Do not ship yet.*`acc`.*`--force`", capsys.readouterr().err)
    assert main([*command, "--force"]) == 0 and Path("models/model/1/model.onnx").exists()


def test_single_disagreement_in_few_samples_does_not_stop(healthy):
    output_error = OutputErrorSummary(0.02, 0.75, 4, prediction_count=4)
    assert get_status(replace(healthy, float_error=output_error)) == "check"


def test_far_from_float_is_first_finding_with_applicable_fix(tmp_path):
    measurements = samples.replace_point(
        samples.make_partial_measurements(tmp_path), "net.body.b", output_error=0.5
    )
    large_error = OutputErrorSummary(0.5, None, 64, error_output=("net.body", "boxes"))
    measurements = replace(
        measurements, float_error=large_error, simulation_error=OutputErrorSummary(0.01, None, 64)
    )
    report = add_metrics(gather_report(measurements), {"map": 0.31})
    assert [finding["kind"] for finding in report["findings"]] == ["far_from_float", "partial"]
    assert format_report(report).startswith(
        "Do not ship yet. The engine is far from the float model"
    )
    assert "`boxes` of `net.body.onnx`" in report["verdict"]["reason"]
    assert "tolerance={'map': 0.006}" in report["verdict"]["first"]
    tolerance_report = gather_report(
        samples.replace_point(measurements, "net.body.a", is_float_for_tolerance=True)
    )
    assert "a smaller `tolerance`" in tolerance_report["verdict"]["first"]
    api_report = gather_report(replace(measurements, origin=Origin(lightning=False)))
    assert "add `['net.body.b']` to `exclude`" in api_report["verdict"]["first"]
    assert (
        "float32" in gather_report(replace(measurements, simulation_error=None))["verdict"]["first"]
    )


def test_stored_report_loads_and_damaged_one_is_named():
    for stored_directory in Path(__file__).parents[1].glob("stored/format-*/export"):
        directory = Path(shutil.copytree(stored_directory, stored_directory.parent.name))
        report = read_report(directory)
        write_report(directory, report)
        assert read_report(directory) == report and format_report(report).startswith(
            "Not tested yet"
        )
    (directory / "report.json").write_text("{")
    with pytest.raises(LightningTRTError, match=r"report\.json is damaged"):
        read_report(directory)
