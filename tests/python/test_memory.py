"""Where tensors live: staging, zero-copy, borrowed buffers, and running out."""

import numpy as np
import pytest
from runtime_models import assert_right, noise, parse, perceptron

import ingot

MODEL = perceptron()
DOUBLER = parse("(float[n] x) => (float[n] y) { y = Add(x, x) }")


@pytest.fixture(scope="module", params=[False, True], ids=["staged", "zero_copy"])
def options(request, device):
    return {"device": device, "zero_copy": request.param, "optimization_level": 0}


def page_locked(engine, array):
    copy = engine.allocate_host(array.dtype, array.shape)
    copy[...] = array
    return copy


def test_any_mix_of_memories(options):
    engine = ingot.build(MODEL, **options)
    assert engine.is_zero_copy == (options["zero_copy"] or engine.device == "cpu")
    places = (np.copy, lambda x: page_locked(engine, x), engine.to_device)
    for seed, source in enumerate(places):
        for batch, target in enumerate(places, 200):
            x, y = noise(batch, 64, seed=seed), target(np.zeros((batch, 32), np.float32))
            engine.run([source(x)], [y])
            assert_right({"y": engine.to_host(y)}, MODEL, {"x": x})


def test_only_dropped_results_are_recycled(options):
    engine, x = ingot.build(DOUBLER, precision="fp32", **options), noise(3_000_000)
    view = engine.run([x])["y"][5:]
    dropped = engine.run([2 * x])["y"].ctypes.data
    later = [engine.run([factor * x])["y"] for factor in (4, 8)]
    del engine
    assert later[0].ctypes.data == dropped
    for result, expected in zip([view, *later], [2 * x[5:], 8 * x, 16 * x], strict=True):
        assert np.array_equal(result, expected)


def test_a_negative_extent_is_named(options):
    with pytest.raises(ingot.InputError, match="negative extent"):
        ingot.build(DOUBLER, **options).allocate("float32", (4, -1))


def test_sizes_around_the_pieces_of_a_transfer(options):
    engine, values = ingot.build(DOUBLER, precision="fp32", **options), noise(5_000_003)
    for count in (0, 2, 2**15 + 1, 2**18, 2**18 + 1, len(values) - 1, 3):
        for x in (values[:count], page_locked(engine, values[: count + 1])[1:]):
            assert np.array_equal(engine.run([x])["y"], 2 * x)


def test_many_small_tensors_among_large_ones(options):
    counts = [1, 3, 4096, 4097, 63, 65, 4000, 4001, 4002, 100_000, 4003, 7]
    sides = [", ".join(f"float[{n}] {side}{n}" for n in counts) for side in "xy"]
    nodes = " ".join(f"y{n} = Add(x{n}, x{n})" for n in counts)
    model = parse(f"({sides[0]}) => ({sides[1]}) {{ {nodes} }}")
    context = ingot.build(model, precision="fp32", **options).context()
    for seed, run in enumerate([context.run, context.run_borrowing, context.run]):
        inputs = [noise(count, seed=seed) for count in counts]
        np.testing.assert_equal(list(run(inputs).values()), [2 * x for x in inputs])


def test_small_outputs_that_kernels_read_again(options):
    model = parse(
        """(float[8, 8] x) => (float[8, 8] y, float[8, 8] z, float[8, 8] sums) {
            y = MatMul(x, x) z = MatMul(y, y) sums = CumSum(z, axis)
        }""",
        axis=np.array(1),
    )
    engine, feeds = ingot.build(model, precision="fp32", **options), {"x": noise(8, 8)}
    for _ in range(3):
        assert_right(engine.run(feeds), model, feeds, 1e-5)


def test_sizes_that_depend_on_data(options):
    model = parse("(float[4] x) => (int64[1, n] places) { places = NonZero(x) }")
    context = ingot.build(model, **options).context()
    for x in ([0, 2, 0, 1], [0, 0, 0, 0], [1, 1, 1, 1]):
        assert np.array_equal(context.run_borrowing([np.float32(x)])["places"], np.nonzero(x))


def test_borrowed_outputs_are_overwritten_but_never_dangle(options):
    context = ingot.build(DOUBLER, **options).context()
    first = context.run_borrowing([np.float32([1, 2])])["y"]
    assert context.run([np.float32([5, 5])])["y"].tolist() == [10, 10]
    assert first.tolist() == [2, 4]
    context.run_borrowing([np.float32([3, 4])])
    assert first.tolist() == [6, 8]
    larger = context.run_borrowing([np.ones(5000, np.float32)])["y"]
    del context
    assert first.tolist() == [6, 8] and (larger == 2).all()


def test_borrowed_outputs_may_feed_the_next_call(options):
    context, state = ingot.build(DOUBLER, **options).context(), np.float32([1, 3])
    addresses = set()
    for _ in range(6):
        state = context.run_borrowing([state])["y"]
        addresses.add(state.ctypes.data)
    assert (state.tolist(), len(addresses)) == ([64, 192], 2)


def test_a_full_gpu_is_survived(device):
    if device != "cuda":
        pytest.skip("needs --device=cuda")
    engine = ingot.build(MODEL, device=device, optimization_level=0)
    small, large = {"x": noise(8, 64)}, {"x": noise(100_000, 64)}
    engine.run(small)
    ballast, size = [], 2**37
    while size >= 2**21:
        try:
            ballast.append(engine.allocate("uint8", (size,)))
        except ingot.OutOfMemory:
            size //= 2
    try:
        with pytest.raises(ingot.OutOfMemory, match="'y'"):
            engine.run(large)
        with pytest.raises(ingot.OutOfMemory):
            engine.context().run(large)
    finally:
        ballast.clear()
    for feeds in (large, small):
        assert_right(engine.run(feeds), MODEL, feeds)
