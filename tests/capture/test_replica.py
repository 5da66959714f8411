"""The library's internal calls run on a replica, and do not modify the user's model."""

import io
import itertools
import operator
import queue
import random
import weakref
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from types import SimpleNamespace

import numpy as np
import pydantic
import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torchvision.models.feature_extraction import create_feature_extractor

import lightning_trt
from lightning_trt.capture.calls import Call
from lightning_trt.capture.modules import Modules
from lightning_trt.capture.recorder import record_child_calls
from lightning_trt.capture.replica import Replica, open_replica
from lightning_trt.export import side_effects
from lightning_trt.export.fallback import NotExportableError
from lightning_trt.export.fingerprint import compute_fingerprint
from lightning_trt.runtime.mutation_guard import MutationGuard
from lightning_trt.simulation import call_statistics, replay
from tests.harness import (
    Task,
    calibrate_model,
    compute_relative_error,
    fit_model,
    make_image_batches,
    make_loader,
    make_trainer,
)
from tests.models import Lambda

CALL_COUNT = 0
RECORDED_INPUTS = []


class HelperObject(SimpleNamespace):
    pass


class SlottedCounter:
    __slots__ = ("count",)
    shared = 0

    def __init__(self):
        self.count = 0


def modify_globals(state, x):
    global CALL_COUNT
    CALL_COUNT += 1
    RECORDED_INPUTS.append(x)


def create_state():
    return SimpleNamespace(
        total=torch.zeros(2),
        nested={"a": [deque([1], maxlen=2), Counter(), set()]},
        large=torch.zeros(1 << 19),
        records=[0] * 2000,
        array=np.zeros(2),
        slotted=SlottedCounter(),
        generators=[random.Random(0), np.random.default_rng(0), torch.Generator().manual_seed(0)],
        counter=itertools.count(),
        queue=queue.Queue(),
        simple_queue=queue.SimpleQueue(),
        file=io.StringIO(),
        norm=nn.BatchNorm1d(16),
    )


def describe_state(state):
    python_rng, numpy_rng, torch_rng = state.generators
    return repr(
        [
            (python_rng.random(), numpy_rng.random(), float(torch.rand((), generator=torch_rng))),
            (state.total, state.nested, state.array, state.slotted.count, state.norm.running_mean),
            (state.large.sum(), len(state.records), next(state.counter)),
            (state.queue.qsize(), state.simple_queue.qsize(), state.file.getvalue()),
            (CALL_COUNT, RECORDED_INPUTS, SlottedCounter.shared, *vars(state)),
        ]
    )


def create_call(forward, **members):
    net = Lambda(forward, layer=nn.Linear(16, 16), **members)
    return Modules(net), Call.from_arguments("", net, (torch.randn(4, 16),), {})


@pytest.mark.parametrize(
    "modify_state",
    [
        lambda state, x: state.total[:1].add_(x.sum()),
        lambda state, x: setattr(state.total, "data", x),
        lambda state, x: setattr(state, "new", x),
        lambda state, x: (state.nested["a"][0].append(x), state.nested["a"][1].update("ab")),
        lambda state, x: (state.nested["a"][2].add(1), state.nested.pop("a")),
        lambda state, x: state.array.fill(3),
        lambda state, x: setattr(state.slotted, "count", 1),
        lambda state, x: (state.generators[0].random(), state.generators[1].random()),
        lambda state, x: torch.rand(1, generator=state.generators[2]),
        lambda state, x: (next(state.counter), next(state.counter)),
        lambda state, x: (
            state.queue.put(x),
            state.simple_queue.put_nowait(x),
            state.file.write("a"),
        ),
        lambda state, x: state.norm(x),
        lambda state, x: state.large[:1].add_(1),
        lambda state, x: state.records.append(x),
        modify_globals,
    ],
)
@pytest.mark.parametrize("reference_kind", ["attribute", "closure"])
def test_call_leaves_state_unchanged(modify_state, reference_kind):
    state = create_state()
    expected = describe_state(create_state())
    if reference_kind == "attribute":
        modules, call = create_call(lambda self, x: (modify_state(self.state, x), x), state=state)
    else:
        modules, call = create_call(lambda self, x: (modify_state(state, x), x))
    for _ in range(2):
        replay.run_call(modules, None, call)
    assert describe_state(state) == expected


