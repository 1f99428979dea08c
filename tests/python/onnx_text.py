"""Small models in ONNX's text syntax, compared with ONNX Runtime."""

import os
import re
from contextlib import contextmanager

import numpy as np
import onnx
import onnxruntime

import ingot

DEVICE = os.environ.get("INGOT_TEST_DEVICE", "cpu")


def parse(text, opset=17, **weights):
    opsets = f'"": {opset}, "com.microsoft": 1, "local": 1'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{opsets}]> {text}")
    for name, value in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    return model


def single_node(op_type, inputs, outputs=1, opset=17, **attributes):
    """A model of one node, and its feeds. None leaves an input out."""
    domain, _, op_type = op_type.rpartition(".")
    names = ["" if value is None else f"x{i}" for i, value in enumerate(inputs)]
    feeds = {name: np.asarray(value) for name, value in zip(names, inputs, strict=True) if name}
    results = [f"y{i}" for i in range(outputs)]
    model = parse("single () => () {}", opset)
    graph = model.graph
    graph.node.append(onnx.helper.make_node(op_type, names, results, domain=domain, **attributes))
    graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, results))
    for name, value in feeds.items():
        element_type = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
        graph.input.append(onnx.helper.make_tensor_value_info(name, element_type, value.shape))
    return model, feeds


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


@contextmanager
def logged(pattern):
    """Gathers the matches of a pattern in all messages, those for debugging included."""
    found = []
    ingot.set_log_level("debug")
    ingot.set_log_callback(lambda _, text: found.extend(re.findall(pattern, text)))
    try:
        yield found
    finally:
        ingot.set_log_callback(None)
        ingot.set_log_level("info")


def build(model, **options):
    options = {"device": DEVICE, "precision": "fp32"} | options
    return ingot.build(onnx.shape_inference.infer_shapes(model), **options)


def check(model, *all_feeds, tolerance=2e-5, engine=None):
    """Gives the engine."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    engine = engine or build(model)
    for feeds in all_feeds:
        outputs = engine.run(feeds)
        for output, expected in zip(model.graph.output, session.run(None, feeds), strict=True):
            is_float = expected.dtype.kind == "f"
            limit = tolerance * np.abs(expected).max(initial=1) if is_float else 0
            actual = outputs[output.name]
            np.testing.assert_allclose(actual, expected, 0, limit, err_msg=output.name, strict=True)
    return engine
