"""An epoch's order and augmentations. They follow from the seed and the epoch alone, so a resumed run, or one with
another number of processes, sees the same photos in the same way."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from quickvit.data.augment import draw_augmentations
from quickvit.data.dataset import PhotoFolder
from quickvit.data.loader import Loader, in_batches
from quickvit.settings import Settings


class Batch(NamedTuple):
    """This process's part of one update, on the device."""

    frames: Tensor  # uint8 [B, F, F, 3]
    draws: Tensor  # [B, 8]
    labels: Tensor  # [B]
    weights: Tensor  # [B]; 0 for padding


def epoch_order(train: PhotoFolder, rebalance: bool, rng: np.random.Generator) -> np.ndarray:
    return rng.choice(len(train), len(train), p=train.balanced_chances) if rebalance else rng.permutation(len(train))


def update_size(settings: Settings, processes: int) -> int:
    return settings.training.batch_size * settings.training.accumulation_steps * processes


def epoch_batches(
    train: PhotoFolder, loader: Loader, settings: Settings, epoch: int, skip: int, same_shape: bool
) -> Iterator[tuple[Batch, int]]:
    """Each update after the first `skip` photos, with its true size over all processes.

    A short last update is padded with photos of weight 0: to a share for each process, or with `same_shape` to full
    size, which spares a compiled model a second graph.
    """
    runtime, team = loader.runtime, loader.runtime.team
    rng = np.random.default_rng([settings.training.seed, epoch])
    order = epoch_order(train, settings.data.rebalance, rng)
    draws = draw_augmentations(train.photos.facts["size"][order], settings.view, rng)
    size = update_size(settings, team.size)
    multiple = size if same_shape else team.size
    updates = in_batches(np.arange(skip, len(order)), size)  # places in the order
    slots = [np.arange(team.rank, math.ceil(len(update) / multiple) * multiple, team.size) for update in updates]
    places = [update[mine % len(update)] for update, mine in zip(updates, slots, strict=True)]
    all_frames = loader.batches([order[mine] for mine in places])
    for update, my_slots, mine, frames in zip(updates, slots, places, all_frames, strict=True):
        weights = ((my_slots < len(update)) / len(update)).astype(np.float32)
        rest = (runtime.send(torch.from_numpy(part)) for part in (draws[mine], train.labels[order[mine]], weights))
        yield Batch(frames, *rest), len(update)