def test_forward_writes_to_copies_of_weights_and_arguments():
    def forward(self, x, cache):
        cache.size += 1
        self.layer.weight.data.clamp_(-0.01, 0.01)
        return self.layer(x), self.layer.weight.max()

    net = Lambda(forward, layer=nn.Linear(16, 16))
    cache = SimpleNamespace(size=0)
    result = replay.run_call(
        Modules(net), None, Call.from_arguments("", net, (torch.randn(4, 16), cache), {})
    )
    assert result[1] <= 0.01
    assert net.layer.weight.max() > 0.1
    assert cache.size == 0


def run_in_thread(function):
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(function).result()


def test_writes_and_random_draws_of_another_thread_are_preserved():
    def forward(self, x):
        self.records.append("replica")
        self.queue.put("replica")
        return nn.functional.dropout(x) + torch.randn_like(x) + torch.rand(1)

    def use_state():
        records.append("thread")
        modules.model.queue.put("thread")
        return draw_numbers()

    def draw_numbers():
        return random.random(), np.random.rand(), float(torch.rand(()))

    records = []
    modules, call = create_call(forward, records=records, queue=queue.Queue())
    pl.seed_everything(0, verbose=False)
    expected = [draw_numbers() for _ in range(2)]
    pl.seed_everything(0, verbose=False)
    with open_replica(modules, call) as replica:
        replica.run_call(call)
        first_draws = run_in_thread(use_state)
    assert [first_draws, draw_numbers()] == expected
    assert records == list(modules.model.queue.queue) == ["thread"]


def test_random_draws_of_another_thread_are_not_attributed_to_the_model():
    class AugmentingLinear(nn.Linear):
        def forward(self, x):
            if self.training:
                x = x * np.random.rand()
            self.executor.submit(operator.methodcaller("rand"), self.generator_module).result()
            return super().forward(x)

    net = AugmentingLinear(16, 16)
    with ThreadPoolExecutor(1) as executor:
        state = str(np.random.get_state(legacy=False))
        net.executor = executor
        net.generator_module = np.random
        side_effects.check_side_effects(
            Modules(net), Call.from_arguments("", net, (torch.randn(4, 16),), {})
        )
    assert str(np.random.get_state(legacy=False)) != state


def test_dictionary_that_computes_its_items_is_not_modified():
    class Registry(dict):
        def __getitem__(self, key):
            return super().__getitem__(key)()

    registry = Registry(relu=nn.ReLU)
    modules, call = create_call(lambda self, x: registry["relu"](self.layer(x)))
    side_effects.check_side_effects(modules, call)
    assert dict.get(registry, "relu") is nn.ReLU


def test_large_data_that_forward_does_not_reference_is_not_copied():
    def forward(self, x):
        return self.layer(x) * self.helper.scale

    helper = SimpleNamespace(scale=2, images=[np.ones(1 << 19) for _ in range(2)])
    modules, _ = create_call(forward, helper=HelperObject(**vars(helper)), rows=[[0]] * 2000)
    module = Replica(modules, "").module
    assert module.rows.data is modules.model.rows
    assert module.helper.images is helper.images
    assert module.helper is not modules.model.helper


def test_references_to_the_model_resolve_to_the_replica():
    net = nn.Sequential(nn.Linear(16, 16))
    net.references = [weakref.ref(net), lambda: net, net.eval, lru_cache(lambda: net)]
    net.proxies = [weakref.proxy(net)]
    module = Replica(Modules(net), "").module
    assert all(reference() is module for reference in module.references)
    assert module.proxies[0][0] is module[0] is not net[0]
    assert net.training
    assert module[0].weight.data_ptr() == net[0].weight.data_ptr()


def test_write_to_a_global_or_class_attribute_is_reported():
    class CountingLinear(nn.Linear):
        call_count = 0

        def forward(self, x):
            CountingLinear.call_count += 1
            return super().forward(x)

    class RecordingLinear(nn.Linear):
        def forward(self, x):
            RECORDED_INPUTS.append(x)
            return super().forward(x)

    for cls, name in (
        (CountingLinear, "CountingLinear.call_count"),
        (RecordingLinear, "RECORDED_INPUTS"),
    ):
        net = cls(16, 16)
        with pytest.raises(NotExportableError, match=f"writes to `{name}`"):
            side_effects.check_side_effects(
                Modules(net), Call.from_arguments("", net, (torch.randn(4, 16),), {})
            )
    RECORDED_INPUTS.clear()


