"""A stage of a cascade is a model at some image size. Every stage takes the original's pixels, and resizes them."""

import math
from dataclasses import replace

from quickvit.checkpoint import Checkpoint
from quickvit.model.cost import multiply_adds

MAX_ENLARGEMENT = 1.2  # of the original's pixels. A larger image would add patches, but no detail


def at_grid(model: Checkpoint, grid_size: int) -> Checkpoint:
    """With this many patches a side, all of them kept, and one view."""
    resized = model.plain().at_size(grid_size * model.architecture.patch_size)
    preprocessing = resized.preprocessing.shrunk_from(model.preprocessing.view.image_size)
    return replace(resized, preprocessing=preprocessing, training=None, familiarity=None)


def grid_for(model: Checkpoint, cost: float) -> int:
    """The grid size at which a photo takes nearest to this many multiply-adds."""
    architecture, patch_size = model.plain().architecture, model.architecture.patch_size
    largest = min(architecture.grid_size, int(MAX_ENLARGEMENT * model.preprocessing.view.image_size / patch_size))

    def misfit(grid_size: int) -> float:
        return abs(math.log(multiply_adds(replace(architecture, image_size=grid_size * patch_size), 0) / cost))

    return min(range(1, max(1, largest) + 1), key=misfit)
