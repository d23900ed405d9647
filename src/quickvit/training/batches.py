"""An epoch's order and augmentations. They follow from the seed and the epoch alone, so a resumed run, or one with
another number of processes, sees the same photos in the same way."""

import math
from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from quickvit.data.augment import augment, draw_augmentations
from quickvit.data.dataset import PhotoFolder
from quickvit.data.loader import Loader, in_batches
from quickvit.data.normalise import Normalise
from quickvit.data.preprocess import Preprocessing
from quickvit.data.statistics import is_imbalanced
from quickvit.settings import Settings
from quickvit.training.schedule import Schedule


@dataclass(frozen=True)
class Batch:
    """This process's photos for one update, on the device. A subclass adds what the loss compares them with."""

    image_size: int  # of the crops to cut from the frames
    frames: Tensor  # uint8 [B, F, F, 3]
    augmentations: Tensor  # [B, 8]: each photo's crop, flip and colour factors
    loss_weights: Tensor  # [B]: each photo's share of the update's mean loss; 0 for padding

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        changed: dict[str, Any] = {name: function(tensor) for name, tensor in self.tensors.items()}
        return replace(self, **changed)

    def __len__(self) -> int:
        return len(self.frames)

    def __getitem__(self, rows: slice | Tensor) -> Self:
        return self.map(lambda tensor: tensor[rows])

    def padded(self, size: int) -> Self:
        """Filled up with repeats of its photos, which count for nothing."""
        if len(self) == size:
            return self
        rows = torch.arange(size, device=self.frames.device)
        repeated = self[rows % len(self)]
        return replace(repeated, loss_weights=repeated.loss_weights * (rows < len(self)))


@dataclass(frozen=True)
class LabelledBatch(Batch):
    labels: Tensor  # [B]; or with several labels a photo, [B, classes]


class Augment(nn.Module):
    """From a batch's cached bytes to the model's input."""

    def __init__(self, preprocessing: Preprocessing, jitter: bool) -> None:
        super().__init__()
        self.normalise, self.jitter = Normalise(preprocessing), jitter

    def forward(self, batch: Batch) -> Tensor:
        return self.normalise(augment(batch.frames, batch.augmentations, batch.image_size, self.jitter))


def class_shares(train: PhotoFolder, settings: Settings) -> np.ndarray | None:
    """Each class's share of an epoch under a balanced loss, which samples halfway to equal shares. Else None."""
    is_needed = train.labels.ndim == 1 and is_imbalanced(train.class_counts)
    if settings.data.rebalance or not (settings.training.balanced_loss and is_needed):
        return None
    return np.sqrt(train.class_counts) / np.sqrt(train.class_counts).sum()


def epoch_order(train: PhotoFolder, settings: Settings, rng: np.random.Generator) -> np.ndarray:
    if settings.data.rebalance:
        return rng.choice(len(train), len(train), p=train.balanced_chances)
    order = rng.permutation(len(train))
    if (shares := class_shares(train, settings)) is None:
        return order
    # Evenly spaced points on the running total of the chances, so that no photo repeats more often than it must.
    ends = (shares / train.class_counts)[train.labels[order]].cumsum()
    points = (np.arange(len(train)) + rng.random()) / len(train) * ends[-1]
    return rng.permutation(order[np.searchsorted(ends, points)])


def epoch_batches(
    train: PhotoFolder, loader: Loader, settings: Settings, schedule: Schedule, epoch: int, skip: int
) -> Generator[tuple[LabelledBatch, int], None, None]:
    """Each update's batch after the first `skip` photos, with its true size over all processes."""
    runtime, processes = loader.runtime, loader.runtime.processes
    rng = np.random.default_rng([settings.training.seed, epoch])
    order = epoch_order(train, settings, rng)
    augmentations = draw_augmentations(train.photos.facts["size"][order], settings.view, rng)
    updates = in_batches(np.arange(skip, schedule.photos_in(epoch)), schedule.update_size)  # places in the order
    # The processes take turns at the slots. Slots past the end of a short last update are padding.
    slots = [
        np.arange(processes.rank, math.ceil(len(u) / processes.size) * processes.size, processes.size) for u in updates
    ]
    places = [update[mine % len(update)] for update, mine in zip(updates, slots, strict=True)]
    all_frames = loader.batches([order[mine] for mine in places])
    for update, my_slots, mine, frames in zip(updates, slots, places, all_frames, strict=True):
        # DDP takes the mean over the processes, so each weighs its photos that many times as much.
        weights = ((my_slots < len(update)) * processes.size / len(update)).astype(np.float32)
        rest = (
            runtime.send(torch.from_numpy(part)) for part in (augmentations[mine], weights, train.labels[order[mine]])
        )
        yield LabelledBatch(schedule.image_size(schedule.updates_done(epoch, update[0])), frames, *rest), len(update)
