"""Attention: its outputs compared with torch, its quantization points and its kernels."""

import onnx_ir as ir
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.bias import causal_lower_right

import lightning_trt
from lightning_trt.artifact import nodes
from lightning_trt.build import traffic
from lightning_trt.lowering.attention import find_attention
from lightning_trt.simulation.attention import compute_attention
from tests.harness import calibrate_model, compute_relative_error, export_ranges, fit_model
from tests.models import Encoder

TOKEN_COUNT = 32


class Block(nn.Module):
    """A transformer block with separate Q, K and V projections, as in Hugging Face models."""

    def __init__(self, head_size=32, is_causal=False):
        super().__init__()
        width = 2 * head_size
        self.is_causal = is_causal
        self.norm = nn.LayerNorm(width)
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.mlp = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))

    def apply_attention(self, x, is_visible):
        normalized = self.norm(x)
        heads = [
            layer(normalized).unflatten(-1, (2, -1)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        ]
        mask = None if is_visible is None else is_visible[:, None, None]
        context = F.scaled_dot_product_attention(*heads, mask, is_causal=self.is_causal)
        return self.out(context.transpose(1, 2).flatten(2))

    def forward(self, x, is_visible=None):
        x = x + self.apply_attention(x, is_visible)
        return x + self.mlp(x)


class AttentionOnly(Block):
    forward = Block.apply_attention


def make_batches(width=64, is_masked=False):
    is_visible = torch.arange(TOKEN_COUNT) < torch.tensor([[32], [20], [9], [31]] * 2)
    mask_arguments = [is_visible] if is_masked else []
    return [(torch.randn(8, TOKEN_COUNT, width), *mask_arguments) for _ in range(2)]


def compile_kernels(run, lowerings=None):
    return traffic.compile_pinned_layers(
        run.export.onnx_path, run.manifest.partitions[0], lowerings
    )


def get_attention_dtypes(kernels):
    """Return the input and output dtype of each fused attention kernel."""
    return [(kernel.precision, *kernel.output_types) for kernel in kernels if "mha" in kernel.name]


def get_product_dtypes(kernels):
    return [(kernel.precision, *kernel.output_types) for kernel in kernels if kernel.type == "gemm"]


BOOLEAN_MASK = torch.arange(24).view(2, 1, 3, 4) % 5 > torch.tensor([0, 9, 2]).view(3, 1)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"scale": 0.7},
        {"is_causal": True},
        {"attn_mask": BOOLEAN_MASK},
        {"attn_mask": BOOLEAN_MASK.float().log() + torch.arange(4)},
        {"enable_gqa": True},
        {"attn_mask": causal_lower_right(3, 4)},
    ],
    ids=["default", "scale", "causal", "boolean-mask", "float-mask", "grouped", "bias-object"],
)
def test_decomposition_equals_torch_including_fully_masked_rows(options):
    query = torch.randn(2, 4, 3, 8)
    key, value = torch.randn(2, 2, 2 if "enable_gqa" in options else 4, 4, 8)
    expected = F.scaled_dot_product_attention(query, key, value, **options)
    torch.testing.assert_close(compute_attention(query, key, value, **options), expected)


def test_row_with_a_finite_mask_ignores_values_masked_with_infinity():
    query, key, value = torch.randn(3, 1, 1, 4, 8)
    mask = torch.full((4, 4), -torch.inf).triu(1) + torch.tensor([-1e9, -1e9, 0, 0])
    torch.testing.assert_close(
        compute_attention(query, key, value, mask)[..., 0, :], value[..., 0, :]
    )


@pytest.mark.parametrize("mask", ["none", "padding", "causal"])
def test_trained_attention_is_one_int8_kernel(mask):
    batches = make_batches(is_masked=mask == "padding")
    run = fit_model(Block(is_causal=mask == "causal"), batches * 2)
    run.assert_matches_simulation(batches)
    assert {f"net:attention0.{operand}" for operand in range(4)} <= export_ranges(run.qat).keys()
    kernels = compile_kernels(run)
    assert get_attention_dtypes(kernels) == [("int8", "int8")]
    # Q, K and V are one product, and none of the four writes FP32.
    assert get_product_dtypes(kernels) == [("int8", "float16")] * 4
    # Only the zeros of fully masked rows need a kernel between attention and its projection.
    after_attention = kernels[
        next(i for i, kernel in enumerate(kernels) if "mha" in kernel.name) + 1
    ]
    assert (after_attention.type == "gemm") == (mask != "padding")
    # The softmax scale is folded into the weights, so only per-channel multipliers remain.
    multipliers = [
        nodes.get_constant(node.inputs[1]) for node in run.graph if node.op_type == "Mul"
    ]
    assert [multiplier.shape for multiplier in multipliers] == [(64,)] * 6
    assert get_attention_dtypes(compile_kernels(run, ["float_attention"])) == [("float16",) * 2]


def test_attention_with_a_mask_for_each_head_is_one_int8_kernel():
    is_padding = torch.arange(TOKEN_COUNT) >= torch.tensor([[32], [20], [9], [31]])
    batches = [(torch.randint(50, (4, TOKEN_COUNT)), is_padding)] * 2
    run = fit_model(Encoder(1), batches)
    assert get_attention_dtypes(compile_kernels(run)) == [("int8", "int8")]


@pytest.mark.parametrize("is_masked", [False, True])
def test_float_attention_is_one_kernel_with_fp16_output(is_masked):
    run = fit_model(Block(head_size=24), make_batches(48, is_masked))
    assert "net.out" in run.list_layers()
    assert get_attention_dtypes(compile_kernels(run)) == [("float16", "float16")]


def test_attention_stays_in_float_if_its_probabilities_round_to_zero():
    net = AttentionOnly()
    # One query attends to a single key, which sets the amax. The others attend to all 300.
    batches = [(torch.randn(4, 300, 64), None) for _ in range(2)]
    net.norm = nn.Identity()
    for x, _ in batches:
        x[:, 0] *= 12
    run = calibrate_model(net, batches, sensitivity=False)
    assert export_ranges(run.qat)["net:attention0.3"]["float"].startswith("sensitive")
    run.export.export(run.trainer, run.task)
    assert [attention.is_quantized for attention in find_attention(run.graph)] == [False]


@pytest.mark.parametrize("head_size", [32, 24], ids=["int8", "float"])
def test_fully_masked_sample_has_zero_attention_output(head_size):
    net = AttentionOnly(head_size).eval()
    batches = make_batches(2 * head_size, is_masked=True)
    fit_model(net, batches)
    x, is_visible = batches[0]
    is_visible = is_visible & (torch.arange(8) > 0)[:, None]
    actual = lightning_trt.load("export")(x, is_visible)
    assert compute_relative_error(actual[0], net.out.bias.detach().expand(TOKEN_COUNT, -1)) < 1e-3
    assert "IsNaN" not in {node.op_type for node in ir.load("export/model.onnx").graph}
