"""Train a UNet with its first and last layers in float, then test it on larger images."""

import pytorch_lightning as pl
import torch
from canvas import make_samples
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics.classification import BinaryJaccardIndex

from lightning_trt import QATCallback, TRTExportCallback


def make_conv_block(in_channels, out_channels):
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, 3, padding=1), nn.BatchNorm2d(out_channels), nn.ReLU()
    )


class UNet(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.stem = make_conv_block(3, 16)
        self.encoder = make_conv_block(16, 16)
        self.bottleneck = make_conv_block(16, 32)
        self.upsample = nn.ConvTranspose2d(32, 16, 2, stride=2)
        self.decoder = make_conv_block(32, 16)
        self.head = nn.Conv2d(16, 2, 1)
        self.iou = BinaryJaccardIndex()

    def forward(self, images):
        skip = self.encoder(self.stem(images))
        upsampled = self.upsample(self.bottleneck(nn.functional.max_pool2d(skip, 2)))
        return self.head(self.decoder(torch.cat([upsampled, skip], 1)))

    def training_step(self, batch):
        images, masks, _ = batch
        return nn.functional.cross_entropy(self(images), masks)

    def test_step(self, batch):
        images, masks, _ = batch
        self.iou(self(images).argmax(1), masks)
        self.log("iou", self.iou)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 3e-3)


if __name__ == "__main__":
    pl.seed_everything(0)
    model = UNet()
    callbacks = [
        QATCallback(exclude=["stem", "head"]),
        TRTExportCallback(
            "export", shapes={"images": [(1, 3, 32, 32), (16, 3, 48, 48), (16, 3, 96, 96)]}
        ),
    ]
    trainer = pl.Trainer(
        max_epochs=3, devices=1, callbacks=callbacks, logger=False, enable_checkpointing=False
    )
    trainer.fit(model, DataLoader(make_samples(640, image_size=32), 16, shuffle=True))
    trainer.test(model, DataLoader(make_samples(100, image_size=48), 16))
