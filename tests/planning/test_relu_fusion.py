import copy
from dataclasses import replace

import pytest
import torch
from torch import nn

from lightning_trt import QATCallback
from lightning_trt.capture.modules import Modules
from lightning_trt.planning.plan import Plan
from lightning_trt.simulation.simulation import Simulation
from tests.harness import Task, make_image_batches, make_loader, make_trainer
from tests.models import Lambda
from tests.planning.calibration import calibrate_state


def make_conv_net(relu_class=nn.ReLU):
    layers = (nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), relu_class(inplace=True))
    return nn.Sequential(*layers, *copy.deepcopy(layers), nn.Conv2d(8, 8, 1))


def list_fused_relus(net):
    plan = calibrate_state(net, torch.randn(4, 8, 6, 6)).plan
    return [boundary.module for boundary in plan.boundaries if boundary.fuses_relu]


@pytest.mark.parametrize("relu_class", [nn.ReLU, nn.ReLU6])
@pytest.mark.parametrize("observing", [False, True])
def test_fusion_preserves_outputs_gradients_and_histograms(relu_class, observing):
    net = make_conv_net(relu_class)
    x = torch.randn(4, 8, 6, 6)
    assert list_fused_relus(net) == ["2", "5"]

    def run_step(is_fused):
        state = calibrate_state(net.eval(), x)
        if not is_fused:
            points = tuple(replace(point, uses_boundary=False) for point in state.plan.points)
            state.set_plan(Plan(("",), points))
        with Simulation(state, observing=observing).apply_plan(Modules(net), training=True):
            y = net(x * 8)
            gradients = torch.autograd.grad(y.square().sum(), list(net.parameters()))
        quantizers = state.activation_quantizers.values()
        return y, gradients, [quantizer.observer.counts for quantizer in quantizers]

    torch.testing.assert_close(run_step(is_fused=True), run_step(is_fused=False), rtol=0, atol=0)


def test_relu_is_not_fused_if_the_caller_relies_on_its_inplace_write():
    def forward(self, x):
        y = self.layers[0](x)
        self.layers[1](y)
        return self.layers[2](y)

    layers = nn.Sequential(nn.Conv2d(8, 8, 1), nn.ReLU(inplace=True), nn.Conv2d(8, 8, 1))
    assert list_fused_relus(Lambda(forward, layers=layers)) == []


def test_relu_is_not_fused_if_its_input_has_a_forward_hook():
    net = make_conv_net()
    net[1].register_forward_hook(lambda *_: None)
    assert list_fused_relus(net) == ["5"]


def test_relu_is_not_fused_if_it_has_a_float_consumer():
    def forward(self, x):
        features = self.body(x)
        return features.exp(), self.head(features)

    net = Lambda(forward, body=make_conv_net()[:6], head=nn.Conv2d(8, 8, 1))
    assert list_fused_relus(net) == ["body.2"]


def test_relu_is_not_fused_if_a_hooked_parent_returns_its_output():
    net = nn.Sequential(nn.Sequential(make_conv_net()[:3]), nn.Conv2d(8, 8, 1))
    assert list_fused_relus(net) == ["0.0.2"]
    net[0].register_forward_hook(lambda *_: None)
    assert list_fused_relus(net) == []


@pytest.mark.parametrize(
    ("run_training_head", "is_fused"),
    [
        (lambda self, x, features: self.head(features), True),
        (lambda self, x, features: (self.head(features), features), False),
        (lambda self, x, features: self.head(nn.functional.dropout(features)), False),
        (lambda self, x, features: (self.head(features), self.extra(x * 20)), False),
    ],
)
def test_relu_is_not_fused_if_it_has_other_consumers_in_training(run_training_head, is_fused):
    def forward(self, x):
        features = self.body(x)
        return run_training_head(self, x, features) if self.training else self.head(features)

    body = make_conv_net()[:3]
    extra = nn.Sequential(nn.Conv2d(8, 8, 1), body[2])
    net = Lambda(forward, body=body, head=nn.Conv2d(8, 8, 1), extra=extra)
    qat = QATCallback()
    make_trainer(qat).fit(Task(net), make_loader(make_image_batches(4, 4, shape=(8, 6, 6))))
    boundaries = qat.controller.run_state.state.plan.boundaries
    assert any(boundary.fuses_relu for boundary in boundaries) == is_fused
