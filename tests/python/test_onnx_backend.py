"""ONNX's own node cases. Each passes, or is on the list of refusals and is refused cleanly."""

import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.runner import Runner
from onnx_text import DEVICE, check

import ingot
from ingot import backend

LINES = Path(__file__).with_name("onnx_refusals.txt").read_text().splitlines()
REFUSALS = {line for line in LINES if line and not line.startswith("#")}

# These expect the rounding errors of NumPy's own arithmetic, which is narrower than ours.
WIDER_LIMITS = {
    "attention_4d_causal_fp16_expanded": {"rtol": 2e-3},
    "dft_inverse": {"atol": 1e-6},
    "dft_inverse_opset19": {"atol": 1e-6},
}

# The values stored for these go against ONNX Runtime, which is followed instead.
DISPUTED = {
    "maxunpool_export_with_output_shape",
    "resize_downsample_scales_cubic_align_corners",
    "resize_downsample_scales_linear_align_corners",
}

with warnings.catch_warnings(action="ignore"):
    CASES = {case.name.removeprefix("test_"): case for case in collect_testcases(None)}


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def tensors(values):
    """A sequence counts as its length and its tensors."""
    lists = ([np.array(len(x)), *x] if isinstance(x, list) else [x] for x in values)
    return [tensor for parts in lists for tensor in parts]


def where_defined(name, case, output):
    """ONNX leaves a float outside an integer type undefined, and versions of ml_dtypes differ."""
    narrow = re.match(r"cast(?:like)?_FLOAT(?:16)?_to_(U?)INT([24])", name)
    if not narrow:
        return output
    levels = 2 ** int(narrow[2])
    lowest = 0 if narrow[1] else -levels // 2
    x = as_array(case.data_sets[0][0][0])
    return output[(x >= lowest) & (x < lowest + levels)]


def run(case):
    prepared = backend.prepare(case.model, DEVICE)
    for inputs, expected in case.data_sets:
        yield prepared.run([as_array(x) for x in inputs]), [as_array(y) for y in expected]


@pytest.mark.parametrize("name", sorted(CASES.keys() - REFUSALS - DISPUTED))
def test_case(name):
    case = CASES[name]
    for outputs, expected in run(case):
        if name.startswith("bernoulli"):  # The expected values are one draw of NumPy's generator.
            assert outputs[0].dtype == expected[0].dtype
            assert np.isin(outputs[0], [0, 1]).all()
        else:
            limits = {"rtol": case.rtol, "atol": case.atol} | WIDER_LIMITS.get(name, {})
            want, got = (
                [where_defined(name, case, x) for x in tensors(values)]
                for values in (expected, outputs)
            )
            Runner.assert_similar_outputs(want, got, **limits)


@pytest.mark.parametrize("name", sorted(CASES.keys() & REFUSALS))
def test_refusal(name):
    with pytest.raises(ingot.ModelError):
        list(run(CASES[name]))


@pytest.mark.parametrize("name", sorted(DISPUTED))
def test_disputed_case(name):
    model, ((inputs, _),) = CASES[name].model, CASES[name].data_sets
    check(model, {info.name: x for info, x in zip(model.graph.input, inputs, strict=True)})


def test_refusals_are_few():
    assert len(REFUSALS) <= 0.05 * len(CASES)


def test_run_node():
    node = onnx.helper.make_node("Split", ["x"], ["a", "b"], num_outputs=2)
    outputs = backend.run_node(node, [np.arange(4)])
    assert outputs["b"].tolist() == [2, 3]
    assert backend.supports_device("CPU")
    assert not backend.supports_device("TPU")
