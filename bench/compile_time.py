"""Time the build of graphs of 5,000 and 50,000 nodes, in several forms."""

import argparse
import time
from collections.abc import Callable

import numpy as np
import onnx
from onnx import helper

import ingot

Layer = Callable[[str, str], list[onnx.NodeProto]]
WIDTH = 16


def residual(x: str, y: str) -> list[onnx.NodeProto]:
    return [
        helper.make_node("MatMul", [x, "w"], [f"{y}a"]),
        helper.make_node("Shape", [f"{y}a"], [f"{y}s"]),
        helper.make_node("Tanh", [f"{y}a"], [f"{y}b"]),
        helper.make_node("Reshape", [f"{y}b", f"{y}s"], [f"{y}c"]),
        helper.make_node("Add", [f"{y}c", x], [y]),
    ]


def pointwise(x: str, y: str) -> list[onnx.NodeProto]:
    return [helper.make_node("Tanh", [x], [f"{y}a"]), helper.make_node("Add", [f"{y}a", x], [y])]


def shared_input(x: str, y: str) -> list[onnx.NodeProto]:
    return [
        helper.make_node("Softmax", [x], [f"{y}a"]),
        helper.make_node("Mul", [f"{y}a", "x"], [y]),
    ]


def model_of(layer: Layer, count: int) -> bytes:
    nodes: list[onnx.NodeProto] = []
    last = "x"
    while len(nodes) < count:
        nodes += layer(last, f"y{len(nodes)}")
        last = nodes[-1].output[0]
    x, y = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["n", WIDTH])
        for name in ("x", last)
    )
    w = onnx.numpy_helper.from_array(np.eye(WIDTH, dtype=np.float32), "w")
    graph = helper.make_graph(nodes, "chain", [x], [y], [w])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    for layer in (residual, pointwise, shared_input):
        seconds = []
        for count in (5_000, 50_000):
            model = model_of(layer, count)
            start = time.perf_counter()
            engine = ingot.build(
                model, device=device, precision="fp32", optimization_level=0, cache=False
            )
            engine.run({"x": np.ones((3, WIDTH), np.float32)})
            seconds.append(time.perf_counter() - start)
        small, large = seconds
        print(
            f"{layer.__name__:13} {small:6.2f} s {large:6.2f} s  x{large / small:.1f}", flush=True
        )


if __name__ == "__main__":
    main()
