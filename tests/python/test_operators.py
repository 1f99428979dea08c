"""What ONNX's own node cases leave out, against ONNX Runtime."""

import numpy as np
import pytest
from onnx_text import build, check, noise, parse, single_node

import ingot


def check_node(*arguments, **attributes):
    check(*single_node(*arguments, **attributes))


def levels(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max, shape, dtype, True)


@pytest.mark.parametrize("length", [3, 40, 140])
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("op", "gates", "attributes"),
    [
        ("RNN", 1, {"clip": 0.5}),
        ("GRU", 3, {}),
        ("GRU", 3, {"linear_before_reset": 1}),
        ("LSTM", 4, {}),
        ("LSTM", 4, {"input_forget": 1}),
    ],
)
def test_recurrent_layers(op, gates, attributes, direction, length):
    ways = 2 if direction == "bidirectional" else 1
    weights = [noise(ways, gates * 6, 5), noise(ways, gates * 6, 6) / 3, noise(ways, gates * 12)]
    inputs = [noise(length, 3, 5), *weights, np.int32([length, 1, 2]), noise(ways, 3, 6)]
    if op == "LSTM":
        inputs += [noise(ways, 3, 6, seed=1), noise(ways, 18) / 3]
    outputs = 3 if op == "LSTM" else 2
    check_node(op, inputs, outputs, hidden_size=6, direction=direction, **attributes)


def test_recurrent_activations():
    inputs = [noise(4, 2, 5), noise(1, 24, 5), noise(1, 24, 6)]
    parameters = {"activation_alpha": [0.3, 0.1], "activation_beta": [0.4]}
    activations = ["HardSigmoid", "Softsign", "LeakyRelu"]
    check_node("LSTM", inputs, 3, hidden_size=6, activations=activations, **parameters)


@pytest.mark.parametrize("size", [(13, 5), (4, 21), (1, 1), (14, 18)])
@pytest.mark.parametrize(
    "coordinates", ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
)
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resize_with_free_axes(mode, coordinates, size):
    model = parse(
        f"""g (float[1,2,h,w] x, float[1,2,p,q] like) => (y) {{
            sizes = Shape(like)
            y = Resize<mode="{mode}", coordinate_transformation_mode="{coordinates}">(x, , , sizes)
        }}"""
    )
    check(model, *({"x": noise(1, 2, *x), "like": noise(1, 2, *size)} for x in [(7, 9), (12, 3)]))


@pytest.mark.parametrize("scale", [0.4, 1.5, 3])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resize_of_opset_10(mode, scale):
    check_node("Resize", [noise(1, 2, 7, 9), np.float32([1, 1, scale, scale])], opset=10, mode=mode)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_antialiased_resize(mode):
    inputs = [noise(1, 2, 37, 50), None, None, np.int64([1, 2, 8, 23])]
    check_node("Resize", inputs, opset=18, mode=mode, antialias=1)


@pytest.mark.parametrize(
    "op",
    [
        "MaxPool<kernel_shape=[3,2], strides=[2,3], pads=[1,0,1,1], ceil_mode=1>",
        'MaxPool<kernel_shape=[3,3], strides=[2,2], auto_pad="SAME_LOWER">',
        "AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>",
        "AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,0,0], count_include_pad=1>",
    ],
)
def test_pools_with_free_axes(op):
    model = parse(f"g (float[1,2,h,w] x) => (y) {{ y = {op}(x) }}", 19)
    check(model, *({"x": noise(1, 2, size, size + 3)} for size in range(3, 9)))


@pytest.mark.parametrize("order", [0, 1])
def test_max_pool_positions(order):
    attributes = {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1], "storage_order": order}
    check_node("MaxPool", [noise(2, 3, 5, 7)], 2, **attributes)


def test_max_unpool_to_an_odd_size():
    model = parse(
        """g (float[1,2,5,7] x) => (y) {
            largest, places = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)
            shape = Shape(x)
            y = MaxUnpool<kernel_shape=[2,2], strides=[2,2]>(largest, places, shape)
        }"""
    )
    check(model, {"x": noise(1, 2, 5, 7)})


