"""Fine-tune DistilBERT with LoRA on SST-2, in float and quantized, and test the merged export.

    python -m benchmarks.adapters DIRECTORY [--steps COUNT]

DIRECTORY contains `train.tsv` and `dev.tsv`, with a sentence, a tab and a label on each line. Both
runs start from the published SST-2 checkpoint, and train the same rank-8 adapters on the same
batches. They are tested on all development sentences, the quantized run on its exported file.
"""

import argparse
import tempfile
import time
from pathlib import Path

import peft
import pytorch_lightning as pl
import torch
import transformers

from benchmarks.common import print_header, print_row, suppress_stdout
from benchmarks.pretrained import TEXT_BATCH_SIZE, Datasets, make_token_batches
from benchmarks.trainers import Classifier, make_loader, make_trainer
from lightning_trt import QATCallback, TRTExportCallback

MODEL_ID = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


class LoraClassifier(Classifier):
    def __init__(self):
        pl.seed_everything(0, verbose=False)
        net = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL_ID)
        config = peft.LoraConfig(
            r=8, lora_alpha=16, lora_dropout=0.1, target_modules=["q_lin", "v_lin"]
        )
        super().__init__(peft.get_peft_model(net, config).train(), lr=5e-4)

    def test_step(self, batch):
        is_correct = self.compute_logits(batch[0]).argmax(1) == batch[1]
        self.log("accuracy", is_correct.float().mean(), batch_size=len(is_correct))

    def configure_optimizers(self):
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], self.lr)


def make_sentence_loader(tokenizer, samples):
    return make_loader(
        [
            (dict(zip(("input_ids", "attention_mask"), inputs, strict=True)), labels)
            for inputs, labels in make_token_batches(tokenizer, samples)
        ]
    )


def measure_accuracy(loaders, *callbacks):
    """Fit and test a new model. Return its accuracy in percent, and the CPU seconds of `fit`."""
    model = LoraClassifier()
    trainer = make_trainer(*callbacks)
    with suppress_stdout():
        start = time.process_time()
        trainer.fit(model, loaders[0])
        seconds = time.process_time() - start
        accuracy = trainer.test(model, loaders[1], verbose=False)[0]["accuracy"]
    return f"{100 * accuracy:.1f}%", f"{seconds:.0f} s"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--steps", type=int, default=48)
    arguments = parser.parse_args()
    train, dev = Datasets(Path(), arguments.directory).load_sentences(
        arguments.steps * TEXT_BATCH_SIZE
    )
    dev.sort(key=lambda sample: -len(sample[0]))  # Batches of similar lengths need less padding.
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL_ID)
    loaders = [make_sentence_loader(tokenizer, samples) for samples in (train, dev)]
    print_header("Run", "Accuracy", "`fit`", "Exported layers", "In INT8")
    print_row("Float", *measure_accuracy(loaders), "", "")
    with tempfile.TemporaryDirectory() as directory:
        export = TRTExportCallback(directory, baseline=False)
        results = measure_accuracy(loaders, QATCallback(), export)
        layers = [row for row in export.report["layers"] if row["weighted"]]
    print_row("QAT", *results, len(layers), sum(row["planned"] == "int8" for row in layers))
