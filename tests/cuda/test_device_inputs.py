"""An invalid value in a CUDA tensor makes its sample's outputs NaN, without a synchronization."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from lightning_trt import load, quantize
from lightning_trt.artifact.indices import IndexUse
from lightning_trt.artifact.manifest import Output
from lightning_trt.runtime.runner import Runner
from tests.artifact import graphs

pytestmark = pytest.mark.gpu

FULL_SLICE = (None, None, 1)
IDENTITY_GRAPH = "(float[n, 3] x, int32[n, 2] i) => (float[n, 3] y) { y = Identity(x) }"
OUTPUTS = (
    Output("y", "float32", batch_input="x"),
    Output("total", "float32"),
    Output("n", "int64"),
)


class DeviceRunner(Runner):
    """A fake engine that computes on the device and, like a quantizer, maps NaN to a number."""

    def _run_numpy(self, inputs):
        raise NotImplementedError

    def _run_torch(self, inputs, like):
        y = inputs["x"].nan_to_num().clamp(-1, 1)
        return {"y": y, "total": y.sum(), "n": y.argmax(1)}


@pytest.mark.parametrize(
    ("rejects", "columns", "invalid_samples"),
    [
        (("nan", "inf"), None, [1, 2]),
        (("nan",), None, [1]),
        (("inf",), None, [2]),
        ((), FULL_SLICE, [0, 3]),
        (("nan",), (1, 2, 1), [1, 3]),
    ],
)
def test_invalid_samples_get_nan_without_synchronizing(rejects, columns, invalid_samples):
    partition = graphs.make_partition(graphs.make_model(IDENTITY_GRAPH), outputs=OUTPUTS)
    index_uses = (IndexUse("i", "5", False, (FULL_SLICE, columns)),) if columns else ()
    inputs = (replace(partition.inputs[0], rejects=rejects), partition.inputs[1])
    runner = DeviceRunner(replace(partition, inputs=inputs, indices=index_uses))
    x = torch.tensor([[3e38] * 3, [0, torch.nan, 0], [0, 0, -torch.inf], [1, 2, 3]]).cuda()
    indices = torch.tensor([[-1, 0], [0, 4], [4, 0], [0, 5]], dtype=torch.int32).cuda()
    valid_inputs = {"x": torch.ones_like(x), "i": torch.ones_like(indices)}
    torch.cuda.set_sync_debug_mode("error")
    try:
        outputs = runner({"x": x, "i": indices})
        valid_outputs = runner(valid_inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert outputs["y"].isnan().tolist() == [[sample in invalid_samples] * 3 for sample in range(4)]
    assert outputs["total"].isnan() and valid_outputs["total"] == 12


def test_nan_input_affects_only_its_sample_in_export():
    x = torch.randn(4, 16)
    quantize(nn.Linear(16, 16), [x], "export", baseline=False, sensitivity=False)
    x[2, 5] = torch.nan
    assert load("export")(x.cuda()).isnan().sum(1).tolist() == [0, 0, 16, 0]
