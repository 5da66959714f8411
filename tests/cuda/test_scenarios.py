"""End-to-end runs on a CUDA device: a real one under `pytest -m gpu`, otherwise the fake one."""

import runpy
import warnings
from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.autograd.functional import jacobian
from torchvision import tv_tensors

import lightning_trt
from lightning_trt import QATCallback, TRTExportCallback
from lightning_trt.quant import fusion, observer
from tests.cuda.subclasses import Scan
from tests.harness import (
    Run,
    Task,
    compute_relative_error,
    export_ranges,
    make_image_batches,
    make_loader,
    make_trainer,
)
from tests.models import Lambda, SmallResNet

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.filterwarnings("error:The fake quantizers run unfused"),
    pytest.mark.filterwarnings("ignore:Synchronization debug mode is a prototype"),
]

CUDA_OPTIONS = {"accelerator": "cuda", "devices": 1}
BATCHES = make_image_batches(4, 4, 4, 4, shape=(3, 8, 8))
# The fused kernels of one training step of `SmallResNet`. Its skip connection shares an activation
# quantizer, its input needs no gradient, and weights whose row length is a multiple of 16 are
# rounded together.
STEP_KERNEL_COUNTS = Counter(activation=5, weight=2, gradient=4)


def classify_kernel(graph):
    """Return the kind of the graph that Dynamo is compiling, from its source and its operators."""
    if InstructionTranslator.current_tx().f_code.co_filename == observer.__file__:
        return "observation"
    operators = {getattr(node.target, "__name__", node.target) for node in graph.graph.nodes}
    if "amax" in operators:
        return "weight"
    return "activation" if operators & {"round", "round_"} else "gradient"


@pytest.fixture(scope="module")
def module_kernel_counts():
    """Counts the calls of compiled graphs by kind. The tests share the compiled graphs."""
    counts = Counter()
    compile_graph = torch._TorchCompileInductorWrapper.__call__

    def compile_with_counter(backend, graph, *args, **kwargs):
        kind = classify_kernel(graph)
        kernel = compile_graph(backend, graph, *args, **kwargs)

        def run_kernel(*operands):
            counts[kind] += 1
            return kernel(*operands)

        return run_kernel

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(torch._TorchCompileInductorWrapper, "__call__", compile_with_counter)
        monkeypatch.setattr(fusion, "_kernel_cache", {})
        torch.compiler.reset()
        yield counts
        torch.compiler.reset()


@pytest.fixture
def kernel_counts(module_kernel_counts):
    """This test's calls of fused kernels, by kind. A fallback to eager mode is not counted."""
    module_kernel_counts.clear()
    return module_kernel_counts


@contextmanager
def record_synchronizations():
    """Yield a list that, after the context exits, has one entry per host synchronization."""
    synchronizations = []
    with warnings.catch_warnings(record=True) as records:
        warnings.filterwarnings("always", ".*synchronizing CUDA operation")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield synchronizations
        finally:
            torch.cuda.set_sync_debug_mode("default")
    synchronizations += [
        record for record in records if "synchronizing CUDA operation" in str(record.message)
    ]


class StepRecorder(pl.Callback):
    """Records the fused quantizers and synchronizations of each training step, with its hooks."""

    def __init__(self, kernel_counts):
        self.kernel_counts = []
        self.synchronizations = []
        self._running_counts = kernel_counts
        self._exit_stack = ExitStack()

    def wrap_callbacks(self, *callbacks):
        return self, *callbacks, pl.callbacks.LambdaCallback(on_train_batch_end=self._finish_step)

    def on_train_batch_start(self, *_):
        self._initial_counts = self._running_counts.copy()
        self.synchronizations.append(self._exit_stack.enter_context(record_synchronizations()))

    def on_exception(self, *_):
        self._exit_stack.close()

    def _finish_step(self, *_):
        self._exit_stack.close()
        step_counts = self._running_counts - self._initial_counts
        del step_counts["observation"]
        self.kernel_counts.append(step_counts)


def train_task(kernel_counts, task, batches, *callbacks, ckpt_path=None, **options):
    recorder = StepRecorder(kernel_counts)
    trainer = make_trainer(*recorder.wrap_callbacks(*callbacks), **CUDA_OPTIONS, **options)
    trainer.fit(task, make_loader(batches), ckpt_path=ckpt_path)
    return trainer, recorder


