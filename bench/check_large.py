"""Check a model of more than 2 GB, and tensors of more than 2^31 elements.

The large tensors are made inside each graph from small inputs, and only their first and last rows
come out, so the expected values are cheap to compute. A case needs up to 20 GB on the device.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx

import ingot
from reference import TOLERANCES, default_precision, error

ROWS, COLUMNS = 2**21 + 2**10, 2**10
Array = np.ndarray

# Each computes `result` from `big`, which is [ROWS, COLUMNS]. With it goes the same for some rows.
OPERATIONS: dict[str, tuple[str, Callable[[Array, Array], Array]]] = {
    "matmul": ("result = MatMul(big, w)", lambda x, w: x @ w),
    "softmax": (
        "result = Softmax(big)",
        lambda x, _: np.exp(x) / np.exp(x).sum(1, keepdims=True),
    ),
    "cumsum": ("result = CumSum(big, one)", lambda x, _: x.cumsum(1)),
    "argmax": ("result = ArgMax<axis=1>(big)", lambda x, _: x.argmax(1)[:, None]),
    "transpose": (
        """turned = Transpose(big)
        cut = Slice(turned, zeros, eights, zeros)
        result = Transpose(cut)""",
        lambda x, _: x[:, :8],
    ),
    "conv": (
        """pixels = Reshape(big, picture)
        planes = Transpose<perm=[0,3,1,2]>(pixels)
        part = Slice(w, zeros, eights, ones)
        filters = Transpose(part)
        centres = Reshape(filters, pointwise)
        kernel = Pad(centres, around)
        maps = Conv<pads=[1,1,1,1]>(planes, kernel)
        last = Transpose<perm=[0,2,3,1]>(maps)
        result = Reshape(last, rows)""",
        lambda x, w: x @ w[:, :8],
    ),
}
CONSTANTS = {
    "one": 1,
    "zeros": [0],
    "ones": [1],
    "eights": [8],
    "picture": [1, -1, 1024, COLUMNS],
    "pointwise": [8, COLUMNS, 1, 1],
    "around": [0, 0, 1, 1, 0, 0, 1, 1],
    "rows": [-1, 8],
}


def noise(*shape: int) -> Array:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def parse(text: str) -> onnx.ModelProto:
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 17]> {text}')


def large_tensor(name: str, device: str) -> float:
    nodes, expect = OPERATIONS[name]
    kind = "int64" if name == "argmax" else "float"
    model = parse(
        f"""g (float[{ROWS},8] a, int64[k] chosen) => ({kind}[k,n] y, float[k,{COLUMNS}] kept) {{
            big = MatMul(a, b)
            {nodes}
            y = Gather(result, chosen)
            kept = Gather(big, chosen)
        }}"""
    )
    a, b, w = noise(ROWS, 8), noise(8, COLUMNS) / 4, noise(COLUMNS, 16) / 32
    for key, value in (CONSTANTS | {"b": b, "w": w}).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), key))
    chosen = np.r_[0:64, ROWS // 2 - 600 : ROWS // 2 - 450, ROWS - 1100 : ROWS]
    engine = ingot.build(model, device=device, optimization_level=0, cache=False)
    outputs = engine.run({"a": a, "chosen": chosen})
    kept = outputs["kept"]
    return max(error(kept, a[chosen] @ b), error(outputs["y"], expect(kept, w)))


def large_input_and_output(device: str) -> float:
    model = parse(
        """g (uint8[n] x) => (uint8[n] y, int64 place) {
            y = Add(x, x)
            place = ArgMax<keepdims=0>(x)
        }"""
    )
    x = np.tile(np.arange(101, dtype=np.uint8), 2**31 // 100)
    x[-3] = 120
    outputs = ingot.build(model, device=device, optimization_level=0, cache=False).run({"x": x})
    return float(outputs["place"] != x.size - 3 or not np.array_equal(outputs["y"], x + x))


def large_model(device: str) -> float:
    """4.6 GB of weights, most of them in one table, by way of an engine file."""
    entries, width, layers = 2**19 + 2**10, 2048, 16
    steps = "\n".join(f"h{i + 1} = MatMul(h{i}, w{i})" for i in range(layers))
    model = parse(
        f"""g (int64[n] tokens) => (float[n,{width}] h{layers}) {{
            h0 = Gather(table, tokens)
            {steps}
        }}"""
    )
    table = np.resize(noise(1021, width), (entries, width))
    w = noise(width, width) / np.float32(width**0.5)
    weights = {"table": table} | {f"w{i}": np.roll(w, i, 0) for i in range(layers)}
    tokens = np.array([0, 5, entries // 2, entries - 1])
    expected = table[tokens]
    for i in range(layers):
        expected = expected @ weights[f"w{i}"]
    with tempfile.TemporaryDirectory() as folder:
        with Path(folder, "weights").open("wb") as file:
            for name, weight in weights.items():
                tensor = model.graph.initializer.add(name=name, dims=weight.shape)
                tensor.data_type = onnx.TensorProto.FLOAT
                tensor.data_location = onnx.TensorProto.EXTERNAL
                place = {"location": "weights", "offset": file.tell(), "length": weight.nbytes}
                for key, value in place.items():
                    tensor.external_data.add(key=key, value=str(value))
                file.write(weight.data)
        source, saved = Path(folder, "model.onnx"), Path(folder, "model.ingot")
        source.write_bytes(model.SerializeToString())
        ingot.build(source, device=device, optimization_level=0, cache=False).save(saved)
        outputs = ingot.load(saved, device=device).run({"tokens": tokens})
    return error(outputs[f"h{layers}"], expected)


CASES: dict[str, Callable[[str], float]] = {
    "model": large_model,
    "input_and_output": large_input_and_output,
} | {name: partial(large_tensor, name) for name in OPERATIONS}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", choices=list(CASES), help="default: all")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    passed = []
    for name in args.cases or CASES:
        found = CASES[name](args.device)
        passed.append(found <= TOLERANCES[default_precision(args.device)])
        print(f"{name:17} {args.device}  error {found:.1e}  {'ok' if passed[-1] else 'WRONG'}")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
