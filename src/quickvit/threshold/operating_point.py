"""Picks the probability from which a class is given, so that its recall will hold on new photos, and not only on val.

Of N val photos of the class, new photos fall below the lowest about once in N + 1, whatever the model. The binomial
distribution turns that into a bound for any rank (Neyman-Pearson classification).
"""

import math

import numpy as np

CONFIDENCE = 0.95
TINY = 1e-30  # float32 probabilities go no lower


def photos_needed(recall: float) -> int:
    """With fewer, not even a cut-off that catches every one of them shows this recall."""
    return math.ceil(math.log(1 - CONFIDENCE) / math.log(recall))


def highest_recall(count: int) -> float:
    return (1 - CONFIDENCE) ** (1 / max(1, count))


def independent_photos(probabilities: np.ndarray, families: np.ndarray) -> int:
    """Shots of one object get alike answers, so together they tell less than as many separate photos would."""
    _, places, counts = np.unique(probabilities, return_inverse=True, return_counts=True)
    ranks = (counts.cumsum() - counts / 2)[places] - len(places) / 2
    _, family, sizes = np.unique(families, return_inverse=True, return_counts=True)
    fewest = round(len(ranks) ** 2 / max(1, int(sizes @ sizes)))  # Kish's count, if all shots got one answer
    if not ranks.any() or len(sizes) < 3:
        return fewest
    # A large family pulls the mean towards itself, which hides how far it lies from the others.
    offsets = np.bincount(family, ranks) * (len(ranks) - 1) / (len(ranks) - sizes)
    design_effect = np.square(offsets).sum() / np.square(ranks).sum()
    return max(fewest, round(len(ranks) / max(1, design_effect)))


def allowed_misses(count: int, recall: float) -> int:
    """The most that a cut-off may miss of so many photos. -1 if they are too few."""
    misses = np.arange(count)
    ratios = np.log((count - misses) / (misses + 1) * (1 - recall) / recall)
    chances = np.exp(count * math.log(recall) + np.concatenate([[0], ratios.cumsum()]))  # of 0, 1, 2 ... misses
    return int((chances.cumsum() <= 1 - CONFIDENCE).sum()) - 1


def choose_cutoff(probabilities: np.ndarray, is_class: np.ndarray, families: np.ndarray, recall: float) -> float | None:
    """From val's probabilities of the class. None if val has too few photos of it."""
    own, others = np.sort(probabilities[is_class]).astype(float), probabilities[~is_class].astype(float)
    count = independent_photos(probabilities[is_class], families[is_class])
    if (misses := allowed_misses(count, recall)) < 0:
        return None
    highest = own[misses * len(own) // count]
    # Down to the next photo of another class, a lower cut-off costs nothing. It goes midway between that photo and
    # the next of its own, in log odds, which also leaves room for an export's rounding.
    below = others[others < highest].max(initial=0)
    above = own[own > below].min(initial=highest)
    odds = math.prod(max(TINY, each) / max(1e-7, 1 - each) for each in (below, above)) ** 0.5
    return float(min(highest, odds / (1 + odds)))