def train_and_export(kernel_counts, task, batches, **options):
    """Train and export. Return the run, and the kernel counts of its last step."""
    callbacks = QATCallback(), TRTExportCallback("export", baseline=False)
    trainer, recorder = train_task(kernel_counts, task, batches, *callbacks, **options)
    return Run(task, trainer, *callbacks), recorder.kernel_counts[-1]


@pytest.mark.full_pipeline
def test_fit_export_and_test_match_simulation(kernel_counts):
    run, last_step_counts = train_and_export(kernel_counts, Task(SmallResNet()), BATCHES)
    assert last_step_counts == STEP_KERNEL_COUNTS
    assert len(run.list_layers()) == 4 and not run.manifest.fallback_modules
    results = run.assert_matches_simulation(make_image_batches(4, 1, shape=(3, 8, 8), seed=1))
    assert all(result.is_cuda for result in results)


@pytest.mark.parametrize(
    ("precision", "dtype"), [("16-mixed", torch.float16), ("bf16-mixed", torch.bfloat16)]
)
def test_mixed_precision_training_converges_and_exports(kernel_counts, precision, dtype):
    if not torch.cuda.is_bf16_supported() and dtype is torch.bfloat16:
        pytest.skip("this GPU has no BF16")
    task = Task(SmallResNet(), lr=0.02)
    input_dtypes = set()
    hook = task.net.block.a[0].register_forward_pre_hook(
        lambda _, args: input_dtypes.add(args[0].dtype)
    )
    remove_hook = pl.callbacks.LambdaCallback(on_train_end=lambda *_: hook.remove())
    qat = QATCallback()
    export = TRTExportCallback("export", baseline=False)
    initial_loss = task.compute_loss(BATCHES[0]).item()
    input_dtypes.clear()
    trainer, recorder = train_task(
        kernel_counts, task, BATCHES * 3, qat, export, remove_hook, precision=precision
    )
    assert recorder.kernel_counts[-1] == STEP_KERNEL_COUNTS and dtype in input_dtypes
    assert task.compute_loss(BATCHES[0]).item() < 0.5 * initial_loss
    if dtype is torch.float16:
        scaler = trainer.precision_plugin.scaler
        assert scaler.is_enabled() and scaler.state_dict()["_growth_tracker"] > 0
    run = Run(task, trainer, qat, export)
    assert len(run.list_layers()) == 4
    actual = run.run_test(BATCHES[:1])
    assert compute_relative_error(actual, run.run_test(BATCHES[:1], "simulated")) < 0.02


@pytest.mark.parametrize("learn_scales", [False, True])
def test_resumed_run_equals_uninterrupted_run(kernel_counts, monkeypatch, learn_scales):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)

    def train_from_seed(*callbacks, **options):
        torch.manual_seed(0)
        task = Task(SmallResNet(), 0.02)
        qat = QATCallback(calibration_batches=6, learn_scales=learn_scales)
        _, recorder = train_task(
            kernel_counts, task, BATCHES, qat, *callbacks, max_epochs=3, **options
        )
        # Learned scales need an extra gradient, for which there is no fused kernel.
        assert recorder.kernel_counts[-1] >= (
            Counter(weight=2) if learn_scales else STEP_KERNEL_COUNTS
        )
        return task.state_dict(), export_ranges(qat)

    weights, ranges = train_from_seed(pl.callbacks.ModelCheckpoint(".", "{step}", save_top_k=-1))
    # One checkpoint is written during calibration, and one after it.
    for checkpoint in ("step=4.ckpt", "step=8.ckpt"):
        resumed_weights, resumed_ranges = train_from_seed(ckpt_path=checkpoint)
        torch.testing.assert_close(resumed_weights, weights, rtol=0, atol=0)
        assert resumed_ranges == ranges


