"""`explain_file`: the quantization of an arbitrary ONNX file."""

import numpy as np
import pytest

from lightning_trt.artifact.nodes import get_module_path
from lightning_trt.report.explanation import WeightedNode, explain_file
from lightning_trt.report.findings import collect_findings
from tests.artifact import graphs

LEGACY_GRAPH = """(float[1, 32, 8, 8] x) => (float[1, 32, 8, 8] y) {
    c = Constant<value = float {0.5}>()  scale = Identity(c)
    q = QuantizeLinear(x, scale, z)  d = DequantizeLinear(q, scale, z)
    wq = QuantizeLinear<axis = 0>(w, ws, wz)  wd = DequantizeLinear<axis = 0>(wq, ws, wz)
    ["/layer1/layer1.0/conv/Conv"] conv = Conv<pads = [1, 1, 1, 1]>(d, wd)
    [norm] n = BatchNormalization(conv, ws, ws, ws, ws)
    [add] sum = Add(n, x)
    [relu] y = Relu(sum)
}"""


def explain_model(tmp_path, proto):
    return explain_file(graphs.save_model(tmp_path, proto)[0])


def test_native_export_has_no_findings(tmp_path):
    explanation = explain_model(tmp_path, graphs.make_block())
    assert explanation.weighted_nodes == (
        WeightedNode("net.conv/Conv_0", "net.conv", "Conv", "int8", "int8", 9216, None),
    )
    assert explanation.residual_adds == ("net/Add_0",)
    assert collect_findings(explanation) == []
    assert explanation.errors == ()


def test_legacy_export_reports_float_skip_and_fp32_remainder(tmp_path):
    parameters = graphs.make_quantizer_parameters("float32")
    parameters["w"] = parameters["w"].astype("float32")
    explanation = explain_model(tmp_path, graphs.make_model(LEGACY_GRAPH, opset=13, **parameters))
    assert {
        finding["kind"]: tuple(finding["layers"]) for finding in collect_findings(explanation)
    } == {
        "float_skip": ("add",),
        "fp32_remainder": ("norm", "add", "relu"),
        "unfolded_batch_norm": ("norm",),
        "float_weights": ("/layer1/layer1.0/conv/Conv",),
    }
    assert explanation.weighted_nodes[0].module == "layer1.0.conv"
    assert explanation.weight_bytes == 4 * 9216
    assert explanation.errors == ()


def test_quantized_weight_alone_is_reported_as_weight_only(tmp_path):
    text = """(float16[1, 32, 8, 8] x) => (float16[?, ?, ?, ?] y) {
        d = DequantizeLinear<axis = 0>(w, ws, wz)
        [first] a = Conv(x, d)  [second] b = Conv(a, d)  [attention] y = MatMul(b, b)
    }"""
    explanation = explain_model(
        tmp_path, graphs.make_model(text, **graphs.make_quantizer_parameters())
    )
    assert [node.format for node in explanation.weighted_nodes] == ["int8-weights"] * 2
    assert explanation.weight_bytes == 9216


@pytest.mark.parametrize(("scale", "expected"), [(1 / 32, ()), (1 / 16, ("join",))])
def test_unequal_concat_scales_are_reported(tmp_path, scale, expected):
    text = """(float16[1, 4] x) => (float16[2, 4] y) {
        q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)
        [join] c = Concat<axis = 0>(d, d)
        r = QuantizeLinear(c, t, z)  y = DequantizeLinear(r, t, z)
    }"""
    proto = graphs.make_model(text, t=np.float16(scale), **graphs.make_quantizer_parameters())
    assert explain_model(tmp_path, proto).patterns["unequal_concat"] == expected


@pytest.mark.parametrize(
    ("name", "path"),
    [("/Add_0", ""), ("net.0/Conv_12", "net.0"), ("/fc/Gemm", "fc"), ("node_Conv_1", "")],
)
def test_module_path_is_parsed_from_node_name(name, path):
    assert get_module_path(name) == path
