"""Tests that need the fake device rather than a GPU. Only `test_launcher.py` collects them."""

import copy
import re
from types import SimpleNamespace

import pytest
import torch
import triton
from torch import nn
from torch._dynamo.device_interface import CudaInterface
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.utils import fresh_cache
from torch.utils._triton import has_triton
from triton.backends.compiler import GPUTarget

from lightning_trt import internals
from lightning_trt.quant import fusion
from lightning_trt.quant.arithmetic import fake_quantize, fake_quantize_weight
from lightning_trt.quant.formats import INT8
from lightning_trt.quant.observer import ObservationBatch, Observer
from lightning_trt.quant.weight_batch import WeightBatch
from lightning_trt.quant.weights import WeightQuantizer
from lightning_trt.simulation.simulation import Simulation
from tests.cuda.fake_device import runtime
from tests.harness import fit_model, make_image_batches

pytestmark = pytest.mark.gpu

H100_PROPERTIES = SimpleNamespace(
    name="Fake H100",
    gcnArchName="",
    major=9,
    minor=0,
    multi_processor_count=132,
    warp_size=32,
    max_threads_per_block=1024,
    max_threads_per_multi_processor=2048,
    regs_per_multiprocessor=64 * 1024,
    shared_memory_per_multiprocessor=228 * 1024,
    L2_cache_size=50 * 2**20,
    total_memory=80 * 2**30,
)


@pytest.mark.parametrize(
    "operation",
    [
        lambda x, host: x + host,
        lambda x, host: torch.cat([x, host]),
        lambda x, host: host.sum().add_(x.sum()),
        lambda x, host: host[x.long()],
    ],
    ids=["add", "cat", "write", "index"],
)
def test_fake_device_rejects_mixed_devices(operation):
    x = torch.ones(3, device="cuda")
    assert (x * torch.tensor(2.0))[torch.tensor([0, 2])].tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="same device"):
        operation(x, torch.ones(3))


@pytest.mark.parametrize(
    "make_layer", [nn.LSTMCell, nn.GRUCell, lambda width, _: nn.RMSNorm(width)]
)
def test_cuda_only_kernels_match_cpu(make_layer):
    def compute_outputs_and_gradients(module, x):
        y = module(x.requires_grad_())
        y = module(x, y) if isinstance(module, nn.RNNCellBase) else y
        y = sum(y) if isinstance(y, tuple) else y
        return y, torch.autograd.grad(y.square().sum(), (x, *module.parameters()))

    module = make_layer(8, 8)
    x = torch.randn(4, 8)
    actual = compute_outputs_and_gradients(copy.deepcopy(module).cuda(), x.cuda())
    torch.testing.assert_close(actual, compute_outputs_and_gradients(module, x), check_device=False)


@pytest.fixture
def launches(monkeypatch):
    """Compiles with Inductor and Triton for an H100, and only records the kernel launches."""

    def stub_functions(owner, **return_values):
        for name, value in return_values.items():
            monkeypatch.setattr(owner, name, lambda *_, value=value, **__: value)

    def allocate_tensor(size, stride, dtype):
        return torch.empty_strided(size, stride, dtype=dtype, device="cuda")

    stub_functions(torch.cuda, get_device_properties=H100_PROPERTIES)
    stub_functions(torch._C, _cuda_getCurrentRawStream=0)
    stub_functions(
        CudaInterface,
        is_available=True,
        is_bf16_supported=True,
        get_device_properties=H100_PROPERTIES,
    )
    stub_functions(CudaInterface, current_device=0, exchange_device=0, maybe_exchange_device=0)
    stub_functions(CudaInterface, set_device=None, synchronize=None)
    stub_functions(CudaInterface.Worker, current_device=0, get_device_properties=H100_PROPERTIES)
    stub_functions(triton_helpers, set_driver_to_gpu=None)
    # Loading a binary is the first step that needs a GPU.
    stub_functions(CachingAutotuner, _make_launchers=None, _dynamic_scale_rblock=None)
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32), get_current_device=lambda: 0
    )
    kernels = []
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(CachingAutotuner, "run", lambda kernel, *_, **__: kernels.append(kernel))
    monkeypatch.setattr(torch._C._dynamo.guards, "_empty_strided_cuda", allocate_tensor)
    monkeypatch.setattr(
        torch._TorchCompileInductorWrapper, "__call__", runtime.COMPILE_WITH_INDUCTOR
    )
    monkeypatch.setattr(fusion, "_kernel_cache", {})
    has_triton.cache_clear()
    torch.compiler.reset()
    # Torch's static launcher would discard the PTX.
    settings = {"compile_threads": 1, "fx_graph_cache": False, "use_static_cuda_launcher": False}
    # The settings are thread-local, and a CUDA backward pass would run in another.
    single_threaded_autograd = torch.autograd.set_multithreading_enabled(False)
    with single_threaded_autograd, fresh_cache(), torch._inductor.config.patch(settings):
        yield kernels
    has_triton.cache_clear()
    torch.compiler.reset()


