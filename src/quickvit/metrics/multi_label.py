"""Scores where a photo may have several labels, or none; and the cut-off at which each label is given."""

from functools import cached_property
from typing import Any

import numpy as np

from quickvit.metrics.scores import Scores

USUAL_CUTOFF, MIN_CUTOFF = 0.5, 0.05  # under the second, a label that the model cannot see would be given to everything
MIN_POSITIVES = 3  # with fewer val photos, a label keeps the usual cut-off


def _ranked(truth: np.ndarray, probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """For each different probability of one label, from the highest: itself, and the photos and hits that reach it.

    Last comes each photo's place in that list.
    """
    negated, places = np.unique(-probabilities, return_inverse=True)
    return -negated, np.bincount(places).cumsum(), np.bincount(places, truth).cumsum(), places


def average_precision(truth: np.ndarray, probabilities: np.ndarray) -> tuple[float, np.ndarray]:
    """One label's, and [N] how much it would change if each photo counted once more, to first order."""
    _, photos, hits, places = _ranked(truth, probabilities)
    precision, new_hits = hits / photos, np.diff(hits, prepend=0)
    value = new_hits @ precision / hits[-1]
    # A photo counts in the precision at its own rank, and at every rank below.
    gain, cost = ((new_hits * each / photos)[::-1].cumsum()[::-1][places] for each in (1, precision))
    return float(value), (truth * (precision[places] - value + gain) - cost) / hits[-1]


def best_cutoff(truth: np.ndarray, probabilities: np.ndarray) -> float:
    """The one with the highest F1, which weighs missed labels and false ones alike. It lies midway between photos."""
    levels, photos, hits, _ = _ranked(truth, probabilities)
    f1 = 2 * hits / (photos + hits[-1]) * (levels >= MIN_CUTOFF)
    if hits[-1] < MIN_POSITIVES or not f1.any():
        return USUAL_CUTOFF
    best = f1.argmax()
    return max(MIN_CUTOFF, float(levels[best] + np.pad(levels, (0, 1))[best + 1]) / 2)


class MultiLabelScores(Scores):
    measure = "mean average precision"

    @property
    def truth(self) -> np.ndarray:
        return self.labels

    @cached_property
    def _precisions(self) -> tuple[np.ndarray, np.ndarray]:
        values, influence = np.full(len(self.classes), np.nan), np.zeros(len(self.labels))
        for label in (present := np.flatnonzero(self.support)):
            values[label], change = average_precision(self.labels[:, label], self.probabilities[:, label])
            influence += change / len(present)
        return values, influence

    @property
    def average_precision(self) -> np.ndarray:
        """NaN for a label that no photo has, which does not count in the mean."""
        return self._precisions[0]

    @property
    def score(self) -> float:
        return float(np.nanmean(self.average_precision)) if self.support.any() else 0.0

    @property
    def photo_scores(self) -> np.ndarray:
        """[N] values whose mean is the score, and whose spread gives its error (the infinitesimal jackknife)."""
        return self.score + len(self.labels) * self._precisions[1]

    @property
    def f1(self) -> float:
        """Over all the labels of all the photos."""
        return float(2 * (self.said & self.labels).sum() / max(1, self.said.sum() + self.labels.sum()))

    @property
    def aside(self) -> str:
        return f"F1 {self.f1:.2%}"

    def headline(self, is_balanced: bool) -> tuple[float, float]:
        spread = self.photo_scores.var()
        share = min(1.0, self.score * (1 - self.score) / spread) if spread > 1e-12 else 1.0
        return self.score, max(1.0, share * len(self.labels))

    def figures(self) -> dict[str, float]:
        return {"mean_average_precision": self.score, "f1": self.f1}

    def details(self) -> dict[str, Any]:
        columns = {"average_precision": self.average_precision, "precision": self.precision, "recall": self.recall}
        cells = {name: np.where(np.isnan(values), np.array(None), values).tolist() for name, values in columns.items()}
        cells = {"images": self.support.tolist(), **cells}
        return {"labels": {name: {key: cells[key][i] for key in cells} for i, name in enumerate(self.classes)}}

    def statements(self) -> tuple[np.ndarray, np.ndarray]:
        return self.probabilities.ravel(), self.labels.ravel()

    def severity(self) -> np.ndarray:
        return (np.abs(self.probabilities - self.labels) * (self.said != self.labels)).max(axis=1)
