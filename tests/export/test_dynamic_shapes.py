"""Models whose code depends on sizes export without fallback, and match over their profile."""

import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lightning_trt
from lightning_trt import LightningTRTError
from lightning_trt.artifact import export_store
from tests.harness import compute_relative_error, fit_model
from tests.models import Lambda


def export_without_fallback(net, batches, **options):
    report = lightning_trt.quantize(net.eval(), batches, "export", baseline=False, **options)
    assert not report["glue"]
    assert not any(partition["uncompiled"] for partition in report["parts"])
    return lightning_trt.load("export")


def list_profiles(loaded, index=0):
    return sorted(partition.inputs[index].profile_text for partition in loaded.manifest.partitions)


@torch.no_grad()
def assert_matches(loaded, net, *inputs):
    actual = loaded(*inputs)
    expected = net(*inputs)
    assert actual.shape == expected.shape
    assert compute_relative_error(actual, expected) < 0.05


@pytest.mark.rtx_compile
def test_transformer_with_causal_mask_supports_independent_lengths():
    def forward(self, source, target):
        mask = nn.Transformer.generate_square_subsequent_mask(target.shape[1])
        return self.decoder(target, source, tgt_mask=mask)

    layer = nn.TransformerDecoderLayer(16, 2, 16, 0.0, batch_first=True)
    net = Lambda(forward, decoder=nn.TransformerDecoder(layer, 1))
    lengths = [(6, 6), (6, 9), (8, 3)]
    batches = [tuple(torch.randn(32, length, 16) for length in pair) for pair in lengths]
    loaded = export_without_fallback(net, batches)
    assert len(loaded.manifest.partitions) == 1
    for source_length, target_length in [(7, 7), (2, 8), (8, 1)]:
        inputs = torch.randn(2, source_length, 16), torch.randn(2, target_length, 16)
        assert_matches(loaded, net, *inputs)


def create_resizing_net(settings):
    """Return a network that resizes an unquantized input with each of `settings`."""

    def forward(self, features, image):
        images_by_rank = {1: image[:, :, 0], 2: image, 3: image[:, None]}
        resized = [F.interpolate(images_by_rank[rank], **options) for rank, options in settings]
        return self.layer(features), resized

    return Lambda(forward, layer=nn.Linear(16, 16))


def assert_resizes_exactly(loaded, net, sizes):
    for size in sizes:
        inputs = torch.randn(2, 16), torch.randn(2, 4, *size)
        actual = list(loaded(*inputs)[1])
        torch.testing.assert_close(actual, net(*inputs)[1], rtol=0, atol=1e-4)


@pytest.mark.rtx_compile
def test_fractional_scale_factors_match_torch_at_every_size():
    net = create_resizing_net(
        [
            (2, {"scale_factor": 0.5, "mode": "bilinear"}),
            (2, {"scale_factor": 0.25}),
            (2, {"scale_factor": (0.75, 1.5), "mode": "bicubic"}),
            (2, {"scale_factor": (1.0, 0.6), "mode": "bicubic"}),
            (2, {"scale_factor": 0.6, "mode": "bilinear", "align_corners": True}),
            (1, {"scale_factor": 0.3}),
            (1, {"scale_factor": 0.6, "recompute_scale_factor": True}),
            (1, {"scale_factor": 1 / 3, "mode": "nearest-exact"}),
            (1, {"scale_factor": 2**-0.5, "mode": "linear"}),
            (1, {"scale_factor": 0.4, "mode": "area"}),
            (3, {"scale_factor": 0.5, "mode": "trilinear"}),
        ]
    )
    batches = [(torch.randn(2, 16), torch.randn(2, 4, *size)) for size in [(16, 60), (24, 20)]]
    loaded = export_without_fallback(net, batches)
    assert len(loaded.manifest.partitions) == 1
    assert_resizes_exactly(loaded, net, [(8 + width % 17, width) for width in range(8, 61)])


def test_size_that_fp64_rounds_down_gets_a_separate_partition():
    assert int(90 * 0.7) == 62
    net = create_resizing_net([(1, {"scale_factor": 0.7, "mode": "linear"})])
    shapes = {"input_1": [(2, 4, 1, 70), (2, 4, 1, 80), (2, 4, 1, 100)]}
    loaded = export_without_fallback(
        net, [(torch.randn(2, 16), torch.randn(2, 4, 1, 80))], shapes=shapes
    )
    assert_resizes_exactly(loaded, net, [(1, width) for width in range(70, 101)])


def compute_cached_attention(self, token, cache):
    keys = torch.cat([self.key(cache), self.key(token)], 1)
    return (self.query(token) @ keys.mT).softmax(-1) @ keys


def compute_attention_unless_empty(self, token, cache):
    return compute_cached_attention(self, token, cache) if cache.shape[1] else -self.query(token)


