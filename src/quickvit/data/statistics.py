"""Numbers that describe a whole training set."""

import numpy as np

from quickvit.data.deep import ValueRange

MIN_STD = 0.01  # a colour that never varies must not be divided by zero
IMBALANCE_RATIO = 3
MIN_FILLED_SHARE = 1 / 4  # a set that fills less of a range would get under 64 of the 256 levels
MARGIN = 0.1  # at each end of a fitted range, so that a speck beyond it stands out from the brightest background
STRAY_SPANS = 2


def mean_and_std(facts: np.ndarray) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Of red, green and blue, over a grid of pixels in every training photo."""
    mean, mean_square = facts["moments"].mean(axis=0, dtype=np.float64).T
    std = np.sqrt((mean_square - mean**2).clip(min=MIN_STD**2))
    return tuple(mean.round(6).tolist()), tuple(std.round(6).tolist())


def shared_value_range(facts: np.ndarray) -> ValueRange | None:
    """One range for all the deep images, if their type's own would leave them with little contrast, or clip them."""
    deep = facts[np.isfinite(facts["deep_range"]).all(axis=1)]
    if not len(deep):
        return None
    ranges, has_floats = deep["deep_range"].astype(np.float64), deep["has_floats"]
    low, high = _without_strays(ranges / np.where(has_floats, 1, 65535)[:, None])  # as shares of the type's range
    if low >= 0 and high <= 1 and (high - low > MIN_FILLED_SHARE or high == low):
        return None
    low, high = _without_strays(ranges)
    top = 2.0 ** int(high).bit_length() - 1  # 4,095 for a 12-bit sensor
    if not has_floats.any() and low >= 0 and high - low > MIN_FILLED_SHARE * top:
        return 0.0, top
    margin = MARGIN * (high - low or abs(low))
    return low - margin, high + margin


def _without_strays(ranges: np.ndarray) -> ValueRange:
    """The range that covers these, [N, 2], but for the few photos with a spot far beyond all the others."""
    lows, highs = ranges.T
    low, high = np.quantile(lows, 0.1, method="higher"), np.quantile(highs, 0.9, method="lower")
    reach = STRAY_SPANS * (high - low) if high > low else np.inf
    counts = (ranges >= low - reach) & (ranges <= high + reach)
    # A whole picture that is darker or brighter than the others is no stray, and must not come out blank.
    counts[(lows < highs) & ((highs < low) | (lows > high))] = True
    return float(ranges[counts].min()), float(ranges[counts].max())


def is_imbalanced(counts: np.ndarray) -> bool:
    return bool(counts.max() >= IMBALANCE_RATIO * counts.min())
