"""ONNX's own node cases. Each passes, or is on the list of refusals and is refused cleanly."""

import copy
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

# No implementation can be sure to give what is stored for these, so each has a test of its own.
# One draw of NumPy's generator, which ONNX calls "for informational purpose":
DRAWN = {
    f"bernoulli{kind}{form}" for kind in ("", "_double", "_seed") for form in ("", "_expanded")
}
# The rounding errors of NumPy's FP32 transform, which are larger than the tolerance:
INEXACT = {"dft_inverse", "dft_inverse_opset19"}

# Refused as they stand, where a call's input decides between two readings of the standard.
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


def run(case):
    prepared = backend.prepare(case.model, DEVICE)
    for inputs, expected in case.data_sets:
        yield prepared.run([as_array(x) for x in inputs]), [as_array(y) for y in expected]


@pytest.mark.parametrize("name", sorted(CASES.keys() - REFUSALS - DRAWN - INEXACT))
def test_case(name):
    case = CASES[name]
    for outputs, expected in run(case):
        Runner.assert_similar_outputs(tensors(expected), tensors(outputs), case.rtol, case.atol)


@pytest.mark.parametrize("name", sorted(DRAWN))
def test_draws_follow_their_distribution(name):
    calls = 2000
    (((chances,), (stored,)),) = CASES[name].data_sets
    prepared = backend.prepare(CASES[name].model, DEVICE)
    draws = np.stack([prepared.run([chances])[0] for _ in range(calls)])
    if name.endswith("_expanded"):  # ONNX expands it to Greater(uniform, x), which is its opposite.
        chances = 1 - chances
    assert draws.dtype == stored.dtype
    assert np.isin(draws, [0, 1]).all()
    deviation = np.sqrt(chances * (1 - chances) / calls)
    assert (np.abs(draws.mean(0) - chances) < 6 * deviation).all()
    between_elements_and_calls = np.corrcoef(draws[1:].T, draws[:-1].T)
    assert np.abs(np.triu(between_elements_and_calls, 1)).max() < 6 / np.sqrt(calls)


@pytest.mark.parametrize("name", sorted(INEXACT))
def test_exact_result_where_the_stored_one_is_not(name):
    case = CASES[name]
    x = case.data_sets[0][0][0].astype(np.float64)
    exact = np.fft.ifft(x[..., 0] + 1j * x[..., 1], axis=1)
    exact = np.stack([exact.real, exact.imag], -1).astype(np.float32)
    ((outputs, stored),) = run(case)
    assert not np.allclose(exact, stored[0], case.rtol, case.atol)
    Runner.assert_similar_outputs([exact], outputs, case.rtol, case.atol)


@pytest.mark.parametrize("name", sorted(CASES.keys() & REFUSALS))
def test_refusal(name):
    with pytest.raises(ingot.ModelError):
        list(run(CASES[name]))


@pytest.mark.parametrize("name", sorted(DISPUTED))
def test_disputed_case_with_a_constant_follows_onnx_runtime(name):
    model, ((inputs, _),) = copy.deepcopy(CASES[name].model), CASES[name].data_sets
    model.graph.initializer.append(
        onnx.numpy_helper.from_array(inputs[-1], model.graph.input.pop().name)
    )
    check(model, {info.name: x for info, x in zip(model.graph.input, inputs[:-1], strict=True)})


def test_refusals_are_few():
    assert len(REFUSALS) <= 0.05 * len(CASES)


def test_run_node():
    node = onnx.helper.make_node("Split", ["x"], ["a", "b"], num_outputs=2)
    outputs = backend.run_node(node, [np.arange(4)])
    assert outputs["b"].tolist() == [2, 3]
    assert backend.supports_device("CPU")
    assert not backend.supports_device("TPU")
