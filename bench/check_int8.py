"""Judge INT8 engines of trained models against FP32, and beside ONNX Runtime's static INT8.

Takes what export_trained.py wrote. A photo's name is its class index. The answers of FP32 and of
ONNX Runtime are kept in a folder, so that only a first run computes them.
"""

import argparse
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization
from PIL import Image, ImageOps

import ingot
from reference import Arrays

Runner = Callable[[Arrays], Arrays]

INPUT = "pixel_values"
IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225), "resize": "crop"}
PICTURES: dict[str, dict[str, Any]] = {
    "resnet18": IMAGENET,
    "resnet50": IMAGENET,
    "vit_base": {"mean": (0.5, 0.5, 0.5), "std": (0.5, 0.5, 0.5), "resize": "crop"},
    "detr_resnet50": IMAGENET | {"resize": "stretch"},
}
# Its entropy method has too few bins to clip anything.
PEER_METHODS = ("MinMax", "Percentile")
CONFIDENT, LEAST_IOU = 0.7, 0.8


class Subject:
    """A model, the way that it takes photos, and the answers that are known for it."""

    def __init__(self, model: Path, args: argparse.Namespace) -> None:
        self.model, self.args, self.pictures = model, args, PICTURES[model.stem]
        self.is_detector = model.stem.startswith("detr")
        self.calibration = sorted(args.calibration.glob("*.jpg"))[: args.frames or None]
        photos = sorted(args.evaluation.glob("*.jpg"))
        self.photos = photos[:: max(len(photos) // (args.count or len(photos)), 1)]
        self.folder = args.keep / model.stem
        self.folder.mkdir(parents=True, exist_ok=True)

    def read(self, photo: Path) -> Arrays:
        size = (800, 800) if self.is_detector else (224, 224)
        with Image.open(photo) as stored:
            picture = ImageOps.exif_transpose(stored).convert("RGB")
        fit = ImageOps.fit if self.pictures["resize"] == "crop" else Image.Image.resize
        pixels = np.asarray(fit(picture, size, Image.Resampling.BILINEAR)) / 255
        pixels = (pixels - self.pictures["mean"]) / self.pictures["std"]
        return {INPUT: np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], np.float32)}

    def answers(
        self, name: str, make: Callable[[], Runner], photos: Sequence[Path] = ()
    ) -> Iterator[Arrays]:
        runner = cache(make)
        for photo in photos or self.photos:
            kept = self.folder / f"{name}.{photo.stem}.npz"
            if not kept.exists():
                np.savez(kept, allow_pickle=False, **runner()(self.read(photo)))
            with np.load(kept) as arrays:
                yield dict(arrays)

    def session(self, model: Path) -> Runner:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self.args.threads
        options.log_severity_level = 3
        # Without VNNI, its quicker kernels saturate.
        options.add_session_config_entry("session.x64quantprecision", "1")
        session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        names = [output.name for output in session.get_outputs()]
        return lambda inputs: dict(zip(names, session.run(names, inputs), strict=True))

    def peer(self, method: str) -> Runner:
        path = self.folder / f"{method}-{len(self.calibration)}.onnx"
        if not path.exists():
            # In pieces, since it keeps every tensor of every sample.
            extra: dict[str, Any] = {"CalibStridedMinMax": 4}
            placement: dict[str, Any] = {}
            graph = onnx.load(self.model).graph
            if any(node.op_type == "Softmax" for node in graph.node):
                # A transformer does best with only what meets a weight rounded.
                weights = {weight.name for weight in graph.initializer}
                extra["OpTypesToExcludeOutputQuantization"] = ["MatMul", "Gemm"]
                placement["op_types_to_quantize"] = ["MatMul", "Gemm"]
                placement["nodes_to_exclude"] = [
                    node.name for node in graph.node if weights.isdisjoint(node.input)
                ]
            quantization.quantize_static(
                self.model,
                path,
                Reader(self),
                per_channel=True,
                activation_type=quantization.QuantType.QUInt8,
                calibrate_method=quantization.CalibrationMethod[method],
                extra_options=extra,
                **placement,
            )
        return self.session(path)

    def build(self) -> ingot.Engine:
        return ingot.build(
            self.model,
            precision="int8",
            calibration=self.args.calibration,
            calibration_frames=len(self.calibration),
            threads=self.args.threads,
            layer_precision=dict.fromkeys(self.args.wide, "fp16"),
            **self.pictures,
            **dict(option.split("=", 1) for option in self.args.option),
        )


class Reader(quantization.CalibrationDataReader):
    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.set_range(0, len(self))

    def __len__(self) -> int:
        return len(self.subject.calibration)

    def set_range(self, start_index: int, end_index: int) -> None:
        self.left = map(self.subject.read, self.subject.calibration[start_index:end_index])

    def get_next(self) -> Arrays | None:
        return next(self.left, None)


def best_class(answer: Arrays) -> int:
    return int(answer["logits"].argmax())


