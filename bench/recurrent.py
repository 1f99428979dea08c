"""Time one LSTM layer over sequences of any length, beside ONNX Runtime on the CPU."""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np
import onnx

import ingot
from check_foreign import time_in_turns
from reference import Reference, default_precision, judge


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--optimization-level", type=int, default=3)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    args = parser.parse_args()

    rng = np.random.default_rng(0)
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 17]>
        g (float[t,n,{args.width}] x) => (float[t,1,n,{args.width}] y) {{
            y = LSTM<hidden_size={args.width}>(x, w, r)
        }}"""
    )
    for name in "wr":
        weight = rng.standard_normal((1, 4 * args.width, args.width)) / args.width**0.5
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight.astype("f"), name))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "lstm.onnx")
        onnx.save(model, path)
        reference = Reference(path, args.threads)
        engine = ingot.build(
            path,
            device=args.device,
            threads=args.threads,
            optimization_level=args.optimization_level,
        )
    for batch in (1, 16):
        inputs = {"x": rng.standard_normal((args.steps, batch, args.width), np.float32)}
        error, _ = judge(engine.run(inputs), reference.run(inputs), default_precision(args.device))
        ours, theirs = time_in_turns(engine, reference, [inputs], 0.1)
        print(f"batch {batch:2}  {ours:.2f} ms  ONNX Runtime {theirs:.2f} ms  error {error:.1e}")


if __name__ == "__main__":
    main()
