"""The examples, run as their comments say, on tiny stand-ins for the real models."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from vision_models import command, flat, mirror, red_as_depth, save_model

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


def original_checkpoint(torch):
    """In the authors' format: 12 layers of width 64, whose last convolution gives zeros."""
    layers = {"pretrained.norm": [64], "pretrained.patch_embed.proj": [64, 3, 14, 14]}
    shapes = {"cls_token": [1, 1, 64], "mask_token": [1, 64], "pos_embed": [1, 1370, 64]}
    block = {"norm1": [64], "norm2": [64], "attn.qkv": [192, 64], "attn.proj": [64, 64]}
    block |= {"mlp.fc1": [256, 64], "mlp.fc2": [64, 256]}
    for i in range(12):
        layers |= {f"pretrained.blocks.{i}.{name}": shape for name, shape in block.items()}
        shapes |= {f"blocks.{i}.ls{k}.gamma": [64] for k in (1, 2)}
    shapes = {f"pretrained.{name}": shape for name, shape in shapes.items()}
    head = {f"resize_layers.{i}": [8, 8, k, k] for i, k in [(0, 4), (1, 2), (3, 3)]}
    for i in range(1, 5):
        shapes[f"depth_head.scratch.layer{i}_rn.weight"] = [8, 8, 3, 3]
        head |= {f"projects.{i - 1}": [8, 64, 1, 1], f"scratch.refinenet{i}.out_conv": [8, 8, 1, 1]}
        units = [f"resConfUnit{unit}.conv{k}" for unit in (1, 2) for k in (1, 2)]
        head |= {f"scratch.refinenet{i}.{unit}": [8, 8, 3, 3] for unit in units}
    head |= {"scratch.output_conv1": [4, 8, 3, 3], "scratch.output_conv2.0": [32, 4, 3, 3]}
    layers |= {f"depth_head.{name}": shape for name, shape in head.items()}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    last = {"weight": torch.zeros(1, 32, 1, 1), "bias": torch.zeros(1)}
    state = {f"depth_head.scratch.output_conv2.2.{name}": value for name, value in last.items()}
    return state | {name: torch.randn(shape) / 10 for name, shape in shapes.items()}


def test_depth_anything_from_the_authors_checkpoint(tmp_path):
    torch = pytest.importorskip("torch")
    pytest.importorskip("transformers")
    torch.save(original_checkpoint(torch), tmp_path / "d.pth")
    Image.fromarray(flat(255, 40, 30)).save(tmp_path / "photo.png")
    export, depth = (EXAMPLES / "depth_anything" / name for name in ("export.py", "depth.py"))
    command(tmp_path, sys.executable, export, "d.pth", "d.onnx", "--weights", "vkitti")
    result = command(tmp_path, sys.executable, depth, "d.onnx", "photo.png", "out.png")
    assert result.stdout == "from 40.00 to 40.00\n"  # Half of 80 m.


@pytest.mark.unsanitized
def test_fcn_builds_against_an_installation(tmp_path):
    build = Path(shutil.which("ingot")).parents[1]
    if not (build / "CMakeCache.txt").exists():
        pytest.skip("needs a build folder, and not a bundle")
    compiler = json.loads((build / "compile_commands.json").read_text())[0]["command"].split()[0]
    command(tmp_path, "cmake", "--install", build, "--prefix", tmp_path / "prefix")
    settings = (f"-DCMAKE_PREFIX_PATH={tmp_path / 'prefix'}", f"-DCMAKE_CXX_COMPILER={compiler}")
    command(tmp_path, "cmake", "-G", "Ninja", "-S", EXAMPLES / "fcn", "-B", "fcn", *settings)
    command(tmp_path, "cmake", "--build", "fcn")
    Image.fromarray(flat((0, 255, 0), 1282, 1026)).save(tmp_path / "input.ppm")
    command(tmp_path, "fcn/segment", mirror(tmp_path / "m.onnx"), "input.ppm", "output.ppm")
    np.testing.assert_array_equal(
        Image.open(tmp_path / "output.ppm"), flat((128, 0, 0), 1282, 1026)
    )


def test_yolov5(tmp_path):
    """The network sees a dog in each cell of 32 pixels that is bright."""
    bias = np.full(255, -9.0)
    silent = {"w3": np.zeros((255, 16, 1, 1)), "w4": np.zeros((255, 16, 1, 1)), "b": bias.copy()}
    bias[[0, 1, 2, 3, 5 + 16]] = 0, 0, 0, 0, 9
    objectness = np.zeros((255, 16, 1, 1))
    objectness[4] = 1
    halve = "Conv<strides=[2,2]>"
    model = save_model(
        tmp_path / "m.onnx",
        "(float[1,3,640,640] x) => (float[1,255,80,80] p3)",
        f"f3 = Conv<strides=[8,8]>(x, stem) f4 = {halve}(f3, mean) f5 = {halve}(f4, mean) "
        "p3 = Conv(f3, w3, b) p4 = Conv(f4, w4, b) p5 = Conv(f5, w5, b5)",
        stem=np.full((16, 3, 8, 8), 1 / 192),
        mean=np.full((16, 16, 2, 2), 1 / 64),
        w5=objectness,
        b5=bias,
        **silent,
    )
    photo = flat(0, 640, 384)
    photo[96:128, 320:352] = 255
    (tmp_path / "calibration").mkdir()
    for name in ("photo.png", "calibration/a.png", "calibration/b.png"):
        Image.fromarray(photo).save(tmp_path / name)
    result = command(tmp_path, EXAMPLES / "yolov5/detect.sh", model, "calibration", "photo.png")
    assert result.stdout.splitlines()[1:] == ["  0.999    16  [278, 67, 394, 157]"]
    assert Image.open(tmp_path / "boxes/photo.boxes.jpg").size == (640, 384)
    report = json.loads(command(tmp_path, "ingot", "inspect", "yolov5.ingot", "--json").stdout)
    assert report["precision"] == "int8" and report["share_in_8_bits"] > 0


@pytest.mark.parametrize(("name", "side"), [("segformer", 512), ("detr", 800)])
def test_settings_file(tmp_path, name, side):
    signature = "(float[N,3,H,W] pixel_values) => (float[N,3,H,W] y)"
    model = save_model(tmp_path / f"{name}.onnx", signature, "y = Identity(pixel_values)")
    Image.fromarray(flat(0)).save(tmp_path / "in.png")
    files = ("--input", "in.png", "--output", "out.npz", "--config", EXAMPLES / "ingot.toml")
    command(tmp_path, "ingot", "run", model, *files)
    want = np.full((side, side), -0.485 / 0.229)
    np.testing.assert_allclose(np.load(tmp_path / "out.npz")["y"][0, 0], want, rtol=1e-3)
