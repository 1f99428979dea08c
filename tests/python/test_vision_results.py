"""Classes, maps and boxes, against plain NumPy and Pillow."""

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from runtime_models import stored_model
from vision_models import (
    HEAD,
    colour_classifier,
    constant_outputs,
    flat,
    noise,
    red_as_depth,
    save_model,
)

import ingot
from ingot import vision


@pytest.fixture(params=["cpu", "graphs"])
def route(request):
    return "cpu" if request.param == "cpu" else request.getfixturevalue("graph_device")


@pytest.fixture
def open_model(route):
    def call(path, **options):
        return vision.Model(ingot.build(path, device=route, precision="fp32", **options))

    return call


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def test_softmax_is_applied_once(tmp_path, open_model):
    shares = np.array([[0.1, 0.7, 0.2]])
    for scores in (shares, np.log(shares)):
        found = open_model(constant_outputs(tmp_path / "m.onnx", y=scores)).classify(flat(0))
        assert [result.class_index for result in found] == [1, 2, 0]
        assert [result.score for result in found] == pytest.approx([0.7, 0.2, 0.1])


def test_labels_come_from_text_or_config(tmp_path, open_model):
    (tmp_path / "labels.txt").write_bytes("rot\r\ngrün \r\nblau\r\n\r\n".encode("utf-8-sig"))
    (tmp_path / "config.json").write_text('{"id2label": {"2": "blau", "1": "gr\\u00fcn"}}')
    for name in ("labels.txt", "config.json"):
        model = open_model(colour_classifier(tmp_path / "m.onnx"), labels=tmp_path / name)
        assert [r.label for r in model.classify(flat((0, 255, 99)), 2)] == ["grün", "blau"]


@pytest.mark.parametrize(
    ("content", "words"),
    [(b"red\r\n\r\ngreen\r\nblue", "line 2 is blank"), (b"red\ngr\xfcn", "line 2 is not UTF-8")],
)
def test_doubtful_labels_are_refused_by_line(tmp_path, open_model, content, words):
    (tmp_path / "labels.txt").write_bytes(content)
    with pytest.raises(ingot.ModelError, match=f"labels.txt: {words}"):
        open_model(colour_classifier(tmp_path / "m.onnx"), labels=tmp_path / "labels.txt")


@pytest.mark.parametrize("names", ["name\nred\ngreen\nblue", "green\nblue"])
def test_a_build_refuses_labels_of_another_count(tmp_path, open_model, names):
    labels, head = tmp_path / "labels.txt", tmp_path / "head.prototxt"
    labels.write_text(names)
    head.write_text(HEAD.replace("num_classes: 2", "num_classes: 3"))
    detr = {"logits": np.zeros((1, 2, 4)), "pred_boxes": np.zeros((1, 2, 4))}
    for model, options in [
        (colour_classifier(tmp_path / "scores.onnx"), {}),
        (constant_outputs(tmp_path / "detr.onnx", **detr), {}),
        (
            constant_outputs(tmp_path / "raw.onnx", raw=np.zeros((1, 16, 2, 2))),
            {"detection_head": head},
        ),
    ]:
        words = f"has 3 classes, but .*labels.txt names {len(names.split())};"
        with pytest.raises(ingot.ModelError, match=words):
            open_model(model, labels=labels, **options)


def test_labels_are_counted_once_the_task_is_known(tmp_path, open_model):
    labels = tmp_path / "labels.txt"
    labels.write_text("ant\nbee")
    path = constant_outputs(tmp_path / "m.onnx", y=np.zeros((1, 20, 8)), z=np.ones((1, 4)))
    prediction = open_model(path, labels=labels).predict(flat(0))
    assert prediction.segmentation().max() == 0
    with pytest.raises(ingot.ModelError, match="has 3 classes, but its label file names 2"):
        prediction.detections()
    with pytest.raises(ingot.ModelError, match="has 4 classes, but its label file names 2"):
        prediction.classes()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ('["red"]', "its content is a list of 1"),
        ("{}", "id2label is missing"),
        ('{"id2label": {"red": 0}}', "id2label has the key 'red'"),
        ('{"id2label": {"0": ["n01", "red"]}}', "id2label.0 is a list of 2, but must be a string"),
    ],
)
def test_wrong_labels_in_a_config_are_named(tmp_path, content, words):
    (tmp_path / "config.json").write_text(content)
    with pytest.raises(ingot.ModelError, match=f"config.json: {words}"):
        ingot.build(colour_classifier(tmp_path / "m.onnx"), labels=tmp_path / "config.json")


