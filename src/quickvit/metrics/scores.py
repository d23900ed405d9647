"""What the scores of one label a photo and of several have in common."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from itertools import compress
from statistics import NormalDist
from typing import Any, ClassVar, Self

import numpy as np

from quickvit.metrics.intervals import wilson_interval

CALIBRATION_BINS = 10


def ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return np.where(whole > 0, part / np.maximum(whole, 1), np.nan)


@dataclass(frozen=True)
class Scores(ABC):
    classes: list[str]
    paths: list[str]
    labels: np.ndarray  # [N] classes; or with several labels, [N, classes] that are true where a class applies
    probabilities: np.ndarray  # [N, classes]
    said: np.ndarray  # [N, classes], true where the model says that a class applies
    candidates: int = 1  # this model is the best of so many on these same photos

    measure: ClassVar[str]  # what `score` is called

    @property
    @abstractmethod
    def truth(self) -> np.ndarray:
        """The labels in the form of `said`."""

    @property
    @abstractmethod
    def score(self) -> float: ...

    @abstractmethod
    def headline(self, is_balanced: bool) -> tuple[float, float]:
        """The score that picks best.pth, and how many photos would give a plain share that is as certain."""

    @abstractmethod
    def figures(self) -> dict[str, float]:
        """The scores that are kept for each epoch."""

    @abstractmethod
    def details(self) -> dict[str, Any]:
        """What results.json holds beside those."""

    @abstractmethod
    def statements(self) -> tuple[np.ndarray, np.ndarray]:
        """The probabilities that the model states, and for each whether it came true."""

    @abstractmethod
    def severity(self) -> np.ndarray:
        """[N]: how sure the model was of its mistake."""

    @property
    @abstractmethod
    def aside(self) -> str:
        """A second figure, to print after the first."""

    def subset(self, is_chosen: np.ndarray) -> Self | None:
        rows = {name: getattr(self, name)[is_chosen] for name in ("labels", "probabilities", "said")}
        return replace(self, paths=list(compress(self.paths, is_chosen)), **rows) if is_chosen.any() else None

    @property
    def is_right(self) -> np.ndarray:
        return (self.said == self.truth).all(axis=1)

    @property
    def support(self) -> np.ndarray:
        return self.truth.sum(axis=0)

    @property
    def recall(self) -> np.ndarray:
        """NaN for a class with no photos."""
        return ratio((self.said & self.truth).sum(axis=0), self.support)

    @property
    def precision(self) -> np.ndarray:
        """NaN for a class that was never predicted."""
        return ratio((self.said & self.truth).sum(axis=0), self.said.sum(axis=0))

    def precision_recall_curve(self, label: int, points: int) -> tuple[np.ndarray, np.ndarray]:
        """The recall and the precision of one class, at up to so many cut-offs, from the highest."""
        column = self.probabilities[:, label]
        everyone, own = np.sort(column), np.sort(column[self.truth[:, label]])
        cutoffs = np.unique(own[np.linspace(0, len(own) - 1, points, dtype=int)])[::-1]
        hits, said = (len(each) - np.searchsorted(each, cutoffs) for each in (own, everyone))
        return hits / len(own), hits / said

    def standard_error(self, is_balanced: bool) -> float:
        """Of the headline, with one imagined hit and one miss."""
        score, count = self.headline(is_balanced)
        share = (score * count + 1) / (count + 2)
        return math.sqrt(share * (1 - share) / count)

    @property
    def interval(self) -> tuple[float, float]:
        """The best of many was probably lucky, so its lower end has to hold for all of them at once (Bonferroni)."""
        score, count = self.headline(is_balanced=False)
        low, _ = wilson_interval(score, count, NormalDist().inv_cdf(1 - 0.025 / self.candidates))
        return low, wilson_interval(score, count)[1]

    def calibration(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each band of probability that was stated: how often, its mean, and the share that came true."""
        statements = self.statements()
        bands = np.digitize(statements[0], np.linspace(0, 1, CALIBRATION_BINS + 1)[1:-1], right=True)
        counts = np.bincount(bands)
        stated, true = (ratio(np.bincount(bands, values), counts) for values in statements)
        return counts[counts > 0], stated[counts > 0], true[counts > 0]

    @property
    def calibration_error(self) -> float:
        counts, stated, true = self.calibration()
        return float(np.average(np.abs(stated - true), weights=counts))

    @property
    def mistakes(self) -> list[str]:
        return [self.paths[index] for index in self.confident_mistakes(len(self.paths))]

    def confident_mistakes(self, count: int) -> list[int]:
        wrong = np.flatnonzero(~self.is_right)
        return wrong[np.argsort(-self.severity()[wrong], kind="stable")[:count]].tolist()

    def as_dict(self) -> dict[str, Any]:
        interval = {f"{self.measure.replace(' ', '_')}_interval": self.interval}
        figures = self.figures() | interval | self.details()
        return {"images": len(self.labels), **figures, "calibration_error": self.calibration_error}

    def __str__(self) -> str:
        low, high = self.interval
        choice = f"; these photos chose the best of {self.candidates} epochs, and the interval allows for that"
        return (
            f"{self.measure} {self.score:.2%} (95% interval {low:.1%} to {high:.1%}), "
            f"{self.aside}, on {len(self.labels):,} photos{choice * (self.candidates > 1)}"
        )


def describe_gap(scores: dict[str, Scores]) -> str | None:
    """A sentence, if test is lower than val by more than chance explains."""
    if not ({"val", "test"} <= scores.keys() and scores["test"].interval[1] < scores["val"].interval[0]):
        return None
    val, test = scores["val"], scores["test"]
    worst = int(np.nan_to_num(val.recall - test.recall, nan=-1).argmax())
    return (
        f"Test is {100 * (val.score - test.score):.0f} points under val, which is more than chance. The test "
        f"photos probably differ from the training photos, so expect the test score on photos like them. Class "
        f"{val.classes[worst]} falls most: "
        f"its recall is {val.recall[worst]:.0%} on val and {test.recall[worst]:.0%} on test."
    )