def test_slices_with_free_axes():
    model = parse(
        """g (float[n] x) => (a, b, c) {
            a = Slice(x, minus_three, far)
            b = Slice(x, one, minus_three)
            c = Slice(x, minus_three, far_back, zero, minus_three)
        }""",
        **{
            "zero": [0],
            "one": [1],
            "minus_three": [-3],
            "far": [2**63 - 1],
            "far_back": [-(2**63)],
        },
    )
    check(model, *({"x": noise(size)} for size in [9, 4, 3, 10, 0]))


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
def test_pad_that_also_cuts(mode):
    check_node("Pad", [noise(5, 6), np.int64([2, -1, 3, 2])], opset=19, mode=mode)


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("aligned", [0, 1])
def test_grid_sample_far_outside(mode, padding, aligned):
    attributes = {"mode": mode, "padding_mode": padding, "align_corners": aligned}
    check_node("GridSample", [noise(2, 3, 5, 6), 2 * noise(2, 4, 7, 2)], opset=20, **attributes)


@pytest.mark.parametrize("ratio", [0, 2])
def test_roi_align_of_uneven_regions(ratio):
    regions = np.float32([[0, 0, 30, 9], [3.5, 2, 4, 2.5], [-9, -9, 50, 50]])
    inputs = [noise(2, 3, 12, 16), regions, np.int64([1, 0, 1])]
    sizes = {"output_height": 3, "output_width": 2}
    check_node("RoiAlign", inputs, sampling_ratio=ratio, spatial_scale=0.5, **sizes)


def test_max_roi_pool():
    regions = np.float32([[1, 0, 0, 30, 9], [0, 3.5, 2, 4, 2.5], [1, -9, -9, 50, 50]])
    check_node("MaxRoiPool", [noise(2, 3, 12, 16), regions], pooled_shape=[3, 2], spatial_scale=0.5)


def test_grouped_conv_transpose():
    inputs = [noise(2, 6, 5, 4), noise(6, 2, 3, 2), noise(4)]
    geometry = {"strides": [2, 3], "pads": [1, 0, 0, 1], "output_padding": [1, 2]}
    check_node("ConvTranspose", inputs, group=2, **geometry)


def test_integer_products_are_exact():
    large = np.full((3, 700), 255, np.uint8)
    check_node("MatMulInteger", [large, large.T - np.eye(700, 3, dtype=np.uint8), np.uint8(0)])
    for group, channels in [(1, 64), (2, 32)]:
        inputs = [levels(np.uint8, 1, 64, 5, 5), levels(np.uint8, 4, channels, 3, 3), np.uint8(3)]
        check_node("ConvInteger", inputs, pads=[1] * 4, group=group)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("...ij,jk,kl->l...i", [(2, 3, 4), (4, 5), (5, 6)]),
        ("iji,k", [(3, 4, 3), (2,)]),
        ("abc,cbd->da", [(2, 3, 4), (4, 3, 5)]),
    ],
)
def test_einsum(equation, shapes):
    check_node("Einsum", [noise(*shape) for shape in shapes], equation=equation)


def test_determinant():
    matrices = noise(3, 6, 6)
    matrices[1, :, 0] = 0
    check_node("Det", [matrices])


@pytest.mark.parametrize("length", [100, 2048, 3000])
def test_long_transforms(length):
    model, feeds = single_node("DFT", [noise(2, length, 2)])
    expected = np.fft.fft(feeds["x0"] @ [1, 1j])
    np.testing.assert_allclose(build(model).run(feeds)["y0"] @ [1, 1j], expected, atol=2e-3)


def test_unique_rows_in_order_of_appearance():
    rows = np.random.default_rng(0).integers(0, 2, (20, 3)).astype(np.float32)
    check_node("Unique", [rows], 4, axis=0, sorted=0)


