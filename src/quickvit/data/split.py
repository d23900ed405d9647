"""Who is held out when there is no val folder. The choice follows from the photos' content and the seed alone."""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from quickvit.data.cache import digest


def hold_out(
    labels: np.ndarray, groups: np.ndarray, digests: np.ndarray, is_seen: np.ndarray, fraction: float, seed: int
) -> np.ndarray:
    """[N] whether each photo goes to val: about `fraction` of each class, in whole families.

    `is_seen` marks the families that the weights have been trained on, which stay in train.
    Adding photos moves few others.
    """
    sizes = np.bincount(labels)
    wanted = np.minimum(np.maximum(1, np.round(fraction * sizes)), sizes - 1).astype(int).tolist()
    held, is_val = [0] * len(sizes), np.zeros(len(labels), bool)
    too_large = []
    for members in _families_in_order(groups, digests, seed, skip=is_seen):
        counts = Counter(labels[members].tolist())
        if all(held[label] + count <= wanted[label] for label, count in counts.items()):
            is_val[members] = True
            for label, count in counts.items():
                held[label] += count
            if held == wanted:
                break
        elif len(members) > 1:
            too_large.append((members, counts))

    # A class that has only large families still needs some val photos, as long as most stay to train on.
    for members, counts in sorted(too_large, key=lambda family: len(family[0])):
        is_needed = any(2 * held[label] < wanted[label] for label in counts)
        if is_needed and all(2 * (held[label] + count) <= sizes[label] for label, count in counts.items()):
            is_val[members] = True
            for label, count in counts.items():
                held[label] += count
    return is_val


def _families_in_order(groups: np.ndarray, digests: np.ndarray, seed: int, skip: np.ndarray) -> Iterator[np.ndarray]:
    """Each family's indices. A family is known by the smallest of its digests, which the seed scrambles."""
    scrambled = (family_digests(groups, digests).view(np.uint64) ^ np.uint64(digest(seed))) * np.uint64(
        digest(seed, 1) | 1
    )
    order = np.flatnonzero(~skip)
    order = order[np.lexsort((groups[order], scrambled[order]))]
    starts = np.flatnonzero(np.diff(groups[order], prepend=-1, append=-1)).tolist()
    return (order[start:end] for start, end in pairwise(starts))


def family_digests(groups: np.ndarray, digests: np.ndarray) -> np.ndarray:
    smallest = np.full(groups.max() + 1, np.iinfo(np.int64).max)
    np.minimum.at(smallest, groups, digests)
    return smallest[groups]
