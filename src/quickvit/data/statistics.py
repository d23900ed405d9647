"""Numbers that describe a whole training set."""

import numpy as np

from quickvit.data.image import ValueRange

MIN_STD = 0.01  # a colour that never varies must not be divided by zero
IMBALANCE_RATIO = 3


def mean_and_std(facts: np.ndarray) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Of red, green and blue, over a grid of pixels in every training photo."""
    mean, mean_square = facts["moments"].mean(axis=0, dtype=np.float64).T
    std = np.sqrt((mean_square - mean**2).clip(min=MIN_STD**2))
    return tuple(mean.round(6).tolist()), tuple(std.round(6).tolist())


def shared_value_range(facts: np.ndarray) -> ValueRange | None:
    """One range for all the deep grey images, if their type's own would leave them nearly black, or clip them."""
    deep = facts[np.isfinite(facts["deep_range"]).all(axis=1)]
    if not len(deep):
        return None
    low, high = float(deep["deep_range"][:, 0].min()), float(deep["deep_range"][:, 1].max())
    floats = deep["deep_range"][deep["has_floats"]]
    integers = deep["deep_range"][~deep["has_floats"]]
    if (floats < 0).any() or (floats > 1).any() or (integers < 0).any() or (integers > 65535).any():
        return low, max(high, low + abs(low) * 1e-3)
    if len(integers) and not len(floats) and high < 2**12:
        return 0.0, float(2 ** max(int(high).bit_length(), 1) - 1)
    return None


def is_imbalanced(counts: np.ndarray) -> bool:
    return bool(counts.max() >= IMBALANCE_RATIO * counts.min())
