"""One pass of a frozen backbone over every photo: features from several depths, and how sharp each photo is."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from quickvit.checkpoint import Checkpoint
from quickvit.data.cache import Photos
from quickvit.data.loader import Loader, in_batches
from quickvit.data.normalise import Normalise
from quickvit.memory import BatchLimit
from quickvit.model.familiarity import middle_block
from quickvit.model.vit import VisionTransformer
from quickvit.runtime import Runtime, photos_to_score
from quickvit.training.validation import run_over

PHOTOS_AT_A_TIME = 8192  # that are held in float32


class Readings(NamedTuple):
    feature_sets: list[Tensor]  # each float16 [N, width]: LAST, then three blocks in the upper half, then the quarters
    sharpness: np.ndarray


LAST, MIDDLE = 0, 2  # places in `feature_sets`


def read_photos(backbone: Checkpoint, splits: list[Photos], runtime: Runtime) -> Readings:
    model, normalise = backbone.build_model().to(runtime.device), Normalise(backbone.preprocessing).to(runtime.device)
    limit = BatchLimit(photos_to_score(runtime.device, model.architecture.num_patches))
    widths = [model.architecture.embed_dim * count for count in (1, 2, 2, 2, 4)]
    rows, done = torch.empty(sum(map(len, splits)), sum(widths) + 1, dtype=torch.float16), 0
    for photos in splits:
        for part in in_batches(np.arange(len(photos)), PHOTOS_AT_A_TIME):
            loader = Loader(photos.subset(part), runtime, gpu_share=0)
            rows[done : done + len(part)] = run_over(lambda images: _read(model, images), normalise, loader, limit)
            done += len(part)
    return Readings(list(rows[:, :-1].split(widths, dim=1)), rows[:, -1].float().numpy())


def _read(model: VisionTransformer, images: Tensor) -> Tensor:
    """The top block knows everyday things. Lower ones see textures and shapes, and the quarters where those are."""
    depth, grid_size, prefix = len(model.blocks), model.architecture.grid_size, model.architecture.prefix_tokens
    wanted, outputs = [max(0, depth // 2 - 1), middle_block(depth), depth * 5 // 6 - 1], {}
    wanted = [max(0, min(index, depth - 2)) for index in wanted]  # the last block works out its first token alone

    def watch(index: int, tokens: Tensor) -> None:
        if index in wanted:
            outputs[index] = F.layer_norm(tokens, tokens.shape[2:]).float()

    parts = [model.features(images, watch).float()]
    for tokens in (outputs[index] for index in wanted):
        parts += [tokens[:, 0], tokens[:, -(grid_size**2) :].mean(dim=1)]
    patches = outputs[wanted[1]].expand(-1, prefix + grid_size**2, -1)[:, prefix:]
    quarters = F.adaptive_avg_pool2d(patches.mT.unflatten(2, (grid_size, grid_size)), 2).flatten(1)
    return torch.cat([*parts, quarters, _sharpness(images)[:, None]], dim=1)


def _sharpness(images: Tensor) -> Tensor:
    """The finest detail's share of the contrast: the spread of the Laplacian, over that of the picture."""
    grey = images.mean(dim=1)
    around = grey[:, 2:, 1:-1] + grey[:, :-2, 1:-1] + grey[:, 1:-1, 2:] + grey[:, 1:-1, :-2]
    return (around - 4 * grey[:, 1:-1, 1:-1]).std(dim=(1, 2)) / grey.std(dim=(1, 2)).clamp(min=1e-3)
