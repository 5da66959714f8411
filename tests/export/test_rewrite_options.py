"""Each rewrite, called eagerly, matches torch for every combination of its options.

`test_rewrites.py` and `test_operators.py` export these rewrites, with a few options each.
"""

from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch import fft

from lightning_trt.capture.structure import flatten_value
from lightning_trt.export.passes import fp32_regions
from lightning_trt.export.rewrites import (
    col2im,
    fourier,
    ordering,
    pooling,
    resizing,
    sampling,
    scans,
)

SPATIAL_SHAPE = (7, 9, 8)


def evaluate_symbolic_node(op_type, inputs, attributes=None, *, dtype, shape, **_):
    """Compute the ONNX node of `torch.onnx.ops.symbolic`, which returns zeros in eager mode."""
    if op_type == "Gather":
        x, index = inputs
        result = x[(*[slice(None)] * attributes["axis"], index)]
    elif op_type == "Einsum":
        result = torch.einsum(attributes["equation"], *inputs)
    elif op_type == "Div":
        result = torch.div(*inputs, rounding_mode="trunc")
    else:
        assert op_type.startswith(fp32_regions.DOMAIN)
        (result,) = inputs
    assert (result.dtype, result.shape) == (dtype, tuple(shape))
    return result


@pytest.fixture(autouse=True)
def _evaluate_symbolic_nodes(monkeypatch):
    monkeypatch.setattr(torch.onnx.ops, "symbolic", evaluate_symbolic_node)


def assert_rewrite_matches(module, function, *args, **option_values):
    """Compare `function` with its rewrite in `module`, for the product of `option_values`."""
    for values in product(*option_values.values()):
        options = dict(zip(option_values, values, strict=True))
        actual = module.REWRITES[function](*args, **options)
        assert actual is not NotImplemented, options
        torch.testing.assert_close(
            flatten_value(actual)[0],
            flatten_value(function(*args, **options))[0],
            rtol=1e-4,
            atol=1e-4,
            msg=lambda message, options=options: f"{options}: {message}",
        )


def make_input(rank):
    return torch.randn(2, 3, *SPATIAL_SHAPE[:rank])


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_adaptive_pools_match_torch(rank):
    x = make_input(rank)
    sizes = [1, 4, 11, (7, 3, 2)[:rank], (1, 9, 5)[:rank]]
    assert_rewrite_matches(pooling, getattr(F, f"adaptive_avg_pool{rank}d"), x, output_size=sizes)
    max_pool = getattr(F, f"adaptive_max_pool{rank}d")
    # Rounding creates ties, for which torch returns the first index.
    assert_rewrite_matches(
        pooling, max_pool, x.round(), output_size=sizes, return_indices=[False, True]
    )


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_max_pool_with_indices_matches_torch(rank):
    assert_rewrite_matches(
        pooling,
        getattr(F, f"max_pool{rank}d"),
        make_input(rank).round(),
        kernel_size=[2, 3],
        stride=[None, 1, 4],
        padding=[0, 1],
        dilation=[1, 2],
        ceil_mode=[False, True],
        return_indices=[True],
    )


@pytest.mark.parametrize("rank", [2, 3])
def test_avg_pool_with_divisor_override_matches_torch(rank):
    assert_rewrite_matches(
        pooling,
        getattr(F, f"avg_pool{rank}d"),
        make_input(rank),
        kernel_size=[2, 3],
        stride=[1, 2, 4],
        padding=[0, 1],
        ceil_mode=[False, True],
        divisor_override=[5],
    )


@pytest.mark.parametrize("kernel_size", [1, 3, (2, 3)])
def test_fold_matches_torch(kernel_size):
    x = make_input(2)
    for settings in product([1, (2, 3)], [0, (1, 2)], [1, 2, (3, 4)]):
        patches = torch.randn_like(F.unfold(x, kernel_size, *settings))
        assert_rewrite_matches(col2im, F.fold, patches, x.shape[2:], kernel_size, *settings)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize(
    "size_options",
    [
        {"size": [3, (4, 20), (7, 5)]},
        {"scale_factor": [0.5, (0.3, 1.7)], "recompute_scale_factor": [None, True]},
    ],
    ids=["size", "scale_factor"],
)
def test_antialiased_resize_matches_torch(mode, size_options):
    options = {"mode": [mode], "align_corners": [False, True], "antialias": [True]}
    assert_rewrite_matches(resizing, F.interpolate, make_input(2), **options, **size_options)


def test_3d_grid_sample_matches_torch():
    assert_rewrite_matches(
        sampling,
        F.grid_sample,
        make_input(3),
        1.5 * torch.randn(2, 3, 4, 5, 3),
        mode=["bilinear", "nearest"],
        padding_mode=["zeros", "border", "reflection"],
        align_corners=[False, True],
    )


@pytest.mark.parametrize("rank", [2, 3])
def test_affine_grid_matches_torch(rank):
    theta = torch.randn(2, rank, rank + 1)
    size = make_input(rank).shape
    assert_rewrite_matches(sampling, F.affine_grid, theta, size, align_corners=[False, True])


@pytest.mark.parametrize(
    "function", [torch.cumprod, torch.logcumsumexp, torch.cummax, torch.cummin]
)
def test_scan_matches_torch(function):
    for x in (make_input(1), make_input(1).round()):
        assert_rewrite_matches(scans, function, x, dim=[0, 1, -1])


def test_order_statistics_match_torch():
    x = make_input(1)
    options = {"dim": [0, 1, -1], "keepdim": [False, True]}
    assert_rewrite_matches(ordering, torch.median, x)
    assert_rewrite_matches(ordering, torch.median, x, **options)
    assert_rewrite_matches(ordering, torch.kthvalue, x, k=[1, 2], **options)


def test_searches_match_torch():
    x = make_input(1).round()
    sorted_rows = torch.randn(2, 3, 4).round().sort().values
    for boundaries in (sorted_rows, sorted_rows[0, 0]):
        options = {"right": [False, True], "out_int32": [False, True]}
        assert_rewrite_matches(ordering, torch.searchsorted, boundaries, x, **options)
    assert_rewrite_matches(ordering, torch.isin, x, sorted_rows[0, 0], invert=[False, True])


@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft"])
def test_fourier_transform_matches_torch(name):
    x = make_input(2)
    norms = [None, "ortho", "forward"]
    assert_rewrite_matches(fourier, getattr(fft, name), x, n=[None, 4, 11], dim=[2, -1], norm=norms)
    for suffix in "2n":
        options = {"s": [None, (4, 12), (8, 5)], "dim": [(-2, -1), (3, 1)], "norm": norms}
        assert_rewrite_matches(fourier, getattr(fft, name + suffix), x, **options)
