"""A layer and the linear branches that are added to it become one quantized weight."""

import copy
import json
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_trt import QATCallback, TRTExportCallback
from lightning_trt.calibration import calibrator
from lightning_trt.capture.modules import Modules
from lightning_trt.planning.planner import make_plan
from lightning_trt.simulation.simulation import Simulation
from tests.harness import (
    Run,
    Task,
    calibrate_model,
    compute_relative_error,
    describe_modules,
    export_ranges,
    fit_model,
    make_loader,
    make_trainer,
)
from tests.models import Lambda
from tests.planning.calibration import calibrate_state

WIDTH = 32
RANK = 4
TOKENS = (3, 5, WIDTH)
IMAGES = (2, 16, 9, 9)


@pytest.fixture
def peft():
    return pytest.importorskip("peft")


def make_parameter(*shape):
    return nn.Parameter(torch.randn(shape) / 4)


def make_linear_net(function):
    return Lambda(
        function,
        base=nn.Linear(WIDTH, WIDTH).requires_grad_(False),
        down=nn.Linear(WIDTH, RANK),
        up=nn.Linear(RANK, WIDTH),
        a=make_parameter(RANK, WIDTH),
        b=make_parameter(WIDTH, RANK),
        gain=make_parameter(WIDTH),
        scale=torch.tensor(0.5),
        dropout=nn.Dropout(0.5),
    )


def make_conv_net(base, *branch):
    return Lambda(lambda m, x: m.base(x) + m.branch(x), base=base, branch=nn.Sequential(*branch))


def add_lora(m, x):
    return m.base(x) + m.up(m.down(m.dropout(x))) * 2


def add_in_place(m, x):
    update = x @ m.a.T @ m.b.T
    update *= m.scale
    y = F.linear(x, m.base.weight)
    y += update
    y.view(-1, WIDTH).mul_(3)
    return y


def add_to_flattened_rows(m, x):
    y = torch.addmm(m.base.bias, x.view(-1, WIDTH), m.base.weight).view(x.shape)
    return y + m.up(m.down(x))


LINEAR_SUMS = {
    "modules": add_lora,
    "in_place": add_in_place,
    "flattened_rows": add_to_flattened_rows,
    "adapter_first": lambda m, x: 0.5 * m.up(m.down(x)) + m.base(x),
    "two_adapters": lambda m, x: m.base(x) - (m.up(m.down(x)) + x @ m.a.T @ m.b.T) / 4,
    "casts": lambda m, x: m.base(x) + (x.double() @ m.a.double().T @ m.b.double().T).to(x.dtype),
    "channel_gains": lambda m, x: m.gain * m.base(x) + m.up(m.down(x * m.gain + 1)),
    "einsum": lambda m, x: m.base(x) + torch.einsum("btr,or->bto", m.down(x), m.b),
    "matmul_base": lambda m, x: x @ m.base.weight + m.gain + x @ (m.b @ m.a),
    "scaled_input": lambda m, x: add_lora(m, m.dropout(x * 2)),
}
CONV_SUMS = {
    "spatial_first": lambda: (
        nn.Conv2d(16, 16, 3, 2, 1),
        nn.Conv2d(16, 4, 3, 2, 1),
        nn.Conv2d(4, 16, 1),
    ),
    "spatial_last": lambda: (
        nn.Conv2d(16, 16, 3, padding="same", dilation=2),
        nn.Conv2d(16, 4, 1, bias=False),
        nn.Conv2d(4, 16, 3, padding=2, dilation=2),
    ),
    "smaller_kernel": lambda: (
        nn.Conv2d(16, 16, (5, 3), padding=(2, 1)),
        nn.Conv2d(16, 16, (3, 1), padding=(1, 0)),
    ),
    "groups": lambda: (
        nn.Conv2d(16, 32, 3, groups=2),
        nn.Conv2d(16, 4, 3, groups=2),
        nn.Dropout2d(),
        nn.Conv2d(4, 32, 1, groups=2),
    ),
}
NONLINEAR_SUMS = {
    "activation": lambda m, x: m.base(x) + m.up(m.down(x).relu()),
    "input_gate": lambda m, x: m.base(x) + m.up(m.down(x)) * x.mean((0, 1)),
    "other_input": lambda m, x: m.base(x) + m.up(m.down(x.flip(1))),
    "sequential": lambda m, x: (y := m.base(x)) + m.up(m.down(y)),
    "base_read_elsewhere": lambda m, x: ((y := m.base(x)) + m.up(m.down(x))) * y,
    "token_gains": lambda m, x: m.base(x) + m.up(m.down(x)) * m.gain[:5, None],
}


