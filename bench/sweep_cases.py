"""The sweep's models: single operators on large inputs, and tiny models."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

RANDOM = np.random.default_rng(0)
IMAGE = (1, 64, 128, 128)
TOKENS = (8, 256, 512)


@dataclass
class Fed:
    """An operand that each call gives. Any other array is a weight."""

    array: np.ndarray


@dataclass
class Graph:
    nodes: list[onnx.NodeProto] = field(default_factory=list)
    inputs: dict[str, np.ndarray] = field(default_factory=dict)
    weights: list[onnx.TensorProto] = field(default_factory=list)

    def name(self, operand: Any) -> str:
        if isinstance(operand, str):
            return operand
        name = f"operand{len(self.inputs) + len(self.weights)}"
        if isinstance(operand, Fed):
            self.inputs[name] = operand.array
        else:
            self.weights.append(numpy_helper.from_array(np.asarray(operand), name))
        return name

    def add(self, kind: str, *operands: Any, results: int = 1, **attributes: Any) -> str:
        names = [f"result{len(self.nodes)}_{i}" for i in range(results)]
        inputs = [self.name(operand) for operand in operands]
        self.nodes.append(helper.make_node(kind, inputs, names, **attributes))
        return names[0]

    def model(self) -> bytes:
        """The outputs are the last node's."""
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in self.inputs.items()
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in self.nodes[-1].output]
        graph = helper.make_graph(self.nodes, "sweep", inputs, outputs, self.weights)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
        return onnx.shape_inference.infer_shapes(model).SerializeToString()


Case = tuple[str, Graph]


def weight(*shape: int) -> np.ndarray:
    return RANDOM.standard_normal(shape, np.float32) * np.float32(0.1)


def real(*shape: int) -> Fed:
    return Fed(RANDOM.standard_normal(shape, np.float32))


def whole(end: int, *shape: int, dtype: type = np.int64) -> Fed:
    return Fed(RANDOM.integers(0, end, shape).astype(dtype))


def floats(*values: float) -> np.ndarray:
    return np.array(values, np.float32)


def one(title: str, *operands: Any, **attributes: Any) -> Case:
    """A model of the operator that starts the title."""
    graph = Graph()
    graph.add(title.split(maxsplit=1)[0].rstrip(","), *operands, **attributes)
    return title, graph


def elementwise() -> Iterator[Case]:
    x, y = real(*IMAGE), real(*IMAGE)
    positive, flags = Fed(np.abs(x.array) + 0.1), Fed(y.array > 0)
    yield from (one(kind, x) for kind in ("Relu", "Sigmoid", "Tanh", "Erf", "Exp", "Gelu", "Sin"))
    yield from (one(kind, x) for kind in ("HardSwish", "LeakyRelu", "Elu", "Softplus", "Mish"))
    yield from (one(kind, positive) for kind in ("Log", "Sqrt", "Reciprocal"))
    yield from (one(kind, x, y) for kind in ("Add", "Div", "Max", "Greater"))
    yield one("Clip", x, np.float32(0), np.float32(6))
    yield one("Pow", positive, np.float32(1.7))
    yield one("PRelu", x, weight(64, 1, 1))
    yield one("Mul by channel", x, real(1, 64, 1, 1))
    yield one("Add to short rows", real(300000, 3), weight(3))
    yield one("Add int64", whole(99, *IMAGE), whole(99, *IMAGE))
    yield one("Mod int64", whole(9999, *IMAGE), np.int64(7))
    yield one("Where", flags, x, y)
    yield one("Xor", flags, Fed(x.array > 0))
    yield one("Cast to float16", x, to=onnx.TensorProto.FLOAT16)
    yield one("Cast to int64", x, to=onnx.TensorProto.INT64)
    yield one("Cast from int64", whole(99, *IMAGE), to=onnx.TensorProto.FLOAT)
    pixels = whole(256, *IMAGE, dtype=np.uint8)
    yield one("Cast from uint8", pixels, to=onnx.TensorProto.FLOAT)
    yield one("QuantizeLinear", x, np.float32(0.03), np.uint8(128))
    yield one("DequantizeLinear", pixels, np.float32(0.03), np.uint8(128))
    yield one("DynamicQuantizeLinear", x, results=3)


