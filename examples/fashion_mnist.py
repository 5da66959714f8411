"""Fine-tune a pretrained MobileNetV2 on Fashion-MNIST, once in float and once for INT8.

    python examples/fashion_mnist.py DIRECTORY

DIRECTORY contains the four gzipped IDX files of Zalando Research's Fashion-MNIST. Debian's
package `dataset-fashion-mnist` installs them. The weights are downloaded from huggingface.co.
"""

import argparse
import gzip
from pathlib import Path

import pytorch_lightning as pl
import timm
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassAccuracy

from lightning_trt import QATCallback, TRTExportCallback


class FashionMNIST(pl.LightningDataModule):
    def __init__(self, directory, train_size=6000, image_size=64, batch_size=64):
        super().__init__()
        self.directory = directory
        self.train_size = train_size
        self.image_size = image_size
        self.batch_size = batch_size

    def read_split(self, split, sample_count=None):
        def read_idx_file(name, header_bytes):
            path = self.directory / f"{split}-{name}-ubyte.gz"
            payload = gzip.decompress(path.read_bytes())[header_bytes:]
            return torch.frombuffer(bytearray(payload), dtype=torch.uint8)

        images = read_idx_file("images-idx3", 16).view(-1, 1, 28, 28)[:sample_count]
        images = F.interpolate(images / 128 - 1, self.image_size, mode="bilinear")
        return TensorDataset(images, read_idx_file("labels-idx1", 8)[:sample_count].long())

    def train_dataloader(self):
        dataset = self.read_split("train", self.train_size)
        return DataLoader(dataset, self.batch_size, shuffle=True, drop_last=True)

    def test_dataloader(self):
        return DataLoader(self.read_split("t10k"), 100)


class Classifier(pl.LightningModule):
    def __init__(self, model_name="mobilenetv2_100.ra_in1k", pretrained=True, lr=2e-3):
        super().__init__()
        self.net = timm.create_model(model_name, pretrained, in_chans=1, num_classes=10)
        self.lr = lr
        self.accuracy = MulticlassAccuracy(10, average="micro")

    def training_step(self, batch):
        images, labels = batch
        return F.cross_entropy(self.net(images), labels)

    def test_step(self, batch):
        images, labels = batch
        self.accuracy(self.net(images), labels)
        self.log("accuracy", self.accuracy)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), fused=True)
        step_count = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.lr, total_steps=step_count)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def train_and_test(datamodule, callbacks):
    pl.seed_everything(0)
    model = Classifier()
    trainer = pl.Trainer(
        max_epochs=3, devices=1, callbacks=callbacks, logger=False, enable_checkpointing=False
    )
    trainer.fit(model, datamodule)
    return trainer.test(model, datamodule, verbose=False)[0]["accuracy"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    datamodule = FashionMNIST(parser.parse_args().directory)
    float_accuracy = train_and_test(datamodule, [])
    int8_accuracy = train_and_test(datamodule, [QATCallback(), TRTExportCallback("export")])
    print(f"float: {float_accuracy:.2%}\nINT8:  {int8_accuracy:.2%}")
