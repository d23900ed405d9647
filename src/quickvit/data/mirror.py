"""Finds classes that are each other's mirror image, such as left and right arrows, which a flip would merge.

A photo's features are the sum of a symmetric part, which a flip keeps, and an antisymmetric part, which a flip negates.
A model that is trained with flips cannot rely on the second. So it confuses classes that differ in little else.
"""

import math

import numpy as np

from quickvit.data.cache import Photos
from quickvit.data.shapes import describe_both_ways

SAMPLED_PHOTOS, BATCH_SIZE = 1200, 32
MIN_SAMPLE, MAX_SAMPLE = 8, 400  # of one class
MIN_PHOTOS, MAX_CLASSES = 4, 1000  # smaller classes, and those after the largest thousand, are not examined
SHRINKAGE = 2  # times the mean variance: added in every direction before whitening, since the sample is small
PRIOR_PHOTOS = 4  # a small class's variance is pulled towards the usual one, with the weight of this many photos


def mirrored_classes(photos: Photos, labels: np.ndarray) -> tuple[int, int] | None:
    """The two classes that a horizontal flip would most surely confuse, if there are any."""
    samples = _sample(labels)
    if len(samples) < 2:
        return None
    indices = np.concatenate(list(samples.values()))
    counts = np.array([len(sample) for sample in samples.values()], np.float32)
    batches = photos.read(indices[start : start + BATCH_SIZE] for start in range(0, len(indices), BATCH_SIZE))
    kinds = (np.concatenate(kind, axis=1) for kind in zip(*map(describe_both_ways, batches), strict=True))
    evidence = np.max([_evidence(*_split(features), counts) for features in kinds], axis=0)
    first, second = np.unravel_index(np.triu(evidence, 1).argmax(), evidence.shape)
    return (list(samples)[first], list(samples)[second]) if first < second and evidence[first, second] > 1 else None


def _sample(labels: np.ndarray) -> dict[int, np.ndarray]:
    """For each class that is examined, the indices of some of its photos."""
    counts = np.bincount(labels)
    classes = sorted(label for label in np.argsort(-counts, kind="stable")[:MAX_CLASSES] if counts[label] >= MIN_PHOTOS)
    size = np.clip(SAMPLED_PHOTOS // max(1, len(classes)), MIN_SAMPLE, MAX_SAMPLE)
    members, rng = np.split(np.argsort(labels, kind="stable"), counts.cumsum()), np.random.default_rng(0)
    return {int(label): rng.permutation(members[label])[:size] for label in classes}


def _split(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The symmetric and the antisymmetric part, whitened so that background and clutter count for less."""
    plain, flipped = features - features.mean(axis=(0, 1))
    variances, axes = np.linalg.eigh((plain.T @ plain + flipped.T @ flipped) / (2 * len(plain)))
    whiten = axes / np.sqrt(variances + SHRINKAGE * variances.mean() + 1e-9)
    return (plain + flipped) / 2 @ whiten, (plain - flipped) / 2 @ whiten


def _evidence(symmetric: np.ndarray, antisymmetric: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """[classes, classes]: over 1 where a flip confuses the pair. The more pairs there are, the more chance explains."""
    log_pairs = math.log(math.comb(len(counts), 2))
    means, noise = _means_and_noise(antisymmetric, counts)
    symmetric_means, symmetric_noise = _means_and_noise(symmetric, counts)
    kept, lost = _squared_distances(symmetric_means, symmetric_means), _squared_distances(means, means)

    # Either one class, once flipped, lies much nearer to the other than it did, and surely faces the other way...
    before = kept + lost - symmetric_noise - noise
    after = kept + _squared_distances(means, -means) - symmetric_noise - noise
    mirrored = (after < before / 2) * _opposition(antisymmetric, means, counts) / (2 + math.sqrt(2 + 2 * log_pairs))
    # ...or, as before a fixed camera whose backdrop is the same for both, nearly all their difference is lost.
    cancelled = lost / (np.maximum(kept, noise) + 1e-6) / (3 + log_pairs / 2)
    return np.maximum(mirrored, cancelled)


def _opposition(antisymmetric: np.ndarray, means: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """[classes, classes]: by how many standard errors each class's photos point away from the other's mean."""
    projections = antisymmetric @ means.T  # [N, classes]
    mean, sizes = _class_means(projections, counts), counts[:, None]
    variance = (_class_means(projections**2, counts) - mean**2).clip(min=0) * sizes / (sizes - 1)
    variance = ((sizes - 1) * variance + PRIOR_PHOTOS * np.median(variance, axis=0)) / (sizes - 1 + PRIOR_PHOTOS)
    scores = -mean / np.sqrt(variance / sizes + 1e-9)
    return np.minimum(scores, scores.T)


def _means_and_noise(features: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each class's mean; and for each pair, the squared distance that sampling alone puts between their means."""
    means = _class_means(features, counts)
    errors = (_class_means(features**2, counts) - means**2).sum(axis=1) / (counts - 1)
    return means, errors[:, None] + errors


def _class_means(rows: np.ndarray, counts: np.ndarray) -> np.ndarray:
    return np.stack([part.mean(axis=0) for part in np.split(rows, counts.cumsum()[:-1].astype(int))])


def _squared_distances(these: np.ndarray, those: np.ndarray) -> np.ndarray:
    return (these**2).sum(axis=1)[:, None] + (those**2).sum(axis=1) - 2 * these @ those.T