def assert_exact_on_sm_90(kernel, rounds):
    """Assert that each autotuner variant uses IEEE 754 division and, if `rounds`, ties to even."""
    assert kernel.compile_results
    for variant in kernel.compile_results:
        ptx = variant.kernel.asm["ptx"]
        assert ".target sm_90" in ptx and variant.kernel.asm["cubin"]
        assert set(re.findall(r"\b(?:div|rcp)\.[\w.]*f32", ptx)) == {"div.rn.f32"}
        assert ("cvt.rni.f32.f32" in ptx) == rounds


@pytest.mark.parametrize(
    ("dtype", "clamp_max"), [(torch.float16, torch.inf), (torch.bfloat16, None)]
)
def test_activation_uses_one_exact_kernel_per_direction(launches, dtype, clamp_max):
    scale = torch.tensor(0.02, device="cuda")
    for shape in [(8, 64, 56, 56), (3, 48)]:
        x = torch.randn(shape).to("cuda", dtype).requires_grad_()
        fake_quantize(x, scale, clamp_max=clamp_max).backward(torch.ones_like(x))
    forward, backward, *second_shape_launches = launches
    assert second_shape_launches == [forward, backward]
    assert_exact_on_sm_90(forward, rounds=True)
    assert_exact_on_sm_90(backward, rounds=False)
    for kernel in (forward, backward):
        # Four words are 16 bytes. The autotuner also tries variants with narrower loads.
        assert any(
            "ld.global.v4.b32" in variant.kernel.asm["ptx"] for variant in kernel.compile_results
        )


def test_weight_uses_one_exact_kernel_and_none_for_gradient(launches):
    for shape in [(64, 3, 7, 7), (10, 512)]:
        weight = torch.randn(shape).cuda().requires_grad_()
        fake_quantize_weight(weight, 0).backward(torch.ones_like(weight))
    kernel, second_shape_launches = launches
    assert second_shape_launches is kernel
    assert_exact_on_sm_90(kernel, rounds=True)


def test_weight_batch_uses_three_kernels_and_observation_one(launches):
    shapes = (64, 16, 3, 3), (10, 512), (300, 64)
    weights = [nn.Parameter(torch.randn(shape).cuda()) for shape in shapes]
    batch = WeightBatch()
    for weight in weights:
        batch.fake_quantize(WeightQuantizer(INT8, 0), weight)
    launches.clear()
    batch.round_weights()
    assert len(launches) == 3
    assert_exact_on_sm_90(launches[-1], rounds=True)
    launches.clear()
    x = torch.randn(32, 64, 32, 32).cuda().half()
    ObservationBatch().add_tensor(Observer(torch.device("cuda")), x)
    assert len(launches) == 1


@pytest.mark.dry_run
def test_sharded_model_is_calibrated_and_exported_on_host(monkeypatch):
    """FSDP needs a real device, so an unsharded model is reported as sharded."""
    net = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16))
    placements = set()
    monkeypatch.setattr(
        internals, "is_sharded", lambda module: module is net and net[0].weight.is_cuda
    )
    monkeypatch.setattr(internals, "get_parameter_shards", lambda module: {})
    run_operator = Simulation.run_operator

    def record_placement(simulation, points, function, args, kwargs):
        placements.add((args[1].requires_grad, args[1].device.type, simulation.state.device.type))
        return run_operator(simulation, points, function, args, kwargs)

    monkeypatch.setattr(Simulation, "run_operator", record_placement)
    batches = make_image_batches(*[4] * 6, shape=(16,))
    run = fit_model(
        net, batches, batches[:1], {"calibration_batches": 2}, accelerator="cuda", devices=1
    )
    assert placements == {(False, "cpu", "cpu"), (True, "cuda", "cuda")}
    run.assert_matches_simulation(batches[:2])
