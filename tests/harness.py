"""Run small networks through real Trainers, and inspect the files that they export."""

import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

from lightning_trt import QATCallback, TRTExportCallback
from lightning_trt.artifact import export_store, nodes
from lightning_trt.capture.structure import flatten_value

_EXPORT_DEFAULTS = {"dirpath": "export", "baseline": False}


class Task(pl.LightningModule):
    """Trains `net` on batches that are tuples of its arguments. `results` has its test outputs."""

    def __init__(self, net, lr=1e-3):
        super().__init__()
        self.net = net
        self.lr = lr
        self.results = []

    def compute_loss(self, batch):
        outputs, _ = flatten_value(self.net(*batch))
        return sum((x.float() - 1).square().mean() for x in outputs if x.is_floating_point())

    def training_step(self, batch):
        return self.compute_loss(batch)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val_loss", self.compute_loss(batch), batch_size=1)

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        self.results.append(self.net(*batch))

    def predict_step(self, batch):
        return self.net(*batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr, momentum=0.9)


class ForwardTask(Task):
    """A task whose steps call `forward`, so that the LightningModule is the export target."""

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        return self(*batch).square().mean()

    test_step = training_step


def _skip_collation(batch):
    return batch


def make_loader(batches):
    return DataLoader(batches, batch_size=None, collate_fn=_skip_collation)


def make_image_batches(*batch_sizes, shape=(3, 16, 16), seed=0):
    """Return one batch of normal noise per batch size, each as a tuple of one argument."""
    generator = torch.Generator().manual_seed(seed)
    return [(torch.randn(size, *shape, generator=generator),) for size in batch_sizes]


