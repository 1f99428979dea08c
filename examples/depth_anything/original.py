"""Load the authors' .pth checkpoints into transformers' Depth-Anything."""

import re
from collections.abc import Callable

import torch
from transformers import DepthAnythingConfig, DepthAnythingForDepthEstimation, Dinov2Config

MAX_DEPTH = {"hypersim": 20, "vkitti": 80, "relative": None}
TAPPED_LAYERS = {12: [3, 6, 9, 12], 24: [5, 12, 18, 24]}
RENAMINGS: dict[str, str | Callable[[re.Match[str]], str]] = {
    r"pretrained\.pos_embed": "backbone.embeddings.position_embeddings",
    r"pretrained\.patch_embed\.proj": "backbone.embeddings.patch_embeddings.projection",
    r"pretrained\.(\w+_token)": r"backbone.embeddings.\1",
    r"pretrained\.norm": "backbone.layernorm",
    r"pretrained\.blocks": "backbone.encoder.layer",
    r"ls(\d)\.gamma": r"layer_scale\1.lambda1",
    r"attn\.proj": "attention.output.dense",
    r"depth_head\.projects\.(\d)": r"neck.reassemble_stage.layers.\1.projection",
    r"depth_head\.resize_layers\.(\d)": r"neck.reassemble_stage.layers.\1.resize",
    r"depth_head\.scratch\.layer(\d)_rn": lambda m: f"neck.convs.{int(m[1]) - 1}",
    r"depth_head\.scratch\.refinenet(\d)": lambda m: f"neck.fusion_stage.layers.{4 - int(m[1])}",
    r"resConfUnit(\d)\.conv": r"residual_layer\1.convolution",
    r"out_conv": "projection",
    r"depth_head\.scratch\.output_conv1": "head.conv1",
    r"depth_head\.scratch\.output_conv2\.(\d)": lambda m: f"head.conv{2 + int(m[1]) // 2}",
}


def load_original(path: str, weights: str) -> DepthAnythingForDepthEstimation:
    state = {}
    for key, tensor in torch.load(path, map_location="cpu", weights_only=True).items():
        name = key
        for pattern, replacement in RENAMINGS.items():
            name = re.sub(pattern, replacement, name)
        parts = ("query", "key", "value") if "attn.qkv" in name else ("",)
        for part, values in zip(parts, tensor.chunk(len(parts)), strict=True):
            state[name.replace("attn.qkv", f"attention.attention.{part}")] = values

    width = len(state["backbone.layernorm.weight"])
    layers = sum(name.endswith("norm1.weight") for name in state)
    config = DepthAnythingConfig(
        backbone_config=Dinov2Config(
            hidden_size=width,
            num_hidden_layers=layers,
            num_attention_heads=width // 64,
            image_size=518,
            out_indices=TAPPED_LAYERS[layers],
            reshape_hidden_states=False,
        ),
        reassemble_hidden_size=width,
        neck_hidden_sizes=[state[f"neck.convs.{level}.weight"].shape[1] for level in range(4)],
        fusion_hidden_size=len(state["neck.convs.0.weight"]),
        depth_estimation_type="metric" if MAX_DEPTH[weights] else "relative",
        max_depth=MAX_DEPTH[weights],
    )
    net = DepthAnythingForDepthEstimation(config)
    net.load_state_dict(state)
    return net
