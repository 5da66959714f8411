"""The behaviour of the private APIs of torch and Lightning that the package relies on."""

import pytest
import pytorch_lightning as pl
import sympy
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from lightning_trt import internals
from lightning_trt.callbacks import internals as lightning_internals
from lightning_trt.capture.modules import FRAMEWORK_ATTRIBUTES
from lightning_trt.export.translations import translate_program
from tests.harness import Task, make_image_batches, make_loader, make_trainer
from tests.models import Lambda

DYNAMIC_BATCH = (({0: torch.export.Dim.AUTO},),)


class FunctionRecorder(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.function_names = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.function_names.append(func.__name__)
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpoint_and_recomputation_are_detected(use_reentrant):
    states = []

    def record_state(x):
        states.append((internals.is_in_checkpoint(), internals.is_in_backward()))
        return x.sin()

    x = torch.ones((), requires_grad=True)
    checkpoint(record_state, record_state(x), use_reentrant=use_reentrant).backward()
    assert states == [(False, False), (True, False), (True, True)]


def test_func_transforms_and_their_tensors_are_detected():
    states = []

    def record_state(x):
        states.append((internals.is_in_func_transform(), internals.is_dense_tensor(x)))
        return x

    torch.vmap(record_state)(torch.ones(2))
    with forward_ad.dual_level():
        assert internals.is_in_func_transform()
    assert states == [(True, False)] and not internals.is_in_func_transform()
    assert internals.is_dense_tensor(torch.ones(2))


def test_decomposed_attention_exposes_projections():
    layer = nn.MultiheadAttention(4, 1)
    x = torch.ones(3, 1, 4)
    input_projection = layer.in_proj_weight, layer.in_proj_bias, None, None, False, 0.0
    arguments = x, x, x, 4, 1, *input_projection, layer.out_proj.weight, layer.out_proj.bias
    with FunctionRecorder() as recorder:
        result = internals.run_decomposed_attention(*arguments)
    assert recorder.function_names.count("linear") == 2
    torch.testing.assert_close(result, F.multi_head_attention_forward(*arguments))


def test_call_without_mode_bypasses_only_that_mode():
    x = torch.ones(())
    with FunctionRecorder() as recorder:
        internals.call_without_mode(FunctionRecorder, torch.sin, x)
        internals.call_without_mode(int, torch.cos, x)
    assert recorder.function_names == ["cos"]


def test_private_module_attributes_are_accessible():
    layer = nn.Conv1d(1, 1, 1)
    net = nn.Sequential(layer, layer)
    net.register_forward_pre_hook(print)
    net.register_forward_hook(repr)
    assert list(internals.get_registered_children(net)) == ["0", "1"]
    assert internals.list_forward_hooks(net) == [print, repr]
    assert vars(layer)[internals.PARAMETERS].keys() == {"weight", "bias"}
    assert "running_mean" in vars(nn.BatchNorm1d(1))[internals.BUFFERS]
    x = torch.ones(1, 1, 2)
    assert torch.equal(internals.get_conv_forward(layer)(x, layer.weight, layer.bias), layer(x))
    assert internals.get_view_base(x[0]) is x
    compiled = nn.Sequential(torch.compile(net))
    assert internals.unwrap_compiled(compiled[0]) is net
    assert internals.strip_compile_wrappers(next(iter(compiled.state_dict()))) == "0.0.weight"


def test_dynamo_config_patch_raises_recompile_limit():
    default_limit = torch._dynamo.config.recompile_limit
    with internals.patch_dynamo_config():
        assert torch._dynamo.config.recompile_limit > default_limit


def test_exported_program_exposes_guards_and_disables_autocast():
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return x @ x.T if x.shape[0] != 48 else x

    program = internals.export_program(Lambda(forward), (torch.ones(5, 3),), DYNAMIC_BATCH)
    batch_size, feature_count = next(iter(program.graph.nodes)).meta["val"].shape
    symbol = internals.get_size_expression(batch_size)
    assert internals.get_size_expression(feature_count) == 3
    assert sympy.Ne(symbol, 48) in internals.list_size_guards(batch_size)
    assert internals.format_as_python(sympy.Ne(symbol, 48)) == f"{symbol} != 48"
    assert program.module()(torch.ones(5, 3)).dtype == torch.float32


def test_causal_mask_detection_is_recognized():
    is_detecting = []

    class BoolRecorder(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.Tensor.__bool__:
                is_detecting.append(internals.is_detecting_causal_mask())
            return func(*args, **kwargs or {})

    decoder = nn.TransformerDecoder(nn.TransformerDecoderLayer(4, 1, 4), 1)
    x = torch.ones(3, 4)
    mask = nn.Transformer.generate_square_subsequent_mask(3)
    with BoolRecorder():
        assert decoder(x, x, mask).isfinite().all()
    assert is_detecting == [True, False]


def test_to_onnx_equals_torch_onnx_export():
    program = internals.export_program(nn.Linear(3, 2).eval(), (torch.ones(5, 3),), None)
    actual = internals.to_onnx(program, 21, internals.create_registry(21, {}))
    expected = torch.onnx.export(program, opset_version=21, optimize=False)
    assert str(actual.model) == str(expected.model)


def test_tracing_exposes_size_hints_and_can_be_disabled():
    observed = {}

    def forward(self, x):
        initial_version = internals.get_tensor_version(x)
        count = x.long().sum().item()
        x[0].add_(1)
        internals.assume_true(count > 1)
        assert internals.UNBACKED_SYMBOL_PATTERN.search(str(count))
        assert not internals.UNBACKED_SYMBOL_PATTERN.search(str(x.shape[0]))
        observed["hints"] = [internals.get_size_hint(size) for size in (2 * x.shape[0], 3, count)]
        with internals.disable_tracing():
            real_tensor = torch.ones(2).sum()
            observed["value"] = float(real_tensor)
        assert internals.get_tensor_version(x) > initial_version and count > 0
        assert internals.is_fake_tensor(x) and not internals.is_fake_tensor(real_tensor)
        return x

    internals.export_program(Lambda(forward), (torch.ones(5, 3),), DYNAMIC_BATCH)
    assert observed == {"hints": [10, 3, float("inf")], "value": 2}


def test_function_mode_intercepts_sequence_packing():
    with FunctionRecorder() as recorder:
        nn.utils.rnn.pad_packed_sequence(nn.utils.rnn.pack_padded_sequence(torch.ones(2, 1), [2]))
    assert internals.pack_padded.__name__ in recorder.function_names
    assert internals.pad_packed.__name__ in recorder.function_names


def test_lightning_changes_only_framework_attributes():
    def get_user_attributes(task):
        return {name: x for name, x in vars(task).items() if name not in FRAMEWORK_ATTRIBUTES}

    task = Task(nn.Linear(2, 2))
    assert not task.hparams
    original_attributes = get_user_attributes(task)
    assert vars(task).keys() >= FRAMEWORK_ATTRIBUTES - {"_hparams_initial", *internals.FLAT_WEIGHTS}
    assert vars(nn.GRU(2, 2)).keys() >= set(internals.FLAT_WEIGHTS)
    make_trainer().fit(task.double(), make_loader([(torch.ones(1, 2).double(),)]))
    assert get_user_attributes(task) == original_attributes


def test_private_trainer_state_is_accessible():
    is_norm_update = []

    def record_epoch_kind(trainer, *_):
        is_norm_update.append(lightning_internals.is_norm_update_epoch(trainer))

    checkpoints = pl.callbacks.ModelCheckpoint(".", monitor="val_loss")
    trainer = make_trainer(
        checkpoints,
        pl.callbacks.StochasticWeightAveraging(1e-3, swa_epoch_start=1),
        pl.callbacks.LambdaCallback(on_train_batch_start=record_epoch_kind),
    )
    loader = make_loader(make_image_batches(2, 2, shape=(2,)))
    trainer.fit(Task(nn.BatchNorm1d(2)), loader, loader)
    assert is_norm_update == [False, False, True, True]
    assert lightning_internals.count_processed_batches(trainer) == 4
    assert not checkpoints.check_monitor_top_k(trainer, torch.tensor(1e9))
    lightning_internals.reset_best_scores(trainer)
    assert checkpoints.check_monitor_top_k(trainer, torch.tensor(1e9))
    assert lightning_internals.uses_spawn(make_trainer(strategy="ddp_spawn", devices=2))
    assert not lightning_internals.uses_spawn(trainer)


def test_checkpointing_and_offloading_change_tensor_saving():
    is_default = []

    def record_saving(_=None):
        is_default.append(internals.has_default_tensor_saving())

    record_saving()
    with torch.autograd.graph.save_on_cpu():
        record_saving()
    checkpoint(record_saving, torch.ones(1), use_reentrant=False)
    assert is_default == [True, False, False]


def test_set_averaged_weights_makes_checkpoint_load_average():
    averaging = pl.callbacks.WeightAveraging()
    task = Task(nn.Linear(2, 2), lr=0.1)
    trainer = make_trainer(averaging)
    trainer.fit(task, make_loader(make_image_batches(2, 2, 2, shape=(2,))))
    trainer.save_checkpoint("averaged.ckpt")
    averaged_weight = task.net.weight.detach().clone()
    stored = torch.load("averaged.ckpt")
    stored["current_model_state"]["net.weight"] = averaged_weight + 1
    lightning_internals.set_averaged_weights(stored)
    averaging.on_load_checkpoint(trainer, task, stored)
    assert torch.equal(task.net.weight, averaged_weight)


def test_optimizer_skips_rules_that_search_whole_graph():
    net = Lambda(lambda self, x: x[..., :2] * x[..., 2:4] + 0)
    program = internals.export_program(net, (torch.ones(3, 4),), None)
    graph = translate_program(program, 20).model.graph
    assert [node.op_type for node in graph] == ["Slice", "Slice", "Mul"]
