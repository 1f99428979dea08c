"""Call one engine at many shapes that it has not seen, and measure time, memory or compiling.

Each input's range is written as for --profile, without OPT. Axes with equal ranges in different
inputs move together. Float inputs are noise, and integer ones are ones.
"""

import argparse
import math
import os
import statistics
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

import ingot
from cpu_timing import PAUSE_SECONDS
from reference import Arrays, Reference, default_precision, judge

Shape = tuple[int, ...]
Ranges = dict[str, tuple[Shape, Shape]]


def parse_range(text: str) -> tuple[str, tuple[Shape, Shape]]:
    name, _, ends = text.rpartition("=")
    low, high = (tuple(map(int, end.split("x"))) for end in ends.split(":"))
    return name, (low, high)


def draw_shapes(ranges: Ranges, step: int, count: int) -> list[dict[str, Shape]]:
    """All differ. Extents go up from the lowest in steps, but those of a first axis by one."""
    axes = {
        name: [
            (position, range(low, high + 1, step if position else 1))
            for position, (low, high) in enumerate(zip(*ends, strict=True))
        ]
        for name, ends in ranges.items()
    }
    distinct = list(dict.fromkeys(axis for each in axes.values() for axis in each))
    sizes = [len(values) for _, values in distinct]
    shapes = []
    for number in np.random.default_rng(0).choice(math.prod(sizes), count, replace=False):
        places = dict(zip(distinct, np.unravel_index(number, sizes), strict=True))
        shapes.append({n: tuple(a[1][places[a]] for a in each) for n, each in axes.items()})
    return shapes


def milliseconds(run: Callable[[Arrays], object], inputs: Arrays) -> float:
    start = time.perf_counter()
    run(inputs)
    return 1e3 * (time.perf_counter() - start)


def resident_megabytes() -> float:
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 1e6


def device_megabytes() -> float:
    import torch

    free, total = torch.cuda.mem_get_info()
    return float(total - free) / 1e6


def report_added_time(engine: ingot.Engine, samples: list[Arrays]) -> None:
    added, usual = [], []
    for inputs in samples:
        first, *later = (milliseconds(engine.run, inputs) for _ in range(4))
        added.append(first - min(later))
        usual.append(min(later))
    print(
        f"a new shape adds {statistics.median(added):.2f} ms at the median and {max(added):.1f} ms"
        f" at most, to a median call of {statistics.median(usual):.2f} ms"
    )


def report_totals(engine: ingot.Engine, reference: Reference, samples: list[Arrays]) -> None:
    totals = [0.0, 0.0]
    for start in range(0, len(samples), 20):
        for turn, run in enumerate((engine.run, reference.run)):
            time.sleep(PAUSE_SECONDS)
            totals[turn] += sum(milliseconds(run, x) for x in samples[start : start + 20])
    ours, theirs = totals
    print(f"in all {ours:.0f} ms, ONNX Runtime {theirs:.0f} ms, speed-up {theirs / ours:.2f}")


def report_compilations(built: ingot.Engine, samples: Iterable[Arrays], threads: int) -> None:
    content = built.serialize()
    messages: list[str] = []
    ingot.set_log_level("debug")
    ingot.set_log_callback(lambda _, text: messages.append(text))
    start = time.perf_counter()
    engine = ingot.load(content, device=built.device, threads=threads)
    seconds = time.perf_counter() - start
    at_load = len(messages)
    for inputs in samples:
        engine.run(inputs)
    ingot.set_log_callback(None)
    plans = ["kernels in" in text for text in messages]
    print(
        f"loaded {sum(plans[:at_load])} plans in {seconds:.2f} s,"
        f" and calls compiled {sum(plans[at_load:])}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["added", "total", "memory", "compiled"])
    parser.add_argument("model", type=Path, metavar="MODEL.onnx")
    parser.add_argument("ranges", nargs="+", type=parse_range, metavar="NAME=MIN:MAX")
    parser.add_argument("--step", type=int, default=1)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--optimization-level", type=int, default=3)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    args = parser.parse_args()

    ranges = dict(args.ranges)
    shapes = draw_shapes(ranges, args.step, args.count + 1)
    typical = sorted(shapes, key=lambda each: sum(map(math.prod, each.values())))[len(shapes) // 2]
    shapes.remove(typical)
    start = time.perf_counter()
    engine = ingot.build(
        args.model,
        device=args.device,
        threads=args.threads,
        optimization_level=args.optimization_level,
        profile={name: (low, typical[name], high) for name, (low, high) in ranges.items()},
    )
    build_seconds = time.perf_counter() - start
    noise = np.random.default_rng(1).standard_normal(
        max(math.prod(high) for _, high in ranges.values()), np.float32
    )

    def inputs_of(shapes: dict[str, Shape]) -> Arrays:
        return {
            info.name: noise[: math.prod(shapes[info.name])].reshape(shapes[info.name])
            if np.dtype(info.dtype) == np.float32
            else np.ones(shapes[info.name], info.dtype)
            for info in engine.inputs
        }

    print(f"{args.model.stem} on {args.device}, {len(shapes)} shapes:", end=" ")
    if args.measure == "compiled":
        print(f"built in {build_seconds:.1f} s,", end=" ")
        report_compilations(engine, map(inputs_of, shapes), args.threads)
        return
    engine.run(inputs_of(typical))
    if args.measure == "memory":
        readings = []
        for count, each in enumerate(shapes, 1):
            engine.run(inputs_of(each))
            if count % (len(shapes) // 5) == 0:
                on_device = "" if args.device == "cpu" else f" + {device_megabytes():.0f}"
                readings.append(f"{resident_megabytes():.0f}{on_device}")
        print("MB after each fifth:", ", ".join(readings))
        return
    samples = [inputs_of(each) for each in shapes]
    reference = Reference(args.model, args.threads)
    expected = reference.run(inputs_of(typical))
    if args.measure == "added":
        report_added_time(engine, samples)
    else:
        report_totals(engine, reference, samples)
    error, _ = judge(engine.run(inputs_of(typical)), expected, default_precision(args.device))
    print(f"error at one shape {error:.1e}")


if __name__ == "__main__":
    main()
