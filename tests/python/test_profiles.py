"""Nothing compiles within a profile, and little outside one."""

from itertools import product

import numpy as np
import pytest
from onnx_text import DEVICE, build, check, logged, noise, parse

import ingot

COMPILED = r"compiled \d+ kernels"
SHORTFALL = "will still compile"

# Clamps, broadcasts and branches that turn far from MIN, OPT and MAX.
TURNING = parse(
    """g (float[n,m] x, float[k] z) => (float[n,a] y, float[n,m] sum) {
        part = Slice(x, start, end, ones)
        size = Size(x)
        is_special = Equal(size, special)
        y = If(is_special) <then_branch = yes () => (a) { a = Neg(part) },
                            else_branch = no () => (b) { b = Softmax(part) }>
        first = Slice(z, zeros, ones)
        sum = Add(x, first)
    }""",
    **{"start": [5], "end": [21], "ones": [1], "zeros": [0], "special": 51},
)
TURNING_PROFILE = {"x": ((1, 1), (2, 12), (4, 40)), "z": ((1,), (3,), (3,))}
TURNING_SHAPES = list(product(range(1, 5), range(1, 41), (1, 3)))

# Scales the shorter side to 7, in floats.
RESCALING = parse(
    """g (float[1,1,h,w] x) => (y, z) {
        sides = Shape<start=2>(x)
        lengths = Cast<to=1>(sides)
        shorter = ReduceMin(lengths)
        scale = Div(wanted, shorter)
        scaled = Mul(lengths, scale)
        whole = Cast<to=7>(scaled)
        sizes = Concat<axis=0>(leading, whole)
        small = Resize<mode="linear">(x, "", "", sizes)
        y = Slice(small, zeros, fifteen, last)
        scales = Concat<axis=0>(unscaled, scale, scale)
        z = Resize<mode="linear">(x, "", scales)
    }""",
    wanted=np.float32([7.3]),
    unscaled=np.float32([1, 1]),
    **{"leading": [1, 1], "zeros": [0], "fifteen": [15], "last": [3]},
)

SELECTING = parse(
    """g (float[n,m] x) => (y, spread) {
        best = ReduceMax<axes=[1], keepdims=0>(x)
        is_kept = Greater(best, zero)
        rows = Compress<axis=0>(x, is_kept)
        few = Slice(rows, zeros, seven)
        total = ReduceSum<keepdims=0>(x)
        is_large = Greater(total, zero)
        y = If(is_large) <then_branch = yes () => (a) { a = Tanh(few) },
                          else_branch = no () => (b) {
                              places = NonZero(few)
                              b = Cast<to=1>(places)
                          }>
        spread = Sub(rows, total)
    }""",
    **{"zero": np.float32(0), "zeros": [0], "seven": [7]},
)

LOOPING = parse(
    """g (float[t,n,3] x, float limit) => (all, h) {
        y, h = GRU<hidden_size=4>(x, w, r)
        start = Reshape(h, four)
        last, rows = Loop("", yes, start, none) <body = step (
                int64 i, bool go, float[n,4] state, float[k,4] before) => (more, next, after) {
            next = Add(state, one)
            after = Concat<axis=0>(before, next)
            largest = ReduceMax<keepdims=0>(next)
            more = Less(largest, limit)
        }>
        steps = Reshape(y, four)
        joined = Concat<axis=0>(rows, steps)
        all = Slice(joined, zeros, hundred)
    }""",
    **{"w": noise(1, 12, 3), "r": noise(1, 12, 4) / 4, "none": noise(0, 4), "one": np.float32(1)},
    **{"yes": True, "four": [-1, 4], "zeros": [0], "hundred": [100]},
)


def assert_prepared(model, profile, all_feeds, folder):
    with logged(SHORTFALL) as warnings:
        build(model, profile=profile, optimization_level=0).save(folder / "engine.ingot")
    assert not warnings
    engine = ingot.load(folder / "engine.ingot", device=DEVICE)
    with logged(COMPILED) as compilations:
        check(model, *all_feeds, engine=engine)
    assert not compilations


def test_every_guard_outcome(tmp_path):
    feeds = [{"x": noise(n, m), "z": noise(k)} for n, m, k in TURNING_SHAPES]
    assert_prepared(TURNING, TURNING_PROFILE, feeds, tmp_path)
    with logged(COMPILED) as compilations:
        check(TURNING, *feeds)
    assert len(compilations) > 3


