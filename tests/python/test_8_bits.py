"""Engines in INT8 and FP8: where they round, how they calibrate, and what their check widens."""

import io
import re
import struct

import numpy as np
import onnx
import pytest
from runtime_models import assert_right, error_of, noise, parse, perceptron, reference, save
from vision_models import HEAD

import ingot

IMAGE = {"x": noise(1, 3, 16, 16, seed=9)}
IMAGES = noise(16, 3, 16, 16)
TOKENS = {"x": noise(1, 24, 64, seed=9)}
SEQUENCES = noise(16, 24, 64)


def kernel(outputs, inputs, size=3, seed=0):
    return noise(outputs, inputs, size, size, seed=seed, scale=(2 / inputs) ** 0.5 / size)


def residual_net():
    return parse(
        """(float[batch, 3, 16, 16] x) => (float[batch, 32, 8, 8] y) {
            stem = Conv<pads = [1, 1, 1, 1]>(x, w0)
            active = Relu(stem)
            pooled = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(active)
            inner = Conv<pads = [1, 1, 1, 1]>(pooled, w1, bias)
            inner_active = Relu(inner)
            branch = Conv<pads = [1, 1, 1, 1]>(inner_active, w2)
            shortcut = Conv(pooled, w3)
            sum = Add(branch, shortcut)
            stream = Relu(sum)
            next = Conv<pads = [1, 1, 1, 1]>(stream, w4, bias)
            next_sum = Add(next, stream)
            second = Relu(next_sum)
            joined = Concat<axis = 1>(second, pooled)
            y = Conv(joined, w5)
        }""",
        w0=kernel(16, 3),
        w1=kernel(32, 16),
        w2=kernel(32, 32),
        w3=kernel(32, 16, 1),
        w4=kernel(32, 32, seed=1),
        w5=kernel(32, 48, 1),
        bias=noise(32, scale=0.1),
    )


def transformer(outlier=1.0):
    """One channel of the norm's result is `outlier` times as large, and its weights as small."""
    gain = np.ones(64, np.float32)
    gain[5] = outlier
    return parse(
        """(float[batch, 24, 64] x) => (float[batch, 24, 64] y) {
            normed = LayerNormalization(x, gain, shift)
            q = MatMul(normed, wq)
            k = MatMul(normed, wk)
            v = MatMul(normed, wv)
            turned = Transpose<perm = [0, 2, 1]>(k)
            scores = MatMul(q, turned)
            shares = Softmax(scores)
            mixed = MatMul(shares, v)
            projected = MatMul(mixed, wo)
            y = Add(projected, shift)
        }""",
        gain=gain,
        shift=noise(64, scale=0.01),
        wq=noise(64, 64, seed=1, scale=1 / 16) / gain[:, None],
        wk=noise(64, 64, seed=2, scale=1 / 32) / gain[:, None],
        wv=noise(64, 64, seed=3, scale=1 / 8) / gain[:, None],
        wo=noise(64, 64, seed=4, scale=1 / 8),
    )


def cancelling(offset):
    """In a chain of products, the fourth has to cancel a large offset."""
    chain = [f"t{i + 1} = MatMul(t{i}, mild)" for i in range(8)]
    chain[3] = "up = Add(t3, offset) a = Abs(up) t4 = MatMul(a, balanced)"
    half = np.round(noise(32, 64, scale=4)) / 32
    return parse(
        f"(float[batch, 64] t0) => (float[batch, 64] t8) {{ {' '.join(chain)} }}",
        mild=np.linalg.qr(noise(64, 64))[0],
        offset=np.full(64, offset, np.float32),
        balanced=np.concatenate([half, -half]),
    )


@pytest.fixture
def build(tmp_path, device, monkeypatch):
    """On the CPU, the layers that are not in 8 bits round as a GPU's do."""
    monkeypatch.setenv("INGOT_SIMULATE_ROUNDING", "1")

    def call(model, samples=None, **options):
        if samples is not None:
            options["calibration"] = tmp_path / "samples.npz"
            np.savez(options["calibration"], **{model.graph.input[0].name: samples})
        return ingot.build(model, **{"device": device, "precision": "int8"} | options)

    return call


