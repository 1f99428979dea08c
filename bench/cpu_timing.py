"""Time an engine on the CPU, in turns with ONNX Runtime and, where installed, OpenVINO.

As a script it opens one runtime, and prints what that costs in time and memory.
"""

import argparse
import importlib
import importlib.util
import json
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

Arrays = Mapping[str, np.ndarray]
Call = Callable[[], object]

MOST_ROUNDS = 5
# Slow models get fewer rounds, so that theirs take about this long.
SECONDS_FOR_ROUNDS = 20
# Every runtime's threads spin for a while after a call, and would slow the next one down.
PAUSE_SECONDS = 0.1


@dataclass
class Setup:
    model: Path
    engine: Path
    inputs: Path
    threads: int
    precision: str


# Each runtime is imported only where it runs, so that it adds nothing to another's memory.


def open_ingot(setup: Setup, inputs: Arrays) -> Call:
    import ingot

    engine = ingot.load(setup.engine, device="cpu", threads=setup.threads)
    return lambda: engine.run(inputs)


def open_onnxruntime(setup: Setup, inputs: Arrays) -> Call:
    from reference import Reference

    session = Reference(setup.model, setup.threads).session
    return lambda: session.run(None, inputs)


def open_openvino(setup: Setup, inputs: Arrays) -> Call:
    import openvino

    # Left to itself, OpenVINO picks BF16 where the CPU has it.
    settings = {
        "INFERENCE_PRECISION_HINT": "bf16" if setup.precision == "bf16" else "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": str(setup.threads),
    }
    core = openvino.Core()
    network = core.read_model(setup.model)
    network.reshape({name: list(array.shape) for name, array in inputs.items()})
    request = core.compile_model(network, "CPU", settings).create_infer_request()
    return lambda: request.infer(inputs, share_inputs=True)


RUNTIMES = {"ingot": open_ingot, "onnxruntime": open_onnxruntime, "openvino": open_openvino}


def timed_calls(call: Call, seconds: float) -> list[float]:
    """The milliseconds of each call made in `seconds`; at least one is made."""
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while not times or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        times.append(1e3 * (time.perf_counter() - start))
    return times


def time_in_turns(setup: Setup, seconds: float) -> dict[str, float]:
    """The median milliseconds of each runtime, which runs for about `seconds` in all."""
    inputs = dict(np.load(setup.inputs))
    installed = [name for name in RUNTIMES if importlib.util.find_spec(name)]
    calls = {name: RUNTIMES[name](setup, inputs) for name in installed}
    warming_up = sum(timed_calls(call, 0)[0] for call in calls.values()) / 1e3
    rounds = min(max(int(SECONDS_FOR_ROUNDS / warming_up), 1), MOST_ROUNDS)
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(PAUSE_SECONDS)
            times[name] += timed_calls(call, seconds / rounds)
    return {name: statistics.median(values) for name, values in times.items()}


def footprint(runtime: str, setup: Setup) -> dict[str, float]:
    """The time to open a model and run it once, and the process's peak after a second call."""
    importlib.import_module(runtime)
    inputs = dict(np.load(setup.inputs))
    start = time.perf_counter()
    call = RUNTIMES[runtime](setup, inputs)
    call()
    first_ms = 1e3 * (time.perf_counter() - start)
    call()
    # Unlike getrusage, this leaves out the process that started this one.
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return {"first_ms": first_ms, "peak_mib": int(status["VmHWM"].split()[0]) / 1024}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runtime", choices=list(RUNTIMES))
    for name in ("model", "engine", "inputs"):
        parser.add_argument(name, type=Path)
    parser.add_argument("threads", type=int)
    parser.add_argument("precision")
    arguments = vars(parser.parse_args())
    print(json.dumps(footprint(arguments.pop("runtime"), Setup(**arguments))))


if __name__ == "__main__":
    main()
