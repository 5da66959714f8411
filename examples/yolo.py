"""Export a YOLO-style detector as one engine that includes box decoding, NMS and RoIAlign.

`lightning_trt.ops` returns fixed-shape outputs and the number of valid detections per image.
"""

import pytorch_lightning as pl
import torch
from canvas import make_samples
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader
from torchmetrics.detection import MeanAveragePrecision
from torchvision.ops import Conv2dNormActivation, generalized_box_iou_loss

from lightning_trt import QATCallback, TRTExportCallback, load, ops

STRIDE = 8


def compute_cell_centers(height, width, device):
    """Return the (x, y) center of each grid cell, in pixels."""
    axes = ((torch.arange(size, device=device) + 0.5) * STRIDE for size in (width, height))
    return torch.stack(torch.meshgrid(*axes, indexing="xy"), 2).flatten(0, 1)


class Yolo(nn.Module):
    """Each grid cell predicts a score and its distances to the four sides of a box."""

    def __init__(self):
        super().__init__()
        layers = [(3, 16, 3, 2), (16, 32, 3, 2), (32, 32, 3, 2), (32, 32, 3, 1)]
        self.body = nn.Sequential(*(Conv2dNormActivation(*layer) for layer in layers))
        self.head = nn.Conv2d(32, 5, 3, padding=1)

    def forward(self, images):
        grid = self.head(self.body(images))
        cells = grid.flatten(2).mT
        centers = compute_cell_centers(*grid.shape[2:], grid.device)
        distances = STRIDE * cells[..., 1:].exp()
        boxes = torch.cat([centers - distances[..., :2], centers + distances[..., 2:]], 2)
        if self.training:
            return boxes, cells[..., 0], centers
        detections = ops.nms(boxes, cells[..., 0].sigmoid(), score_threshold=0.3, max_detections=10)
        crops = ops.roi_align(images, detections.boxes, 8).unflatten(0, detections.scores.shape)
        return {
            "boxes": detections.boxes,
            "scores": detections.scores,
            "count": detections.count,
            "crops": crops,
        }


class Detector(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Yolo()
        self.mean_ap = MeanAveragePrecision()

    def training_step(self, batch):
        images, _, target_boxes = batch
        boxes, logits, centers = self.net(images)
        target_centers = (target_boxes[..., :2] + target_boxes[..., 2:]) / 2
        is_positive = (centers - target_centers).abs().amax(2) <= STRIDE
        targets = target_boxes.expand_as(boxes)[is_positive]
        box_loss = generalized_box_iou_loss(boxes[is_positive], targets, "mean")
        return box_loss + 4 * F.binary_cross_entropy_with_logits(logits, is_positive.float())

    def test_step(self, batch):
        images, _, target_boxes = batch
        detections = self.net(images)
        for index, count in enumerate(detections["count"]):
            prediction = {key: detections[key][index, :count] for key in ("boxes", "scores")}
            self.mean_ap.update(
                [prediction | {"labels": count.new_zeros(count)}],
                [{"boxes": target_boxes[index], "labels": count.new_zeros(1)}],
            )

    def on_test_epoch_end(self):
        self.log("map_50", self.mean_ap.compute()["map_50"])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 3e-3)


if __name__ == "__main__":
    pl.seed_everything(0)
    model = Detector()
    callbacks = [QATCallback(), TRTExportCallback("export")]
    trainer = pl.Trainer(
        max_epochs=3, devices=1, callbacks=callbacks, logger=False, enable_checkpointing=False
    )
    trainer.fit(model, DataLoader(make_samples(640), 16, shuffle=True))
    (metrics,) = trainer.test(model, DataLoader(make_samples(60), 16))
    ((image, _, box),) = make_samples(1)
    detections = load("export")(image[None].numpy())
    boxes = detections["boxes"][0, : detections["count"][0]]
    print(f"expected box: {box[0].tolist()}, detected boxes: {boxes.round()}")
