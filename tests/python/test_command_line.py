"""`ingot build`, `run`, `verify`, `bench`, `inspect` and `devices`, and config files."""

import json

import numpy as np
import pytest
from runtime_models import assert_right, noise, parse, perceptron, save

import ingot

MODEL = perceptron()
DTYPES = {"bool": "bool", "int8": "int8", "uint16": "uint16", "int64": "int64"}
DTYPES |= {"float16": "float16", "float": "float32", "double": "float64"}


@pytest.fixture(autouse=True)
def files(tmp_path):
    save(MODEL, tmp_path / "net.onnx")
    np.save(tmp_path / "x.npy", noise(3, 64))


def read(path):
    with np.load(path) as archive:
        return dict(archive)


def test_build_run_and_verify(command_line, tmp_path):
    assert command_line("build", "net.onnx").stdout == ""
    for source in ("x.npy", "x=x.npy"):
        command_line("run", "net.ingot", "--input", source, "--output", "y.npz")
        assert_right(read(tmp_path / "y.npz"), MODEL, {"x": noise(3, 64)})
    report = command_line.json("verify", "net.ingot", "--against", "net.onnx", "--per-layer")
    assert report["passed"]
    assert [layer["name"] for layer in report["layers"]] == ["hidden", "active", "y"]
    save(perceptron(seed=1), tmp_path / "other.onnx")
    result = command_line("verify", "net.ingot", "--against", "other.onnx", "--per-layer", status=1)
    assert (
        "the first layer that diverges is hidden_node" in result.stdout and "'y'" in result.stderr
    )


def test_a_failed_verify_of_8_bits_asks_for_real_inputs(command_line, tmp_path):
    np.savez(tmp_path / "small.npz", x=noise(4, 64, scale=0.01))
    command_line("build", "net.onnx", "--precision", "int8", "--calibration", "small.npz")
    line = ("verify", "net.ingot", "--against", "net.onnx")
    command_line(*line)  # Generated inputs are brought into the calibrated range.
    result = command_line(*line, "--tolerance", "1e-4", status=1)
    assert "give real ones with --input" in result.stderr


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_arrays_as_numpy_saves_them(command_line, tmp_path, write):
    inputs = ", ".join(f"{name}[2, 3] {name}_in" for name in DTYPES)
    nodes = " ".join(f"{name}_out = Identity({name}_in)" for name in [*DTYPES, "scalar"])
    text = f"({inputs}, float scalar_in) => ({inputs.replace('_in', '_out')}, float scalar_out)"
    save(parse(f"{text} {{ {nodes} }}"), tmp_path / "copy.onnx")
    arrays = {name: np.arange(6).reshape(2, 3).astype(dtype) for name, dtype in DTYPES.items()}
    arrays["scalar"] = np.array(2.5, np.float32)
    stored = arrays | {
        "float": np.asfortranarray(arrays["float"]),
        "int64": arrays["int64"].astype(">i8"),
    }
    write(tmp_path / "in.npz", **{f"{name}_in": array for name, array in stored.items()})
    command_line("run", "copy.onnx", "--input", "in.npz", "--output", "out.npz")
    outputs = read(tmp_path / "out.npz")
    for name, array in arrays.items():
        np.testing.assert_array_equal(outputs[f"{name}_out"], array, strict=True)


@pytest.mark.parametrize("name", ["x.npy", "x.npz"])
def test_damaged_input_files_are_named(command_line, tmp_path, name):
    np.savez(tmp_path / "x.npz", x=noise(3, 64))
    content = (tmp_path / name).read_bytes()
    for spoilt in (b"", content[:40], content[:-30], content.replace(b"(3, 64)", b"(9, 64)")):
        (tmp_path / name).write_bytes(spoilt)
        assert name in command_line("run", "net.onnx", "-i", name, "-o", "y.npz", status=1).stderr
    assert not (tmp_path / "y.npz").exists()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("build net.onnx -o net.onnx", "would replace an input"),
        ("build net.onnx -o other.onnx", "is named as an ONNX model"),
        ("run net.onnx -i x.npy -o ./x.npy", "would replace an input"),
        ("bench net.ingot --precision fp32", "--precision is a build option"),
        ("build net.onnx --shape x=1xAx3", "--shape: 'A' is not a whole number"),
        ("build net.onnx --device gpu", "none of auto, cpu"),
        ("bench net.onnx --iterations 0", "--iterations"),
        ("biuld net.onnx", "no command 'biuld'"),
    ],
)
def test_wrong_usage(command_line, line, words):
    assert words in command_line(*line.split(), status=2).stderr


