"""The learning rate and the image size as plain functions of the update's number, so there is no state to resume."""

import math
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

from quickvit.settings import TrainingSettings

START_LR = 1e-6
GROWTH_POINTS = (0.3, 0.6)  # shares of the run at which the images grow


def learning_rate(
    update: int, total_updates: int, peak: float, warmup_fraction: float, hold_fraction: float = 0.0
) -> float:
    """A straight climb to the peak, a stay there, then half a cosine down to zero."""
    warmup = round(warmup_fraction * total_updates)
    if update < warmup:
        start = min(START_LR, peak)
        return start + (peak - start) * update / warmup
    fall = min(warmup + round(hold_fraction * total_updates), total_updates - 1)
    return peak * cosine_fall(max(0, update - fall) / (total_updates - fall))


def cosine_fall(share_done: float) -> float:
    """From 1 to 0."""
    return (1 + math.cos(math.pi * share_done)) / 2


def growing_sizes(grid_size: int, patch_size: int, start_scale: float) -> tuple[int, ...]:
    """The image size before, between and after the growth points, in whole patches."""
    stages = (stage / len(GROWTH_POINTS) for stage in range(len(GROWTH_POINTS) + 1))
    return tuple(patch_size * max(1, round(grid_size * (start_scale + (1 - start_scale) * stage))) for stage in stages)


@dataclass(frozen=True)
class Schedule:
    settings: TrainingSettings
    photos: int  # in a whole epoch
    processes: int
    peak_lr: float
    image_sizes: tuple[int, ...]  # one for each stage of growth

    @property
    def update_size(self) -> int:
        return self.settings.batch_size * self.settings.accumulation_steps * self.processes

    @property
    def updates_per_epoch(self) -> int:
        return math.ceil(self.photos / self.update_size)

    @property
    def total_updates(self) -> int:
        epochs = self.settings.epochs
        return max(1, round(epochs * self.updates_per_epoch)) if epochs else 0

    @property
    def last_epoch(self) -> int:
        return math.ceil(self.total_updates / self.updates_per_epoch)

    def photos_in(self, epoch: int) -> int:
        """Where epochs is not a whole number, the last epoch is cut short."""
        return min(self.photos, (self.total_updates - (epoch - 1) * self.updates_per_epoch) * self.update_size)

    def updates_done(self, epoch: int, photos_seen: int) -> int:
        this_epoch = min(photos_seen // self.update_size, self.updates_per_epoch - 1)
        return min((epoch - 1) * self.updates_per_epoch + this_epoch, max(0, self.total_updates - 1))

    def lr(self, update: int) -> float:
        fractions = self.settings.warmup_fraction, self.settings.hold_fraction
        return learning_rate(update, self.total_updates, self.peak_lr, *fractions)

    def updates_left_by_image_size(self, done: int) -> Counter[int]:
        edges = [max(done, round(share * self.total_updates)) for share in (0, *GROWTH_POINTS, 1)]
        left: Counter[int] = Counter()
        for size, (first, end) in zip(self.image_sizes, pairwise(edges), strict=True):
            left[size] += end - first
        return left

    def image_size(self, update: int) -> int:
        return self.image_sizes[sum(update / self.total_updates >= share for share in GROWTH_POINTS)]
