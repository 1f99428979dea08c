"""The kernels that fit a picture on a GPU. Without one, the CPU runs the same graphs."""

import numpy as np
import pytest
from PIL import Image
from vision_models import command, flat, mirror, noise, red_as_depth, save_model

import ingot
from ingot import vision


def fitted_on_host(folder, pixels, shape, dtype, options):
    Image.fromarray(pixels).save(folder / "picture.png")
    model = mirror(folder / "mirror.onnx", shape, dtype)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items() if value]
    flags = [flag.removesuffix("=True") for flag in flags]
    files = ("--input", "picture.png", "--output", "out.npz")
    command(folder, "ingot", "run", model, *files, "--device", "cpu", *flags)
    return np.load(folder / "out.npz")["y"]


def largest_difference(folder, device, pixels, shape, dtype="float", **options):
    """Between the input that the device makes and the host's, which the model gives as a depth."""
    model = save_model(
        folder / "compare.onnx",
        f"({dtype}[{shape}] x) => (float[N,1,1,1] y)",
        "wide = Cast<to=1>(x) gaps = Sub(wide, want) sizes = Abs(gaps) "
        "y = ReduceMax<axes=[1,2,3]>(sizes)",
        want=fitted_on_host(folder, pixels, shape, dtype, options).astype(np.float32),
    )
    engine = ingot.build(model, device=device, precision="fp32", **options)
    return np.nanmax(vision.Model(engine).depth(pixels))


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "nearest"])
@pytest.mark.parametrize(
    ("size", "antialias", "levels"),
    [((61, 290), True, 0), ((9, 1), True, 0), ((333, 87), True, 1), ((101, 13), False, 1)],
)
def test_filters(tmp_path, graph_device, interpolation, size, antialias, levels):
    options = {"scale": 1, "interpolation": interpolation, "no_antialias": not antialias}
    gap = largest_difference(tmp_path, graph_device, noise(*size), "1,3,23,31", **options)
    assert gap <= levels + 1e-3


@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ("1,3,31,31", "float", {"resize": "letterbox", "mean": "0.1,0.5,0.9", "channels": "bgr"}),
        ("3,3,27,27", "float16", {"resize": "crop", "std": "0.5,1,2"}),
        ("1,30,30,3", "uint8", {"resize": "letterbox", "channels": "bgr"}),
        ("1,1,30,30", "float", {}),
    ],
)
def test_layouts_and_placements(tmp_path, graph_device, shape, dtype, options):
    gap = largest_difference(tmp_path, graph_device, noise(53, 37), shape, dtype, **options)
    assert gap < (2e-3 if dtype == "float16" else 1e-5)


def test_new_sizes_compile_nothing(tmp_path, graph_device, capfd, monkeypatch):
    engine = ingot.build(red_as_depth(tmp_path / "m.onnx", "1,3,16,16"), device=graph_device)
    model = vision.Model(engine)
    monkeypatch.setenv("INGOT_DUMP", "plan")
    model.depth(flat(255))
    assert "== plan ==" in capfd.readouterr().err
    for width, height in [(1, 1), (16, 16), (700, 3), (33, 1200), (2000, 900)]:
        depth = model.depth(flat(255, width, height))
        np.testing.assert_allclose(depth, np.ones((height, width)), 1e-3)
    assert "== plan ==" not in capfd.readouterr().err
