"""`ingot.ray` on a real cluster."""

import io
import os
import signal
import time
import urllib.error
import urllib.request

import numpy as np
import pytest
from runtime_models import assert_right, noise, perceptron

import ingot

ray = pytest.importorskip("ray")
from ray import serve  # noqa: E402

from ingot.ray import Predictor, deployment  # noqa: E402

MODEL = perceptron()


@pytest.fixture(scope="module")
def engine():
    """Built for a GPU, so each worker must adapt it."""
    return ingot.build(MODEL, target="sm_90", max_batch_size=8).serialize()


def test_a_killed_worker_loses_and_repeats_no_row(cluster, engine, tmp_path):
    class Mortal(Predictor):
        def __call__(self, batch):
            if 1230 in batch["id"] and not (tmp_path / "killed").exists():
                (tmp_path / "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(0.02)  # So that one worker cannot do it all before the other starts.
            node = ray.get_runtime_context().get_node_id()
            return super().__call__(batch) | {"node": np.full(len(batch["id"]), node)}

    x = noise(2000, 64)
    rows = ray.data.from_items(
        [{"id": i, "x": row} for i, row in enumerate(x)], override_num_blocks=20
    )
    results = rows.map_batches(
        Mortal,
        fn_constructor_args=[ray.put(engine)],
        batch_size=10,
        num_cpus=1,
        compute=ray.data.ActorPoolStrategy(size=2),
    ).take_all()
    results.sort(key=lambda row: row["id"])
    assert (tmp_path / "killed").exists()
    assert [row["id"] for row in results] == list(range(len(x)))
    assert len({row["node"] for row in results}) == 2
    assert_right({"y": np.stack([row["y"] for row in results])}, MODEL, {"x": x})


def test_a_fixed_batch_takes_any_number_of_rows(cluster):
    predictor = Predictor(ingot.build(MODEL, shape={"x": (4, 64)}).serialize())
    x = noise(10, 64)
    assert_right(predictor({"x": x}), MODEL, {"x": x})
    with pytest.raises(ingot.InputError, match="'y' would replace a column"):
        predictor({"x": x, "y": x})
    with pytest.raises(ingot.InputError, match=r"'x' .* is missing"):
        predictor({"z": x})


def post(body):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open("http://127.0.0.1:8000/", body, timeout=60) as response:
        return dict(np.load(io.BytesIO(response.read())))


def packed(**arrays):
    np.savez(file := io.BytesIO(), **arrays)
    return file.getvalue()


def test_deployment(cluster, engine):
    serve.start(proxy_location="HeadOnly")  # The nodes would want the same port.
    handle = serve.run(deployment(engine, num_replicas=2))
    try:
        feeds = [{"x": noise(1 + seed % 3, 64, seed=seed)} for seed in range(40)]
        for response, each in [(handle.run.remote(each), each) for each in feeds]:
            assert_right(response.result(), MODEL, each)
        for body, words in [(b"text", b"not an .npz"), (packed(x=np.ones((1, 64))), b"float64")]:
            with pytest.raises(urllib.error.HTTPError) as refusal:
                post(body)
            assert refusal.value.code == 400 and words in refusal.value.read()
        assert_right(post(packed(**feeds[0])), MODEL, feeds[0])
    finally:
        serve.shutdown()
