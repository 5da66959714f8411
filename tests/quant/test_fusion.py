"""The fused kernels that a GPU uses, also run through torch.compile's CPU backend."""

import shutil
from functools import cache

import pytest
import torch
from torch import nn
from torch._inductor import metrics
from torch.nested import nested_tensor
from torch.testing._internal.two_tensor import TwoTensor
from torchvision import tv_tensors

from lightning_trt import QATCallback, internals
from lightning_trt.quant import fusion, observer, weight_batch
from lightning_trt.quant.arithmetic import fake_quantize, fake_quantize_weight
from lightning_trt.quant.formats import INT8
from lightning_trt.quant.weights import WeightQuantizer
from tests.cuda.subclasses import Scan
from tests.harness import Task, export_ranges, make_image_batches, make_loader, make_trainer
from tests.models import make_conv_block

REQUIRES_COMPILER = pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
SCALE = torch.tensor(0.02)
SHAPES_AND_PERMUTATIONS = [
    ((2, 8, 5, 6), (0, 3, 1, 2)),
    ((7, 16), (0, 1)),
    ((3, 4, 48), (1, 0, 2)),
]


@pytest.fixture(autouse=True)
def _clear_kernel_cache(monkeypatch):
    monkeypatch.setattr(fusion, "_kernel_cache", {})


def compute_outputs_and_gradients(device, clamp_max=None):
    torch.manual_seed(0)
    scale = torch.tensor(21 / 1024, device=device)
    tensors = []
    # The second pass uses the kernel cache.
    for shape, permutation in SHAPES_AND_PERMUTATIONS * 2:
        x = torch.randn(shape).to(device, torch.bfloat16).permute(permutation).requires_grad_()
        y = fake_quantize(x, scale, clamp_max=clamp_max)
        y.backward(torch.randn(y.shape).to(y))
        assert y.stride() == x.stride()
        tensors += [y, x.grad]
    return tensors


@pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=REQUIRES_COMPILER), pytest.param("cuda", marks=pytest.mark.gpu)],
)
@pytest.mark.parametrize("clamp_max", [None, 1.0, torch.inf])
def test_one_forward_and_one_backward_kernel_handle_all_shapes(monkeypatch, device, clamp_max):
    weight = torch.randn(6, 4, 3, 3).to(device, memory_format=torch.channels_last)
    monkeypatch.setattr(fusion, "FUSING_DEVICES", set())
    expected = compute_outputs_and_gradients(device, clamp_max)
    expected_weight = fake_quantize_weight(weight, 0)
    fusion.FUSING_DEVICES.add(device)
    torch.compiler.reset()
    metrics.reset()
    actual = compute_outputs_and_gradients(device, clamp_max)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert metrics.generated_kernel_count == 2
    torch.testing.assert_close(fake_quantize_weight(weight, 0), expected_weight, check_stride=True)
    assert device in fusion.FUSING_DEVICES


def test_compiler_failure_falls_back_to_unfused_operators(monkeypatch):
    def fail_compilation(*_):
        raise RuntimeError("no C compiler")

    expected = compute_outputs_and_gradients("cpu")
    monkeypatch.setattr(fusion, "FUSING_DEVICES", {"cpu"})
    monkeypatch.setattr(
        fusion, "_compile_function", lambda f: torch.compile(f, backend=fail_compilation)
    )
    torch.compiler.reset()
    with pytest.warns(UserWarning, match="unfused"):
        torch.testing.assert_close(compute_outputs_and_gradients("cpu"), expected, rtol=0, atol=0)


@pytest.fixture
def compare_with_unfused(monkeypatch):
    """A function that asserts that fusion does not change the result of `function`.

    It returns the fused result and the number of kernel launches.
    """
    launches = []

    def compile_graph(graph, _):
        return lambda *operands: launches.append(graph) or graph(*operands)

    def compare_results(function, get_values=lambda result: result):
        results = []
        for devices in (set(), {"cpu"}):
            monkeypatch.setattr(fusion, "FUSING_DEVICES", devices)
            torch.manual_seed(0)
            results.append(function())
        unfused, fused = results
        assert fusion.FUSING_DEVICES
        assert type(fused) is type(unfused)
        torch.testing.assert_close(get_values(fused), get_values(unfused), rtol=0, atol=0)
        return fused, len(launches)

    @cache
    def compile_function(function):
        return torch.compile(function, dynamic=True, backend=compile_graph)

    monkeypatch.setattr(fusion, "_compile_function", compile_function)
    torch.compiler.reset()
    return compare_results


def test_fused_result_can_be_modified_in_place(compare_with_unfused):
    def compute_gradients():
        x, weight = (torch.randn(4, 8, requires_grad=True) for _ in range(2))
        y = fake_quantize(x, SCALE, clamp_max=torch.inf).mul_(2)
        return torch.autograd.grad((y * fake_quantize_weight(weight, 0).add_(1)).sum(), (x, weight))

    _, launch_count = compare_with_unfused(compute_gradients)
    assert launch_count == 3


