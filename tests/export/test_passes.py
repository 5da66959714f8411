"""Each ONNX pass on a minimal graph: the nodes that it rewrites, and that outputs are unchanged."""

from collections import Counter

import numpy as np
import onnx_ir as ir
import pytest
from onnx_ir.passes.common import RemoveUnusedNodesPass

from lightning_trt.artifact import checker, nodes, operators
from lightning_trt.export.markers import DOMAIN, Marker
from lightning_trt.export.passes import (
    canonicalize,
    commute,
    fold,
    half,
    lower,
    masks,
    naming,
    precision,
)
from lightning_trt.lowering.baseline import strip_quantizers
from lightning_trt.planning.plan import QuantizationPoint
from lightning_trt.quant.formats import INT8
from lightning_trt.runtime import onnxruntime
from tests.artifact import graphs

GENERATOR = np.random.default_rng(0)
X = GENERATOR.standard_normal((2, 4, 6, 6)).astype("float32")
INITIALIZERS = graphs.make_quantizer_parameters("float32", channels=4) | {
    "factor": np.float32([2, -3, 0.5, 1]).reshape(4, 1, 1),
    "positive": np.float32([2, 3, 0.5, 1]).reshape(4, 1, 1),
    "vector": np.float32([1, 2, 3, 4]),
    "columns": np.float32([1, 2, 3, 4, 5, 6]),
    "matrix": GENERATOR.integers(-127, 128, (6, 4), dtype="int8"),
    "weight6x6": GENERATOR.standard_normal((6, 6)).astype("float32"),
    "identity": np.eye(4, dtype="float32"),
    "pads": np.int64([0, 0, 1, 1, 0, 0, 1, 1]),
    "two": np.float32(2),
    "huge": np.float32(-1e9),
    "tiny": np.float32(1e-12),
    "small": np.float32(1e-6),
    "almost_one": np.float32(1 - 1e-6),
    "three": np.int64(3),
}
WEIGHT = "f = DequantizeLinear<axis = 0>(w, ws, wz)"


def format_qdq_pair(source, result):
    return (
        f"{result}q = QuantizeLinear({source}, s, z) {result} = DequantizeLinear({result}q, s, z)"
    )


CONV = f"{format_qdq_pair('x', 'd')} {WEIGHT} c = Conv<pads = [1, 1, 1, 1]>(d, f)"


def make_model(body):
    text = f"(float[2, 4, 6, 6] x) => (float[?, ?, ?, ?] y) {{ {body} }}"
    return graphs.to_ir(graphs.make_model(text, **INITIALIZERS))


def run_model(model):
    session = onnxruntime.create_session(ir.to_proto(model).SerializeToString())
    return session.run(None, {"x": X})[0]


def apply_and_compare(body, apply_pass, tolerance=1e-5):
    """Apply a pass, assert that the output is unchanged, and count the remaining operators."""
    model = make_model(body)
    expected = run_model(model)
    apply_pass(model)
    RemoveUnusedNodesPass()(model)
    assert np.linalg.norm(run_model(model) - expected) <= tolerance * np.linalg.norm(expected)
    assert not checker.find_qdq_errors(model)
    return Counter(node.op_type for node in model.graph)


def fold_model_constants(model):
    fold.fold_constants(model.graph)


@pytest.mark.parametrize(
    ("suffix", "op_type", "expected_count"),
    [
        ("y = Mul(c, factor)", "Mul", 0),
        ("y = BatchNormalization(c, vector, vector, vector, vector)", "BatchNormalization", 0),
        ("r = Relu(c) y = Mul(r, positive)", "Mul", 0),
        ("r = Relu(c) y = Mul(r, factor)", "Mul", 1),
        ("m = Mul(c, factor) y = Sub(m, c)", "Mul", 1),
        ("n = LayerNormalization(c, columns, columns) y = Div(n, columns)", "Div", 0),
    ],
)
def test_fold_constants_absorbs_per_channel_factors(suffix, op_type, expected_count):
    op_counts = apply_and_compare(f"{CONV} {suffix}", fold_model_constants)
    assert op_counts[op_type] == expected_count


LINEAR = "m = MatMul(x, weight6x6) b = Add(m, columns)"
SPLIT_LINEAR = (
    f"{LINEAR} u, v = Split<axis = 3, num_outputs = 2>(b) t = Transpose<perm = [0, 1, 3, 2]>(v)"
)


