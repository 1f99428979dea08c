"""CuPy's arrays, streams and graphs."""

import numpy as np
import pytest
from runtime_models import assert_right, noise, parse, perceptron

import ingot

cupy = pytest.importorskip("cupy")
MODEL = perceptron()


@pytest.fixture(scope="module")
def engine(device):
    if device != "cuda":
        pytest.skip("needs --device=cuda")
    return ingot.build(MODEL, device=device, optimization_level=0)


def test_arrays_go_in_and_out_without_copies(engine):
    x = noise(4, 64)
    held = engine.to_device(x)
    shared = cupy.from_dlpack(held)
    assert shared.data.ptr == held.address
    del held
    for view in (shared, cupy.asfortranarray(shared)):
        y = engine.run([view], {"y": cupy.empty((4, 32), "float32")})["y"]
        assert_right({"y": y.get()}, MODEL, {"x": x})


def test_a_graph_captures_many_calls_on_the_contexts_stream(engine):
    context, values = engine.context(), noise(300, 4, 64)
    with cupy.cuda.Stream.from_external(context) as stream:
        x, y = cupy.zeros(values.shape, "float32"), cupy.empty((300, 4, 32), "float32")
        context.enqueue([x[0]], [y[0]])
        stream.begin_capture()
        for source, result in zip(x, y, strict=True):
            context.enqueue([source], [result])
        graph = stream.end_capture()
        x.set(values)
        graph.launch(stream)
        context.wait()
        assert_right({"y": y.get().reshape(-1, 32)}, MODEL, {"x": values.reshape(-1, 64)})


def test_stages_cannot_be_captured(engine):
    model = parse("(float[2] x) => (int64[1, n] places) { places = NonZero(x) }")
    staged = ingot.build(model, device=engine.device, optimization_level=0)
    context = staged.context()
    tensors = [staged.to_device(np.ones(2, np.float32))], [staged.allocate("int64", (1, 2))]
    context.enqueue(*tensors)
    stream = cupy.cuda.Stream.from_external(context)
    stream.begin_capture()
    with pytest.raises(ingot.InputError, match="cannot capture"):
        context.enqueue(*tensors)
    stream.end_capture()
