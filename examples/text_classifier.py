"""Calibrate a pretrained Hugging Face classifier in a LightningModule, without training.

The model accepts labels and returns a loss. The loss computation falls back to PyTorch, and the
layers run as engines. The weights are downloaded from huggingface.co.
"""

import itertools

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, random_split
from torchmetrics.classification import BinaryAccuracy
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from lightning_trt import QATCallback, TRTExportCallback

MODEL_ID = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SUBJECTS = ["The film", "Its ending", "The score", "Nearly every scene", "The second half of it"]
VERB_PHRASES = ["is", "was rather", "turned out to be quite", "felt, in the end,"]
# Indexed by label: negative, then positive.
OPINIONS = [["dull", "a mess", "tiresome", "badly made"], ["moving", "a delight", "clever", "fun"]]


class SentimentClassifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = AutoModelForSequenceClassification.from_pretrained(MODEL_ID)
        self.accuracy = BinaryAccuracy()

    def forward(self, **inputs):
        return self.model(**inputs)

    def test_step(self, batch):
        self.accuracy(self(**batch).logits.argmax(1), batch["labels"])
        self.log("accuracy", self.accuracy, batch_size=len(batch["labels"]))


if __name__ == "__main__":
    pl.seed_everything(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL_ID)

    def collate_samples(samples):
        sentences, labels = zip(*samples, strict=True)
        tokens = tokenizer(
            list(sentences), padding=True, return_tensors="pt", return_token_type_ids=False
        )
        return {**tokens, "labels": torch.tensor(labels)}

    reviews = [
        (" ".join(words), label)
        for label, opinions in enumerate(OPINIONS)
        for words in itertools.product(SUBJECTS, VERB_PHRASES, opinions)
    ]
    calibration_loader, test_loader = (
        DataLoader(subset, 16, collate_fn=collate_samples)
        for subset in random_split(reviews, [128, 32])
    )
    model = SentimentClassifier()
    qat = QATCallback()
    trainer = pl.Trainer(devices=1, callbacks=[qat, TRTExportCallback("export")], logger=False)
    qat.calibrate(trainer, model, calibration_loader)
    trainer.test(model, test_loader)
