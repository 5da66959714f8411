"""Train a small residual network on handwritten digits, then test its INT8 engine.

The data is scikit-learn's copy of the UCI digits, so nothing is downloaded.
"""

import pytorch_lightning as pl
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split
from torchmetrics.classification import MulticlassAccuracy

from lightning_trt import QATCallback, TRTExportCallback


def make_conv_block(in_channels, out_channels, stride=1):
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, 3, stride, padding=1, bias=False),
        nn.BatchNorm2d(out_channels),
    )


class ResidualBlock(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.conv1 = make_conv_block(channels, channels)
        self.conv2 = make_conv_block(channels, channels)

    def forward(self, x):
        return torch.relu(x + self.conv2(torch.relu(self.conv1(x))))


class DigitClassifier(pl.LightningModule):
    """A standard LightningModule with no quantization code."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            *(make_conv_block(1, 32), nn.ReLU(), ResidualBlock(32)),
            *(make_conv_block(32, 64, stride=2), nn.ReLU(), ResidualBlock(64)),
            *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)),
        )
        self.accuracy = MulticlassAccuracy(10, average="micro")

    def forward(self, images):
        return self.net(images)

    def training_step(self, batch):
        images, labels = batch
        return nn.functional.cross_entropy(self(images), labels)

    def test_step(self, batch):
        images, labels = batch
        self.accuracy(self(images), labels)
        self.log("accuracy", self.accuracy)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        step_count = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=step_count)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def train_and_test(callbacks):
    """Train and test with a fixed seed, and return the model and its accuracy."""
    pl.seed_everything(0, verbose=False)
    images, labels = load_digits(return_X_y=True)
    images = torch.tensor(images / 16, dtype=torch.float32).view(-1, 1, 8, 8)
    train_set, test_set = random_split(TensorDataset(images, torch.tensor(labels)), [0.7, 0.3])

    model = DigitClassifier()
    trainer = pl.Trainer(
        max_epochs=6,
        devices=1,
        callbacks=callbacks,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, DataLoader(train_set, batch_size=32, shuffle=True))
    (metrics,) = trainer.test(model, DataLoader(test_set, batch_size=32), verbose=False)
    return model, metrics["accuracy"]


if __name__ == "__main__":
    model, float_accuracy = train_and_test([])
    export = TRTExportCallback("export")
    _, int8_accuracy = train_and_test([QATCallback(), export])

    float_bytes = sum(tensor.nbytes for tensor in model.state_dict().values())
    int8_bytes = export.onnx_path.stat().st_size
    print(f"float: accuracy {float_accuracy:.2%}, weights {float_bytes / 1e3:.0f} kB")
    print(f"INT8:  accuracy {int8_accuracy:.2%}, model.onnx {int8_bytes / 1e3:.0f} kB")
