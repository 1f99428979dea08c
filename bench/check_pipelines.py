"""Compare the answers of a picture command with those of the transformers pipeline, on the CPU.

CHECKPOINT is a name on the Hugging Face hub, or a folder. Ingot takes its preprocessing and labels
from the checkpoint's own files. Needs PyTorch and transformers, and `ingot` on the path.
"""

import argparse
import json
import subprocess
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers.utils import cached_file

from zoo.architectures import Select
from zoo.export import LEGACY_OPSET

PIPELINES = {
    "classify": "image-classification",
    "detect": "object-detection",
    "segment": "image-segmentation",
    "depth": "depth-estimation",
}
THRESHOLD = 0.5


def export(net: torch.nn.Module, task: str, path: Path) -> None:
    outputs = ["logits", "pred_boxes"] if task == "detect" else ["logits"]
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            Select(net, *outputs).eval(),
            (torch.zeros(1, 3, 224, 256),),
            path,
            input_names=["pixel_values"],
            output_names=outputs,
            dynamic_axes={"pixel_values": {2: "height", 3: "width"}},
            dynamo=False,
            opset_version=LEGACY_OPSET,
        )


def compare_lists(ours: list[dict[str, Any]], theirs: list[dict[str, Any]]) -> dict[str, float]:
    def numbers(results: list[dict[str, Any]]) -> np.ndarray:
        boxes = [result.get("box", [0]) for result in results]
        rows = [
            [result["score"], *(box.values() if isinstance(box, dict) else map(int, box))]
            for result, box in zip(results, boxes, strict=True)
        ]
        return np.array(rows)

    theirs = sorted(theirs, key=lambda result: -result["score"])
    same = [result["label"] for result in ours] == [result["label"] for result in theirs]
    figures = {"share with other labels or order": float(not same)}
    if same and ours:
        gaps = np.abs(numbers(ours) - numbers(theirs).clip(0))
        figures["score gap"] = gaps[:, 0].max()
        if "box" in ours[0]:
            figures["box gap in pixels"] = gaps[:, 1:].max()
    return figures


def compare(task: str, pipeline: Any, entry: dict[str, Any]) -> dict[str, float]:
    theirs = pipeline(entry["image"], **({"threshold": THRESHOLD} if task == "detect" else {}))
    if "results" in entry:
        return compare_lists(entry["results"], theirs)
    ours = np.load(entry["output"])
    if task == "depth":
        want = theirs["predicted_depth"].numpy()
        return {"relative L2 error": float(np.linalg.norm(ours - want) / np.linalg.norm(want))}
    names = pipeline.model.config.id2label
    labels = np.array([names[index] for index in range(len(names))])[ours]
    equal = sum(np.sum(labels[np.asarray(part["mask"]) > 0] == part["label"]) for part in theirs)
    return {"share of other pixels": 1 - equal / ours.size}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=list(PIPELINES))
    parser.add_argument("checkpoint", metavar="CHECKPOINT")
    parser.add_argument("photos", nargs="+", metavar="PHOTO")
    parser.add_argument("--onnx", type=Path, help="its export; depth needs the example's")
    args = parser.parse_args()
    if args.task == "depth" and not args.onnx:
        parser.error("depth needs --onnx, from examples/depth_anything/export.py")
    # The Pillow processors are those that the models were trained with.
    processor = transformers.AutoImageProcessor.from_pretrained(args.checkpoint, backend="pil")
    pipeline = transformers.pipeline(
        PIPELINES[args.task], args.checkpoint, image_processor=processor, device="cpu"
    )
    with tempfile.TemporaryDirectory() as folder:
        model = args.onnx or Path(folder, "model.onnx")
        if not model.exists():
            export(pipeline.model, args.task, model)
        line = ["ingot", args.task, model, *args.photos, "--device", "cpu", "--json"]
        line += ["--preprocessor-config", cached_file(args.checkpoint, "preprocessor_config.json")]
        if args.task in ("classify", "detect"):
            line += ["--labels", cached_file(args.checkpoint, "config.json")]
            line += ["--threshold", str(THRESHOLD)] if args.task == "detect" else []
        else:
            line += ["-o", folder, "--format", "npy"]
        entries = json.loads(subprocess.check_output(line))
        figures = [compare(args.task, pipeline, entry) for entry in entries]
    print(f"{len(entries)} photos, {sum(len(e.get('results', [])) for e in entries)} results")
    for name in dict.fromkeys(name for figure in figures for name in figure):
        values = [figure[name] for figure in figures if name in figure]
        print(f"{name}: mean {np.mean(values):.2g}, worst {max(values):.2g}")


if __name__ == "__main__":
    main()
