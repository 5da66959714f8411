import numpy as np
import pytest
import torch

from lightning_trt.quant.arithmetic import fake_quantize, fake_quantize_weight
from lightning_trt.quant.formats import INT8

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
def test_fake_quantize_rounds_ties_to_even_and_saturates(device):
    x = torch.tensor([0.5, 1.5, 2.5, -0.5, -1.5, 127.6, -128.6, 1e9, -torch.inf], device=device) / 4
    result = fake_quantize(x, torch.tensor(0.25, device=device))
    assert (result * 4).tolist() == [0, 2, 2, 0, -2, 127, -128, 127, -128]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_fake_quantize_computes_in_fp32_and_preserves_dtype_and_layout(dtype, device):
    x = torch.randn(2, 8, 16, 16).to(device, dtype, memory_format=torch.channels_last)
    scale = INT8.compute_scale(torch.tensor(2.0, device=device))
    result = fake_quantize(x.requires_grad_(), scale)
    quantized = np.rint(x.float().numpy(force=True) / scale.item()).clip(-128, 127)
    assert torch.equal(result.cpu(), torch.from_numpy(quantized * scale.item()).to(dtype))
    assert result.is_contiguous(memory_format=torch.channels_last)
    result.sum().backward()
    gradient = x.grad.float().numpy(force=True)
    assert (gradient[abs(quantized) < 126] == 1).all()
    assert (gradient[(quantized == 127) | (quantized == -128)] == 0).all()


def test_fake_quantize_propagates_nan():
    assert fake_quantize(torch.tensor([torch.nan]), torch.tensor(1.0)).isnan().all()


def test_learned_scale_has_the_lsq_gradient():
    x = torch.tensor([0.3, 1.8, 500.0, -500.0])
    scale = torch.tensor(1.0, requires_grad=True)
    (fake_quantize(x, scale) * torch.tensor([1.0, 2, 3, 4])).sum().backward()
    assert scale.grad.item() == pytest.approx(-0.3 + 2 * 0.2 + 3 * 127 - 4 * 128)


@pytest.mark.parametrize("device", DEVICES)
def test_weight_has_per_channel_scales_and_straight_through_gradient(device):
    weight = torch.randn(3, 4, 3, 3) * torch.tensor([0.0, 1e-6, 10.0]).view(3, 1, 1, 1)
    weight = weight.to(device).requires_grad_()
    result = fake_quantize_weight(weight, 0)
    assert not result[0].any()
    for channel, rounded in zip(weight[1:], result[1:], strict=True):
        amax = channel.abs().max()
        torch.testing.assert_close(rounded / amax * 127, (channel / amax * 127).round())
    result.sum().backward()
    assert (weight.grad == 1).all()


def test_scales_are_positive_and_exact_in_fp16_within_its_range():
    scales = INT8.compute_scale(torch.tensor([0.0, 1e-30, 1e-3, 1.0, 6.0, 1e6, 1e30]))
    assert (scales > 0).all()
    assert scales.isfinite().all()
    assert torch.equal(scales[2:6], scales[2:6].half().float())
    assert scales[1].item() == pytest.approx(1e-30 / 127)


def test_inplace_gradient_supports_batched_gradients():
    x = torch.tensor([0.5, 500.0], requires_grad=True)
    y = fake_quantize(x, torch.tensor(1.0), inplace_gradient=True) @ torch.eye(2)
    (jacobian,) = torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
    assert jacobian.tolist() == [[1, 0], [0, 0]]


def test_inplace_gradient_preserves_repeated_and_second_order_gradients():
    def compute_gradients(inplace_gradient):
        torch.manual_seed(0)
        x, weight = torch.randn(2, 8, 8).requires_grad_()
        loss = (fake_quantize(x, torch.tensor(0.01), inplace_gradient) @ weight).square().sum()
        (first_order,) = torch.autograd.grad(loss, x, create_graph=True)
        second_order = torch.autograd.grad(first_order.square().sum(), weight, retain_graph=True)
        return first_order, second_order, torch.autograd.grad(loss, (x, weight))

    torch.testing.assert_close(compute_gradients(True), compute_gradients(False), rtol=0, atol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("relu", [torch.nn.ReLU(), torch.nn.ReLU6()])
@pytest.mark.parametrize("scale", [0.02, 0.1])
@pytest.mark.parametrize("create_graph", [False, True])
def test_fused_relu_equals_separate_relu(relu, scale, create_graph, device):
    torch.manual_seed(0)
    x = (torch.randn(4000) * 6).to(device).requires_grad_()
    original_x = x.detach().clone()
    scale = torch.tensor(scale).to(device)
    fused = fake_quantize(x, scale, clamp_max=getattr(relu, "max_val", torch.inf))
    separate = fake_quantize(relu(x), scale)
    gradients = [
        torch.autograd.grad(y, x, original_x, create_graph=create_graph)[0]
        for y in (fused, separate)
    ]
    assert torch.equal(fused, separate)
    assert torch.equal(*gradients)
    assert torch.equal(x, original_x)


@pytest.mark.parametrize("clamp_max", [None, 6.0])
def test_fake_quantize_reads_no_values_from_a_non_cpu_device(clamp_max):
    x = torch.empty(4, 8, device="meta", requires_grad=True)
    result = fake_quantize(x, torch.empty((), device="meta"), True, clamp_max)
    (result @ fake_quantize_weight(x, 0).T).sum().backward()
    assert x.grad.is_meta
