"""The model of `format-2/fp8-fallback`, which 0.2.0 trained for one epoch with `formats="fp8"`.

That release used INT8 for layers without an FP8 kernel, and FP8 for convolutions of few channels.
"""

import torch
import torch.nn.functional as F
from torch import nn

from tests.harness import Task, make_image_batches
from tests.models import Lambda, make_conv_block

BATCHES = make_image_batches(4, 4, 4, 4, shape=(3, 8, 8))


def apply_functional_block(self, x):
    return (x + F.conv2d(F.conv2d(x, self.small).relu(), self.large, padding=3)).relu()


def make_task():
    """Return a task with both kinds of layer, and a module that mixes FP8 with an INT8 skip."""
    torch.manual_seed(0)
    small, large = (nn.Parameter(torch.randn(4, 4, size, size) / (2 * size)) for size in (1, 7))
    block = Lambda(apply_functional_block, small=small, large=large)
    layers = make_conv_block(3, 4), make_conv_block(4, 4, groups=4), block, nn.Conv2d(4, 4, (1, 7))
    return Task(nn.Sequential(*layers), lr=1e-6)
