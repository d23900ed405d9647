"""What all the other photos say about each photo's label.

A ridge regression is fitted to each set of features. A formula gives what it would have answered without any one family
of photos, so nothing is fitted twice, and the time grows in step with the photos. A cross-validated discriminant adds
its answers, and a few weights blend them all.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from quickvit.data.loader import in_batches
from quickvit.task import Task, task_for
from quickvit.transfer.discriminant import Discriminant

PENALTY = 0.3  # on the squared weights, for features whose squares add up to about 1
WRONG_SHARE = 0.05  # of the labels, assumed while blending, so that the wrong ones do not pull on the weights
CHUNK, MAX_FAMILY, BLENDED_PHOTOS = 2048, 256, 4000  # a larger family is left out in parts
FOLDS, SHRINKAGE = 10, 0.3
DISCRIMINANT_SCALE = 0.03  # brings its logits to about the size of a regression's answers


class Verdicts(NamedTuple):
    doubt: np.ndarray  # [N]: minus the log of the probability of the photo's label; or of its least likely one
    suggested: np.ndarray  # in the form of the labels
    remoteness: np.ndarray  # [sets of features, N]: the squared Mahalanobis distance from the other photos


class Ridge:
    def __init__(self, features: Tensor, labels: Tensor, classes: int) -> None:
        self.features, self.labels, self.classes = features, labels, classes
        chunks, width = in_batches(np.arange(len(features)), CHUNK), features.shape[1]
        self.mean = sum(features[rows].float().sum(dim=0) for rows in chunks) / torch.tensor(len(features))
        squares = torch.stack([(features[rows].float() - self.mean).square().sum(dim=0) for rows in chunks]).sum(dim=0)
        self.scale = (width * squares / len(features)).clamp(min=1e-8).rsqrt()
        gram, products = PENALTY * torch.eye(width + 1, dtype=torch.float64), torch.zeros(width + 1, classes)
        for rows in chunks:
            inputs = self.inputs(rows)
            gram += inputs.T @ inputs
            products += inputs.T @ self.targets(rows)
        self.whitening = torch.linalg.solve_triangular(
            torch.linalg.cholesky(gram), torch.eye(width + 1).double(), upper=False
        ).T.float()
        self.weight = self.whitening.T @ products

    def inputs(self, rows: np.ndarray) -> Tensor:
        """With a column of ones, for the bias."""
        return F.pad((self.features[rows].float() - self.mean) * self.scale, (0, 1), value=1.0)

    def targets(self, rows: np.ndarray) -> Tensor:
        return (self.labels[rows] if self.labels.ndim == 2 else F.one_hot(self.labels[rows], self.classes)).float()

    def left_out(self, families: np.ndarray) -> tuple[Tensor, Tensor]:
        """[F, size] rows -> [F * size, classes] answers, and each photo's distance, both without its family."""
        rows, shape = families.ravel(), families.shape
        whitened, targets = (
            (self.inputs(rows) @ self.whitening).unflatten(0, shape),
            self.targets(rows).unflatten(0, shape),
        )
        inflation = torch.linalg.inv(torch.eye(shape[1]) - whitened @ whitened.mT)
        answers = targets - inflation @ (targets - whitened @ self.weight)
        return answers.flatten(0, 1), inflation.diagonal(dim1=1, dim2=2).flatten() - 1


class CrossValidatedDiscriminant:
    """With many classes and few photos of each, it is far more accurate than a regression."""

    def __init__(self, features: Tensor, labels: Tensor, classes: int, families: np.ndarray) -> None:
        _, firsts, family = np.unique(families, return_index=True, return_inverse=True)
        turns = labels.numpy()[firsts].argsort(kind="stable").argsort()  # each class is dealt out over the folds
        self.features, self.folds = features, turns[family] % FOLDS
        others = [self.folds != fold for fold in range(FOLDS)]
        self.heads = [Discriminant(features[rows].float(), labels[rows], classes).head(SHRINKAGE) for rows in others]

    def left_out(self, rows: np.ndarray) -> Tensor:
        logits = torch.stack([F.linear(self.features[rows].float(), *head) for head in self.heads])
        return DISCRIMINANT_SCALE * logits[torch.from_numpy(self.folds[rows]), torch.arange(len(rows))]


