"""Every model of the zoo, by name."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from zoo.architectures import (
    LabelMap,
    Select,
    bert_base,
    deeplabv3,
    depth_anything,
    detr_r50,
    fcn,
    segformer,
    torchvision_model,
    vit_b16,
)
from zoo.samples import Inputs, Size, imagenet_images, tokens, unit_images
from zoo.unet import UNet
from zoo.yolo import YoloV5s


@dataclass(frozen=True)
class Spec:
    """How to construct, feed, calibrate and export one model."""

    construct: Callable[[], nn.Module]
    size: Size  # (height, width), or (sequence length,).
    inputs: tuple[str, ...] = ("input",)
    outputs: tuple[str, ...] = ("logits",)
    sample: Callable[[int, Size, torch.Generator], Inputs] = imagenet_images
    calibration: tuple[int, Size] = (4, (224, 224))  # Batch and size.
    free_axes: tuple[tuple[int, str], ...] = ((2, "H"), (3, "W"))  # Besides the batch.
    # Output scale of the layers whose names match a pattern; 1 elsewhere. Damping the
    # end of each residual branch keeps rounding errors from growing with depth.
    gains: tuple[tuple[str, float], ...] = ()
    # Fraction of each channel's mean that calibration removes. Towards 0 the output
    # stops depending on the input; towards 1 the network amplifies rounding errors.
    centring: float = 0.3
    norm_bias: float = 0.7  # Mean batch-norm bias; higher makes activations more linear.
    finish: Callable[[Any], None] | None = None  # Adjusts the model after calibration.

    def gain(self, layer_name: str) -> float:
        return next((g for pattern, g in self.gains if re.search(pattern, layer_name)), 1.0)


def _depth_spec(*architecture: Any) -> Spec:
    return Spec(
        partial(depth_anything, *architecture),
        (518, 518),
        inputs=("rgb",),
        outputs=("depth",),
        calibration=(2, (224, 224)),
        gains=((r"\.convolution2$", 0.5),),
        centring=0.7,
    )


def _segformer_spec(*architecture: Any) -> Spec:
    return Spec(
        partial(segformer, *architecture),
        (512, 512),
        inputs=("pixel_values",),
        calibration=(2, (256, 256)),
        gains=((_TRANSFORMER_BRANCH_ENDS, 0.25),),
    )


_TRANSFORMER_BRANCH_ENDS = r"\.(o_proj|out_proj|output\.dense|fc2|dense2)$"
_FCN = Spec(
    partial(fcn, LabelMap),
    (1026, 1282),
    outputs=("output",),
    calibration=(2, (256, 256)),
    gains=((r"\.bn3$", 0.15),),
)

MODELS: dict[str, Spec] = {
    "depth_anything_v2_s": _depth_spec(384, 12, [3, 6, 9, 12], [48, 96, 192, 384], 64),
    "depth_anything_v2_b": _depth_spec(768, 12, [3, 6, 9, 12], [96, 192, 384, 768], 128),
    "depth_anything_v2_l": _depth_spec(1024, 24, [5, 12, 18, 24], [256, 512, 1024, 1024], 256),
    "fcn_resnet101": _FCN,
    "fcn_resnet101_logits": replace(_FCN, construct=partial(fcn, Select), outputs=("logits",)),
    "segformer_b0": _segformer_spec([2, 2, 2, 2], [32, 64, 160, 256], 256),
    "segformer_b5": _segformer_spec([3, 6, 40, 3], [64, 128, 320, 512], 768),
    "detr_r50": Spec(
        detr_r50,
        (800, 800),
        inputs=("pixel_values",),
        outputs=("logits", "pred_boxes"),
        calibration=(6, (320, 320)),
        gains=(
            # The 100 queries differ only in where they attend, so make that count.
            (r"\.query_position_embeddings$", 8.0),
            (r"\.encoder_attn\.q_proj$", 2.0),
            (r"\.encoder_attn\.o_proj$", 0.7),
            (r"\.layer\.2\.normalization$", 0.25),
            (_TRANSFORMER_BRANCH_ENDS, 0.25),
        ),
        norm_bias=0.4,
    ),
    "yolov5s": Spec(
        YoloV5s,
        (640, 640),
        inputs=("images",),
        outputs=("p3", "p4", "p5"),
        sample=unit_images,
        calibration=(4, (384, 384)),
        gains=((r"^stage.*\.spatial\.norm$", 0.25), (r"^heads\.", 1.5)),
        centring=0.7,
        norm_bias=1.5,
        finish=YoloV5s.add_priors,
    ),
    "resnet50": Spec(
        partial(torchvision_model, "resnet50"),
        (224, 224),
        calibration=(8, (224, 224)),
        gains=((r"\.bn3$", 0.25),),
        centring=0.5,
    ),
    "mobilenet_v3_large": Spec(
        partial(torchvision_model, "mobilenet_v3_large"),
        (224, 224),
        calibration=(16, (224, 224)),
        gains=((r"\.(1\.block\.1|(3|8|9|10)\.block\.2|(5|6|12|14|15)\.block\.3)\.1$", 0.25),),
    ),
    "vit_b16": Spec(
        vit_b16,
        (224, 224),
        inputs=("pixel_values",),
        free_axes=(),
        gains=((_TRANSFORMER_BRANCH_ENDS, 0.25),),
    ),
    "bert_base": Spec(
        bert_base,
        (128,),
        inputs=("input_ids", "attention_mask", "token_type_ids"),
        outputs=("last_hidden_state", "pooler_output"),
        sample=tokens,
        calibration=(4, (128,)),
        centring=0.15,
        free_axes=((1, "S"),),
        gains=((_TRANSFORMER_BRANCH_ENDS, 0.15),),
    ),
    # The rest are held out from tuning, to show whether its gains are general.
    "convnext_tiny": Spec(partial(torchvision_model, "convnext_tiny"), (224, 224)),
    "swin_t": Spec(
        partial(torchvision_model, "swin_t"),
        (224, 224),
        free_axes=(),
        gains=((r"\.mlp\.3$", 0.25),),
    ),
    "efficientnet_b0": Spec(
        partial(torchvision_model, "efficientnet_b0"),
        (224, 224),
        calibration=(16, (224, 224)),
        gains=((r"^features\.\d\.[1-9]\.block\.3\.1$", 0.25),),
    ),
    "unet_groupnorm": Spec(
        UNet,
        (256, 256),
        outputs=("output",),
        calibration=(2, (128, 128)),
        gains=((r"\.branch\.5$", 0.5),),
    ),
    "regnet_y_3_2gf": Spec(
        partial(torchvision_model, "regnet_y_3_2gf"),
        (224, 224),
        calibration=(8, (224, 224)),
        gains=((r"\.f\.c\.1$", 0.25),),
    ),
    "deeplabv3_resnet50": Spec(
        deeplabv3, (520, 520), calibration=(4, (224, 224)), gains=((r"\.bn3$", 0.25),)
    ),
}
