"""Tiny models that look at pictures, and pictures for them."""

import subprocess

import numpy as np
import onnx
from onnx import numpy_helper, parser

HEAD = """tidl_yolo {
  yolo_param { input: "raw" anchor_width: [8, 9] anchor_height: [6, 6] }
  detection_output_param {
    num_classes: 2 code_type: CODE_TYPE_YOLO_V5 confidence_threshold: 0.3 keep_top_k: 12
    nms_param { nms_threshold: 0.4 top_k: 40 }
  }
}"""


def save_model(path, signature, body, opset=17, **weights):
    """A model in ONNX's text syntax."""
    model = parser.parse_model(
        f'<ir_version: 8, opset_import: ["": {opset}]> model {signature} {{ {body} }}'
    )
    for name, value in weights.items():
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    onnx.save(model, path)
    return path


def mirror(path, shape="1,3,H,W", dtype="float"):
    """Its output `y` is its input."""
    return save_model(path, f"({dtype}[{shape}] x) => ({dtype}[{shape}] y)", "y = Identity(x)")


def colour_classifier(path, batch=1):
    """Classes 0, 1 and 2 are red, green and blue."""
    return save_model(
        path,
        f"(float[{batch},3,8,8] x) => (float[{batch},3] y)",
        "means = GlobalAveragePool(x) y = Flatten(means)",
    )


def red_as_depth(path, shape="1,3,H,W"):
    return save_model(
        path, f"(float[{shape}] x) => (float[N,P,Q] y)", "y = Gather<axis=1>(x, red)", red=0
    )


def constant_outputs(path, size=64, opset=17, **outputs):
    """Gives `outputs`, whatever the picture."""
    declared = ", ".join(f"float{list(value.shape)} {name}" for name, value in outputs.items())
    sums = " ".join(f"{name} = Add(nothing, {name}_value)" for name in outputs)
    return save_model(
        path,
        f"(float[1,3,{size},{size}] x) => ({declared})",
        f"mean = ReduceMean<keepdims=0>(x) nothing = Sub(mean, mean) {sums}",
        opset,
        **{f"{name}_value": value for name, value in outputs.items()},
    )


def noise(width, height, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def flat(colour, width=12, height=10):
    return np.full((height, width, 3), colour, np.uint8)


def command(folder, *arguments, status=0):
    result = subprocess.run(
        list(map(str, arguments)), cwd=folder, capture_output=True, text=True, errors="replace"
    )
    assert result.returncode == status, result.stderr
    return result
