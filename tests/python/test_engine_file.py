"""Saving and loading, and the cache folder."""

import struct
from pathlib import Path

import numpy as np
import onnx
import pytest
from runtime_models import assert_right, error_of, noise, perceptron, reference, save, stored_model

import ingot
from ingot import vision

MODEL = perceptron()
FEEDS = {"x": noise(4, 64)}
PROFILE = {"x": ((1, 64), (4, 64), (16, 64))}
FIXTURES = Path(__file__).parent / "format_1"


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_same_bits_after_loading(tmp_path, device, precision):
    engine = ingot.build(MODEL, device=device, precision=precision, profile=PROFILE)
    engine.save(tmp_path / "a.ingot")
    assert (tmp_path / "a.ingot").read_bytes() == engine.serialize()
    for source in (tmp_path / "a.ingot", engine.serialize()):
        loaded = ingot.load(source, device)
        np.testing.assert_array_equal(loaded.run(FEEDS)["y"], engine.run(FEEDS)["y"])
        assert loaded.serialize() == engine.serialize()
    assert_right(ingot.load(tmp_path / "a.ingot", "cpu").run(FEEDS), MODEL, FEEDS, 0.02)
    assert_right(
        ingot.load(engine.serialize(), device, recompile=True).run(FEEDS), MODEL, FEEDS, 0.02
    )


def test_built_for_a_gpu_that_need_not_be_there(command_line, tmp_path, device):
    save(MODEL, tmp_path / "model.onnx")
    command_line(
        "build", "model.onnx", "--target", "sm_90", "--shape", "x=4x64", "--device", "auto"
    )
    assert b"\x7fELF" in (tmp_path / "model.ingot").read_bytes()
    assert 1e-5 < command_line.json("inspect", "model.ingot")["error"] < 0.01
    assert_right(ingot.load(tmp_path / "model.ingot", device).run(FEEDS), MODEL, FEEDS)


def test_narrow_weights_are_stored_narrow():
    def size(**options):
        return len(ingot.build(MODEL, device="cpu", **options).serialize())

    pinned = size(precision="fp16", layer_precision={"y": "fp32"})
    assert size(precision="fp16") < 0.52 * size() < pinned < 0.7 * size()


def weight_in(place):
    """A product whose weight is a node, is read from both branches of an If, or lies in them."""
    weight = onnx.numpy_helper.from_array(noise(256, 256) / 16, "w")
    branch = "g () => (float[4,256] {0}) {{ {0} = MatMul(x, w) }}"
    branches = f"then_branch={branch.format('a')}, else_branch={branch.format('b')}"
    body = "y = MatMul(x, w)" if place == "node" else f"y = If<{branches}>(c)"
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 18]>'
        f"m (float[4,256] x, bool c) => (float[4,256] y) {{ {body} }}"
    )
    if place == "node":
        model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["w"], value=weight))
    elif place == "outside":
        model.graph.initializer.append(weight)
    else:
        for attribute in model.graph.node[0].attribute:
            attribute.g.initializer.append(weight)
    return model


@pytest.mark.parametrize("place", ["node", "outside", "inside"])
def test_weights_in_nodes_and_branches_are_stored_narrow(tmp_path, device, place):
    model = weight_in(place)
    engine = ingot.build(model, device="cpu", precision="fp16")
    assert len(engine.serialize()) < 0.52 * model.ByteSize()
    onnx.checker.check_model(stored_model(engine, tmp_path))
    for condition in (True, False):
        feeds = {"x": noise(4, 256), "c": np.array(condition)}
        assert_right(ingot.load(engine.serialize(), device).run(feeds), model, feeds)
    wide = ingot.build(model, device="cpu", precision="fp16", layer_precision={"y": "fp32"})
    assert len(wide.serialize()) > model.ByteSize()


def test_file_holds_a_valid_onnx_model(tmp_path):
    model = stored_model(ingot.build(MODEL, device="cpu", precision="fp16"), tmp_path)
    onnx.checker.check_model(model)
    assert_right(reference(model, FEEDS), MODEL, FEEDS)


@pytest.mark.parametrize("name", sorted(path.stem for path in FIXTURES.glob("*.engine")))
def test_engines_of_format_1_give_the_same_results(device, name):
    engine = ingot.load(FIXTURES / f"{name}.engine", device)
    sample = dict(np.load(FIXTURES / f"{name}.npz"))
    outputs = engine.run([sample["x"]])
    assert outputs
    for output, values in outputs.items():
        assert error_of(values, sample[output]) <= (1e-5 if name.endswith("fp32") else 0.02)


