"""Time each task from a decoded picture in host memory to its result in host memory.

On a GPU the bound is the network's time, plus 1.2 times the unavoidable copies, plus 0.1 ms. Those
copies are the page-locked transfers of the picture and the result, and one memcpy of each that is
pageable. They are timed with PyTorch. A detection head does not count as part of the network.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import ingot
from ingot import vision

EXAMPLES = Path(__file__).parents[1] / "examples"
HEAD = EXAMPLES / "yolov5/yolov5.prototxt"
STRETCH = {"preprocess": "imagenet", "resize": "stretch"}
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "resnet50-1": ("classify", {"preprocess": "imagenet"}),
    "yolov5s-1": ("detect", {"preprocess": "yolo", "detection_head": HEAD}),
    "detr_r50-1": ("detect", STRETCH),
    "segformer_b0-1": ("segment", STRETCH),
    "fcn_resnet101-1": ("segment", STRETCH),
    "fcn_resnet101_logits-1": ("segment", STRETCH),
    "depth_anything_v2_s-1": ("depth", {"preprocess": "depth-anything"}),
}


def median_ms(call: Callable[[], object], seconds: float) -> float:
    for _ in range(3):
        call()
    times: list[float] = []
    while len(times) < 5 or sum(times) < seconds:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def copy_ms(array: np.ndarray, upward: bool) -> tuple[float, float]:
    """Of a page-locked transfer, and of a memcpy."""
    import torch

    host = torch.from_numpy(array).pin_memory()
    pair = (host.cuda(), host) if upward else (host, host.cuda())
    times = []
    for _ in range(20):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        pair[0].copy_(pair[1], non_blocking=True)
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return statistics.median(times), median_ms(partial(np.copyto, host.numpy(), array), 0.02)


def build(case: str, args: argparse.Namespace) -> tuple[ingot.Engine, ingot.Engine]:
    """With its settings for pictures, and as the network alone."""
    options = CASES[case][1]
    make = partial(
        ingot.build,
        args.models / f"{case}.onnx",
        device=args.device,
        optimization_level=args.optimization_level,
        cache=True,
    )
    engine = make(**options)
    return engine, make() if "detection_head" in options else engine


def report(
    case: str, engines: tuple[ingot.Engine, ...], picture: np.ndarray, seconds: float
) -> bool:
    engine, network = engines
    task = CASES[case][0]
    answer = getattr(vision.Model(engine), task)
    result = answer(picture)
    total = median_ms(partial(answer, picture), seconds)
    alone = network.benchmark(iterations=max(5, int(1000 * seconds / total)))["median_ms"]
    line = f"{task:8} {case:24} network {alone:8.3f}  picture to result {total:8.3f}"
    if engine.device == "cpu":
        print(line, flush=True)
        return True
    up, memcpy_up = copy_ms(picture, upward=True)
    down, memcpy_down = copy_ms(result, upward=False) if isinstance(result, np.ndarray) else (0, 0)
    bound = alone + 1.2 * (up + down + memcpy_up + memcpy_down) + 0.1
    locked = engine.allocate_host(np.uint8, picture.shape)
    locked[...] = picture
    locked_total = median_ms(partial(answer, locked), seconds)
    print(
        f"{line} (bound {bound:.3f})  from page-locked memory {locked_total:.3f} "
        f"(bound {bound - 1.2 * memcpy_up:.3f})  transfers {up:.3f} + {down:.3f}  "
        f"memcpy {memcpy_up:.3f} + {memcpy_down:.3f}",
        flush=True,
    )
    return total <= bound


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, metavar="FOLDER", help="of CASE.onnx files")
    parser.add_argument("cases", nargs="*", metavar="CASE", default=list(CASES))
    parser.add_argument("--device", choices=("cpu", "cuda"), required=True)
    parser.add_argument("--size", type=int, nargs=2, default=(1920, 1080), metavar=("W", "H"))
    parser.add_argument("--optimization-level", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1, help="for each figure")
    parser.add_argument("--build-only", action="store_true", help="just fill the cache")
    args = parser.parse_args()
    with ThreadPoolExecutor(1 if args.optimization_level and not args.build_only else None) as pool:
        engines = list(pool.map(partial(build, args=args), args.cases))
    if args.build_only:
        return 0
    picture = np.array(Image.open(EXAMPLES / "shapes/picture.jpg").resize(args.size))
    met = [report(*pair, picture, args.seconds) for pair in zip(args.cases, engines, strict=True)]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
