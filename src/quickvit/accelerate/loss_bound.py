"""How much accuracy a faster model will lose on unseen photos, judged from a few hundred val photos.

Counting mistakes is too noisy there: one photo in 400 is a quarter of a point. So each photo on which the two models
disagree counts by its expected loss: the chance that the original is right, less the chance that the new one is. That
needs no label, so unlabelled photos count too, and so do other views of the val photos.
With several labels a photo, the loss is of mean average precision, as the val labels show it.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from quickvit.inference.cascade import margin
from quickvit.metrics.intervals import Z_95
from quickvit.metrics.multi_label import MultiLabelScores
from quickvit.task import Task

STANDARD_ERRORS = 2.5  # of margin. The usual 1.6 is too little, since the luckiest of many plans gets picked
UNSEEN_LOSS = 0.5  # val may hold no costly disagreement by luck, so one more photo with this loss is always counted
TRUSTS = torch.linspace(0, 0.9, 10)
TRUST_QUANTILE = 0.05
THRESHOLDS = 200
STEADY_THRESHOLDS = 20  # in a row must be within the loss, so that one is not chosen by luck
PRIOR_ROUNDS = 20


@dataclass(frozen=True)
class Reference:
    """The original's answers. The rows are the val photos, and then any images that have no label."""

    logits: Tensor  # [rows, classes], calibrated
    labels: Tensor  # of the first rows
    families: np.ndarray  # [rows]: a number that a photo shares with its views and relatives, which fail together
    photos: int  # different ones, among the rows
    is_balanced: bool = False

    @property
    def class_counts(self) -> np.ndarray:
        if self.labels.ndim == 2:
            return self.labels.sum(dim=0).numpy()
        return self.labels.bincount(minlength=self.logits.shape[1]).numpy()


@dataclass(frozen=True)
class Trial:
    """One stage, on every row of the reference."""

    name: str
    divergence: float  # of its probabilities from the original's: a far steadier measure than a count of mistakes
    margins: np.ndarray  # the likeliest class's lead over the next
    expected_losses: np.ndarray
    real_losses: np.ndarray  # of val: a photo's weight where only the original is right, and minus that if the reverse


@dataclass(frozen=True)
class Plan:
    first: Trial
    second: Trial | None
    threshold: float
    passed_on: float  # share of the photos that go to the second stage
    seconds: float  # a photo
    worst_seconds: float
    expected_loss: float
    loss_bound: float
    val_loss: float
    is_within: bool


def class_weights(counts: np.ndarray, is_balanced: bool) -> np.ndarray:
    """What one photo of each class counts for. With balanced accuracy, each class adds up to the same."""
    if not is_balanced:
        return np.ones(len(counts))
    return np.where(counts > 0, counts.sum() / np.count_nonzero(counts) / counts.clip(min=1), 0)


def typical_weight(counts: np.ndarray, is_balanced: bool) -> float:
    """The root mean square over the photos, which is what widens a standard error."""
    return math.sqrt(np.average(class_weights(counts, is_balanced) ** 2, weights=counts))


def make_trial(name: str, logits: Tensor, task: Task, reference: Reference) -> Trial:
    """`logits` are already calibrated."""
    labels, answers = reference.labels, task.probabilities(reference.logits)
    divergence = (task.loss(logits, answers) - task.loss(reference.logits, answers)).mean().item()
    if task.is_multi_label:
        # Nearly every photo is unsure of some label, so a second stage would not pay: with equal margins there is none.
        losses = _photo_scores(task, reference.logits, labels) - _photo_scores(task, logits, labels)
        return Trial(name, divergence, np.zeros(len(labels)), losses, losses)
    rows, ours, theirs = torch.arange(len(logits)), logits.argmax(dim=1), reference.logits.argmax(dim=1)
    chances = _chances(logits, reference).numpy()
    worth = chances * class_weights(reference.photos * chances.mean(axis=0), reference.is_balanced)
    weights = class_weights(reference.class_counts, reference.is_balanced)[labels.numpy()]
    gaps = (theirs[: len(labels)] == labels).long() - (ours[: len(labels)] == labels).long()
    margins = margin(logits.softmax(dim=1).numpy())
    return Trial(name, divergence, margins, worth[rows, theirs] - worth[rows, ours], gaps.numpy() * weights)


def _photo_scores(task: Task, logits: Tensor, labels: Tensor) -> np.ndarray:
    probabilities = task.probabilities(logits).numpy()
    classes = [""] * logits.shape[1]
    return MultiLabelScores(classes, [], labels.numpy(), probabilities, task.applies(probabilities)).photo_scores