def test_suppression_of_many_boxes():
    boxes = np.concatenate([noise(2, 90, 2), 1 + np.abs(noise(2, 90, 2, seed=1))], 2)
    settings = [np.int64([7]), np.float32([0.3]), np.float32([0.1])]
    check_node("NonMaxSuppression", [boxes, noise(2, 3, 90), *settings], center_point_box=1)


def test_scatter_into_a_corner():
    inputs = [noise(4, 5), np.int64([[3, -1], [0, 1]]), noise(2, 2)]
    check_node("ScatterElements", inputs, reduction="add")


MASK = np.int32([[1, 1, 1, 0, 0], [1, 1, 1, 1, 1]])
HIDDEN = noise(2, 5, 8)
PROJECTION = [HIDDEN, noise(8, 24) / 3, noise(24)]
QKV = [noise(2, 5, 8, seed=seed) for seed in range(3)]
PAST = [noise(2, 2, 3, 4, seed=seed) for seed in range(2)]
ANGLES = [np.cos(noise(9, 2)), np.sin(noise(9, 2))]
TABLES = [noise(7, 8), noise(6, 8), noise(2, 8), noise(8), noise(8, seed=1)]

MICROSOFT = [
    ("Gelu", [HIDDEN], 1, {}),
    ("BiasGelu", [HIDDEN, noise(8)], 1, {}),
    ("FastGelu", [HIDDEN, noise(8)], 1, {}),
    ("QuickGelu", [HIDDEN], 1, {}),
    ("FusedMatMul", [HIDDEN, QKV[1]], 1, {"transB": 1, "alpha": 0.5}),
    ("SkipLayerNormalization", [*QKV[:2], *noise(3, 8)], 1, {}),
    ("SkipSimplifiedLayerNormalization", [*QKV[:2], noise(8)], 1, {}),
    ("EmbedLayerNormalization", [MASK * 6, 1 - MASK, *TABLES, MASK], 2, {}),
    ("Attention", [*PROJECTION, MASK], 1, {"num_heads": 2}),
    ("Attention", [*PROJECTION, np.int32([3, 5])], 1, {"num_heads": 2}),
    ("Attention", [*PROJECTION, None, np.stack(PAST)], 2, {"num_heads": 2, "unidirectional": 1}),
    ("MultiHeadAttention", [*QKV, noise(24), MASK, noise(1, 2, 5, 5)], 1, {"num_heads": 2}),
    ("MultiHeadAttention", [*QKV, None, None, None, *PAST], 3, {"num_heads": 2}),
    ("RotaryEmbedding", [HIDDEN, np.int64([2]), *ANGLES], 1, {}),
    ("RotaryEmbedding", [HIDDEN, np.int64(MASK * 7), *ANGLES], 1, {"interleaved": 1}),
]


@pytest.mark.parametrize("case", MICROSOFT, ids=[case[0] for case in MICROSOFT])
def test_microsoft_operators(case):
    op, inputs, outputs, attributes = case
    check_node(f"com.microsoft.{op}", inputs, outputs, **attributes)


STEP, ZERO = np.float32(0.05), np.uint8(120)
A, B = ([levels(np.uint8, *shape), STEP, ZERO] for shape in [(2, 3, 4, 6), (2, 1, 4, 6)])
LEFT, RIGHT = levels(np.uint8, 3, 300), levels(np.uint8, 300, 4)
SCALES = np.abs(noise(4)) / 100
BLOCKS = [noise(2, 40), levels(np.uint8, 5, 3, 8), noise(15)]
FOUR_BITS = {"K": 40, "N": 5, "bits": 4, "block_size": 16}

