import numpy as np
import pytest

from lightning_trt.artifact.operators import find_unsupported_nodes
from tests.artifact import graphs

CONSTANTS = {"one": np.array([1]), "large_k": np.array([5000]), "f": np.ones(4, "float32")}


def find_rejection_reasons(body, plugins=False):
    text = f"""(float[1, 2, 4, 4] x, float[1, 2, 4, 4, 3] v, int64[1] i, bool b)
        => (float[?, ?, ?, ?] y) {{ {body} y = Identity(x) }}"""
    model = graphs.to_ir(graphs.make_model(text, **CONSTANTS))
    return {node.op_type: reason for node, reason in find_unsupported_nodes(model, plugins)}


@pytest.mark.parametrize(
    ("body", "op_type", "reason"),
    [
        ("a = BitwiseAnd(i, i)", "BitwiseAnd", "has no BitwiseAnd"),
        ("a = SplitToSequence(x)", "SplitToSequence", "no sequences"),
        ("a = MaxPool<kernel_shape = [2, 2], dilations = [2, 2]>(x)", "MaxPool", "dilation"),
        ("a, indices = MaxPool<kernel_shape = [2, 2]>(x) c = Neg(indices)", "MaxPool", "indices"),
        ('a = Resize<antialias = 1, mode = "linear">(x, , f)', "Resize", "antialiasing"),
        ("a = GridSample(v, v)", "GridSample", "4-D"),
        ("a, indices = TopK(x, large_k)", "TopK", "at most 3840"),
        ("a, indices = TopK<sorted = 0>(x, one)", "TopK", "always sorts"),
        ('a = ScatterND<reduction = "add">(x, i, x)', "ScatterND", "no reduction"),
        ("a = ReduceSum(x, i)", "ReduceSum", "constant axes"),
        ('a = ScatterND<reduction = "none">(x, i, x)', "ScatterND", "no `reduction` in 10.3"),
        ("a = Pow(x, one)", "Pow", "one float type"),
        ("axes = Neg(one)  a = Unsqueeze(x, axes)", "Unsqueeze", "stored axes"),
        ('a = Einsum<equation = "...ab->...ba">(x)', "Einsum", "no ellipsis"),
        ("a = HannWindow(i)", "HannWindow", "10.3 has no"),
        ("h = Cast<to = 10>(x)  a = GRU(h, h, h)", "GRU", "in FP16"),
        ("h = Cast<to = 10>(x)  a = LSTM(h, h, h)", "LSTM", "in FP16"),
        ("h = Cast<to = 10>(x)  a = RNN(h, h, h, h, i, h)", "RNN", "in FP16"),
        ("h = Cast<to = 10>(x)  a = Gemm<alpha = 2.0>(h, h)", "Gemm", "in FP16"),
        ("a = custom.Decode(x)", "Decode", "needs a TensorRT plugin"),
        (
            "a = If<then_branch = t () => (float r) { r = Det(x) },"
            "else_branch = e () => (float r) { r = Neg(x) }>(b)",
            "Det",
            "has no Det",
        ),
    ],
)
def test_unsupported_node_is_reported_with_a_reason(body, op_type, reason):
    reasons = find_rejection_reasons(body)
    assert list(reasons) == [op_type]
    assert reason in reasons[op_type]


def test_supported_uses_of_restricted_operators_are_accepted():
    body = """a, unused = MaxPool<kernel_shape = [2, 2], dilations = [1, 1]>(x)
        c = Resize(x, , f)  d, indices = TopK(x, one)  e = ReverseSequence(x, i)
        axes = Neg(one)  g = ReduceSum(x, axes)  h = ReduceMean(x)  k = custom.Decode(x)
        l = GRU(x, x, x)  m = Pow(x, f)  n = Unsqueeze(x, one)  o = ScatterND(x, i, x)"""
    assert find_rejection_reasons(body, plugins=True) == {}
