"""Train the demo's network to tell discs, squares and triangles from their background.

Needs PyTorch and a few minutes on a CPU. The script draws its own pictures, and writes
shapes.onnx, labels.txt and picture.jpg beside itself.
"""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import Tensor, nn

HERE = Path(__file__).parent
CLASSES = ("background", "disc", "square", "triangle")
SIDES = {"disc": 64, "square": 4, "triangle": 3}
MODEL_SIZE = (256, 192)  # Width and height.
TRAINING_SIZE = (96, 96)
ZOOM = 2  # Pictures are drawn larger than the network sees them.
STEPS, BATCH = 2000, 12


def draw(size: tuple[int, int], rng: np.random.Generator) -> tuple[Image.Image, Image.Image]:
    """A picture and its map of classes, both at ZOOM times `size`."""
    width, height = ZOOM * size[0], ZOOM * size[1]
    clouds = rng.uniform(60, 190, 3) + rng.normal(0, 20, (height // 64 + 1, width // 64 + 1, 3))
    picture = Image.fromarray(clouds.clip(0, 255).astype(np.uint8)).resize((width, height))
    classes = Image.new("L", picture.size)
    placed: list[tuple[float, float, float]] = []
    for _ in range(width * height // 4000):
        x, y, radius = rng.uniform(0, width), rng.uniform(0, height), ZOOM * rng.uniform(11, 24)
        colour = rng.integers(0, 256, 3)
        crowded = any(np.hypot(x - u, y - v) < 0.85 * (radius + r) for u, v, r in placed)
        if crowded or np.abs(colour - clouds.mean((0, 1))).max() < 70:
            continue
        placed.append((x, y, radius))
        label = int(rng.integers(1, len(CLASSES)))
        shape = ((x, y, radius), SIDES[CLASSES[label]], rng.uniform(0, 360))
        ImageDraw.Draw(picture).regular_polygon(*shape, fill=tuple(colour.tolist()))
        ImageDraw.Draw(classes).regular_polygon(*shape, fill=label)
    return picture, classes


def batch(count: int, size: tuple[int, int], rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    pairs = [draw(size, rng) for _ in range(count)]
    pixels = np.array([picture.resize(size, Image.Resampling.BILINEAR) for picture, _ in pairs])
    labels = np.array([classes.resize(size, Image.Resampling.NEAREST) for _, classes in pairs])
    pictures = torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255
    return pictures + 0.01 * torch.randn_like(pictures), torch.from_numpy(labels).long()


def block(c_in: int, c_out: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(c_in, c_out, 3, stride, 1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(c_out), nn.ReLU())


def doubled(x: Tensor) -> Tensor:
    return F.interpolate(x, scale_factor=2.0, mode="bilinear")


class Segmenter(nn.Module):
    """A small U-Net from RGB in [0, 1] to the logits of each class."""

    def __init__(self) -> None:
        super().__init__()
        self.down2 = block(3, 16, 2)
        self.down4 = nn.Sequential(block(16, 32, 2), block(32, 32))
        self.down8 = nn.Sequential(block(32, 48, 2), block(48, 48), block(48, 48), block(48, 32))
        self.up4 = block(64, 16)
        self.up2 = nn.Sequential(block(32, 16), nn.Conv2d(16, len(CLASSES), 1))

    def forward(self, image: Tensor) -> Tensor:
        half = self.down2(image)
        quarter = self.down4(half)
        x = self.up4(torch.cat([doubled(self.down8(quarter)), quarter], 1))
        return doubled(self.up2(torch.cat([doubled(x), half], 1)))


def main() -> None:
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    net = Segmenter()
    optimiser = torch.optim.AdamW(net.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.01, total_steps=STEPS)
    for _ in range(STEPS):
        pictures, labels = batch(BATCH, TRAINING_SIZE, rng)
        optimiser.zero_grad()
        F.cross_entropy(net(pictures), labels).backward()
        optimiser.step()
        schedule.step()

    net.eval().requires_grad_(False)
    pictures, labels = batch(32, MODEL_SIZE, rng)
    print(f"right on {(net(pictures).argmax(1) == labels).float().mean():.1%} of new pixels")
    names = {"input_names": ["image"], "output_names": ["logits"]}
    torch.onnx.export(net, (pictures[:1],), HERE / "shapes.onnx", dynamo=False, **names)
    (HERE / "labels.txt").write_text("\n".join([*CLASSES, ""]))
    draw(MODEL_SIZE, rng)[0].save(HERE / "picture.jpg", quality=92)


if __name__ == "__main__":
    main()