def reductions() -> Iterator[Case]:
    x, tokens = real(*IMAGE), real(*TOKENS)
    for axes in ([1], [3], [2, 3], [0, 1, 2, 3]):
        yield one(f"ReduceMean {axes}", x, axes)
    yield from (one(f"ReduceMax {axes}", x, axes) for axes in ([1], [3]))
    yield one("ReduceSum of short rows", real(250000, 4), [1])
    yield one("ReduceL2", tokens, [2])
    yield from (one(f"ArgMax {axis}", x, axis=axis) for axis in (1, 3))
    yield one("ArgMax of short rows", real(50000, 21), axis=1)
    yield from (one(kind, tokens) for kind in ("Softmax", "LogSoftmax"))
    yield one("Softmax of channels", x, axis=1)
    yield one("Softmax of short rows", real(65536, 16))
    yield one("Softmax of long rows", real(16, 50000))
    yield one("LayerNormalization", tokens, weight(512), weight(512))
    yield one("InstanceNormalization", x, weight(64), weight(64))
    yield one("GroupNormalization", x, weight(64), weight(64), num_groups=8)
    yield one("BatchNormalization", x, weight(64), weight(64), weight(64), weight(64) + 1)
    yield one("LRN", x, size=5)
    yield from (one(f"CumSum {axis}", tokens, np.int64(axis)) for axis in (1, 2))
    yield from (one(f"TopK {k} of 1000", real(512, 1000), [k], results=2) for k in (1, 5, 100))
    yield one("TopK 300 of 672000", real(1, 672000), [300], results=2)


def windows() -> Iterator[Case]:
    x, small, photo = real(*IMAGE), real(1, 64, 64, 64), real(1, 3, 720, 1280)
    for kind in ("MaxPool", "AveragePool"):
        for size, stride, pad in ((2, 2, 0), (3, 2, 1), (3, 1, 1)):
            window = {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [pad] * 4}
            yield one(f"{kind} {size}x{size}/{stride}", x, **window)
    yield one("MaxPool 5x5 of small maps", real(1, 512, 20, 20), kernel_shape=[5, 5], pads=[2] * 4)
    yield one("GlobalAveragePool", real(8, 2048, 7, 7))
    for mode in ("constant", "reflect", "edge"):
        yield one(f"Pad {mode}", x, [0, 0, 2, 2] * 2, mode=mode)
    for mode in ("nearest", "linear", "cubic"):
        yield one(f"Resize {mode} x2", small, "", floats(1, 1, 2, 2), mode=mode)
        yield one(f"Resize {mode} of a photo", photo, "", "", [1, 3, 384, 640], mode=mode)
    pixels = whole(256, 1, 720, 1280, 3, dtype=np.uint8)
    yield one("Resize nearest of uint8 pixels", pixels, "", "", [1, 384, 640, 3])
    yield one("GridSample", real(1, 32, 96, 96), Fed(np.tanh(real(1, 96, 96, 2).array)))
    corners = np.sort(RANDOM.uniform(0, 63, (50, 2, 2)), 1).reshape(50, 4).astype(np.float32)
    pooled = {"output_height": 7, "output_width": 7, "sampling_ratio": 2}
    yield one("RoiAlign", small, Fed(corners), whole(1, 50), **pooled)


def movements() -> Iterator[Case]:
    x, tokens = real(*IMAGE), real(*TOKENS)
    for order in ([0, 2, 3, 1], [0, 1, 3, 2], [0, 2, 1, 3]):
        yield one(f"Transpose {order}", x, perm=order)
    yield one("Transpose of pixels", real(1, 640, 640, 3), perm=[0, 3, 1, 2])
    pixels = whole(256, 1, 640, 640, 3, dtype=np.uint8)
    yield one("Transpose of uint8 pixels", pixels, perm=[0, 3, 1, 2])
    yield from (one(f"Concat {axis}", x, real(*IMAGE), axis=axis) for axis in (1, 3))
    yield one("Split", tokens, axis=2, num_outputs=4, results=4)
    yield one("Slice by twos", x, [0, 0], [128, 128], [2, 3], [2, 2])
    yield one("Slice backwards", x, [-1], [-129], [3], [-1])
    yield one("Tile", real(1, 64, 64, 64), [1, 1, 2, 2])
    yield one("Expand", real(8, 1, 512), TOKENS)
    yield from (one(kind, x, blocksize=2) for kind in ("DepthToSpace", "SpaceToDepth"))
    yield one("Trilu", real(1024, 1024))
    yield one("Gather rows", weight(8000, 512), whole(8000, 8, 256))
    yield one("Gather columns", tokens, whole(512, 256), axis=2)
    yield one("GatherElements", tokens, whole(512, *TOKENS), axis=2)
    yield one("GatherND", tokens, whole(8, 2048, 2))
    rows = RANDOM.permutation(2048)[:512, None]
    yield one("ScatterND rows", real(2048, 512), Fed(rows), real(512, 512))
    places = np.stack(np.divmod(RANDOM.permutation(1 << 20)[:50000], 512), 1)
    yield one("ScatterND elements", real(2048, 512), Fed(places), real(50000))
    updates = (whole(512, 8, 256, 64), real(8, 256, 64))
    yield one("ScatterElements", tokens, *updates, axis=2, reduction="add")
    yield one("OneHot", whole(500, 2048), np.int64(500), floats(0, 1))
    yield one("NonZero", Fed(x.array > 1))
    yield one("Compress", real(2048, 512), Fed(weight(2048) > 0), axis=0)
    boxes = Fed(np.abs(weight(1, 2000, 4)) + floats(0.5, 0.5, 0, 0))
    limits = ([100], floats(0.5), floats(0.5))
    yield one("NonMaxSuppression", boxes, real(1, 4, 2000), *limits, center_point_box=1)


