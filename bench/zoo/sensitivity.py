"""How strongly a model's outputs respond to its input and to rounding."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from zoo.catalogue import MODELS
from zoo.samples import Inputs, Size
from zoo.weights import build, example_inputs


def _run(model: nn.Module, inputs: Inputs) -> list[Tensor]:
    with torch.no_grad():
        outputs = model(*inputs)
    return [outputs] if isinstance(outputs, Tensor) else list(outputs)


def _distance(value: Tensor, reference: Tensor) -> float:
    """Relative L2 distance, or for label maps the fraction of differing labels."""
    if not reference.is_floating_point():
        return (value != reference).float().mean().item()
    return ((value - reference).norm() / reference.norm()).item()


def _rounded(model: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Return a copy that rounds weights and layer inputs and outputs to `dtype`."""

    def narrow(value: Any) -> Any:
        if isinstance(value, Tensor) and value.is_floating_point():
            return value.to(dtype).float()
        return value

    model = copy.deepcopy(model).to(dtype).float()
    for layer in model.modules():
        if next(layer.children(), None) is None:
            layer.register_forward_pre_hook(lambda _, args: tuple(map(narrow, args)))
            layer.register_forward_hook(lambda _, __, output: narrow(output))
    return model


def check(name: str, seed: int = 0, size: Size | None = None) -> None:
    """Print each output's spread and its response to another input and to rounding."""
    spec = MODELS[name]
    model, inputs = build(name, 1, seed, size)
    reference = _run(model, inputs)
    variants = {
        "other-input": _run(model, example_inputs(name, 1, seed + 1, size)),
        "fp16": _run(_rounded(model, torch.float16), inputs),
        "bf16": _run(_rounded(model, torch.bfloat16), inputs),
    }
    for index, (key, value) in enumerate(zip(spec.outputs, reference, strict=True)):
        std, mean = torch.std_mean(value.float())
        distances = (f"{k} {_distance(v[index], value):.1e}" for k, v in variants.items())
        print(f"{name:22} {key:18} mean {mean:6.2f} std {std:5.2f} ", "  ".join(distances))
