"""Nothing compiles within a profile, and little outside one."""

from itertools import product

import numpy as np
import pytest
from onnx_text import DEVICE, build, check, logged, noise, parse

import ingot

COMPILED = r"compiled \d+ kernels"
SHORTFALL = "will still compile"
SEARCHED = "trials met"
SURPRISE = "had to compile"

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

# Resizes each mask to its box, and pastes what lies within the picture, as Mask R-CNN does.
PASTING = parse(
    """g (float[h,w] picture, int64[n,4] boxes) => (all) {
        size = Shape(picture)
        counts = Shape<end=1>(boxes)
        count = Squeeze(counts)
        all = Loop(count, yes) <body = paste (int64 i, bool go) => (more, whole) {
            more = Identity(go)
            box = Gather(boxes, i)
            first, last = Split(box)
            sides = Sub(last, first)
            sizes = Max(sides, one)
            large = Resize<mode="linear">(mask, "", "", sizes)
            begin = Max(first, zero)
            end = Min(last, size)
            starts = Sub(begin, first)
            ends = Sub(end, first)
            part = Slice(large, starts, ends)
            rest = Sub(size, end)
            top, left = Split(begin)
            bottom, right = Split(rest)
            width = Shape<start=1>(part)
            above_size = Concat<axis=0>(top, width)
            below_size = Concat<axis=0>(bottom, width)
            above = ConstantOfShape(above_size)
            below = ConstantOfShape(below_size)
            column = Concat<axis=0>(above, part, below)
            height = Shape<end=1>(column)
            before_size = Concat<axis=0>(height, left)
            after_size = Concat<axis=0>(height, right)
            before = ConstantOfShape(before_size)
            after = ConstantOfShape(after_size)
            row = Concat<axis=1>(before, column, after)
            whole = Slice(row, zeros, size)
        }>
    }""",
    **{"mask": noise(5, 5), "yes": True, "one": 1, "zero": 0, "zeros": [0, 0]},
)

PARTING = parse(
    """g (float[n] x) => (y) {
        parts = SplitToSequence(x)
        y = ConcatFromSequence<axis=0>(parts)
    }"""
)


def by_class(count):
    """Keeps each class's high scores, and joins them."""
    lines = "\n".join(
        f"""scores{k} = Gather(x, class{k})
            is_high{k} = Greater(scores{k}, one)
            high{k} = Compress(scores{k}, is_high{k})
            kept{k} = Tanh(high{k})"""
        for k in range(count)
    )
    parts = ", ".join(f"kept{k}" for k in range(count))
    return parse(
        f"g (float[{count},n] x) => (y) {{ {lines} y = Concat<axis=0>({parts}) }}",
        one=np.float32(1),
        **{f"class{k}": k for k in range(count)},
    )


def branching_on(condition, inputs, **weights):
    """`condition` computes `holds`."""
    return parse(
        f"""g ({inputs}) => (y) {{
            {condition}
            y = If(holds) <then_branch = yes () => (a) {{ a = Neg(x) }},
                           else_branch = no () => (b) {{ b = Tanh(x) }}>
        }}""",
        **weights,
    )


def assert_prepared(model, profile, all_feeds, folder, **options):
    """Gives the number of compilations at the build."""
    with logged(f"{SHORTFALL}|{COMPILED}") as events:
        engine = build(model, profile=profile, optimization_level=0, cache=False, **options)
    assert SHORTFALL not in events
    engine.save(folder / "engine.ingot")
    with logged(SEARCHED) as searches:
        engine = ingot.load(folder / "engine.ingot", device=DEVICE)
    assert not searches
    with logged(COMPILED) as compilations:
        check(model, *all_feeds, engine=engine)
    assert not compilations
    return len(events)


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


def test_masks_at_every_edge_share_a_few_stages(tmp_path):
    def feeds_for(h, w):
        spans = [
            [(a, b) for a in (-3, 0, 1, n - 1) for b in (1, 2, n, n + 4) if a < b] for n in (h, w)
        ]
        boxes = np.array([(y[0], x[0], y[1], x[1]) for y, x in product(*spans)])
        return [{"picture": noise(h, w), "boxes": part} for part in (boxes[:1], boxes[5:7], boxes)]

    profile = {"picture": ((2, 2), (9, 9), (99, 99)), "boxes": ((1, 4), (5, 4), (999, 4))}
    feeds = [*feeds_for(2, 7), *feeds_for(99, 3)]
    assert assert_prepared(PASTING, profile, feeds, tmp_path) < 20


def test_masks_for_a_gpu_whose_indices_have_32_bits():
    profile = {"picture": ((2, 2), (9, 9), (99, 99)), "boxes": ((1, 4), (1, 4), (1, 4))}
    with logged(f"{SHORTFALL}|{SEARCHED}") as events:
        build(PASTING, profile=profile, device="cuda", target="sm_90", cache=False)
    assert events == [SEARCHED]


@pytest.mark.parametrize("count", [6, 20])
def test_cases_of_many_counts_add_up(tmp_path, count):
    feeds = [{"x": noise(count, n, seed=seed)} for n in (1, 4, 9) for seed in range(30)]
    profile = {"x": ((count, 1), (count, 4), (count, 9))}
    assert assert_prepared(by_class(count), profile, feeds, tmp_path) < 8 * count


