"""YOLOv5s, written from its published layout."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class ConvBlock(nn.Sequential):
    """Convolution, batch normalisation and SiLU."""

    def __init__(self, c_in: int, c_out: int, kernel: int = 1, stride: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv2d(c_in, c_out, kernel, stride, (kernel - 1) // 2, bias=False)
        self.norm = nn.BatchNorm2d(c_out, eps=1e-3)
        self.act = nn.SiLU()


class Bottleneck(nn.Module):
    """A 1x1 and a 3x3 convolution with an optional shortcut."""

    def __init__(self, channels: int, shortcut: bool) -> None:
        super().__init__()
        self.pointwise = ConvBlock(channels, channels)
        self.spatial = ConvBlock(channels, channels, 3)
        self.shortcut = shortcut

    def forward(self, x: Tensor) -> Tensor:
        y = self.spatial(self.pointwise(x))
        return x + y if self.shortcut else y


class C3(nn.Module):
    """Cross-stage block: half of the channels bypass a chain of bottlenecks."""

    def __init__(self, c_in: int, c_out: int, depth: int = 1, shortcut: bool = False) -> None:
        super().__init__()
        half = c_out // 2
        chain = [Bottleneck(half, shortcut) for _ in range(depth)]
        self.main = nn.Sequential(ConvBlock(c_in, half), *chain)
        self.bypass = ConvBlock(c_in, half)
        self.merge = ConvBlock(c_out, c_out)

    def forward(self, x: Tensor) -> Tensor:
        return self.merge(torch.cat([self.main(x), self.bypass(x)], 1))


class SPPF(nn.Module):
    """Spatial pyramid made of three chained 5x5 max-pools."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.reduce = ConvBlock(channels, channels // 2)
        self.merge = ConvBlock(channels * 2, channels)

    def forward(self, x: Tensor) -> Tensor:
        levels = [self.reduce(x)]
        for _ in range(3):
            levels.append(F.max_pool2d(levels[-1], 5, stride=1, padding=2))
        return self.merge(torch.cat(levels, 1))


class YoloV5s(nn.Module):
    """YOLOv5s (v6 layout). Returns raw Nx255xHxW maps at strides 8, 16 and 32.

    A map's channels are 3 anchors x (x, y, w, h, objectness, 80 classes).
    """

    STRIDES = (8, 16, 32)
    ANCHORS = (
        ((10, 13), (16, 30), (33, 23)),
        ((30, 61), (62, 45), (59, 119)),
        ((116, 90), (156, 198), (373, 326)),
    )

    def __init__(self) -> None:
        super().__init__()
        self.stage3 = nn.Sequential(
            ConvBlock(3, 32, 6, 2),
            ConvBlock(32, 64, 3, 2),
            C3(64, 64, 1, shortcut=True),
            ConvBlock(64, 128, 3, 2),
            C3(128, 128, 2, shortcut=True),
        )
        self.stage4 = nn.Sequential(ConvBlock(128, 256, 3, 2), C3(256, 256, 3, shortcut=True))
        self.stage5 = nn.Sequential(
            ConvBlock(256, 512, 3, 2), C3(512, 512, 1, shortcut=True), SPPF(512)
        )
        self.lateral5 = ConvBlock(512, 256)
        self.lateral4 = nn.Sequential(C3(512, 256), ConvBlock(256, 128))
        self.out3 = C3(256, 128)
        self.down3 = ConvBlock(128, 128, 3, 2)
        self.out4 = C3(256, 256)
        self.down4 = ConvBlock(256, 256, 3, 2)
        self.out5 = C3(512, 512)
        self.heads = nn.ModuleList(nn.Conv2d(c, 255, 1) for c in (128, 256, 512))

    def add_priors(self) -> None:
        """Bias the heads so that, as after training, few cells report an object."""
        for head in self.heads:
            bias = head.bias.view(3, 85)
            bias[:, 4] -= 4.5
            bias[:, 5:] -= 3.5

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        c3 = self.stage3(images)
        c4 = self.stage4(c3)
        top5 = self.lateral5(self.stage5(c4))
        top4 = self.lateral4(torch.cat([F.interpolate(top5, scale_factor=2.0), c4], 1))
        p3 = self.out3(torch.cat([F.interpolate(top4, scale_factor=2.0), c3], 1))
        p4 = self.out4(torch.cat([self.down3(p3), top4], 1))
        p5 = self.out5(torch.cat([self.down4(p4), top5], 1))
        return tuple(head(p) for head, p in zip(self.heads, (p3, p4, p5), strict=True))
