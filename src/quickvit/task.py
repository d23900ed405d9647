"""One label a photo, or several: the loss, the probabilities, the answer and the score, side by side.

torch is imported only for a loss, since an exported model answers and is scored without it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from quickvit.metrics.multi_label import USUAL_CUTOFF, MultiLabelScores, best_cutoff
from quickvit.metrics.scores import Scores
from quickvit.metrics.single_label import SingleLabelScores

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Task(ABC):
    cutoffs: Sequence[float] | None = None  # for several labels: the probability from which each class applies

    is_multi_label: ClassVar[bool]
    kind_of_scores: ClassVar[type[Scores]]

    @property
    def stored_cutoffs(self) -> list[float] | None:
        return list(self.cutoffs or ()) if self.is_multi_label else None

    @abstractmethod
    def loss(self, logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
        """[B, classes] -> [B]. The labels may also be another model's probabilities."""

    @abstractmethod
    def probabilities(self, logits: Tensor) -> Tensor: ...

    @abstractmethod
    def applies(self, probabilities: np.ndarray) -> np.ndarray:
        """[B, classes], true for the classes that the model gives each photo."""

    def tuned(self, labels: np.ndarray, probabilities: np.ndarray) -> Task:
        """With the cut-offs that suit these val photos."""
        return self

    def scores(
        self, classes: list[str], paths: list[str], labels: np.ndarray, probabilities: np.ndarray, candidates: int = 1
    ) -> Scores:
        return self.kind_of_scores(classes, paths, labels, probabilities, self.applies(probabilities), candidates)


class SingleLabel(Task):
    """The classes compete: their probabilities add up to 1, and the likeliest is the answer."""

    is_multi_label, kind_of_scores = False, SingleLabelScores

    def loss(self, logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
        from torch.nn.functional import cross_entropy

        return cross_entropy(logits, labels, reduction="none", label_smoothing=smoothing)

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(dim=1)

    def applies(self, probabilities: np.ndarray) -> np.ndarray:
        return probabilities.argmax(axis=1)[:, None] == np.arange(probabilities.shape[1])


class MultiLabel(Task):
    """Each class is a yes-or-no question of its own."""

    is_multi_label, kind_of_scores = True, MultiLabelScores

    def loss(self, logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
        from torch.nn.functional import binary_cross_entropy_with_logits

        targets = labels.to(logits.dtype)
        targets = (1 - smoothing) * targets + smoothing * targets.mean(dim=1, keepdim=True)
        return binary_cross_entropy_with_logits(logits, targets, reduction="none").sum(dim=1)

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def applies(self, probabilities: np.ndarray) -> np.ndarray:
        return probabilities >= np.array(self.cutoffs or USUAL_CUTOFF)

    def tuned(self, labels: np.ndarray, probabilities: np.ndarray) -> Task:
        return MultiLabel([best_cutoff(*each) for each in zip(labels.T, probabilities.T, strict=True)])


def task_for(labels: np.ndarray | Tensor) -> Task:
    """Several labels are [N, classes], and single ones [N]."""
    return MultiLabel() if labels.ndim == 2 else SingleLabel()


def stored_task(cutoffs: Sequence[float] | None) -> Task:
    """In a model's file, the cut-offs tell the task."""
    return SingleLabel() if cutoffs is None else MultiLabel(cutoffs)
