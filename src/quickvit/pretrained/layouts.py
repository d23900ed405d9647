"""Loads timm's and transformers' ViT and DINOv2 weights into our own model, and refuses anything else by name."""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from quickvit.messages import UserError, first_line
from quickvit.model.architecture import Architecture
from quickvit.model.vit import VisionTransformer

SUPPORTED = "Supported: timm's ViTs and DINOv2, also with registers or average pooling; transformers' ViT and DINOv2."
TIMM_HEADS = {  # no tensor's shape tells
    **{"tiny": 3, "wee": 4, "little": 5, "small": 6, "medium": 8, "mediumd": 8, "betwixt": 10},
    **{"base": 12, "large": 16, "huge": 16},
}
TIMM_ODD_HEADS = {"vit_base_patch16_gap_224": 16}
TIMM_NAME = re.compile(rf"(?:vit|deit)_({'|'.join(TIMM_HEADS)})_patch\d+_(?:reg\d+_)?(?:gap_)?(?:\d+|dinov2)")
TIMM_KNOWN_ARGS = {  # any other could change what the model computes without changing its tensors
    *("img_size", "patch_size", "embed_dim", "depth", "num_heads", "mlp_ratio", "init_values"),
    *("in_chans", "num_classes", "global_pool", "dynamic_img_size", "drop_rate", "drop_path_rate"),
    *("reg_tokens", "class_token", "no_embed_class", "fc_norm", "qkv_bias"),
}
NOT_BACKBONE = re.compile(r"(head|classifier|pooler)\..*|(embeddings\.)?mask_token")
TRANSFORMERS_NAMES = {  # theirs to ours, applied in order
    r"^embeddings\.cls_token": "cls_token",
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^layernorm\.": "norm.",
    r"^encoder\.layer\.": "blocks.",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"attention\.attention\.": "attn.",
    r"attention\.output\.dense": "attn.proj",
    r"intermediate\.dense": "mlp.fc1",
    r"output\.dense": "mlp.fc2",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
}


@dataclass(frozen=True)
class Backbone:
    architecture: Architecture
    weights: dict[str, Tensor]  # under our names, without a head
    mean: tuple[float, ...]
    std: tuple[float, ...]


def read_backbone(name: str, folder: Path, weights: dict[str, Tensor]) -> Backbone:
    """`folder` holds the configuration files that were published with these weights."""
    config = _read_json(name, folder / "config.json")
    weights = {re.sub(r"^(vit|dinov2)\.", "", key): value.float() for key, value in weights.items()}
    weights = {key: value for key, value in weights.items() if not NOT_BACKBONE.fullmatch(key)}
    try:
        if "architecture" in config:
            backbone = _from_timm(config, weights)
        else:
            backbone = _from_transformers(name, config, weights, _read_json(name, folder / "preprocessor_config.json"))
    except (KeyError, TypeError, IndexError, ValueError) as error:
        raise UserError(f"{name} is incomplete or another kind: it lacks {first_line(error)}. {SUPPORTED}") from error
    _check_fit(name, backbone)
    return backbone


def check_supported(name: str, folder: Path) -> None:
    """Judge by the configuration alone, so that the weights of a refused model are never downloaded."""
    config = _read_json(name, folder / "config.json")
    if "architecture" in config:
        args = config.get("model_args", {})
        extra_args, pooling = set(args) - TIMM_KNOWN_ARGS, _timm_pooling(config)
        faults = {
            config["architecture"]: not TIMM_NAME.fullmatch(str(config["architecture"])),
            f"ViT with {pooling} pooling": pooling not in ("token", "avg"),
            f"ViT with {', '.join(sorted(extra_args))}": bool(extra_args),
        }
    else:
        faults = {
            config.get("model_type", "model of no stated type"): config.get("model_type") not in ("vit", "dinov2"),
            f"ViT with {config.get('hidden_act')}": config.get("hidden_act", "gelu") != "gelu",
            "ViT with SwiGLU": config.get("use_swiglu_ffn", False),
        }
    for kind, is_faulty in faults.items():
        if is_faulty:
            raise UserError(f"{name} is a {kind}, which quickvit cannot load. {SUPPORTED}")


