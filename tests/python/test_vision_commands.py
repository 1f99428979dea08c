"""Folders, output files and exit statuses of the four picture commands."""

import json
import sys

import numpy as np
import pytest
from PIL import Image
from vision_models import (
    HEAD,
    colour_classifier,
    command,
    constant_outputs,
    flat,
    mirror,
    noise,
    red_as_depth,
)


@pytest.fixture
def ingot(tmp_path):
    def call(*arguments, status=0):
        return command(tmp_path, "ingot", *arguments, "--device", "cpu", status=status)

    return call


@pytest.mark.parametrize("batch", [1, 3])
def test_a_bad_file_is_named_and_the_rest_go_on(tmp_path, ingot, batch):
    (tmp_path / "photos").mkdir()
    for index in range(8):
        Image.fromarray(flat(255 * np.eye(3)[index % 3])).save(tmp_path / f"photos/{index}.PNG")
    for name in ("4.PNG", ".hidden.png", "notes.txt"):
        (tmp_path / "photos" / name).write_text("no picture")
    model = colour_classifier(tmp_path / "m.onnx", batch)
    result = ingot("classify", model, "photos", "--top-k", 1, "--json", status=1)
    best = [(e["image"], e["results"][0]["class"]) for e in json.loads(result.stdout)]
    assert best == [(f"photos/{index}.PNG", index % 3) for index in range(8) if index != 4]
    assert "photos/4.PNG" in result.stderr and "1 of 8" in result.stderr


def test_no_result_replaces_an_input_or_another(tmp_path, ingot):
    names = ["a.jpg", "a.mask.png", "a.png"]
    for name in names:
        Image.fromarray(noise(5, 4)).save(tmp_path / name)
    before = [(tmp_path / name).read_bytes() for name in names]
    (tmp_path / "link.png").hardlink_to(tmp_path / "a.png")
    model = mirror(tmp_path / "m.onnx")
    report = json.loads(ingot("segment", model, *names, "--json").stdout)
    assert [e["output"] for e in report] == ["a-2.mask.png", "a.mask.mask.png", "a-3.mask.png"]
    assert "is an input" in ingot("segment", model, "a.png", "-o", "link.png", status=2).stderr
    assert "give a folder" in ingot("segment", model, *names, "-o", "b.png", status=2).stderr
    assert [(tmp_path / name).read_bytes() for name in names] == before


def test_depth_formats(tmp_path, ingot):
    pixels = noise(9, 7)
    Image.fromarray(pixels).save(tmp_path / "in.ppm")
    depth = ("depth", red_as_depth(tmp_path / "m.onnx"), "in.ppm", "--scale", 1)
    ingot(*depth, "-o", "maps", "--format", "npy")
    np.testing.assert_array_equal(np.load(tmp_path / "maps/in.depth.npy"), pixels[..., 0])
    ingot(*depth, "-o", "map.png", "--png16", 100)
    np.testing.assert_array_equal(Image.open(tmp_path / "map.png"), pixels[..., 0] * 100.0)
    assert "16 bits" in ingot(*depth, "-o", "big.png", "--png16", 1000, status=1).stderr
    assert not (tmp_path / "big.png").exists()


def test_detect_finds_the_prototxt_and_lowers_its_threshold(tmp_path, ingot):
    raw = np.full((1, 14, 2, 2), -9.0)
    raw[0, :7, 1, 0] = [0, 0, 0, 0, 0, -9, -0.5]  # A score of 0.19.
    model = constant_outputs(tmp_path / "m.onnx", 16, raw=raw)
    (tmp_path / "m.prototxt").write_bytes(HEAD.replace("\n", "\r\n").encode("utf-8-sig"))
    Image.fromarray(flat(0, 32, 32)).save(tmp_path / "in.png")
    assert "nothing found" in ingot("detect", model, "in.png").stdout
    ingot("detect", model, "in.png", "--threshold", 0.1, "-o", "report.json")
    (entry,) = json.loads((tmp_path / "report.json").read_text())
    assert [(hit["class"], hit["box"]) for hit in entry["results"]] == [(1, [0, 18, 16, 30])]


@pytest.mark.unsanitized
def test_a_folder_runs_in_flat_memory(tmp_path):
    model = constant_outputs(tmp_path / "m.onnx", 256, y=np.zeros((1, 1000)))
    Image.fromarray(noise(300, 200)).save(tmp_path / "a.jpg")
    measure = "import os, sys; print(os.wait4(os.spawnvp(os.P_NOWAIT, 'ingot', sys.argv), 0)[2][2])"

    def peak_kib(count):
        arguments = ("classify", model, *["a.jpg"] * count, "--device", "cpu", "--threads", 1)
        return int(command(tmp_path, sys.executable, "-c", measure, *arguments).stdout.split()[-1])

    assert peak_kib(200) < peak_kib(10) + 20_000  # 200 inputs are 150 MB.
