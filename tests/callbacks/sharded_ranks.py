"""The FSDP2 runs of `test_sharding.py`. Each rank writes its results to a JSON file."""

import json
from contextlib import nullcontext
from pathlib import Path

import torch
from pytorch_lightning.callbacks import LambdaCallback, ModelCheckpoint
from pytorch_lightning.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

import lightning_trt
from lightning_trt import LightningTRTError, QATCallback, TRTExportCallback
from lightning_trt.artifact.export_store import read_manifest
from tests.harness import (
    Task,
    compute_relative_error,
    export_ranges,
    make_image_batches,
    make_loader,
    make_trainer,
)
from tests.models import SmallResNet
from tests.stages import enable_stages

WIDTH = 64
SCHEDULE = {"start": 1, "calibration_batches": 3, "freeze": 14}


class ResidualMLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 4 * WIDTH)
        self.down = nn.Linear(4 * WIDTH, WIDTH)
        # Two outlier channels, so that calibration has to apply smoothing.
        self.register_buffer("scales", torch.ones(WIDTH).index_fill(0, torch.arange(2), 100.0))

    def forward(self, x):
        return x + self.down(self.up(self.norm(x) * self.scales.to(x)).relu_()) / 10


class TiedWeightNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(16, WIDTH)
        self.blocks = nn.Sequential(ResidualMLP(), ResidualMLP())

    def forward(self, x):
        return self.blocks(self.stem(x)) @ self.stem.weight


def make_trained_net():
    """Return a `TiedWeightNet` whose weights have a low-rank component, as trained weights do."""
    net = TiedWeightNet()
    for weight in (x.data for x in net.parameters() if x.ndim == 2):
        weight += 0.02 * torch.randn(len(weight), 4) @ torch.randn(4, weight.shape[1])
    return net


class LazyTask(Task):
    """Builds its network in `configure_model`, and shards it if the strategy has a device mesh."""

    def __init__(self, make_net=TiedWeightNet, on_meta_device=False, **sharding_options):
        super().__init__(None)
        self.make_net = make_net
        self.on_meta_device = on_meta_device
        self.sharding_options = sharding_options

    def configure_model(self):
        if self.net is not None:
            return
        torch.manual_seed(0)
        with torch.device("meta") if self.on_meta_device else nullcontext():
            self.net = self.make_net()
        if self.device_mesh is not None:
            options = self.sharding_options | {"mesh": self.device_mesh["data_parallel"]}
            for module in self.net.modules():
                if isinstance(module, ResidualMLP | nn.Conv2d):
                    fully_shard(module, **options)
            fully_shard(self.net, **options)

    def train_dataloader(self):
        shape = (3, 8, 8) if self.make_net is SmallResNet else (3, 16)
        batches = make_image_batches(*[8] * 4, shape=shape, seed=self.global_rank)
        return make_loader([(x * (1 + 4 * self.global_rank),) for (x,) in batches])

    val_dataloader = train_dataloader
    test_dataloader = train_dataloader


def make_distributed_trainer(*callbacks, is_sharded=True, saves_directories=True, max_epochs=4):
    return make_trainer(
        *callbacks,
        strategy=ModelParallelStrategy(2, 1, saves_directories) if is_sharded else "ddp",
        devices=2,
        max_epochs=max_epochs,
        use_distributed_sampler=False,
    )


def describe_state(task, qat):
    """Return the ranges file of `qat`, and the sum of each unsharded parameter of `task`."""
    parameters = (x.full_tensor() if isinstance(x, DTensor) else x for x in task.parameters())
    qat.save_ranges(path := Path(f"ranges-{task.global_rank}.json"))
    return {
        "ranges_file": json.loads(path.read_text()),
        "parameter_sums": [parameter.double().sum().item() for parameter in parameters],
    }


def fit_task(task, *callbacks, ckpt_path=None, **options):
    """Fit `task`, and return the result of `describe_state`."""
    qat = QATCallback(**SCHEDULE)
    make_distributed_trainer(qat, *callbacks, **options).fit(task, ckpt_path=ckpt_path)
    return describe_state(task, qat)


def run_test(trainer, task):
    task.results = []
    trainer.test(task, verbose=False)
    return task.results


@enable_stages("dry_run")
def record_fit_and_test(results):
    results["fit_ddp"] = fit_task(LazyTask(), is_sharded=False)
    task = LazyTask()
    export = TRTExportCallback("export", baseline=False)
    checkpoints = ModelCheckpoint("directories", "{step}", save_top_k=-1)
    results["fit_sharded"] = fit_task(task, export, checkpoints)
    results["fingerprints"] = [read_manifest("export").fingerprint]
    engine_outputs = run_test(task.trainer, task)
    results["fingerprints"].append(read_manifest("export").fingerprint)

    loaded = lightning_trt.load("export")
    loaded_outputs = [loaded(x) for (x,) in task.test_dataloader()]
    results["error_against_loaded"] = compute_relative_error(engine_outputs, loaded_outputs)
    export.run_on = "simulated"
    simulated_outputs = run_test(task.trainer, task)
    results["error_against_simulated"] = compute_relative_error(engine_outputs, simulated_outputs)
    matrices = (tensor for tensor in task.state_dict().values() if tensor.ndim > 1)
    results["is_still_sharded"] = all(isinstance(matrix, DTensor) for matrix in matrices)


