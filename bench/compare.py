"""Build each case, check its outputs against ONNX Runtime, and time it beside the peers.

A case's model is FOLDER/CASE.onnx. If that is absent it is filled in from --skeletons, or else
exported, which needs PyTorch. Each engine is saved, then checked and timed in new processes.
A ratio is the peer's time over Ingot's, so above 1 Ingot is faster.
"""

import argparse
import json
import logging
import os
import shlex
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import asdict, astuple, dataclass, field
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path

import numpy as np

import skeleton
from cases import CPU_CASES, GPU_CASES, H100_PEER_MS, HELD_OUT_CASES, OTHER_SHAPE_CASES, split_case
from cpu_timing import Setup, time_in_turns
from reference import EIGHT_BITS, TOLERANCES, Reference, default_precision, judge

HERE = Path(__file__).resolve().parent
CORES = len(os.sched_getaffinity(0))


@dataclass
class Result:
    case: str
    build_s: float = float("nan")
    error: float = float("nan")
    fp32_errors: dict[str, float] = field(default_factory=dict)
    ms: float = float("nan")
    ms_with_copies: float = float("nan")
    peers_ms: dict[str, float] = field(default_factory=dict)
    footprints: dict[str, dict[str, float]] = field(default_factory=dict)
    failure: str = ""


def call(*command: object) -> str:
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise RuntimeError(f"status {result.returncode}: {result.stderr.strip()[-600:]}")
    return result.stdout


def is_stale(made: Path, source: Path) -> bool:
    return not made.exists() or made.stat().st_mtime < source.stat().st_mtime


