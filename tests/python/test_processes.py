"""Other libraries in the process, forks, kills, and processes that share a cache."""

import importlib.util
import itertools
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from runtime_models import assert_right, noise, parse, perceptron, save

import ingot

MODEL = perceptron()
FEEDS = {"x": noise(4, 64)}
NEIGHBOURS = [name for name in ("onnx", "onnxruntime", "torch") if importlib.util.find_spec(name)]
USE_ALL = """
from runtime_models import assert_right, noise, perceptron
model, feeds = perceptron(), {"x": noise(4, 64)}
onnx.checker.check_model(model, full_check=True)
engine = ingot.build(model, device=sys.argv[1], optimization_level=0)
assert_right(engine.run(feeds), model, feeds)
if "torch" in sys.modules:
    x = torch.from_numpy(feeds["x"]).to(sys.argv[1]) @ torch.eye(64, device=sys.argv[1])
    assert_right(engine.run([x]), model, feeds)
"""

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


@pytest.mark.parametrize(
    "order", list(itertools.permutations(["ingot", *NEIGHBOURS])), ids="-".join
)
def test_any_import_order(order, device):
    script = (
        f"import sys, {', '.join(order)}\nsys.path.append({str(Path(__file__).parent)!r}){USE_ALL}"
    )
    assert subprocess.run([sys.executable, "-c", script, device], check=False).returncode == 0


def in_a_child(work):
    """Whether `work` ends without an exception in a forked child."""
    if (child := os.fork()) == 0:
        signal.alarm(60)
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def test_the_cpu_works_after_fork(device):
    feeds = {"x": noise(512, 64)}
    results = ingot.build(MODEL, device=device, optimization_level=0).run(feeds)
    engine = ingot.build(MODEL, device="cpu")
    before = engine.run(feeds)

    def work():
        np.testing.assert_equal(engine.run(feeds), before)
        with ingot.Queue(ingot.build(MODEL, device="cpu")) as queue:
            np.testing.assert_equal(queue.submit(feeds).result(), before)
        np.testing.assert_allclose(results["y"], before["y"], atol=0.02)

    assert in_a_child(work)


def test_a_queue_refuses_work_after_fork():
    def work():
        with pytest.raises(ingot.Error, match="fork"):
            queue.submit(FEEDS)
        queue.close()

    with ingot.Queue(ingot.build(MODEL, device="cpu")) as queue:
        assert in_a_child(work)
        assert_right(queue.submit(FEEDS).result(), MODEL, FEEDS)


def test_processes_share_a_small_cache(tmp_path, device):
    for seed in range(2):
        save(perceptron(seed), tmp_path / f"{seed}.onnx")
    np.savez(tmp_path / "in.npz", **FEEDS)
    variables = os.environ | {
        "INGOT_CACHE_DIR": str(tmp_path / "cache"),
        "INGOT_CACHE_SIZE": "100K",
    }
    options = ["-i", "in.npz", "--device", device, "--optimization-level", "0"]
    lines = [["ingot", "run", f"{i % 2}.onnx", "-o", f"{i}.npz", *options] for i in range(8)]
    children = [subprocess.Popen(line, cwd=tmp_path, env=variables) for line in lines]
    assert [child.wait() for child in children] == [0] * 8
    for i in range(8):
        assert_right(dict(np.load(tmp_path / f"{i}.npz")), perceptron(i % 2), FEEDS)


def is_writing_in(folder, process):
    try:
        links = [os.readlink(path) for path in Path(f"/proc/{process}/fd").iterdir()]
    except OSError:
        return False
    return any(link.startswith(str(folder)) for link in links)


@pytest.mark.parametrize("kill", [signal.SIGKILL, signal.SIGINT], ids=["kill", "ctrl_c"])
@pytest.mark.parametrize("written", ["cache/engines", "out"])
def test_a_kill_while_writing_loses_nothing(tmp_path, kill, written):
    table = np.ones((4000, 1000), np.float32)
    model = parse("(int64[1] id) => (float[1, 1000] row) { row = Gather(table, id) }", table=table)
    save(model, tmp_path / "model.onnx")
    (tmp_path / "out").mkdir()
    engine, cached = tmp_path / "out/model.ingot", tmp_path / "cache/engines"
    ingot.build(MODEL, device="cpu").save(engine)
    line = ["ingot", "build", tmp_path / "model.onnx", "-o", engine, "--device", "cpu"]
    variables = os.environ | {"INGOT_CACHE_DIR": str(tmp_path / "cache")}

    def restore_ctrl_c():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with subprocess.Popen(line, env=variables, preexec_fn=restore_ctrl_c) as child:
        while child.poll() is None:
            if any(cached.glob("*.ingot")) == (written == "out") and is_writing_in(
                tmp_path / written, child.pid
            ):
                child.send_signal(kill)
    assert child.returncode in (-kill, 0)
    assert [path.name for path in engine.parent.glob("[!.]*")] == [engine.name]
    for path in (engine, *cached.glob("*.ingot")):
        ingot.load(path, "cpu").warmup(1)
    subprocess.run(line, env=variables, check=True)
    assert ingot.load(engine, "cpu").run([np.array([3999])])["row"].all()
