"""Operators that users register."""

import numpy as np
import pytest
from runtime_models import noise, parse

import ingot


def test_custom_op_fuses_and_is_stored(device):
    @ingot.register_op("my", "Gate")
    def gate(g, x, slope=1.0):
        return g.Mul(x, g.Sigmoid(g.Mul(x, slope)))

    model = parse(
        """(float[4, 8] x) => (float[4, 8] y) {
            once = my.Gate<slope = 1.5>(x)
            y = my.Gate(once)
        }"""
    )
    content = ingot.build(model, device=device, precision="fp32").serialize()
    ingot.register_op("my", "Gate")(lambda g, x, **_: g.Neg(x))
    engine, x = ingot.load(content, device), noise(4, 8)
    once = x / (1 + np.exp(-1.5 * x))
    np.testing.assert_allclose(engine.run([x])["y"], once / (1 + np.exp(-once)), atol=1e-5)
    assert engine.inspect()["kernels"] == 1


def test_cache_sees_a_new_definition(device):
    model = parse("(float[2] x) => (float[1] a, float[1] b) { a, b = my.Halves(x) }")
    for factor in (2.0, 3.0):
        ingot.register_op("my", "Halves")(
            lambda g, x, factor=factor: g.Split(g.Mul(x, factor), num_outputs=2, outputs=2)
        )
        outputs = ingot.build(model, device=device, cache=True).run([np.float32([1, 2])])
        assert [outputs["a"].item(), outputs["b"].item()] == [factor, 2 * factor]


def test_faults_in_a_definition(device):
    model = parse("(float[2] x) => (float[2] y) { y = my.Faulty(x) }")
    ingot.register_op("my", "Faulty")(lambda g, x: g.NoSuchOp(x))
    with pytest.raises(ingot.ModelError, match="NoSuchOp"):
        ingot.build(model, device=device)
    ingot.register_op("my", "Faulty")(lambda g, x: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        ingot.build(model, device=device)
