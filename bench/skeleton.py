"""Carry benchmark models to another machine without their weights.

`strip` turns NAME.onnx and NAME.inputs.npz into NAME.skeleton, which keeps the graph, the small
tensors, the deviation of each large weight and a coarse copy of the inputs. `fill` makes a model
of it again, with seeded random weights: as fast as the original, and with activations of the same
order, but with other outputs.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

SUFFIX = ".skeleton"
SMALL_TENSOR = 2048  # Elements.
NOISE_LENGTH = 1_048_573  # A prime, so that the rows of a weight do not repeat.
COARSE_BATCH, COARSE_EXTENT = 3, 64


def is_random_weight(array: np.ndarray) -> bool:
    """False for masks and position tables, whose structure matters and which compress well."""
    if array.dtype != np.float32 or array.ndim < 2 or array.size <= SMALL_TENSOR:
        return False
    sample = array.ravel()[: 8 * SMALL_TENSOR]
    return np.unique(sample).size > 0.9 * sample.size


def deviation(weight: np.ndarray) -> np.ndarray:
    """Per output channel for a convolution, since a folded batch norm scales each one."""
    rows = weight.reshape(len(weight) if weight.ndim == 4 else 1, -1)
    return np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64) / rows.shape[1])


def resample(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    for axis, extent in enumerate(shape):
        array = array.take(np.arange(extent) * array.shape[axis] // extent, axis)
    return array


def strip(path: Path, folder: Path) -> Path:
    model = onnx.load(path)
    arrays = {}
    for tensor in model.graph.initializer:
        weight = numpy_helper.to_array(tensor)
        if is_random_weight(weight):
            arrays[f"deviation:{tensor.name}"] = deviation(weight).astype(np.float32)
            tensor.ClearField("raw_data")
            tensor.ClearField("float_data")
    for name, value in np.load(path.with_suffix(".inputs.npz")).items():
        arrays[f"shape:{name}"] = np.array(value.shape)
        if value.dtype == np.float32:
            limits = [COARSE_BATCH] + [COARSE_EXTENT] * (value.ndim - 1)
            value = resample(value, tuple(np.minimum(value.shape, limits))).astype(np.float16)
        arrays[f"input:{name}"] = value
    arrays["model"] = np.frombuffer(model.SerializeToString(), np.uint8)
    skeleton = folder / (path.stem + SUFFIX)
    with skeleton.open("wb") as file:
        np.savez_compressed(file, allow_pickle=False, **arrays)
    return skeleton


@cache
def noise_table() -> np.ndarray:
    return np.random.default_rng(0).standard_normal(NOISE_LENGTH, np.float32)


def noise(count: int, rng: np.random.Generator) -> np.ndarray:
    """Normal noise read from a table, which is many times faster than drawing it."""
    table = noise_table()
    head = table[rng.integers(NOISE_LENGTH) :][:count]
    whole, rest = divmod(count - head.size, NOISE_LENGTH)
    return np.concatenate([head, *[table] * whole, table[:rest]])


def fill(skeleton: Path, folder: Path) -> Path:
    """Write NAME.onnx, its weights in NAME.weights, and NAME.inputs.npz."""
    arrays = dict(np.load(skeleton))
    model = onnx.load_from_string(arrays["model"].tobytes())
    path = folder / (skeleton.stem + ".onnx")
    weights_path = path.with_suffix(".weights")
    rng = np.random.default_rng(1)
    with weights_path.open("wb") as weights:
        for tensor in model.graph.initializer:
            if (scale := arrays.get(f"deviation:{tensor.name}")) is None:
                continue
            weight = noise(int(np.prod(tensor.dims)), rng).reshape(len(scale), -1)
            if len(scale) > 1 and tensor.dims[1] > 3:
                # The biases cancelled the old weights' response to the mean of their input.
                weight -= weight.mean(1, keepdims=True)
            weight *= scale[:, None]
            place = {"location": weights_path.name, "offset": weights.tell()}
            for key, value in {**place, "length": weight.nbytes}.items():
                tensor.external_data.add(key=key, value=str(value))
            tensor.data_location = onnx.TensorProto.EXTERNAL
            weights.write(weight.data)
    path.write_bytes(model.SerializeToString())

    inputs = {}
    for name in (key.removeprefix("input:") for key in arrays if key.startswith("input:")):
        array = resample(arrays[f"input:{name}"], tuple(arrays[f"shape:{name}"]))
        if array.dtype == np.float16:
            array = array.astype(np.float32)
            array += 0.1 * array.std() * noise(array.size, rng).reshape(array.shape)
        inputs[name] = array
    np.savez(path.with_suffix(".inputs.npz"), allow_pickle=False, **inputs)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=("strip", "fill"))
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, required=True, metavar="FOLDER")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    action = strip if args.action == "strip" else fill
    with ThreadPoolExecutor(4) as pool:
        for path in pool.map(lambda file: action(file, args.out), args.files):
            print(path)


if __name__ == "__main__":
    main()
