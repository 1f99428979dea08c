"""Time --sparse against the dense kernels, on a large 2:4 matmul and on models pruned here.

Pruning keeps the two largest of every four MatMul weights. That spoils a model's accuracy, but not
its speed. Both engines are checked against ONNX Runtime on the pruned model.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import ingot
from reference import Reference, judge


def prune(model: onnx.ModelProto) -> None:
    weights = {node.input[1] for node in model.graph.node if node.op_type == "MatMul"}
    for tensor in model.graph.initializer:
        if tensor.name in weights and len(tensor.dims) == 2 and tensor.dims[0] % 4 == 0:
            fours = numpy_helper.to_array(tensor).reshape(-1, 4, tensor.dims[1]).copy()
            np.put_along_axis(fours, np.argsort(np.abs(fours), axis=1)[:, :2], 0, axis=1)
            tensor.CopyFrom(numpy_helper.from_array(fours.reshape(tensor.dims), tensor.name))


def matmul(size: int) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    """With FP16 at both ends, so that the product is the only kernel."""
    random = np.random.default_rng(0)
    weight = random.standard_normal((size, size), np.float32) / size**0.5
    x, y = (helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT16, [size, size]) for n in "xy")
    weights = [numpy_helper.from_array(weight.astype(np.float16), "w")]
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["x", "w"], ["y"])], "", [x], [y], weights
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    return model, {"x": random.standard_normal((size, size), np.float32).astype(np.float16)}


def compare(name: str, model: onnx.ModelProto, inputs: dict[str, np.ndarray]) -> bool:
    prune(model)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "pruned.onnx")
        onnx.save(model, path)
        expected = Reference(path).run(inputs)
        engines = [ingot.build(path, device="cuda", sparse=sparse) for sparse in (False, True)]
    errors, within = zip(*(judge(e.run(inputs), expected, "fp16") for e in engines), strict=True)
    rounds = [[e.benchmark(inputs=inputs)["median_ms"] for e in engines] for _ in range(3)]
    dense, sparse = np.median(rounds, axis=0)
    print(f"{name:20}{dense:10.3f}{sparse:10.3f}{dense / sparse:7.2f}{max(errors):10.1e}")
    return all(within)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path, help="each beside its .inputs.npz")
    parser.add_argument("--size", type=int, default=4096, help="of the square matmul")
    args = parser.parse_args()
    print(f"{'':20}{'dense ms':>10}{'sparse ms':>10}{'ratio':>7}{'error':>10}")
    passed = [compare(f"matmul {args.size}", *matmul(args.size))]
    for path in args.models:
        inputs = dict(np.load(path.with_suffix(".inputs.npz")))
        passed.append(compare(path.stem, onnx.load(path), inputs))
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