def create_decoder_step(forward):
    return Lambda(forward, query=nn.Linear(16, 16), key=nn.Linear(16, 16))


def create_step_inputs(cache_length):
    return torch.randn(4, 1, 16), torch.randn(4, cache_length, 16)


@pytest.mark.rtx_compile
def test_shape_profile_includes_an_empty_first_cache():
    net = create_decoder_step(compute_cached_attention)
    run = fit_model(net, [create_step_inputs(length) for length in range(6)])
    loaded = lightning_trt.load("export")
    assert list_profiles(loaded, 1) == ["[1..4, 0..5, 16]"]
    run.assert_matches_simulation([create_step_inputs(length) for length in (0, 3)])
    for length in (0, 1, 5):
        assert_matches(loaded, net.eval(), *create_step_inputs(length))


def test_branch_on_empty_cache_gets_a_separate_partition():
    net = create_decoder_step(compute_attention_unless_empty)
    loaded = export_without_fallback(net, [create_step_inputs(length) for length in range(6)])
    assert list_profiles(loaded, 1) == ["[1..4, 0, 16]", "[1..4, 1..5, 16]"]
    for length in (0, 1, 5):
        assert_matches(loaded, net, *create_step_inputs(length))


def test_input_used_only_for_its_size_selects_the_partition():
    def forward(self, token, cache):
        return self.query(token) if cache.shape[1] > 3 else -self.query(token)

    net = create_decoder_step(forward)
    loaded = export_without_fallback(net, [create_step_inputs(length) for length in (2, 5, 2, 5)])
    for length in (2, 5):
        assert_matches(loaded, net, *create_step_inputs(length))


def test_empty_example_is_exported_with_the_requested_profile():
    net = create_decoder_step(compute_cached_attention)
    shapes = {"input_1": [(1, 0, 16), (4, 4, 16), (4, 9, 16)]}
    loaded = export_without_fallback(net, [create_step_inputs(0)] * 4, shapes=shapes)
    assert list_profiles(loaded, 1) == ["[1..4, 0..9, 16]"]
    assert_matches(loaded, net, *create_step_inputs(0))


def create_branching_net(condition):
    def forward(self, x):
        return self.layer(x) if condition(*x.shape[2:]) else -self.layer(x)

    return Lambda(forward, layer=nn.Conv2d(4, 8, 1))


@pytest.mark.parametrize(
    ("condition", "expected_texts"),
    [
        (lambda height, width: width > 10, []),
        (
            lambda height, width: width % 2,
            ["input_0.shape[3] % 2 != 0", "input_0.shape[3] % 2 == 0"],
        ),
        (
            lambda height, width: (height // 4, width // 4) == (2, 2),
            ["not 8 <= input_0.shape[2] <= 11 or not 8 <= input_0.shape[3] <= 11"],
        ),
    ],
    ids=["threshold", "parity", "three-paths"],
)
def test_requested_profile_has_one_partition_for_each_branch(condition, expected_texts):
    net = create_branching_net(condition)
    shapes = {"input_0": [(1, 4, 4, 4), (2, 4, 8, 8), (4, 4, 16, 16)]}
    loaded = export_without_fallback(net, [torch.randn(4, 4, 8, 8)], shapes=shapes)
    assert len(loaded.manifest.partitions) == 2
    for height in range(4, 17):
        for width in range(4, 17):
            assert_matches(loaded, net, torch.randn(1 + width % 4, 4, height, width))
    partition_rows = json.loads(Path("export/report.json").read_text())["parts"]
    texts = sorted(text for partition in partition_rows for text in partition["conditions"])
    assert texts == expected_texts
    partitions = export_store.read_manifest("export").partitions
    assert all("input_0_" in partition.conditions[0] for partition in partitions)


def test_requested_profile_skips_sizes_that_the_model_rejects():
    net = Lambda(lambda self, x: self.layer(F.pixel_unshuffle(x, 2)), layer=nn.Conv2d(16, 8, 1))
    batches = [torch.randn(4, 4, 8, 8)]
    min_and_opt = [(1, 4, 8, 4), (2, 4, 8, 8)]
    loaded = export_without_fallback(
        net, batches, shapes={"input_0": [*min_and_opt, (4, 4, 8, 16)]}
    )
    assert list_profiles(loaded) == ["[1..4, 4, 8, 4..16]"]
    with pytest.raises(LightningTRTError, match=r"only valid where input_0.shape\[3\] % 2 == 0"):
        loaded(torch.randn(1, 4, 8, 7))
    with pytest.raises(LightningTRTError, match=r"asks for .*8, 15\).* fails there"):
        export_without_fallback(net, batches, shapes={"input_0": [*min_and_opt, (4, 4, 8, 15)]})
