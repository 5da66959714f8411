"""Operators that TensorRT lacks are rewritten to one file that matches torch at an unseen shape."""

import onnx_ir as ir
import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import fft, nn
from torch.ao import quantization
from torch.nn.utils import rnn

import lightning_trt
from lightning_trt.artifact import nodes
from lightning_trt.capture.structure import flatten_value
from lightning_trt.export.rewrites import scatter
from tests.models import Lambda
from tests.stages import enable_stages


def make_net(function, **members):
    """Return a linear layer in parallel with `function`, whose inputs are thus not quantized."""

    def forward(self, features, *inputs):
        return self.layer(features), function(self, *(x.clone() for x in inputs))

    return Lambda(forward, layer=nn.Linear(16, 16), **members).eval()


def export_net(net, make_inputs):
    """Export `net` with the inputs of `make_inputs(size_index)`, for the indices 0 and 2."""
    batches = [(torch.randn(3, 16), *make_inputs(size_index)) for size_index in (2, 0)]
    return lightning_trt.quantize(net, batches, "export", baseline=False)


@enable_stages("rtx_compile")
def assert_export_matches(function, make_inputs, tolerance=1e-5, is_compiled=True, **members):
    """Compare the export with torch at `size_index` 1. `tolerance` is relative to `abs_max`."""
    net = make_net(function, **members)
    report = export_net(net, make_inputs)
    assert not report["glue"]
    assert len(report["parts"]) == 1
    assert bool(report["engine"]["engine_bytes"]["total"]) == is_compiled
    inputs = torch.randn(3, 16), *make_inputs(1)
    with torch.no_grad():
        outputs = (flatten_value(f(*inputs)[1])[0] for f in (lightning_trt.load("export"), net))
        for index, (actual, expected) in enumerate(zip(*outputs, strict=True)):
            abs_max = float(expected.double().nan_to_num(0, 0, 0).abs().max())
            atol = tolerance * abs_max if expected.is_floating_point() else 0
            torch.testing.assert_close(
                actual, expected, rtol=0, atol=atol, equal_nan=True, msg=f"result {index}"
            )
    return report


def make_images(size_index):
    return (torch.randn(3, 4, *[(10, 12), (13, 15), (16, 18)][size_index]),)


def make_sequences(size_index):
    return (torch.randn(3, 5 + size_index, 8),)


def test_branches_on_constants_are_evaluated_at_export():
    def forward(self, x):
        assert (self.limits > 0).all() and torch.equal(self.limits, self.limits.abs())
        steps = torch.zeros(3)
        steps[1] = self.scale.exp().item() + int(self.limits.to(x).sum())
        x = self.normalize(x) * sum(steps.tolist())
        return x[:, : self.count], x[:, self.limits > 2]

    constants = {"limits": torch.arange(1.0, 5), "count": torch.tensor(3)}
    normalize = torchvision.transforms.Normalize([0.5] * 4, [0.25] * 4)
    assert_export_matches(
        forward, make_images, normalize=normalize, scale=nn.Parameter(torch.ones(())), **constants
    )


def branch_on_size(self, x):
    return x if torch.arange(x.shape[1]).sum() > 12 else -x


def branch_on_view_write(self, x):
    total = torch.zeros(2)
    total[:1].add_(x.sum())
    return x if total.sum() > 0 else -x


@pytest.mark.parametrize("forward", [branch_on_size, branch_on_view_write])
def test_input_dependent_branch_is_not_folded(forward):
    assert "depends on the values" in export_net(make_net(forward), make_sequences)["glue"][""]


def test_masked_assignments_match_torch():
    def forward(self, x):
        y = x.flip(1)
        row_mask = x[..., 0] > 0
        counts = (x > 0).long()
        x[x > 1] = 0
        x[~row_mask] += self.token
        x[x < -1] = (1 - y[x < -1]).exp().to(x) * x[x < -1]
        x[:, :, y[0, 0] > 0] *= 2
        x[row_mask, 1] = 7
        x[torch.where(y > 1)] -= 3
        counts[counts > 0] = (counts[counts > 0] + 5) // counts[counts > 0]
        return x, counts, y.masked_scatter(row_mask[..., None], x)

    assert_export_matches(forward, make_sequences, token=nn.Parameter(torch.randn(8)))


