"""Export a PyTorch module, build it, and check the engine against the module itself."""

import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from ingot._native import Engine, Error, ModelError, OptionError

# PyTorch's own float32 on a GPU may use TF32, so a finer check would blame the wrong side.
LEAST_TOLERANCE = 2e-3


def build_module(
    module: torch.nn.Module,
    build: Callable[..., Engine],
    *,
    example_inputs: Any = None,
    dynamic_shapes: Any = None,
    **options: Any,
) -> Engine:
    """`example_inputs` is a tensor, a tuple of arguments, or a dictionary of keyword arguments."""
    if example_inputs is None:
        raise OptionError("a PyTorch module needs example_inputs")
    example = _as_arguments(example_inputs)
    with _evaluating(module), tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / f"{type(module).__name__}.onnx"
        program = torch.onnx.export(
            module, example[0], kwargs=example[1], dynamic_shapes=dynamic_shapes, verbose=False
        )
        program.save(path, external_data=True)
        if "calibration" not in options:
            names = [value.name for value in program.model.graph.inputs]
            options["calibration"] = _save_sample(Path(folder) / "sample", names, example)
        engine = build(path, **options)
        tolerance = max(engine.inspect()["tolerance"], LEAST_TOLERANCE)
        if fault := _difference(engine, example, _call(module, example), tolerance):
            raise ModelError(f"the export does not compute what the module does: {fault}")
        _check_free_axes(engine, module, example, tolerance)
    return engine


def _as_arguments(example: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(example, Mapping):
        return (), dict(example)
    return tuple(example) if isinstance(example, tuple | list) else (example,), {}


@contextmanager
def _evaluating(module: torch.nn.Module) -> Iterator[None]:
    modes = [(part, part.training) for part in module.modules()]
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for part, training in modes:
            part.training = training


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _arrays(tree: Any) -> list[Any]:
    return [tensor.numpy(force=True) for tensor in _tensors(tree)]


def _save_sample(folder: Path, names: list[str], example: Any) -> Path:
    folder.mkdir()
    np.savez(folder / "0.npz", **dict(zip(names, _arrays(example), strict=True)))
    return folder


def _call(module: torch.nn.Module, arguments: Any) -> list[Any]:
    args, kwargs = pytree.tree_map_only(torch.Tensor, torch.clone, arguments)
    return _arrays(module(*args, **kwargs))


def _difference(engine: Engine, arguments: Any, expected: list[Any], tolerance: float) -> str:
    """How the engine's outputs differ from the expected ones, or nothing."""
    outputs = engine.run(_arrays(arguments))
    if len(outputs) != len(expected):
        return f"it has {len(outputs)} outputs, and the module {len(expected)}"
    for (name, got), want in zip(outputs.items(), expected, strict=True):
        if got.shape != want.shape:
            return f"'{name}' has the shape {got.shape}, and the module's {want.shape}"
        same = (got == want) | ((got != got) & (want != want))
        if want.dtype.kind == "f":
            gaps = got[~same].astype(np.float64) - want[~same]
            scale = np.linalg.norm(want[np.isfinite(want)].astype(np.float64))
            error = float(np.linalg.norm(gaps) / (scale or 1))
        else:
            error = np.count_nonzero(~same) / max(same.size, 1)
        if not error <= tolerance:
            return f"'{name}' is off by {error:.2g}"
    return ""


def _check_free_axes(
    engine: Engine, module: torch.nn.Module, example: Any, tolerance: float
) -> None:
    """Tracing often freezes a size, so each free axis is tried at twice its extent."""
    shapes = [info.shape or () for info in engine.inputs]
    for axis in sorted({axis for shape in shapes for axis in shape if isinstance(axis, str)}):
        doubled = _doubled(example, [[2 if a == axis else 1 for a in shape] for shape in shapes])
        try:
            expected = _call(module, doubled)
        except Exception:
            continue  # The module does not take that size either.
        try:
            fault = _difference(engine, doubled, expected, tolerance)
        except Error as error:
            fault = str(error)
        if fault:
            message = f"the export has frozen the free axis '{axis}': at twice its extent, {fault}"
            warnings.warn(message, stacklevel=4)


def _doubled(example: Any, repeats: list[list[int]]) -> Any:
    remaining = iter(repeats)
    return pytree.tree_map_only(torch.Tensor, lambda x: x.repeat(next(remaining)), example)
