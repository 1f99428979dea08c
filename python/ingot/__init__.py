"""Compile ONNX models into engines for NVIDIA GPUs and CPUs, and run them."""

from ingot._native import (
    Context,
    DeviceError,
    Engine,
    Error,
    InputError,
    ModelError,
    OptionError,
    OutOfMemory,
    Overflow,
    Tensor,
    TensorInfo,
    __version__,
    devices,
    set_log_callback,
    set_log_level,
)
from ingot._opening import build, load

__all__ = [
    "Context",
    "DeviceError",
    "Engine",
    "Error",
    "InputError",
    "ModelError",
    "OptionError",
    "OutOfMemory",
    "Overflow",
    "Tensor",
    "TensorInfo",
    "__version__",
    "build",
    "devices",
    "load",
    "set_log_callback",
    "set_log_level",
]
