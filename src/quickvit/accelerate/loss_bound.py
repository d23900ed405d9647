"""How much accuracy a faster model will lose on unseen photos, judged from a few hundred val photos.

Counting mistakes is too noisy there: one photo in 400 is a quarter of a point. So each photo on which the two models
disagree counts by its expected loss: the chance that the original is right, less the chance that the new one is.
With several labels a photo, the loss is of mean average precision, as the val labels show it.
"""

import itertools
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
from quickvit.training.calibration import calibrate

STANDARD_ERRORS = 3.0  # of margin. The usual 1.6 is too little, since the luckiest of many plans gets picked
UNSEEN_LOSS = 0.5  # val may hold no costly disagreement by luck, so one more photo with this loss is always counted
TRUSTS = torch.linspace(0, 0.9, 10)
TRUST_QUANTILE = 0.02


@dataclass(frozen=True)
class Trial:
    """One stage, on every val photo."""

    name: str
    temperature: float
    task: Task  # with its own cut-offs
    divergence: float  # of its probabilities from the original's: a far steadier measure than a count of mistakes
    margins: np.ndarray  # the likeliest class's lead over the next
    expected_losses: np.ndarray
    real_losses: np.ndarray  # the photo's weight where only the original is right; minus that where only this stage is
    heaviest: float = 1.0  # the largest weight that a photo can have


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


def make_trial(name: str, logits: Tensor, original_logits: Tensor, labels: Tensor, is_balanced: bool = False) -> Trial:
    """`original_logits` are already calibrated."""
    temperature, task = calibrate(logits, labels)
    logits, answers = logits / temperature, task.probabilities(original_logits)
    divergence = (task.loss(logits, answers) - task.loss(original_logits, answers)).mean().item()
    if task.is_multi_label:
        # Nearly every photo is unsure of some label, so a second stage would not pay: with equal margins there is none.
        losses = _photo_scores(task, original_logits, labels) - _photo_scores(task, logits, labels)
        return Trial(name, temperature, task, divergence, np.zeros(len(labels)), losses, losses)
    weights = torch.from_numpy(class_weights(labels.bincount(minlength=logits.shape[1]).numpy(), is_balanced))
    chances = torch.lerp(original_logits, logits, _trust(logits, original_logits, labels)).softmax(dim=1)
    chances = chances * weights
    photos, ours, theirs = torch.arange(len(labels)), logits.argmax(dim=1), original_logits.argmax(dim=1)
    return Trial(
        name,
        temperature,
        task,
        divergence,
        margin(logits.softmax(dim=1).numpy()),
        (chances[photos, theirs] - chances[photos, ours]).numpy(),
        (((theirs == labels).long() - (ours == labels).long()) * weights[labels]).numpy(),
        float(weights.max()),
    )


def _photo_scores(task: Task, logits: Tensor, labels: Tensor) -> np.ndarray:
    probabilities = task.probabilities(logits).numpy()
    classes = [""] * logits.shape[1]
    return MultiLabelScores(classes, [], labels.numpy(), probabilities, task.applies(probabilities)).photo_scores


def _trust(logits: Tensor, original_logits: Tensor, labels: Tensor) -> float:
    """The new model's say in what is probably true. It gets no more than the labels prove that it deserves."""
    blends = (torch.lerp(original_logits, logits, trust) for trust in TRUSTS)
    misfits = torch.stack([F.cross_entropy(blend, labels, reduction="sum") for blend in blends])
    return float(TRUSTS[((-misfits).softmax(dim=0).cumsum(dim=0) < TRUST_QUANTILE).sum()])


def loss_bound(total: np.ndarray, squares: np.ndarray, count: int, heaviest: float) -> np.ndarray:
    """From the sum of the photos' expected losses, and the sum of their squares."""
    unseen = UNSEEN_LOSS * heaviest
    mean, mean_square = (total + unseen) / (count + 1), (squares + unseen**2) / (count + 1)
    return mean + STANDARD_ERRORS * np.sqrt((mean_square - mean**2).clip(min=0) / count)


def photos_needed(max_loss: float, heaviest: float) -> int:
    """With fewer, not even a model that agrees on every val photo could be trusted."""
    return next(
        count for count in itertools.count(1) if loss_bound(np.zeros(()), np.zeros(()), count, heaviest) <= max_loss
    )


def make_plan(first: Trial, second: Trial | None, seconds: Mapping[str, float], max_loss: float) -> Plan:
    """A second stage gets the fewest photos at which this and every higher threshold is within `max_loss`.

    `seconds` is the time that each trial's model takes for a photo, by its name.
    """
    count, order = len(first.margins), first.margins.argsort(kind="stable")
    then = second or first

    def sums(before: np.ndarray, after: np.ndarray) -> np.ndarray:
        """[count + 1]: with the 0, 1, 2 ... least sure photos passed on."""
        return before.sum() + np.concatenate([[0], (after - before)[order].cumsum()])

    totals = sums(first.expected_losses, then.expected_losses)
    bounds = loss_bound(totals, sums(first.expected_losses**2, then.expected_losses**2), count, first.heaviest)
    too_costly = np.flatnonzero(bounds > max_loss)
    again = min(count - 1, too_costly[-1] + 1) if second and len(too_costly) else 0
    threshold = float(first.margins[order[again]]) if again else 0.0
    is_unsure = first.margins < threshold
    again = int(is_unsure.sum())  # fewer, if some are equally sure

    real_losses = np.where(is_unsure, then.real_losses, first.real_losses)
    # The paired 95% interval, with one more photo lost and one more gained than were seen (Bonett and Price).
    mean, mean_square = real_losses.sum() / (count + 2), ((real_losses**2).sum() + 2) / (count + 2)
    least_loss = mean - Z_95 * np.sqrt((mean_square - mean**2) / (count + 2))
    return Plan(
        first=first,
        second=second if again else None,
        threshold=threshold,
        passed_on=again / count,
        seconds=seconds[first.name] + again / count * seconds[then.name],
        worst_seconds=seconds[first.name] + bool(again) * seconds[then.name],
        expected_loss=totals[again] / count,
        loss_bound=bounds[again],
        val_loss=real_losses.mean(),
        is_within=bounds[again] <= max_loss and least_loss <= max_loss,  # the labels can veto the probabilities
    )


def best_plan(first: Trial, trials: list[Trial], seconds: Mapping[str, float], max_loss: float) -> Plan:
    """The fastest plan that starts with `first` and is within the loss; or else that stage alone."""
    slower = (second for second in trials if seconds[second.name] > seconds[first.name])
    plans = [make_plan(first, second, seconds, max_loss) for second in slower]
    alone = make_plan(first, None, seconds, max_loss)
    return min((plan for plan in (alone, *plans) if plan.is_within), key=lambda plan: plan.seconds, default=alone)
