"""Models in which data decides a size or a branch."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx_text import build, check, noise, parse

import ingot

POSITIVES = parse(
    """g (float[n,5] x) => (y, same) {
        is_positive = Greater(x, zero)
        places = NonZero(is_positive)
        rows = Transpose(places)
        values = GatherND(x, rows)
        y = Sqrt(values)
        same = Identity(x)
    }""",
    zero=np.float32(0),
)

# Appends to a list until its sum passes a limit.
DECODER = parse(
    """g (float[1,4] start, float limit) => (float[m,4] all, int64 count, float[k] sums) {
        all, count, sums = Loop(most, yes, start, none) <body = step (
                int64 i, bool go, float[n,4] rows, int64 seen) => (more, longer, next, sum) {
            last = Gather(rows, minus_one)
            product = MatMul(last, w)
            row = Sigmoid(product)
            longer = Concat<axis=0>(rows, row)
            next = Add(seen, i)
            sum = ReduceSum<keepdims=0>(longer)
            more = Less(sum, limit)
        }>
    }""",
    **{"most": 1000, "yes": True, "none": 0, "minus_one": [-1], "w": noise(4, 4)},
)


@pytest.fixture
def compiled():
    """Grows by one for each stage that is compiled."""
    stages = []
    ingot.set_log_level("debug")
    ingot.set_log_callback(lambda _, text: stages.append(text) if "a stage" in text else None)
    yield stages
    ingot.set_log_callback(None)
    ingot.set_log_level("info")


def decoder_feeds(limit):
    return {"start": noise(1, 4), "limit": np.array(limit, np.float32)}


def test_counts_are_symbols(compiled):
    engine = check(POSITIVES, {"x": noise(6, 5)}, {"x": -np.abs(noise(6, 5))}, {"x": noise(0, 5)})
    before = len(compiled)
    for rows in range(2, 40):
        x = noise(rows, 5)
        np.testing.assert_allclose(engine.run({"x": x})["y"], np.sqrt(x[x > 0]), 1e-6)
    assert len(compiled) == before > 0


def test_one_body_serves_all_rounds(compiled):
    check(DECODER, *map(decoder_feeds, [200, -5, 30, 500]))
    assert 0 < len(compiled) <= 8


def test_many_threads():
    engine = build(DECODER)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(engine.run, [decoder_feeds(100)] * 16))
    for result in results:
        np.testing.assert_array_equal(result["all"], results[0]["all"])


def test_branch_on_data_with_stops_inside():
    model = parse(
        """g (float[n] x) => (y) {
            total = ReduceSum<keepdims=0>(x)
            is_large = Greater(total, zero)
            chosen = If(is_large) <
                then_branch = yes () => (kept) {
                    mask = Greater(x, zero)
                    kept = Compress(x, mask)
                },
                else_branch = no () => (negated) { negated = Neg(x) }>
            y = Add(chosen, total)
        }""",
        zero=np.float32(0),
    )
    check(model, *({"x": noise(size) + shift} for size in (5, 30) for shift in (1, -1)))


@pytest.mark.parametrize("rounds", [0, 3, 50])
def test_nested_loops_over_a_sequence(rounds, compiled):
    model = parse(
        """g (float[n,3] x) => (y) {
            shape = Shape(x)
            count = Gather(shape, zero)
            first = SequenceConstruct(x)
            list = Loop(count, yes, first) <body = outer (int64 i, bool go, before) => (on, after) {
                on = Identity(go)
                row = Gather(x, i)
                scaled = Loop(i, yes, row) <body = inner (int64 j, bool g, float[3] v) => (o, w) {
                    o = Identity(g)
                    w = Tanh(v)
                }>
                matrix = Unsqueeze(scaled, zeros)
                after = SequenceInsert(before, matrix)
            }>
            y = ConcatFromSequence<axis=0>(list)
        }""",
        **{"zero": 0, "zeros": [0], "yes": True},
    )
    check(model, {"x": noise(rounds, 3)})
    assert len(compiled) < 25


def test_each_round_reads_its_own_sizes():
    model = parse(
        """g (float[9] x, int64[n,1] ends) => (float[n] sums) {
            sums = Scan<num_scan_inputs=1, body = step (int64[1] end) => (float sum) {
                part = Slice(x, zeros, end)
                sum = ReduceSum<keepdims=0>(part)
            }>(ends)
        }""",
        zeros=[0],
    )
    check(model, {"x": noise(9), "ends": np.int64([[3], [7], [1], [0], [9], [-2], [50], [3]])})


@pytest.mark.parametrize("length", [2, 70])
def test_scan_along_other_axes(length):
    model = parse(
        """g (float[3] start, float[3,n] x) => (last, all) {
            last, all = Scan<num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[1],
                             scan_output_axes=[-1], scan_output_directions=[1],
                body = step (float[3] sum, float[3] column) => (float[3] next, float[3] shown) {
                    next = Add(sum, column)
                    shown = Neg(next)
                }>(start, x)
        }"""
    )
    check(model, {"start": noise(3), "x": noise(3, length)})


def test_errors_leave_the_engine_usable():
    model = parse(
        """g (float[6] x, int64[2] shape, int64[1] index) => (y) {
            matrix = Reshape(x, shape)
            y = Gather(matrix, index)
        }"""
    )
    sound = {"x": noise(6), "shape": np.int64([2, 3]), "index": np.int64([1])}
    engine = check(model, sound)
    with pytest.raises(ingot.Error, match="matrix"):
        engine.run(sound | {"shape": np.int64([4, 4])})
    with pytest.raises(ingot.InputError, match="index"):
        engine.run(sound | {"index": np.int64([2])})
    np.testing.assert_array_equal(engine.run(sound)["y"], [noise(6)[3:]])
