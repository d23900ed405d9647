"""The learning rate and the image size as plain functions of the update's number, so there is no state to resume."""

import math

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


def training_grid(share_done: float, grid_size: int, start_scale: float) -> int:
    """Patches along each side. There are at most three sizes, since a compiled model needs a graph for each."""
    stage = sum(share_done >= share for share in GROWTH_POINTS) / len(GROWTH_POINTS)
    return max(1, round(grid_size * (start_scale + (1 - start_scale) * stage)))


def cosine_fall(share_done: float) -> float:
    """From 1 to 0."""
    return (1 + math.cos(math.pi * share_done)) / 2
