"""Models from torchvision and transformers, adapted to take and return plain tensors."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from zoo.samples import BERT_VOCABULARY


class Select(nn.Module):
    """Adapts a model that returns a mapping to one that returns plain tensors."""

    def __init__(self, net: nn.Module, *fields: str) -> None:
        super().__init__()
        self.net = net
        self.fields = fields

    def forward(self, x: Tensor) -> Any:
        result = self.net(x)
        outputs = tuple(result[field] for field in self.fields)
        return outputs if len(outputs) > 1 else outputs[0]


class SelectText(nn.Module):
    """`Select` for a text encoder."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, ids: Tensor, mask: Tensor, segments: Tensor) -> tuple[Tensor, Tensor]:
        result = self.net(input_ids=ids, attention_mask=mask, token_type_ids=segments)
        return result.last_hidden_state, result.pooler_output


class LabelMap(Select):
    """Reduces NxCxHxW logits to an Nx1xHxW int64 map of class indices."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x).argmax(1, keepdim=True)


class DepthMap(nn.Module):
    """Runs Depth-Anything so that the output size follows the input size.

    The stock head passes the size through `int()`, which freezes it in an export.
    """

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, rgb: Tensor) -> Tensor:
        head = self.net.head
        rows, columns = (extent // head.patch_size for extent in rgb.shape[2:])
        features = self.net.neck(self.net.backbone(rgb).feature_maps, rows, columns)
        size = (rows * head.patch_size, columns * head.patch_size)
        x = F.interpolate(head.conv1(features[-1]), size, mode="bilinear", align_corners=True)
        x = head.conv3(head.conv2(x).relu())
        return (x.sigmoid() * head.max_depth).squeeze(1)


def depth_anything(
    width: int, depth: int, taps: list[int], neck: list[int], features: int
) -> nn.Module:
    from transformers import DepthAnythingConfig, DepthAnythingForDepthEstimation, Dinov2Config

    backbone = Dinov2Config(
        hidden_size=width,
        num_hidden_layers=depth,
        num_attention_heads=width // 64,
        image_size=518,
        patch_size=14,
        out_indices=taps,
        reshape_hidden_states=False,
    )
    config = DepthAnythingConfig(
        backbone_config=backbone,
        reassemble_hidden_size=width,
        neck_hidden_sizes=neck,
        fusion_hidden_size=features,
        depth_estimation_type="metric",
        max_depth=80,
    )
    return DepthMap(DepthAnythingForDepthEstimation(config))


def fcn(wrapper: type[Select]) -> nn.Module:
    from torchvision.models.segmentation import fcn_resnet101

    net = fcn_resnet101(weights=None, weights_backbone=None, num_classes=21, aux_loss=False)
    return wrapper(net, "out")


def segformer(depths: list[int], widths: list[int], decoder_width: int) -> nn.Module:
    from transformers import SegformerConfig, SegformerForSemanticSegmentation

    config = SegformerConfig(
        depths=depths, hidden_sizes=widths, decoder_hidden_size=decoder_width, num_labels=150
    )
    return Select(SegformerForSemanticSegmentation(config), "logits")


def detr_r50() -> nn.Module:
    from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

    config = DetrConfig(backbone_config=ResNetConfig(out_features=["stage4"]), num_labels=91)
    return Select(DetrForObjectDetection(config), "logits", "pred_boxes")


def vit_b16() -> nn.Module:
    from transformers import ViTConfig, ViTForImageClassification

    return Select(ViTForImageClassification(ViTConfig(num_labels=1000)), "logits")


def bert_base() -> nn.Module:
    from transformers import BertConfig, BertModel

    net = BertModel(BertConfig(vocab_size=BERT_VOCABULARY))
    return SelectText(net)


def torchvision_model(name: str) -> nn.Module:
    from torchvision.models import get_model

    return get_model(name, weights=None)


def deeplabv3() -> nn.Module:
    from torchvision.models.segmentation import deeplabv3_resnet50

    net = deeplabv3_resnet50(weights=None, weights_backbone=None, num_classes=21, aux_loss=False)
    return Select(net, "out")
