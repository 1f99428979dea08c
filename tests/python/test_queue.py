"""The throughput queue."""

import subprocess
import sys
import threading

import numpy as np
import pytest
from runtime_models import assert_right, lookup, noise, parse, perceptron, save

import ingot


def test_many_requests_on_two_engines(device):
    model = perceptron()
    engines = [ingot.build(model, device=each, max_batch_size=8) for each in (device, "cpu")]
    feeds = [{"x": noise(1 + seed % 11, 64, seed=seed)} for seed in range(100)]
    with ingot.Queue(engines, capacity=4) as queue:
        futures = [queue.submit(each) for each in feeds]
    for future, each in zip(futures, feeds, strict=True):
        assert_right(future.result(0), model, each)
    with pytest.raises(ingot.Error, match="closed"):
        queue.submit(feeds[0])


@pytest.mark.parametrize(("limit", "rows"), [({}, 1), ({"max_batch_size": 4}, 4)])
def test_requests_are_joined_only_when_asked(device, limit, rows):
    counter = parse(
        """(int64[batch] x) => (int64[batch] y) {
            rows = Shape(x)
            y = Add(x, rows)
        }"""
    )
    with ingot.Queue(ingot.build(counter, device=device, **limit), max_delay_ms=60_000) as queue:
        futures = [queue.submit([np.array([10 * i])]) for i in range(8)]
        assert [f.result(30)["y"].item() for f in futures] == [10 * i + rows for i in range(8)]


def test_an_error_reaches_only_its_request(device):
    engine = ingot.build(lookup(), device=device)
    with ingot.Queue(engine, max_batch_size=3, max_delay_ms=60_000) as queue:
        with pytest.raises(ingot.InputError, match="'ids' is float32"):
            queue.submit([noise(1)])
        good, bad, _ = (queue.submit([np.array([row])]) for row in (1, 99, 2))
    assert isinstance(bad.exception(), ingot.InputError)
    assert_right(good.result(), lookup(), {"ids": np.array([1])})


def test_full_queue_pushes_back(device):
    gate, x = threading.Event(), [np.array([1])]
    engine = ingot.build(lookup(), device=device)
    with ingot.Queue(
        engine, contexts=1, capacity=2, max_batch_size=2, max_delay_ms=60_000
    ) as queue:
        queue.submit(x).add_done_callback(lambda _: gate.wait(30))
        producer = threading.Thread(target=lambda: [queue.submit(x) for _ in range(4)])
        producer.start()
        producer.join(0.2)
        was_blocked = producer.is_alive()
        gate.set()
        producer.join()
    assert was_blocked


def test_requests_bring_outputs_and_device_tensors(device):
    model, feeds = perceptron(), {"x": noise(2, 64)}
    engine = ingot.build(model, device=device, max_batch_size=4)
    source = engine.to_device(feeds["x"])
    with ingot.Queue(engine, max_delay_ms=60_000) as queue:
        for y in (engine.allocate("float32", (2, 32)), engine.allocate_host("float32", (2, 32))):
            assert queue.submit([source], {"y": y}).result(30)["y"] is y
            assert_right({"y": engine.to_host(y)}, model, feeds)
        misfit = queue.submit(feeds, [np.empty((3, 32), np.float32)])
        joined = [queue.submit([source]), queue.submit(feeds)]
    assert isinstance(misfit.exception(), ingot.InputError)
    for future in joined:
        assert_right(future.result(), model, feeds)


def test_a_queue_may_be_left_open_or_dropped_by_its_own_callback(tmp_path):
    save(lookup(), tmp_path / "model.onnx")
    script = """if True:
        import numpy as np, ingot
        engine = ingot.build("model.onnx", device="cpu")
        dropped = [ingot.Queue(engine, max_batch_size=9, max_delay_ms=50)]
        left = ingot.Queue(engine)
        future = dropped[0].submit([np.array([1])])
        future.add_done_callback(lambda _: dropped.clear())
        future.result()
        for _ in range(100):
            left.submit([np.array([1])]).add_done_callback(lambda _: print(end="."))
    """
    line = [sys.executable, "-c", script]
    assert subprocess.check_output(line, cwd=tmp_path, timeout=60) == b"." * 100