def test_calibration_matches_cpu(kernel_counts):
    task = Task(SmallResNet())
    cpu_qat = QATCallback(calibration="max")
    cpu_qat.calibrate(make_trainer(cpu_qat), task, make_loader(BATCHES))
    qat = QATCallback(calibration="max")
    export = TRTExportCallback("export", baseline=False)
    run = Run(task, make_trainer(qat, export, **CUDA_OPTIONS), qat, export)
    qat.calibrate(run.trainer, task, make_loader(BATCHES))
    assert export_ranges(qat) == pytest.approx(export_ranges(cpu_qat), rel=0.01)
    kernel_counts.clear()
    run.run_test(BATCHES[:1], "simulated")
    # Calibration has fixed the quantized weight values, which no fused kernel applies.
    assert kernel_counts == Counter(activation=STEP_KERNEL_COUNTS["activation"])
    run.assert_matches_simulation(BATCHES[:2])
    assert len(run.list_layers()) == 4


def export_checkpoint(task, path):
    qat = QATCallback()
    export = TRTExportCallback("reexport", baseline=False)
    run = Run(task, make_trainer(qat, export, **CUDA_OPTIONS), qat, export)
    export.export(run.trainer, task, path)
    return run


def test_export_from_checkpoint_matches_simulation(kernel_counts):
    task = Task(SmallResNet())
    qat = QATCallback()
    trainer, recorder = train_task(kernel_counts, task, BATCHES, qat)
    trainer.save_checkpoint("trained.ckpt")
    trainer.test(task, make_loader(BATCHES[:1]), verbose=False)
    run = export_checkpoint(Task(SmallResNet()), "trained.ckpt")
    assert recorder.kernel_counts[-1] == STEP_KERNEL_COUNTS
    assert len(run.list_layers()) == 4 and export_ranges(run.qat) == export_ranges(qat)
    x = BATCHES[0][0].cuda()
    actual = lightning_trt.load("reexport")(x)
    float_output = task.net.eval().cuda()(x).detach()
    assert actual.is_cuda
    float_error = compute_relative_error(float_output, task.results)
    assert compute_relative_error(actual, task.results) < float_error


@pytest.mark.parametrize(
    "subclass", [Scan.from_tensor, tv_tensors.Image], ids=["scan", "tv_tensors"]
)
def test_tensor_subclass_batches_use_fused_kernels(kernel_counts, subclass):
    batches = [(subclass(x),) for (x,) in BATCHES]
    run, last_step_counts = train_and_export(kernel_counts, Task(SmallResNet()), batches)
    assert last_step_counts == STEP_KERNEL_COUNTS and len(run.list_layers()) == 4
    (float_output,) = run.run_test(batches[:1], "float")
    (simulated,) = run.run_test(batches[:1], "simulated")
    assert type(simulated) is type(float_output)
    run.assert_matches_simulation(batches[:2])


def test_vectorized_jacobian_matches_sequential(kernel_counts):
    class JacobianTask(Task):
        def compute_loss(self, batch):
            self.results = [
                jacobian(self.net, batch, vectorize=batched) for batched in (True, False)
            ]
            return super().compute_loss(batch)

    task = JacobianTask(nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16)))
    _, recorder = train_task(
        kernel_counts, task, make_image_batches(2, 2, 2, shape=(16,)), QATCallback()
    )
    assert recorder.kernel_counts[-1].keys() == STEP_KERNEL_COUNTS.keys()
    torch.testing.assert_close(*task.results)


class HostInputTask(Task):
    """Leaves the network's argument at `host_index` on the host."""

    def __init__(self, net, host_index):
        super().__init__(net)
        self.host_index = host_index

    def compute_loss(self, batch):
        return self.net(*batch)[0].square().mean()

    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        return tuple(x if i == self.host_index else x.to(device) for i, x in enumerate(batch))


def scale_by_host_scalar(self, factor, x):
    y = self.layer(x)
    return y * factor, y.cpu()


def move_input_to_device(self, factor, x):
    y = self.layer(x.to(self.layer.weight.device))
    return y, y.to(x.device) + 1


@pytest.mark.parametrize(
    ("forward", "host_index"), [(scale_by_host_scalar, 0), (move_input_to_device, 1)]
)
def test_engine_outputs_are_on_same_devices_as_module_outputs(kernel_counts, forward, host_index):
    task = HostInputTask(Lambda(forward, layer=nn.Linear(16, 16)), host_index)
    batches = [(torch.tensor(0.5), x) for (x,) in make_image_batches(4, 4, shape=(16,))]
    run, last_step_counts = train_and_export(kernel_counts, task, batches)
    assert last_step_counts == Counter(activation=1, weight=1) and not run.manifest.fallback_modules
    (expected,) = run.run_test(batches[:1], "simulated")
    (actual,) = run.run_test(batches[:1], "engine")
    assert [result.device.type for result in actual] == ["cuda", "cpu"]
    torch.testing.assert_close(actual, expected, rtol=0, atol=0.01)