def test_logits_are_interpolated_before_the_best_is_taken(tmp_path, open_model):
    logits = np.random.default_rng(0).normal(size=(1, 4, 5, 6)).astype(np.float32)
    got = open_model(constant_outputs(tmp_path / "m.onnx", y=logits)).segment(flat(0, 47, 71))
    want = [
        Image.fromarray(plane).resize((47, 71), Image.Resampling.BILINEAR) for plane in logits[0]
    ]
    np.testing.assert_array_equal(got, np.argmax(want, 0))


@pytest.mark.parametrize("values", [(0.2, 0.9), (-3.0, 0.4)])
def test_one_channel_is_foreground(tmp_path, open_model, values):
    path = constant_outputs(tmp_path / "m.onnx", y=np.reshape(values, (1, 1, 1, 2)))
    assert open_model(path).segment(flat(0, 2, 1)).tolist() == [[0, 1]]


def test_integer_labels_are_not_blended(tmp_path, open_model):
    path = save_model(
        tmp_path / "m.onnx", "(float[1,3,2,2] x) => (int64[1,1,2,2] y)", "y = ArgMax<axis=1>(x)"
    )
    picture = np.hstack([flat((255, 0, 0), 10), flat((0, 0, 255), 10)])
    np.testing.assert_array_equal(open_model(path).segment(picture), [[0] * 10 + [2] * 10] * 10)


def test_depth_undoes_a_letterbox_and_marks_what_a_crop_hid(tmp_path, open_model):
    picture, path = noise(16, 8), red_as_depth(tmp_path / "m.onnx")
    padded = open_model(path, scale=1, resize="letterbox", shape={"x": (1, 3, 16, 16)})
    np.testing.assert_array_equal(padded.depth(picture), picture[..., 0])
    cropped = open_model(path, scale=1, resize="crop", shape={"x": (1, 3, 8, 8)}).depth(picture)
    np.testing.assert_array_equal(cropped[:, 4:12], picture[:, 4:12, 0])
    assert np.isnan(cropped[:, :4]).all() and np.isnan(cropped[:, 12:]).all()


def test_depth_is_bicubic_as_in_transformers(tmp_path, open_model):
    (tmp_path / "dpt.json").write_text('{"image_processor_type": "DPTImageProcessor", "size": 64}')
    depth = np.random.default_rng(0).normal(size=(1, 1, 9, 9)).astype(np.float32)
    path = constant_outputs(tmp_path / "m.onnx", y=depth)
    got = open_model(path, preprocessor_config=tmp_path / "dpt.json").depth(flat(0, 31, 5))
    signature, body = (
        "(float[1,1,9,9] x) => (float[1,1,5,31] y)",
        'y = Resize<mode="cubic">(x, , , s)',
    )
    resize = save_model(tmp_path / "resize.onnx", signature, body, s=[1, 1, 5, 31])
    (want,) = onnxruntime.InferenceSession(resize).run(None, {"x": depth})
    np.testing.assert_allclose(got, want[0, 0], atol=1e-5)


@pytest.mark.parametrize("version", [5, 8])
def test_decoded_yolo(tmp_path, open_model, version):
    rows = np.zeros((20, 7))
    rows[:3] = [[20, 20, 10, 8, 1, 0.9, 0], [21, 20, 10, 8, 1, 0.8, 0], [21, 20, 10, 8, 1, 0, 0.7]]
    output = rows if version == 5 else np.delete(rows, 4, 1).T
    found = open_model(constant_outputs(tmp_path / "m.onnx", y=output[None])).detect(
        flat(0, 128, 32)
    )
    assert [(hit.class_index, hit.box) for hit in found] == [
        (0, (30, 8, 50, 12)),
        (1, (32, 8, 52, 12)),
    ]