QUANTIZED = [
    ("DynamicQuantizeMatMul", [noise(3, 300), RIGHT, SCALES, np.full(4, ZERO), noise(4)], {}),
    ("MatMulIntegerToFloat", [LEFT, RIGHT, STEP, SCALES, ZERO, np.full(4, ZERO), noise(4)], {}),
    ("QGemm", [LEFT, STEP, ZERO, RIGHT.T, STEP, ZERO, np.int32([5, 0, -900, 1])], {"transB": 1}),
    ("MatMulNBits", BLOCKS, FOUR_BITS),
    ("MatMulNBits", [*BLOCKS, levels(np.uint8, 10)], FOUR_BITS),
    ("QLinearAdd", [*A, *B, np.float32(0.0713), ZERO], {}),
    ("QLinearMul", [*A, *B, np.float32(0.3171), ZERO], {}),
    ("QLinearConcat", [np.float32(0.0713), ZERO, *A, *B], {"axis": 1}),
    ("QLinearSigmoid", [*A, np.float32(0.004), np.uint8(0)], {}),
    ("QLinearLeakyRelu", [*A, np.float32(0.0313), ZERO], {"alpha": 0.3}),
    ("QLinearGlobalAveragePool", [*A, np.float32(0.0113), ZERO], {"channels_last": 0}),
]


@pytest.mark.parametrize("case", QUANTIZED, ids=[case[0] for case in QUANTIZED])
def test_quantized_microsoft_operators(case):
    op, inputs, attributes = case
    check_node(f"com.microsoft.{op}", inputs, **attributes)


@pytest.mark.parametrize("attributes", [{}, {"do_rotary": 1}, {"local_window_size": 2}])
@pytest.mark.parametrize(("past", "count"), [(0, 5), (6, 1)])
def test_group_query_attention(past, count, attributes):
    qkv = [noise(2, count, heads * 16, seed=i) for i, heads in enumerate([4, 2, 2])]
    cache = [noise(2, 2, past, 16, seed=seed) for seed in range(2)]
    lengths = [np.int32([past + count - 1] * 2), np.array(past + count, np.int32)]
    angles = [np.cos(noise(9, 8)), np.sin(noise(9, 8))] if "do_rotary" in attributes else []
    inputs = [*qkv, *cache, *lengths, *angles]
    check_node(
        "com.microsoft.GroupQueryAttention", inputs, 3, num_heads=4, kv_num_heads=2, **attributes
    )


def test_local_functions():
    model = parse(
        """g (float[2,3] x) => (y) {
            a = local.Twice<slope=0.5>(x)
            y = local.Twice(a)
        }
        <domain: "local", opset_import: ["": 17, "local": 1]>
        Twice<slope: float = 0.25>(x) => (y) {
            once = local.Leaky<alpha: float = @slope>(x)
            y = local.Leaky<alpha: float = @slope>(once)
        }
        <domain: "local", opset_import: ["": 17]>
        Leaky<alpha>(x) => (y) { y = LeakyRelu<alpha: float = @alpha>(x) }"""
    )
    x = noise(2, 3)
    np.testing.assert_allclose(build(model).run({"x": x})["y"], np.where(x < 0, x / 64, x))


def test_cast_to_float16_rounds():
    model = parse("g (float[9] x) => (y) { half = Cast<to=10>(x)\n y = Cast<to=1>(half) }")
    x = noise(9)
    np.testing.assert_array_equal(build(model).run({"x": x})["y"], x.astype(np.float16))


def test_index_out_of_range():
    model, feeds = single_node("Gather", [noise(4), np.int64([1, 4])])
    with pytest.raises(ingot.InputError, match="index"):
        build(model).run(feeds)
    with pytest.raises(ingot.ModelError, match=r"'y' \(Gather\).*index 4"):
        build(parse("g (float[4] x) => (y) { y = Gather(x, i) }", i=[1, 4]))


