"""Small random backbones, saved as their libraries publish them."""

import json
from pathlib import Path

import timm
import torch
import transformers

MEAN, STD = (0.4, 0.5, 0.6), (0.2, 0.3, 0.4)
OWN_SHAPE = {"patch_size": None, "embed_dim": None, "depth": None, "num_heads": None}
LAYOUTS = ["timm-vit", "timm-dinov2", "hf-vit", "hf-vit-classifier", "hf-dinov2"]
VARIANTS = {  # timm's name for each, and its arguments
    "timm-registers": ("vit_small_patch14_reg4_dinov2", {"img_size": 56}),
    "timm-average": ("vit_tiny_patch16_224", {"global_pool": "avg"}),
    "timm-average-no-cls": ("vit_medium_patch16_gap_256", {}),
    "timm-average-odd-heads": ("vit_base_patch16_gap_224", {"embed_dim": 48}),
    "timm-average-registers": ("vit_betwixt_patch16_reg4_gap_256", {"embed_dim": 40}),
}


def publish(layout, folder="model", **arguments):
    """Save a small random model as its library does, and return its function from images to features."""
    torch.manual_seed(0)
    if layout.startswith("timm"):
        name = "vit_small_patch14_dinov2" if "dinov2" in layout else "vit_tiny_patch16_224"
        shape = {"img_size": 56 if "dinov2" in layout else 64, "embed_dim": 24, "depth": 2}
        name, changes = VARIANTS.get(layout, (name, {}))
        shape |= changes | arguments
        model = timm.create_model(name, pretrained_cfg_overlay={"mean": MEAN, "std": STD}, **shape)
    else:
        shape = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "layer_norm_eps": 1e-2}
        if "dinov2" in layout:
            model = transformers.Dinov2Model(transformers.Dinov2Config(image_size=56, patch_size=14, **shape))
        else:
            kind = transformers.ViTForImageClassification if "classifier" in layout else transformers.ViTModel
            model = kind(transformers.ViTConfig(image_size=64, intermediate_size=60, **shape))
    for parameter in model.eval().parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    if layout.startswith("timm"):
        timm.models.save_for_hf(model, folder, model_args=shape, safe_serialization="both")
        return lambda images: model.forward_head(model.forward_features(images), pre_logits=True)
    model.save_pretrained(folder)
    Path(folder, "preprocessor_config.json").write_text(json.dumps({"image_mean": MEAN, "image_std": STD}))
    return lambda images: model.base_model(images).last_hidden_state[:, 0]