def test_absent_gpu(command_line):
    assert command_line("build", "net.onnx", "--device", "cuda:99", status=1).stderr
    assert command_line("devices").stdout.startswith("cpu")
    assert command_line("--version").stdout.startswith(f"ingot {ingot.__version__}\n")


def test_bench(command_line, tmp_path, device):
    command_line("build", "net.onnx")
    line = ("bench", "net.ingot", "--iterations", 3)
    report = command_line.json(*line, "--shape", "x=5x64", "--trace", "trace.json")
    assert report["device"].startswith(device) and report["shapes"] == {"x": [5, 64]}
    assert report["p99_ms"] >= report["median_ms"] > 0 and report["throughput_per_s"] > 0
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(event["args"]["flops"] for event in events) == report["flops"]
    table = command_line(*line, "--input", "x.npy", "--per-layer").stdout
    assert "hidden_node" in table and "x [3, 64]" in table


def test_names_stay_text(command_line, tmp_path):
    model, name = perceptron(), '"}]\\ {0} %s \x1b[2J 猫'
    model.graph.node[0].name = model.graph.node[2].output[0] = model.graph.output[0].name = name
    save(model, tmp_path / "odd.onnx")
    report = command_line.json("inspect", "odd.onnx", "--per-layer")
    assert report["outputs"][0]["name"] == name
    assert any(name in layer["nodes"] for layer in report["layers"])
    assert "\x1b" not in command_line("inspect", "odd.onnx", "--per-layer").stdout
    command_line("run", "odd.onnx", "-i", "x.npy", "-o", "y.npz")
    assert list(read(tmp_path / "y.npz")) == [name]


def test_inspect_a_model_that_cannot_be_built(command_line, tmp_path):
    save(parse("(float[n] x) => (float[n] y) { y = my.Unheard(x) }"), tmp_path / "odd.onnx")
    outputs = command_line.json("inspect", "odd.onnx")["outputs"]
    assert outputs == [{"name": "y", "dtype": "float32", "shape": ["n"]}]


CONFIG = """\
[defaults]
precision = "fp32"
tolerance = 0.25
layer_precision = { Softmax = "fp32" }
shape = { x = [2, 64] }

[models.net]
profile = { x = [[1, 64], [6, 64], [8, 64]] }
calibration = "samples"
"""


@pytest.mark.parametrize(("newline", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig")])
def test_config_file(command_line, tmp_path, newline, encoding):
    (tmp_path / "etc" / "samples").mkdir(parents=True)
    np.save(tmp_path / "etc" / "samples" / "0.npy", noise(1, 64))
    (tmp_path / "etc" / "i.toml").write_text(CONFIG, encoding, newline=newline)
    save(MODEL, tmp_path / "unlisted.onnx")

    def inspect(*line):
        return command_line.json("inspect", *line, "--per-layer", "--config", "etc/i.toml")

    assert inspect("unlisted.onnx")["inputs"][0]["shape"] == [2, 64]
    said = command_line("build", "unlisted.onnx", "--config", "etc/i.toml").stderr
    assert said.count("no table for the model 'unlisted', so only [defaults] apply\n") == 1
    report = inspect("net.onnx")
    assert (report["inputs"][0]["shape"], report["shapes"]) == (["batch", 64], {"x": [6, 64]})
    assert report["tolerance"] == 0.25
    report = inspect("net.onnx", "--shape", "x=1x64", "--tolerance", 0.5)
    assert (report["inputs"][0]["shape"], report["tolerance"]) == ([1, 64], 0.5)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (
            "[models.other]\nprecison = 'fp16'",
            "line 2: there is no option 'precison'; did you mean",
        ),
        ("[defaults]\n\nprecision = 16", "line 3: --precision: '16'"),
        ("[defaults]\nchannels = 'BGR'", "line 2: channels is 'BGR'"),
        ("precision = 'fp16'", "line 1: 'precision' is unknown"),
        ("[defaults\n", "i.toml, line 1"),
        ("[models.nett]", "no table for the model 'net'; did you mean 'nett'"),
        ("[models.net]\nlayer_precision = { Softmax = 'fp32' }", "'Softmax' matches no"),
    ],
)
def test_wrong_config(command_line, tmp_path, config, words):
    (tmp_path / "i.toml").write_text(config)
    line = ("build", "net.onnx", "--config", "i.toml", "--model-name", "net")
    assert words in command_line(*line, status=2).stderr