def test_8_and_16_bit_integers_match_torch():
    def forward(self, frames, audio):
        offset_frames = frames + 200
        wrapped = (audio * 3).float()
        return frames.permute(0, 2, 1).flip(1) / 255, offset_frames, frames >> 2 & 5, wrapped

    def make_inputs(size_index):
        frames = torch.randint(256, (3, 5 + size_index, 3), dtype=torch.uint8)
        return frames, torch.randint(-30000, 30000, (3, 4), dtype=torch.int16)

    assert_export_matches(forward, make_inputs)


def test_bitwise_operators_on_int64_match_torch():
    def forward(self, x):
        return x ^ x.flip(1), ~x | 77, x << x % 65

    assert_export_matches(
        forward, lambda size_index: (torch.randint(-(2**62), 2**62, (3, 4 + size_index)),)
    )


def test_recurrent_layers_match_torch_at_unseen_length():
    def forward(self, x, lengths):
        packed = rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        result, states = self.lstm(packed)
        padded = rnn.pad_packed_sequence(result, True, 1.5, total_length=x.shape[1])
        projected = rnn.pad_packed_sequence(self.projecting(packed)[0])[0]
        return padded, states, projected, self.gru(x), self.rnn(x[0])

    def make_inputs(size_index):
        return *make_sequences(size_index), torch.tensor([2, 4 + size_index, 1])

    layers = {
        "lstm": nn.LSTM(8, 6, bidirectional=True),
        "projecting": nn.LSTM(8, 6, proj_size=4),
        "gru": nn.GRU(8, 6, 2, batch_first=True),
        "rnn": nn.RNN(8, 6, nonlinearity="relu", bias=False),
    }
    report = assert_export_matches(forward, make_inputs, tolerance=3e-3, **layers)
    with pytest.raises(lightning_trt.LightningTRTError, match="miscomputes packed sequences"):
        lightning_trt.load("export", backend="openvino")(torch.randn(3, 16), *make_inputs(1))
    rows = {row["name"]: (row["precision"], row["macs"]) for row in report["layers"]}
    assert rows["rnn"] == ("float", 7 * 6 * (8 + 6))


def test_pools_and_resizes_match_torch_at_unseen_size():
    def forward(self, x):
        pooled, indices = F.max_pool2d(x.relu(), 3, 2, 1, return_indices=True)
        return (
            F.adaptive_avg_pool2d(x, (3, 20)),
            F.adaptive_max_pool1d(x[:, 0], 4),
            F.max_unpool2d(pooled, indices, 3, 2, 1, output_size=x.shape[2:]),
            F.avg_pool2d(x, 2, divisor_override=3),
            F.fold(F.unfold(x, 3, padding=1, stride=2), x.shape[2:], 3, padding=1, stride=2),
            self.resize(x),
            F.interpolate(x, scale_factor=0.5, mode="bicubic", antialias=True),
        )

    report = assert_export_matches(
        forward, make_images, resize=torchvision.transforms.Resize((5, 15))
    )
    assert [row["name"] for row in report["layers"]] == ["layer"]


def test_fourier_transforms_and_complex_arithmetic_match_torch():
    def forward(self, x):
        spectrum = fft.rfft(x, norm="ortho")
        low_modes = torch.zeros(spectrum.shape, dtype=torch.cfloat)
        low_modes[:, :2] = torch.einsum("bixy,io->boxy", spectrum, self.weight)
        low_modes[:, :1] *= 1j
        spectrum_2d = fft.fftshift(fft.fft2(x), -1)
        window = torch.hann_window(6)
        frames = torch.stft(x[:, 0, 0], 8, 2, 6, window, return_complex=True)
        return (
            fft.irfft(low_modes, x.shape[-1]),
            (spectrum_2d / (spectrum_2d.conj() + 100)).imag,
            torch.istft(frames * frames.abs(), 8, 2, 6, window),
        )

    assert_export_matches(
        forward, make_images, weight=nn.Parameter(torch.randn(4, 2, dtype=torch.cfloat))
    )


@pytest.mark.rtx_compile
def test_fft_between_layers_runs_in_fp32_and_is_not_quantized():
    def forward(self, x):
        return self.last(fft.irfft2(fft.rfft2(self.first(x)), x.shape[2:]).relu())

    net = Lambda(forward, first=nn.Conv2d(4, 4, 1), last=nn.Conv2d(4, 4, 1))
    report = lightning_trt.quantize(net, [make_images(0)], "export", baseline=False)
    assert [row["precision"] for row in report["layers"]] == ["int8"] * 2
    dtypes = {(n.op_type, n.outputs[0].dtype.name) for n in ir.load("export/model.onnx").graph}
    assert {x for x in dtypes if x[0] in ("Einsum", *nodes.WEIGHTED_OPS)} == {
        ("Einsum", "FLOAT"),
        ("Conv", "FLOAT16"),
    }