@pytest.mark.parametrize("wrap", [Scan.from_tensor, tv_tensors.Image], ids=["scan", "tv_tensors"])
def test_tensor_subclass_is_fused_and_propagates_as_unfused(compare_with_unfused, wrap):
    gradients = []

    def quantize_subclass():
        x = (2 * torch.randn(2, 3, 4, 5)).contiguous(memory_format=torch.channels_last)
        x = wrap(x).requires_grad_()
        y = fake_quantize(x, SCALE)
        gradients.extend(torch.autograd.grad(y, x, wrap(torch.ones(y.shape))))
        return y

    result, launch_count = compare_with_unfused(
        quantize_subclass, lambda y: (y, y.stride(), getattr(y, "meta", {}))
    )
    assert launch_count == 2
    assert isinstance(result, Scan) == (wrap == Scan.from_tensor)
    assert torch.equal(*gradients)
    assert not gradients[0].all()


@pytest.mark.parametrize("batching_api", ["autograd", "vmap"])
def test_batched_gradients_are_not_fused(compare_with_unfused, batching_api):
    def compute_gradients():
        x = (2 * torch.randn(4, 8)).requires_grad_()
        output_gradients = torch.randn(3, 4, 8)
        y = fake_quantize(x, SCALE)
        if batching_api == "vmap":
            return torch.vmap(lambda row: torch.autograd.grad(y, x, row))(output_gradients)
        return torch.autograd.grad(y, x, output_gradients, is_grads_batched=True)

    _, launch_count = compare_with_unfused(compute_gradients)
    assert launch_count == 1


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda x: nested_tensor([x[:2], x[2:]], layout=torch.jagged), lambda y: y.values()),
        (lambda x: TwoTensor(x, -x), lambda y: (y.a, y.b)),
    ],
    ids=["jagged", "wrapper"],
)
def test_non_dense_tensor_is_not_fused(compare_with_unfused, wrap, unwrap):
    _, launch_count = compare_with_unfused(
        lambda: fake_quantize(wrap(torch.randn(5, 8)), SCALE), unwrap
    )
    assert launch_count == 0


def test_cached_kernel_runs_without_dynamo_guards(monkeypatch):
    monkeypatch.setattr(fusion, "FUSING_DEVICES", {"cpu"})
    monkeypatch.setattr(internals, "compile_with_inductor", lambda graph, *_: graph)
    torch.compiler.reset()
    for shape in ((3, 32), (7, 9)):
        fake_quantize(torch.randn(shape), SCALE)
    monkeypatch.setattr(fusion, "_compile_function", None)
    for shape in ((6, 16), (9, 7)):
        x = torch.randn(shape)
        assert torch.equal(fake_quantize(x, torch.tensor(0.25)), (x * 4).round() / 4)


@pytest.fixture
def fused_module_names(monkeypatch):
    """Enable the fused code path without compiling, and list the modules of the fused functions."""
    module_names = []

    def run_uncompiled(function, *operands):
        module_names.append(function.__module__)
        return function(*operands)

    monkeypatch.setattr(fusion, "FUSING_DEVICES", {"cpu"})
    monkeypatch.setattr(fusion, "run_compiled", run_uncompiled)
    return module_names


class WeightClampingNet(nn.Module):
    """Modifies a weight through `.data` in `forward`, which increments no version counter."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            make_conv_block(3, 32), make_conv_block(32, 32), make_conv_block(32, 32, 1)
        )
        self.last = nn.Conv2d(32, 32, 3)

    def forward(self, x):
        self.last.weight.data.clamp_(-0.02, 0.02)
        return self.last(self.body(x))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("formats", ["int8", "fp8"])
def test_batched_rounding_and_observation_do_not_change_training(
    fused_module_names, layout, formats
):
    def train_model():
        torch.manual_seed(0)
        task = Task(WeightClampingNet().to(memory_format=layout), 0.01)
        qat = QATCallback(formats=formats)
        make_trainer(qat).fit(task, make_loader(make_image_batches(*[4] * 20, shape=(3, 8, 8))))
        return task.state_dict(), export_ranges(qat)

    fused_weights, fused_ranges = train_model()
    assert {weight_batch.__name__, observer.__name__} <= set(fused_module_names)
    fusion.FUSING_DEVICES.clear()
    unfused_weights, unfused_ranges = train_model()
    assert fused_ranges == unfused_ranges
    torch.testing.assert_close(fused_weights, unfused_weights, rtol=1e-4, atol=1e-6)


@pytest.mark.usefixtures("fused_module_names")
def test_weight_modified_after_batched_rounding_is_rounded_again():
    batch = weight_batch.WeightBatch()
    quantizer = WeightQuantizer(INT8, 0)
    weights = [nn.Parameter(torch.randn(4, 32)) for _ in range(3)]
    for modify in (lambda w: w.mul_(2), lambda w: setattr(w, "data", w * 2), lambda w: None):
        batch.round_weights()
        with torch.no_grad():
            modify(weights[0])
        for weight in weights:
            expected = quantizer.fake_quantize(weight)
            assert torch.equal(batch.fake_quantize(quantizer, weight), expected)
        batch.release_weights()
