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

import numpy as np

import ingot
from cpu_timing import PAUSE_SECONDS, timed_calls
from reference import Reference, default_precision, judge

ROUNDS = 3


def check(model: Path, device: str, precision: str, threads: int, seconds: float) -> bool:
    files = sorted(model.parent.glob(f"{model.stem}.inputs*.npz"))
    samples = [dict(np.load(file)) for file in files]
    start = time.perf_counter()
    engine = ingot.build(model, device=device, precision=precision, threads=threads)
    outputs = [engine.run(inputs) for inputs in samples]
    first_seconds = time.perf_counter() - start

    reference = Reference(model, threads)
    verdicts = [
        judge(got, reference.run(inputs), precision)
        for got, inputs in zip(outputs, samples, strict=True)
    ]
    errors, within = zip(*verdicts, strict=True)

    totals = [0.0, 0.0]
    for inputs in samples:
        times: tuple[list[float], list[float]] = [], []
        for _ in range(ROUNDS):
            for run, found in zip((engine.run, reference.run), times, strict=True):
                time.sleep(PAUSE_SECONDS)
                found += timed_calls(partial(run, inputs), seconds / len(samples) / ROUNDS)
        totals = [total + statistics.median(ms) for total, ms in zip(totals, times, strict=True)]
    ours, theirs = totals
    print(
        f"{model.stem:16} {precision}  {sum(within)} of {len(samples)} within tolerance"
        f"  worst error {max(errors):.1e}  build and first calls {first_seconds:5.1f} s"
        f"  {ours:8.2f} ms  ONNX Runtime {theirs:8.2f} ms  speed-up {theirs / ours:.2f}",
        flush=True,
    )
    return all(within)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL.onnx")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--seconds", type=float, default=1, help="of timing, for each runtime")
    args = parser.parse_args()
    precision = args.precision or default_precision(args.device)
    passed = [
        check(model, args.device, precision, args.threads, args.seconds) for model in args.models
    ]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
