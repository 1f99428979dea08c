"""The benchmark's cases, written MODEL-BATCH[-SIZE], and the figures recorded for the GPU peer."""

# Milliseconds on an H100 80GB HBM3 for PyTorch 2.11 with cuDNN 9.19: the best median of
# gpu_peer.py, over its default and max-autotune modes.
H100_PEER_MS = {
    "depth_anything_v2_s-1": 0.972,
    "depth_anything_v2_b-1": 1.583,
    "depth_anything_v2_b-4": 4.465,
    "depth_anything_v2_l-1": 3.800,
    "fcn_resnet101-1": 6.128,
    "segformer_b0-1": 0.601,
    "segformer_b5-1": 3.405,
    "detr_r50-1": 1.520,
    "yolov5s-1": 0.372,
    "resnet50-1": 0.374,
    "resnet50-32": 1.392,
    "mobilenet_v3_large-1": 0.331,
    "vit_b16-1": 0.684,
    "bert_base-1": 0.439,
}

GPU_CASES = list(H100_PEER_MS)
CPU_CASES = [case for case in GPU_CASES if case.endswith("-1") and "v2_l" not in case]
HELD_OUT_CASES = [
    "convnext_tiny-1",
    "swin_t-1",
    "efficientnet_b0-1",
    "unet_groupnorm-1",
    "regnet_y_3_2gf-1",
    "deeplabv3_resnet50-1",
]
OTHER_SHAPE_CASES = [
    "resnet50-128",
    "mobilenet_v3_large-64",
    "yolov5s-8-416x416",
    "vit_b16-16",
    "bert_base-8-384",
    "segformer_b0-2-1024x1024",
    "detr_r50-2-480x640",
    "depth_anything_v2_s-2-266x392",
]


def split_case(case: str) -> tuple[str, int, tuple[int, ...]]:
    """The model, the batch, and the size: height and width, a token count, or empty."""
    name, batch, *size = case.split("-")
    return name, int(batch), tuple(map(int, size[0].split("x"))) if size else ()
