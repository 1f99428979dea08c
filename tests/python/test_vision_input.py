"""Decoding and preprocessing, against Pillow and ONNX Runtime."""

import json
import re

import numpy as np
import onnxruntime
import pytest
from PIL import Image, ImageOps
from vision_models import command, mirror, noise, save_model

import ingot
from ingot import vision


def seen(folder, pixels, shape, *options, dtype="float"):
    """The input that a model of this shape receives, in levels of 255."""
    Image.fromarray(pixels).save(folder / "picture.png")
    model = mirror(folder / "mirror.onnx", shape, dtype)
    files = ("--input", "picture.png", "--output", "out.npz")
    command(folder, "ingot", "run", model, *files, "--device", "cpu", "--scale", 1, *options)
    return np.load(folder / "out.npz")["y"][0]


def planes(picture):
    return np.asarray(picture).transpose(2, 0, 1)


@pytest.mark.parametrize(
    ("suffix", "mode", "options"),
    [
        ("jpg", "RGB", {}),
        ("jpg", "RGB", {"progressive": True}),
        ("jpg", "L", {}),
        ("jpg", "CMYK", {}),
        *[("png", mode, {}) for mode in ("1", "L", "LA", "P", "RGB", "RGBA")],
        ("webp", "RGB", {}),
        ("webp", "RGBA", {"lossless": True}),
        ("ppm", "RGB", {}),
        ("pgm", "L", {}),
    ],
)
def test_decodes_as_pillow_does(tmp_path, suffix, mode, options):
    path = tmp_path / f"picture.{suffix}"
    Image.fromarray(noise(21, 13)).convert(mode).save(path, **options)
    want = np.asarray(Image.open(path).convert("RGB"), int)
    np.testing.assert_allclose(vision.read_image(path), want, atol=2 if suffix == "jpg" else 0)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_turns_upright(tmp_path, suffix, orientation):
    path, exif = tmp_path / f"picture.{suffix}", Image.Exif()
    exif[0x112] = orientation
    Image.fromarray(noise(9, 6)).save(path, exif=exif)
    want = np.asarray(ImageOps.exif_transpose(Image.open(path)), int)
    np.testing.assert_allclose(vision.read_image(path), want, atol=2)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "ppm"])
def test_names_a_truncated_file(tmp_path, suffix):
    path = tmp_path / f"cut.{suffix}"
    Image.fromarray(noise(40, 40)).save(path)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ingot.Error, match=rf"cut\.{suffix}.*truncated"):
        vision.read_image(path)


@pytest.mark.parametrize("size", [(16, 11), (80, 50), (53, 9)])
@pytest.mark.parametrize("name", ["bilinear", "bicubic"])
def test_resizes_exactly_as_pillow_does(tmp_path, name, size):
    got = seen(tmp_path, noise(53, 37), f"1,3,{size[1]},{size[0]}", "--interpolation", name)
    want = Image.fromarray(noise(53, 37)).resize(size, Image.Resampling[name.upper()])
    np.testing.assert_array_equal(got, planes(want))


@pytest.mark.parametrize("size", [(16, 11), (80, 50)])
@pytest.mark.parametrize(("name", "mode"), [("bilinear", "linear"), ("bicubic", "cubic")])
def test_resizes_without_antialiasing(tmp_path, name, mode, size):
    pixels = noise(53, 37)
    options = ("--interpolation", name, "--no-antialias")
    got = seen(tmp_path, pixels, f"1,3,{size[1]},{size[0]}", *options)
    model = save_model(
        tmp_path / "resize.onnx",
        "(float[1,3,H,W] x) => (float[1,3,P,Q] y)",
        f'y = Resize<mode="{mode}">(x, , , size)',
        size=[1, 3, *size[::-1]],
    )
    inputs = {"x": planes(pixels)[None].astype(np.float32)}
    (want,) = onnxruntime.InferenceSession(model).run(None, inputs)
    np.testing.assert_allclose(got, want[0].clip(0, 255), atol=0.53)


