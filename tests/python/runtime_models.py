"""Small models for the tests of the runtime, and their right answers."""

import struct

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper


def noise(*shape, seed=0, scale=1.0):
    return (scale * np.random.default_rng([seed, *shape]).standard_normal(shape)).astype("float32")


def parse(text, **weights):
    """A model from a graph in ONNX's text syntax. Each node is named after its first output."""
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18, "my": 1]> g {text}')
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    for node in model.graph.node:
        node.name = f"{node.output[0]}_node"
    return model


def perceptron(seed=0):
    """From x [batch, 64] to y [batch, 32]."""
    return parse(
        """(float[batch, 64] x) => (float[batch, 32] y) {
            hidden = MatMul(x, w1)
            active = Relu(hidden)
            y = MatMul(active, w2)
        }""",
        w1=noise(64, 256, seed=seed, scale=1 / 8),
        w2=noise(256, 32, seed=seed, scale=1 / 16),
    )


def lookup():
    """Rows of a table of 10, by ids [count]."""
    text = "(int64[count] ids) => (float[count, 4] rows) { rows = Gather(table, ids) }"
    return parse(text, table=noise(10, 4))


def save(model, path):
    onnx.save(model, path)
    return path


def reference(model, feeds):
    # Its fused 8-bit kernels saturate on CPUs without VNNI.
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, feeds), strict=True))


def error_of(got, want):
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    want = want.astype(np.float64)
    return np.linalg.norm(got - want) / (np.linalg.norm(want) or 1)


def assert_right(outputs, model, feeds, tolerance=0.01):
    expected = reference(model, feeds)
    assert list(outputs) == list(expected)
    for name, want in expected.items():
        assert error_of(outputs[name], want) <= tolerance, name


def stored_model(engine, folder):
    """The ONNX model in an engine's file, as docs/engine-format.md describes it."""
    content, at, sections = engine.serialize(), 16, []
    for _ in ("settings", "graph", "kernels"):
        (size,) = struct.unpack_from("<Q", content, at)
        sections.append(content[at + 8 : at + 8 + size])
        at += 8 + size
    (folder / "model.onnx").write_bytes(sections[1])
    (folder / "weights").write_bytes(content[(at + 8 + 63) // 64 * 64 : -8])
    return onnx.load(folder / "model.onnx")
