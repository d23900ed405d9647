"""What can be wrong with a photo, apart from its label."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from quickvit.data.cache import Cache, Photos
from quickvit.data.duplicates import join
from quickvit.data.families import find_families
from quickvit.data.leaks import Found
from quickvit.data.loader import in_batches

MAX_BLANK_RANGE = 3  # grey levels, in the photo's thumbnail
BLURRED_SHARE, BLURRED_DEVIATIONS = 0.4, 2.5  # of the set's usual sharpness; and in its usual spread
OUTLIER_DEVIATIONS = 3.5
CHUNK = 4096


def find_oddities(splits: list[Photos], sharpness: np.ndarray, remoteness: np.ndarray) -> dict[str, np.ndarray]:
    """The photos of each kind, the plainest case first. A photo is of one kind at most."""
    ranges = np.concatenate([np.ptp(photos.facts["grey"], axis=1) for photos in splits])
    is_blank, softness, distance = ranges <= MAX_BLANK_RANGE, -_deviations(sharpness), _deviations(remoteness)
    is_blurred = ~is_blank & (softness > BLURRED_DEVIATIONS) & (sharpness < BLURRED_SHARE * np.median(sharpness))
    is_outlier = ~(is_blank | is_blurred) & (distance > OUTLIER_DEVIATIONS)
    kinds = {"outlier": (is_outlier, -distance), "blank": (is_blank, ranges), "blurred": (is_blurred, sharpness)}
    return {
        kind: np.flatnonzero(is_so)[np.argsort(rank[is_so], kind="stable")] for kind, (is_so, rank) in kinds.items()
    }


def _deviations(values: np.ndarray) -> np.ndarray:
    """Of the logarithms, from their median, in standard deviations that the odd photos themselves cannot move."""
    offsets = np.log(values.clip(min=1e-9))
    offsets -= np.median(offsets)
    return offsets / max(1.4826 * np.median(np.abs(offsets)), 0.05)


def mixed_families(splits: list[Photos], found: Found, cache: Cache) -> list[np.ndarray]:
    """Copies and twins whose labels differ. Training's own search links only photos of one class."""
    everyone = np.arange(len(found.paths))
    twins = found.twins if found.labels.ndim == 2 else find_families(splits, np.zeros_like(everyone), cache).twins
    pairs = np.concatenate([twins, np.stack([everyone, found.copies], axis=1)])
    differ = (found.labels[pairs[:, 0]] != found.labels[pairs[:, 1]]).reshape(len(pairs), -1).any(axis=1)
    groups, members = join(everyone, pairs[differ]), np.unique(pairs[differ])
    members = members[np.argsort(groups[members], kind="stable")]
    return np.split(members, np.flatnonzero(np.diff(groups[members])) + 1) if len(members) else []


def nearest_photos(feature_sets: list[Tensor], photos: np.ndarray, count: int) -> np.ndarray:
    """[photos, count]: the most alike of all the others, by the cosine of these features."""
    chunks = in_batches(np.arange(len(feature_sets[0])), CHUNK)
    means = [features[:: len(chunks)].float().mean(dim=0) for features in feature_sets]

    def directions(rows: np.ndarray) -> Tensor:
        return torch.cat(
            [F.normalize(each[rows] - mean) for each, mean in zip(feature_sets, means, strict=True)], dim=1
        )

    queries = directions(photos)
    likeness = torch.cat([queries @ directions(rows).T for rows in chunks], dim=1)
    likeness[np.arange(len(photos)), photos] = -torch.inf
    return likeness.topk(min(count, likeness.shape[1] - 1)).indices.numpy()