def test_decoded_yolo_looks_past_a_crowd_of_better_boxes(tmp_path, open_model):
    rows = np.tile([20, 20, 10, 8, 1, 0.9], (6000, 1))
    rows[700:, 4] = 0.1
    rows[5000] = [50, 40, 10, 8, 0.5, 0.8]
    model = open_model(constant_outputs(tmp_path / "m.onnx", y=rows[None]))
    assert [hit.box for hit in model.detect(flat(0, 64, 64))] == [
        (15, 16, 25, 24),
        (45, 36, 55, 44),
    ]


def test_detr_ignores_its_last_class_and_clips_boxes(tmp_path, open_model):
    logits = np.log([[[0.1, 0.1, 0.8], [0.1, 0.6, 0.3]]])
    boxes = np.array([[[0.5, 0.5, 1, 1], [0.875, 0.5, 0.5, 0.25]]])
    path = constant_outputs(tmp_path / "m.onnx", logits=logits, pred_boxes=boxes)
    (hit,) = open_model(path).detect(flat(0, 80, 40))
    assert (hit.class_index, hit.score, hit.box) == (1, pytest.approx(0.6), (50, 15, 80, 25))


def head_in_numpy(raw, code):
    """The rows that HEAD describes, for a stride of 8."""
    boxes = []
    for anchor, y, x in np.ndindex(2, *raw.shape[2:]):
        cell = raw[0, 7 * anchor : 7 * anchor + 7, y, x]
        offset, size = cell[:2], np.exp(cell[2:4])
        if code == "YOLO_V5":
            offset, size = 2 * sigmoid(offset) - 0.5, (2 * sigmoid(cell[2:4])) ** 2
        centre, half = 8 * (offset + np.array([x, y])), size * (8 + anchor, 6) / 2
        score = sigmoid(cell[4]) * sigmoid(cell[5:].max())
        boxes.append(np.array([*centre - half, *centre + half, score, cell[5:].argmax()]))

    def hides(a, b):
        shared = (np.minimum(a[2:4], b[2:4]) - np.maximum(a[:2], b[:2])).clip(0).prod()
        union = (a[2:4] - a[:2]).prod() + (b[2:4] - b[:2]).prod() - shared
        return a[5] == b[5] and shared > 0.4 * union

    kept = []
    for box in sorted(boxes, key=lambda box: -box[4])[:40]:
        if box[4] > 0.3 and not any(hides(better, box) for better in kept):
            kept.append(box)
    return np.vstack([*kept, np.zeros((12, 6))])[:12]


@pytest.mark.parametrize(
    ("code", "opset", "cells", "bias"),
    [("YOLO_V5", 11, 2, 0), ("YOLO_V5", 17, 5, 1), ("YOLO_X", 21, 3, 0), ("YOLO_X", 17, 3, -9)],
)
def test_detection_head(tmp_path, route, code, opset, cells, bias):
    raw = np.random.default_rng(cells).normal(bias, 1, (1, 14, cells, cells))
    (tmp_path / "head.prototxt").write_text(HEAD.replace("YOLO_V5", code))
    path = constant_outputs(tmp_path / "m.onnx", 8 * cells, opset, raw=raw)
    options = {"precision": "fp32", "detection_head": tmp_path / "head.prototxt"}
    ingot.build(path, device=route, **options).save(tmp_path / "e")
    engine = ingot.load(tmp_path / "e", device=route)
    outputs = engine.run({"x": np.zeros((1, 3, 8 * cells, 8 * cells), np.float32)})
    np.testing.assert_allclose(outputs["detections"][0], head_in_numpy(raw, code), atol=1e-3)
    with pytest.raises(ingot.Error, match="confidence_threshold"):
        vision.Model(engine).detect(flat(0), threshold=0.1)


