"""Compile ONNX models into engines for NVIDIA GPUs and CPUs, and run them."""

from ingot import vision
from ingot._custom_ops import GraphBuilder, register_op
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
from ingot._opening import build, load, quantize
from ingot._queue import Queue

__all__ = [
    "Context",
    "DeviceError",
    "Engine",
    "Error",
    "GraphBuilder",
    "InputError",
    "ModelError",
    "OptionError",
    "OutOfMemory",
    "Overflow",
    "Queue",
    "Tensor",
    "TensorInfo",
    "__version__",
    "build",
    "devices",
    "load",
    "quantize",
    "register_op",
    "set_log_callback",
    "set_log_level",
    "vision",
]