def _chances(logits: Tensor, reference: Reference) -> Tensor:
    """Of each class being the true one. The new model gets no more say than the labels prove that it deserves."""
    labels, theirs, ours = reference.labels, _with_priors(reference.logits, reference), _with_priors(logits, reference)
    blends = (torch.lerp(theirs[: len(labels)], ours[: len(labels)], trust) for trust in TRUSTS)
    misfits = torch.stack([F.cross_entropy(blend, labels, reduction="sum") for blend in blends])
    trust = TRUSTS[((-misfits).softmax(dim=0).cumsum(dim=0) < TRUST_QUANTILE).sum()]
    return torch.lerp(theirs, ours, trust).softmax(dim=1)


def _with_priors(logits: Tensor, reference: Reference) -> Tensor:
    """A balanced loss trains a model as if all classes were equally common. This gives them val's shares again."""
    counts = torch.from_numpy(reference.class_counts) + 0.5
    for _ in range(PRIOR_ROUNDS if reference.is_balanced else 0):
        logits = logits + (counts / (logits[: len(reference.labels)].softmax(dim=1).sum(dim=0) + 0.5)).log()
    return logits


def loss_bounds(losses: np.ndarray, reference: Reference) -> np.ndarray:
    """[plans, rows] expected losses -> [plans]. Each family counts as one draw."""
    order = reference.families.argsort()
    starts = np.unique(reference.families[order], return_index=True)[1]
    means, unseen = losses.mean(axis=1), UNSEEN_LOSS / reference.photos
    surprises = (losses[:, order] - means[:, None]) / len(order)
    by_family = (np.add.reduceat(surprises, starts, axis=1) ** 2).sum(axis=1) * len(starts) / (len(starts) - 1)
    variances = np.maximum(by_family, (surprises**2).sum(axis=1))  # a few families may agree by luck
    weight = typical_weight(reference.class_counts, reference.is_balanced)
    return means + unseen + STANDARD_ERRORS * np.sqrt(variances + (weight * unseen) ** 2)


def photos_needed(max_loss: float, weight: float) -> int:
    """With fewer, not even a model that agrees on every photo could be trusted. `weight` is the typical one."""
    return math.ceil(UNSEEN_LOSS * (1 + STANDARD_ERRORS * weight) / max_loss)


@dataclass(frozen=True)
class Planner:
    reference: Reference
    seconds: Mapping[str, float]  # that each trial's model takes for a photo, by its name
    max_loss: float

    def plan(self, first: Trial, second: Trial | None, min_threshold: float = 0.0) -> Plan:
        """A second stage gets the lowest threshold that is within the loss, along with the next few above it.

        Much higher ones need not be: a student that is sometimes right where the original is wrong loses that gain.
        """
        then, thresholds = second or first, np.array([0.0])
        if second:
            steps = np.quantile(first.margins, np.linspace(0, 1, THRESHOLDS + 1)[1:])
            thresholds = np.unique(np.append(steps, 0).clip(min=min_threshold))
        are_unsure = first.margins < thresholds[:, None]  # [thresholds, rows]
        losses = np.where(are_unsure, then.expected_losses, first.expected_losses)
        bounds = loss_bounds(losses, self.reference)
        runs = (bounds[start : start + STEADY_THRESHOLDS] for start in range(len(bounds)))
        chosen = next((start for start, run in enumerate(runs) if run.max() <= self.max_loss), -1)
        passed_on, count = are_unsure[chosen].mean(), len(first.real_losses)
        threshold = float(thresholds[chosen]) if passed_on or min_threshold else 0.0

        real_losses = np.where(are_unsure[chosen, :count], then.real_losses, first.real_losses)
        # The paired 95% interval, with one more photo lost and one more gained than were seen (Bonett and Price).
        mean, mean_square = real_losses.sum() / (count + 2), ((real_losses**2).sum() + 2) / (count + 2)
        least_loss = mean - Z_95 * np.sqrt((mean_square - mean**2) / (count + 2))
        return Plan(
            first=first,
            second=second if threshold else None,
            threshold=threshold,
            passed_on=passed_on,
            seconds=self.seconds[first.name] + passed_on * self.seconds[then.name],
            worst_seconds=self.seconds[first.name] + bool(threshold) * self.seconds[then.name],
            expected_loss=losses[chosen].mean(),
            loss_bound=bounds[chosen],
            val_loss=real_losses.mean(),
            is_within=max(bounds[chosen], least_loss) <= self.max_loss,  # the labels can veto the probabilities
        )

    def best_plan(self, first: Trial, trials: list[Trial]) -> Plan:
        """The fastest plan that starts with `first` and is within the loss; or else that stage alone."""
        slower = (second for second in trials if self.seconds[second.name] > self.seconds[first.name])
        plans = [self.plan(first, second) for second in (None, *slower)]
        return min((plan for plan in plans if plan.is_within), key=lambda plan: plan.seconds, default=plans[0])
