"""The benchmark's scripts, on the demo's network."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
from vision_models import command

ROOT = Path(__file__).parents[2]


def test_a_skeleton_is_filled_checked_and_timed(tmp_path):
    model = shutil.copy(ROOT / "examples/shapes/shapes.onnx", tmp_path / "shapes-1.onnx")
    image = np.random.default_rng(0).random((1, 3, 192, 256), np.float32)
    np.savez(tmp_path / "shapes-1.inputs.npz", image=image)
    command(tmp_path, sys.executable, ROOT / "bench/skeleton.py", "strip", model, "--out", "bones")
    assert (tmp_path / "bones/shapes-1.skeleton").stat().st_size < model.stat().st_size / 4

    folders = ("--skeletons", "bones", "--models", "models", "--json", "report.json")
    script = (sys.executable, ROOT / "bench/compare.py", "--device", "cpu", "--seconds", 0.01)
    table = command(tmp_path, *script, "shapes-1", "absent-1", *folders, status=1).stdout
    timed, absent = json.loads((tmp_path / "report.json").read_text())
    assert 0 < timed["error"] < 1e-4 and timed["ms"] > 0 and timed["peers_ms"]["onnxruntime"] > 0
    assert "absent-1.skeleton" in absent["failure"]
    assert "over 1 of 2 cases" in table


def test_either_quantiser_writes_the_file_that_all_runtimes_time(tmp_path):
    shutil.copy(ROOT / "examples/shapes/shapes.onnx", tmp_path / "shapes-1.onnx")
    image = np.random.default_rng(0).random((1, 3, 192, 256), np.float32)
    np.savez(tmp_path / "shapes-1.inputs.npz", image=image)
    script = (sys.executable, ROOT / "bench/compare.py", "shapes-1", "--device", "cpu")
    options = ("--precision", "int8", "--models", ".", "--seconds", 0.01, "--json", "report.json")
    for quantizer in ("onnxruntime", "ingot"):
        command(tmp_path, *script, *options, "--quantizer", quantizer)
        (result,) = json.loads((tmp_path / "report.json").read_text())
        assert b"QuantizeLinear" in (tmp_path / f"shapes-1.qdq-{quantizer}.onnx").read_bytes()
        assert result["fp32_errors"]["ingot"] > 0 and result["peers_ms"]["onnxruntime"] > 0
