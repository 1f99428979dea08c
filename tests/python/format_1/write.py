"""Write those of the fixtures that are missing. A released one is never written again.

    PYTHONPATH=tests/python ./dev exec python tests/python/format_1/write.py

Each NAME.engine has a NAME.npz with its input `x` and its outputs on the CPU. One with picture
settings also has a `picture`, and what its task gave for that.
"""

import tempfile
from pathlib import Path

import numpy as np
from runtime_models import noise, parse

import ingot
from ingot import vision

HERE = Path(__file__).parent
PICTURE = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)
HEAD = """tidl_yolo {
  yolo_param { input: "y" anchor_width: 8 anchor_height: 6 }
  detection_output_param {
    num_classes: 2 code_type: CODE_TYPE_YOLO_V5 confidence_threshold: 0.3
    nms_param { nms_threshold: 0.4 top_k: 16 } keep_top_k: 4
  }
}"""

DENSE = parse(
    """(float[batch, 32] x) => (float[batch, 2] y) {
        hidden = MatMul(x, w1)
        active = Relu(hidden)
        y = MatMul(active, w2)
    }""",
    w1=noise(32, 32, scale=1 / 6),
    w2=noise(32, 2, scale=1 / 6),
)
# Its first product does not fit FP16, so the build's check widens it.
LOUD = parse(
    """(float[2, 32] x) => (float[2, 32] y) {
        large = MatMul(x, w)
        active = Relu(large)
        y = MatMul(active, small)
    }""",
    w=noise(32, 32, scale=1e5),
    small=np.eye(32, dtype=np.float32) / 1024,
)
CONVOLUTION = parse(
    """(float[1, 16, 4, 4] x) => (float[1, 16, 4, 4] y) {
        sum = Conv<pads = [1, 1, 1, 1]>(x, w, b)
        y = Relu(sum)
    }""",
    w=noise(16, 16, 3, 3, scale=1 / 12),
    b=noise(16),
)
STAGES = parse(
    """(float[count] x) => (int64[1, found] y, float[count] z) {
        positive = Relu(x)
        y = NonZero(positive)
        swished = my.Swish(x)
        z = Tanh(swished)
    }"""
)
CLASSIFIER = parse(
    """(float[1, 3, height, width] x) => (float[1, 3] y) {
        maps = Conv(x, w)
        peaks = GlobalMaxPool(maps)
        y = Flatten(peaks)
    }""",
    w=noise(3, 3, 3, 3, scale=1 / 4),
)
DETECTOR = parse(
    "(float[1, 3, 16, 16] x) => (float[1, 7, 4, 4] y) { y = Conv<strides = [4, 4]>(x, w) }",
    w=noise(7, 3, 4, 4, scale=1 / 4),
)
QUERIES = parse(
    """(float[1, 2, 32] x) => (float[1, 2, 32] logits, float[1, 2, 4] boxes) {
        logits = MatMul(x, classes)
        places = MatMul(x, corners)
        boxes = Sigmoid(places)
    }""",
    classes=noise(32, 32, scale=1 / 6),
    corners=noise(32, 4, scale=1 / 6),
)


def write(name, model, x_shape, task=None, **options):
    if (HERE / f"{name}.engine").exists():
        return
    content = ingot.build(model, **options).serialize()
    (HERE / f"{name}.engine").write_bytes(content)
    engine, x = ingot.load(content, "cpu"), noise(*x_shape)
    arrays = {"x": x, **engine.run([x])}
    if task:
        results = getattr(vision.Model(engine), task)(PICTURE)
        arrays["picture"] = PICTURE
        arrays["labels"] = [result.label for result in results]
        arrays["numbers"] = [[result.score, *getattr(result, "box", ())] for result in results]
    np.savez_compressed(HERE / f"{name}.npz", **arrays)


def main(folder):
    ingot.register_op("my", "Swish")(lambda g, x: g.Mul(x, g.Sigmoid(x)))
    samples, labels, head = (folder / name for name in ("x.npz", "labels.txt", "head.prototxt"))
    np.savez(samples, x=noise(8, 16, 4, 4))
    labels.write_text("ant\nbee\nčmrlj\n")
    head.write_text(HEAD)
    cpu = {"device": "cpu"}

    write("plain_fp32", DENSE, (3, 32), **cpu)
    profile = {"x": ((1, 32), (4, 32), (8, 32))}
    pins = {"layer_precision": {"y": "fp32"}, "workspace_size": "1M"}
    write("profile_bf16", DENSE, (3, 32), precision="bf16", profile=profile, **pins, **cpu)
    write("batches_tf32", DENSE, (3, 32), precision="tf32", max_batch_size=4, sparse=True, **cpu)
    write("gpu_code_fp16", DENSE, (2, 32), target="sm_90", shape={"x": (2, 32)})
    write("widened_fp16", LOUD, (2, 32), precision="fp16", **cpu)
    write("judged_fp16", QUERIES, (1, 2, 32), precision="fp16", judge="detections", **cpu)
    for bits in ("int8", "fp8"):
        options = {"precision": bits, "calibration": samples}
        write(f"convolution_{bits}", CONVOLUTION, (1, 16, 4, 4), **options, **cpu)
    write("stages_fp32", STAGES, (9,), disable_ops="Tanh", **cpu)
    preprocessing = {"preprocess": "imagenet", "channels": "bgr", "interpolation": "bicubic"}
    options = {"labels": labels, "shape": {"x": (1, 3, 8, 8)}, **preprocessing}
    write("classify_fp32", CLASSIFIER, (1, 3, 8, 8), "classify", **options, **cpu)
    options = {"labels": labels, "preprocess": "yolo", "detection_head": head}
    write("detect_fp32", DETECTOR, (1, 3, 16, 16), "detect", **options, **cpu)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
