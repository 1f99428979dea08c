"""Time the runtime around a GPU engine: `enqueue`, `run` on NumPy arrays, and the queue.

Needs CuPy, which times the copies that no runtime can avoid.
"""

import argparse
import statistics
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any

import cupy
import numpy as np
from numpy.typing import NDArray

import ingot

type Arrays = dict[str, NDArray[Any]]


def median_us(sample: Callable[[], float], seconds: float) -> float:
    """The median of what `sample` gives, without the first quarter, which warms up."""
    end = time.perf_counter() + seconds
    samples: list[float] = []
    while len(samples) < 12 or time.perf_counter() < end:
        samples.append(sample())
    return statistics.median(samples[len(samples) // 4 :])


def on_host(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return 1e6 * (time.perf_counter() - start)


def page_locked(engine: ingot.Engine, arrays: Arrays) -> Arrays:
    copies = {name: engine.allocate_host(x.dtype, x.shape) for name, x in arrays.items()}
    for name, x in arrays.items():
        np.copyto(copies[name], x)
    return copies


def on_device(engine: ingot.Engine, arrays: Arrays) -> dict[str, ingot.Tensor]:
    return {name: engine.to_device(x) for name, x in arrays.items()}


def unavoidable_us(
    engine: ingot.Engine, arrays: Arrays, direction: int, seconds: float
) -> tuple[float, float]:
    """The page-locked transfers of these arrays, and one memcpy of each."""
    locked, resident = page_locked(engine, arrays), on_device(engine, arrays)
    stream, start, end = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Event(), cupy.cuda.Event()
    order = 1 if direction == cupy.cuda.runtime.memcpyHostToDevice else -1
    moves = [
        (*(resident[name].address, x.ctypes.data)[::order], x.nbytes) for name, x in locked.items()
    ]

    def transfer() -> float:
        start.record(stream)
        for move in moves:
            cupy.cuda.runtime.memcpyAsync(*move, direction, stream.ptr)
        end.record(stream)
        end.synchronize()
        return 1000 * cupy.cuda.get_elapsed_time(start, end)

    def memcpy() -> float:
        pairs = [(locked[name], x)[::order] for name, x in arrays.items()]
        return sum(on_host(partial(np.copyto, to, source)) for to, source in pairs)

    return median_us(transfer, seconds), median_us(memcpy, seconds)


def report_enqueue(engine: ingot.Engine, inputs: Arrays, outputs: Arrays, seconds: float) -> None:
    context = engine.context()
    sets = deque((on_device(engine, inputs), on_device(engine, outputs)) for _ in range(2))

    def sample(step: int) -> float:
        sets.rotate(step)
        context.wait()
        return on_host(lambda: context.enqueue(*sets[0]))

    same, new = (median_us(partial(sample, step), seconds) for step in (0, 1))
    print(f"  enqueue  {same:.1f} us of host time, {new:.1f} us with new addresses")


def report_run(engine: ingot.Engine, inputs: Arrays, outputs: Arrays, seconds: float) -> None:
    call = median_us(lambda: on_host(lambda: engine.run(inputs)), seconds / 4)
    calls = max(50, round(1e6 * seconds / call))
    kernels = 1000 * engine.benchmark(inputs, iterations=calls, warmup=20)["median_ms"]
    up = unavoidable_us(engine, inputs, cupy.cuda.runtime.memcpyHostToDevice, seconds / 4)
    down = unavoidable_us(engine, outputs, cupy.cuda.runtime.memcpyDeviceToHost, seconds / 4)
    transfers, memcpys = up[0] + down[0], up[1] + down[1]
    run = median_us(lambda: on_host(lambda: engine.run(inputs)), seconds)
    context, locked = engine.context(), page_locked(engine, inputs)
    borrowing = median_us(lambda: on_host(lambda: context.run_borrowing(locked)), seconds)
    print(
        f"  run      {run:.0f} us = kernels {kernels:.0f}"
        f" + {(run - kernels) / (transfers + memcpys):.2f} x (transfers {transfers:.0f}"
        f" + memcpy {memcpys:.0f}); {borrowing:.0f} us page-locked and borrowing"
    )


def calls_per_second(
    step: Callable[[], object], drain: Callable[[], object], seconds: float
) -> float:
    for duration in (seconds / 4, seconds):
        start, calls = time.perf_counter(), 0
        while time.perf_counter() - start < duration:
            step()
            calls += 1
        drain()
    return calls / (time.perf_counter() - start)


def resident_rate(
    engine: ingot.Engine, inputs: Arrays, outputs: Arrays, streams: int, seconds: float
) -> float:
    """With every tensor on the device, and the GPU never waiting for the host."""
    lanes = [
        (engine.context(), on_device(engine, inputs), on_device(engine, outputs))
        for _ in range(streams)
    ]
    rate = 0.0
    # The first pass builds the graphs, and the second finds how many calls fill the time.
    for fixed_rounds in (2, 4, None):
        rounds = fixed_rounds or max(4, round(rate * seconds / streams))
        start = time.perf_counter()
        for context, sources, results in lanes * rounds:
            context.enqueue(sources, results)
        for context, _, _ in lanes:
            context.wait()
        rate = rounds * streams / (time.perf_counter() - start)
    return rate


def queue_rate(
    engine: ingot.Engine, inputs: Arrays, outputs: Arrays, seconds: float, **options: Any
) -> float:
    most_pending = 32
    locked = page_locked(engine, inputs)
    pending: deque[Future[Arrays]] = deque()

    def step() -> None:
        pending.append(queue.submit(locked))
        if len(pending) > most_pending:
            pending.popleft().result()

    with ingot.Queue(engine, max_batch_size=1, **options) as queue:
        rate = calls_per_second(step, lambda: [each.result() for each in pending], seconds)
    for future in pending:
        np.testing.assert_equal(future.result(), outputs)
    return rate


def report_queue(engine: ingot.Engine, inputs: Arrays, outputs: Arrays, seconds: float) -> None:
    rate = queue_rate(engine, inputs, outputs, seconds)
    print(f"  queue    {rate:.0f} calls/s from page-locked inputs")
    for streams in (1, 2, 4, 6, 8, 16):
        resident = resident_rate(engine, inputs, outputs, streams, seconds)
        share = f"{rate / resident:.0%} of {resident:.0f}"
        print(f"           {share} on {streams} device-resident stream(s)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engines", nargs="+", type=Path)
    parser.add_argument("--seconds", type=float, default=1, help="for each figure")
    parser.add_argument("--zero-copy", action="store_true", default=None)
    arguments = parser.parse_args()
    for path in arguments.engines:
        engine = ingot.load(path, "cuda", zero_copy=arguments.zero_copy)
        inputs = engine.random_inputs()
        outputs = engine.run(inputs)
        print(f"{engine.name} on {engine.device_name}")
        for report in (report_enqueue, report_run, report_queue):
            report(engine, inputs, outputs, arguments.seconds)


if __name__ == "__main__":
    main()