def judge(feature_sets: list[Tensor], labels: np.ndarray, classes: int, families: np.ndarray) -> Verdicts:
    truth, task = torch.from_numpy(labels), task_for(labels)
    ridges = [Ridge(features, truth, classes) for features in feature_sets]
    can_discriminate = not task.is_multi_label and len(np.unique(families)) >= FOLDS
    rivals = [CrossValidatedDiscriminant(feature_sets[0], truth, classes, families)] if can_discriminate else []

    def answers(batch: np.ndarray) -> tuple[Tensor, Tensor]:
        """[photos, classes, models], and [sets of features, photos]"""
        scores, distances = zip(*(ridge.left_out(batch) for ridge in ridges), strict=True)
        return torch.stack([*scores, *(each.left_out(batch.ravel()) for each in rivals)], dim=2), torch.stack(distances)

    is_sampled = np.random.default_rng(0).random(families.max() + 1)[families] < BLENDED_PHOTOS / len(labels)
    sample = list(_batches(families, np.flatnonzero(is_sampled | (families == families[0]))))
    sampled_labels = truth[np.concatenate([batch.ravel() for batch in sample])]
    weights, bias = _blend(torch.cat([answers(batch)[0] for batch in sample]), sampled_labels, task)

    verdicts = Verdicts(np.zeros(len(labels)), np.zeros_like(labels), np.zeros((len(ridges), len(labels))))
    for batch in _batches(families, np.arange(len(labels))):
        rows, (scores, distances) = batch.ravel(), answers(batch)
        logits = scores @ weights + bias
        said = task.applies(task.probabilities(logits).numpy())
        verdicts.doubt[rows] = -_log_chances(logits, truth[rows]).amin(dim=1).numpy()
        verdicts.suggested[rows] = said if task.is_multi_label else said.argmax(axis=1)
        verdicts.remoteness[:, rows] = distances.numpy()
    return verdicts


def _batches(families: np.ndarray, rows: np.ndarray) -> Iterator[np.ndarray]:
    """[F, size]: the rows of families that are equally large."""
    rows = rows[np.argsort(families[rows], kind="stable")]
    by_size: dict[int, list[np.ndarray]] = {}
    for family in np.split(rows, np.flatnonzero(np.diff(families[rows])) + 1):
        for part in in_batches(family, MAX_FAMILY):
            by_size.setdefault(len(part), []).append(part)
    for size, parts in by_size.items():
        yield from in_batches(np.stack(parts), CHUNK // size)


def _log_chances(logits: Tensor, labels: Tensor) -> Tensor:
    """[N, 1], of each photo's class; or with several labels, [N, classes], of each yes and each no."""
    if labels.ndim == 2:
        return F.logsigmoid(torch.where(labels, logits, -logits))
    return logits.log_softmax(dim=1).gather(1, labels[:, None])


def _blend(scores: Tensor, labels: Tensor, task: Task) -> tuple[Tensor, Tensor]:
    """A weight for each model, never under 0. With several labels, also a bias for each class."""
    roots, bias = torch.ones(scores.shape[2], requires_grad=True), torch.zeros(scores.shape[1], requires_grad=True)
    by_chance = WRONG_SHARE / scores.shape[1]

    def loss() -> Tensor:
        roots.grad = bias.grad = None
        logits = scores @ roots.square() + bias * task.is_multi_label
        value = -((1 - by_chance) * _log_chances(logits, labels).exp() + by_chance).log().sum(dim=1).mean()
        value = value + (roots.square().sum() + bias.square().mean()) / (10 * len(labels))  # where all agree, no limit
        value.backward()
        return value.detach()

    torch.optim.LBFGS([roots, bias], max_iter=40, line_search_fn="strong_wolfe").step(loss)
    return roots.detach().square(), bias.detach()
