"""How well a model's probabilities match the labels."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from statistics import NormalDist
from typing import Any

import numpy as np

Z_95 = 1.959964
CALIBRATION_BINS = 10


def wilson_interval(share: float, count: int, z: float = Z_95) -> tuple[float, float]:
    """The 95% interval of a share. Unlike the usual plus or minus, it stays honest near 100% and on few photos."""
    centre = share + z**2 / (2 * count)
    margin = z * math.sqrt(share * (1 - share) / count + z**2 / (4 * count**2))
    scale = 1 + z**2 / count
    return max(0.0, (centre - margin) / scale), min(1.0, (centre + margin) / scale)


def change_interval(gained: int, lost: int, count: int) -> tuple[float, float]:
    """The 95% interval of a change in accuracy, when two models are scored on the same photos (Bonett and Price).

    Only the photos that exactly one of them gets right count, so it is far narrower than their own two intervals.
    """
    gain, loss = (gained + 1) / (count + 2), (lost + 1) / (count + 2)
    margin = Z_95 * math.sqrt((gain + loss - (gain - loss) ** 2) / (count + 2))
    return max(-1.0, gain - loss - margin), min(1.0, gain - loss + margin)


def _ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return np.where(whole > 0, part / np.maximum(whole, 1), np.nan)


@dataclass(frozen=True)
class Scores:
    classes: list[str]
    paths: list[str]
    labels: np.ndarray  # [N]
    probabilities: np.ndarray  # [N, classes]
    candidates: int = 1  # this model is the best of so many on these same photos

    def subset(self, is_chosen: np.ndarray) -> "Scores | None":
        paths = list(compress(self.paths, is_chosen))
        return Scores(self.classes, paths, self.labels[is_chosen], self.probabilities[is_chosen]) if paths else None

    @cached_property
    def predictions(self) -> np.ndarray:
        return self.probabilities.argmax(axis=1)

    @cached_property
    def confidence(self) -> np.ndarray:
        return self.probabilities.max(axis=1)

    @cached_property
    def is_right(self) -> np.ndarray:
        return self.predictions == self.labels

    @property
    def accuracy(self) -> float:
        return float(self.is_right.mean())

    @property
    def interval(self) -> tuple[float, float]:
        """The best of many was probably lucky, so its lower end has to hold for all of them at once (Bonferroni)."""
        low, _ = wilson_interval(self.accuracy, len(self.labels), NormalDist().inv_cdf(1 - 0.025 / self.candidates))
        return low, wilson_interval(self.accuracy, len(self.labels))[1]

    def _by_class(self, labels: np.ndarray) -> np.ndarray:
        return np.bincount(labels, minlength=len(self.classes))

    @property
    def support(self) -> np.ndarray:
        return self._by_class(self.labels)

    @property
    def recall(self) -> np.ndarray:
        """NaN for a class with no photos."""
        return _ratio(self._by_class(self.labels[self.is_right]), self.support)

    @property
    def precision(self) -> np.ndarray:
        """NaN for a class that was never predicted."""
        return _ratio(self._by_class(self.labels[self.is_right]), self._by_class(self.predictions))

    @property
    def balanced_accuracy(self) -> float:
        return float(np.nanmean(self.recall))

    def headline(self, is_balanced: bool) -> tuple[float, float]:
        """Balanced or plain accuracy, and its standard error, with one imagined hit and one miss."""
        score, support = self.balanced_accuracy if is_balanced else self.accuracy, self.support[self.support > 0]
        count = len(support) ** 2 / (1 / support).sum() if is_balanced else len(self.labels)  # as if evenly spread
        share = (score * count + 1) / (count + 2)
        return score, math.sqrt(share * (1 - share) / count)

    @property
    def top5_accuracy(self) -> float:
        true = np.take_along_axis(self.probabilities, self.labels[:, None], axis=1)
        return float((self.is_right | ((self.probabilities >= true).sum(axis=1) <= 5)).mean())

    def confusions(self) -> list[tuple[int, int, int]]:
        """The confusion matrix's non-zero cells as (true, predicted, photos), the largest first."""
        pairs, counts = np.unique(np.stack([self.labels, self.predictions], axis=1), axis=0, return_counts=True)
        return sorted(map(tuple, np.column_stack([pairs, counts]).tolist()), key=lambda cell: -cell[2])

    def calibration(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each band of confidence that has photos: their number, mean confidence and accuracy."""
        bands = np.digitize(self.confidence, np.linspace(0, 1, CALIBRATION_BINS + 1)[1:-1], right=True)
        counts = np.bincount(bands)
        confidence, accuracy = (_ratio(np.bincount(bands, v), counts) for v in (self.confidence, self.is_right))
        return counts[counts > 0], confidence[counts > 0], accuracy[counts > 0]

    @property
    def calibration_error(self) -> float:
        counts, confidence, accuracy = self.calibration()
        return float(np.average(np.abs(confidence - accuracy), weights=counts))

    @property
    def mistakes(self) -> list[str]:
        return [self.paths[index] for index in self.confident_mistakes(len(self.paths))]

    def confident_mistakes(self, count: int) -> list[int]:
        wrong = np.flatnonzero(~self.is_right)
        return wrong[np.argsort(-self.confidence[wrong], kind="stable")[:count]].tolist()

    def as_dict(self) -> dict[str, Any]:
        return {
            "images": len(self.labels),
            "accuracy": self.accuracy,
            "accuracy_interval": self.interval,
            "balanced_accuracy": self.balanced_accuracy,
            "top5_accuracy": self.top5_accuracy,
            "calibration_error": self.calibration_error,
        }

    def __str__(self) -> str:
        low, high = self.interval
        return (
            f"accuracy {self.accuracy:.2%} (95% interval {low:.1%} to {high:.1%}), "
            f"balanced {self.balanced_accuracy:.2%}, on {len(self.labels):,} photos"
        ) + f"; these photos chose the best of {self.candidates} epochs, and the interval allows for that" * (
            self.candidates > 1
        )


def describe_gap(scores: dict[str, Scores]) -> str | None:
    """A sentence, if test is lower than val by more than chance explains."""
    if not ({"val", "test"} <= scores.keys() and scores["test"].interval[1] < scores["val"].interval[0]):
        return None
    val, test = scores["val"], scores["test"]
    worst = int(np.nan_to_num(val.recall - test.recall, nan=-1).argmax())
    return (
        f"Test is {100 * (val.accuracy - test.accuracy):.0f} points under val, which is more than chance. The test "
        f"photos probably differ from the training photos, so expect the test score on photos like them. Class "
        f"{val.classes[worst]} falls most: "
        f"its recall is {val.recall[worst]:.0%} on val and {test.recall[worst]:.0%} on test."
    )
