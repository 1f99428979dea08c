"""Models that others quantised run on the 8-bit kernels, and give ONNX's exact results."""

import numpy as np
import onnx.reference
import pytest
from onnx_text import build, noise, parse

RANDOM = np.random.default_rng(0)


def levels(dtype, *shape):
    return RANDOM.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape).astype(dtype)


def check(model, *all_feeds):
    """The scales are powers of two, so that no rounding can tip."""
    engine = build(model)
    oracle = onnx.reference.ReferenceEvaluator(model)
    for feeds in all_feeds:
        np.testing.assert_allclose(engine.run(feeds)["y"], oracle.run(None, feeds)[0], rtol=1e-6)
    layers = engine.benchmark(all_feeds[0], iterations=1, warmup=0, per_layer=True)["layers"]
    products = [layer for layer in layers if layer["summary"].startswith(("conv", "matmul"))]
    assert {layer["operand_type"] for layer in products} <= {"uint8", "int8"} and products


@pytest.mark.parametrize("groups", [1, 16])
@pytest.mark.parametrize("weight_type", [np.int8, np.uint8])
def test_padded_convolution_at_any_size(groups, weight_type):
    model = parse(
        f"""g (float[n, 16, h, w] x) => (float[n, 16, p, q] y) {{
            levels = QuantizeLinear(x, step, zero)
            real = DequantizeLinear(levels, step, zero)
            filters = DequantizeLinear<axis = 0>(weights, steps, zeros)
            y = Conv<pads = [1, 2, 1, 0], strides = [1, 2], group = {groups}>(real, filters, bias)
        }}""",
        opset=21,
        step=np.float32(1 / 32),
        zero=np.uint8(101),
        weights=levels(weight_type, 16, 16 // groups, 3, 3),
        steps=np.exp2(RANDOM.integers(-9, -6, 16)).astype(np.float32),
        zeros=np.full(16, 128 if weight_type == np.uint8 else 0, weight_type),
        bias=np.round(noise(16) * 8) / 8,
    )
    check(
        model, *({"x": noise(*shape)} for shape in [(2, 16, 9, 11), (1, 16, 1, 2), (3, 16, 20, 7)])
    )


def test_qlinear_convolution_with_every_zero_point():
    model = parse(
        """g (uint8[1, 16, 19, 18] x) => (uint8[1, 24, 19, 18] y) {
            y = QLinearConv<pads = [1, 1, 1, 1]>(x, step, zero, w, step, skew, coarse, zero, bias)
        }""",
        opset=21,
        step=np.float32(1 / 64),
        zero=np.uint8(120),
        w=levels(np.uint8, 24, 16, 3, 3),
        skew=np.uint8(131),
        coarse=np.float32(1 / 2),
        bias=RANDOM.integers(-9999, 9999, 24).astype(np.int32),
    )
    check(model, {"x": levels(np.uint8, 1, 16, 19, 18)})


def test_dynamic_quantisation():
    model = parse(
        """g (float[n, 700] x) => (float[n, 40] y) {
            levels, step, zero = DynamicQuantizeLinear(x)
            sums = MatMulInteger(levels, weights, zero)
            wide = Cast<to = 1>(sums)
            scales = Mul(step, steps)
            y = Mul(wide, scales)
        }""",
        opset=21,
        weights=levels(np.int8, 700, 40),
        steps=np.abs(noise(40)),
    )
    check(model, {"x": noise(5, 700)}, {"x": noise(33, 700) + 2})
