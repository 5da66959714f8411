"""Each lowering on a minimal graph: its outputs, and the kernels that TensorRT-RTX compiles."""

from collections import Counter

import numpy as np
import onnx_ir as ir
import pytest

from lightning_trt.artifact import checker, nodes
from lightning_trt.build import traffic
from lightning_trt.lowering import RTX_LOWERINGS, apply_lowerings, lower_file
from lightning_trt.runtime import onnxruntime
from tests.artifact import graphs

SHAPE = (2, 32, 16, 16)
INPUT = "h = Cast<to = 10>(x) q = QuantizeLinear(h, s, z) d = DequantizeLinear(q, s, z)"


def make_model(body, shape=SHAPE, **initializers):
    dimensions = ", ".join(map(str, shape))
    outputs = ", ".join("?" * len(shape))
    text = f"(float[{dimensions}] x) => (float[{outputs}] y) {{ {body} y = Cast<to = 1>(r) }}"
    return graphs.to_ir(
        graphs.make_model(text, **graphs.make_quantizer_parameters() | initializers)
    )


def make_int8_weight(*shape):
    return np.random.default_rng(0).integers(-127, 128, shape, dtype=np.int8)


def run_model(model, x):
    session = onnxruntime.create_session(ir.to_proto(model).SerializeToString())
    return session.run(None, {"x": x.astype(np.float32)})[0]


def lower_and_compare(model, names, x):
    """Apply the lowerings in `names`, and return the relative change of the output for `x`."""
    expected = run_model(model, x)
    assert apply_lowerings(model, names) == tuple(names)
    assert not checker.find_qdq_errors(model)
    return np.linalg.norm(run_model(model, x) - expected) / np.linalg.norm(expected)


def count_operators(model):
    return Counter(node.op_type for node in model.graph)


def compile_layers(model, tmp_path, lowerings):
    return traffic.compile_pinned_layers(
        *graphs.save_model(tmp_path, ir.to_proto(model)), lowerings
    )


@pytest.mark.parametrize(
    ("layer", "shape", "weight_shape"),
    [
        ("f = DequantizeLinear<axis = 0>(w, ws, wz) r = Conv(d, f, b)", SHAPE, (32, 32, 3, 3)),
        ("f = DequantizeLinear<axis = 1>(w, ws, wz) r = MatMul(d, f)", (2, 5, 48), (48, 32)),
        (
            "f = DequantizeLinear<axis = 0>(w, ws, wz) r = Gemm<transB = 1, beta = 0.5>(d, f, b)",
            (4, 48),
            (32, 48),
        ),
        (
            "f = DequantizeLinear<axis = 0>(w, ws, wz) a = Neg(b) r = Conv(d, f, a)",
            SHAPE,
            (32, 32, 1, 1),
        ),
    ],
    ids=["Conv", "MatMul", "Gemm", "computed-bias"],
)
def test_split_scales_preserves_results_and_writes_fp16(layer, shape, weight_shape, tmp_path):
    bias = np.linspace(-1, 1, 32, dtype=np.float16)
    model = make_model(f"{INPUT} {layer}", shape, w=make_int8_weight(*weight_shape), b=bias)
    x = np.random.default_rng(1).standard_normal(shape)
    assert lower_and_compare(model, ["split_scales"], x) < 1e-3
    kernels = [k for k in compile_layers(model, tmp_path, ()) if k.type in ("gemm", "correlation")]
    assert [(k.precision, k.output_types) for k in kernels] == [("int8", ("float16",))]


def test_split_product_stays_finite_where_a_small_channel_has_the_largest_sum():
    quantized = np.full((4096, 32), 127, np.int8)
    quantized[1:, 0] = 0
    scales = np.float16([4] + [1e-3] * 31)
    body = f"{INPUT} f = DequantizeLinear<axis = 1>(w, ws, wz) r = MatMul(d, f)"
    model = make_model(body, (2, 4096), w=quantized, ws=scales)
    # With the largest channel's scale for all, the others would reach 8 million.
    assert lower_and_compare(model, ["split_scales"], np.full((2, 4096), -100)) < 1e-3


def test_products_of_one_tensor_remain_one_kernel(tmp_path):
    products = [
        f"f{name} = DequantizeLinear<axis = 1>(w{name}, s{name}, wz) {name} = MatMul(d, f{name})"
        for name in "ab"
    ]
    scales = graphs.make_quantizer_parameters()["ws"]
    weights = {
        "wa": make_int8_weight(32, 32),
        "wb": -make_int8_weight(32, 32),
        "sa": scales,
        "sb": scales * 9,
    }
    model = make_model(f"{INPUT} {' '.join(products)} r = Mul(a, b)", (2, 64, 32), **weights)
    kernels = compile_layers(model, tmp_path, ["split_scales"])
    assert sum(kernel.type == "gemm" for kernel in kernels) == 1