def detections(answer: Arrays) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each query's class, its probability and its corners. The last class means no object."""
    weights = np.exp(answer["logits"][0] - answer["logits"][0].max(1, keepdims=True))
    chances = (weights / weights.sum(1, keepdims=True))[:, :-1]
    centres, sizes = np.split(answer["pred_boxes"][0], 2, axis=1)
    return chances.argmax(1), chances.max(1), np.hstack([centres - sizes / 2, centres + sizes / 2])


def overlaps(box: np.ndarray, others: np.ndarray) -> np.ndarray:
    common = (np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])).clip(0)
    areas = (box[2:] - box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(1)
    return common.prod(1) / (areas - common.prod(1))


def judge_detector(ours: Sequence[Arrays], exact: Sequence[Arrays]) -> bool:
    kept = []
    for got, want in zip(ours, exact, strict=True):
        classes, scores, boxes = detections(got)
        is_free = scores >= 0.5
        for kind, score, box in zip(*detections(want), strict=True):
            if score >= CONFIDENT:
                fits = overlaps(box, boxes) * (is_free & (classes == kind))
                kept.append(fits.max() >= LEAST_IOU)
                is_free[fits.argmax()] &= not kept[-1]  # One box stands for one.
    print(f"  Ingot keeps {sum(kept)} of FP32's {len(kept)} confident boxes ({np.mean(kept):.1%})")
    return bool(np.mean(kept) >= 0.95)


def judge_classifier(subject: Subject, ours: Sequence[Arrays], exact: Sequence[Arrays]) -> bool:
    # The closest calls come first, since that is where a peer falls behind.
    order = np.argsort([np.ptp(np.sort(answer["logits"][0])[-2:]) for answer in exact])
    photos = [subject.photos[i] for i in order]
    ours, exact = [ours[i] for i in order], [exact[i] for i in order]
    truths = np.array([int(photo.stem) for photo in photos])
    wanted = np.array([best_class(answer) for answer in exact])

    def report(name: str, answers: Sequence[Arrays]) -> tuple[int, int]:
        classes = np.array([best_class(answer) for answer in answers])
        right, differing = (
            (classes == truths[: len(classes)]).sum(),
            classes != wanted[: len(classes)],
        )
        errors = [
            np.linalg.norm(got["logits"] - want["logits"]) / np.linalg.norm(want["logits"])
            for got, want in zip(answers, exact, strict=False)
        ]
        line = f"  {name:24} right {right}  differs from FP32 {differing.sum()}  of {len(classes)}"
        print(f"{line}  mean error {np.mean(errors):.3f}", flush=True)
        return int(right), int(differing.sum())

    right_in_fp32, _ = report("FP32", exact)
    right, differing = report("Ingot", ours)
    passed = right >= right_in_fp32 - len(truths) / 100
    for method in subject.args.peer:
        answers: list[Arrays] = []
        misses = 0
        name = f"{method}-{len(subject.calibration)}"
        for answer in subject.answers(name, partial(subject.peer, method), photos):
            misses += best_class(answer) != wanted[len(answers)]
            answers.append(answer)
            if subject.args.stop_early and misses > differing:
                break
        passed &= differing <= report(f"ONNX Runtime {method}", answers)[1]
    return passed


def check(subject: Subject) -> bool:
    exact = list(subject.answers("fp32", lambda: subject.session(subject.model)))
    engine = subject.build()
    facts = engine.inspect()
    print(
        f"{subject.model.stem}: {facts['share_in_8_bits']:.1%} of the arithmetic in 8 bits,",
        f"{len(facts['widened_layers'])} layers widened, error {facts['error']:.3f},",
        f"file {len(engine.serialize()) / subject.model.stat().st_size:.2f} of FP32's",
        flush=True,
    )
    ours = [engine.run(subject.read(photo)) for photo in subject.photos]
    if subject.is_detector:
        return judge_detector(ours, exact)
    return judge_classifier(subject, ours, exact)


def parse_arguments(line: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL.onnx")
    parser.add_argument("--calibration", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--evaluation", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--keep", type=Path, default=Path("build/int8"), metavar="FOLDER")
    parser.add_argument("--frames", type=int, default=0, help="photos to calibrate on")
    parser.add_argument("--count", type=int, default=0, help="photos to judge on, evenly spread")
    parser.add_argument("--threads", type=int, default=0)
    parser.add_argument("--peer", nargs="*", choices=PEER_METHODS, default=PEER_METHODS)
    parser.add_argument("--wide", nargs="+", default=[], metavar="SELECTOR", help="pin to fp16")
    parser.add_argument("--stop-early", action="store_true", help="once a peer is behind")
    parser.add_argument(
        "--option", action="append", default=[], metavar="NAME=VALUE", help="of Ingot's build"
    )
    return parser.parse_args(line)


def main() -> int:
    args = parse_arguments()
    logging.disable(logging.WARNING)
    passed = [check(Subject(model, args)) for model in args.models]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
