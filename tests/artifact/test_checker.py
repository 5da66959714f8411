import numpy as np
import onnx_ir as ir
import pytest

from lightning_trt.artifact.checker import find_qdq_errors
from tests.artifact import graphs

PER_CHANNEL_PARAMETERS = {"ws": np.full(4, 0.1, "float32"), "wz": np.zeros(4, "int8")}
PER_TENSOR_PARAMETERS = {"s": np.float32(0.1), "z": np.int8(0)}


def format_errors(text, opset=20, **initializers):
    return "\n".join(
        find_qdq_errors(
            graphs.to_ir(graphs.make_model(text, opset, **PER_TENSOR_PARAMETERS | initializers))
        )
    )


def test_valid_model_has_no_errors():
    assert find_qdq_errors(graphs.to_ir(graphs.make_block())) == []


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"s": np.float16(0)}, "net/QuantizeLinear_0: a scale is zero"),
        ({"s": np.float16(-1)}, "negative"),
        ({"ws": np.array([np.nan] + [1] * 31, "float16")}, "net.conv/DequantizeLinear_0: a scale"),
        ({"s": np.float16(np.inf)}, "not finite"),
        ({"z": np.int8(3)}, "the zero point is not zero"),
        ({"z": np.uint8(0)}, "the quantized type is UINT8"),
        ({"wz": np.int8(0)}, "1 zero points for 32 scales"),
        ({"s": np.ones(32, "float16"), "z": np.zeros(32, "int8")}, "an activation has 32 scales"),
        ({"ws": np.ones(8, "float16"), "wz": np.zeros(8, "int8")}, "8 scales do not fit axis 0"),
    ],
)
def test_invalid_quantization_parameter_is_reported(overrides, message):
    assert message in "\n".join(find_qdq_errors(graphs.to_ir(graphs.make_block(**overrides))))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("q = QuantizeLinear(x, s) y = DequantizeLinear(q, s)", "no zero point means UINT8"),
        ("q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, t, z)", "its scale differs"),
        ("a = Abs(s) q = QuantizeLinear(x, a, z) y = DequantizeLinear(q, a, z)", "is computed"),
        ("q = QuantizeLinear(x, s, z) r = Relu(q) y = DequantizeLinear(r, s, z)", "with a DQ"),
        ("b = DequantizeLinear(bias, s) y = Add(x, b)", "cannot dequantize INT32"),
        (
            "m = ReduceMax<keepdims = 0>(x) q = QuantizeLinear(m, s, z)"
            "d = DequantizeLinear(q, s, z) y = Add(x, d)",
            "rank 0",
        ),
    ],
)
def test_invalid_qdq_structure_is_reported(body, message):
    text = f"(float[2, 4] x) => (float[2, 4] y) {{ {body} }}"
    assert message in format_errors(text, t=np.float32(0.2), bias=np.ones(4, "int32"))


@pytest.mark.parametrize(
    ("consumer", "rank", "output_axis"),
    [
        ("y = Conv(x, d)", 4, 0),
        ("y = Gemm<transB = 1>(x, d)", 2, 0),
        ("y = Gemm(x, d)", 2, 1),
        ("y = MatMul(x, d)", 2, 1),
        ("y = MatMul(d, x)", 2, 0),
        ("t = Transpose(d) y = MatMul(x, t)", 2, 0),
        ("t = Transpose<perm = [1, 0]>(d) y = Gemm<transB = 1>(x, t)", 2, 1),
        ("y = ConvTranspose(x, d)", 4, None),
    ],
)
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_weight_scales_must_be_on_the_output_channel_axis(consumer, rank, output_axis, axis):
    shape = [4] * rank  # Every axis has the length of the scales, so a compiler accepts any.
    text = f"""(float{shape} x) => (float{["?"] * rank} y) {{
        d = DequantizeLinear<axis = {axis}>(w, ws, wz) {consumer}
    }}""".replace("'", "")
    errors = format_errors(text, w=np.ones(shape, "int8"), **PER_CHANNEL_PARAMETERS)
    assert (errors == "") == (axis % rank == output_axis), errors


def test_fp32_scale_may_differ_from_its_input_and_fp16_scale_may_not():
    assert find_qdq_errors(graphs.to_ir(graphs.make_block(s=np.float32(1 / 32)))) == []
    text = """(float[4] x) => (float16[4] y) {
        q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, s, z)
    }"""
    assert "the scale is FLOAT16 but the input is FLOAT" in format_errors(text, s=np.float16(0.1))


def test_opset_25_is_accepted():
    proto = graphs.make_block()
    proto.opset_import[0].version = 25
    assert find_qdq_errors(ir.from_proto(proto)) == []


def test_opset_must_support_the_scale_dtype():
    proto = graphs.make_block()
    proto.opset_import[0].version = 18
    assert "scale needs opset 19" in find_qdq_errors(graphs.to_ir(proto))[0]
    proto.opset_import[0].version = 12
    assert "Opset 12" in find_qdq_errors(graphs.to_ir(proto))[0]


def test_wrapped_constants_of_legacy_exporter_are_accepted():
    text = """(float[2, 4] x) => (float[2, 4] y) {
        c = Constant<value = float {0.5}>()  scale = Identity(c)
        zero32 = Constant<value = int32 {0}>()  zero = Cast<to = 3>(zero32)
        q = QuantizeLinear(x, scale, zero)  quantized = Cast<to = 3>(q)
        y = DequantizeLinear(quantized, scale, zero)
    }"""
    assert format_errors(text, opset=13) == ""