@pytest.mark.parametrize(
    ("name", "channel_count", "group_count"), [("float_depthwise", 32, 32), ("float_stem", 3, 1)]
)
def test_float_convolution_still_saturates_at_its_amax(name, channel_count, group_count):
    shape = (2, channel_count, 8, 8)
    body = f"""h = Cast<to = 10>(x) a = Relu(h)
        q = QuantizeLinear(a, s, z) d = DequantizeLinear(q, s, z)
        f = DequantizeLinear<axis = 0>(w, ws, wz) r = Conv<group = {group_count}>(d, f)"""
    model = make_model(body, shape, w=make_int8_weight(32, channel_count // group_count, 3, 3))
    x = 10 * np.random.default_rng(1).standard_normal(shape)
    assert lower_and_compare(model, [name], x) < 0.005
    assert count_operators(model) == {"Cast": 2, "Clip": 1, "Conv": 1}


@pytest.mark.parametrize("group_count", [1, 32], ids=["int8-reader", "float-reader"])
def test_rtx_runs_a_stem_in_the_precision_with_less_traffic(group_count, tmp_path):
    body = f"""{INPUT} f = DequantizeLinear<axis = 0>(w, ws, wz) c = Conv(d, f) a = Relu(c)
        aq = QuantizeLinear(a, s, z) ad = DequantizeLinear(aq, s, z)
        g = DequantizeLinear<axis = 0>(v, ws, wz) r = Conv<group = {group_count}>(ad, g)"""
    weights = {
        "w": make_int8_weight(32, 3, 3, 3),
        "v": make_int8_weight(32, 32 // group_count, 3, 3),
    }

    def compute_traffic(names):
        model = make_model(body, (2, 3, 16, 16), **weights)
        return traffic.sum_traffic_bytes(compile_layers(model, tmp_path, names))

    other_names = ["float_depthwise", "split_scales"]
    int8_bytes = compute_traffic(other_names)
    float_bytes = compute_traffic([*other_names, "float_stem"])
    assert (int8_bytes < float_bytes) == (group_count == 1)
    assert compute_traffic(RTX_LOWERINGS) == min(int8_bytes, float_bytes)


def test_squeeze_excite_activation_joins_the_depthwise_kernel(tmp_path):
    body = f"""{INPUT} f = DequantizeLinear<axis = 0>(w, ws, wz)
        c = Conv<group = 32, pads = [1, 1, 1, 1]>(d, f) g = Sigmoid(c) a = Mul(c, g)
        aq = QuantizeLinear(a, small, z) ad = DequantizeLinear(aq, small, z)
        m = ReduceMean(ad, axes) e = Sigmoid(m) r = Mul(ad, e)"""
    constants = {
        "w": make_int8_weight(32, 1, 3, 3),
        "axes": np.int64([2, 3]),
        "small": np.float16(1e-3),
    }
    model = make_model(body, **constants)
    x = np.random.default_rng(1).standard_normal(SHAPE)
    assert lower_and_compare(model, ["float_depthwise"], x) < 0.02
    assert any("CorrSilu" in kernel.name for kernel in compile_layers(model, tmp_path, ()))


def test_baseline_has_no_transform_and_the_same_results():
    body = """h = Cast<to = 10>(x) t = Tanh(h) m = Mul(t, factors) a = Add(m, shift)
        q = QuantizeLinear(a, s, z) d = DequantizeLinear(q, s, z)
        f = DequantizeLinear<axis = 1>(w, ws, wz) r = MatMul(d, f)"""
    vectors = {"factors": np.linspace(1, 3, 32, dtype="f2"), "shift": np.full(32, 0.5, "f2")}
    model = make_model(body, (2, 5, 32), w=make_int8_weight(32, 32), **vectors)
    apply_lowerings(model, ["split_scales"])
    x = np.random.default_rng(1).standard_normal((2, 5, 32))
    assert lower_and_compare(model, ["float_all"], x) < 0.01
    assert count_operators(model) == {"Cast": 2, "Tanh": 1, "MatMul": 1, "Add": 1}


def test_lower_file_leaves_the_source_unchanged(tmp_path):
    path, _ = graphs.save_model(tmp_path, graphs.make_block())
    content = path.read_bytes()
    with lower_file(path, RTX_LOWERINGS) as (lowered_path, applied):
        assert applied == ("split_scales",)
        assert count_operators(nodes.load_model(lowered_path))["Mul"] == 1
    assert path.read_bytes() == content
    assert not lowered_path.exists()
    with lower_file(path, ["float_depthwise"]) as unchanged:
        assert unchanged == (path, ())
