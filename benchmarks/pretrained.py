"""Checks published models: the largest gap between our features and their own library's, on real photos."""

import argparse
from pathlib import Path

import numpy as np
import timm
import torch
import transformers
from harness import print_table

from quickvit.data.normalise import Normalise, channels_first
from quickvit.model.vit import VisionTransformer
from quickvit.pretrained.sources import load_pretrained

MODELS = [
    "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    "timm/vit_small_patch16_224.augreg_in21k_ft_in1k",
    "timm/vit_small_patch14_dinov2.lvd142m",
    "timm/vit_small_patch14_reg4_dinov2.lvd142m",
    "facebook/dinov2-small",
    "google/vit-base-patch16-224",
    "google/vit-base-patch16-224-in21k",
]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, nargs="+")
    photos, rows = parser.parse_args().photos, []
    for name in MODELS:
        start = load_pretrained(name)
        assert start
        ours = VisionTransformer(start.architecture, num_classes=1).eval()
        ours.load_state_dict(start.model, strict=False)
        pixels = torch.from_numpy(np.stack([start.preprocessing.view.pixels(photo) for photo in photos]))
        images = Normalise(start.preprocessing)(channels_first(pixels))
        if name.startswith("timm/"):
            theirs = timm.create_model(f"hf-hub:{name}", pretrained=True).eval().forward_features(images)
        else:
            theirs = transformers.AutoModel.from_pretrained(name)(images).last_hidden_state
        gap = (ours.features(images) - theirs[:, 0]).abs().max()
        rows.append([name, str(start.architecture.image_size), f"{gap:.1e}"])
    print_table(["Model", "Native size", "Largest gap"], rows)


if __name__ == "__main__":
    main()