def test_random_numbers():
    engine = build(
        parse(
            """g (float[1,3] logits) => (normal, other, uniform, classes) {
                normal = RandomNormal<shape=[20000], mean=1.0, scale=2.0>()
                other = RandomNormalLike(normal)
                uniform = RandomUniform<shape=[20000], low=2.0, high=3.0>()
                classes = Multinomial<sample_size=20000>(logits)
            }"""
        )
    )
    first, second = (engine.run({"logits": np.log(np.float32([[1, 2, 5]]))}) for _ in range(2))
    np.testing.assert_allclose([first["normal"].mean(), first["normal"].std()], [1, 2], atol=0.1)
    np.testing.assert_allclose(np.quantile(first["uniform"], [0, 0.5, 1]), [2, 2.5, 3], atol=0.03)
    np.testing.assert_allclose(np.bincount(first["classes"][0]) / 2500, [1, 2, 5], atol=0.2)
    draws = [first["normal"], first["other"], first["uniform"], second["normal"]]
    np.testing.assert_allclose(np.corrcoef(draws), np.eye(4), atol=0.05)


def test_seeded_random_numbers_repeat_across_engines():
    model, feeds = single_node("RandomUniformLike", [noise(50)], seed=3.0)
    np.testing.assert_array_equal(build(model).run(feeds)["y0"], build(model).run(feeds)["y0"])


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
def test_weighted_ngrams(mode):
    tokens = np.random.default_rng(0).integers(0, 4, (3, 20))
    pool = {"pool_int64s": [1, 3, 0, 2, 2, 1, 1, 2, 3], "ngram_counts": [0, 2, 6]}
    lengths = {"min_gram_length": 1, "max_gram_length": 3, "max_skip_count": 2}
    columns = {"ngram_indexes": [0, 1, 2, 3, 4], "weights": [0.5, 2.0, 3.0, 4.0, 5.0]}
    check(*single_node("TfIdfVectorizer", [tokens], mode=mode, **pool, **lengths, **columns))


@pytest.mark.parametrize("start", ["Identity(x)", "MatMul(x, w)"])
@pytest.mark.parametrize("between", ["Identity", "Neg"])
def test_a_long_chain_of_shuffles_with_a_free_axis(start, between):
    shuffles = " ".join(
        f"a{i} = {between}(y{i}) b{i} = Transpose(a{i}) y{i + 1} = Reshape(b{i}, rows)"
        for i in range(25)
    )
    model = parse(
        f"g (float[n,16] x) => (y25) {{ y0 = {start} {shuffles} }}", rows=[-1, 16], w=noise(16, 16)
    )
    check(model, {"x": noise(3, 16)}, {"x": noise(101, 16)})


def test_a_thousand_tensors_that_are_live_at_once():
    count = 1000
    down = " ".join(
        f"a{i + 1} = MatMul(a{i}, {'wide' if i % 2 == 0 else 'slim'})" for i in range(count)
    )
    up = " ".join(
        f"""c{i} = MatMul(a{count + i}, {"wide" if i % 2 == 0 else "slim"})
            a{count + i + 1} = Max(c{i}, a{count - i - 1})"""
        for i in range(count)
    )
    shift = np.roll(np.eye(8, 40, dtype=np.float32), 1, 0)
    model = parse(
        f"g (float[3,8] a0) => (a{2 * count}) {{ {down} {up} }}",
        wide=shift * 1.001,
        slim=np.eye(40, 8, dtype=np.float32),
    )
    check(model, {"a0": noise(3, 8)}, tolerance=1e-4)


@pytest.mark.parametrize(
    "body",
    [
        "y = Cast<to=1>(mask)",
        "y = Cast<to=7>(mask)",
        "y = Xor(mask, other)",
        "y = And(mask, other)",
        "y = Equal(mask, other)",
        "y = NonZero(mask)",
        "t = Transpose(mask) y = Cast<to=10>(t)",
    ],
)
def test_any_byte_but_zero_is_true(body):
    model = parse(f"g (bool[37, 200] mask, bool[37, 200] other) => (y) {{ {body} }}")
    engine = build(model)
    mask, other = noise(37, 200) > 0, noise(37, 200, seed=1) > 0
    expected = engine.run({"mask": mask, "other": other})["y"]
    for byte in (255, 2):  # The first is what Pillow's one-bit pictures hold.
        loose = (mask * np.uint8(byte)).view(bool)
        assert engine.run({"mask": loose, "other": other})["y"].tobytes() == expected.tobytes()
