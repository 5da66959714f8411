"""Measure the CPU time from a ranges file to a tested engine, and file sizes, for language models.

python -m benchmarks.language_export [--ranges DIRECTORY] [MODEL ...]
"""

import argparse
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import pytorch_lightning as pl
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.common import print_header, print_row, suppress_stdout
from benchmarks.trainers import make_loader, make_trainer
from lightning_trt import QATCallback, TRTExportCallback

MODELS = {
    "DistilGPT-2": "distilbert/distilgpt2",
    "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
BATCH_COUNT = 4
BATCH_SIZE = 2
TOKEN_COUNT = 32


class LanguageModel(pl.LightningModule):
    def __init__(self, model_id):
        super().__init__()
        self.net = AutoModelForCausalLM.from_pretrained(model_id, dtype="float32")

    def test_step(self, tokens):
        self.net(input_ids=tokens, use_cache=False)


def measure_export(model_id, ranges_path, directory):
    """Export and test a model and return its table cells. Calibrate if `ranges_path` is missing."""
    text = topics["assignment"][:4000]
    tokens = AutoTokenizer.from_pretrained(model_id)(text, return_tensors="pt").input_ids[0]
    tokens = tokens[: BATCH_COUNT * BATCH_SIZE * TOKEN_COUNT]
    loader = make_loader(list(tokens.view(BATCH_COUNT, BATCH_SIZE, TOKEN_COUNT)))
    task = LanguageModel(model_id)
    has_ranges = ranges_path.exists()
    qat = QATCallback(ranges=ranges_path if has_ranges else None, module="net")
    example_input = {"input_ids": next(iter(loader)), "use_cache": False} if has_ranges else None
    export = TRTExportCallback(directory / "export", example_input=example_input)
    trainer = make_trainer(qat, export, default_root_dir=directory)
    if not has_ranges:
        qat.calibrate(trainer, task, loader)
        qat.save_ranges(ranges_path)
    start_time = time.process_time()
    export.export(trainer, task)
    export_end_time = time.process_time()
    trainer.test(task, loader, verbose=False)
    test_end_time = time.process_time()
    weight_bytes = sum(parameter.nbytes for parameter in task.parameters())
    file_bytes = sum(path.stat().st_size for path in directory.glob("export/*.onnx*"))
    return (
        f"{weight_bytes / 1e6:.0f} MB",
        len(list(directory.glob("export/*.onnx"))),
        f"{file_bytes / 1e6:.0f} MB",
        f"{file_bytes / weight_bytes:.2f}",
        f"{export_end_time - start_time:.0f} s",
        f"{test_end_time - export_end_time:.0f} s",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--ranges", type=Path, help="cache the ranges files in this directory")
    arguments = parser.parse_args()
    print_header(
        "Model", "FP32 weights", "Files", "Their size", "Over the weights", "Export", "Test"
    )
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as directory, suppress_stdout():
            ranges_path = (arguments.ranges or Path(directory)) / f"{name}.json"
            cells = measure_export(MODELS[name], ranges_path, Path(directory))
        print_row(name, *cells)
