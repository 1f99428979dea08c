"""Call one engine from many threads, check every answer, and watch the process's memory."""

import argparse
import ctypes
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import numpy as np
import onnx
from onnx import numpy_helper

import ingot

WIDTH = 64
ROUNDS = 10
MOST_GROWTH_MIB = 2


def perceptron(first: np.ndarray, second: np.ndarray) -> onnx.ModelProto:
    model = onnx.parser.parse_model(
        f"""<ir_version: 9, opset_import: ["": 18]>
        soak (float[batch, {WIDTH}] x) => (float[batch, {WIDTH}] y) {{
            hidden = MatMul(x, first)
            active = Relu(hidden)
            y = MatMul(active, second)
        }}"""
    )
    weights = {"first": first, "second": second}
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    return model


def host_mib() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def gpu_mib(index: int) -> float:
    """What all processes use of a GPU."""
    driver = ctypes.CDLL("libcuda.so.1")
    context, free, total = ctypes.c_void_p(), ctypes.c_size_t(), ctypes.c_size_t()
    if (
        driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), index)
        or driver.cuCtxSetCurrent(context)
        or driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
    ):
        sys.exit("the driver does not tell the GPU's free memory")
    return (total.value - free.value) / 2**20


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--threads", type=int, default=16)
    parser.add_argument("--calls", type=int, default=1_000_000)
    arguments = parser.parse_args()

    # Small whole numbers are exact in every precision, so each answer is known to the bit.
    random = np.random.default_rng(0)
    first, second = random.integers(-1, 2, (2, WIDTH, WIDTH)).astype(np.float32)
    profile = {"x": ((2, WIDTH), (3, WIDTH), (4, WIDTH))}
    engine = ingot.build(
        perceptron(first, second), device=arguments.device, profile=profile, optimization_level=0
    )
    inputs = [random.integers(-2, 3, (2 + i % 3, WIDTH)).astype(np.float32) for i in range(101)]
    cases = [([x], (np.maximum(x @ first, 0) @ second + 0).tobytes()) for x in inputs]
    share = -(-arguments.calls // (ROUNDS * arguments.threads))

    def count_wrong(thread: int) -> int:
        turns = (cases[(7 * thread + call) % len(cases)] for call in range(share))
        return sum(engine.run(x)["y"].tobytes() != expected for x, expected in turns)

    def fill_the_pool(_: int) -> None:
        barrier.wait()
        for _ in range(3):
            engine.run([long_call])

    # The engine makes a context only when all that it has are busy, which short calls seldom cause.
    barrier, long_call = Barrier(arguments.threads), np.zeros((20_000, WIDTH), np.float32)
    wrong, levels, start = 0, [], time.perf_counter()
    with ThreadPoolExecutor(arguments.threads) as pool:
        list(pool.map(fill_the_pool, range(arguments.threads)))
        for done in range(1, ROUNDS + 1):
            wrong += sum(pool.map(count_wrong, range(arguments.threads)))
            on_gpu = 0 if engine.device == "cpu" else gpu_mib(int(engine.device.split(":")[1]))
            levels.append((host_mib(), on_gpu))
            print(
                f"{done * share * arguments.threads:>9} calls, {time.perf_counter() - start:.1f} s,"
                f" {wrong} wrong, host {levels[-1][0]:.1f} MiB, GPU {on_gpu:.1f} MiB"
            )
    # In the first rounds, the contexts meet their shapes.
    growth = np.subtract(levels[-1], levels[2])
    return int(wrong > 0 or growth.max() > MOST_GROWTH_MIB)


if __name__ == "__main__":
    sys.exit(main())
