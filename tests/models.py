"""Small networks in common architectural styles."""

import torch
import torch.nn.functional as F
from torch import nn


def make_conv_block(
    in_channels, out_channels, kernel_size=3, stride=1, activation=nn.ReLU, groups=1
):
    layer = nn.Conv2d(
        in_channels, out_channels, kernel_size, stride, kernel_size // 2, groups=groups, bias=False
    )
    return nn.Sequential(layer, nn.BatchNorm2d(out_channels), activation())


def make_silu_block(in_channels, out_channels, kernel_size=1, stride=1):
    return make_conv_block(in_channels, out_channels, kernel_size, stride, nn.SiLU)


class ResidualBlock(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        # The stored checkpoints contain these attribute names.
        self.a = make_conv_block(width, width)
        self.b = make_conv_block(width, width, activation=nn.Identity)

    def forward(self, x):
        out = self.b(self.a(x))
        out += x
        return out.relu()


class SmallResNet(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.stem = make_conv_block(3, width)
        self.block = ResidualBlock(width)
        self.head = nn.Linear(width, 16)

    def forward(self, x):
        return self.head(self.block(self.stem(x)).mean((2, 3)))


class UNet(nn.Module):
    """A U-Net whose output has twice the resolution of its input."""

    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(3, 16, 3, padding=1)
        self.encode = make_conv_block(16, 16)
        self.middle = make_conv_block(16, 32)
        self.decode = make_conv_block(28, 16)
        self.up = nn.ConvTranspose2d(32, 12, 2, stride=2)
        self.refine = make_conv_block(16, 16)
        self.last = nn.Conv2d(16, 3, 3, padding=1)

    def forward(self, x):
        skip = self.encode(self.first(x))
        x = self.up(self.middle(F.max_pool2d(skip, 2)))
        x = self.decode(torch.cat([x, skip], 1))
        return self.last(self.refine(F.interpolate(x, scale_factor=2, mode="bilinear")))


class SEBlock(nn.Module):
    """A pre-activation residual block with squeeze-and-excitation."""

    def __init__(self, width):
        super().__init__()
        self.body = nn.Sequential(
            nn.BatchNorm2d(width),
            nn.Conv2d(width, width, 3, padding=1),
            nn.PReLU(width),
            make_conv_block(width, width, activation=nn.Identity),
        )
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool2d(1),
            nn.Conv2d(width, 8, 1),
            nn.ReLU(),
            nn.Conv2d(8, width, 1),
            nn.Sigmoid(),
        )

    def forward(self, x):
        features = self.body(x)
        return x + features * self.gate(features)


class SEResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = make_conv_block(3, 16, activation=nn.PReLU)
        self.blocks = nn.Sequential(SEBlock(16), SEBlock(16))
        self.embed = nn.Linear(16 * 4 * 4, 32)
        self.head = nn.Sequential(nn.Flatten(), self.embed, nn.BatchNorm1d(32))

    def forward(self, x):
        return self.head(F.adaptive_avg_pool2d(self.blocks(self.stem(x)), 4))


class CrossStage(nn.Module):
    """YOLOv5's cross-stage partial block."""

    def __init__(self, in_channels, out_channels):
        super().__init__()
        branch_width = out_channels // 2
        self.left = make_silu_block(in_channels, branch_width)
        self.right = make_silu_block(in_channels, branch_width)
        self.inner = nn.Sequential(
            make_silu_block(branch_width, branch_width),
            make_silu_block(branch_width, branch_width, 3),
        )
        self.merge = make_silu_block(out_channels, out_channels)

    def forward(self, x):
        left = self.left(x)
        return self.merge(torch.cat([left + self.inner(left), self.right(x)], 1))


class PyramidPooling(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.reduce = make_silu_block(width, width // 2)
        self.merge = make_silu_block(2 * width, width)
        self.pool = nn.MaxPool2d(5, 1, 2)

    def forward(self, x):
        levels = [self.reduce(x)]
        for _ in range(3):
            levels.append(self.pool(levels[-1]))
        return self.merge(torch.cat(levels, 1))


class Yolo(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.fine = nn.Sequential(
            make_silu_block(3, width, 3, 2),
            make_silu_block(width, 2 * width, 3, 2),
            CrossStage(2 * width, 2 * width),
        )
        self.coarse = nn.Sequential(
            make_silu_block(2 * width, 4 * width, 3, 2),
            CrossStage(4 * width, 4 * width),
            PyramidPooling(4 * width),
        )
        self.up = nn.Upsample(scale_factor=2)
        self.neck = CrossStage(6 * width, 2 * width)
        self.heads = nn.ModuleList([nn.Conv2d(2 * width, 18, 1), nn.Conv2d(4 * width, 18, 1)])

    def forward(self, x):
        fine = self.fine(x)
        coarse = self.coarse(fine)
        fine = self.neck(torch.cat([self.up(coarse), fine], 1))
        return [head(level) for head, level in zip(self.heads, (fine, coarse), strict=True)]


class BranchingNet(nn.Module):
    """Has data-dependent control flow: the input's mean selects `bright` or `dark`."""

    def __init__(self):
        super().__init__()
        self.stem = make_conv_block(3, 16)
        self.bright = ResidualBlock()
        self.dark = ResidualBlock()

    def forward(self, x):
        features = self.stem(x)
        if x.mean() > 0:
            return self.bright(features)
        return -self.dark(features)


class Encoder(nn.Module):
    def __init__(self, layer_count=2):
        super().__init__()
        self.embed = nn.Embedding(50, 32)
        layer = nn.TransformerEncoderLayer(
            32, 2, 64, dropout=0.0, activation="gelu", batch_first=True
        )
        self.encoder = nn.TransformerEncoder(layer, layer_count, enable_nested_tensor=False)

    def forward(self, tokens, padding=None):
        return self.encoder(self.embed(tokens), src_key_padding_mask=padding)


class Lambda(nn.Module):
    """A module with the attributes `members`, which computes `function(self, *inputs)`."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *inputs):
        return self.function(self, *inputs)


class Inception(nn.Module):
    """One tensor is the input of a convolution, an average pool and a max pool."""

    def __init__(self):
        super().__init__()
        self.stem = make_conv_block(3, 16)
        self.last = nn.Conv2d(48, 16, 1)
        self.branches = nn.ModuleList(
            nn.Sequential(pool, make_conv_block(16, 16, 1))
            for pool in (nn.Identity(), nn.AvgPool2d(3, 1, 1), nn.MaxPool2d(3, 1, 1))
        )

    def forward(self, x):
        x = self.stem(x)
        return self.last(F.max_pool2d(torch.cat([branch(x) for branch in self.branches], 1), 2))