@pytest.mark.parametrize(
    ("body", "multiplication_count"),
    [
        (f"{LINEAR} y = Mul(b, columns)", 0),
        (f"{LINEAR} g = Tanh(x) p = Mul(g, b) y = Mul(p, columns)", 1),
        (f"{LINEAR} g = Tanh(b) p = Mul(g, b) y = Mul(p, columns)", 2),
        ("t = Tanh(x) p = Mul(t, columns) y = Mul(p, columns)", 1),
        (f"{LINEAR} y = Mul(b, two)", 0),
        (f"{SPLIT_LINEAR} q = Mul(u, two) y = MatMul(q, t)", 0),
        (f"{SPLIT_LINEAR} q = Mul(v, two) y = MatMul(q, t)", 1),
        (f"{SPLIT_LINEAR} q = Mul(u, two) p = MatMul(q, t) y = Add(p, b)", 1),
    ],
    ids=[
        "bias",
        "multiplied",
        "shared",
        "factors",
        "scalar",
        "query",
        "query-and-key",
        "query-and-skip",
    ],
)
def test_factor_folds_into_linear_layer_unless_another_node_reads_it(body, multiplication_count):
    op_counts = apply_and_compare(body, fold_model_constants)
    assert op_counts["Mul"] == multiplication_count


def test_scalar_factor_stays_where_a_view_mixes_tokens_with_columns():
    text = """(float[tokens, 6] x) => (float[tokens, tokens] y)
        <float[2, tokens, 3] r, float[tokens, 3] u, float[tokens, 3] v> {
        m = MatMul(x, weight6x6) r = Reshape(m, shape) u = Gather(r, first) v = Gather(r, second)
        q = Mul(u, two) t = Transpose(v) y = MatMul(q, t)
    }"""
    indices = {"shape": np.int64([2, -1, 3]), "first": np.int64(0), "second": np.int64(1)}
    model = graphs.to_ir(graphs.make_model(text, **INITIALIZERS | indices))
    fold.fold_constants(model.graph)
    assert "Mul" in {node.op_type for node in model.graph}


@pytest.mark.parametrize(("pad", "expected_count"), [("Pad(x, pads)", 0), ("Pad(x, pads, two)", 1)])
def test_only_zero_padding_merges_into_a_convolution(pad, expected_count):
    body = f"p = {pad} {format_qdq_pair('p', 'd')} {WEIGHT} y = Conv(d, f)"
    op_counts = apply_and_compare(body, lambda model: commute.merge_padding(model.graph))
    assert op_counts["Pad"] == expected_count


@pytest.mark.parametrize(("suffix", "quantizer_count"), [("Relu(d)", 3), ("Add(d, j)", 1)])
def test_quantizer_moves_before_a_concat_without_float_consumers(suffix, quantizer_count):
    body = f"n = Neg(x) j = Concat<axis = 1>(x, n) {format_qdq_pair('j', 'd')} y = {suffix}"
    op_counts = apply_and_compare(body, lambda model: commute.propagate_quantizers(model.graph))
    assert op_counts[nodes.Q] == quantizer_count


@pytest.mark.parametrize(("op_type", "expected_mask_value"), [("Softmax", -1e4), ("Abs", -1e9)])
def test_only_mask_constant_before_a_softmax_is_clamped(op_type, expected_mask_value):
    model = make_model(f"big = Greater(x, two) m = Where(big, huge, x) y = {op_type}(m)")
    expected = run_model(model)
    masks.clamp_mask_constants(model.graph)
    assert nodes.get_constant(model.graph[1].inputs[1]) == expected_mask_value
    assert np.array_equal(run_model(model), expected)


@pytest.mark.parametrize(
    "body",
    [
        "y = Pow(x, three)",
        "i = Cast<to = 7>(x) p = Pow(i, three) y = Cast<to = 1>(p)",
        'y = Einsum<equation = "...Ab,bc->...Ac">(x, fm)',
        'y = Einsum<equation = "...ab,bc">(x, fm)',
    ],
)
def test_canonicalize_makes_operators_supported(body):
    def apply_pass(model):
        assert operators.find_unsupported_nodes(model, plugins=False)
        canonicalize.canonicalize_operators(model.graph)
        assert not operators.find_unsupported_nodes(model, plugins=False)

    apply_and_compare(f"fm = Cast<to = 1>(matrix) {body}", apply_pass)


@pytest.mark.parametrize(
    ("suffix", "abs_max", "in_fp32"),
    [
        ("r = Relu(c) y = MatMul(r, weight6x6)", 1, set()),
        (
            "r = Relu(c) y = MatMul(r, weight6x6)",
            1e5,
            {nodes.Q, nodes.DQ, "Conv", "Relu", "MatMul"},
        ),
        ("e = Exp(c) t = Tanh(e) y = MatMul(t, weight6x6)", 1, {"Exp"}),
        ("y = Add(c, x)", 1, {"Add"}),
    ],
)
def test_select_half_nodes_keeps_sensitive_nodes_in_fp32(suffix, abs_max, in_fp32):
    model = make_model(f"{CONV} {suffix}")
    abs_max_by_value = {value: abs_max for node in model.graph for value in node.outputs}
    half_nodes = precision.select_half_nodes(model, abs_max_by_value)
    assert {node.op_type for node in set(model.graph) - half_nodes} == in_fp32


