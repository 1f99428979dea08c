"""Engines and contexts from Python."""

import gc
import os
import signal
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from runtime_models import assert_right, lookup, noise, parse, perceptron, save

import ingot

MODEL = perceptron()


@pytest.fixture(scope="module")
def engine(device):
    return ingot.build(MODEL, device=device, model_name="perceptron")


def test_describes_itself(engine, device):
    assert (engine.name, engine.device.split(":")[0]) == ("perceptron", device)
    assert engine.precision == {"cpu": "fp32", "cuda": "fp16"}[device]
    described = [(x.name, x.dtype, x.shape) for x in engine.inputs + engine.outputs]
    assert described == [("x", np.float32, ("batch", 64)), ("y", np.float32, ("batch", 32))]
    assert engine.output_shapes({"x": (7, 64)}) == {"y": (7, 32)}
    report = engine.inspect(shape={"x": (7, 64)}, per_layer=True)
    assert report["weight_bytes"] >= 2 * (64 * 256 + 256 * 32)
    assert sum(layer["flops"] for layer in report["layers"]) >= 2 * 7 * (64 * 256 + 256 * 32)


@pytest.mark.parametrize("batch", [0, 1, 5, 300])
def test_runs_any_batch_by_name_or_position(engine, batch):
    feeds = {"x": noise(batch, 64)}
    assert_right(engine.run(feeds), MODEL, feeds)
    assert_right(engine.context().run([feeds["x"]]), MODEL, feeds)


def test_new_shapes_compile_nothing(engine):
    engine.run([noise(40, 64)])
    messages = []
    ingot.set_log_level("debug")
    ingot.set_log_callback(lambda _, message: messages.append(message))
    try:
        engine.run([noise(41, 64)])
        assert messages == []
        engine.run([noise(0, 64)])
        ingot.build(MODEL, device="cpu", shape={"x": (2, 64)})
        assert any("compiled" in message for message in messages)
    finally:
        ingot.set_log_level("warning")
        ingot.set_log_callback(None)


def test_awkward_arrays(engine):
    x = noise(3, 64)
    unaligned = np.zeros(x.nbytes + 1, np.uint8)[1:].view(np.float32).reshape(x.shape)
    unaligned[...] = x
    frozen = x.copy()
    frozen.flags.writeable = False
    for array in (unaligned, frozen, np.asfortranarray(x)):
        np.testing.assert_array_equal(engine.run([array])["y"], engine.run([x])["y"])


@pytest.mark.parametrize(
    ("feeds", "words"),
    [
        ({}, "'x' .*is missing"),
        ({"z": noise(1, 64)}, "no input 'z'; it has 'x'"),
        ({"x": np.ones((1, 64))}, "float64, but must be float32"),
        ({"x": np.ones((1, 64), ">f4")}, "'x' is an array of >f4"),
        ({"x": np.ones((1, 64), complex)}, "'x' has an element type"),
        ({"x": noise(1, 63)}, r"\[1, 63\], but must have \[batch, 64\]"),
        ({"x": [[0.0] * 64]}, "'x' is a list"),
        (noise(1, 64), "dictionary"),
    ],
)
def test_wrong_inputs(engine, feeds, words):
    with pytest.raises(ingot.InputError, match=words):
        engine.run(feeds)


def test_results_go_into_the_callers_arrays(engine):
    feeds, y = {"x": noise(4, 64)}, engine.allocate_host(np.float32, (4, 32))
    assert engine.run(feeds, {"y": y})["y"] is y
    assert_right({"y": y}, MODEL, feeds)
    for wrong in (np.empty((5, 32), "float32"), np.empty((32, 4), "float32").T, feeds["x"][:2]):
        with pytest.raises(ingot.InputError, match="output 'y'"):
            engine.run(feeds, {"y": wrong})
    with pytest.raises(ingot.InputError, match="shares memory"):
        engine.run(feeds, {"y": feeds["x"][:2].reshape(4, 32)})


def test_enqueue_takes_new_addresses_and_shapes(engine):
    context = engine.context()
    feeds = [{"x": noise(2 + seed % 2, 64, seed=seed)} for seed in range(300)]
    results = [engine.allocate("float32", (len(each["x"]), 32)) for each in feeds]
    for each, y in zip(feeds, results, strict=True):
        context.enqueue({"x": engine.to_device(each["x"])}, {"y": y})
    context.wait()
    for each, y in list(zip(feeds, results, strict=True))[::37]:
        assert_right({"y": engine.to_host(y)}, MODEL, each)


def test_raw_pointers_and_dlpack(engine, device):
    x = noise(2, 64)
    held = engine.to_device(x)
    alias = ingot.Tensor.from_pointer(held.address, np.float32, (2, 64), held.device)
    assert_right(engine.run([alias]), MODEL, {"x": x})
    if device == "cpu":
        assert np.from_dlpack(held).ctypes.data == held.address
    else:
        with pytest.raises(ingot.InputError, match="is on cpu"):
            engine.context().enqueue([x], [engine.allocate("float32", (2, 32))])


def test_inputs_are_let_go(engine):
    x = noise(2, 64)
    watcher = weakref.ref(x)
    engine.run([x])
    del x
    assert watcher() is None


def test_context_outlives_its_engine(device):
    context = ingot.build(MODEL, device=device).context()
    gc.collect()
    feeds = {"x": noise(2, 64)}
    assert_right(context.run(feeds), MODEL, feeds)


