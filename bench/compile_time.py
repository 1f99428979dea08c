"""Time the build of graphs of 5,000 and 50,000 nodes, in several forms."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

import ingot

Layer = Callable[[str, str], list[onnx.NodeProto]]
Form = Callable[[int], list[onnx.NodeProto]]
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


def chain(layer: Layer) -> Form:
    def nodes_of(count: int) -> list[onnx.NodeProto]:
        nodes = layer("x", "y0")
        while len(nodes) < count:
            nodes += layer(nodes[-1].output[0], f"y{len(nodes)}")
        return nodes

    return nodes_of


def nested_skips(count: int) -> list[onnx.NodeProto]:
    """A third of the tensors are live at once."""
    depth = count // 3
    names = ["x", *(f"y{i}" for i in range(2 * depth))]
    nodes = [helper.make_node("MatMul", [names[i], "w"], [names[i + 1]]) for i in range(depth)]
    for i in range(depth, 2 * depth):
        nodes.append(helper.make_node("MatMul", [names[i], "w"], [f"z{i}"]))
        nodes.append(helper.make_node("Add", [f"z{i}", names[2 * depth - i]], [names[i + 1]]))
    return nodes


FORMS = {layer.__name__: chain(layer) for layer in (residual, pointwise, shared_input)}
FORMS["nested_skips"] = nested_skips


def model_of(nodes: list[onnx.NodeProto]) -> bytes:
    x, y = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["n", WIDTH])
        for name in ("x", nodes[-1].output[0])
    )
    w = onnx.numpy_helper.from_array(np.eye(WIDTH, dtype=np.float32), "w")
    graph = helper.make_graph(nodes, "chain", [x], [y], [w])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()


def seconds(model: bytes, device: str) -> float:
    times = []
    for _ in range(2):
        start = time.perf_counter()
        engine = ingot.build(
            model, device=device, precision="fp32", optimization_level=0, cache=False
        )
        engine.run({"x": np.ones((3, WIDTH), np.float32)})
        times.append(time.perf_counter() - start)
        del engine
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--nodes", type=int, nargs="+", default=[5_000, 50_000])
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="write the models instead")
    args = parser.parse_args()
    for name, form in FORMS.items():
        models = {count: model_of(form(count)) for count in args.nodes}
        if args.save:
            for count, model in models.items():
                (args.save / f"{name}_{count}.onnx").write_bytes(model)
            continue
        times = [seconds(model, args.device) for model in models.values()]
        columns = " ".join(f"{each:6.2f} s" for each in times)
        print(f"{name:13} {columns}  x{times[-1] / times[0]:.1f}", flush=True)


if __name__ == "__main__":
    main()
