"""Export torchvision's Faster R-CNN with an FPN as one engine, from images to detections."""

import pytorch_lightning as pl
import torch
from canvas import make_samples
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics.detection import MeanAveragePrecision
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.ops import Conv2dNormActivation

from lightning_trt import QATCallback, TRTExportCallback, load


class Detector(pl.LightningModule):
    def __init__(self):
        super().__init__()
        channels = [(3, 16), (16, 32), (32, 64)]
        body = nn.Sequential(*(Conv2dNormActivation(*pair, stride=2) for pair in channels))
        self.net = FasterRCNN(
            BackboneWithFPN(body, {"1": "0", "2": "1"}, [32, 64], 32),
            num_classes=2,
            rpn_anchor_generator=AnchorGenerator([(16,), (24,), (32,)], [(1.0,)] * 3),
            min_size=64,
            max_size=64,
            rpn_post_nms_top_n_train=32,
            rpn_post_nms_top_n_test=32,
        )
        self.mean_ap = MeanAveragePrecision()

    def training_step(self, batch):
        images, targets = batch
        return sum(self.net(images, targets).values())

    def test_step(self, batch):
        images, targets = batch
        self.mean_ap.update(self.net(images), targets)

    def on_test_epoch_end(self):
        self.log("map_50", self.mean_ap.compute()["map_50"])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-3)


def collate_samples(samples):
    targets = [{"boxes": box, "labels": torch.tensor([1])} for *_, box in samples]
    return [image for image, *_ in samples], targets


if __name__ == "__main__":
    pl.seed_everything(0)
    model = Detector()
    callbacks = [QATCallback(), TRTExportCallback("export")]
    trainer = pl.Trainer(
        max_epochs=3, devices=1, callbacks=callbacks, logger=False, enable_checkpointing=False
    )
    trainer.fit(model, DataLoader(make_samples(320), 8, shuffle=True, collate_fn=collate_samples))
    trainer.test(model, DataLoader(make_samples(60), 8, collate_fn=collate_samples))
    (detections,) = load("export")([make_samples(1, image_size=80)[0][0].numpy()])
    print(detections["boxes"][:1], detections["scores"][:1])