def test_index_out_of_range(device):
    engine = ingot.build(lookup(), device=device)
    with pytest.raises(ingot.InputError, match=r"out of range.*'ids'"):
        engine.run([np.array([3, 10])])
    context = engine.context()
    context.enqueue([engine.to_device(np.array([-11]))], [engine.allocate("float32", (1, 4))])
    with pytest.raises(ingot.InputError, match="out of range"):
        context.wait()
    context.wait()
    feeds = engine.random_inputs({"ids": (200,)})
    assert set(feeds["ids"]) == set(range(10))
    assert_right(context.run(feeds), lookup(), feeds)


def test_outputs_that_are_inputs_constants_or_equal(device):
    model = parse(
        """(float[3] x, bool[2] unused) => (float[3] x, float[2] w, float[3] a, float[3] b) {
            a = Neg(x)
            b = Neg(x)
        }""",
        w=noise(2),
    )
    feeds = {"x": noise(3), "unused": np.ones(2, bool)}
    for options in ({}, {"disable_ops": ["a"]}):
        outputs = ingot.build(model, device=device, **options).run(feeds)
        assert_right(outputs, model, feeds)
        assert not np.shares_memory(outputs["x"], feeds["x"])


def test_sizes_that_depend_on_data_need_run(device):
    model = parse("(float[6] x) => (int64[1, n] places) { places = NonZero(x) }")
    engine = ingot.build(model, device=device)
    assert engine.run([np.float32([0, 2, 0, 0, 1, 0])])["places"].tolist() == [[1, 4]]
    with pytest.raises(ingot.InputError, match="'places' depends on the data"):
        engine.output_shapes()


def test_out_of_memory_is_survived(engine):
    with pytest.raises(ingot.OutOfMemory):
        engine.allocate("float32", (2**38 - 1,))
    assert engine.run([noise(1, 64)])["y"].shape == (1, 32)


def test_threads_with_changing_shapes(device):
    engine = ingot.build(MODEL, device=device)

    def serve(thread):
        for batch in range(1, 20):
            feeds = {"x": noise(batch, 64, seed=thread)}
            assert_right(engine.run(feeds), MODEL, feeds)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(serve, range(8)))


@pytest.mark.parametrize("selectors", [["Relu"], ["hidden_node", "y"], ["*"]])
def test_disabled_ops(device, selectors):
    engine = ingot.load(
        ingot.build(MODEL, device=device, disable_ops=selectors).serialize(), device
    )
    for batch in (3, 1):
        feeds = {"x": noise(batch, 64)}
        assert_right(engine.run(feeds), MODEL, feeds, 1e-5 if len(selectors) > 1 else 0.01)
    if device == "cpu":
        assert [len(layer["nodes"]) for layer in engine.inspect(per_layer=True)["layers"]] == [
            1
        ] * 3


def test_ctrl_c_stops_a_build(device, tmp_path):
    np.savez(tmp_path / "many.npz", x=noise(100_000, 64))
    script = f"""if True:
        import ingot, signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        options = dict(precision="fp16", calibration="many.npz", cache=True)
        ingot.build("m.onnx", device="{device}", **options)
    """
    save(MODEL, tmp_path / "m.onnx")
    variables = os.environ | {"INGOT_LOG_LEVEL": "debug", "INGOT_CACHE_DIR": str(tmp_path)}
    variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    line = [sys.executable, "-c", script]
    with subprocess.Popen(line, cwd=tmp_path, env=variables, stderr=subprocess.PIPE) as child:
        child.stderr.readline()
        child.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in child.stderr.read()
    assert not list(tmp_path.glob("engines/*"))


def test_benchmark(engine):
    for options in ({}, {"streams": 2}, {"with_copies": True}):
        report = engine.benchmark(shape={"x": (8, 64)}, iterations=6, warmup=1, **options)
        assert (report["iterations"], report["shapes"]) == (6, {"x": [8, 64]})
        assert 0 < report["min_ms"] <= report["median_ms"] <= report["p99_ms"]
    layers = engine.benchmark([noise(8, 64)], iterations=1, per_layer=True)["layers"]
    assert {"hidden_node", "y_node"} <= {node for layer in layers for node in layer["nodes"]}
    assert all(layer["duration_us"] > 0 for layer in layers)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"precison": "fp16"}, "did you mean 'precision'"),
        ({"optimization_level": 6}, "from 0 to 5"),
        ({"shape": {"z": (1, 64)}}, "no input 'z'"),
        ({"shape": {"x": (1, 65)}}, "must have"),
        ({"profile": {"x": ((4, 64), (2, 64), (8, 64))}}, "do not ascend"),
        ({"disable_ops": ["Rleu"]}, "did you mean 'Relu'"),
        ({"calibration": noise(2, 64)}, "calibration takes a path, not ndarray"),
        ({"fp16": True}, "there is no option 'fp16'$"),
    ],
)
def test_wrong_options(device, options, words):
    with pytest.raises(ingot.OptionError, match=words):
        ingot.build(MODEL, device=device, **options)


def test_workspace_size_is_a_limit(device):
    engine = ingot.build(MODEL, device=device, workspace_size="64K", shape={"x": (8, 64)})
    assert engine.inspect()["context_bytes"] <= 2**16
    with pytest.raises(ingot.OutOfMemory, match="workspace-size"):
        ingot.build(MODEL, device=device, workspace_size="64K", shape={"x": (4096, 64)})
    free = ingot.build(MODEL, device=device, workspace_size="64K")
    free.run({"x": np.ones((8, 64), np.float32)})
    with pytest.raises(ingot.OutOfMemory, match="workspace-size"):
        free.run({"x": np.ones((4096, 64), np.float32)})
