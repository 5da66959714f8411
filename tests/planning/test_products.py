"""Any matrix product with a weight is quantized, and the MACs of other products are counted."""

import logging

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounter

import lightning_trt
from lightning_trt import QATCallback
from lightning_trt.capture.modules import Modules
from lightning_trt.pipeline.summary import summarize_quantization
from lightning_trt.simulation import replay
from lightning_trt.simulation.simulation import Simulation
from tests.harness import (
    Task,
    compute_relative_error,
    fit_model,
    make_image_batches,
    make_loader,
    make_trainer,
)
from tests.models import Lambda
from tests.planning.calibration import calibrate_state, make_call

X = torch.linspace(-2, 2, 3 * 5 * 16).flip(0).view(3, 5, 16).sin()
# The arguments are `X` and a weight of shape (32, 16).
LINEAR_PRODUCTS = {
    "einsum": lambda x, w: torch.einsum("btc,oc->bto", x, w),
    "weight-first": lambda x, w: torch.einsum("oc, ...c -> o...", [w, x]),
    "implicit": lambda x, w: torch.einsum("...tc,oc", x, w),
    "heads": lambda x, w: torch.einsum("btij,hdij->bhtd", x.view(3, 5, 4, 4), w.view(2, 16, 4, 4)),
    "tensordot": lambda x, w: torch.tensordot(w, x, ([1], [2])),
    "left": lambda x, w: (w @ x.mT).view(3, -1),
    "broadcast": lambda x, w: x @ w.T[None],
    "bmm": lambda x, w: torch.bmm(w.expand(3, -1, -1), x.mT),
    "baddbmm": lambda x, w: torch.baddbmm(x[..., :1], x, w.T.expand(3, -1, -1), beta=2, alpha=3),
    "bilinear": lambda x, w: F.bilinear(x, x.flip(2), w.view(2, 16, 16), bias=w[0, :2]),
}
# Each value is a product and its number of multiply-accumulates.
UNQUANTIZED_PRODUCTS = {
    "per-head": (
        lambda x, w: torch.einsum("bthc,hoc->btho", x.view(3, 5, 2, 8), w.view(2, 32, 8)),
        7680,
    ),
    "three-operands": (lambda x, w: torch.einsum("btc,oc,od->btd", x, w, w), 2 * 7680),
    "sliced-weight": (lambda x, w: w[:5, :5] @ x, 1200),
    "constant-matrix": (lambda x, w: torch.ones(5, 5).tril() @ x, 1200),
}


def make_weighted_net(forward, **members):
    return Lambda(forward, weight=nn.Parameter(torch.randn(32, 16) / 4), **members)


@pytest.mark.parametrize("product", LINEAR_PRODUCTS.values(), ids=LINEAR_PRODUCTS)
def test_product_equivalent_to_a_linear_layer_is_quantized(product):
    net = make_weighted_net(lambda self, x: product(x, self.weight))
    state = calibrate_state(net, X)
    assert [(point.weight_shape, point.macs) for point in state.active_points] == [((16, 32), 7680)]
    simulated = replay.run_call(Modules(net), Simulation(state), make_call(net, X))
    expected = net(X).detach()
    assert simulated.shape == expected.shape
    assert 1e-3 < compute_relative_error(simulated, expected) < 0.03


@pytest.mark.parametrize(
    ("product", "macs"), UNQUANTIZED_PRODUCTS.values(), ids=UNQUANTIZED_PRODUCTS
)
def test_unquantized_product_with_a_constant_is_counted(product, macs):
    net = make_weighted_net(
        lambda self, x: product(self.first(x), self.weight), first=nn.Linear(16, 16)
    )
    state = calibrate_state(net, X)
    actual = [(point.macs, point.is_quantized) for point in state.plan.points]
    assert actual == [(3840, True), (macs, False)]
    assert f"({3840 / (3840 + macs):.1%} of their" in summarize_quantization(Modules(net), state)


def test_ordinary_matmul_keeps_its_name_and_index_after_other_products():
    def forward(self, x):
        return (self.weight @ torch.einsum("btc,oc->bot", x, self.weight)[:, :16]).mT @ self.weight

    points = calibrate_state(nn.Sequential(make_weighted_net(forward)), X).plan.points
    actual = [(point.name, point.index) for point in points]
    assert actual == [("0:product0", 0), ("0:matmul0", 0), ("0", 1)]


def make_product_net():
    def forward(self, x):
        x = torch.einsum("btc,oc->bto", x, self.weight).relu()
        x = torch.bmm(x, self.weight.expand(len(x), -1, -1))
        return self.weight @ x.mT

    return make_weighted_net(forward)


@pytest.mark.rtx_compile
def test_linear_products_are_exported_in_int8():
    run = fit_model(make_product_net(), [(torch.randn(4, length, 16),) for length in (3, 8)] * 3)
    run.assert_matches_simulation([(torch.randn(3, 5, 16),)])
    assert [row["precision"] for row in run.export.report["layers"]] == ["int8"] * 3


def test_state_of_a_bilinear_layer_passes_the_architecture_check():
    net = Lambda(lambda self, x: self.layer(x, x), layer=nn.Bilinear(16, 16, 2))
    state = calibrate_state(net, X)
    state.check_architecture(Modules(net))
    assert [point.name for point in state.active_points] == ["layer"]


def test_linear_products_are_quantized_under_torch_compile():
    torch.compiler.reset()
    backend = CompileCounter()
    graph_texts = []

    def record_graph(graph, inputs):
        graph_texts.append(str(graph.print_readable(False)))
        return backend(graph, inputs)

    task = Task(torch.compile(make_product_net(), backend=record_graph, fullgraph=True))
    batches = make_image_batches(*[4] * 8, shape=(5, 16))
    make_trainer(QATCallback(calibration_batches=2)).fit(task, make_loader(batches))
    assert "round" in graph_texts[-1]
    assert "einsum" not in graph_texts[-1]


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_torchscript_module_makes_the_engine_fraction_unknown(caplog):
    layers = nn.Sequential(nn.Linear(16, 16), torch.jit.script(nn.Linear(16, 256)))
    net = Lambda(lambda self, x: self.net(x) if x.sum() < 1e9 else x, net=layers)
    with caplog.at_level(logging.INFO, "lightning_trt"):
        report = lightning_trt.quantize(net, [X], "export", baseline=False)
    assert report["engine_share"] is None
    assert "an unknown fraction" in caplog.text
    assert "of their counted multiply-accumulates" in caplog.text
    actual = [(row["kind"], row["precision"]) for row in report["layers"]]
    assert actual == [("linear", "int8"), ("uncounted", "pytorch")]
