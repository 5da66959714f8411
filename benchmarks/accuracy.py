"""Compare the accuracy loss of post-training quantization on pretrained models with ModelOpt's.

    python -m benchmarks.accuracy IMAGES SST2 [NAME ...] [--tools ours modelopt] [--split N]
        [--formats int8]

IMAGES contains one 224×224 image per ImageNet class, `000.jpg` to `999.jpg`: every eighth for
calibration, the rest for evaluation. SST2 contains `train.tsv` and `dev.tsv`: sentence, tab, label.
NAME is a model or a group of `benchmarks/pretrained.py`; the held-out models run only when named.

A cell is the loss relative to float and, for a classifier, the percentage of predictions equal to
float's. In parentheses are the quantized fraction of the multiply-accumulates (MACs) of convolution
and linear layers, and the calibration CPU time. lightning_trt uses its defaults and is evaluated on
the exported file. ModelOpt gets the same batches and is evaluated on its simulated model.
"""

import argparse
import contextlib
import copy
import io
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path

import pytorch_lightning as pl
import torch

from benchmarks.common import print_header, print_row, suppress_stdout
from benchmarks.pretrained import GROUPS, MODELS, Datasets, select_labeled_rows
from benchmarks.trainers import make_loader, make_trainer

FORMATS = "int8", "fp8", "int8-weights", "int4-weights"


class OutputCollector(pl.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net
        self.outputs = []

    def test_step(self, batch):
        inputs, labels = batch
        self.outputs.append(select_labeled_rows(self.net(*inputs), labels))


def evaluate_lightning_trt(task, formats):
    """Return the output rows, the MAC fraction of each format, and the calibration seconds."""
    from lightning_trt import QATCallback, TRTExportCallback

    model = OutputCollector(copy.deepcopy(task.net))
    with tempfile.TemporaryDirectory() as directory:
        # With INT4 weights, quantize the same layers as ModelOpt.
        heads = [name for name, _ in model.named_modules() if name.endswith("lm_head")]
        options = {"exclude": heads, "sensitivity": False} if formats == "int4-weights" else {}
        qat = QATCallback(formats=formats, **options)
        export = TRTExportCallback(directory, baseline=False)
        trainer = make_trainer(qat, export)
        start_time = time.process_time()
        qat.calibrate(trainer, model, make_loader(task.calibration_batches))
        seconds = time.process_time() - start_time
        model.outputs.clear()
        trainer.test(model, make_loader(task.test_batches), verbose=False)
        layers = export.report["layers"]
    macs = Counter()
    for layer in layers:
        macs[layer["planned"]] += layer["macs"]
    mac_fractions = {name: macs[name] / macs.total() for name in FORMATS if macs[name]}
    return torch.cat(model.outputs), mac_fractions, seconds


def evaluate_modelopt(task, formats, setting):
    """Return the same as `evaluate_lightning_trt`, or None if `setting` does not apply."""
    from benchmarks import peer

    if not peer.is_applicable(setting, task):
        return None
    net = peer.copy_with_untied_weights(task.net)
    start_time = time.process_time()
    with contextlib.redirect_stderr(io.StringIO()):
        peer.SETTINGS[formats][setting](net, task)
    seconds = time.process_time() - start_time
    outputs = task.compute_outputs(net)
    return outputs, {formats: peer.compute_mac_fraction(net, task, peer.is_quantized)}, seconds


def iterate_evaluators(tools, formats):
    """Yield the title and the evaluation function of each column."""
    if "ours" in tools:
        yield "Ours", partial(evaluate_lightning_trt, formats=formats)
    if "modelopt" in tools:
        from benchmarks import peer

        for setting in peer.SETTINGS.get(formats, {}):
            evaluator = partial(evaluate_modelopt, formats=formats, setting=setting)
            yield f"ModelOpt, {setting}", evaluator


def compute_cell(task, evaluator):
    with suppress_stdout():
        if not (result := evaluator(task)):
            return ""
    outputs, mac_fractions, seconds = result
    coverage = " + ".join(
        f"{fraction:.1%} {name}" if len(mac_fractions) > 1 else f"{fraction:.1%}"
        for name, fraction in mac_fractions.items()
    )
    agreement = f" / {task.compute_agreement(outputs):.1f}" if task.metric.is_classification else ""
    return f"{task.compute_loss(outputs):.3g}{agreement} ({coverage}, {seconds:.0f} s)"


def compare_tools(name, task, evaluators):
    metric = task.metric
    float_score = f"{metric.score(task.float_outputs, task.labels):.1f}" if metric.score else ""
    cells = (compute_cell(task, evaluator) for evaluator in evaluators)
    print_row(name, metric.unit, float_score, *cells)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("sst2", type=Path)
    valid_names = ", ".join(GROUPS | MODELS)
    parser.add_argument("names", nargs="*", default=["common", "hard"], help=valid_names)
    parser.add_argument("--tools", nargs="+", choices=["ours", "modelopt"], default=["ours"])
    parser.add_argument("--split", type=int, choices=[0, 1], default=0, help="calibration split")
    parser.add_argument("--formats", choices=FORMATS, default="int8")
    arguments = parser.parse_args()
    names = [model for name in arguments.names for model in GROUPS.get(name, [name])]
    if invalid_names := [name for name in names if name not in MODELS]:
        parser.error(f"unknown model {invalid_names[0]!r}; choose from {valid_names}")
    datasets = Datasets(arguments.images, arguments.sst2, arguments.split)
    evaluators = dict(iterate_evaluators(arguments.tools, arguments.formats))
    print_header("Model", "Loss", "Float", *evaluators)
    for name in names:
        compare_tools(name, MODELS[name](datasets), evaluators.values())