def test_an_engines_head_runs_in_other_runtimes(tmp_path):
    raw = np.random.default_rng(0).normal(1, 1, (1, 14, 5, 5))
    (tmp_path / "head.prototxt").write_text(HEAD)
    path = constant_outputs(tmp_path / "m.onnx", 40, raw=raw)
    engine = ingot.build(path, device="cpu", detection_head=tmp_path / "head.prototxt")
    session = onnxruntime.InferenceSession(stored_model(engine, tmp_path).SerializeToString())
    (rows,) = session.run(None, {"x": np.zeros((1, 3, 40, 40), np.float32)})
    np.testing.assert_allclose(rows[0], head_in_numpy(raw, "YOLO_V5"), atol=1e-3)


def test_a_narrow_detector_is_judged_before_nms(tmp_path, monkeypatch):
    monkeypatch.setenv("INGOT_SIMULATE_ROUNDING", "1")
    weights = np.random.default_rng(0).normal(0, 0.002, (14, 3, 8, 8))  # Near ties, which swap.
    signature = "(float[1,3,128,128] x) => (float[1,14,16,16] raw)"
    body = "raw = Conv<strides=[8,8]>(x, w, b)"
    path = save_model(tmp_path / "m.onnx", signature, body, w=weights, b=np.ones(14))
    (tmp_path / "head.prototxt").write_text(HEAD)
    options = {"precision": "fp16", "detection_head": tmp_path / "head.prototxt"}
    engine = ingot.build(path, device="cpu", **options)
    assert engine.inspect()["widened_layers"] == []
    (raw,) = engine.verify(path)["outputs"]
    assert raw["name"] == "raw" and 0 < raw["error"] < 0.01


def test_a_wrong_number_of_classes_is_named(tmp_path, open_model):
    (tmp_path / "head.prototxt").write_text(HEAD)
    path = constant_outputs(tmp_path / "m.onnx", raw=np.zeros((1, 16, 2, 2)))
    with pytest.raises(ingot.ModelError, match=r"raw as 2 anchors.*num_classes 2"):
        open_model(path, detection_head=tmp_path / "head.prototxt")


def test_a_model_for_another_task_is_refused(tmp_path, open_model):
    model = open_model(colour_classifier(tmp_path / "m.onnx"))
    for task in (model.detect, model.segment, model.depth):
        with pytest.raises(ingot.Error, match="'y' is float32 Nx3"):
            task(flat(0))


@pytest.mark.parametrize("batch", [1, 3, "N"])
def test_a_folder_gives_each_picture_its_own_map(tmp_path, open_model, batch):
    model = open_model(red_as_depth(tmp_path / "m.onnx", f"{batch},3,7,9"), scale=1)
    for index in range(41):
        Image.fromarray(flat(index, 5 + 9 * index, 60 - index)).save(tmp_path / f"{index}.png")
    (tmp_path / "7.png").write_text("no picture")
    found = []
    with pytest.raises(ingot.InputError, match=r"7\.png"):
        found.extend(model.predict_files(tmp_path))
    assert sorted(int(path.stem) for path, _, _ in found) == [*range(7), *range(8, 41)]
    for path, picture, prediction in found:
        assert (picture == int(path.stem)).all()
        np.testing.assert_allclose(prediction.depth(), picture[..., 0], atol=1e-4)
    first, _, _ = next(model.predict_files([tmp_path / "3.png"] * 1000))  # And no more.
    assert first.name == "3.png"


def test_drawing():
    classes = np.array([[0, 1, 15, -1]], np.int32)
    colours = [[0, 0, 0], [128, 0, 0], [192, 128, 128], [255, 255, 255]]
    assert vision.draw_segmentation(classes)[0].tolist() == colours
    assert vision.draw_overlay(flat(100, 4, 1), classes)[0, :, 0].tolist() == [100, 114, 146, 100]
    ramp = vision.draw_depth(np.array([[np.nan, *range(9)]], np.float32))[0].sum(1, int)
    assert (np.diff(ramp) > 0).all()
    picture = flat(9, 60, 60)
    drawn = vision.draw_detections(picture, [vision.Detection(0, 0.5, "猫", (10, 30, 50, 70))])
    assert drawn[45, [9, 10, 30, 49], 0].tolist() == [9, 128, 9, 128]
    assert (picture == 9).all()
