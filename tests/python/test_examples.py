"""The examples, run as their comments say, on tiny stand-ins for the real models."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from vision_models import command, constant_outputs, flat, mirror, red_as_depth, save_model

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_demo_agrees_with_onnx_runtime(tmp_path):
    model, photo = EXAMPLES / "shapes/shapes.onnx", EXAMPLES / "shapes/picture.jpg"
    Image.open(photo).resize((256, 192)).save(tmp_path / "in.png")
    command(tmp_path, "ingot", "segment", model, "in.png", "-o", "classes.npy")
    pixels = np.asarray(Image.open(tmp_path / "in.png"), np.float32).transpose(2, 0, 1) / 255
    (logits,) = onnxruntime.InferenceSession(model).run(None, {"image": pixels[None]})
    classes = np.load(tmp_path / "classes.npy")
    assert set(classes.flat) == {0, 1, 2, 3}
    assert np.mean(classes == logits[0].argmax(0)) > 0.999


def test_depth_anything(tmp_path):
    Image.fromarray(flat(255, 40, 30)).save(tmp_path / "photo.png")
    model, script = red_as_depth(tmp_path / "depth.onnx"), EXAMPLES / "depth_anything/depth.py"
    result = command(tmp_path, sys.executable, script, model, "photo.png", "out.png")
    assert result.stdout == "from 2.25 to 2.25\n"  # (1 - 0.485) / 0.229.
    assert Image.open(tmp_path / "out.png").size == (40, 30)


def test_fcn_builds_against_an_installation(tmp_path):
    build = Path(shutil.which("ingot")).parents[1]
    if not (build / "CMakeCache.txt").exists():
        pytest.skip("needs a build folder, and not a bundle")
    compiler = json.loads((build / "compile_commands.json").read_text())[0]["command"].split()[0]
    command(tmp_path, "cmake", "--install", build, "--prefix", tmp_path / "prefix")
    settings = (f"-DCMAKE_PREFIX_PATH={tmp_path / 'prefix'}", f"-DCMAKE_CXX_COMPILER={compiler}")
    command(tmp_path, "cmake", "-G", "Ninja", "-S", EXAMPLES / "fcn", "-B", "fcn", *settings)
    command(tmp_path, "cmake", "--build", "fcn")
    Image.fromarray(flat((0, 255, 0))).save(tmp_path / "input.ppm")
    command(tmp_path, "fcn/segment", mirror(tmp_path / "m.onnx"), "input.ppm", "output.ppm")
    np.testing.assert_array_equal(Image.open(tmp_path / "output.ppm"), flat((128, 0, 0)))


def test_yolov5(tmp_path):
    sides = {"p3": 4, "p4": 2, "p5": 1}
    heads = {name: np.full((1, 255, side, side), -9.0) for name, side in sides.items()}
    heads["p5"][0, :85, 0, 0] = [0, 0, 0, 0, 9, *np.eye(80)[16] * 9]
    model = constant_outputs(tmp_path / "m.onnx", 640, **heads)
    Image.fromarray(flat(0, 640, 480)).save(tmp_path / "photo.png")
    result = command(tmp_path, EXAMPLES / "yolov5/detect.sh", model, "photo.png")
    assert "1.000    16  [262, 195, 378, 285]" in result.stdout
    assert Image.open(tmp_path / "boxes/photo.boxes.jpg").size == (640, 480)


@pytest.mark.parametrize(("name", "side"), [("segformer", 512), ("detr", 800)])
def test_settings_file(tmp_path, name, side):
    signature = "(float[N,3,H,W] pixel_values) => (float[N,3,H,W] y)"
    model = save_model(tmp_path / f"{name}.onnx", signature, "y = Identity(pixel_values)")
    Image.fromarray(flat(0)).save(tmp_path / "in.png")
    files = ("--input", "in.png", "--output", "out.npz", "--config", EXAMPLES / "ingot.toml")
    command(tmp_path, "ingot", "run", model, *files)
    want = np.full((side, side), -0.485 / 0.229)
    np.testing.assert_allclose(np.load(tmp_path / "out.npz")["y"][0, 0], want, rtol=1e-3)
