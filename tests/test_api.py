"""`quantize` turns an `nn.Module` into a verified export, without a Trainer."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_trt import LightningTRTError, load, quantize
from tests.harness import compute_relative_error, describe_modules, make_image_batches
from tests.models import Lambda, SmallResNet, make_conv_block

((IMAGES,),) = make_image_batches(32)


@pytest.mark.rtx_compile
@pytest.mark.parametrize(
    "make_batches",
    [
        lambda: IMAGES.split(8),
        lambda: ({"x": x} for x in IMAGES.split(8)),
        lambda: DataLoader(TensorDataset(IMAGES), 8),
    ],
    ids=["tensors", "keyword generator", "loader"],
)
def test_quantize_exports_and_leaves_module_unchanged(make_batches):
    net = SmallResNet()
    original_modules = describe_modules(net)
    original_state = {name: tensor.clone() for name, tensor in net.state_dict().items()}
    report = quantize(net, make_batches(), "export", exclude="head", baseline=False)
    assert describe_modules(net) == original_modules
    torch.testing.assert_close(net.state_dict(), original_state, rtol=0, atol=0)
    layers = [layer for layer in report["layers"] if layer["weighted"]]
    assert [(layer["planned"], layer["precision"], layer["lowered"]) for layer in layers] == [
        ("int8", "int8", False),
        ("int8", "int8", False),
        ("int8", "int8", False),
        ("float", "float16", False),
    ]
    assert 0 < report["closeness"]["float"]["relative_error"] < 0.05
    assert 0 < compute_relative_error(load("export")(IMAGES[:3]), net.eval()(IMAGES[:3])) < 0.03


def test_quantize_exports_only_named_module():
    net = Lambda(lambda self, x: self.inner(x / 2).sum(), inner=make_conv_block(3, 16))
    report = quantize(net, IMAGES.split(8), "export", module="inner")
    assert report["parts"][0]["module"] == "inner"


def test_quantize_runs_without_lightning():
    code = (
        "import gc, sys; gc.disable(); sys.modules.update(lightning=None, pytorch_lightning=None);"
        "import lightning_trt, torch;"
        "lightning_trt.quantize(torch.nn.Linear(16, 16), [torch.randn(8, 16)], 'export');"
        "gc.freeze()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
    assert load("export")(torch.ones(1, 16)).shape == (1, 16)


@pytest.mark.parametrize(
    ("overrides", "error_class", "message"),
    [
        ({"model": "resnet18"}, TypeError, "`model` is a str"),
        ({"model": nn.ReLU()}, LightningTRTError, "nothing to deploy"),
        ({"batches": IMAGES}, TypeError, r"`batches` is a Tensor.*\[batch\]"),
        ({"batches": []}, ValueError, "`batches` is empty"),
        ({"batches": [(IMAGES, IMAGES)]}, LightningTRTError, r"`batches\[0\]`.*labels"),
        ({"batches": [IMAGES, IMAGES[:, :2]]}, LightningTRTError, r"fails on `batches\[1\]`"),
        ({"dirpath": None}, TypeError, "`dirpath` is None"),
        ({"exclued": "head"}, TypeError, r"no option `exclued`.*\['exclude'\]"),
        ({"freeze": 0.5}, TypeError, "no option `freeze`"),
        ({"backend": "trt"}, ValueError, "`backend` is 'trt'"),
    ],
)
def test_quantize_error_names_invalid_argument(overrides, error_class, message):
    arguments = {"model": SmallResNet(), "batches": [IMAGES], "dirpath": "export"} | overrides
    with pytest.raises(error_class, match=message):
        quantize(**arguments)
    assert not Path("export").exists()
