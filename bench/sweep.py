"""Time single operators on large inputs, and tiny models, beside ONNX Runtime on the CPU.

Each is a whole call through Python. A ratio is ONNX Runtime's time over Ingot's, so above 1 Ingot
is faster. The exit status is 1 if an output differs.
"""

import argparse
import os
import re
import statistics
import sys
import time

import ingot
from cpu_timing import PAUSE_SECONDS, timed_calls
from reference import Reference, judge
from sweep_cases import Graph, all_cases

SLOWEST_RATIO = 1 / 1.2


def measure(graph: Graph, args: argparse.Namespace) -> tuple[float, float, bool]:
    """The median milliseconds of Ingot and of ONNX Runtime, and whether they agree."""
    model, inputs = graph.model(), graph.inputs
    engine = ingot.build(model, device="cpu", threads=args.threads)
    reference = Reference(model, args.threads)
    agrees = judge(engine.run(inputs), reference.run(inputs), "fp32")[1]
    session = reference.session
    ours: list[float] = []
    theirs: list[float] = []
    for _ in range(args.rounds):
        time.sleep(PAUSE_SECONDS if args.threads > 1 else 0)
        ours += timed_calls(lambda: engine.run(inputs), args.seconds / args.rounds)
        theirs += timed_calls(lambda: session.run(None, inputs), args.seconds / args.rounds)
    return statistics.median(ours), statistics.median(theirs), agrees


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("pattern", nargs="?", default="", help="a regular expression that picks cases by title")
    add("--threads", type=int, default=len(os.sched_getaffinity(0)))
    add("--seconds", type=float, default=0.2, help="how long to time each runtime on a case")
    add("--rounds", type=int, default=2, help="how many turns each runtime takes")
    args = parser.parse_args()

    print(f"{'case':36}{'ingot µs':>12}{'onnxruntime':>12}{'ratio':>8}")
    ratios: dict[str, float] = {}
    all_agree = True
    for title, graph in all_cases():
        if not re.search(args.pattern, title):
            continue
        ours, theirs, agrees = measure(graph, args)
        ratios[title] = theirs / ours
        all_agree &= agrees
        row = f"{title:36}{1e3 * ours:12.1f}{1e3 * theirs:12.1f}{ratios[title]:8.2f}"
        print(row + "  DIFFERS" * (not agrees), flush=True)
    if not ratios:
        parser.error(f"no case matches '{args.pattern}'")
    slow = [f"{title} {ratio:.2f}" for title, ratio in ratios.items() if ratio < SLOWEST_RATIO]
    print(f"geometric mean: {statistics.geometric_mean(ratios.values()):.2f} over {len(ratios)}")
    print(f"more than 1.2x slower: {'; '.join(slow) or 'none'}")
    return int(not all_agree)


if __name__ == "__main__":
    sys.exit(main())
