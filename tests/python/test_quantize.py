"""`ingot quantize`, judged by ONNX Runtime."""

import struct

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from runtime_models import assert_right, error_of, noise, parse, reference, save
from vision_models import HEAD

import ingot

FEEDS = {"x": noise(1, 4, 12, 12, seed=9)}


def residual_net(opset=18, bias=0.1):
    model = parse(
        """(float[batch, 4, 12, 12] x) => (float[batch, 10] y) {
            stem = Conv<pads = [1, 1, 1, 1]>(x, w1, b1)
            first = Relu(stem)
            branch = Conv<pads = [1, 1, 1, 1]>(first, w2, b1)
            sum = Add(first, branch)
            second = Relu(sum)
            pooled = GlobalAveragePool(second)
            flat = Flatten(pooled)
            y = Gemm<transB = 1>(flat, w3, b3)
        }""",
        w1=noise(16, 4, 3, 3, scale=1 / 6),
        b1=noise(16, scale=bias),
        w2=noise(16, 16, 3, 3, scale=1 / 12),
        w3=noise(10, 16, scale=1 / 4),
        b3=noise(10, scale=bias),
    )
    model.opset_import[0].version, model.ir_version = opset, 10
    return model


@pytest.fixture
def quantize(tmp_path, device):
    """Gives the report and the new model."""
    np.savez(tmp_path / "samples.npz", x=noise(16, 4, 12, 12))

    def call(model=None, **options):
        path, output = save(model or residual_net(), tmp_path / "net.onnx"), tmp_path / "q.onnx"
        options = {"calibration": tmp_path / "samples.npz", "device": device} | options
        report = ingot.quantize(path, output, **options)
        onnx.checker.check_model(output, full_check=True)
        return report, onnx.load(output)

    return call


def constants(model, ending):
    tensors = model.graph.initializer
    return [numpy_helper.to_array(x) for x in tensors if x.name.endswith(ending)]


@pytest.mark.parametrize("opset", [11, 13, 21])
def test_8_bits(quantize, device, opset):
    report, model = quantize(residual_net(opset))
    assert (report["quantized_layers"], report["widened_layers"]) == (4, [])
    assert 1e-4 < report["error"] < 0.05
    assert [x.dtype for x in constants(model, "weight_levels")] == [np.int8] * 3
    assert [x.dtype for x in constants(model, "bias_levels")] == [np.int32] * 3
    assert not {"w1", "w2", "w3"} & {x.name for x in model.graph.initializer}
    assert_right(reference(model, FEEDS), residual_net(), FEEDS, 0.05)
    assert_right(ingot.build(model, device=device).run(FEEDS), residual_net(), FEEDS, 0.05)


def test_16_bits(quantize):
    _, model = quantize(residual_net(21), precision="int16")
    assert {x.dtype for x in constants(model, "qdq_zero")} == {np.dtype("uint16")}
    assert_right(reference(model, FEEDS), residual_net(), FEEDS, 1e-3)
    with pytest.raises(ingot.ModelError, match="needs 21"):
        quantize(precision="int16")


def test_powers_of_two(quantize):
    _, model = quantize(power_of_two=True)
    assert all((np.frexp(scale)[0] == 0.5).all() for scale in constants(model, "_scale"))
    assert not any(zero.any() for zero in constants(model, "_zero"))
    assert_right(reference(model, FEEDS), residual_net(), FEEDS, 0.1)


def test_bias_correction_helps(quantize):
    def error(**options):
        got = reference(quantize(**options)[1], FEEDS)["y"]
        return error_of(got, reference(residual_net(), FEEDS)["y"])

    assert error(power_of_two=True) < error(power_of_two=True, calibration_iterations=0)


def test_layers_stay_in_fp32_by_pin_or_by_need(quantize):
    report, model = quantize(layer_precision={"Gemm": "fp32"})
    assert report["quantized_layers"] == 3 and "w3" in {x.name for x in model.graph.initializer}
    tight, _ = quantize(tolerance=report["error"] * 1.1)
    assert tight["widened_layers"] and tight["error"] <= report["error"] * 1.1
    with pytest.raises(ingot.ModelError, match="no layer can be quantised"):
        quantize(tolerance=1e-7)


def test_detector_ends_at_its_raw_heads(quantize, tmp_path):
    (tmp_path / "head.prototxt").write_text(HEAD.replace('"raw"', '"branch"'))
    report, model = quantize(detection_head=tmp_path / "head.prototxt")
    assert [output.name for output in model.graph.output] == ["branch"]
    assert report["quantized_layers"] == 2


def test_cached_ranges_give_the_same_model(quantize, tmp_path):
    cache = tmp_path / "ranges.txt"
    _, first = quantize(calibration_cache=cache, calibration_frames=7)  # Too few for rounds.
    cache.write_text(cache.read_text() + "\n", "utf-8-sig", newline="\r\n")
    report, second = quantize(calibration_cache=cache, calibration=None)
    assert second == first and report["error"] is None


def test_tensorrt_cache(quantize, tmp_path):
    cache = tmp_path / "trt.cache"
    quantize(tensorrt_cache=cache, symmetric=True)
    header, *lines = cache.read_text().splitlines()
    scales = dict(line.split(": ") for line in lines)
    assert header.startswith("TRT-")
    assert scales.keys() == {"x", *(node.output[0] for node in residual_net().graph.node)}
    assert 3 < 127 * struct.unpack(">f", bytes.fromhex(scales["x"]))[0] < 5
    _, model = quantize(calibration_cache=cache, calibration=None, symmetric=True)
    assert_right(reference(model, FEEDS), residual_net(), FEEDS, 0.1)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("TRT-8601-X\nstranger: 3c010a14\n", "none of the model's tensors"),
        ("TRT-8601-X\nx: 3c010a14\n", "no range for branch"),
        ("TRT-8601-X\n\nx: 7fc00000\n", "line 3"),
        ("x: 3c010a14\n", "line 1"),
    ],
)
def test_unusable_cache(quantize, tmp_path, content, words):
    (tmp_path / "cache").write_text(content)
    with pytest.raises(ingot.InputError, match=words):
        quantize(calibration_cache=tmp_path / "cache", calibration=None)
    assert not (tmp_path / "q.onnx").exists()


def test_unreadable_sample_is_named(command_line, tmp_path):
    save(residual_net(), tmp_path / "net.onnx")
    (tmp_path / "samples").mkdir()
    np.save(tmp_path / "samples" / "a.npy", FEEDS["x"])
    line = ("quantize", "net.onnx", "--calibration", "samples", "-o", "q.onnx")
    command_line(*line)
    np.save(tmp_path / "samples" / "b.npy", noise(1, 3, 12, 12))
    assert "b.npy" in command_line(*line, status=1).stderr
