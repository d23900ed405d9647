"""Fits the tests of model/familiarity.py to val, so that about 97% of photos like val's pass them."""

import math
from statistics import NormalDist

import numpy as np
import torch
from torch import Tensor

from quickvit.data.dataset import PhotoFolder
from quickvit.model.familiarity import Observation, evidence

MARKED_SHARE = 0.015  # of familiar photos, by each of the two tests
MIN_REFERENCE, MAX_VAL = 128, 2000  # photos
FOLDS = 8
SHRINKAGE = 1.0  # mean variances, added in every direction, since there may be fewer photos than dimensions
MIN_SPREAD = 0.05  # of any evidence, so that rounding cannot mark a photo where all of val looks the same


def companions(train: PhotoFolder, val: PhotoFolder) -> np.ndarray:
    """The training photos that join val in saying what is familiar, where val has few of a class, or none."""
    strata = np.unique(train.strata)
    lacking = math.ceil(MIN_REFERENCE / len(strata)) - np.bincount(val.strata, minlength=strata[-1] + 1)
    return np.sort(np.concatenate([np.flatnonzero(train.strata == s)[: max(0, lacking[s])] for s in strata]))


def fit_familiarity(val: Observation, families: np.ndarray, others: Tensor, is_multi_label: bool) -> dict[str, Tensor]:
    """`families` has a number for each val photo's, and `others` are the descriptors of the companions."""
    chosen = np.argsort(families, kind="stable")[:: math.ceil(len(families) / MAX_VAL)]
    logits, descriptors = (part[chosen] for part in val)
    # Each val photo is measured against a fit without its own family, as a new photo will be.
    folds = torch.from_numpy(np.unique(families[chosen], return_inverse=True)[1] % FOLDS)
    parts = []
    for is_held in (folds == fold for fold in folds.unique()):
        rest = torch.cat([descriptors[~is_held], others])
        parts.append(evidence(Observation(logits[is_held], descriptors[is_held]), *_cloud(rest, descriptors)))
    found = torch.cat(parts)
    # The first test is for another kind of photo. The second also asks that some class fits well, to find new classes.
    weights = torch.tensor([[1.0, 1.0], [0.0, 1.0], [0.0, 0.0 if is_multi_label else -1.0]])
    weights /= found.std(dim=0, correction=0).clamp(min=MIN_SPREAD)[:, None]
    centres, whitening = _cloud(torch.cat([descriptors, others]), descriptors)
    return {"centres": centres, "whitening": whitening, "weights": weights, "limits": _limits(found @ weights)}


def _cloud(descriptors: Tensor, fallback: Tensor) -> tuple[Tensor, Tensor]:
    """[N, 2, D] -> the centres, and the matrices that make the cloud round each of them a ball."""
    descriptors = descriptors if len(descriptors) else fallback
    centres = descriptors.mean(dim=0)
    offsets = (descriptors - centres).transpose(0, 1)
    covariance, identity = offsets.mT @ offsets / len(descriptors), torch.eye(centres.shape[1])
    added = SHRINKAGE * offsets.square().mean(dim=(1, 2), keepdim=True) + 1e-9
    factor = torch.linalg.cholesky(covariance + added * identity)
    return centres, torch.linalg.solve_triangular(factor, identity, upper=False).mT.contiguous()


def _limits(scores: Tensor) -> Tensor:
    """A quantile of few photos is often too low by luck, so it is never put under what a bell curve predicts."""
    count, z = len(scores), NormalDist().inv_cdf(1 - MARKED_SHARE)
    student_t = z * (1 + (z**2 + 1) / (4 * max(1, count - 1)))  # to first order
    spread = scores.std(dim=0, correction=min(1, count - 1)).clamp(min=1) * math.sqrt(1 + 1 / count)
    return scores.quantile(1 - MARKED_SHARE, dim=0).maximum(scores.mean(dim=0) + student_t * spread)
