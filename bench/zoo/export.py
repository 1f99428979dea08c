"""Write a model as ONNX, through either of PyTorch's exporters."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from zoo.catalogue import MODELS
from zoo.samples import Size
from zoo.weights import build, example_inputs

LEGACY_OPSET = 17
DYNAMO_OPSET = 18  # The lowest opset that exporter produces without conversion.


def export(
    name: str,
    path: Path,
    batch: int = 1,
    seed: int = 0,
    size: Size | None = None,
    dynamic: bool = False,
    exporter: str = "legacy",
) -> None:
    """Write the model to `path`, and its inputs beside it with the suffix .inputs.npz."""
    import onnx

    spec = MODELS[name]
    model, inputs = build(name, batch, seed, size)
    path.parent.mkdir(parents=True, exist_ok=True)
    axes = {0: "N", **dict(spec.free_axes)}

    traced = inputs
    if exporter == "legacy":
        options: dict[str, Any] = {"dynamo": False, "opset_version": LEGACY_OPSET}
        if dynamic:
            options["dynamic_axes"] = dict.fromkeys(spec.inputs, axes)
    else:
        options = {"dynamo": True, "opset_version": DYNAMO_OPSET, "external_data": False}
        # onnxscript 0.5 folds batch norm wrongly when two convolutions share an input.
        options["optimize"] = not any(isinstance(m, nn.BatchNorm2d) for m in model.modules())
        if dynamic:
            options["dynamic_shapes"] = tuple(dict(axes) for _ in inputs)
            # torch.export freezes extents of 1 and any shortcut that a model takes
            # at its native size, so trace a shape that is neither.
            *leading, last = spec.size
            unusual = (*leading, last + 224) if spec.free_axes else spec.size
            traced = example_inputs(name, 2, seed, unusual)
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            model,
            traced,
            str(path),
            input_names=list(spec.inputs),
            output_names=list(spec.outputs),
            verbose=False,
            **options,
        )
    onnx.checker.check_model(str(path))
    arrays = {key: value.numpy() for key, value in zip(spec.inputs, inputs, strict=True)}
    np.savez(path.with_suffix(".inputs.npz"), **arrays)
