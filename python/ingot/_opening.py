"""`build`, `load` and `quantize`, which pass their keywords on as the command line's text."""

import os
from collections.abc import Iterable, Mapping
from numbers import Number
from typing import Any

from ingot import _native

type Source = str | os.PathLike[str] | bytes | bytearray | memoryview


def build(model: Source | Any, *, cache: bool = False, **options: Any) -> _native.Engine:
    """Compile an ONNX model: a path, its bytes or an `onnx.ModelProto`. Or a `torch.nn.Module`,
    which needs `example_inputs`, and takes `dynamic_shapes` as `torch.onnx.export` does.

    The options are those of `ingot build`, with `_` for `-`. Those with names are dictionaries.
    With `cache`, the finished engine is looked for in the cache folder, and kept there.
    """
    if hasattr(model, "named_parameters"):
        from ingot._pytorch import build_module

        return build_module(model, lambda path, **rest: build(path, cache=cache, **rest), **options)
    if hasattr(model, "SerializeToString"):
        model = model.SerializeToString()
    if isinstance(model, bytes | bytearray | memoryview):
        return _native.build_bytes(bytes(model), _settings(options), cache)
    return _native.build_file(os.fspath(model), _settings(options), cache)


def load(engine: Source, device: str = "auto", **options: Any) -> _native.Engine:
    """Open a saved engine, on any device.

    Also takes `threads`, `zero_copy`, `debug_sync` and `recompile`.
    """
    settings = _settings({"device": device, **options})
    if isinstance(engine, bytes | bytearray | memoryview):
        return _native.load_bytes(bytes(engine), settings)
    return _native.load_file(os.fspath(engine), settings)


def quantize(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    symmetric: bool = False,
    power_of_two: bool = False,
    tensorrt_cache: str | os.PathLike[str] | None = None,
    **options: Any,
) -> dict[str, Any]:
    """As `ingot quantize`. Gives `quantized_layers`, `widened_layers` and `error`."""
    settings = _settings(options)
    return _native.quantize(model, output, settings, symmetric, power_of_two, tensorrt_cache)


def _settings(options: Mapping[str, Any]) -> list[tuple[str, str]]:
    settings = []
    for name, value in options.items():
        if value is None:
            continue
        if isinstance(value, os.PathLike):
            settings.append((name, os.fspath(value)))
        elif _native.takes_path(name) and not isinstance(value, str):
            raise _native.OptionError(
                f"{name} takes a path, not {type(value).__name__}; save the data to a file"
            )
        elif isinstance(value, Mapping):
            settings += [(name, f"{key}={_text(name, part)}") for key, part in value.items()]
        else:
            settings.append((name, _text(name, value)))
    return settings


def _text(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str) or not isinstance(value, Iterable):
        return str(value)
    parts = list(value)
    lists_shapes = name == "profile" and not all(isinstance(part, Number) for part in parts)
    return (":" if lists_shapes else ",").join(_text(name, part) for part in parts)
