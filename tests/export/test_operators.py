"""Exported operators agree with torch on zeros, signs, extremes and sizes not seen in tracing."""

import math

import onnx_ir as ir
import pytest
import torch
import torch.nn.functional as F
from torch import fft, linalg, special

from lightning_trt.build.selection import select_backend
from lightning_trt.runtime import onnxruntime
from tests.export.differential import Comparison, export_graph

MAGNITUDES = [0, 1e-30, 1e-8, 1e-4, 0.1, 0.124, 0.126, 0.5, 0.9999, 1, 2, 2.5, 3, 9, 15, 20]
MAGNITUDES += [50, 90, 1e4, 1e10, 1e30, math.inf]
INTEGERS = [0, 1, 2, 3, 7, 10, 39, 64, 255, 2**24 + 1, 2**31 - 1]

UNARY_NAMES = """
    abs neg sign signbit ceil floor round trunc frac reciprocal sqrt rsqrt square exp exp2 expm1 log
    log2 log10 log1p logit sinh cosh asinh acosh atanh asin acos atan erfc isnan isinf isfinite
    isposinf isneginf nan_to_num logical_not relu rad2deg
""".split()  # noqa: SIM905
BINARY_NAMES = """
    atan2 hypot logaddexp logaddexp2 xlogy copysign fmod remainder floor_divide pow maximum minimum
    fmax fmin heaviside isclose
""".split()  # noqa: SIM905
MODULO_NAMES = ("fmod", "remainder")
ACTIVATION_NAMES = """
    sigmoid tanh silu mish elu celu selu gelu relu6 leaky_relu hardtanh hardsigmoid hardswish
    softsign softshrink hardshrink tanhshrink
""".split()  # noqa: SIM905

