"""A U-Net of the kind that diffusion models use: GroupNorm, SiLU and residual blocks."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _norm_act_conv(c_in: int, c_out: int) -> list[nn.Module]:
    return [nn.GroupNorm(32, c_in), nn.SiLU(), nn.Conv2d(c_in, c_out, 3, padding=1)]


class Residual(nn.Module):
    """Two pre-activated convolutions around a shortcut."""

    def __init__(self, c_in: int, c_out: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(*_norm_act_conv(c_in, c_out), *_norm_act_conv(c_out, c_out))
        self.shortcut = nn.Identity() if c_in == c_out else nn.Conv2d(c_in, c_out, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.shortcut(x) + self.branch(x)


class UNet(nn.Module):
    """Maps a picture to three channels of the same size, which must be a multiple of 8."""

    def __init__(self, widths: tuple[int, ...] = (64, 128, 256, 512)) -> None:
        super().__init__()
        steps = list(pairwise(widths))
        self.stem = nn.Conv2d(3, widths[0], 3, padding=1)
        self.encoders = nn.ModuleList(Residual(fine, fine) for fine, _ in steps)
        self.reducers = nn.ModuleList(nn.Conv2d(fine, coarse, 3, 2, 1) for fine, coarse in steps)
        self.middle = Residual(widths[-1], widths[-1])
        self.decoders = nn.ModuleList(Residual(fine + coarse, fine) for fine, coarse in steps[::-1])
        self.head = nn.Sequential(*_norm_act_conv(widths[0], 3))

    def forward(self, x: Tensor) -> Tensor:
        x, skips = self.stem(x), []
        for encoder, reducer in zip(self.encoders, self.reducers, strict=True):
            skips.append(encoder(x))
            x = reducer(skips[-1])
        x = self.middle(x)
        for decoder in self.decoders:
            x = decoder(torch.cat([F.interpolate(x, scale_factor=2.0), skips.pop()], 1))
        return self.head(x)