@pytest.mark.parametrize(
    ("body", "expected_in_fp32"),
    [
        ("m = Mul(r, r) e = Add(m, tiny) t = Log(e)", {"Mul", "Add", "Log"}),
        ("e = Max(r, tiny) t = Div(c, e)", {"Relu", "Max", "Div"}),
        ("a = Abs(r) e = Add(a, tiny) v = Sqrt(e) i = Reciprocal(v) t = Mul(c, i)", {"Mul"}),
        ("a = Abs(r) e = Add(a, small) v = Sqrt(e) i = Reciprocal(v) t = Mul(c, i)", set()),
        ("e = Min(r, almost_one) v = Sub(two, e) t = Log(v)", {"Relu", "Min", "Sub", "Log"}),
        (
            "n = Shape(x) full = Expand(tiny, n) e = Add(r, full) t = Mul(e, c)",
            {"Shape", "Expand", "Relu", "Add", "Mul"},
        ),
    ],
    ids=[
        "log",
        "division",
        "tiny-epsilon-sqrt",
        "small-epsilon-sqrt",
        "bound-below-one",
        "full_like",
    ],
)
def test_epsilon_keeps_its_region_in_fp32(body, expected_in_fp32):
    model = make_model(f"{CONV} r = Relu(c) {body} u = Tanh(t) y = MatMul(u, weight6x6)")
    in_fp32 = {node.op_type for node in set(model.graph) - precision.select_half_nodes(model, {})}
    sqrt_region = {"Abs", "Add", "Sqrt", "Reciprocal"} if "Sqrt" in body else set()
    assert in_fp32 == expected_in_fp32 | sqrt_region


def test_epsilon_does_not_fold_into_a_bias():
    op_counts = apply_and_compare(f"{CONV} y = Add(c, tiny)", fold_model_constants)
    assert op_counts["Add"] == 1


def test_quantized_product_computes_in_fp16_with_its_quantizers():
    weight = "f = DequantizeLinear<axis = 1>(matrix, ws, wz)"
    model = make_model(
        f"{format_qdq_pair('x', 'd')} {weight} m = MatMul(d, f) t = Tanh(m) y = MatMul(t, identity)"
    )
    assert precision.select_half_nodes(model, {}) == set(model.graph)


def test_convert_to_half_inserts_casts_at_precision_boundaries():
    def apply_pass(model):
        half.convert_to_half(model, {node for node in model.graph if node.op_type != "Exp"})
        assert {v.dtype.name for v in (*model.graph.inputs, *model.graph.outputs)} == {"FLOAT"}

    assert apply_and_compare(f"{CONV} e = Exp(c) y = Mul(e, two)", apply_pass, 0.003)["Cast"] == 4


def test_strip_quantizers_leaves_the_float_graph_and_returns_the_scales():
    def apply_pass(model):
        assert {x.name: s for x, s in strip_quantizers(model.graph).items()} == {"x": 1 / 32}

    assert apply_and_compare(f"{CONV} y = Relu(c)", apply_pass, 0.02) == {"Conv": 1, "Relu": 1}


def test_markers_are_lowered_to_named_qdq_nodes_without_source_paths():
    body = """a = custom.Activation<marker = 0>(x)  b = custom.Activation<marker = 1>(x)
        v = custom.Weight<marker = 2>()  t = Transpose(v)  m = MatMul(a, t)
        p = custom.Activation<marker = 3>(b)  fm = Cast<to = 1>(matrix)  n = MatMul(p, fm)
        y = Add(m, n)"""
    model = make_model(body)
    for node in model.graph:
        node.domain = node.domain and DOMAIN
        node.doc_string = "/home/someone/model.py"
    first, second = (QuantizationPoint(name, name, "linear", 0, 0) for name in ("net.a", "net.b"))
    scale = np.array(0.5, "float32")
    weight = Marker(first, 0, INT8, INITIALIZERS["ws"], INITIALIZERS["matrix"].T, axis=0)
    inputs = [Marker(point, 0, INT8, scale) for point in (first, second)]
    lower.lower_markers(model, [*inputs, weight, Marker(second, 0)])
    naming.assign_names(model.graph, ["image"], ["scores"])
    nodes_by_name = {node.name: node for node in model.graph}
    assert Counter(node.op_type for node in model.graph)[nodes.Q] == 1
    assert not checker.find_qdq_errors(model)
    assert nodes_by_name["net.a/QuantizeLinear_0"].outputs[0].name == "net.a@0/codes"
    assert np.array_equal(
        nodes.get_stored_tensor(nodes_by_name["net.a/MatMul_0"].inputs[1]), INITIALIZERS["matrix"]
    )
    for name in ("net.a", "net.b"):
        assert nodes_by_name[f"{name}/MatMul_0"].metadata_props == {nodes.LAYER_KEY: name}
    assert [value.name for value in (*model.graph.inputs, *model.graph.outputs)] == [
        "image",
        "scores",
    ]
    assert b"someone" not in ir.to_proto(model).SerializeToString()