# A GPU would leave products this small in 16 bits.
PRODUCTS = {"layer_precision": {"MatMul": "int8"}}


def stored_model(engine):
    """The ONNX model in an engine's file."""
    file = io.BytesIO(engine.serialize())
    file.seek(16)
    _, graph, _ = (file.read(*struct.unpack("<Q", file.read(8))) for _ in range(3))
    weights = -(-(file.tell() + 8) // 64) * 64
    model = onnx.load_from_string(graph)
    for tensor in model.graph.initializer:
        if place := {entry.key: entry.value for entry in tensor.external_data}:
            file.seek(weights + int(place.get("offset", 0)))
            tensor.raw_data = file.read(int(place["length"]))
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
    return model


def grids(engine):
    """The scale and the zero point of each rounded tensor."""
    graph = stored_model(engine).graph
    values = {x.name: onnx.numpy_helper.to_array(x) for x in graph.initializer}
    return {
        node.input[0].removesuffix("/smoothed"): (values[node.input[1]], values[node.input[2]])
        for node in graph.node
        if node.op_type == "QuantizeLinear"
    }


def inputs_of(engine, output):
    (node,) = (node for node in stored_model(engine).graph.node if output in node.output)
    return list(node.input)


def test_a_residual_stream_stays_in_8_bits(build):
    engine = build(residual_net(), IMAGES)
    found = grids(engine)
    assert found.keys() == {
        *("active", "pooled", "inner_active", "shortcut", "stream", "second", "joined")
    }
    assert found["active"] == found["pooled"] == found["second"] == found["joined"]
    assert (found["stream"][1].dtype, found["stream"][1]) == (np.uint8, 0)
    assert (found["shortcut"][1].dtype, found["shortcut"][1]) == (np.int8, 0)
    assert inputs_of(engine, "sum") == ["shortcut/qdq", "branch"]
    assert inputs_of(engine, "next_sum") == ["stream/qdq", "next"]
    report = engine.inspect()
    assert (report["precision"], report["widened_layers"]) == ("int8", [])
    assert 0.005 < report["error"] < 0.08
    assert 0.9 < report["share_in_8_bits"] < 1
    assert_right(engine.run(IMAGE), residual_net(), IMAGE, 0.08)


def test_two_summed_projections_become_one(build):
    model = parse(
        """(float[batch, 16, 8, 8] x) => (float[batch, 32, 8, 8] y) {
            a = Conv<pads = [1, 1, 1, 1]>(x, w1)
            b = Conv<pads = [1, 1, 1, 1]>(x, w2)
            first = Conv(a, w3)
            second = Conv(b, w4)
            y = Add(first, second)
        }""",
        w1=kernel(16, 16),
        w2=kernel(32, 16),
        w3=kernel(32, 16, 1),
        w4=kernel(32, 32, 1),
    )
    engine, feeds = build(model, noise(8, 16, 8, 8)), {"x": noise(1, 16, 8, 8)}
    assert "k=48" in engine.inspect(per_layer=True)["layers"][-1]["summary"]
    assert_right(engine.run(feeds), model, feeds, 0.05)


def test_the_stored_graph_is_standard(build, device):
    engine = ingot.load(build(residual_net(), IMAGES).serialize(), device)
    onnx.checker.check_model(stored_model(engine), full_check=True)
    assert_right(engine.run(IMAGE), stored_model(engine), IMAGE, 0.03)


def test_a_transformer_rounds_only_what_meets_weights(build):
    engine = build(transformer(), SEQUENCES, **PRODUCTS)
    assert grids(engine).keys() == {"normed", "mixed"}
    assert_right(engine.run(TOKENS), transformer(), TOKENS, 0.08)


def test_outlier_channels_are_smoothed_into_the_norm(build):
    model = transformer(outlier=100)
    engine = build(model, SEQUENCES, **PRODUCTS)
    assert engine.inspect()["widened_layers"] == []
    assert inputs_of(engine, "normed/smoothed")[0] == "x"
    assert_right(engine.run(TOKENS), model, TOKENS, 0.08)


def test_a_zero_point_is_used_where_it_helps(build):
    model = parse(
        "(float[batch, 64] x) => (float[batch, 64] y) { y = MatMul(x, w) }", w=noise(64, 64)
    )
    centred, skewed = noise(64, 64), np.abs(noise(64, 64)) - 0.2
    assert grids(build(model, centred))["x"][1] == 0
    assert 0 < grids(build(model, skewed))["x"][1] < 32


def test_a_rare_outlier_that_no_weight_reads_is_clipped(build):
    weight, samples = noise(64, 64), noise(64, 64)
    weight[7], samples[0, 7] = 0, 40
    model = parse("(float[4, 64] x) => (float[4, 64] y) { y = MatMul(x, w) }", w=weight)
    assert build(model, samples).inspect()["error"] < 0.02


def test_fp8(build, device):
    engine = build(residual_net(), IMAGES, precision="fp8", tolerance=0.2)
    types = {x.name: x.data_type for x in stored_model(engine).graph.initializer}
    assert types["stream/qdq_zero"] == onnx.TensorProto.FLOAT8E4M3FN
    assert types["next/qdq_weight_levels"] == onnx.TensorProto.FLOAT8E4M3FN
    assert 0.02 < engine.inspect()["error"] < 0.16
    assert_right(ingot.load(engine.serialize(), device).run(IMAGE), residual_net(), IMAGE, 0.2)


@pytest.mark.parametrize(("offset", "row"), [(60, "in 16 bits"), (3000, "in FP32")])
def test_the_layer_at_fault_is_widened_no_more_than_needed(
    build, command_line, tmp_path, offset, row
):
    model, feeds = cancelling(offset), {"t0": noise(8, 64, seed=5)}
    engine = build(model, noise(16, 64), calibration_iterations=0, tolerance=0.07, **PRODUCTS)
    report = engine.inspect()
    assert "t4" in report["widened_layers"] and len(report["widened_layers"]) <= 3
    assert report["error"] <= 0.8 * 0.07
    assert_right(engine.run(feeds), model, feeds, 0.07)
    engine.save(tmp_path / "e.ingot")
    printed = command_line("inspect", "e.ingot").stdout
    assert re.search(f"{row} .*t4", printed) and ("in FP32" in printed) == (offset > 60)


def test_unreachable_tolerance_leaves_no_layer_in_8_bits(build, capfd):
    engine = build(residual_net(), IMAGES, tolerance=0.005)
    assert engine.precision == "fp16" and not grids(engine)
    assert "no layer can bear int8" in capfd.readouterr().err


def test_pins(build):
    engine = build(residual_net(), IMAGES, layer_precision={"next": "fp16", "stem": "int8"})
    assert "x" in grids(engine) and "stream" not in grids(engine)
    engine = build(residual_net(), IMAGES, precision="fp16", layer_precision={"y": "int8"})
    assert grids(engine).keys() == {"joined"}
    with pytest.raises(ingot.OptionError, match="both int8 and fp8"):
        build(residual_net(), IMAGES, layer_precision={"y": "fp8"})


def test_projections_that_can_run_before_an_interpolation_stay_floats(build):
    model = parse(
        """(float[batch, 16, 8, 8] x) => (float[batch, 16, 16, 16] y) {
            wide = Conv<pads = [1, 1, 1, 1]>(x, w1)
            large = Resize<mode = "linear">(wide, , scales)
            y = Conv(large, w2)
        }""",
        w1=kernel(32, 16),
        w2=kernel(16, 32, 1),
        scales=np.float32([1, 1, 2, 2]),
    )
    assert grids(build(model, noise(4, 16, 8, 8))).keys() == {"x"}


def test_bias_correction_helps(build):
    model = parse(
        "(float[n, 64] x) => (float[n, 64] y) { a = Gemm(x, w) b = Relu(a) y = Gemm(b, w) }",
        w=noise(64, 64, scale=1 / 8),
    )
    samples, feeds = noise(64, 64) + 4, {"x": noise(64, 64, seed=3) + 4}

    def error(**options):
        got = build(model, samples, **options).run(feeds)["y"]
        return error_of(got, reference(model, feeds)["y"])

    assert error() < 0.9 * error(calibration_iterations=0)


def test_weights_are_stored_once_in_8_bits(build):
    model = parse(
        """(int64[batch, 8] ids) => (float[batch, 8, 256] y) {
            rows = Gather(table, ids)
            hidden = MatMul(rows, w)
            y = MatMul(hidden, w)
        }""",
        table=noise(1000, 256),
        w=noise(256, 256, scale=1 / 16),
    )
    ids = np.random.default_rng(0).integers(0, 1000, (1, 8))
    engine = build(model, ids, device="cpu")
    assert len(engine.serialize()) < 0.27 * model.ByteSize()
    assert_right(engine.run([ids]), model, {"ids": ids}, 0.05)


def test_a_cache_alone_gives_the_same_grids(build, tmp_path):
    model, options = transformer(outlier=100), {"calibration_cache": tmp_path / "c", **PRODUCTS}
    first = build(model, SEQUENCES, **options)
    second = build(model, **options)
    assert grids(second) == grids(first) and 0 < second.inspect()["error"] < 0.08
    assert_right(second.run(TOKENS), model, TOKENS, 0.08)


def test_a_tensorrt_cache(build, tmp_path):
    scale = struct.pack(">f", 5 / 127).hex()
    (tmp_path / "c").write_text(f"TRT-8601-EntropyCalibration2\nx: {scale}\nactive: {scale}\n")
    found = grids(build(perceptron(), calibration_cache=tmp_path / "c"))
    assert [found[name][0] for name in ("x", "active")] == pytest.approx([5 / 127, 5 / 255])


def test_the_engine_cache_knows_the_calibration_cache(build, tmp_path):
    options = {"calibration_cache": tmp_path / "c", "cache": True}
    for reach in (4, 5):
        (tmp_path / "c").write_text(f"INGOT-RANGES-1\nx: -{reach} {reach}\nactive: 0 5\n")
        assert grids(build(perceptron(), **options))["x"][0] == pytest.approx(reach / 127)


def test_options_that_do_not_go_together(build, tmp_path):
    with pytest.raises(ingot.OptionError, match="needs --calibration"):
        build(perceptron())
    with pytest.raises(ingot.OptionError, match="need int8 or fp8"):
        build(perceptron(), precision="fp16", calibration_cache=tmp_path / "c")


def test_a_quantised_model_needs_no_calibration(build):
    model = stored_model(build(residual_net(), IMAGES))
    assert build(model).inspect()["share_in_8_bits"] > 0.9
    assert build(model, precision="fp16").inspect()["tolerance"] == 0.1


def test_a_machine_without_a_gpu_calibrates_for_one(build, device):
    content = build(residual_net(), IMAGES, device="auto", target="sm_90").serialize()
    assert_right(ingot.load(content, device).run(IMAGE), residual_net(), IMAGE, 0.08)


def test_a_gpu_without_fp8_says_so(build, capfd):
    engine = build(perceptron(), noise(4, 64), device="auto", target="sm_80", precision="fp8")
    assert engine.precision == "fp16" and "no fp8 kernels" in capfd.readouterr().err


def test_sizes_that_the_data_decides(build):
    model = parse(
        """(float[6, 64] x) => (float[rows, 64] y) {
            sums = ReduceSum<keepdims = 0>(x, one)
            is_chosen = Greater(sums, least)
            chosen = Compress<axis = 0>(x, is_chosen)
            y = MatMul(chosen, w)
        }""",
        one=np.array([1]),
        least=np.float32(0),
        w=noise(64, 64),
    )
    samples, feeds = noise(24, 64), {"x": noise(6, 64, seed=1)}
    samples[6:12] = -np.abs(samples[6:12])
    engine = build(model, samples)
    assert grids(engine).keys() == {"chosen"}
    assert_right(engine.run(feeds), model, feeds, 0.05)


def test_a_detector_is_judged_at_its_raw_heads(build, tmp_path):
    model = parse(
        """(float[1, 3, 16, 16] x) => (float[1, 14, 16, 16] raw) {
            a = Conv(x, w1)
            raw = Conv(a, w2)
        }""",
        w1=kernel(16, 3, 1),
        w2=kernel(14, 16, 1),
    )
    (tmp_path / "head.prototxt").write_text(HEAD)
    options = {"detection_head": tmp_path / "head.prototxt", "layer_precision": {"raw": "int8"}}
    engine = build(model, IMAGES, **options)
    assert len(grids(engine)) == 1 and 0 < engine.inspect()["error"] < 0.08
    assert engine.run(IMAGE)["detections"].shape == (1, 12, 6)


def test_verify_follows_8_bit_layers(build, tmp_path):
    path = save(cancelling(100), tmp_path / "model.onnx")
    engine = build(cancelling(100), noise(16, 64), tolerance=2, **PRODUCTS)
    report = engine.verify(path, {"t0": noise(8, 64)}, tolerance=0.05, per_layer=True)
    assert report["first_diverging_layer"] == "t4_node"


def test_a_cache_keeps_the_means_that_correct_the_biases(build, tmp_path):
    options = {"calibration_cache": tmp_path / "c"}
    first, second = (build(residual_net(), IMAGES, **options) for _ in range(2))
    assert stored_model(first) == stored_model(second)


@pytest.mark.parametrize("precision", ["int8", "fp8"])
@pytest.mark.parametrize("scale", [1 / 100, 5, 1e6])
def test_inputs_far_from_the_calibration_data_are_not_rounded(
    build, device, capfd, precision, scale
):
    model = parse(
        "(float[n, 64] x) => (float[n, 64] y) { a = MatMul(x, w) b = Relu(a) y = MatMul(b, w) }",
        w=noise(64, 64, scale=1 / 8),
    )
    options = {"precision": precision, "calibration_iterations": 0}
    engine = ingot.load(build(model, noise(64, 64), **options).serialize(), device)
    usual, stray = {"x": noise(100, 64, seed=1)}, {"x": noise(100, 64, seed=2, scale=scale)}
    before = engine.run(usual)["y"]
    assert "was calibrated for" not in capfd.readouterr().err
    for _ in range(2):
        assert_right(engine.run(stray), model, stray, 0.05)
    assert capfd.readouterr().err.count("the input 'x' reaches") == 1
    np.testing.assert_array_equal(engine.run(usual)["y"], before)


def test_generated_inputs_suit_the_calibration_data(build, capfd):
    engine = build(residual_net(), np.abs(IMAGES) / 10)
    engine.warmup()
    assert "was calibrated for" not in capfd.readouterr().err
    engine.run(IMAGE)
    assert "was calibrated for" in capfd.readouterr().err


def test_a_mask_may_leave_its_calibrated_range(build, tmp_path, capfd):
    model = parse(
        """(float[n, 64] x, float[n, 64] mask) => (float[n, 64] y) {
            scores = Add(x, mask)
            shares = Softmax(scores)
            y = MatMul(shares, w)
        }""",
        w=noise(64, 64),
    )
    np.savez(tmp_path / "s.npz", x=noise(64, 64), mask=np.zeros((64, 64), np.float32))
    engine = build(model, calibration=tmp_path / "s.npz")
    feeds = {"x": noise(1, 64, seed=1), "mask": np.float32([[0] * 60 + [-3.4e38] * 4])}
    assert_right(engine.run(feeds), model, feeds, 0.1)
    assert grids(engine) and "was calibrated for" not in capfd.readouterr().err