def record_resumed_runs(results):
    results["resumed_from_directory"] = fit_task(
        LazyTask(on_meta_device=True),
        ModelCheckpoint("files", "{step}", save_top_k=-1),
        ckpt_path="directories/step=4.ckpt",
        saves_directories=False,
    )
    task = LazyTask(on_meta_device=True)
    results["resumed_from_file"] = fit_task(task, ckpt_path="files/step=8.ckpt")
    export = TRTExportCallback("sharded", baseline=False)
    task.trainer.callbacks.append(export)
    export.export(task.trainer, task, ckpt_path="files/step=16.ckpt")
    results["fingerprints"].append(read_manifest("sharded").fingerprint)


def record_calibration(results):
    for name, is_sharded in (("calibration_ddp", False), ("calibration_sharded", True)):
        qat = QATCallback()
        trainer = make_distributed_trainer(qat, is_sharded=is_sharded)
        task = LazyTask()
        batches = make_image_batches(8, 8, shape=(3, 16), seed=trainer.global_rank)
        qat.calibrate(trainer, task, make_loader(batches))
        results[name] = describe_state(task, qat)
    restored_qat = QATCallback(ranges=f"ranges-{task.global_rank}.json")
    results["ranges_file_error"] = compute_relative_error(
        run_test(make_distributed_trainer(restored_qat), LazyTask()),
        run_test(make_distributed_trainer(qat), task),
    )


def record_distillation(results):
    for name, is_sharded in (("distillation_ddp", False), ("distillation_sharded", True)):
        qat = QATCallback()
        trainer = make_distributed_trainer(qat, is_sharded=is_sharded)
        task = LazyTask()
        batches = make_image_batches(8, 8, 8, 8, shape=(3, 16), seed=trainer.global_rank)
        qat.calibrate(trainer, task, make_loader(batches), distillation_steps=3)
        results[name] = describe_state(task, qat)


def record_batch_norm(results):
    for name, is_sharded in (("batch_norm_ddp", False), ("batch_norm_sharded", True)):
        results[name] = fit_task(LazyTask(SmallResNet), is_sharded=is_sharded, max_epochs=2)


def record_fine_tuning(results):
    for name, is_sharded in (("fine_tuning_ddp", False), ("fine_tuning_sharded", True)):
        results[name] = fit_task(LazyTask(make_trained_net), is_sharded=is_sharded, max_epochs=2)
        assert results[name]["ranges_file"]["rounding"]  # Only fine-tuning ends with GPTQ.


def record_tensor_parallel_error(results):
    try:
        make_trainer(QATCallback(), strategy=ModelParallelStrategy(), devices=2).fit(LazyTask())
    except LightningTRTError as error:
        results["tensor_parallel_error"] = str(error)


def record_interrupted_mixed_precision(results):
    def interrupt_training(trainer, task, loss):
        if trainer.global_step == 6:
            results["is_weight_saved"] = list_saved_weights(loss)
            raise RuntimeError("interrupted")

    qat = QATCallback(**SCHEDULE)
    trainer = make_distributed_trainer(qat, LambdaCallback(on_before_backward=interrupt_training))
    try:
        trainer.fit(LazyTask(mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16)))
    except RuntimeError as error:
        ranges = export_ranges(qat, f"ranges-{trainer.global_rank}.json")
        results["interrupted"] = {"error": str(error), "range_count": len(ranges)}


def list_saved_weights(loss):
    """Return, for each matmul in the graph of `loss`, whether autograd holds its full weight."""
    pending = [loss.grad_fn]
    visited = set()
    is_saved = []
    while pending:
        if (node := pending.pop()) is not None and node not in visited:
            visited.add(node)
            pending += (source for source, _ in node.next_functions)
            weight = getattr(getattr(node, "_raw_saved_mat2", None), "data", None)
            if weight is not None:
                is_saved.append(torch.is_tensor(weight) and weight.untyped_storage().nbytes() > 0)
    return is_saved


def run_scenarios():
    results = {}
    record_fit_and_test(results)
    record_resumed_runs(results)
    record_calibration(results)
    record_distillation(results)
    record_batch_norm(results)
    record_fine_tuning(results)
    record_tensor_parallel_error(results)
    record_interrupted_mixed_precision(results)
    Path(f"results-{torch.distributed.get_rank()}.json").write_text(json.dumps(results))
