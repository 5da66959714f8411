"""`load(directory).attach(model)` runs the fallback modules in PyTorch, around the engines."""

import copy

import pytest
import torch
from torch import nn

from lightning_trt import LightningTRTError, load, quantize
from tests.harness import Task, compute_relative_error, describe_modules, make_image_batches
from tests.models import Lambda, make_conv_block

(X,) = make_image_batches(4, seed=1)[0]


def run_branching_net(self, x):
    features = self.body(x) if x.isfinite().all() else self.non_finite_body(x)
    return {"scores": self.head(features.mean((2, 3))), "batch_size": len(x)}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    torch.manual_seed(0)
    net = Lambda(
        run_branching_net,
        body=make_conv_block(3, 16),
        non_finite_body=make_conv_block(3, 16),
        head=nn.Linear(16, 16),
    ).eval()
    directory = tmp_path_factory.mktemp("export")
    assert quantize(net, make_image_batches(8, 8), directory, baseline=False)["partial"]
    return net, load(directory)


@pytest.mark.parametrize("wrap", [lambda net: net, Task], ids=["model", "parent-module"])
def test_attached_model_uses_the_exported_weights_until_detached(exported, wrap):
    net, loaded = exported
    modified_net = copy.deepcopy(net)
    nn.init.zeros_(modified_net.body[0].weight)
    original_description = describe_modules(modified_net)
    unattached_result = modified_net(X)
    with loaded.attach(wrap(modified_net)):
        result = modified_net(X)
    assert result["batch_size"] == 4
    assert 0 < compute_relative_error(result, net(X)) < 0.05
    assert compute_relative_error(unattached_result, net(X)) > 0.05
    assert torch.equal(result["scores"], loaded["head"](loaded["body"](X).mean((2, 3))))
    assert describe_modules(modified_net) == original_description
    assert torch.equal(modified_net(X)["scores"], unattached_result["scores"])


@pytest.mark.parametrize(
    ("call_net", "message"),
    [
        (lambda net: net.train()(X), "training mode"),
        (lambda net: net(X / 0), "would run in float"),
        (lambda net: net(X.repeat(1, 1, 2, 2)), "Cannot run"),
        (lambda net: net(X)["scores"].sum().backward(), "gradient"),
    ],
    ids=["training", "unexported-branch", "unsupported-shape", "backward"],
)
def test_unsupported_call_raises_instead_of_running_in_float(exported, call_net, message):
    net, loaded = exported
    net = copy.deepcopy(net)
    with loaded.attach(net), pytest.raises(LightningTRTError, match=message):
        call_net(net)


def test_partial_export_requires_exactly_one_matching_model(exported):
    net, loaded = exported
    with pytest.raises(LightningTRTError, match=r"attach\(model\)"):
        loaded(X)
    with pytest.raises(LightningTRTError, match="other layers"):
        loaded.attach(Lambda(run_branching_net, body=make_conv_block(3, 8), head=nn.Linear(16, 16)))
    with pytest.raises(LightningTRTError, match="the one that you mean"):
        loaded.attach(nn.Sequential(net, copy.deepcopy(net)))
