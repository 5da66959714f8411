import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

from lightning_trt.capture.modules import Modules
from lightning_trt.simulation import replay
from lightning_trt.simulation.simulation import Simulation
from tests import models
from tests.models import Lambda, make_conv_block
from tests.planning.calibration import calibrate_state, make_call

INPUT_SHAPE = (2, 3, 16, 16)


def list_weightless_points(net):
    state = calibrate_state(net, torch.randn(INPUT_SHAPE))
    return [point for point in state.active_points if not point.has_weight]


def test_resnet_needs_no_function_mode_and_quantizes_shared_tensors_once():
    plan = calibrate_state(torchvision.models.resnet18(), torch.randn(2, 3, 32, 32)).plan
    points = {point.name: point for point in plan.points}
    assert all(point.uses_boundary for point in plan.points if not point.has_weight)
    assert points["layer1.0:add0.1"].group == points["layer1.0.conv1"].group
    assert points["layer2.0.downsample.0"].group == points["layer2.0.conv1"].group
    boundaries = [(boundary.module, boundary.argument) for boundary in plan.boundaries]
    assert ("layer2.0.downsample", None) in boundaries


def add_to_skip_in_place(self, x):
    x = self.stem(x).clone()
    x += self.body(x.tanh())
    return x


def modify_input_after_block(self, x):
    x = self.stem(x)
    y = self.block(x)
    return y * x.mul_(2)


@pytest.mark.parametrize(
    "make_net",
    [
        models.SmallResNet,
        models.UNet,
        models.SEResNet,
        models.Yolo,
        lambda: Lambda(
            add_to_skip_in_place, stem=make_conv_block(3, 8), body=make_conv_block(8, 8)
        ),
        lambda: Lambda(
            modify_input_after_block, stem=make_conv_block(3, 16), block=models.ResidualBlock()
        ),
    ],
)
def test_quantizing_at_boundaries_equals_quantizing_at_points(make_net):
    net = make_net().eval()
    x = torch.randn(INPUT_SHAPE)
    state = calibrate_state(net, x)
    with Simulation(state).apply_plan(Modules(net)):
        boundary_output = net(x)
    point_output = replay.run_call(Modules(net), Simulation(state), make_call(net, x))
    torch.testing.assert_close(boundary_output, point_output, rtol=0, atol=0)
    assert not torch.equal(point_output[0], net(x)[0])


def test_squeeze_excite_pool_shares_a_quantizer_with_the_features():
    net = nn.Sequential(make_conv_block(3, 16), models.SEBlock(16), make_conv_block(16, 8))
    assert list_weightless_points(net)[0].name == "1.gate.0:pool0.0"

    def forward(self, x):
        x = self.stem(x)
        return self.project(x * self.excite(x.mean((2, 3), keepdim=True)).sigmoid())

    net = Lambda(
        forward,
        stem=make_conv_block(3, 8),
        excite=nn.Conv2d(8, 8, 1),
        project=make_conv_block(8, 8),
    )
    pool, features, excitation = list_weightless_points(net)
    assert (pool.kind, features.kind, excitation.kind) == ("pool", "mul", "mul")
    assert pool.group == features.group != excitation.group


@pytest.mark.parametrize(
    "activation", [F.silu, F.gelu, F.hardswish, lambda x: x * x.sigmoid(), lambda x: x + x.relu()]
)
def test_activation_contains_no_quantization_point(activation):
    net = Lambda(
        lambda self, x: self.last(activation(self.first(x))),
        first=nn.Conv2d(3, 8, 1),
        last=make_conv_block(8, 8),
    )
    assert list_weightless_points(net) == []


@pytest.mark.parametrize(
    ("operator", "expected_names"),
    [
        (nn.MaxPool2d(2), []),
        (nn.Upsample(scale_factor=2), []),
        (nn.ZeroPad2d(1), []),
        (nn.AvgPool2d(2), ["1:pool0.0"]),
        (nn.Upsample(scale_factor=2, mode="bilinear"), ["1:resize0.0"]),
    ],
)
def test_only_non_commuting_operator_gets_a_quantization_point(operator, expected_names):
    net = nn.Sequential(make_conv_block(3, 8), operator, make_conv_block(8, 8))
    assert [point.name for point in list_weightless_points(net)] == expected_names


def test_transformer_residual_stream_stays_in_float_after_a_convolution():
    def forward(self, x):
        x = self.stem(x)
        x = x + self.positions(x)
        return self.mlp(self.norm(x.flatten(2).transpose(1, 2)))

    layers = {
        "stem": make_conv_block(3, 16),
        "positions": make_conv_block(16, 16),
        "norm": nn.LayerNorm(16),
        "mlp": nn.Linear(16, 16),
    }
    assert list_weightless_points(Lambda(forward, **layers)) == []


def test_layer_without_int8_speedup_stays_in_float():
    net = nn.Sequential(
        make_conv_block(3, 12),
        make_conv_block(12, 12, groups=2),
        make_conv_block(12, 12, groups=12),
        nn.Flatten(2),
        nn.Linear(256, 2),
    )
    points = calibrate_state(net, torch.randn(INPUT_SHAPE)).plan.points
    reasons = {point.name: point.reason for point in points if not point.is_quantized}
    assert reasons.keys() == {"1.0", "4"}
    assert "multiple of 4" in reasons["1.0"]
    assert "fewer than 16" in reasons["4"]


def test_network_of_only_narrow_layers_is_quantized():
    net = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2))
    assert len(calibrate_state(net, torch.randn(2, 4)).active_points) == 2
