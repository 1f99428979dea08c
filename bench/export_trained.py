"""Export trained models from the Hugging Face hub to ONNX. Needs PyTorch, timm and transformers.

Each NAME.onnx gets its class names beside it, in NAME.labels.txt, where the model has classes.
"""

import argparse
import warnings
from collections.abc import Callable
from pathlib import Path

import onnx
import timm
import torch
import transformers
from onnx import TensorProto, helper, numpy_helper
from torch import nn

from zoo.architectures import Select
from zoo.export import LEGACY_OPSET

# The network, the names of its outputs, the side of its input, and its classes.
Trained = tuple[nn.Module, tuple[str, ...], int, list[str]]


def from_transformers(kind: str, name: str, side: int, *outputs: str) -> Trained:
    net = getattr(transformers, kind).from_pretrained(name)
    names = net.config.id2label
    labels = [names.get(i, "N/A") for i in range(max(names) + 1)] if "logits" in outputs else []
    return Select(net, *outputs), outputs, side, labels


def resnet18() -> Trained:
    names = timm.data.ImageNetInfo()
    labels = [names.index_to_description(index) for index in range(names.num_classes())]
    return timm.create_model("resnet18.a1_in1k", pretrained=True), ("logits",), 224, labels


MODELS: dict[str, Callable[[], Trained]] = {
    "resnet18": resnet18,
    "resnet50": lambda: from_transformers(
        "AutoModelForImageClassification", "microsoft/resnet-50", 224, "logits"
    ),
    "vit_base": lambda: from_transformers(
        "AutoModelForImageClassification", "google/vit-base-patch16-224", 224, "logits"
    ),
    "dinov2_small": lambda: from_transformers(
        "AutoModel", "facebook/dinov2-small", 224, "last_hidden_state", "pooler_output"
    ),
    "detr_resnet50": lambda: from_transformers(
        "AutoModelForObjectDetection", "facebook/detr-resnet-50", 800, "logits", "pred_boxes"
    ),
}


def store_as_fp16(path: Path) -> None:
    """Halve the file. The weights are cast back, so the model still computes in FP32."""
    model = onnx.load(path)
    for tensor in model.graph.initializer:
        if tensor.data_type == TensorProto.FLOAT and len(tensor.dims) > 1:
            name, stored = tensor.name, f"{tensor.name}.fp16"
            half = numpy_helper.to_array(tensor).astype("float16")
            tensor.CopyFrom(numpy_helper.from_array(half, stored))
            cast = helper.make_node("Cast", [stored], [name], to=TensorProto.FLOAT)
            model.graph.node.insert(0, cast)
    onnx.save(model, path)


def export(name: str, path: Path) -> None:
    net, outputs, side, labels = MODELS[name]()
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            net.eval(),
            (torch.zeros(1, 3, side, side),),
            path,
            input_names=["pixel_values"],
            output_names=list(outputs),
            dynamo=False,
            opset_version=LEGACY_OPSET,
        )
    if labels:
        path.with_suffix(".labels.txt").write_text("\n".join([*labels, ""]), encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=list(MODELS))
    parser.add_argument("--out", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--fp16-storage", action="store_true", help="halve the files")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    for name in args.names:
        path = args.out / f"{name}.onnx"
        export(name, path)
        if args.fp16_storage:
            store_as_fp16(path)
        print(path)


if __name__ == "__main__":
    main()
