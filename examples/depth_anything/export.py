"""Export a Depth-Anything V2 checkpoint in transformers' format to ONNX of dynamic size.

    python export.py depth-anything/Depth-Anything-V2-Metric-Indoor-Small-hf depth.onnx

The checkpoint's config gives the encoder (vits, vitb or vitl) and the range of a metric model:
20 m for Hypersim weights and 80 m for VKITTI. Needs PyTorch and transformers.
"""

import sys

import torch
from transformers import DepthAnythingForDepthEstimation


class AnySize(torch.nn.Module):
    """The stock head passes the size through `int()`, which would freeze it in the export."""

    def __init__(self, checkpoint: str) -> None:
        super().__init__()
        self.net = DepthAnythingForDepthEstimation.from_pretrained(checkpoint)

    def forward(self, rgb: torch.Tensor) -> torch.Tensor:
        net, head = self.net, self.net.head
        patches = [extent // head.patch_size for extent in rgb.shape[2:]]
        x = head.conv1(net.neck(net.backbone(rgb).feature_maps, *patches)[-1])
        x = torch.nn.functional.interpolate(x, rgb.shape[2:], mode="bilinear", align_corners=True)
        return head.activation2(head.conv3(head.conv2(x).relu()))[:, 0] * head.max_depth


if __name__ == "__main__":
    checkpoint, output = sys.argv[1:]
    torch.onnx.export(
        AnySize(checkpoint).eval(),
        (torch.zeros(1, 3, 518, 518),),
        output,
        input_names=["rgb"],
        output_names=["depth"],
        dynamic_axes={"rgb": {0: "batch", 2: "height", 3: "width"}},
        dynamo=False,
    )
