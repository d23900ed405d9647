"""Pictures of what a model does with one photo, drawn over the pixels that it saw."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from quickvit.analysis.attention import DROPPED, attention_maps, patch_owners
from quickvit.data.normalise import channels_first, to_image
from quickvit.inference.pytorch import Scorer

HEAT_COLOURS = np.array([(0, 0, 20), (90, 20, 120), (220, 60, 50), (255, 170, 0), (255, 255, 190)])
MIN_PICTURE_SIDE = 224
MIN_PATCH_SIDE = 24  # leaves room for outlines


def attention_picture(scorer: Scorer, pixels: np.ndarray, rollout: bool = False) -> Image.Image:
    """`pixels` is uint8 [S, S, 3]."""
    seen, images = _as_seen(scorer, pixels)
    grid = attention_maps(scorer.model, images, rollout)[0].cpu().numpy()
    size = (max(seen.width, MIN_PICTURE_SIDE),) * 2
    heat = np.asarray(Image.fromarray(grid / max(grid.max(), 1e-12)).resize(size, Image.Resampling.BILINEAR))
    stops = np.linspace(0, 1, len(HEAT_COLOURS))
    colours = np.stack([np.interp(heat, stops, channel) for channel in HEAT_COLOURS.T], axis=-1).astype(np.uint8)
    return Image.blend(seen.resize(size, Image.Resampling.BICUBIC), Image.fromarray(colours), 0.55)


def patches_picture(scorer: Scorer, pixels: np.ndarray) -> Image.Image:
    """Each token is outlined. Dropped patches are dark, and merged ones take the mean colour of their group."""
    seen, images = _as_seen(scorer, pixels)
    grid = patch_owners(scorer.model, images)[0].cpu().numpy()
    side = max(MIN_PATCH_SIDE, scorer.model.architecture.patch_size, MIN_PICTURE_SIDE // len(grid))
    owners = grid.repeat(side, axis=0).repeat(side, axis=1)
    picture = np.array(seen.resize(owners.shape, Image.Resampling.BICUBIC), np.float32)
    for owner, patches in zip(*np.unique(grid, return_counts=True), strict=True):
        if owner == DROPPED:
            picture[owners == owner] *= 0.2
        elif patches > 1:
            picture[owners == owner] = picture[owners == owner].mean(axis=0)
    picture[1:][owners[1:] != owners[:-1]] = 255
    picture[:, 1:][owners[:, 1:] != owners[:, :-1]] = 255
    return Image.fromarray(picture.astype(np.uint8))


def _as_seen(scorer: Scorer, pixels: np.ndarray) -> tuple[Image.Image, Tensor]:
    """The photo as this model gets it: to look at, and as its input."""
    like = scorer.model.pos_embed
    images = channels_first(torch.tensor(pixels[None], device=like.device))
    return to_image(scorer.normalise.reduce(images)[0].cpu()), scorer.normalise(images).to(like.dtype)
