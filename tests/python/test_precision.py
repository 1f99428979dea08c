"""FP16 is never silently wrong. On the CPU these cases round as a GPU does."""

import numpy as np
import pytest
from runtime_models import assert_right, error_of, noise, parse, perceptron, reference, save

import ingot


@pytest.fixture
def build(device, monkeypatch):
    monkeypatch.setenv("INGOT_SIMULATE_ROUNDING", "1")
    return lambda model, **options: ingot.build(model, device=device, precision="fp16", **options)


def amplifier():
    """`middle` is a hundred times the input, and Tanh would hide its overflow."""
    return parse(
        """(float[8, 64] x) => (float[8, 64] y) {
            first = MatMul(x, mild)
            bent = Abs(first)
            middle = MatMul(bent, strong)
            large = Abs(middle)
            last = MatMul(large, mild)
            small = Mul(last, tiny)
            bounded = Tanh(small)
            y = MatMul(bounded, mild)
        }""",
        mild=noise(64, 64, scale=1 / 8),
        strong=noise(64, 64, seed=1, scale=12),
        tiny=np.array(2**-18, np.float32),
    )


def cancelling(depth=6):
    """Halfway down a chain, a large offset is added and then cancelled by a product."""
    chain = [f"a{i} = Abs(t{i}) t{i + 1} = MatMul(a{i}, mild)" for i in range(2 * depth)]
    chain[depth] = f"up = Add(t{depth}, offset) a = Abs(up) t{depth + 1} = MatMul(a, balanced)"
    half = np.round(noise(32, 64, scale=4)) / 32
    return parse(
        f"(float[8, 64] t0) => (float[8, 64] t{2 * depth}) {{ {' '.join(chain)} }}",
        mild=np.linalg.qr(noise(64, 64))[0],
        offset=np.full(64, 300, np.float32),
        balanced=np.concatenate([half, -half]),
    )


def test_fp16_is_really_narrow_and_its_error_is_stored(build, device):
    engine = ingot.load(build(perceptron()).serialize(), device)
    report, feeds = engine.inspect(), {"x": noise(4, 64)}
    assert (report["precision"], report["widened_layers"]) == ("fp16", [])
    assert 1e-5 < report["error"] < report["tolerance"] == 0.01
    assert 1e-5 < error_of(engine.run(feeds)["y"], reference(perceptron(), feeds)["y"]) < 0.01


def test_cpu_runs_fp16_wider_and_says_so(capfd):
    engine = ingot.build(perceptron(), device="cpu", precision="fp16")
    assert engine.precision == "fp32" and "no fp16 kernels" in capfd.readouterr().err
    assert 1e-5 < engine.inspect()["error"] < 0.01


def test_pins_and_the_last_match(build):
    feeds = {"x": noise(4, 64)}
    wide = build(perceptron(), layer_precision={"MatMul": "fp16", "*": "fp32"})
    assert_right(wide.run(feeds), perceptron(), feeds, 1e-5)
    narrow = build(perceptron(), layer_precision={"*": "fp32", "hid*_node": "fp16"})
    assert error_of(narrow.run(feeds)["y"], reference(perceptron(), feeds)["y"]) > 1e-5


def test_run_redoes_an_overflow_and_keeps_the_wider_plan(build, device, capfd):
    model = amplifier()
    engine = build(model)
    assert engine.inspect()["widened_layers"] == []
    for scale in (1, 2000, 2000, 1):
        feeds = {"x": noise(8, 64, scale=scale)}
        assert_right(engine.run(feeds), model, feeds)
    loaded = ingot.load(engine.serialize(), device)
    np.testing.assert_array_equal(loaded.run(feeds)["y"], engine.run(feeds)["y"])
    warnings = capfd.readouterr().err
    assert warnings.count("did not fit FP16") == 1 and "all layers" not in warnings


def test_wait_reports_an_overflow_once(build):
    model = amplifier()
    engine, feeds = build(model), {"x": noise(8, 64, scale=2000)}
    context, x, y = (
        engine.context(),
        engine.to_device(feeds["x"]),
        engine.allocate("float32", (8, 64)),
    )
    context.enqueue([x], [y])
    with pytest.raises(ingot.Overflow):
        context.wait()
    context.enqueue([x], [y])
    context.wait()
    assert_right({"y": engine.to_host(y)}, model, feeds)


