"""`load` and `attach` bind arguments as `forward` does, or raise."""

import json
import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_trt import LightningTRTError, load, quantize
from tests.harness import compute_relative_error

X, MARKER = torch.randn(2, 4, 16, generator=torch.Generator().manual_seed(0))
OPTIONS = {"scale": 3.0}
# The exported call. `activation` and `sizes` are omitted, and `mode` has its default.
EXPORTED_ARGUMENTS = {
    "x": X,
    "options": OPTIONS,
    "raw": True,
    "marker": MARKER,
    "unused": -X,
    "mode": "sum",
}


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 16)

    def forward(
        self,
        x,
        options,
        activation=F.relu,
        raw=False,
        marker=None,
        unused=None,
        *,
        mode="sum",
        sizes=(1, 2),
    ):
        y = activation(self.layer(x)) * options.get("scale", 1.0)
        y = y + sum(sizes) if mode == "sum" else y
        y = y if marker is None else y.clamp(max=1000)  # No calibration sample reaches 1000.
        return y if raw else y.softmax(1)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    torch.manual_seed(0)
    model = Network().eval()
    directory = tmp_path_factory.mktemp("export")
    quantize(model, [EXPORTED_ARGUMENTS], directory, baseline=False, sensitivity=False)
    return model, directory


def omit_argument(name):
    return {key: value for key, value in EXPORTED_ARGUMENTS.items() if key != name}


@pytest.mark.parametrize("is_attached", [False, True], ids=["load", "attach"])
@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((), omit_argument("mode"), None),
        ((), omit_argument("unused"), None),
        ((), EXPORTED_ARGUMENTS | {"sizes": (1, 2), "activation": F.relu}, None),
        ((X, OPTIONS, F.relu, True, MARKER, None), {}, None),
        (
            (),
            omit_argument("raw"),
            "raw is omitted and so has its default, but raw was exported as True",
        ),
        ((), omit_argument("marker"), "marker is missing"),
        ((), EXPORTED_ARGUMENTS | {"marker": None}, "marker must be a torch tensor"),
        ((), EXPORTED_ARGUMENTS | {"options": {}}, r"options\['scale'\] is missing"),
        ((), omit_argument("options"), "options is missing"),
        ((), EXPORTED_ARGUMENTS | {"sizes": (1, 3)}, r"sizes\[1\] was exported as 2, not 3"),
        ((X, OPTIONS, True), {"marker": MARKER}, "raw is omitted"),
        ((X, OPTIONS, F.gelu, True, MARKER), {}, "activation was exported with another value"),
    ],
)
def test_call_binds_arguments_like_forward_or_raises(exported, is_attached, args, kwargs, message):
    model, directory = exported
    loaded = load(directory)
    expected = model(**EXPORTED_ARGUMENTS)
    with (
        loaded.attach(model) if is_attached else nullcontext(),
        pytest.raises(LightningTRTError, match=message) if message else nullcontext(),
    ):
        actual = (model if is_attached else loaded)(*args, **kwargs)
        assert 0 < compute_relative_error(actual, expected) < 0.03


def test_format_2_keeps_exported_constants_with_one_warning(exported, caplog):
    model, directory = exported
    path = Path(shutil.copytree(directory, "old"), "manifest.json")
    manifest = json.loads(path.read_text()) | {"format": 2}
    del manifest["parts"][0]["signature"]
    path.write_text(json.dumps(manifest))
    loaded = load("old")
    for kwargs in (omit_argument("raw"), omit_argument("mode")):
        assert torch.equal(loaded(**kwargs), loaded(**EXPORTED_ARGUMENTS))
    assert caplog.text.count("export again") == 1
    with loaded.attach(model):
        assert torch.equal(
            model(**omit_argument("mode"), sizes=(1, 2)), loaded(**EXPORTED_ARGUMENTS)
        )
        with pytest.raises(LightningTRTError, match="raw is omitted"):
            model(**omit_argument("raw"))
