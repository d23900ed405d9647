"""How to spend an amount of computing on fine-tuning: which image size, how many blocks and how many epochs.

These are plain functions of a few numbers. docs/results.md has the measurements behind them.
"""

import math
from dataclasses import dataclass, replace

from quickvit.model.architecture import Architecture
from quickvit.model.cost import multiply_adds

USUAL_PASSES, USUAL_GRID = 2.15, 16  # the usual budget is this many passes over the photos, at this grid size
MIN_PHOTOS = 500  # a smaller set gets the budget of this many
MIN_GRID, MAX_GRID = 5, 28
TRAINED_GRID, SMALL_PHOTO_GRID, FROZEN_GRID = 9, 6, 20  # at the usual budget
MIN_EPOCHS, MAX_EPOCHS = 0.5, 30
LONG_RUN = 4  # times the usual budget, from which all the blocks but the first are trained
RETRAINING_LR, NUDGING_LR = 5.0, 0.5  # times the lr that suits the weights, for the last block
UPDATES_FOR_A_LARGER_BATCH = 2000


@dataclass(frozen=True)
class Job:
    """The photos, the backbone, and those of the choices that the user has already made."""

    backbone: Architecture
    train: int
    val: int
    test: int  # that have to be scored within the budget
    native_side: float  # in pixels
    val_every: int
    grid_size: int | None = None
    epochs: float | None = None
    frozen_fraction: float | None = None
    rehearsed: int = 0  # photos that are trained on only to measure the speed

    def one_photo(self, grid_size: int) -> int:
        return multiply_adds(replace(self.backbone, image_size=grid_size * self.backbone.patch_size), 0)

    def one_pass(self, grid_size: int) -> float:
        """Over all the photos, which fits the head and scores it."""
        return self.one_photo(grid_size) * (self.train + self.val + self.test)

    def epochs_within(self, budget: float, grid_size: int, frozen_fraction: float) -> float:
        """A block that is trained costs three passes."""
        photo = self.one_photo(grid_size)
        trained = photo * (3 - 2 * frozen_fraction)
        left = budget - self.one_pass(grid_size) - photo * self.val / 2 - trained * self.rehearsed
        return left / (trained * self.train + photo * self.val / self.val_every)

    @property
    def usual_budget(self) -> float:
        """In multiply-adds."""
        return USUAL_PASSES * self.one_photo(USUAL_GRID) * max(self.train + self.val, MIN_PHOTOS)

    def times_the_usual(self, budget: float) -> float:
        """For each photo."""
        return budget / (USUAL_PASSES * self.one_photo(USUAL_GRID) * (self.train + self.val))


@dataclass(frozen=True)
class Recipe:
    """Each field is a setting, but for the lr, which is a multiple of the one that suits the weights."""

    grid_size: int
    epochs: float
    frozen_fraction: float
    relative_lr: float
    label_smoothing: float


def retraining(job: Job, budget: float) -> Recipe:
    """For photos unlike the backbone's own: several epochs on small images. More time goes half to each."""
    ratio = job.times_the_usual(budget)
    frozen = _given(job.frozen_fraction, 1 / 4 if ratio < LONG_RUN else 1 / job.backbone.depth)
    native_grid = max(SMALL_PHOTO_GRID, int(job.native_side / job.backbone.patch_size))
    growth = ratio ** (1 / 4 if ratio > 1 else 1 / 3)  # when time is short, epochs matter more than pixels
    grid = min(max(MIN_GRID, round(TRAINED_GRID * growth)), native_grid, MAX_GRID)
    while grid < MAX_GRID and job.epochs_within(budget, grid, frozen) > MAX_EPOCHS:
        grid += 1
    grid = job.grid_size or grid
    epochs = _given(job.epochs, job.epochs_within(budget, grid, frozen))
    return Recipe(grid, epochs, frozen, RETRAINING_LR, label_smoothing=0.1)


def nudging(job: Job, budget: float, max_grid: int) -> Recipe:
    """For photos that the backbone knows: an epoch or more of small steps in the top blocks, on large images."""
    frozen = _given(job.frozen_fraction, 2 / 3 if job.backbone.depth > 2 else 1 / 2)
    fitting = [grid for grid in _grids(job, max_grid) if job.epochs_within(budget, grid, frozen) >= 1]
    grid = job.grid_size or max(fitting, default=min(_grids(job, max_grid)))
    return Recipe(grid, _given(job.epochs, job.epochs_within(budget, grid, frozen)), frozen, NUDGING_LR, 0.0)


def head_only(job: Job, budget: float, max_grid: int) -> Recipe:
    """The image size at which one pass comes nearest to the budget."""
    nearest = min(_grids(job, max_grid), key=lambda grid: abs(job.one_pass(grid) - budget))
    return replace(nudging(job, budget, max_grid), grid_size=job.grid_size or nearest, epochs=0)


def batch_size_for(photos_seen: float) -> int:
    """Small batches learn most from each photo. Long runs can afford larger ones, which a GPU runs faster."""
    return 2 ** min(6, max(4, int(math.log2(max(1, 2 * photos_seen / UPDATES_FOR_A_LARGER_BATCH)))))


def _grids(job: Job, max_grid: int) -> range:
    """Frozen weights do best at no more than the size that they were trained at."""
    largest = min(max_grid, job.backbone.grid_size)
    return range(min(MIN_GRID, largest), largest + 1)


def _given(value: float | None, default: float) -> float:
    return default if value is None else value