def _read_json(name: str, path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError as error:
        raise UserError(f"{name} lacks the {path.name} that describes it. Put it beside the weights.") from error
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is damaged ({first_line(error)}). Download it again.") from error


def _timm_pooling(config: dict[str, Any]) -> str:
    by_name = "avg" if "_gap_" in str(config["architecture"]) else "token"
    return config.get("global_pool", config.get("model_args", {}).get("global_pool", by_name))


def _from_timm(config: dict[str, Any], weights: dict[str, Tensor]) -> Backbone:
    name, view = config["architecture"], config["pretrained_cfg"]
    heads = config.get("model_args", {}).get("num_heads", TIMM_ODD_HEADS.get(name, TIMM_HEADS[name.split("_")[1]]))
    averaging = "average_then_norm" if "fc_norm.weight" in weights else "norm_then_average"
    pooling = "cls" if _timm_pooling(config) == "token" else averaging
    weights = _with_one_prefix({key.replace("fc_norm.", "norm."): value for key, value in weights.items()})
    for key in [key for key in weights if key.endswith("qkv.weight")]:  # some have no bias there
        weights.setdefault(key.replace("weight", "bias"), torch.zeros(len(weights[key])))
    return Backbone(_measure(weights, heads, 1e-6, pooling), weights, tuple(view["mean"]), tuple(view["std"]))


def _with_one_prefix(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """timm keeps the CLS token and the registers apart, and may give them no positions. We have one tensor for both."""
    positions = weights["pos_embed"]
    parts = [weights.pop(key) for key in ("cls_token", "reg_token") if key in weights]
    prefix = torch.cat([positions[:, :0], *parts], dim=1)
    if math.isqrt(positions.shape[1]) ** 2 == positions.shape[1]:  # a square grid, with nothing before it
        positions = F.pad(positions, (0, 0, prefix.shape[1], 0))
    return weights | {"cls_token": prefix, "pos_embed": positions}


def _from_transformers(name: str, config: dict[str, Any], weights: dict[str, Tensor], view: dict[str, Any]) -> Backbone:
    renamed = {}
    for key, value in weights.items():
        for theirs, ours in TRANSFORMERS_NAMES.items():
            key = re.sub(theirs, ours, key)
        renamed[key] = value
    for key in [key for key in renamed if ".attn.query." in key]:
        parts = [renamed.pop(key.replace("query", part)) for part in ("query", "key", "value")]
        renamed[key.replace("query", "qkv")] = torch.cat(parts)
    architecture = _measure(renamed, config["num_attention_heads"], config["layer_norm_eps"], "cls")
    if architecture.depth != config["num_hidden_layers"]:
        raise UserError(f"{name} has {architecture.depth} blocks, which is not what its config.json says.")
    mean, std = (view["image_mean"], view["image_std"]) if view.get("do_normalize", True) else ([0.0] * 3, [1.0] * 3)
    return Backbone(architecture, renamed, tuple(mean), tuple(std))


def _measure(weights: dict[str, Tensor], num_heads: int, norm_eps: float, pooling: str) -> Architecture:
    dim, _, patch_size, _ = weights["patch_embed.proj.weight"].shape
    prefix = weights["cls_token"].shape[1]
    return Architecture(
        image_size=math.isqrt(weights["pos_embed"].shape[1] - prefix) * patch_size,
        patch_size=patch_size,
        embed_dim=dim,
        depth=1 + max(int(key.split(".")[1]) for key in weights if key.startswith("blocks.")),
        num_heads=num_heads,
        mlp_ratio=weights["blocks.0.mlp.fc1.weight"].shape[0] / dim,
        norm_eps=norm_eps,
        layer_scale="blocks.0.ls1.gamma" in weights,
        prefix_tokens=prefix,
        pooling=pooling,
    )


def _check_fit(name: str, backbone: Backbone) -> None:
    with torch.device("meta"):
        ours = VisionTransformer(backbone.architecture, num_classes=1).state_dict()
    weights = backbone.weights
    faults = {
        "has an unknown tensor,": [key for key in weights if key not in ours],
        "lacks the tensor": [key for key in ours if key not in weights and not key.startswith("head.")],
        "has another shape for": [key for key in weights if key in ours and weights[key].shape != ours[key].shape],
        "has non-finite values in": [key for key, value in weights.items() if not value.isfinite().all()],
    }
    for fault, keys in faults.items():
        if keys:
            raise UserError(f"{name} {fault} {keys[0]}, so it cannot be loaded whole. {SUPPORTED}")
