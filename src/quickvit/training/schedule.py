"""The learning rate as a plain function of the update's number, so that resuming has no state to restore."""

import math

START_LR = 1e-6


def learning_rate(update: int, total_updates: int, peak: float, warmup_fraction: float) -> float:
    """A straight climb to the peak, then half a cosine down to zero."""
    warmup = round(warmup_fraction * total_updates)
    if update < warmup:
        start = min(START_LR, peak)
        return start + (peak - start) * update / warmup
    return peak * cosine_fall((update - warmup) / (total_updates - warmup))


def cosine_fall(share_done: float) -> float:
    """From 1 to 0."""
    return (1 + math.cos(math.pi * share_done)) / 2
