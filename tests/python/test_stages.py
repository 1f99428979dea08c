"""Models in which data decides a size or a branch."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx_text import DEVICE, build, check, logged, noise, parse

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
    with logged("compiled a stage") as stages:
        yield stages


@pytest.fixture
def looking_ahead(monkeypatch):
    """Makes the CPU run loops as a GPU does."""
    monkeypatch.setenv("INGOT_LOOK_AHEAD", "1")


def stages_and_waits(engine, feeds):
    with logged(r"ran (\d+) stages .* (\d+) waits") as found:
        engine.run(feeds)
    return tuple(map(int, found[0]))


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
    assert 0 < len(compiled) <= 9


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


@pytest.mark.parametrize("layer", ["RNN", "GRU", "LSTM"])
def test_recurrent_layers_run_in_batches_and_never_wait(layer):
    gates = {"RNN": 1, "GRU": 3, "LSTM": 4}[layer]
    model = parse(
        f"""g (float[t,n,3] x, int32[n] lengths) => (y, h) {{
            y, h = {layer}<hidden_size=5, direction="bidirectional">(x, w, r, "", lengths)
        }}""",
        w=noise(2, gates * 5, 3) / 2,
        r=noise(2, gates * 5, 5) / 4,
    )
    feeds = [
        {"x": noise(length, 2, 3), "lengths": np.int32([length, (length + 1) // 2])}
        for length in (1, 2, 8, 9, 10, 17, 161)
    ]
    stages, waits = stages_and_waits(check(model, *feeds), feeds[-1])
    assert stages < 50
    assert waits == 0


@pytest.mark.usefixtures("looking_ahead")
def test_a_loop_that_data_ends_waits_once_a_batch():
    engine = check(DECODER, *map(decoder_feeds, [*range(1, 60, 2), 400]))
    rounds = len(engine.run(decoder_feeds(400))["sums"])
    assert stages_and_waits(engine, decoder_feeds(400))[1] < rounds / 8 + 8 < rounds / 4


@pytest.mark.usefixtures("looking_ahead")
def test_rounds_past_the_end_do_no_harm():
    model = parse(
        """g (float[n] x) => (float total, float[k] seen) {
            total, seen = Loop("", yes, zero) <body = step (int64 i, bool go, float sum)
                    => (bool more, float next, float value) {
                value = Gather(x, i)
                next = Add(sum, value)
                more = Greater(value, zero)
            }>
        }""",
        yes=True,
        zero=np.float32(0),
    )
    engine = check(model, *({"x": np.float32([1] * count + [-1])} for count in range(24)))
    with pytest.raises(ingot.InputError, match="index"):
        engine.run({"x": np.ones(17, np.float32)})


def test_a_body_that_takes_sizes_from_the_round():
    model = parse(
        """g (float[n] x) => (float[n] sums) {
            count = Size(x)
            sums = Loop(count, "") <body = step (int64 i, bool go) => (bool on, float sum) {
                on = Identity(go)
                end = Unsqueeze(i, zeros)
                part = Slice(x, zeros, end)
                sum = ReduceSum<keepdims=0>(part)
            }>
        }""",
        zeros=[0],
    )
    check(model, {"x": noise(40)}, {"x": noise(23)})


@pytest.mark.parametrize("start", [0, 2])
def test_appending_rows_of_any_number(start):
    model = parse(
        """g (float[n,4] x, float[m,1] first) => (float[k,1] all) {
            count = Shape<end=1>(x)
            all = Loop(count, "", first) <body = step (int64 i, bool go, float[j,1] rows)
                    => (bool on, float[l,1] more) {
                on = Identity(go)
                row = Gather(x, i)
                mask = Greater(row, zero)
                kept = Compress(row, mask)
                column = Unsqueeze(kept, ones)
                more = Concat<axis=0>(rows, column)
            }>
        }""",
        zero=np.float32(0),
        ones=[1],
    )
    samples = [noise(40, 4), noise(3, 4), -np.abs(noise(5, 4)), noise(0, 4)]
    check(model, *({"x": x, "first": noise(start, 1)} for x in samples))


def test_sizes_from_one_tensor_take_one_wait():
    model = parse(
        """g (float[9,9] x, float[4] box) => (y) {
            corners = Cast<to=7>(box)
            top, bottom, left, right = Split(corners)
            rows = Slice(x, top, bottom, zeros)
            first = Max(left, zeros)
            part = Slice(rows, first, right, ones)
            height = Shape<end=1>(part)
            shape = Concat<axis=0>(height, first)
            margin = ConstantOfShape(shape)
            y = Concat<axis=1>(margin, part)
        }""",
        zeros=[0],
        ones=[1],
    )
    boxes = [[1, 5, 2, 7], [0, 20, -3, 4], [2, 2, 1, 3], [3, 6, 4, 9]]
    feeds = [{"x": noise(9, 9), "box": np.float32(box)} for box in boxes]
    assert stages_and_waits(check(model, *feeds), feeds[0]) == (2, 1)


def test_half_precision_inputs_pass_through_a_loop():
    model = parse(
        """g (float16[n,2] x, float16[1,2] first) => (float16[k,2] all, float16[n,1,2] seen) {
            count = Shape<end=1>(x)
            all, last, seen = Loop(count, "", first, first) <body = step (
                    int64 i, bool go, float16[j,2] rows, float16[1,2] before)
                    => (bool go, float16[l,2] more, float16[1,2] next, float16[1,2] before) {
                place = Unsqueeze(i, zeros)
                next = Gather(x, place)
                more = Concat<axis=0>(rows, next)
            }>
        }""",
        zeros=[0],
    )
    x, first = np.float16(noise(21, 2)), np.float16(noise(1, 2))
    outputs = build(model).run({"x": x, "first": first})
    np.testing.assert_array_equal(outputs["all"], np.concatenate([first, x]), strict=True)
    np.testing.assert_array_equal(outputs["seen"][:, 0], outputs["all"][:-1])


def test_enqueued_calls_report_their_faults_at_the_wait():
    model = parse(
        """g (float[6] x, int64[n] places) => (float[n] y) {
            y = Scan<num_scan_inputs=1, body = step (int64 place) => (float value) {
                value = Gather(x, place)
            }>(places)
        }"""
    )
    if DEVICE == "cpu":
        pytest.skip("the CPU finishes a call before enqueue returns")
    torch = pytest.importorskip("torch")
    context = build(model).context()
    x = torch.from_numpy(noise(6)).cuda()
    calls = [(torch.arange(n).cuda() % 6, torch.zeros(n).cuda()) for n in range(2, 100)]
    wrong = torch.full((20,), 6).cuda(), torch.zeros(20).cuda()
    torch.cuda.synchronize()
    for places, y in calls:
        context.enqueue({"x": x, "places": places}, {"y": y})
    context.wait()
    assert all(torch.equal(y, x[places]) for places, y in calls)
    context.enqueue({"x": x, "places": wrong[0]}, {"y": wrong[1]})
    with pytest.raises(ingot.InputError, match="index"):
        context.wait()


def test_what_a_loop_carries_keeps_its_precision(monkeypatch):
    monkeypatch.setenv("INGOT_SIMULATE_ROUNDING", "1")
    monkeypatch.setenv("INGOT_SKIP_CHECK", "1")
    model = parse(
        """g (float[n,1,8] x, float[1,8] start) => (float[1,8] total, float[n,1,8] peaks) {
            total, peaks = Scan<num_scan_inputs=1, body = step (float[1,8] sum, float[1,8] row)
                    => (float[1,8] next, float[1,8] peak) {
                term = MatMul(row, w)
                next = Add(sum, term)
                peak = Softmax(next)
            }>(start, x)
        }""",
        w=np.eye(8, dtype=np.float32),
    )
    feeds = {"x": np.full((41, 1, 8), 0.25, np.float32), "start": np.full((1, 8), 2048, np.float32)}
    total = build(model, precision="fp16").run(feeds)["total"]
    np.testing.assert_array_equal(total, feeds["start"] + 41 / 4)


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_slices_whose_bounds_come_from_data(step):
    model = parse(
        "g (float[n] x, int64[1] a, int64[1] b) => (y) { y = Slice(x, a, b, axes, steps) }",
        axes=[0],
        steps=[step],
    )
    bounds = np.array([[3], [-9], [-5], [-2], [-1], [0], [1], [5], [9], [2**40], [-(2**40)]])
    with logged("compiled a stage") as stages:
        check(
            model,
            *({"x": noise(n), "a": a, "b": b} for n in (5, 1) for a in bounds for b in bounds),
        )
    assert len(stages) < 12


def test_large_results_outlive_later_calls_and_the_engine():
    engine = build(POSITIVES)
    inputs = [np.abs(noise(8000, 5)) + np.float32(i + 1) for i in range(3)]
    results = [engine.run([x]) for x in inputs]
    del engine
    for x, result in zip(inputs, results, strict=True):
        assert not np.shares_memory(result["same"], x)
        np.testing.assert_allclose(result["y"], np.sqrt(x).ravel(), 1e-6)