class Comparison:
    """The steps that each case goes through."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.precision = args.precision or default_precision(args.device)
        # On the CPU every runtime gets the same QDQ file. On a GPU the build calibrates by itself.
        self.is_quantized = self.precision == "int8" and args.device == "cpu"
        self.variant = f".qdq-{args.quantizer}" * self.is_quantized
        self.device_options = ("--device", args.device, "--threads", args.threads)

    def file(self, result: Result, suffix: str) -> Path:
        return self.args.models / (result.case + suffix)

    def model(self, result: Result) -> Path:
        return self.file(result, f"{self.variant}.onnx")

    def expected(self, result: Result) -> Path:
        return self.file(result, f"{self.variant}.expected.npz")

    def engine(self, result: Result) -> Path:
        return self.file(result, f".{self.args.device}.{self.precision}.ingot")

    def prepare(self, result: Result) -> None:
        model, inputs = self.file(result, ".onnx"), self.file(result, ".inputs.npz")
        if not (model.exists() and inputs.exists()):
            if self.args.skeletons:
                skeleton.fill(self.args.skeletons / (result.case + skeleton.SUFFIX), model.parent)
            elif self.args.torch_python == sys.executable and not find_spec("torch"):
                raise RuntimeError(f"exporting {model} needs PyTorch: give --torch-python")
            else:
                name, batch, size = split_case(result.case)
                shape = ("--batch", batch, *(["--size", *size] if size else []))
                script = (self.args.torch_python, HERE / "models.py")
                call(*script, "export", name, *shape, "--out", model.parent)
        if self.is_quantized and is_stale(self.model(result), model):
            self.quantize(model, inputs, self.model(result))
        for source, expected in (
            (self.model(result), self.expected(result)),
            (model, self.file(result, ".expected.npz")),
        ):
            if is_stale(expected, source):
                outputs = Reference(source, min(CORES, 4)).run(dict(np.load(inputs)))
                np.savez(expected, allow_pickle=False, **outputs)

    def quantize(self, model: Path, inputs: Path, result: Path) -> None:
        if self.args.quantizer == "ingot":
            options = ("--calibration", inputs, "--calibration-iterations", 0, "--device", "cpu")
            call("ingot", "quantize", model, *options, "--tolerance", 1, "-o", result)
            return
        import peer_quantizer

        logging.disable(logging.WARNING)
        peer_quantizer.quantize(model, dict(np.load(inputs)), result)

    def build(self, result: Result) -> None:
        precision = () if self.is_quantized else ("--precision", self.precision)
        options = [*precision, *shlex.split(self.args.build_options)]
        if self.precision in EIGHT_BITS and not self.is_quantized:
            options += ["--calibration", str(self.file(result, ".inputs.npz"))]
        files = (self.model(result), "-o", self.engine(result))
        start = time.monotonic()
        call("ingot", "build", *files, *self.device_options, *options)
        result.build_s = time.monotonic() - start

    def check(self, result: Result) -> None:
        output = self.engine(result).with_suffix(".npz")
        files = ("--input", self.file(result, ".inputs.npz"), "--output", output)
        call("ingot", "run", self.engine(result), *files, *self.device_options)
        expected = np.load(self.expected(result))
        result.error, within = judge(np.load(output), expected, self.precision)
        if self.is_quantized:
            exact = np.load(self.file(result, ".expected.npz"))
            for runtime, got in (("ingot", np.load(output)), ("onnxruntime", expected)):
                result.fp32_errors[runtime] = judge(got, exact, self.precision)[0]
            # Each runtime rounds a QDQ file in its own way, and a deep model amplifies that.
            within |= result.fp32_errors["ingot"] <= 1.1 * result.fp32_errors["onnxruntime"]
        if not within:
            raise RuntimeError(f"an output differs from ONNX Runtime's by {result.error:.2g}")

    def setup(self, result: Result) -> Setup:
        files = (self.model(result), self.engine(result), self.file(result, ".inputs.npz"))
        return Setup(*files, self.args.threads, self.precision)

    def time_on_cpu(self, result: Result) -> None:
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            job = process.submit(time_in_turns, self.setup(result), self.args.seconds)
            result.peers_ms = job.result()
        result.ms = result.peers_ms.pop("ingot")

    def measure_footprint(self, result: Result) -> None:
        for runtime in ("ingot", "onnxruntime"):
            script = (sys.executable, HERE / "cpu_timing.py", runtime)
            result.footprints[runtime] = json.loads(call(*script, *astuple(self.setup(result))))

    def time_on_gpu(self, result: Result) -> None:
        command = ("ingot", "bench", self.engine(result), "--json", *self.device_options)
        result.ms = json.loads(call(*command))["median_ms"]
        if self.args.with_copies:
            result.ms_with_copies = json.loads(call(*command, "--with-copies"))["median_ms"]

    def time_gpu_peer(self, results: list[Result]) -> None:
        cases = [result.case for result in results]
        figures = H100_PEER_MS
        if self.args.peer != "recorded":
            report = self.args.peer_json or self.args.models / "gpu_peer.json"
            if not (self.args.peer_json and report.exists()):
                script = (self.args.torch_python, HERE / "gpu_peer.py", "--compiled-only")
                progress(call(*script, *cases, "--mode", self.args.peer, "--json", report))
            rows = json.loads(report.read_text()).items()
            figures = {case: row["compiled_ms"] for case, row in rows if "compiled_ms" in row}
        for result in results:
            if result.case in figures:
                peer = "recorded" if self.args.peer == "recorded" else "pytorch"
                result.peers_ms[peer] = figures[result.case]


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def run_step(step: Callable[[Result], None], results: list[Result], jobs: int = 1) -> None:
    """Take every case that has not failed through `step`."""

    def attempt(result: Result) -> None:
        try:
            step(result)
        except Exception as error:  # One failing case must not lose the others' figures.
            result.failure = f"{step.__name__}: {error}"
        figure = f"{result.ms:.3f} ms" if result.ms > 0 else "done"
        progress(f"{result.case}: {result.failure or f'{step.__name__} {figure}'}")

    with ThreadPoolExecutor(jobs) as pool:
        list(pool.map(attempt, [result for result in results if not result.failure]))


def cell(value: float, style: str, width: int = 12) -> str:
    return f"{'-' if np.isnan(value) else format(value, style):>{width}}"


def print_table(results: list[Result]) -> None:
    peers = list(dict.fromkeys(peer for result in results for peer in result.peers_ms))
    copies = any(result.ms_with_copies > 0 for result in results)
    titles = ["build s", "error", "ingot ms", *["with copies"] * copies]
    titles += [title for peer in peers for title in (peer, "ratio")]
    print(f"{'case':24}" + "".join(f"{title:>12}" for title in titles))
    for result in results:
        row = cell(result.build_s, ".1f") + cell(result.error, ".1e") + cell(result.ms, ".3f")
        row += cell(result.ms_with_copies, ".3f") * copies
        for peer in peers:
            peer_ms = result.peers_ms.get(peer, float("nan"))
            row += cell(peer_ms, ".3f") + cell(peer_ms / result.ms, ".2f")
        print(f"{result.case:24}{row}" + "  FAILED" * bool(result.failure))
    for peer in peers:
        ratios = [r.peers_ms[peer] / r.ms for r in results if peer in r.peers_ms]
        mean, count = statistics.geometric_mean(ratios), f"{len(ratios)} of {len(results)} cases"
        print(f"geometric mean against {peer}: {mean:.2f} over {count}; lowest {min(ratios):.2f}")
    if len(peers) > 1:
        ratios = [min(r.peers_ms.values()) / r.ms for r in results if r.peers_ms]
        print(f"geometric mean against the faster peer: {statistics.geometric_mean(ratios):.2f}")
    for result in results:
        if result.fp32_errors:
            errors = ", ".join(f"{name} {error:.3f}" for name, error in result.fp32_errors.items())
            print(f"{result.case}, distance from FP32: {errors}")


def print_footprints(results: list[Result]) -> None:
    titles = ("first ms", "onnxruntime", "ratio", "peak MiB", "onnxruntime", "ratio")
    print(f"{'case':24}" + "".join(f"{title:>12}" for title in titles))
    for result in results:
        row = "  FAILED" * bool(result.failure)
        for figure in () if result.failure else ("first_ms", "peak_mib"):
            ours, theirs = (costs[figure] for costs in result.footprints.values())
            row += cell(ours, ".0f") + cell(theirs, ".0f") + cell(theirs / ours, ".2f")
        print(f"{result.case:24}{row}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", metavar="MODEL-BATCH[-SIZE]", help="default: the device's whole table")
    add("--device", choices=("cpu", "cuda"), required=True)
    add("--held-out", action="store_true", help="the six architectures outside the table")
    add("--other-shapes", action="store_true", help="eight of the table's at other shapes")
    add("--precision", choices=list(TOLERANCES))
    add("--models", type=Path, default=HERE.parent / "build" / "zoo", metavar="FOLDER")
    add("--skeletons", type=Path, metavar="FOLDER", help="what `skeleton.py strip` wrote")
    add("--torch-python", default=sys.executable, metavar="PATH", help="a Python with PyTorch")
    add("--build-options", default="", metavar="TEXT", help="more options for `ingot build`")
    add("--build-jobs", type=int, default=1, help="builds side by side, which disturbs tuning")
    add("--threads", type=int, default=CORES)
    add("--seconds", type=float, default=2, help="CPU: how long to time each runtime")
    writers = ("onnxruntime", "ingot")
    add("--quantizer", choices=writers, default=writers[0], help="CPU: who writes INT8's QDQ file")
    add("--with-copies", action="store_true", help="GPU: also time calls from host memory")
    peers = ("default", "max-autotune", "recorded")
    add("--peer", choices=peers, default="default", help="GPU: PyTorch's mode, or the H100 table")
    add("--peer-json", type=Path, metavar="FILE", help="GPU: the peer's figures, made if absent")
    instead = parser.add_mutually_exclusive_group().add_argument
    instead("--check-only", action="store_true", help="time nothing")
    instead("--footprint", action="store_true", help="CPU: peak memory, and time to a first result")
    add("--json", type=Path, metavar="FILE")
    args = parser.parse_args()
    if args.footprint and args.device != "cpu":
        parser.error("--footprint is for the CPU")
    return args


def main() -> int:
    args = parse_arguments()
    chosen = args.cases + HELD_OUT_CASES * args.held_out + OTHER_SHAPE_CASES * args.other_shapes
    results = [
        Result(case) for case in chosen or (CPU_CASES if args.device == "cpu" else GPU_CASES)
    ]
    args.models.mkdir(parents=True, exist_ok=True)
    comparison = Comparison(args)
    side_by_side = max(CORES // 2, 1)
    run_step(comparison.prepare, results, side_by_side)
    run_step(comparison.build, results, args.build_jobs)
    if args.footprint:
        run_step(comparison.measure_footprint, results)
    else:
        run_step(comparison.check, results, min(side_by_side, 4))
    if not (args.check_only or args.footprint):
        run_step(
            comparison.time_on_cpu if args.device == "cpu" else comparison.time_on_gpu, results
        )
    timed = [result for result in results if result.ms > 0 and not result.failure]
    if timed and args.device == "cuda":
        comparison.time_gpu_peer(timed)
    if args.json:
        args.json.write_text(json.dumps([asdict(result) for result in results], indent=1))
    (print_footprints if args.footprint else print_table)(results)
    return int(any(result.failure for result in results))


if __name__ == "__main__":
    sys.exit(main())