def test_a_turn_of_floats_that_few_shapes_take(tmp_path):
    model = branching_on(
        """sides = Shape(x)
        lengths = Cast<to=1>(sides)
        roots = Sqrt(lengths)
        scaled = Mul(roots, scale)
        whole = Cast<to=7>(scaled)
        matches = Equal(whole, wanted)
        high, wide = Split(matches)
        holds = And(high, wide)""",
        "float[h,w] x",
        scale=np.float32(100.3),
        wanted=[int(np.sqrt(side) * 100.3) for side in (377, 613)],
    )
    feeds = [{"x": noise(377, 613)}, {"x": noise(377, 614)}]
    assert assert_prepared(model, {"x": ((1, 1), (9, 9), (999, 999))}, feeds, tmp_path) <= 4


@pytest.mark.parametrize(
    "count", ["places = NonZero(x) count = Size(places)", "count = Identity(length)"]
)
def test_large_sizes_from_data(tmp_path, count):
    model = branching_on(
        f"""{count}
        steps = Range(zero, count, one)
        size = Size(steps)
        holds = Greater(size, limit)""",
        "float[n] x, int64 length",
        **{"zero": 0, "one": 1, "limit": 100_000},
    )
    feeds = [{"x": noise(n), "length": np.array(n)} for n in (5, 100_000, 100_001)]
    assert_prepared(model, {"x": ((1,), (9,), (200_000,))}, feeds, tmp_path)


@pytest.mark.parametrize("watched", ["Identity(i)", "Size(before)"])
def test_a_loop_that_changes_its_course_late(tmp_path, watched):
    model = parse(
        f"""g (float[2] x, int64 rounds) => (y) {{
            y = Loop(rounds, yes, x) <body = step (int64 i, bool go, float[k] before) => (
                    more, after) {{
                more = Identity(go)
                longer = Concat<axis=0>(before, x)
                watched = {watched}
                is_due = Equal(watched, due)
                after = If(is_due) <then_branch = yes () => (a) {{ a = Neg(longer) }},
                                    else_branch = no () => (b) {{ b = Sin(longer) }}>
            }}>
        }}""",
        yes=True,
        due=70,
    )
    feeds = [{"x": noise(2), "rounds": np.array(rounds)} for rounds in range(80)]
    assert_prepared(model, {"x": ((2,), (2,), (2,))}, feeds, tmp_path)


@pytest.mark.parametrize("longest", [9, 11, 12, 14])
def test_the_longest_loop_is_the_first_to_run_in_batches(tmp_path, longest):
    model = parse(
        "g (float[t,1,3] x) => (y) { y = GRU<hidden_size=4>(x, w, r) }",
        w=noise(1, 12, 3),
        r=noise(1, 12, 4) / 4,
    )
    feeds = [{"x": noise(t, 1, 3)} for t in range(1, longest + 1)]
    assert_prepared(model, {"x": ((1, 1, 3), (4, 1, 3), (longest, 1, 3))}, feeds, tmp_path)


TWO_TEXTS = {"a": ((1, 1), (2, 5), (4, 9)), "b": ((1, 1), (2, 5), (4, 9))}


def test_axes_that_share_only_a_name(tmp_path):
    model = parse("g (float[n,m] a, float[n,m] b) => (y) { y = Concat<axis=1>(a, b) }")
    feeds = [{"a": noise(n, i), "b": noise(n, k)} for n, i, k in product((1, 3), (1, 9), (1, 4))]
    assert assert_prepared(model, TWO_TEXTS, feeds, tmp_path) == 2


def test_a_call_that_belies_the_names_of_axes_warns():
    model = parse("g (float[n,m] a, float[n,m] b) => (y) { y = Add(a, b) }")
    engine = build(model, profile=TWO_TEXTS)
    with logged(SURPRISE) as warnings:
        check(model, {"a": noise(5, 3), "b": noise(5, 1)}, engine=engine)
        assert not warnings
        check(model, {"a": noise(1, 3), "b": noise(4, 3)}, engine=engine)
    assert warnings


def test_disabled_ops(tmp_path):
    feeds = [{"x": noise(n, m) + shift} for n, m, shift in product((1, 9), (1, 2), (-9, 0, 9))]
    profile = {"x": ((1, 1), (5, 5), (20, 9))}
    assert_prepared(SELECTING, profile, feeds, tmp_path, disable_ops=["Compress"])


def test_only_the_call_that_overflows_compiles(monkeypatch):
    monkeypatch.setenv("INGOT_SIMULATE_ROUNDING", "1")
    model = branching_on(
        "x = MatMul(data, w) size = Size(x) holds = Greater(size, limit)",
        "float[n,8] data",
        w=noise(8, 8),
        limit=40,
    )
    engine = build(model, precision="fp16", profile={"data": ((1, 8), (2, 8), (9, 8))})
    with logged("did not fit FP16") as overflows:
        check(model, {"data": noise(2, 8) * 1e6}, engine=engine)
    assert overflows
    with logged(COMPILED) as compilations:
        check(model, {"data": noise(9, 8) * 1e6}, engine=engine)
    assert not compilations


def test_a_model_that_is_tied_to_each_size_warns():
    with logged(SHORTFALL) as warnings:
        engine = build(PARTING, device="cpu", profile={"x": ((1,), (2,), (500,))})
    assert warnings
    check(PARTING, {"x": noise(400)}, engine=engine)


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
    engine = build(PARTING, device="cpu", profile={"x": ((1,), (2,), (3,))})
    check(PARTING, *({"x": noise(n)} for n in range(4, 50)), engine=engine)
    with logged(COMPILED) as compilations:
        check(PARTING, *({"x": noise(n)} for n in (1, 2, 3, 49, 4)), engine=engine)
    assert len(compilations) == 1
