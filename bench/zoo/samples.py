"""Seeded pictures and sentences for the models to read."""

import torch
import torch.nn.functional as F
from torch import Tensor

Inputs = tuple[Tensor, ...]
Size = tuple[int, ...]

BERT_VOCABULARY = 30522
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


def generator(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


def _picture(size: Size, rng: torch.Generator) -> Tensor:
    """Return a 3xHxW picture in [0, 1]: multi-scale noise under flat rectangles."""
    height, width = size
    picture = 0.45 + 0.08 * torch.randn(3, 1, 1, generator=rng) + torch.zeros(3, height, width)
    for cell in (128, 32, 8, 2):
        grid = (height // cell + 2, width // cell + 2)
        noise = torch.randn(1, 1, *grid, generator=rng) + torch.randn(1, 3, *grid, generator=rng)
        amplitude = 0.03 + 0.09 * torch.rand(1, generator=rng)
        picture += amplitude * F.interpolate(noise, (height, width), mode="bilinear")[0]
    for _ in range(8):
        top, left, tall, wide = torch.rand(4, generator=rng).tolist()
        rows = slice(int(top * height), int((top + 0.4 * tall) * height))
        columns = slice(int(left * width), int((left + 0.4 * wide) * width))
        picture[:, rows, columns].lerp_(torch.rand(3, 1, 1, generator=rng), 0.7)
    return picture.clamp(0, 1)


def unit_images(batch: int, size: Size, rng: torch.Generator) -> Inputs:
    """Return RGB images in [0, 1]."""
    return (torch.stack([_picture(size, rng) for _ in range(batch)]),)


def imagenet_images(batch: int, size: Size, rng: torch.Generator) -> Inputs:
    """Return RGB images normalised by the ImageNet mean and deviation."""
    (images,) = unit_images(batch, size, rng)
    mean, std = (torch.tensor(v).view(3, 1, 1) for v in (IMAGENET_MEAN, IMAGENET_STD))
    return ((images - mean) / std,)


def tokens(batch: int, size: Size, rng: torch.Generator) -> Inputs:
    """Return ids, attention mask and segment ids of right-padded sentence pairs."""
    (length,) = size
    positions = torch.arange(length)
    used = torch.randint(max(length // 2, 1), max(length, 2), (batch, 1), generator=rng)
    mask = (positions < used).long()
    ids = torch.randint(1000, BERT_VOCABULARY, (batch, length), generator=rng)
    return ids * mask, mask, (positions >= used // 2).long() * mask
