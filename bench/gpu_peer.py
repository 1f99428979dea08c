"""Time the zoo's models in PyTorch on a GPU: the peer that the CUDA back end must beat.

    gpu_peer.py resnet50-1 vit_b16-8 ... [--mode default|max-autotune] [--json FILE]

Each case runs in FP16 and channels-last with cuDNN autotuning: eagerly, as one CUDA
graph, and compiled (Inductor, frozen weights) as one CUDA graph. Inputs and outputs
stay on the device. Cases compile side by side, one process each, but every timing is
taken with the GPU to itself. Side-by-side tuning is noisy, so count the best of both modes.
"""

import argparse
import json
import multiprocessing
import statistics
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from cases import split_case

COLUMNS = ("gflop", "eager_ms", "graph_ms", "compiled_ms", "kernels", "compile_s", "rel_error")


def median_ms(call: Callable[[], Any], seconds: float = 0.4) -> float:
    """Median device time of one call, each call waited for before the next."""
    import torch

    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    times: list[float] = []
    deadline = time.monotonic() + seconds
    while len(times) < 20 or time.monotonic() < deadline:
        start.record()
        call()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return statistics.median(times[len(times) // 4 :])


def captured(call: Callable[[], Any]) -> Callable[[], None]:
    """Capture `call` as a CUDA graph and return its replay."""
    import torch

    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            call()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph.replay


def kernel_times(call: Callable[[], Any]) -> list[tuple[str, int, float]]:
    """Name, launch count and total microseconds of each kernel in one call."""
    import torch

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    rows = [(e.key[:110], e.count, e.device_time_total) for e in profile.key_averages()]
    return sorted((row for row in rows if row[2] > 0), key=lambda row: -row[2])


def first_output(outputs: Any) -> Any:
    return (outputs[0] if isinstance(outputs, (tuple, list)) else outputs).float()


def measure(case: str, mode: str, cores: int, compiled_only: bool, pipe: Connection) -> None:
    """Run one case. Each step waits for the parent's word and answers with its figures."""
    import torch
    import torch._inductor.config as inductor
    from torch.utils.flop_counter import FlopCounterMode

    from zoo.weights import build

    torch.set_num_threads(min(cores, 2))
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False
    inductor.freezing = True
    inductor.compile_threads = cores
    name, batch, size = split_case(case)
    model, examples = build(name, batch, size=size)
    model, inputs = model.cuda().requires_grad_(False), [x.cuda() for x in examples]
    reference = first_output(model(*inputs))
    model = model.half().to(memory_format=torch.channels_last)
    inputs = [
        x.half().contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x
        for x in inputs
    ]
    fast = torch.compile(model, mode=f"{mode}-no-cudagraphs" if mode != "default" else None)

    def time_eager() -> dict[str, Any]:
        with FlopCounterMode(display=False) as counter:
            model(*inputs)
        return {
            "gflop": counter.get_total_flops() / 1e9,
            "eager_ms": median_ms(lambda: model(*inputs)),
        }

    def time_graph() -> dict[str, Any]:
        return {"graph_ms": median_ms(captured(lambda: model(*inputs)))}

    def compile_model() -> dict[str, Any]:
        began = time.monotonic()
        error = (first_output(fast(*inputs)) - reference).norm() / reference.norm()
        return {"compile_s": time.monotonic() - began, "rel_error": error.item()}

    def time_compiled() -> dict[str, Any]:
        replay = captured(lambda: fast(*inputs))
        milliseconds, kernels = median_ms(replay), kernel_times(replay)
        count = sum(row[1] for row in kernels)
        return {"compiled_ms": milliseconds, "kernels": count, "profile": kernels[:12]}

    def tune_convolutions() -> dict[str, Any]:
        """cuDNN keeps its choices, so it must make them while the GPU is otherwise idle."""
        torch.backends.cudnn.benchmark = True
        model(*inputs)
        torch.cuda.synchronize()
        return {}

    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    pipe.send({})
    uncompiled = () if compiled_only else (time_eager, time_graph)
    for step in (tune_convolutions, *uncompiled, compile_model, time_compiled):
        pipe.recv()
        try:
            figures = step()
            torch.cuda.empty_cache()  # The other cases need the memory.
            pipe.send(figures)
        except Exception as error:  # One failing step must not lose the other figures.
            pipe.send({f"{step.__name__}_failed": repr(error)[:300]})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("cases", nargs="+", metavar="MODEL-BATCH[-SIZE]")
    parser.add_argument("--mode", choices=("default", "max-autotune"), default="default")
    parser.add_argument("--compiled-only", action="store_true", help="time nothing uncompiled")
    parser.add_argument("--compile-limit", type=float, default=3600, metavar="SECONDS")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()

    context = multiprocessing.get_context("spawn")
    cores = max(multiprocessing.cpu_count() // len(args.cases), 1)
    workers = {}
    for case in args.cases:
        ours, theirs = context.Pipe()
        process = context.Process(
            target=measure, args=(case, args.mode, cores, args.compiled_only, theirs)
        )
        process.start()
        theirs.close()
        workers[case] = (process, ours)
    results: dict[str, dict[str, Any]] = {case: {} for case in workers}

    def collect(case: str, deadline: float) -> None:
        process, pipe = workers[case]
        try:
            if pipe.poll(max(deadline - time.monotonic(), 0)):
                results[case].update(pipe.recv())
                return
            results[case]["dropped"] = "out of time"
        except EOFError:
            results[case]["dropped"] = "process ended"
        process.kill()
        del workers[case]

    def collect_all(seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for case in list(workers):
            collect(case, deadline)

    def step_each_alone() -> None:
        for case in list(workers):
            workers[case][1].send(None)
            collect(case, time.monotonic() + args.compile_limit)

    collect_all(args.compile_limit)
    for _ in range(1 if args.compiled_only else 3):
        step_each_alone()
    for _, pipe in workers.values():
        pipe.send(None)
    collect_all(args.compile_limit)
    step_each_alone()
    for process, _ in workers.values():
        process.kill()

    if args.json:
        args.json.write_text(json.dumps(results, indent=1))
    print(f"{'case':26}" + "".join(f"{column:>12}" for column in COLUMNS))
    for case, row in results.items():
        cells = "".join(f"{row.get(column, float('nan')):12.4g}" for column in COLUMNS)
        notes = [f"{k}: {v}" for k, v in row.items() if isinstance(v, str)]
        print(f"{case:26}{cells}", *notes)


if __name__ == "__main__":
    main()