class AdapterMergingNet(nn.Module):
    """In eval mode, merges an adapter into the weight and returns probabilities."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 16)
        self.is_merged = False

    def train(self, mode=True):
        if mode == self.is_merged:
            self.layer.weight.data += -0.1 if mode else 0.1
            self.is_merged = not mode
        return super().train(mode)

    def forward(self, x):
        return self.layer(x).sigmoid() if self.is_merged else self.layer(x)


def test_export_follows_an_overridden_train_method():
    net = AdapterMergingNet()
    batches = list(torch.randn(4, 16, 16))
    weight = net.layer.weight.clone()
    lightning_trt.quantize(net, batches, "export", baseline=False)
    assert net.training
    assert torch.equal(net.layer.weight, weight)
    actual = lightning_trt.load("export")(batches[0])
    assert compute_relative_error(actual, net.eval()(batches[0])) < 0.05


@pytest.mark.full_pipeline
def test_two_threads_export_at_once_and_restore_all_settings():
    def export_model(name):
        net = nn.Sequential(nn.Linear(16, 16))
        batches = list(torch.randn(2, 16, 16))
        return lightning_trt.quantize(net, batches, name, baseline=False)["glue"]

    with ThreadPoolExecutor(2) as executor:
        assert not any(executor.map(export_model, "ab"))
    graphs = []
    add_one = torch.compile(lambda x: x + 1, backend=lambda graph, _: graphs.append(graph) or graph)
    add_one(torch.ones(1))
    assert graphs
    assert torch.backends.mha.get_fastpath_enabled()


def test_attached_model_runs_on_engines_while_a_replica_exists():
    net = nn.Sequential(nn.Linear(16, 16)).eval()
    x = torch.randn(16, 16)
    lightning_trt.quantize(net, [x], "export", baseline=False)
    loaded = lightning_trt.load("export")
    modules = Modules(net)
    with loaded.attach(net):
        net(x)
        with open_replica(modules, Call.from_arguments("", net, (x,), {})):
            actual = run_in_thread(lambda: net(x))
    assert torch.equal(actual, loaded(x))
    assert not torch.equal(actual, net(x))


def test_lightning_module_has_the_dtype_of_its_replica():
    task = Task(nn.Linear(16, 16)).to(torch.bfloat16)
    module = Replica(Modules(task), "").module
    assert module.dtype == module.net.weight.dtype == torch.float32
    assert task.dtype == task.net.weight.dtype == torch.bfloat16


SCALE = 1.0


def read_all_state(self, x):
    offsets = self.tables[0] + self.helper.offset + torch.from_numpy(self.array)
    return self.activation(self.layer(x) + offsets) * len(self.labels & {1}) * SCALE


@pytest.mark.parametrize(
    ("modify", "is_read"),
    [
        (lambda net: setattr(net, "activation", nn.functional.gelu), True),
        (lambda net: setattr(net, "activation", lambda x: x * 2), True),
        (lambda net: setattr(net.layer.weight, "mask", torch.ones(1)), True),
        (lambda net: net.labels.add(1), True),
        (lambda net: net.array.fill(1), True),
        (lambda net: net.tables[0].add_(1), True),
        (lambda net: net.helper.offset.add_(1), True),
        (lambda net: read_all_state.__globals__.update(SCALE=SCALE + 1), True),
        (lambda net: net.outputs.append(torch.ones(1)), False),
        (lambda net: net.eval(), False),
    ],
)
def test_fingerprint_covers_only_state_that_forward_reads(modify, is_read):
    state = {
        "activation": lambda x: x * 3,
        "labels": {0},
        "array": np.zeros(16),
        "tables": [torch.zeros(16)],
        "helper": HelperObject(offset=torch.zeros(16)),
        "outputs": [],
    }
    modules, _ = create_call(read_all_state, **state)
    before = compute_fingerprint(modules, [""], None, None)
    modify(modules.model)
    assert (compute_fingerprint(modules, [""], None, None) != before) == is_read


@pytest.mark.full_pipeline
def test_callbacks_do_not_change_a_stateful_model_or_its_training():
    class RunningCenter:
        mean = torch.zeros(16)
        call_count = 0

        def __call__(self, x):
            self.mean = 0.9 * self.mean + 0.1 * x.mean(0)
            self.call_count += 1
            return x - self.mean

    def make_task():
        torch.manual_seed(0)
        layer = nn.Linear(16, 16)
        return Task(
            Lambda(lambda self, x: self.layer(self.center(x)), layer=layer, center=RunningCenter())
        )

    batches = make_image_batches(4, 4, 4, shape=(16,))
    float_task = make_task()
    make_trainer().fit(float_task, make_loader(batches))
    run = fit_model(make_task(), batches)
    assert run.task.net.center.call_count == 3
    assert torch.equal(run.task.net.center.mean, float_task.net.center.mean)
    assert "keeps state in `center.mean`" in run.manifest.fallback_modules["net"]


def record_calls(self, x):
    self.call_count += 1
    self.history.append(x.shape)
    self.last = self.layer(x)
    return self.last


def read_warmup_counter(self, x):
    self.call_count += 1
    return self.layer(x) * (self.call_count < 1000)


def cache_positions(self, x):
    if self.last is None or len(self.last) != len(x):
        self.last = torch.arange(len(x))[:, None]
    return self.layer(x) + self.last


def refill_list(self, x):
    self.history.clear()
    self.history.append(self.layer(x))
    return self.history[0]


def register_hook_once(self, x):
    if not self.call_count:
        self.layer.register_forward_hook(lambda *_: None)
        self.call_count = 1
    return self.layer(x)


def track_maximum(self, x):
    self.call_count = max(self.call_count, float(x.max()))
    return self.layer(x) / self.call_count


def initialize_lazily(self, x):
    self.last = float(x.mean()) if self.last is None else self.last
    return self.layer(x) - self.last


@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        (lambda self, x: self.layer(x), False),
        (cache_positions, False),
        (refill_list, False),
        (register_hook_once, False),
        (record_calls, True),
        (track_maximum, "keeps state in `call_count`"),
        (read_warmup_counter, "keeps state in `call_count`"),
        (initialize_lazily, "keeps state in `last`"),
        (lambda self, x: self.layer(x) * (random.random() < 2), "draws from `random`"),
        (lambda self, x: self.layer(x) * (np.random.rand() < 2), "draws from `numpy.random`"),
        (lambda self, x: nn.functional.dropout(self.layer(x)), "is not deterministic"),
    ],
)
def test_side_effect_check_rejects_only_state_that_affects_results(forward, expected):
    modules, call = create_call(forward, call_count=0, history=[], last=None)
    if isinstance(expected, str):
        with pytest.raises(NotExportableError, match=expected):
            side_effects.check_side_effects(modules, call)
    else:
        side_effects.check_side_effects(modules, call)
        assert side_effects.has_side_effects(modules, call) == expected


def test_checkpoint_is_saved_when_statistics_fail(monkeypatch):
    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError("no memory")

    run = calibrate_model(nn.Linear(16, 16), make_image_batches(16, shape=(16,)))
    monkeypatch.setattr(call_statistics, "measure_statistics", raise_out_of_memory)
    run.trainer.save_checkpoint("model.ckpt")
    assert torch.load("model.ckpt", weights_only=True)["lightning_trt"]["ranges"] is not None


def test_arithmetic_that_needs_fp64_precision_stays_in_pytorch():
    # A square has no fixed-point form.
    layer = nn.Linear(16, 16)
    net = Lambda(lambda self, x: self.layer((x * x / 3e9).diff().float()), layer=layer).eval()
    batches = list(1.7e9 + torch.rand(4, 16, 17, dtype=torch.float64).cumsum(-1))
    report = lightning_trt.quantize(net, batches, "export", baseline=False)
    assert "TensorRT has no FP64" in report["glue"][""]
    expected = net(batches[0]).detach()
    with lightning_trt.load("export").attach(net):
        assert 0 < compute_relative_error(net(batches[0]), expected) < 0.03


def test_module_with_a_finalizer_is_copied_and_not_finalized():
    class FinalizedNorm(nn.BatchNorm1d):
        def __del__(self):
            self.on_delete()

    net = FinalizedNorm(16)
    deletions = queue.SimpleQueue()
    net.on_delete = bool
    module = Replica(Modules(net), "", batch_statistics=True).module
    assert isinstance(module, FinalizedNorm)
    assert module.running_mean is None
    assert net.training
    assert net.running_mean is not None
    module.on_delete = partial(deletions.put, True)
    module.__del__()
    assert deletions.empty()


def test_feature_extractor_keeps_its_training_graph():
    class DropoutNet(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(16, 16)

        def forward(self, x):
            return self.layer(nn.functional.dropout(x, 0.5, self.training))

    net = create_feature_extractor(DropoutNet(), ["layer"])
    x = torch.randn(4, 16)
    owner = net.eval_graph.owning_module
    result = replay.run_call(Modules(net), None, Call.from_arguments("", net, (x,), {}))
    assert torch.equal(result["layer"], net.layer(x))
    assert not torch.equal(net(x)["layer"], net(x)["layer"])
    assert net.eval_graph.owning_module is owner


SETTINGS = {"is_training": True}


def test_global_that_train_assigns_changes_only_during_calls():
    class ModeFlagLinear(nn.Linear):
        def train(self, mode=True):
            SETTINGS["is_training"] = mode
            return super().train(mode)

        def forward(self, x):
            return SETTINGS["is_training"]

    net = ModeFlagLinear(16, 16)
    call = Call.from_arguments("", net, (torch.ones(16),), {})
    assert replay.run_call(Modules(net), None, call) is False
    assert SETTINGS["is_training"]


class ScaledParameter(nn.Parameter):
    def get_scale(self):
        return self.factor


class Config(pydantic.BaseModel, extra="allow"):
    pass


def test_replica_keeps_keys_slots_and_tensor_classes():
    def forward(self, x):
        nn.init.constant_(self.layer.bias, 7.0)
        lookups = self.by_module.get(self.layer), self.by_id.get(id(self.layer))
        return *lookups, self.by_name["a"] is self.layer, self.config.size, self.scaled.get_scale()

    modules, call = create_call(forward, config=Config(size=4), scaled=ScaledParameter())
    net = modules.model
    net.by_module = weakref.WeakKeyDictionary({net.layer: 2})
    net.by_name = weakref.WeakValueDictionary(a=net.layer)
    net.by_id = {id(net.layer): 3}
    net.scaled.factor = 5
    assert replay.run_call(modules, None, call) == (2, 3, True, 4, 5)
    assert net.layer.bias.max() < 1


def test_module_that_references_itself_through_a_closure_is_reported():
    class RegisteredLinear(nn.Linear):
        def forward(self, x):
            return super().forward(x) * scales.get(self, 1)

    net = RegisteredLinear(16, 16)
    scales = {net: 3}
    with pytest.raises(NotExportableError, match="through `scales`"):
        side_effects.check_side_effects(
            Modules(net), Call.from_arguments("", net, (torch.randn(4, 16),), {})
        )


def test_large_attribute_is_not_mistaken_for_a_tensor_attribute():
    modules, _ = create_call(lambda self, x: x.data + self.values[0], data=[0] * 2000)
    modules.model.values = [0] * 2000
    module = Replica(modules, "").module
    assert module.data.data is modules.model.data
    assert type(module.values) is list


def test_guard_detects_a_global_that_changes_before_the_first_call(monkeypatch):
    class GlobalScaleLinear(nn.Linear):
        def forward(self, x):
            return super().forward(x) * SETTINGS["is_training"]

    net = GlobalScaleLinear(16, 16).eval()
    guard = MutationGuard(Modules(net), "")
    monkeypatch.setitem(SETTINGS, "is_training", False)
    with pytest.raises(lightning_trt.LightningTRTError, match=r"changes `SETTINGS\.is_training`"):
        guard.observe_call(Call.from_arguments("", net, (torch.randn(4, 16),), {}))


def test_call_that_fills_an_empty_cache_argument_is_reported():
    def forward(self, x, cache):
        cache.keys = torch.cat([getattr(cache, "keys", x[:0]), x])
        return self.layer(cache.keys).sum(0)

    net = Lambda(forward, layer=nn.Linear(16, 16))
    cache = HelperObject(size=0)
    with pytest.raises(NotExportableError, match=r"keeps state in `input_1\.keys`"):
        side_effects.check_side_effects(
            Modules(net), Call.from_arguments("", net, (torch.randn(4, 16), cache), {})
        )
    assert vars(cache) == {"size": 0}
    parent = Lambda(lambda self, x, cache: self.child(x, cache), child=net)
    call = Call.from_arguments("", parent, (torch.randn(4, 16), cache), {})
    (child_call,) = record_child_calls(Modules(parent), call)
    assert len(child_call.tensors) == 1