@pytest.mark.rtx_compile
def test_checkpoint_records_host_inputs(kernel_counts):
    def forward(self, x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(self.embed(x), lengths, batch_first=True)
        return self.head(self.rnn(packed)[1][0])

    def make_task():
        layers = {"embed": nn.Linear(16, 16), "rnn": nn.GRU(16, 16), "head": nn.Linear(16, 16)}
        return HostInputTask(Lambda(forward, **layers), host_index=1)

    batches = [(x, torch.tensor([3, 3, 2, 1])) for (x,) in make_image_batches(4, 4, shape=(3, 16))]
    trainer, recorder = train_task(kernel_counts, make_task(), batches, QATCallback())
    trainer.save_checkpoint("trained.ckpt")
    run = export_checkpoint(make_task(), "trained.ckpt")
    assert recorder.kernel_counts[-1]["weight"] == 2
    assert {partition.module for partition in run.manifest.partitions} == {"net"}
    run.assert_matches_simulation(batches)


@pytest.mark.parametrize(
    "read_tensor",
    [
        lambda x: x.tolist(),
        lambda x: x[0].item(),
        lambda x: x.numpy(force=True),
        lambda x: x.cpu().numpy(),
        lambda x: bool(x.any()),
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: x + torch.tensor([1.0]).to(x.device),
    ],
    ids=["tolist", "item", "numpy", "cpu", "bool", "nonzero", "mask", "upload"],
)
def test_every_kind_of_synchronization_is_recorded(read_tensor):
    x = torch.ones(4, device="cuda")
    with record_synchronizations() as compute_synchronizations:
        x = (x * 2).relu()
    with record_synchronizations() as read_synchronizations:
        read_tensor(x)
    assert read_synchronizations and not compute_synchronizations


@pytest.mark.parametrize(
    "options", [{}, {"learn_scales": True}, {"calibration": "entropy"}], ids=str
)
def test_steady_state_step_does_not_synchronize(kernel_counts, options):
    # Float steps, calibration, quantized steps that update amax, and frozen steps.
    qat = QATCallback(start=3, calibration_batches=3, freeze=28, **options)
    _, recorder = train_task(
        kernel_counts, Task(SmallResNet()), BATCHES, qat, max_epochs=8, precision="bf16-mixed"
    )
    assert len(recorder.synchronizations) == 32 and all(
        step["weight"] >= 2 for step in recorder.kernel_counts[7:]
    )
    synchronizing_steps = {
        index
        for index, synchronizations in enumerate(recorder.synchronizations)
        if synchronizations
    }
    if torch.cuda.is_available():
        synchronizing_steps.discard(6)  # Inductor times its kernels when they first run.
    # The first step synchronizes to find the batch axes, and the one that ends calibration to
    # select smoothing and float layers.
    assert synchronizing_steps == {0, 5}


def test_quick_start_accuracy_is_within_one_point_of_float(kernel_counts, monkeypatch):
    script = Path(__file__).parents[2] / "examples/quickstart.py"
    train_and_test = runpy.run_path(str(script))["train_and_test"]
    with monkeypatch.context() as patch:
        if not torch.cuda.is_available():
            # The float baseline runs the same kernels faster without the fake device.
            patch.setattr(pl, "Trainer", partial(pl.Trainer, accelerator="cpu"))
        _, float_accuracy = train_and_test([])
    export = TRTExportCallback("export")
    model, int8_accuracy = train_and_test([QATCallback(), export])
    assert model.trainer.strategy.root_device.type == "cuda"
    layers = Run(None, model.trainer, None, export).list_layers()
    # All steps are quantized except the 16 that calibrate.
    step_count = model.trainer.global_step - 16
    assert len(layers) >= 6 and kernel_counts["weight"] >= step_count
    assert kernel_counts["activation"] >= kernel_counts["gradient"] > 0.8 * len(layers) * step_count
    assert int8_accuracy >= float_accuracy - 0.01 > 0.95
