"""ONNX Runtime's answers, and the distance from them."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnxruntime

Arrays = Mapping[str, np.ndarray]

LABEL_TOLERANCE = 0.01
TOLERANCES = {"fp32": 1e-4, "tf32": 1e-2, "fp16": 1e-2, "bf16": 5e-2, "int8": 0.1, "fp8": 0.1}
EIGHT_BITS = ("int8", "fp8")


def default_precision(device: str) -> str:
    return "fp32" if device == "cpu" else "fp16"


class Reference:
    """One model in ONNX Runtime, in FP32 on the CPU."""

    def __init__(self, model: Path | bytes, threads: int = 0) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 3
        self.session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])

    def run(self, inputs: Arrays) -> dict[str, np.ndarray]:
        names = [output.name for output in self.session.get_outputs()]
        return dict(zip(names, self.session.run(names, inputs), strict=True))


def error(got: np.ndarray, want: np.ndarray) -> float:
    """Relative L2 distance, or for labels the share that differ; infinite if not comparable."""
    if got.shape != want.shape or got.dtype != want.dtype or not np.isfinite(got).all():
        return float("inf")
    if want.dtype.kind != "f":
        return float(np.mean(got != want))
    wide = want.astype(np.float64)
    return float(np.linalg.norm(got - wide) / np.linalg.norm(wide))


def judge(got: Arrays, want: Arrays, precision: str) -> tuple[float, bool]:
    """The largest error of any output, and whether all are within their tolerance."""
    errors = {name: error(got[name], array) for name, array in want.items()}
    labels = TOLERANCES[precision] if precision in EIGHT_BITS else LABEL_TOLERANCE
    within = all(
        errors[name] <= (TOLERANCES[precision] if array.dtype.kind == "f" else labels)
        for name, array in want.items()
    )
    return max(errors.values()), within
