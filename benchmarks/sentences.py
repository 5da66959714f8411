"""Evaluate the export of a fine-tuned DistilBERT on all of SST-2's development sentences.

    python -m benchmarks.sentences DIRECTORY

DIRECTORY contains `train.tsv` and `dev.tsv`, with a sentence, a tab and a label on each line. The
model is calibrated on 128 training sentences, then called from a new process. The last batch is
padded to `MAX_TOKEN_COUNT`, the maximum of the shape profile.
"""

import argparse
import tempfile
from pathlib import Path

import torch
from torch.nn import functional as F

import lightning_trt
from benchmarks.common import print_header, print_row
from benchmarks.pretrained import MODELS, Datasets, compute_top1
from benchmarks.serving import call_in_subprocess

MAX_TOKEN_COUNT = 128

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    task = MODELS["distilbert"](Datasets(Path(), parser.parse_args().directory))
    calibration_calls, test_calls = (
        [dict(zip(("input_ids", "attention_mask"), inputs, strict=True)) for inputs, _ in batches]
        for batches in (task.calibration_batches, task.test_batches)
    )
    for key, tensor in test_calls[-1].items():
        test_calls[-1][key] = F.pad(tensor, (0, MAX_TOKEN_COUNT - tensor.shape[1]))
    shapes = {"input_ids": [(1, 2), (16, 48), (16, MAX_TOKEN_COUNT)]}
    with tempfile.TemporaryDirectory() as directory:
        lightning_trt.quantize(
            task.net.net, calibration_calls, directory, shapes=shapes, baseline=False
        )
        outputs = call_in_subprocess(directory, test_calls)
    logits = torch.cat([output["logits"] for output in outputs])
    max_lengths = (
        max(call["input_ids"].shape[1] for call in calls)
        for calls in (calibration_calls, test_calls)
    )
    print_header("Answered", "Most tokens: calibrated / called", "Float", "`load`", "Agreement")
    print_row(
        f"{len(logits)} of {len(task.labels)}",
        " / ".join(map(str, max_lengths)),
        f"{compute_top1(task.float_outputs, task.labels):.1f}%",
        f"{compute_top1(logits, task.labels):.1f}%",
        f"{task.compute_agreement(logits):.1f}%",
    )
