"""Scores where each photo has one label."""

from functools import cached_property
from typing import Any

import numpy as np

from quickvit.metrics.scores import Scores


class SingleLabelScores(Scores):
    measure = "accuracy"

    @cached_property
    def truth(self) -> np.ndarray:
        return self.labels[:, None] == np.arange(len(self.classes))

    @property
    def score(self) -> float:
        return float(self.is_right.mean())

    @property
    def balanced_accuracy(self) -> float:
        return float(np.nanmean(self.recall))

    @property
    def top5_accuracy(self) -> float:
        true = np.take_along_axis(self.probabilities, self.labels[:, None], axis=1)
        return float((self.is_right | ((self.probabilities >= true).sum(axis=1) <= 5)).mean())

    @property
    def aside(self) -> str:
        return f"balanced {self.balanced_accuracy:.2%}"

    def headline(self, is_balanced: bool) -> tuple[float, float]:
        support = self.support[self.support > 0]
        if is_balanced:
            return self.balanced_accuracy, len(support) ** 2 / (1 / support).sum()
        return self.score, len(self.labels)

    def figures(self) -> dict[str, float]:
        return {"accuracy": self.score, "balanced_accuracy": self.balanced_accuracy}

    def details(self) -> dict[str, Any]:
        return {"top5_accuracy": self.top5_accuracy}

    def statements(self) -> tuple[np.ndarray, np.ndarray]:
        return self.severity(), self.is_right

    def severity(self) -> np.ndarray:
        return self.probabilities[self.said]

    def confusions(self) -> list[tuple[int, int, int]]:
        """The confusion matrix's non-zero cells as (true, predicted, photos), the largest first."""
        pairs, counts = np.unique(np.stack([self.labels, self.said.argmax(1)], axis=1), axis=0, return_counts=True)
        return sorted(map(tuple, np.column_stack([pairs, counts]).tolist()), key=lambda cell: -cell[2])
