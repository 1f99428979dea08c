"""GPUs and drivers that this machine lacks, played by tests/mocks/driver."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from runtime_models import parse, perceptron, save

MOCKS = Path(shutil.which("ingot")).parents[1] / "mocks"
PRELUDE = """
import ctypes, numpy as np, pytest, ingot
transfers = ctypes.CDLL("libcuda.so.1").mock_transfers
x = np.ones((4, 64), np.float32)
"""

pytestmark = pytest.mark.skipif(not any(MOCKS.glob("*")), reason="needs `./dev build mock_driver`")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("engines")
    save(perceptron(), path / "model.onnx")
    options = ["--target", "sm_90", "--profile", "x=2x64:4x64:8x64"]
    subprocess.run(["ingot", "build", "model.onnx", *options], cwd=path, check=True)
    return path


def with_mock(folder, *line, **settings):
    variables = {f"MOCK_CUDA_{name.upper()}": str(value) for name, value in settings.items()}
    variables |= {"LD_LIBRARY_PATH": str(MOCKS), "INGOT_CACHE_DIR": str(folder / "cache")}
    result = subprocess.run(
        line, cwd=folder, env=os.environ | variables, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def run_script(folder, script, **settings):
    with_mock(folder, sys.executable, "-c", f"{PRELUDE}if True:{script}", **settings)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"version": 12040}, "serves CUDA 12.4"),
        ({"error": 803}, "did not start: a mock error"),
        ({"gpus": 0}, "sees no GPU"),
        ({"architecture": 75}, "it is sm_75"),
    ],
)
def test_an_unusable_gpu_is_explained_and_survived(folder, settings, words):
    assert words in with_mock(folder, "ingot", "devices", **settings)
    script = f"""
        with pytest.raises(ingot.DeviceError, match="{words}"):
            ingot.load("model.ingot", "cuda")
        engine = ingot.load("model.ingot")
        assert engine.device == "cpu" and engine.run([x])["y"].any()
    """
    run_script(folder, script, **settings)


def test_versions_are_told(folder):
    for argument in ("--version", "devices"):
        lines = with_mock(folder, "ingot", argument, version=13020).splitlines()
        assert "CUDA 13.2" in lines[-2] and "CUDA 13." in lines[-1]


def test_an_engine_built_for_the_target_needs_no_compiler(folder):
    script = """
        ingot.load("model.ingot", "cuda").run([x])
        assert "nvrtc" not in open("/proc/self/maps").read()
    """
    run_script(folder, script)


@pytest.mark.parametrize(
    ("integrated", "option", "is_mapped"),
    [(0, None, False), (1, None, True), (0, True, True), (1, False, False)],
)
def test_zero_copy_transfers_nothing(folder, integrated, option, is_mapped):
    script = f"""
        engine = ingot.load("model.ingot", "cuda", zero_copy={option})
        before = transfers()
        engine.run([x])
        assert engine.is_zero_copy == (transfers() == before) == {is_mapped}
    """
    run_script(folder, script, integrated=integrated)


def test_staging_keeps_every_byte(folder):
    script = """
        engine = ingot.load("model.ingot", "cuda")
        values = np.random.default_rng(0).integers(0, 256, 20_000_003, np.uint8)
        for count in (0, 1, 2**17 + 1, 2**20, 2**20 + 1, len(values), 5):
            part = values[len(values) - count :]
            assert np.array_equal(engine.to_host(engine.to_device(part)), part)
    """
    run_script(folder, script)


def test_small_tensors_take_one_transfer_in_all(folder):
    text = "(float[9] a, float[9] b) => (float[9] y, float[9] z) { y = Add(a, b) z = Mul(a, b) }"
    save(parse(text), folder / "pair.onnx")
    script = """
        engine = ingot.build("pair.onnx", device="cuda", precision="fp32", optimization_level=0)
        before = transfers()
        engine.run([x[0, :9], x[1, :9]])
        assert transfers() - before == 1
    """
    run_script(folder, script)


def test_memory_runs_out_and_comes_back(folder):
    script = """
        engine = ingot.load("model.ingot", "cuda")
        ballast, large = engine.allocate("uint8", (60 << 20,)), np.ones((10_000, 64), np.float32)
        with pytest.raises(ingot.OutOfMemory, match="'y'"):
            engine.run([large])
        engine.run([x])
        del ballast
        for _ in range(50):
            ingot.load("model.ingot", "cuda").context().run([large])
    """
    run_script(folder, script, megabytes=64)


def test_a_stray_pointer_reaches_no_kernel(folder):
    script = """
        engine = ingot.load("model.ingot", "cuda")
        short = engine.to_device(x[:2])
        for address in (x.ctypes.data, short.address):
            with pytest.raises(ingot.InputError, match="'x' is said to be on cuda:0"):
                engine.run([ingot.Tensor.from_pointer(address, "float32", (4, 64))])
    """
    run_script(folder, script)


def test_debug_sync_names_the_kernel_that_failed(folder):
    script = """
        with pytest.raises(ingot.DeviceError, match="kernel 1 .* from '.*_node'"):
            ingot.load("model.ingot", "cuda", debug_sync=True).run([x])
    """
    run_script(folder, script, sound_launches=1)


def test_a_queue_closes_whether_or_not_its_spare_contexts_work(folder):
    script = """
        engine = ingot.load("model.ingot", "cuda")
        for count in (0, 3, 3000):
            with ingot.Queue(engine, max_batch_size=1) as queue:
                futures = [queue.submit([x]) for _ in range(count)]
            assert all(future.result(0)["y"].shape == (4, 32) for future in futures)
    """
    run_script(folder, script)


def test_a_queue_spans_gpus(folder):
    script = """
        engines = [ingot.load("model.ingot", f"cuda:{index}") for index in range(2)]
        with ingot.Queue(engines, max_batch_size=8) as queue:
            futures = [queue.submit([x]) for _ in range(50)]
            with pytest.raises(ingot.InputError, match="give it in host memory"):
                queue.submit([engines[1].to_device(x)])
        assert {future.result()["y"].shape for future in futures} == {(4, 32)}
    """
    run_script(folder, script, gpus=2)
