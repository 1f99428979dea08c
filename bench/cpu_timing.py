"""Time an engine on the CPU, in turns with ONNX Runtime and, where installed, OpenVINO."""

import importlib.util
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import ingot
from reference import Arrays, Reference

ROUNDS = 5
# Every runtime's threads spin for a while after a call, and would slow the next one down.
PAUSE_SECONDS = 0.1


def openvino_call(model: Path, inputs: Arrays, threads: int) -> Callable[[], object]:
    import openvino

    # Left to itself, OpenVINO picks BF16 where the CPU has it.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    settings["INFERENCE_NUM_THREADS"] = str(threads)
    core = openvino.Core()
    network = core.read_model(model)
    network.reshape({name: list(array.shape) for name, array in inputs.items()})
    request = core.compile_model(network, "CPU", settings).create_infer_request()
    return lambda: request.infer(inputs, share_inputs=True)


def timed_calls(call: Callable[[], object], seconds: float) -> list[float]:
    """The milliseconds of each call made in `seconds`; at least one is made."""
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while not times or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        times.append(1e3 * (time.perf_counter() - start))
    return times


def time_in_turns(model: Path, engine_path: Path, threads: int, seconds: float) -> dict[str, float]:
    """The median milliseconds of each runtime, which runs for about `seconds` in all."""
    inputs = dict(np.load(model.with_suffix(".inputs.npz")))
    engine = ingot.load(engine_path, device="cpu", threads=threads)
    reference = Reference(model, threads)
    calls: dict[str, Callable[[], object]] = {
        "ingot": lambda: engine.run(inputs),
        "onnxruntime": lambda: reference.run(inputs),
    }
    if importlib.util.find_spec("openvino"):
        calls["openvino"] = openvino_call(model, inputs, threads)
    for call in calls.values():
        call()
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            time.sleep(PAUSE_SECONDS)
            times[name] += timed_calls(call, seconds / ROUNDS)
    return {name: statistics.median(values) for name, values in times.items()}