def test_takes_grey_and_channels_last_bytes(tmp_path):
    pixels = noise(7, 5)
    np.testing.assert_array_equal(seen(tmp_path, pixels, "1,5,7,3", dtype="uint8"), pixels)
    grey = Image.fromarray(pixels).convert("L")
    np.testing.assert_array_equal(seen(tmp_path, pixels, "1,1,5,7", dtype="float16")[0], grey)


def test_reads_a_hugging_face_config(tmp_path):
    config = {
        "size": {"shortest_edge": 20},
        "do_center_crop": True,
        "crop_size": {"height": 16, "width": 16},
        "resample": 3,
        "image_mean": [10, 20, 30],
        "image_std": 2,
    }
    (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    got = seen(tmp_path, noise(61, 40), "1,3,H,W", "--preprocessor-config", "config.json")
    want = Image.fromarray(noise(61, 40)).resize((30, 20)).crop((7, 2, 23, 18))
    np.testing.assert_array_equal(got, planes((np.asarray(want) - [10, 20, 30]) / 2))


@pytest.mark.parametrize(
    ("config", "picture", "size"),
    [
        ({"size": {"shortest_edge": 80, "longest_edge": 133}}, (34, 25), (108, 80)),
        ({"size": {"shortest_edge": 80, "longest_edge": 133}}, (192, 108), (133, 75)),
        ({"size": 56, "keep_aspect_ratio": True, "ensure_multiple_of": 14}, (192, 108), (98, 56)),
        ({"size": 56, "keep_aspect_ratio": True, "ensure_multiple_of": 14}, (34, 25), (56, 42)),
    ],
)
def test_keeps_the_aspect_ratio_as_transformers_does(tmp_path, config, picture, size):
    (tmp_path / "config.json").write_text(json.dumps(config))
    got = seen(tmp_path, noise(*picture), "1,3,H,W", "--preprocessor-config", "config.json")
    assert got.shape == (3, *size[::-1])


def test_takes_a_list_for_a_size_and_one_mean_for_all(tmp_path):
    config = {"size": [5, 7], "do_rescale": False, "image_mean": [4], "image_std": [2]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    got = seen(tmp_path, noise(7, 5), "1,3,H,W", "--preprocessor-config", "config.json")
    np.testing.assert_array_equal(got, planes((noise(7, 5) - 4.0) / 2))


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"size": None}, "size is missing"),
        ({"size": "224"}, 'size is "224", but must be a number'),
        ({"size": {"height": 8, "width": 8.5}}, "size.width is 8.5, but must be a whole number"),
        ({"size": {"shortest_edge": 0}}, "size.shortest_edge is 0"),
        ({"do_center_crop": True}, "crop_size is missing"),
        ({"do_resize": "false"}, 'do_resize is "false", but must be true or false'),
        ({"image_mean": [0, 0, 0, 0], "image_std": 1}, "image_mean is a list of 4"),
        ({"image_mean": 0, "image_std": [1, "1", 1]}, 'image_std[1] is "1"'),
        ({"rescale_factor": "1/255"}, 'rescale_factor is "1/255"'),
        ({"resample": "bicubic"}, 'resample is "bicubic", but must be 0 (nearest)'),
        ({"image_processor_type": 1}, "image_processor_type is 1"),
    ],
)
def test_names_the_wrong_key_of_a_hugging_face_config(tmp_path, config, words):
    path = tmp_path / "config.json"
    path.write_text(json.dumps({"size": 8} | config))
    with pytest.raises(ingot.ModelError, match=re.escape(f"config.json: {words}")):
        ingot.build(mirror(tmp_path / "mirror.onnx"), device="cpu", preprocessor_config=path)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"std": (1, 0, 1)}, "std"), ({"resize": "squash"}, "letterbox"), ({"labels": "no"}, "no")],
)
def test_refuses_bad_options(tmp_path, options, message):
    with pytest.raises(ingot.Error, match=message):
        ingot.build(mirror(tmp_path / "mirror.onnx"), device="cpu", **options)