def make_trainer(*callbacks, trainer_class=pl.Trainer, **options):
    defaults = {
        "max_epochs": 1,
        "accelerator": "cpu",
        "logger": False,
        "enable_checkpointing": any("Checkpoint" in type(x).__name__ for x in callbacks),
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return trainer_class(callbacks=list(callbacks), **defaults | options)


@dataclass
class Run:
    """A task with its Trainer and callbacks. `metrics` are those of the last `run_test`."""

    task: Task
    trainer: pl.Trainer
    qat: QATCallback
    export: TRTExportCallback
    metrics: dict | None = None

    @property
    def manifest(self):
        return export_store.read_manifest(self.export.onnx_path.parent)

    @property
    def graph(self):
        return ir.load(self.export.onnx_path).graph

    @property
    def op_counts(self):
        return Counter(node.op_type for node in self.graph)

    def list_layers(self, int8=True):
        """Return the module paths of the weighted nodes of all partitions.

        `int8` selects the nodes whose input and weight are both quantized, or else the others.
        """
        directory = self.export.onnx_path.parent
        return [
            nodes.get_module_path(node.name)
            for partition in self.manifest.partitions
            for node in ir.load(directory / partition.onnx_name).graph
            if node.op_type in nodes.WEIGHTED_OPS
            and nodes.get_stored_tensor(node.inputs[1]) is not None
            and all(map(nodes.get_dequantizer, node.inputs[:2])) == int8
        ]

    def run_test(self, batches, run_on="engine", **options):
        """Run `trainer.test` on `batches`, and return the outputs that the task has kept."""
        self.export.run_on = run_on
        self.task.results = []
        self.metrics, *_ = self.trainer.test(
            self.task, make_loader(batches), verbose=False, **options
        )
        return self.task.results

    def assert_matches_simulation(self, batches, deep=False):
        """Assert that the engine is nearer to the simulation than float is. Return its outputs.

        In a `deep` network one flipped rounding propagates, until two correct runtimes share only
        the weights' rounding error. The engine's error must still correlate with the simulation's.
        """
        float_outputs = self.run_test(batches, "float")
        simulated_outputs = self.run_test(batches, "simulated")
        engine_outputs = self.run_test(batches, "engine")
        assert flatten_value(engine_outputs)[1] == flatten_value(float_outputs)[1]

        float_error = compute_relative_error(float_outputs, simulated_outputs)
        engine_error = compute_relative_error(engine_outputs, simulated_outputs)
        assert 0 < float_error < 0.3
        assert engine_error < (1.3 if deep else 0.9) * float_error, (
            f"Relative error against the simulation: engine {engine_error:.4f}, "
            f"float {float_error:.4f}"
        )
        float_values = concatenate_outputs(float_outputs)
        engine_delta = concatenate_outputs(engine_outputs) - float_values
        simulated_delta = concatenate_outputs(simulated_outputs) - float_values
        assert engine_delta @ simulated_delta > 0.25 * simulated_delta @ simulated_delta
        return engine_outputs


def fit_model(net, batches, val=None, qat=None, export=None, **options):
    """Fit and export `net`, which is a network or a LightningModule.

    `val` is a list of validation batches. `qat`, `export` and `options` are the arguments of
    `QATCallback`, `TRTExportCallback` and the Trainer.
    """
    task = net if hasattr(net, "training_step") else Task(net)
    callbacks = QATCallback(**qat or {}), TRTExportCallback(**_EXPORT_DEFAULTS | (export or {}))
    trainer = make_trainer(*callbacks, **options)
    trainer.fit(task, make_loader(batches), val and make_loader(val))
    return Run(task, trainer, *callbacks)


def train_model(net, batches, **options):
    """Fit `net` with `options` for `QATCallback`. The first test on the engine exports."""
    task = net if isinstance(net, Task) else Task(net)
    qat = QATCallback(**options)
    make_trainer(qat).fit(task, make_loader(batches))
    export = TRTExportCallback(**_EXPORT_DEFAULTS)
    return Run(task, make_trainer(qat, export), qat, export)


def calibrate_model(net, batches, export=None, distillation_steps=0, **options):
    """Calibrate `net` with `options` for `QATCallback`. The first test on the engine exports."""
    task = net if isinstance(net, Task) else Task(net)
    qat = QATCallback(**options)
    export_callback = TRTExportCallback(**_EXPORT_DEFAULTS | (export or {}))
    trainer = make_trainer(qat, export_callback)
    qat.calibrate(trainer, task, make_loader(batches), distillation_steps=distillation_steps)
    return Run(task, trainer, qat, export_callback)


def measure_quantization_error(run, batches):
    """Return the relative error of the simulation against the float model."""
    simulated_outputs = run.run_test(batches, "simulated")
    return compute_relative_error(simulated_outputs, run.run_test(batches, "float"))


def concatenate_outputs(outputs):
    return torch.cat([tensor.float().flatten() for tensor in flatten_value(outputs)[0]])


def compute_relative_error(actual, expected):
    """Return the L2 norm of the difference of two trees of tensors, over that of `expected`."""
    expected_values = concatenate_outputs(expected)
    return float((concatenate_outputs(actual) - expected_values).norm() / expected_values.norm())


def export_ranges(qat, path="ranges.json"):
    """Save the ranges file of `qat` to `path`, and return its entries by quantization point."""
    qat.save_ranges(path)
    return json.loads(Path(path).read_text())["ranges"]


def count_quantized_add_inputs(graph):
    """Return the number of quantized inputs of each Add node that has no constant input."""
    return [
        sum(nodes.get_dequantizer(value) is not None for value in node.inputs)
        for node in graph
        if node.op_type == "Add" and all(nodes.get_constant(x) is None for x in node.inputs)
    ]


def get_scale(value):
    """Return the scale of the DequantizeLinear node that produces `value`."""
    return float(nodes.get_constant(nodes.get_dequantizer(value).inputs[1]))


def describe_modules(root):
    """Return each module's path, class, attribute names and mode, which no run may change."""
    lightning_attributes = {"_trainer", "_current_fx_name", "_hparams"}
    return [
        (path, type(module), set(vars(module)) - lightning_attributes, module.training)
        for path, module in root.named_modules()
    ]
