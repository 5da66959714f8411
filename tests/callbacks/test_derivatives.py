"""Steps and models that compute derivatives, which an engine cannot provide."""

import pytest
import torch
from torch import func, nn
from torch.autograd import forward_ad

from lightning_trt import LightningTRTError
from tests.harness import Task, compute_relative_error, fit_model, make_image_batches
from tests.models import Lambda

BATCHES = make_image_batches(*[4] * 20, shape=(16,))


def make_mlp():
    return nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16))


@torch.enable_grad()
def compute_autograd_gradient(function, x):
    x = x if x.requires_grad else x.clone().requires_grad_()
    return torch.autograd.grad(function(x).sum(), x, create_graph=True)[0]


def compute_func_gradient(function, x):
    return func.vmap(func.grad(lambda sample: function(sample).sum()))(x)


def compute_forward_tangent(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x))).tangent


DERIVATIVE_FUNCTIONS = [compute_autograd_gradient, compute_func_gradient, compute_forward_tangent]


@pytest.mark.parametrize("compute_derivative", DERIVATIVE_FUNCTIONS)
def test_gradient_penalty_trains_quantized(compute_derivative):
    class PenaltyTask(Task):
        def training_step(self, batch):
            return compute_derivative(self.net, *batch).square().mean() + self.compute_loss(batch)

    run = fit_model(PenaltyTask(make_mlp()), BATCHES)
    assert run.list_layers() == ["net.0", "net.2"]
    run.assert_matches_simulation(BATCHES[:2])


@pytest.mark.parametrize("compute_derivative", DERIVATIVE_FUNCTIONS)
def test_derivative_through_engine_raises(compute_derivative):
    class DerivativeTask(Task):
        def test_step(self, batch):
            self.results.append(compute_derivative(lambda x: self.net(x) + x, *batch))

    run = fit_model(DerivativeTask(make_mlp()), BATCHES, inference_mode=False)
    assert len(run.run_test(BATCHES[:1], "simulated")) == 1
    with pytest.raises(LightningTRTError, match="takes a gradient through `net`"):
        run.run_test(BATCHES[:1])


@pytest.mark.parametrize("compute_derivative", [compute_autograd_gradient, compute_func_gradient])
def test_module_differentiated_in_forward_stays_in_pytorch(compute_derivative):
    def forward(self, x):
        return compute_derivative(self.energy, self.embed(x))

    net = Lambda(forward, embed=nn.Linear(16, 16), energy=make_mlp())
    run = fit_model(net, BATCHES, inference_mode=False)
    engine_outputs = run.run_test(BATCHES[:2])
    assert 0 < compute_relative_error(engine_outputs, run.run_test(BATCHES[:2], "float")) < 0.01
    assert run.list_layers() == ["net.embed"]


def test_module_called_directly_and_under_transform_is_exported():
    net = Lambda(
        lambda self, x: self.inner(x) + compute_func_gradient(self.inner, x), inner=make_mlp()
    )
    run = fit_model(net, BATCHES, inference_mode=False)
    run.assert_matches_simulation(BATCHES[:2])
    assert run.list_layers() == ["net.inner.0", "net.inner.2"]


@pytest.mark.dry_run
def test_model_called_only_under_transform_fails_early():
    task = Task(Lambda(lambda self, x: torch.vmap(self.inner)(x), inner=make_mlp()))
    with pytest.raises(LightningTRTError, match=r"outside `torch\.func`"):
        fit_model(task, BATCHES)
    assert task.trainer.global_step < len(BATCHES)
