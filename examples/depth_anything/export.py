"""Export a Depth-Anything V2 checkpoint (vits, vitb or vitl) to ONNX of dynamic size.

    python export.py depth_anything_v2_metric_hypersim_vits.pth depth.onnx --weights hypersim
    python export.py depth-anything/Depth-Anything-V2-Metric-Indoor-Small-hf depth.onnx

A .pth file does not say what it was trained on, so `--weights` must: hypersim reaches 20 m, vkitti
80 m, and relative has no unit. Needs PyTorch and transformers.
"""

import argparse

import torch
from original import MAX_DEPTH, load_original
from transformers import DepthAnythingForDepthEstimation


class AnySize(torch.nn.Module):
    """The stock head passes the size through `int()`, which would freeze it in the export."""

    def __init__(self, net: DepthAnythingForDepthEstimation) -> None:
        super().__init__()
        self.net = net

    def forward(self, rgb: torch.Tensor) -> torch.Tensor:
        net, head = self.net, self.net.head
        patches = [extent // head.patch_size for extent in rgb.shape[2:]]
        x = head.conv1(net.neck(net.backbone(rgb).feature_maps, *patches)[-1])
        x = torch.nn.functional.interpolate(x, rgb.shape[2:], mode="bilinear", align_corners=True)
        return head.activation2(head.conv3(head.conv2(x).relu()))[:, 0] * head.max_depth


parser = argparse.ArgumentParser(usage=__doc__)
parser.add_argument("checkpoint")
parser.add_argument("output")
parser.add_argument("--weights", choices=list(MAX_DEPTH))
args = parser.parse_args()
if args.checkpoint.endswith(".pth") != bool(args.weights):
    parser.error("--weights goes with a .pth file, and only with one")
if args.weights:
    network = load_original(args.checkpoint, args.weights)
else:
    network = DepthAnythingForDepthEstimation.from_pretrained(args.checkpoint)
torch.onnx.export(
    AnySize(network).eval().requires_grad_(False),
    (torch.zeros(1, 3, 140, 182),),
    args.output,
    input_names=["rgb"],
    output_names=["depth"],
    dynamic_axes={"rgb": {0: "batch", 2: "height", 3: "width"}},
    dynamo=False,
)
