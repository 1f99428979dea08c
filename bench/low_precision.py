"""Time INT8 or BF16 on the CPU, in turns with ONNX Runtime and, where installed, OpenVINO.

For INT8 all three run one QDQ file, which ONNX Runtime's quantiser writes with the settings that
it runs fastest. For BF16, ONNX Runtime stays in FP32. Each MODEL.onnx needs a MODEL.inputs.npz.
"""

import argparse
import logging
import statistics
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization

import ingot
from cpu_timing import Setup, time_in_turns
from reference import Arrays, Reference, judge


class OneSample(quantization.CalibrationDataReader):
    def __init__(self, inputs: Arrays) -> None:
        self.samples = iter([dict(inputs)])

    def get_next(self) -> Arrays | None:
        return next(self.samples, None)


def inputs_of(model: Path) -> Arrays:
    return dict(np.load(model.with_suffix(".inputs.npz")))


def quantized(model: Path, folder: Path) -> Path:
    """Unsigned activations and per-channel weights; in a transformer, only around the weights."""
    result = folder / model.name
    if result.exists():
        return result
    source = onnx.load(model)
    is_transformer = any(node.op_type == "Softmax" for node in source.graph.node)
    quantization.quantize_static(
        source,
        result,
        OneSample(inputs_of(model)),
        op_types_to_quantize=["Conv", "Gemm", "MatMul"] if is_transformer else None,
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
        extra_options={"MatMulConstBOnly": True},
    )
    return result


def prepare(model: Path, precision: str, folder: Path) -> tuple[Path, Path]:
    """The model that all runtimes are given, and Ingot's engine."""
    folder.mkdir(parents=True, exist_ok=True)
    engine = folder / f"{model.stem}.{precision}.ingot"
    subject = quantized(model, folder) if precision == "int8" else model
    if not engine.exists():
        floats = "fp32" if precision == "int8" else precision
        ingot.build(subject, device="cpu", precision=floats).save(engine)
    return subject, engine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--precision", choices=["int8", "bf16"], default="int8")
    parser.add_argument("--out", type=Path, default=Path("build/low_precision"))
    parser.add_argument("--threads", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=2, help="for each runtime; 0 only builds")
    parser.add_argument("--errors", action="store_true", help="also give the distances from FP32")
    args = parser.parse_args()
    logging.disable(logging.WARNING)

    ratios: dict[str, list[float]] = {}
    for model in args.models:
        subject, engine = prepare(model, args.precision, args.out)
        cells = []
        if args.errors:
            inputs = inputs_of(model)
            want = Reference(model).run(inputs)
            for name, runner in (
                ("ingot", ingot.load(engine, device="cpu")),
                ("peer", Reference(subject)),
            ):
                error, _ = judge(runner.run(inputs), want, args.precision)
                cells.append(f"{name} error {error:.3f}")
        if args.seconds > 0:
            inputs_file = model.with_suffix(".inputs.npz")
            setup = Setup(subject, engine, inputs_file, args.threads, args.precision)
            times = time_in_turns(setup, args.seconds)
            cells += [f"{name} {ms:.2f} ms" for name, ms in times.items()]
            own = times.pop("ingot")
            for name, ms in {**times, "the faster peer": min(times.values())}.items():
                ratios.setdefault(name, []).append(ms / own)
        print(f"{model.stem}: {', '.join(cells)}", flush=True)
    for name, values in ratios.items():
        print(f"{statistics.geometric_mean(values):.2f}x {name}")


if __name__ == "__main__":
    main()
