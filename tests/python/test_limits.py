"""The limits that docs/engine-format.md states, and models whose names look like code."""

import zipfile

import numpy as np
import pytest
from onnx import helper
from runtime_models import noise, parse, perceptron, save

import ingot


def calling_functions(depth, calls):
    """Each function calls the next one `calls` times."""
    model = parse("(float[2] x) => (float[2] y) { y = my.f0(x) }")
    for level in range(depth):
        op_type, domain = (f"f{level + 1}", "my") if level + 1 < depth else ("Neg", "")
        nodes = [
            helper.make_node(op_type, [f"v{i}"], [f"v{i + 1}"], domain=domain) for i in range(calls)
        ]
        model.functions.append(
            helper.make_function(
                "my", f"f{level}", ["v0"], [f"v{calls}"], nodes, model.opset_import
            )
        )
    return model


def negation(shape):
    return parse(f"(float{shape} x) => (float{shape} y) {{ y = Neg(x) }}")


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (calling_functions(20, 10), "1000000"),
        (calling_functions(70, 1), "64"),
        (negation([1] * 17), "16"),
        (negation([2**20, 2**20]), "1 TiB"),
    ],
    ids=["nodes", "nesting", "axes", "bytes"],
)
def test_a_model_beyond_a_limit(model, words):
    with pytest.raises(ingot.Error, match=words):
        ingot.build(model, device="cpu")


def test_a_long_chain_needs_little_stack(command_line, tmp_path):
    length = 20_000
    body = "\n".join(f"v{i + 1} = Sin(v{i})" for i in range(length))
    save(parse(f"(float[2] v0) => (float[2] v{length}) {{ {body} }}"), tmp_path / "chain.onnx")
    command_line("build", "chain.onnx", "--device", "cpu", prelude="ulimit -s 512")


def test_an_archive_that_unpacks_to_too_much(command_line, tmp_path):
    save(perceptron(), tmp_path / "model.onnx")
    zeros = np.zeros((20_000, 64), np.float32)
    np.savez_compressed(tmp_path / "fair.npz", x=zeros)
    command_line("run", "model.onnx", "-i", "fair.npz", "-o", "out.npz")
    with (
        zipfile.ZipFile(tmp_path / "bomb.npz", "w", zipfile.ZIP_BZIP2) as archive,
        archive.open("x.npy", "w") as member,
    ):
        np.save(member, zeros)
    refusal = command_line("run", "model.onnx", "-i", "bomb.npz", "-o", "out.npz", status=1)
    assert "bomb.npz" in refusal.stderr and "unpacks to more" in refusal.stderr


def test_names_never_become_gpu_code():
    text = '*/\n#error injected\n"'
    model = parse("(float[n, 8] x) => (float[n, 8] y) { y = Add(x, w) }", w=noise(8))
    graph = model.graph
    graph.name = graph.node[0].name = text
    for value in (graph.input[0], graph.output[0], graph.initializer[0]):
        value.name += text
    for names in (graph.node[0].input, graph.node[0].output):
        names[:] = [name + text for name in names]
    for value in (graph.input[0], graph.output[0]):
        value.type.tensor_type.shape.dim[0].dim_param = text
    profile = {graph.input[0].name: ((2, 8),) * 3}
    content = ingot.build(model, target="sm_90", profile=profile, model_name=text).serialize()
    assert b"\x7fELF" in content and ingot.load(content, "cpu").name == text
