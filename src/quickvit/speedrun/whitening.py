"""A head start for a conv stem, after airbench (arXiv 2404.00498).

Neighbouring pixels are so alike that brightness drowns edges and textures. A first layer that evens them out
("whitens" them) need not be learned: it follows from the photos' covariance.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from quickvit.data.cache import Photos
from quickvit.data.normalise import Normalise, channels_first
from quickvit.data.preprocess import Preprocessing
from quickvit.model.stem import ConvStem
from quickvit.model.vit import VisionTransformer

SAMPLED_PIXELS = 2_000_000
MIN_VARIANCE = 5e-4  # a direction with less holds only noise, as colour does in grey photos, and is left out
FIRST_STAGE = 3  # layers: the convolution, its norm and its GELU


def whitening_filters(images: Tensor, size: int) -> Tensor:
    """[3 * size * size, 3, size, size]: the squares' principal directions, largest first, scaled to variance 1."""
    squares = F.unfold(F.pad(images, [size // 2] * 4, "replicate"), size, stride=size).mT.flatten(0, 1).double()
    variances, directions = torch.linalg.eigh(squares.T @ squares / len(squares))
    gains = (variances > MIN_VARIANCE) / (variances + MIN_VARIANCE).sqrt()
    return (directions * gains).T.flip(0).reshape(-1, 3, size, size).float()


@torch.no_grad()
def whiten_stem(model: VisionTransformer, photos: Photos, preprocessing: Preprocessing, is_new: bool) -> None:
    """Freezes the first stage, which also spares the backward pass the largest feature maps. New weights are set."""
    if not isinstance(model.patch_embed, ConvStem):
        return
    stages = model.patch_embed.stages
    stages[:FIRST_STAGE].requires_grad_(False)
    if not is_new:
        return
    first, *others = (layer for layer in stages if isinstance(layer, nn.Conv2d))
    sample = np.arange(min(len(photos), 1 + SAMPLED_PIXELS // photos.view.side**2))
    images = Normalise(preprocessing)(channels_first(torch.from_numpy(next(iter(photos.read([sample]))))))
    filters = whitening_filters(images, first.kernel_size[0])
    pairs = torch.stack([filters, -filters], dim=1).flatten(0, 1)[: first.out_channels]  # GELU lets only one sign by
    first.weight[: len(pairs)] = pairs
    for layer in others:  # each starts by passing its input on, so that the whitened pixels reach the blocks
        nn.init.dirac_(layer.weight[: layer.in_channels])