def test_every_guard_outcome_for_a_gpu_that_is_not_there():
    options = {"device": "cuda", "target": "sm_90", "precision": "fp16", "optimization_level": 0}
    with logged(COMPILED) as compilations:
        engine = build(TURNING, profile=TURNING_PROFILE, cache=False, **options)
        assert compilations
        compilations.clear()
        for n, m, k in TURNING_SHAPES:
            assert engine.output_shapes({"x": (n, m), "z": (k,)})["sum"] == (n, m)
    assert not compilations


def test_shapes_that_the_model_refuses_hide_no_others(tmp_path):
    model = parse("g (float[a,b] x, float[c,d] z) => (y) { y = Add(x, z) }")
    sizes = ((0, 1), (2, 3), (3, 3))
    shapes = list(product(range(4), range(1, 4)))
    feeds = [
        {"x": noise(*x), "z": noise(*z)}
        for x, z in product(shapes, shapes)
        if all(a == b or 1 in (a, b) for a, b in zip(x, z, strict=True))
    ]
    assert_prepared(model, {"x": sizes, "z": sizes}, feeds, tmp_path)


def test_float_arithmetic_on_shapes(tmp_path):
    feeds = [{"x": noise(1, 1, h, w)} for h, w in product(range(8, 41, 3), range(8, 41))]
    profile = {"x": ((1, 1, 8, 8), (1, 1, 20, 20), (1, 1, 40, 40))}
    assert_prepared(RESCALING, profile, feeds, tmp_path)
    with logged(COMPILED) as compilations:
        check(RESCALING, *feeds)
    assert len(compilations) < 12


def test_sizes_and_branches_from_data(tmp_path):
    feeds = [
        {"x": noise(n, m) + shift}
        for n, m, shift in product(range(1, 21), (1, 2, 9), (-9, -1, 0, 9))
    ]
    assert_prepared(SELECTING, {"x": ((1, 1), (5, 5), (20, 9))}, feeds, tmp_path)


def test_loops(tmp_path, monkeypatch):
    monkeypatch.setenv("INGOT_LOOK_AHEAD", "1")
    feeds = [
        {"x": noise(t, n, 3), "limit": np.array(limit, np.float32)}
        for t, n, limit in product((1, 2, 3, 9, 12, 60), (1, 3), (0, 2, 3, 7, 14, 130))
    ]
    assert_prepared(LOOPING, {"x": ((1, 1, 3), (6, 2, 3), (60, 3, 3))}, feeds, tmp_path)


def test_a_model_that_is_tied_to_each_size_warns():
    model = parse(
        """g (float[n] x) => (y) {
            parts = SplitToSequence(x)
            y = ConcatFromSequence<axis=0>(parts)
        }"""
    )
    with logged(SHORTFALL) as warnings:
        engine = build(model, device="cpu", profile={"x": ((1,), (2,), (500,))})
    assert warnings
    check(model, {"x": noise(400)}, engine=engine)


def test_finding_nothing_compiles_once_for_all_sizes():
    engine = check(SELECTING, {"x": noise(3, 4) - 9})
    with logged(COMPILED) as compilations:
        check(SELECTING, *({"x": noise(n, n + 2) - 9} for n in range(2, 12)), engine=engine)
    assert not compilations


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER"])
def test_automatic_padding_compiles_once_for_all_sizes(mode):
    model = parse(
        f"""g (float[1,2,h,w] x) => (y) {{
            maps = Conv<auto_pad="{mode}", strides=[2,3]>(x, weights)
            y = MaxPool<auto_pad="{mode}", kernel_shape=[3,3], strides=[2,2]>(maps)
        }}""",
        weights=noise(4, 2, 3, 4),
    )
    with logged(COMPILED) as compilations:
        check(model, *({"x": noise(1, 2, h, w)} for h, w in product(range(9, 14), range(9, 16))))
    assert len(compilations) == 1


def test_plans_outside_a_profile_are_bounded():
    model = parse(
        """g (float[n] x) => (y) {
            parts = SplitToSequence(x)
            y = ConcatFromSequence<axis=0>(parts)
        }"""
    )
    engine = build(model, device="cpu", profile={"x": ((1,), (2,), (3,))})
    check(model, *({"x": noise(n)} for n in range(4, 50)), engine=engine)
    with logged(COMPILED) as compilations:
        check(model, *({"x": noise(n)} for n in (1, 2, 3, 49, 4)), engine=engine)
    assert len(compilations) == 1
