"""The calibration cache for TensorRT's implicit INT8 mode."""

import struct
from pathlib import Path

import onnx_ir as ir
import pytest

from tests.harness import export_ranges, fit_model, make_image_batches
from tests.models import SmallResNet


@pytest.mark.parametrize("exclude", [None, "net.block.b"], ids=["int8-conv", "float-conv"])
def test_only_an_int8_conv_that_feeds_a_residual_add_has_scale_one(exclude):
    options = {"exclude": exclude, "sensitivity": False}
    run = fit_model(
        SmallResNet(), make_image_batches(4, 4), qat=options, export={"calibration_cache": True}
    )
    entries = (
        line.rsplit(": ") for line in Path("export/model.cache").read_text().splitlines()[1:]
    )
    scales = {name: struct.unpack(">f", bytes.fromhex(bits))[0] for name, bits in entries}
    (add,) = (node for node in ir.load("export/model.float.onnx").graph if node.op_type == "Add")
    conv_output, skip = add.inputs
    assert conv_output.producer().op_type == "Conv"
    expected = [] if exclude else [conv_output.name]
    assert [name for name, scale in scales.items() if scale == 1] == expected
    assert scales[skip.name] * 127 == pytest.approx(export_ranges(run.qat)["net.block.a.0"])
