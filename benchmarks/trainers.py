"""A silent Trainer, a DataLoader over collated batches, and a classifier to train."""

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

TRAINER_DEFAULTS = {
    "max_epochs": 1,
    "accelerator": "cpu",
    "devices": 1,
    "logger": False,
    "enable_checkpointing": False,
    "enable_model_summary": False,
    "enable_progress_bar": False,
}


def make_trainer(*callbacks, **options):
    return pl.Trainer(callbacks=list(callbacks), **TRAINER_DEFAULTS | options)


def make_loader(batches):
    """Return a DataLoader that yields the collated `batches` unchanged."""
    return DataLoader(batches, batch_size=None, collate_fn=lambda batch: batch)


class Classifier(pl.LightningModule):
    """A batch is `(inputs, labels)`, where `inputs` is a tensor or a dict of keyword arguments."""

    def __init__(self, net, lr=0.01):
        super().__init__()
        self.net = net
        self.lr = lr

    def compute_logits(self, inputs):
        return self.net(inputs) if torch.is_tensor(inputs) else self.net(**inputs).logits

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.compute_logits(batch[0]), batch[1])

    def test_step(self, batch):
        self.compute_logits(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)