def contractions() -> Iterator[Case]:
    x = real(1, 64, 56, 56)
    yield one("MatMul", real(256, 512), weight(512, 512))
    yield one("MatMul of one row", real(1, 2048), weight(2048, 1000))
    yield one("MatMul of batches", real(96, 64, 64), real(96, 64, 64))
    yield one("MatMul by one column", real(2048, 512), real(512, 1))
    yield one("Gemm", real(32, 1024), weight(1000, 1024), weight(1000), transB=1)
    levels = (whole(256, 256, 512, dtype=np.uint8), whole(64, 512, 512, dtype=np.int8).array)
    yield one("MatMulInteger", *levels)
    yield one("Conv 1x1", x, weight(256, 64, 1, 1))
    yield one("Conv 3x3", x, weight(64, 64, 3, 3), pads=[1] * 4)
    yield one("Conv 7x7/2", real(1, 3, 224, 224), weight(64, 3, 7, 7), pads=[3] * 4, strides=[2, 2])
    yield one("Conv depthwise", real(*IMAGE), weight(64, 1, 3, 3), pads=[1] * 4, group=64)
    yield one("Conv grouped", x, weight(64, 8, 3, 3), pads=[1] * 4, group=8)
    yield one("Conv blur", real(1, 3, 512, 512), weight(3, 1, 5, 5), pads=[2] * 4, group=3)
    yield one("Conv 1-D", real(1, 64, 4000), weight(64, 64, 7), pads=[3, 3])
    yield one("Conv 3-D", real(1, 16, 16, 32, 32), weight(16, 16, 3, 3, 3), pads=[1] * 6)
    yield one("ConvTranspose", x, weight(64, 32, 4, 4), pads=[1] * 4, strides=[2, 2])
    for kind, gates in (("LSTM", 4), ("GRU", 3)):
        weights = (weight(1, gates * 128, 128), weight(1, gates * 128, 128))
        yield one(kind, real(50, 4, 128), *weights, hidden_size=128)


def perceptron(graph: Graph, widths: Sequence[int] = (16, 64, 64, 4)) -> None:
    x = graph.name(real(1, widths[0]))
    for before, after in pairwise(widths):
        x = graph.add("Tanh", graph.add("Gemm", x, weight(before, after), weight(after)))


def digits(graph: Graph) -> None:
    x = graph.name(real(1, 1, 28, 28))
    for before, after in ((1, 8), (8, 16)):
        x = graph.add("Conv", x, weight(after, before, 5, 5), weight(after), pads=[2] * 4)
        x = graph.add("MaxPool", graph.add("Relu", x), kernel_shape=[2, 2], strides=[2, 2])
    graph.add("Softmax", graph.add("Gemm", graph.add("Flatten", x), weight(784, 10)))


def attention(graph: Graph) -> None:
    x = graph.add("LayerNormalization", real(1, 16, 32), weight(32), weight(32))
    q, k, v = (graph.add("MatMul", x, weight(32, 32)) for _ in range(3))
    scores = graph.add("MatMul", q, graph.add("Transpose", k, perm=[0, 2, 1]))
    graph.add("Add", x, graph.add("MatMul", graph.add("Softmax", scores), v))


def tiny() -> Iterator[Case]:
    yield one("Relu, tiny", real(1, 8))
    yield one("Add, tiny", real(1, 8), real(1, 8))
    yield one("Softmax, tiny", real(1, 10))
    yield one("LSTM, tiny", real(8, 1, 16), weight(1, 64, 16), weight(1, 64, 16), hidden_size=16)
    for kind, gates in (("LSTM", 4), ("GRU", 3)):
        weights = (weight(1, gates * 64, 64), weight(1, gates * 64, 64))
        yield one(f"{kind}, narrow and long", real(200, 1, 64), *weights, hidden_size=64)
    makers: tuple[Callable[[Graph], None], ...] = (perceptron, digits, attention)
    for make in makers:
        graph = Graph()
        make(graph)
        yield f"{make.__name__}, tiny", graph


def all_cases() -> Iterator[Case]:
    for family in (elementwise, reductions, windows, movements, contractions, tiny):
        yield from family()
