"""`--judge detections`: a detector is held to the boxes that it finds."""

import numpy as np
import pytest
from runtime_models import noise, parse, perceptron, save

import ingot

SURE, NOTHING = [9, 0, 0], [0, 0, 9]
BOXES = [[0.2, 0.2, 0.1, 0.1], [0.6, 0.6, 0.4, 0.4], [0.5, 0.5, 0.9, 0.9]]


def fixed(logits=(SURE, SURE, NOTHING), boxes=BOXES):
    return parse(
        """(float[1] x) => (float[1, 3, 3] logits, float[1, 3, 4] boxes) {
            logits = Add(x, classes)
            boxes = Add(x, places)
        }""",
        classes=np.float32([logits]),
        places=np.float32([boxes]),
    )


@pytest.mark.parametrize(
    ("other", "error"),
    [
        (fixed(), 0),
        (fixed((NOTHING, SURE, SURE), BOXES[::-1]), 0),
        (fixed(boxes=[*BOXES[:2], [0.1, 0.9, 0.1, 0.1]]), 0),
        # Of two boxes, the small one now has an IoU of 1/3.
        (fixed(boxes=[[0.25, 0.2, 0.1, 0.1], *BOXES[1:]]), 2 / 3 / 2**0.5),
        (fixed(([0, 9, 0], SURE, NOTHING)), 1 / 2**0.5),
        (fixed((NOTHING, SURE, NOTHING)), 1 / 3**0.5),
        (fixed((SURE, SURE, [0, 9, 0])), 1 / 5**0.5),
        (fixed(boxes=[*BOXES[:2], [np.nan] * 4]), None),
    ],
    ids=["same", "reordered", "idle", "shifted", "class", "lost", "invented", "nan"],
)
def test_the_error_of_detections(tmp_path, device, other, error):
    built = ingot.build(other, device=device, precision="fp32", judge="detections")
    engine = ingot.load(built.serialize(), device)
    assert engine.inspect()["judge"] == "detections"
    path = save(fixed(), tmp_path / "model.onnx")
    report = engine.verify(path, {"x": np.zeros(1, np.float32)}, tolerance=0.01)
    assert report["outputs"][1]["error"] == pytest.approx(error, abs=2e-3)
    assert report["passed"] == (error == 0)


def fickle_detector():
    """Four queries are sure. The boxes of the other twelve follow the least rounding."""
    is_sure = np.arange(16)[:, None] < 4
    return parse(
        """(float[batch, 16, 64] x) => (float[batch, 16, 16] logits, float[batch, 16, 4] boxes) {
            scores = MatMul(x, w1)
            logits = Add(scores, leaning)
            offsets = MatMul(x, w2)
            some = Gather<axis = 2>(offsets, four)
            scaled = Mul(some, gain)
            waves = Sin(scaled)
            boxes = Sigmoid(waves)
        }""",
        w1=noise(64, 16, scale=1 / 8),
        w2=noise(64, 16, seed=1, scale=1 / 8),
        leaning=np.float32(12 * np.where(is_sure, np.eye(16)[0], np.eye(16)[-1])),
        four=np.arange(4),
        gain=np.float32(np.where(is_sure, 0.3, 60)),
    )


def test_idle_queries_widen_layers_only_by_default(tmp_path, device, capfd):
    np.savez(tmp_path / "samples.npz", x=noise(8, 16, 64))
    options = {"device": device, "precision": "int8", "calibration": tmp_path / "samples.npz"}
    report = ingot.build(fickle_detector(), **options).inspect()
    assert report["judge"] == "outputs" and "offsets" in report["widened_layers"]
    assert "--judge detections" in capfd.readouterr().err
    report = ingot.build(fickle_detector(), judge="detections", **options).inspect()
    assert report["widened_layers"] == [] and 0 < report["error"] < 0.08


def test_only_a_detector_has_detections():
    with pytest.raises(ingot.OptionError, match="--judge detections needs 'logits' and boxes"):
        ingot.build(perceptron(), judge="detections")
    with pytest.raises(ingot.OptionError, match="outputs or detections"):
        ingot.build(perceptron(), judge="boxes")