def make_scatter_inputs(size_index):
    count = 11 + 2 * size_index
    return torch.randn(6 + size_index, 4), torch.randint(5, (count,)), torch.randn(count, 4)


def test_scatter_reductions_match_torch():
    def forward(self, x, index, source):
        expanded_index = index[:, None].expand_as(source)
        offsets = torch.tensor([0, 3, 3, 7])
        return (
            x.index_add(0, index, source, alpha=2),
            x.scatter_reduce(0, expanded_index, source, "mean", include_self=False),
            x.index_put((index, index % 4), source[:, 0], accumulate=True),
            self.mean(index[None]),
            self.max(index, offsets),
        )

    bags = {mode: nn.EmbeddingBag(5, 4, mode=mode, padding_idx=1) for mode in ("mean", "max")}
    assert_export_matches(forward, make_scatter_inputs, tolerance=2e-3, **bags)


def test_operator_unsupported_only_in_rtx_gives_one_uncompiled_file(monkeypatch, caplog):
    def forward(self, x, index, source):
        return x.index_reduce(0, index, source, "amax"), source[index > 0]

    monkeypatch.setattr(scatter, "_MAX_SMALL_SCATTER_PAIRS", 0)
    (finding,) = assert_export_matches(forward, make_scatter_inputs, is_compiled=False)["findings"]
    assert finding["kind"] == "uncompiled"
    assert "ScatterElements and NonZero" in finding["message"]
    assert "model.onnx is not compiled" in caplog.text


@pytest.mark.rtx_compile
def test_output_length_may_depend_on_quantization_error():
    net = Lambda(lambda self, x: (y := self.layer(x))[y[..., 0] > 0], layer=nn.Linear(16, 16))
    batches = [torch.randn(4, 500, 16) for _ in range(4)]
    report = lightning_trt.quantize(net, batches, "export", baseline=False)
    assert not report["glue"]
    assert report["closeness"]["float"]["relative_error"] < 0.05
    assert any(len(lightning_trt.load("export")(x)) != len(net(x)) for x in batches)


def test_scans_order_statistics_and_elementary_operators_match_torch():
    def forward(self, x):
        return (
            (x.cumprod(1), x.cummax(1), (x * 60).logcumsumexp(1)),
            (x.median(1), torch.searchsorted(x.abs().cumsum(2), x.abs() * 3)),
            (torch.cdist(x, x + 1), torch.fmax(x, x.log()), x.copysign(-x.relu())),
            (x.diagonal(1, 1, 2), x.take_along_dim(x.argmax(1, True), 1), x.chunk(2, 1)),
            torch.linspace(-1, 1, x.shape[1]),
        )

    assert_export_matches(forward, make_sequences)


def test_fake_quantize_layers_with_frozen_observers_match_torch():
    per_channel = {"observer": quantization.MovingAveragePerChannelMinMaxObserver, "ch_axis": 1}
    layers = nn.ModuleList(
        [
            quantization.FakeQuantize(),
            quantization.FakeQuantize(qscheme=torch.per_channel_affine, **per_channel),
            quantization.FusedMovingAvgObsFakeQuantize(),
        ]
    )
    for layer in layers:
        layer(*make_images(0))
        layer.disable_observer()

    def forward(self, x):
        return [layer(x) for layer in self.layers], x * self.layers[0](self.scale)[:, None, None]

    assert_export_matches(forward, make_images, layers=layers, scale=nn.Parameter(torch.randn(4)))


def test_grid_sample_and_deformable_convolution_match_torch():
    def forward(self, x):
        volume = x[:, None]
        grid = F.affine_grid(x[:, :3, :4, 0], (len(x), 1, 2, 3, 4), align_corners=False)
        sampled = F.grid_sample(volume, grid, padding_mode="reflection", align_corners=False)
        return sampled, self.deform(x, x[:, :, ::2, ::2].repeat(1, 9, 1, 1))

    deform = torchvision.ops.DeformConv2d(4, 6, 3, stride=2, padding=1, groups=2)
    assert_export_matches(forward, make_images, tolerance=3e-3, deform=deform)
