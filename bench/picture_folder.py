"""Classify a folder of JPEGs with ResNet-50, through `ingot classify` and through its peer.

The peer is a PyTorch DataLoader with a compiled network on a GPU, and Pillow with ONNX Runtime on
the CPU. Ingot's time is given for the whole process, and without that of a run on eight pictures,
which leaves out starting and loading as the peer's time does.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

PHOTO = Path(__file__).parents[1] / "examples/shapes/picture.jpg"
MEAN, STD = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)
CORES = len(os.sched_getaffinity(0))
FEW = 8
PEER_BATCH = 32

# Gives the best class of each file.
Peer = Callable[[list[Path]], list[int]]


def write_pictures(folder: Path, count: int, size: tuple[int, int]) -> list[Path]:
    """Of sizes near the given one, with enough grain to compress as photos do."""
    grain = np.random.default_rng(0).normal(0, 6, (size[1] + 32, size[0] + 32, 1))
    whole = np.asarray(Image.open(PHOTO).resize(grain.shape[1::-1])) + grain
    source = Image.fromarray(whole.clip(0, 255).astype(np.uint8))

    def write(index: int) -> Path:
        left, top, right, bottom = np.random.default_rng(index).integers(0, 32, 4)
        path = folder / f"{index:05}.jpg"
        if path.exists():
            return path
        source.crop((left, top, source.width - right, source.height - bottom)).save(
            path, quality=90
        )
        return path

    folder.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor() as pool:
        return list(pool.map(write, range(count)))


def onnx_runtime_peer(model: Path) -> Peer:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = CORES
    session = onnxruntime.InferenceSession(model, options)

    def classify(path: Path) -> int:
        picture = Image.open(path).convert("RGB")
        width, height = (224 * side // min(picture.size) for side in picture.size)
        left, top = (width - 224) // 2, (height - 224) // 2
        scaled = picture.resize((width, height), Image.Resampling.BILINEAR)
        pixels = np.asarray(scaled.crop((left, top, left + 224, top + 224)), np.float32)
        batch = ((pixels / 255 - MEAN) / STD).transpose(2, 0, 1)[None]
        return int(session.run(None, {session.get_inputs()[0].name: batch})[0].argmax())

    return lambda files: [classify(path) for path in files]


def pytorch_peer() -> Peer:
    import torch
    import torchvision
    from torchvision import transforms

    torch._inductor.config.freezing = True
    net = torchvision.models.resnet50().eval().half().cuda().to(memory_format=torch.channels_last)
    compiled = torch.compile(net, mode="reduce-overhead")
    batch = torch.randn(PEER_BATCH, 3, 224, 224).half().cuda().to(memory_format=torch.channels_last)
    steps = [transforms.Resize(224), transforms.CenterCrop(224), transforms.ToTensor()]
    transform = transforms.Compose([*steps, transforms.Normalize(MEAN, STD)])

    def load(paths: list[Path]) -> torch.Tensor:
        return torch.stack([transform(Image.open(path).convert("RGB")) for path in paths])

    loaders: dict[Path, torch.utils.data.DataLoader] = {}

    @torch.no_grad()
    def classify(files: list[Path]) -> list[int]:
        # The workers stay, so that only the first pass over a folder pays for starting them.
        if files[0] not in loaders:
            loaders[files[0]] = torch.utils.data.DataLoader(
                files,
                PEER_BATCH,
                num_workers=CORES,
                collate_fn=load,
                pin_memory=True,
                persistent_workers=True,
            )
        best = []
        for pictures in loaders[files[0]]:
            batch[: len(pictures)] = pictures.cuda(non_blocking=True)
            best.append(compiled(batch)[: len(pictures)].argmax(1))
        return torch.cat(best).tolist()

    with torch.no_grad():
        for _ in range(3):
            compiled(batch)
    return classify


def run_ingot(engine: Path, files: list[Path], device: str) -> tuple[float, int, list[int]]:
    """Seconds, peak memory in MiB, and the best classes."""
    with tempfile.NamedTemporaryFile() as peak:
        # A child of this process would start with this one's peak.
        watch = (
            "import os, sys, time; start = time.perf_counter();"
            "usage = os.wait4(os.spawnvp(os.P_NOWAIT, 'ingot', sys.argv[2:]), 0)[2];"
            "open(sys.argv[1], 'w').write(f'{time.perf_counter() - start} {usage.ru_maxrss}')"
        )
        line = ["ingot", "classify", str(engine), *map(str, files), "--device", device, "--json"]
        report = subprocess.check_output([sys.executable, "-S", "-c", watch, peak.name, *line])
        seconds, kib = peak.read().split()
    return float(seconds), int(kib) // 1024, [e["results"][0]["class"] for e in json.loads(report)]


def compare(engine: Path, peer: Peer, files: list[Path], args: argparse.Namespace) -> None:
    few, whole, theirs = [], [], []
    for _ in range(args.rounds):
        few.append(run_ingot(engine, files[:FEW], args.device))
        whole.append(run_ingot(engine, files, args.device))
        start = time.perf_counter()
        best = peer(files)
        theirs.append(time.perf_counter() - start)
    (start_up, small_peak, _), (total, peak, ours) = min(few), min(whole)
    net = (total - start_up) * len(files) / (len(files) - FEW)
    print(
        f"{len(files)} JPEGs of {files[0].stat().st_size // 1000} kB: Ingot {net:.3f} s "
        f"({total:.3f} s as a process), peer {min(theirs):.3f} s ({theirs[0]:.3f} s at first), "
        f"{min(theirs) / net:.2f}x; peak memory {peak} MiB ({small_peak} for {FEW} pictures)",
        flush=True,
    )
    if args.device == "cpu":
        print(f"the same best class for {np.sum(np.equal(ours, best))}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, metavar="RESNET50.onnx")
    parser.add_argument("--device", choices=("cpu", "cuda"), required=True)
    parser.add_argument("--engine", type=Path, help="built with --preprocess imagenet")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="for the pictures")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--sizes", nargs="*", default=["500x375", "1920x1080"], metavar="WxH")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if args.count <= FEW:
        parser.error(f"--count must exceed {FEW}, the pictures that time starting up")
    with tempfile.TemporaryDirectory() as folder:
        engine = args.engine or Path(folder, "model.ingot")
        if not args.engine:
            options = ["-o", engine, "--preprocess", "imagenet", "--device", args.device]
            subprocess.run(["ingot", "build", args.model, *options], check=True)
        peer = onnx_runtime_peer(args.model) if args.device == "cpu" else pytorch_peer()
        for size in args.sizes:
            width, height = map(int, size.split("x"))
            files = write_pictures(Path(args.keep or folder, size), args.count, (width, height))
            compare(engine, peer, files, args)


if __name__ == "__main__":
    main()