class ZeroWeightSimulation(Simulation):
    def quantize_weight(self, bound, weight):
        return weight * 0


def run_simulation(simulation, net, x, training=False):
    torch.manual_seed(0)
    with simulation.apply_plan(Modules(net), training=training):
        return net(x)


def list_traced_layers(state):
    return [point.name for point in state.plan.points if point.has_weight and point.macs]


def assert_has_one_weight(state, net, x):
    """Assert that the simulation computes `net`, and reads `x` only through quantized weights."""
    actual = run_simulation(Simulation(state, quantizing=False), net, x)
    torch.testing.assert_close(actual, net(x), rtol=1e-4, atol=1e-4)
    first, second = (run_simulation(ZeroWeightSimulation(state), net, y) for y in (x, -x))
    torch.testing.assert_close(first, second)


def compute_gradients(net, output):
    parameters = [p for p in net.parameters() if p.requires_grad]
    return torch.autograd.grad(output.square().sum(), parameters, allow_unused=True)


@pytest.mark.parametrize("name", [*LINEAR_SUMS, *CONV_SUMS])
def test_linear_branches_merge_and_keep_dropout_and_gradients(name):
    is_linear = name in LINEAR_SUMS
    net = make_linear_net(LINEAR_SUMS[name]) if is_linear else make_conv_net(*CONV_SUMS[name]())
    x = torch.randn(TOKENS if is_linear else IMAGES)
    state = calibrate_state(net.eval(), x)
    assert len(list_traced_layers(state)) == 1
    assert_has_one_weight(state, net, x)

    actual = run_simulation(Simulation(state, quantizing=False), net.train(), x, training=True)
    torch.manual_seed(0)
    expected = net(x)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    gradients = [compute_gradients(net, output) for output in (actual, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize("name", [*NONLINEAR_SUMS, "padded_bias"])
def test_other_sums_stay_separate(name):
    if name in NONLINEAR_SUMS:
        net = make_linear_net(NONLINEAR_SUMS[name])
    else:
        layers = nn.Conv2d(16, 16, 3, 1, 1), nn.Conv2d(16, 4, 1), nn.Conv2d(4, 16, 3, 1, 1)
        net = make_conv_net(*layers)
    state = calibrate_state(net.eval(), torch.randn(TOKENS if name in NONLINEAR_SUMS else IMAGES))
    assert len(list_traced_layers(state)) == 3
    assert not any(point.merge_scopes for point in state.plan.points)


def test_inline_sums_in_one_module_are_resolved_by_their_readers():
    def attend(m, x):
        query = m.base(x)
        key = m.key(x)
        query += x @ m.a.T @ m.b.T
        key = key + m.up(m.down(x))
        m.activation(query)
        return {"scores": checkpoint(torch.mul, query.tanh(), key.tanh(), use_reentrant=False)}

    net = make_linear_net(attend).eval()
    net.key = nn.Linear(WIDTH, WIDTH)
    net.activation = nn.ReLU(inplace=True)
    x = torch.randn(TOKENS)
    state = calibrate_state(net, x)
    assert list_traced_layers(state) == ["base", "key"]
    assert_has_one_weight(state, net, x)


@pytest.mark.parametrize("wrapper", ["checkpoint", "compile", "autocast"])
def test_training_step_uses_merged_weight_under(wrapper):
    layers = [make_linear_net(add_lora).eval(), make_linear_net(add_in_place)]
    net = Lambda(lambda m, x: m.inner(x), inner=nn.Sequential(*layers))
    x = torch.randn(TOKENS)
    simulation = Simulation(calibrate_state(net.eval(), x))
    with simulation.apply_plan(Modules(net), training=True):
        expected = compute_gradients(net, net(x))
        if wrapper == "checkpoint":
            net.function = lambda m, x: checkpoint(m.inner, x, use_reentrant=False)
        model = torch.compile(net, backend="eager", fullgraph=True) if wrapper == "compile" else net
        with torch.autocast("cpu", enabled=wrapper == "autocast"):
            output = model(x)
        actual = compute_gradients(net, output)
    for gradient, reference in zip(actual, expected, strict=True):
        if reference is not None:
            tolerance = 0.05 if wrapper == "autocast" else 1e-5
            assert (gradient - reference).norm() <= tolerance * reference.norm()


@pytest.mark.parametrize("use_dora", [False, True])
def test_merged_weight_follows_peft_adapter_changes(peft, use_dora):
    options = {"target_modules": ["0"], "init_lora_weights": False, "lora_dropout": 0.1}
    net = peft.get_peft_model(
        nn.Sequential(nn.Linear(WIDTH, WIDTH)), peft.LoraConfig(use_dora=use_dora, **options)
    )
    net.add_adapter("other", peft.LoraConfig(r=16, lora_alpha=4, **options))
    x = torch.randn(TOKENS)
    state = calibrate_state(net.eval(), x)
    assert [point.name for point in state.plan.points] == ["base_model.model.0.base_layer"]
    assert_has_one_weight(state, net, x)
    with net.disable_adapter():
        assert_has_one_weight(state, net, x)
    for active in ("other", ["default", "other"]):
        net.base_model.set_adapter(active)
        assert_has_one_weight(state, net, x)
    net.merge_adapter()
    assert_has_one_weight(state, net, x)


def test_fit_trains_only_adapters_and_exports_merged_layers(peft):
    net = nn.Sequential(
        nn.Conv2d(16, 16, 3, padding=1), nn.ReLU(), nn.Flatten(2), nn.Linear(81, 32)
    )
    config = peft.LoraConfig(r=RANK, target_modules=["0", "3"], lora_dropout=0.1)
    net = peft.inject_adapter_in_model(config, net)
    initial = copy.deepcopy(net.state_dict())
    modules = describe_modules(net)
    batches = [(torch.randn(IMAGES),) for _ in range(8)]
    run = fit_model(Task(net, lr=0.1), batches)

    assert describe_modules(net) == modules
    changed = {name for name, x in net.state_dict().items() if not torch.equal(x, initial[name])}
    assert changed == {name for name in initial if "lora_" in name}
    assert run.list_layers() == ["net.0.base_layer", "net.3.base_layer"]
    assert run.list_layers(int8=False) == []
    run.assert_matches_simulation(batches[:2])
    with torch.no_grad():  # The published export is now stale.
        net[3].lora_B["default"].weight.normal_(std=0.3)
    run.assert_matches_simulation(batches[:2])


def test_excluded_adapter_stays_separate_and_excluded_sum_is_one_float_layer():
    net = nn.Sequential(make_linear_net(add_lora), make_linear_net(add_to_flattened_rows)).eval()
    batches = [(torch.randn(TOKENS),)]
    run = calibrate_model(net, batches, exclude=["0.up", "1"], sensitivity=False)
    run.assert_matches_simulation(batches)
    layers = [*run.list_layers(), *run.list_layers(int8=False)]
    assert sorted(layers) == ["net.0.base", "net.0.down", "net.0.up", "net.1"]


def test_float_export_has_one_product():
    task = Task(make_linear_net(add_lora))
    export = TRTExportCallback("export", baseline=False)
    run = Run(task, make_trainer(export), None, export)
    batches = [(torch.randn(TOKENS),)]
    assert compute_relative_error(run.run_test(batches), run.run_test(batches, "float")) < 0.01
    assert run.list_layers(int8=False) == ["net.base"]


def test_checkpoint_and_ranges_with_adapter_entries_open_unmerged(monkeypatch):
    net = make_linear_net(add_lora)
    batches = [(torch.randn(TOKENS),) for _ in range(4)]
    qat = QATCallback()
    with monkeypatch.context() as patch:
        patch.setattr(calibrator, "make_plan", partial(make_plan, merges_adapters=False))
        trainer = make_trainer(qat, ModelCheckpoint(filename="old", dirpath="."))
        trainer.fit(Task(net), make_loader(batches))
    entries = export_ranges(qat, "old.json")
    assert {"net.base", "net.down", "net.up"} <= entries.keys()
    stored = torch.load("old.ckpt")
    remove_key(stored["lightning_trt"], "merge_scopes")
    torch.save(stored, "old.ckpt")

    for options, path in (({}, "old.ckpt"), ({"ranges": "old.json"}, None)):
        qat = QATCallback(**options)
        make_trainer(qat).test(Task(net), make_loader(batches[:1]), path, verbose=False)
        assert export_ranges(qat) == entries

    Path("new.json").write_text(json.dumps({"net.base": 3.0}))
    qat = QATCallback(ranges="new.json")
    make_trainer(qat).test(Task(net), make_loader(batches[:1]), verbose=False)
    assert list(export_ranges(qat)) == ["net.base"]


def remove_key(value, key):
    if isinstance(value, dict):
        value.pop(key, None)
    if isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            remove_key(child, key)
