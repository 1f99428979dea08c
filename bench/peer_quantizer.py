"""QDQ files from ONNX Runtime's quantiser, with the settings that it runs fastest."""

from pathlib import Path

import onnx
from onnxruntime import quantization

from reference import Arrays


class OneSample(quantization.CalibrationDataReader):
    def __init__(self, inputs: Arrays) -> None:
        self.samples = iter([dict(inputs)])

    def get_next(self) -> Arrays | None:
        return next(self.samples, None)


def quantize(model: Path, inputs: Arrays, result: Path) -> None:
    """Unsigned activations and per-channel weights; in a transformer, only around the weights."""
    source = onnx.load(model)
    is_transformer = any(node.op_type == "Softmax" for node in source.graph.node)
    quantization.quantize_static(
        source,
        result,
        OneSample(inputs),
        op_types_to_quantize=["Conv", "Gemm", "MatMul"] if is_transformer else None,
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
        extra_options={"MatMulConstBOnly": True},
    )
