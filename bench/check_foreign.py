"""Check what export_foreign.py wrote against ONNX Runtime, and time both.

One engine serves all of a model's inputs. The times are sums over those inputs, of the median call.
"""

import argparse
import os
import statistics
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import ingot
from cpu_timing import PAUSE_SECONDS, timed_calls
from reference import Reference, default_precision, judge

ROUNDS = 3


def time_in_turns(
    engine: ingot.Engine, reference: Reference, samples: list[dict[str, np.ndarray]], seconds: float
) -> list[float]:
    times: list[list[list[float]]] = [[[] for _ in samples] for _ in range(2)]
    for _ in range(ROUNDS):
        for run, by_sample in zip((engine.run, reference.run), times, strict=True):
            time.sleep(PAUSE_SECONDS)
            for inputs, found in zip(samples, by_sample, strict=True):
                found += timed_calls(partial(run, inputs), seconds / len(samples) / ROUNDS)
    return [sum(map(statistics.median, by_sample)) for by_sample in times]


def check(model: Path, seconds: float, precision: str, threads: int, **options: Any) -> bool:
    files = sorted(model.parent.glob(f"{model.stem}.inputs*.npz"))
    samples = [dict(np.load(file)) for file in files]
    start = time.perf_counter()
    engine = ingot.build(model, precision=precision, threads=threads, **options)
    outputs = [engine.run(inputs) for inputs in samples]
    first_seconds = time.perf_counter() - start

    reference = Reference(model, threads)
    verdicts = [
        judge(got, reference.run(inputs), precision)
        for got, inputs in zip(outputs, samples, strict=True)
    ]
    errors, within = zip(*verdicts, strict=True)

    line = (
        f"{model.stem:16} {precision}  {sum(within)} of {len(samples)} within tolerance"
        f"  worst error {max(errors):.1e}  build and first calls {first_seconds:5.1f} s"
    )
    if seconds > 0:
        ours, theirs = time_in_turns(engine, reference, samples, seconds)
        line += f"  {ours:8.2f} ms  ONNX Runtime {theirs:8.2f} ms  speed-up {theirs / ours:.2f}"
    print(line, flush=True)
    return all(within)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL.onnx")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--seconds", type=float, default=1, help="of timing for each, or 0")
    parser.add_argument("--optimization-level", type=int, default=3)
    args = parser.parse_args()
    precision = args.precision or default_precision(args.device)
    options = {"device": args.device, "optimization_level": args.optimization_level}
    passed = [
        check(model, args.seconds, precision, args.threads, **options) for model in args.models
    ]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