def test_overflow_in_calibration_data_widens_at_build(build, tmp_path):
    np.savez(tmp_path / "samples.npz", x=np.concatenate([noise(8, 64), noise(8, 64, scale=300)]))
    widened = build(amplifier(), calibration=tmp_path / "samples.npz")
    assert {"middle", "last"} <= set(widened.inspect()["widened_layers"])
    assert "y" not in widened.inspect()["widened_layers"]
    mild = build(amplifier(), calibration=tmp_path / "samples.npz", calibration_frames=1)
    assert mild.inspect()["widened_layers"] == []


@pytest.mark.parametrize("ending", ["y = Identity(half)", "i = NonZero(x) y = GatherND(half, i)"])
def test_the_models_own_cast_may_overflow(build, ending):
    model = parse(f"(float[1] x) => (float16[1] y) {{ half = Cast<to = 10>(x) {ending} }}")
    assert build(model).run([np.float32([1e6])])["y"].tolist() == [np.inf]


def test_few_layers_are_widened_to_meet_the_tolerance(build):
    model, feeds = cancelling(), {"t0": noise(8, 64, seed=5)}
    engine = build(model)
    report = engine.inspect()
    assert "t7" in report["widened_layers"] and len(report["widened_layers"]) <= 3
    assert report["error"] < 0.01
    assert_right(engine.run(feeds), model, feeds)
    assert build(model, tolerance=0.5).inspect()["widened_layers"] == []


def test_unreachable_tolerance_ends_in_fp32(build):
    model, feeds = perceptron(), {"x": noise(4, 64)}
    assert_right(build(model, tolerance=1e-6).run(feeds), model, feeds, 1e-5)


def test_each_part_of_a_joined_output_is_judged(build):
    model = cancelling(depth=1)
    joined = parse(
        """(float[8, 64] t0) => (float[8, 128] y) {
            boxes = Mul(t0, thousand)
            y = Concat<axis = 1>(boxes, t2)
        }""",
        thousand=np.array(1000, np.float32),
    )
    joined.graph.node.extend(model.graph.node)
    joined.graph.initializer.extend(model.graph.initializer)
    assert "t2" in build(joined).inspect()["widened_layers"]


def test_weights_beyond_fp16(build):
    text = "(float[4, 64] x) => (float[4, 64] y) { y = MatMul(x, w) }"
    for scale in (1e6, 1e-8):
        model, feeds = parse(text, w=noise(64, 64, scale=scale)), {"x": noise(4, 64)}
        assert_right(build(model).run(feeds), model, feeds)


def test_model_that_cannot_be_checked_runs_in_fp32(build, capfd):
    model = parse("(float[a, b] x) => (float[5, 7] y) { y = Reshape(x, to) }", to=np.array([5, 7]))
    engine = build(model)
    assert engine.precision == "fp32" and "--calibration" in capfd.readouterr().err
    assert engine.run([noise(7, 5)])["y"].shape == (5, 7)


def test_verify_names_the_first_layer_that_diverges(build, tmp_path):
    path = save(cancelling(), tmp_path / "model.onnx")
    report = build(path, tolerance=0.5).verify(path, tolerance=0.01, per_layer=True)
    assert not report["passed"] and report["first_diverging_layer"] == "t7_node"
    assert build(path).verify(path)["passed"]


def test_inputs_too_small_for_fp16_move_the_engine_to_fp32(build, device, capfd):
    engine = ingot.load(build(perceptron()).serialize(), device)
    for scale in (1, 0, 1e-3, 1e-7, 1e-12):
        feeds = {"x": noise(4, 64, scale=scale)}
        assert_right(engine.run(feeds), perceptron(), feeds)
        assert ("too small for FP16" in capfd.readouterr().err) == (scale == 1e-7)


def test_small_inputs_that_a_bias_outweighs_stay_in_fp16(build, capfd):
    model = parse(
        "(float[4, 64] x) => (float[4, 64] y) { a = Gemm(x, w, b) c = Abs(a) y = MatMul(c, w) }",
        w=noise(64, 64, scale=1 / 8),
        b=noise(64),
    )
    feeds = {"x": noise(4, 64, scale=1e-9)}
    assert_right(build(model).run(feeds), model, feeds)
    assert "too small" not in capfd.readouterr().err
