"""Write an export with a signature and index checks: `python -m tests.stored.manifest_3 DIR`."""

import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

import lightning_trt

IDS = torch.arange(8).view(4, 2)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(8, 16)
        self.head = nn.Linear(16, 16)

    def forward(self, ids, gain=1.0, returns_logits=False):
        logits = self.head(self.embedding(ids).mean(1)) * gain
        return logits if returns_logits else logits.softmax(1)


def write_export(directory):
    torch.manual_seed(0)
    batch = {"ids": IDS, "returns_logits": True}
    lightning_trt.quantize(Classifier(), [batch], directory / "export", baseline=False)
    np.save(directory / "result.npy", lightning_trt.load(directory / "export")(**batch))
    (directory / "export/report.html").unlink()


if __name__ == "__main__":
    write_export(Path(sys.argv[1]))