# `x` and `y` hold each pair of special floats, and `i` and `j` of integers, with no zero in `j`.
ELEMENTWISE = {
    **{name: lambda x, name=name: getattr(torch, name)(x) for name in UNARY_NAMES},
    **{name: lambda x, y, name=name: getattr(torch, name)(x, y) for name in BINARY_NAMES},
    "add_epsilon": lambda x: (x + 1e-8, 1e-12 + x, x - 1e-9),
    "scale_near_one": lambda x: (x * 1.000001 != x, x / 0.999999 != x),
    "disjoint_clamps": lambda x: (x.clamp(0, 1).clamp(2, 3), x.clamp(-2, -1).relu()),
    "clamps_of_one_tensor": lambda x: (x.relu().clamp(max=1), x.relu().clamp(max=2)),
    "one_sided_clamps": lambda x: (x.clamp(min=1), x.clamp(max=1)),
    "mixed_bounds": lambda x: x.clamp(1e-6, 1),
    "small_sigmoid": lambda x: x.clamp(-80, 80).sigmoid(),
    "logsigmoid": lambda x: F.logsigmoid(x),
    "softplus": lambda x: (F.softplus(x), F.softplus(x, -2, 5)),
    "logit_eps": lambda x: x.logit(1e-6),
    "in_place": lambda x: (x.clone().log1p_(), special.expm1(x)),
    "erfcx": lambda x: special.erfcx(x),
    "log_ndtr": lambda x: special.log_ndtr(x),
    "entr": lambda x: special.entr(x),
    "xlog1py": lambda x, y: special.xlog1py(x, y),
    "scalar_operands": lambda x: (x % 3, x % -0.7, 5 % x, x // 0.1, torch.xlogy(2, x), 2**x),
    "scalar_sign": lambda x: x.copysign(-1),
    "scalar_exponents": lambda x: (x**2, x**3, x**-1, x**1.5, x**0),
    "truncating_division": lambda x, y: x.div(y, rounding_mode="trunc"),
    "round_decimals": lambda x: x.round(decimals=1),
    "half": lambda x: (x.half().log1p().isfinite(), F.logsigmoid(x.half()).isfinite()),
    "integer_to_float": lambda i, j: (i.log1p(), i.atan2(j), i / j, i % 2.5, i.clamp(0.5, 3)),
    "integer_remainder": lambda i, j: (i % j, i.fmod(j), i % -3, i.int() % j.int()),
    "integer_floor_division": lambda i, j: (i // j, i.div(j, rounding_mode="floor"), i // -3),
    "integer_truncating_division": lambda i, j: i.div(j, rounding_mode="trunc"),
    "integer_power": lambda i, j: (i.fmod(3) ** j.fmod(20), 3 ** (i % 30), i.fmod(1000) ** 3),
    "fake_quantize": lambda x: torch.fake_quantize_per_tensor_affine(
        x.nan_to_num().clamp(-1e4, 1e4), 0.1, 3, 0, 255
    ),
}
# The runtimes' kernels for these have a small absolute error, but not a small relative one.
ACTIVATIONS = {
    **{name: lambda x, name=name: getattr(F, name)(x) for name in ACTIVATION_NAMES},
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "erf": lambda x: x.erf(),
    "trigonometric": lambda x: [f(x.clamp(-100, 100)) for f in (torch.sin, torch.cos, torch.sinc)],
}

# `rows` has zeros, ties, large values and -inf. `image` and `points` are normal noise.
STRUCTURED = {
    "logsumexp": lambda rows: (rows.logsumexp(-1), rows.logsumexp((0, -1), True)),
    "log_softmax": lambda rows: (rows.log_softmax(-1), F.log_softmax(rows, -2, dtype=torch.float)),
    "softmax": lambda rows: rows.softmax(-1),
    "norm": lambda rows: [rows.norm(p, -1) for p in (0, 1, 2, 3, -1, math.inf)],
    "all_dimensions": lambda points: (
        linalg.vector_norm(points, keepdim=True),
        points.mean(None, True),
        points.amax(),
    ),
    "normalize": lambda rows: F.normalize(rows, dim=-1),
    "cosine_similarity": lambda rows: F.cosine_similarity(rows, rows.flip(0), -1),
    "variance": lambda rows: (rows.var(-1), rows.std(-1, correction=0)),
    "extremes": lambda rows: (rows.max(-1), rows.argmin(-1), rows.amin((-1, -2))),
    "integer_reductions": lambda rows: ((rows > 0).sum(-1), (rows > 0).all(-1), rows.any(-1)),
    "scans": lambda rows: (rows.cumsum(-1), rows.cumprod(-1), rows.cummin(-1)),
    "logcumsumexp": lambda rows: rows.logcumsumexp(-1),
    "ranks": lambda points: (points.median(-2), points.kthvalue(2, -1)),
    "searches": lambda rows: (
        torch.searchsorted(torch.tensor([-1.0, 0, 0, 5]), rows, right=True),
        torch.isin(rows, rows[0]),
    ),
    "roll": lambda points: (points.roll(points.shape[0] - 1, -2), fft.fftshift(points, -2)),
    "take_along_dim": lambda points: points.take_along_dim(points.argmax(-2, True), -2),
    "masked_scatter": lambda points: points.masked_scatter(points > 0, -points),
    "cdist_product": lambda points: torch.cdist(points, points.flip(-1)),
    "cdist_direct": lambda points: [torch.cdist(points, points[:3], p) for p in (0, 1, math.inf)],
    "cdist_batched": lambda image: torch.cdist(image, image[:1, :, :2], 3),
    **{
        f"scatter_{name}": lambda points, index, name=name: points.scatter_reduce(
            -2, index[:, None].expand_as(points), -points, name, include_self=name == "sum"
        )
        for name in ("sum", "prod", "mean", "amax", "amin")
    },
    "index_add_integers": lambda index: index.index_add(-1, index, index - 2),
    "embedding_bag": lambda index, points: F.embedding_bag(
        index, points, torch.tensor([0, 0, 2, 2]), mode="mean"
    ),
    "fake_quantize_per_channel": lambda image: torch.fake_quantize_per_channel_affine(
        image, torch.tensor([0.1, 0.01]), torch.tensor([0, 5], dtype=torch.int32), 1, -8, 7
    ),
    "max_pool_ceil_mode": lambda image: [
        F.max_pool2d(image, *settings, ceil_mode=True) for settings in [(2, 2, 1), (3, 2), (1, 3)]
    ],
    "avg_pool_ceil_mode": lambda image: [
        F.avg_pool2d(image, *settings, True, count_include_pad)
        for settings in [(3, 2, 1), (2, 2, 1), (3, 2, 0)]
        for count_include_pad in (True, False)
    ],
    "adaptive_pools": lambda image: (
        F.adaptive_avg_pool2d(image, (4, 3)),
        F.adaptive_max_pool2d(image, (4, 3)),
    ),
    "antialiased_resize": lambda image: F.interpolate(image, 4, mode="bilinear", antialias=True),
    "fold": lambda image: F.fold(F.unfold(image, 2), image.shape[-2:], 2),
    "fourier": lambda image: (fft.rfft(image, dim=-2).abs(), fft.ifft(fft.fft(image)).real),
    "reshaped_product": lambda points: (
        points[:1].expand(4, -1)[:, :4].reshape(4, 2, 2) @ torch.arange(16.0).view(4, 2, 2)
    ).view(4, 4),
}


def create_pairs(values, dtype):
    signed = torch.tensor([sign * value for value in values for sign in (1, -1)], dtype=dtype)
    return torch.cartesian_prod(signed, signed).T.contiguous()


def create_elementwise_inputs():
    generator = torch.Generator().manual_seed(0)
    special_pairs = create_pairs([*map(float, MAGNITUDES), math.nan], torch.float32)
    x, y = torch.cat([special_pairs, 4 * torch.randn(2, 500, generator=generator)], 1)
    i, j = create_pairs(INTEGERS, torch.int64)
    return {"x": x.clone(), "y": y.clone(), "i": i[j != 0], "j": j[j != 0]}


def create_structured_inputs(size):
    generator = torch.Generator().manual_seed(size)
    rows = torch.randn(size, 4, generator=generator)
    rows[:3] = torch.tensor([[0, 0, 0, 0], [-200, 0, 90, 90], [1e4, -1e4, 1e-8, 1]])
    rows[3:5] = torch.tensor([[-math.inf] * 4, [-math.inf, 0, -1, 1]])
    return {
        "rows": rows,
        "points": torch.randn(size, 10, generator=generator),
        "index": torch.randint(size // 2, (size,), generator=generator),
        "image": torch.randn(size // 10, 2, 9, 8, generator=generator),
    }


@pytest.fixture(scope="module")
def elementwise(tmp_path_factory):
    inputs = create_elementwise_inputs()
    examples = {name: x[:5].clone() for name, x in inputs.items()}
    directory = tmp_path_factory.mktemp("elementwise")
    return Comparison(ELEMENTWISE | ACTIVATIONS, examples, inputs, directory)


@pytest.fixture(scope="module")
def structured(tmp_path_factory):
    examples, inputs = map(create_structured_inputs, (30, 41))
    return Comparison(STRUCTURED, examples, inputs, tmp_path_factory.mktemp("structured"))


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_elementwise_operator_keeps_relative_accuracy(elementwise, name):
    # `logaddexp2` cancels to 0 where `2**x + 2**y` is 1, so only an absolute tolerance applies.
    atol = 1e-6 if name == "logaddexp2" else 1e-37
    x = elementwise.inputs["x"]
    y = elementwise.inputs["y"]
    # torch's vectorized remainder is NaN where the quotient overflows, and its scalar one is not.
    is_defined = ~((x / y).isinf() & x.isfinite() & (y != 0)) if name in MODULO_NAMES else None
    elementwise.assert_close("onnxruntime", name, 2e-5, atol, is_defined)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation_keeps_absolute_accuracy(elementwise, name):
    # torch's GELU of infinity is NaN.
    is_defined = elementwise.inputs["x"] != math.inf if name == "gelu" else None
    elementwise.assert_close("onnxruntime", name, 2e-5, 1e-6, is_defined)


@pytest.mark.parametrize("name", STRUCTURED)
def test_structured_operator_matches_torch_at_unseen_size(structured, name):
    structured.assert_close("onnxruntime", name, 2e-5, 1e-5)


# OpenVINO's maximum of only -inf is the lowest finite number.
@pytest.mark.parametrize("name", [name for name in STRUCTURED if name != "extremes"])
def test_structured_operator_matches_torch_on_openvino(structured, name):
    structured.assert_close("openvino", name, 2e-5, 1e-5)


@pytest.mark.parametrize("fixture_name", ["elementwise", "structured"])
def test_all_operators_compile_with_tensorrt_rtx(request, fixture_name):
    comparison = request.getfixturevalue(fixture_name)
    backend = select_backend("onnxruntime", False)
    assert backend.build(comparison.path, comparison.partition).engine_bytes


@pytest.mark.parametrize(
    "name", [name for name in STRUCTURED if "scatter_" in name or "bag" in name]
)
def test_dense_scatter_lowering_matches_torch(structured, name):
    structured.assert_close("dense_scatter", name, 2e-5, 1e-5)


def compute_cdist(x, y, p=2):
    return torch.cdist(x, y, p)


@pytest.mark.parametrize("padding", [1000.0, 1e6], ids=["offset", "offset-and-outlier"])
def test_cdist_does_not_cancel_a_common_offset(tmp_path, padding):
    inputs = {"x": torch.randn(30, 16) + 1000, "y": torch.randn(40, 16) + 1000}
    inputs["y"][0] = padding
    comparison = Comparison({"cdist": compute_cdist}, inputs, inputs, tmp_path)
    (actual,) = comparison.get_actual("onnxruntime", "cdist")
    expected = torch.cdist(inputs["x"].double(), inputs["y"].double()).float()
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    ("function", "max_element_count"),
    [
        (compute_cdist, 300 * 300),
        (lambda x, y: torch.cdist(x, y, 1), 4 * 300 * 300),
        (lambda x, y, index: x.index_add(0, index, y), 300 * 16),
        (lambda x, index: F.embedding_bag(index, x, index), 300 * 16),
    ],
    ids=["cdist", "cdist-p1", "index_add", "embedding_bag"],
)
def test_intermediate_tensors_stay_bounded_at_ten_times_the_example_size(
    function, max_element_count
):
    examples = {"x": torch.randn(30, 16), "y": torch.randn(30, 16), "index": torch.arange(30)}
    model = export_graph([function], examples)
    values = [value for node in model.graph for value in node.outputs]
    model.graph.outputs.extend(value for value in values if not value.is_graph_output())
    inputs = [torch.randn(300, 16), torch.randn(300, 16), torch.arange(300)]
    feed = {value.name: x.numpy() for value, x in zip(model.graph.inputs, inputs, strict=True)}
    results = onnxruntime.create_session(ir.to_proto(model).SerializeToString()).run(None, feed)
    assert max(result.size for result in results) <= max_element_count


def test_exact_identities_are_removed():
    model = export_graph([lambda x: (1 * (x + 0) / 1 - 0).sin()], {"x": torch.randn(3)})
    assert [node.op_type for node in model.graph] == ["Sin"]
