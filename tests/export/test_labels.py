"""A result of a loss function is exported unless it depends on labels."""

from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_trt import load, quantize
from lightning_trt.capture.calls import Call
from lightning_trt.capture.modules import Modules
from lightning_trt.capture.tracer import trace_call
from lightning_trt.export import labels
from lightning_trt.export.rewrites.class_losses import REWRITES
from tests.harness import compute_relative_error
from tests.models import Lambda


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 16)

    def forward(self, x, event, observed=None, labels=None):
        y = self.layer(x)
        result = {"y": y, "surprisal": F.cross_entropy(y, event, reduction="none")}
        if observed is not None:
            result["error"] = F.mse_loss(y, observed, reduction="none").mean(1)
            result["mean_error"] = F.l1_loss(y, observed)
        if labels is not None:
            result["loss"] = F.cross_entropy(y, labels, reduction="none")
        return result


@pytest.mark.rtx_compile
def test_losses_of_non_label_inputs_are_exported():
    model = Scorer().eval()
    x, observed = torch.randn(2, 8, 16)
    event, classes = torch.randint(16, (2, 8))
    report = quantize(model, [(x, event, observed, classes)], "export", baseline=False)
    actual = load("export")(x, event, observed)
    expected = model(x, event, observed)
    assert not report["partial"]
    assert actual.keys() == expected.keys()
    assert all(compute_relative_error(actual[key], expected[key]) < 0.03 for key in expected)


@pytest.mark.parametrize(
    ("compute_score", "is_dropped"),
    [
        (lambda y, x, other: F.mse_loss(y, other), True),
        (lambda y, x, other: F.mse_loss(y, other)[None], True),
        (lambda y, x, other: F.cross_entropy(y, other.argmax(1)), True),
        (lambda y, x, other: F.mse_loss(y, other, reduction="none"), False),
        (lambda y, x, other: F.mse_loss(y, x), False),
        (lambda y, x, other: F.cross_entropy(y, x.argmax(1)), False),
    ],
)
def test_only_a_scalar_loss_of_labels_is_dropped(compute_score, is_dropped):
    def forward(self, x, other):
        return (y := self.layer(x)), compute_score(y, x, other)

    model = Lambda(forward, layer=nn.Linear(16, 16))
    dataflow = trace_call(
        Modules(model), Call.from_arguments("", model, (torch.randn(4, 16), torch.randn(4, 16)), {})
    )
    assert labels.find_loss_indices(dataflow) == ({1} if is_dropped else set())


@pytest.mark.parametrize("shape", [(5,), (6, 5), (6, 5, 2, 3)])
def test_class_loss_rewrites_agree_with_torch(shape):
    x = torch.randn(shape)
    axis = min(len(shape) - 1, 1)
    classes = torch.randn(shape).argmax(axis)
    for reduction, weight in product(("none", "sum", "mean"), (None, torch.rand(5))):
        for function, target, options in [
            (F.nll_loss, classes, {"ignore_index": 2}),
            (F.cross_entropy, classes.where(classes != 1, -100), {"label_smoothing": 0.1}),
            (F.cross_entropy, torch.rand(shape), {"label_smoothing": 0.1}),
        ]:
            options |= {"reduction": reduction, "weight": weight}
            actual = REWRITES[function](x, target, **options)
            torch.testing.assert_close(actual, function(x, target, **options), equal_nan=True)
    assert REWRITES[F.cross_entropy](x, classes - 5).isnan()