@pytest.mark.parametrize("task", ["classify", "detect"])
def test_engines_of_format_1_keep_their_picture_settings(device, task):
    model = vision.Model(ingot.load(FIXTURES / f"{task}_fp32.engine", device))
    sample = dict(np.load(FIXTURES / f"{task}_fp32.npz"))
    results = getattr(model, task)(sample["picture"])
    assert [result.label for result in results] == list(sample["labels"])
    numbers = [[result.score, *getattr(result, "box", ())] for result in results]
    # A GPU's resize may differ by one level.
    np.testing.assert_allclose(numbers, sample["numbers"], rtol=0.02, atol=0.01)


def test_any_damage_is_refused():
    content = ingot.build(MODEL, device="cpu").serialize()
    for at in [*range(0, 1024, 7), *range(1024, len(content), 997), len(content) - 1]:
        for spoilt in (content[:at], content[:at] + bytes([content[at] ^ 4]) + content[at + 1 :]):
            with pytest.raises(ingot.ModelError):
                ingot.load(spoilt, "cpu")
    with pytest.raises(ingot.ModelError, match=r"format 2.*later release"):
        ingot.load(content[:8] + struct.pack("<Q", 2) + content[16:], "cpu")


def test_saving_over_a_loaded_engine(tmp_path, device):
    path = tmp_path / "a.ingot"
    ingot.build(MODEL, device=device).save(path)
    loaded = ingot.load(path, device)
    ingot.build(perceptron(seed=1), device=device).save(path)
    assert_right(loaded.run(FEEDS), MODEL, FEEDS)


def test_full_disk_keeps_the_earlier_engine(command_line, tmp_path):
    save(MODEL, tmp_path / "model.onnx")
    (tmp_path / "model.ingot").write_text("earlier")
    result = command_line("build", "model.onnx", status=1, prelude="ulimit -f 16")
    assert "cannot write model.ingot" in result.stderr
    assert (tmp_path / "model.ingot").read_text() == "earlier"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.ingot", "model.onnx"]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("INGOT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def cached_engines(cache):
    return {path.name: path.stat().st_ino for path in cache.glob("engines/*.ingot")}


def test_cache_goes_by_content_and_options(cache, tmp_path, device):
    first = save(MODEL, tmp_path / "first.onnx")
    ingot.build(first, device=device, cache=True)
    before = cached_engines(cache)
    second = ingot.build(save(MODEL, tmp_path / "second.onnx"), device=device, cache=True)
    assert (len(before), cached_engines(cache), second.name) == (1, before, "second")
    ingot.build(first, device=device, cache=True, rebuild=True)
    assert cached_engines(cache).keys() == before.keys() and cached_engines(cache) != before
    ingot.build(first, device=device, cache=True, profile=PROFILE)
    assert len(cached_engines(cache)) == 2


def test_cache_sees_new_external_weights(cache, tmp_path, device):
    for seed in (0, 1):
        path = tmp_path / "model.onnx"
        (tmp_path / "data").unlink(missing_ok=True)
        onnx.save(perceptron(seed), path, save_as_external_data=True, location="data")
        assert_right(
            ingot.build(path, device=device, cache=True).run(FEEDS), perceptron(seed), FEEDS
        )
    assert len(cached_engines(cache)) == 2


def test_damaged_or_unusable_cache(cache, device, monkeypatch):
    ingot.build(MODEL, device=device, cache=True).run(FEEDS)
    for path in cache.glob("*/*"):
        path.write_bytes(path.read_bytes()[:-3] + b"bad")
    assert_right(ingot.build(MODEL, device=device, cache=True).run(FEEDS), MODEL, FEEDS)
    (cache / "obstacle").write_text("")
    monkeypatch.setenv("INGOT_CACHE_DIR", str(cache / "obstacle"))
    assert_right(ingot.build(MODEL, device=device, cache=True).run(FEEDS), MODEL, FEEDS)


def test_cache_is_bounded_and_spares_other_files(cache, monkeypatch):
    monkeypatch.setenv("INGOT_CACHE_SIZE", "250K")
    (cache / "engines").mkdir(parents=True)
    (cache / "engines" / "mine.ingot").write_text("keep me")
    for seed in range(5):
        ingot.build(perceptron(seed), device="cpu", cache=True)
    assert len(cached_engines(cache)) == 3
    assert (cache / "engines" / "mine.ingot").read_text() == "keep me"
