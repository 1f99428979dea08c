"""Seeded weights, calibrated so that a model behaves numerically like a trained one."""

from functools import partial

import torch
from torch import Tensor, nn

from zoo.catalogue import MODELS, Spec
from zoo.samples import Inputs, Size, generator

_LINEAR_MAPS = (nn.Linear, nn.Conv2d, nn.ConvTranspose2d)


def _is_batch_norm(layer: nn.Module) -> bool:
    """Also true for the frozen variants, which do not derive from BatchNorm2d."""
    return hasattr(layer, "running_var")


def _randomise(model: nn.Module, spec: Spec, rng: torch.Generator) -> None:
    """Overwrite every weight; `_calibrate` sets the scale of the linear maps."""
    for name, layer in model.named_modules():
        gain = spec.gain(name)
        if isinstance(layer, _LINEAR_MAPS):
            layer.weight.normal_(0, layer.weight[0].numel() ** -0.5, generator=rng)
            if layer.bias is not None:
                layer.bias.normal_(0, 0.1, generator=rng)
        elif _is_batch_norm(layer):
            layer.weight.uniform_(0.6 * gain, 1.2 * gain, generator=rng)
            layer.bias.normal_(spec.norm_bias if gain == 1 else 0, 0.2 * gain, generator=rng)
        elif isinstance(layer, (nn.LayerNorm, nn.GroupNorm)):
            layer.weight.uniform_(0.7, 1.3, generator=rng)
            layer.bias.normal_(0, 0.1, generator=rng)
        else:
            for key, parameter in layer.named_parameters(recurse=False):
                if key in ("lambda1", "layer_scale"):  # Layer scale of a residual branch.
                    parameter.uniform_(0.1, 0.5, generator=rng)
                else:  # Embedding tables and class tokens.
                    parameter.normal_(0, 0.5 * gain, generator=rng)


def _calibrate(model: nn.Module, spec: Spec, inputs: Inputs) -> None:
    """Fit each layer to the activations that reach it, in one forward pass."""

    def fit_batch_norm(layer: nn.Module, args: Inputs) -> None:
        variance, mean = torch.var_mean(args[0], (0, 2, 3))
        variance += ((1 - spec.centring) * mean).square()
        layer.running_mean.copy_(spec.centring * mean)
        layer.running_var.copy_(0.8 * variance + 0.2 * variance.mean())

    def fit_linear_map(gain: float, layer: nn.Module, _: Inputs, output: Tensor) -> Tensor:
        axis = -1 if isinstance(layer, nn.Linear) else 1
        y = output.movedim(axis, -1)
        if layer.bias is not None:
            y = y - layer.bias
            shift = spec.centring * y.flatten(0, -2).mean(0)
            y = y - shift
        spread = y.square().mean().sqrt()
        scale = gain / spread if spread > 1e-3 else gain  # DETR's decoder starts from zeros.
        layer.weight *= scale
        y = y * scale
        if layer.bias is not None:
            y = y + gain * layer.bias
            layer.bias.mul_(gain).sub_(scale * shift)
        return y.movedim(-1, axis)

    hooks = []
    for name, layer in model.named_modules():
        if _is_batch_norm(layer):
            hooks.append(layer.register_forward_pre_hook(fit_batch_norm))
        elif isinstance(layer, _LINEAR_MAPS):
            hooks.append(layer.register_forward_hook(partial(fit_linear_map, spec.gain(name))))
    model(*inputs)
    for hook in hooks:
        hook.remove()


def example_inputs(name: str, batch: int = 1, seed: int = 0, size: Size | None = None) -> Inputs:
    """Return seeded inputs for a model, different from those it was calibrated on."""
    spec = MODELS[name]
    return spec.sample(batch, size or spec.size, generator(2 * seed + 1))


def build(
    name: str, batch: int = 1, seed: int = 0, size: Size | None = None
) -> tuple[nn.Module, Inputs]:
    """Return a calibrated model in evaluation mode and a tuple of example inputs."""
    spec = MODELS[name]
    rng = generator(2 * seed)
    model = spec.construct().eval()
    with torch.no_grad():
        _randomise(model, spec, rng)
        _calibrate(model, spec, spec.sample(*spec.calibration, rng))
        if spec.finish:
            spec.finish(model)
    return model, example_inputs(name, batch, seed, size)
