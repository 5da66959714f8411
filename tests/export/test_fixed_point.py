"""FP64 inputs that FP32 would round too much, and that a file takes in INT64 fixed point."""

import math
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
import torch
from torch import nn

import lightning_trt
from lightning_trt import LightningTRTError
from lightning_trt.cli import main
from lightning_trt.runtime import validation
from tests.harness import compute_relative_error, fit_model
from tests.models import Lambda
from tests.stages import enable_stages

EPOCH_SECONDS = 1.7e9 + 12.345


def make_times(batch_size, length=17, offset=0.0):
    intervals = 60 * torch.rand(batch_size, length, dtype=torch.float64)
    return EPOCH_SECONDS + offset + intervals.cumsum(-1)


def make_interval_net():
    return Lambda(lambda self, x: self.layer((x.diff() / 60).float()), layer=nn.Linear(16, 16))


class TimeFeatures(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(17, 16)
        self.register_buffer("origin", torch.tensor(EPOCH_SECONDS, dtype=torch.float64))
        self.register_buffer("frequencies", torch.tensor([0.03, 0.7], dtype=torch.float64))

    def forward(self, times, now, weights):
        features = {
            "age": now[:, None] - times,
            "since_origin": (times - self.origin).abs(),
            "in_hours": times / 3600 - EPOCH_SECONDS / 3600,
            "centered": times - times.mean(1, keepdim=True),
            "since_first": times - times.amin(1)[:, None],
            "clamped": torch.maximum(times, now[:, None] - 700) - now[:, None],
            "is_recent": torch.where(times > now[:, None] - 700, 1.0, 0.0),
            "seconds": times % 60,
            "negative_seconds": -times % 60,
            "phase": (2 * math.pi * times / 600).sin(),
            "phases": (times[..., None] * self.frequencies).cos(),
            "log_interval": (times.diff(prepend=times[:, :1]) + 1e-9).log(),
        }
        return {"y": self.layer(weights.float())} | {k: x.float() for k, x in features.items()}


@pytest.mark.rtx_compile
def test_time_features_match_fp64_on_later_times():
    def make_batch(batch_size, offset=0.0):
        times = make_times(batch_size, offset=offset)
        return times, times[:, -1].round(), torch.randn(batch_size, 17, dtype=torch.float64)

    net = TimeFeatures().eval()
    report = lightning_trt.quantize(net, [make_batch(8), make_batch(8)], "export", baseline=False)
    assert report["glue"] == {} and not report["parts"][0]["uncompiled"]
    dtypes = [value.dtype.name for value in ir.load("export/model.onnx").graph.inputs]
    assert dtypes == ["INT64", "INT64", "FLOAT"]
    batch = make_batch(5, offset=1e9)
    actual = lightning_trt.load("export")(*batch)
    errors = {name: compute_relative_error(actual[name], x) for name, x in net(*batch).items()}
    assert errors.pop("y") < 0.03
    assert {name: error for name, error in errors.items() if not error < 1e-5} == {}


def test_fixed_point_input_is_tested_validated_and_served():
    with enable_stages("reference"):
        run = fit_model(make_interval_net(), [(make_times(8),) for _ in range(6)])
        run.assert_matches_simulation([(make_times(4),)])
    loaded = lightning_trt.load("export")
    times = make_times(3, offset=-4e9)
    expected = run.task.net(times).detach()
    assert compute_relative_error(loaded(times), expected) < 0.03
    assert np.array_equal(loaded(times.numpy()), loaded(times))
    assert loaded(times[:0]).shape == (0, 16)

    (check,) = validation.plan_checks(run.manifest.partitions[0], {"input_0": (3, 17)})
    for invalid_value in (math.nan, 1.7e12):
        times[1, 4] = invalid_value
        with pytest.raises(
            LightningTRTError, match=r"'input_0' holds NaN or .* at least 1.37e\+11"
        ):
            loaded(times)
        assert [mask.tolist() for mask in check.mark_invalid_samples(times)] == [[0, 1, 0]]
    with pytest.raises(LightningTRTError, match="OpenVINO has no 64-bit arithmetic"):
        lightning_trt.load("export", "openvino")

    assert main(["triton", "export", "repository", "--onnx"]) == 0
    (config_path,) = Path("repository").rglob("config.pbtxt")
    assert 'name: "input_0" data_type: TYPE_INT64' in config_path.read_text()
    assert "dynamic_batching" in config_path.read_text()


def test_fp64_input_that_fp32_represents_well_stays_floating_point():
    batches = [make_times(8) - EPOCH_SECONDS for _ in range(2)]
    lightning_trt.quantize(make_interval_net().eval(), batches, "export", baseline=False)
    (spec,) = lightning_trt.load("export").manifest.partitions[0].inputs
    assert (spec.dtype, spec.fixed_point_unit) == ("float32", None)
