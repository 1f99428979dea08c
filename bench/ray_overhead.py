"""What Ray adds to an engine's own time, on a local cluster. Start it through tests/ray/run."""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import ray
from ray import serve

import ingot
from ingot.ray import Predictor, deployment


def median_ms(work: Callable[[], object], calls: int) -> float:
    times = []
    for _ in range(calls):
        start = time.perf_counter()
        work()
        times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times)


class Stamping(Predictor):
    def __call__(self, batch: Any) -> Any:
        start = time.perf_counter()
        outputs = super().__call__(batch)
        rows = len(next(iter(batch.values())))
        return outputs | {"start": np.full(rows, start), "end": np.full(rows, time.perf_counter())}


def report_data(path: Path, inputs: dict[str, Any], batches: int, rows: int) -> None:
    batch = {name: np.repeat(x[:1], rows, axis=0) for name, x in inputs.items()}
    dataset = ray.data.range(batches, override_num_blocks=batches)
    dataset = dataset.map_batches(lambda _: batch, batch_size=1).materialize()
    began = time.perf_counter()
    results = dataset.map_batches(
        Stamping,
        fn_constructor_args=[path],
        batch_size=rows,
        num_cpus=1,
        compute=ray.data.ActorPoolStrategy(size=1),
    ).take_all()
    starts, ends = np.array(sorted({(row["start"], row["end"]) for row in results})).T
    inside, period = 1000 * np.median(ends - starts), 1000 * np.median(np.diff(starts))
    print(
        f"Data:  {inside:.1f} ms in the predictor and {period - inside:.1f} ms in Ray for each"
        f" batch of {rows}; {starts[0] - began:.1f} s until the first"
    )


def report_serve(path: Path, inputs: dict[str, Any], calls: int) -> None:
    engine = ingot.load(path, threads=1)
    direct = median_ms(lambda: engine.run(inputs), calls)
    handle = serve.run(deployment(path))
    served = median_ms(lambda: handle.run.remote(inputs).result(), calls)
    print(f"Serve: {direct:.1f} ms in the engine and {served - direct:.1f} ms in Ray for each call")
    serve.shutdown()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", type=Path)
    parser.add_argument("--calls", type=int, default=50)
    parser.add_argument("--rows", type=int, default=8, help="in a batch of Ray Data")
    arguments = parser.parse_args()
    path = arguments.engine.resolve()
    inputs = ingot.load(path).random_inputs()
    ray.init(_node_ip_address="127.0.0.1", num_cpus=1, include_dashboard=False)
    report_data(path, inputs, arguments.calls, arguments.rows)
    report_serve(path, inputs, arguments.calls)


if __name__ == "__main__":
    main()
