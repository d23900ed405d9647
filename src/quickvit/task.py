"""One label a photo, or several: the loss, the probabilities, the answer and the score, side by side.

torch is imported only for a loss, since an exported model answers and is scored without it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from quickvit.metrics.multi_label import USUAL_CUTOFF, MultiLabelScores, best_cutoff
from quickvit.metrics.scores import Scores
from quickvit.metrics.single_label import SingleLabelScores

if TYPE_CHECKING:
    from torch import Tensor


class Rule(NamedTuple):
    """An operating point, from `tools.py threshold`: one class is given from this probability up, and only then."""

    label: int
    cutoff: float
    recall: float  # that was asked for


@dataclass(frozen=True)
class Task(ABC):
    cutoffs: Sequence[float] | None = None  # for several labels: the probability from which each class applies
    rule: Rule | None = None

    is_multi_label: ClassVar[bool]
    kind_of_scores: ClassVar[type[Scores]]

    @property
    def stored_cutoffs(self) -> list[float] | None:
        return list(self.cutoffs or ()) if self.is_multi_label else None

    @property
    def stored_rule(self) -> dict[str, float] | None:
        return self.rule._asdict() if self.rule else None

    @abstractmethod
    def loss(self, logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
        """[B, classes] -> [B]. The labels may also be another model's probabilities."""

    @abstractmethod
    def probabilities(self, logits: Tensor) -> Tensor: ...

    @abstractmethod
    def applies(self, probabilities: np.ndarray) -> np.ndarray:
        """[B, classes], true for the classes that the model gives each photo."""

    def answers(self, probabilities: np.ndarray) -> np.ndarray:
        """[B]: the one class to name for each photo."""
        return probabilities.argmax(axis=1)

    def with_rule(self, rule: Rule) -> Task:
        return replace(self, rule=rule)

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
        return self.answers(probabilities)[:, None] == np.arange(probabilities.shape[1])

    def answers(self, probabilities: np.ndarray) -> np.ndarray:
        if rule := self.rule:
            probabilities = probabilities.copy()
            probabilities[:, rule.label] = np.where(probabilities[:, rule.label] >= rule.cutoff, np.inf, -np.inf)
        return probabilities.argmax(axis=1)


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

    def with_rule(self, rule: Rule) -> Task:
        cutoffs = [rule.cutoff if label == rule.label else cutoff for label, cutoff in enumerate(self.cutoffs or ())]
        return MultiLabel(cutoffs, rule)

    def tuned(self, labels: np.ndarray, probabilities: np.ndarray) -> Task:
        return MultiLabel([best_cutoff(*each) for each in zip(labels.T, probabilities.T, strict=True)])


def task_for(labels: np.ndarray | Tensor) -> Task:
    """Several labels are [N, classes], and single ones [N]."""
    return MultiLabel() if labels.ndim == 2 else SingleLabel()


def stored_task(contents: Mapping[str, Any]) -> Task:
    """In a model's file, the cut-offs tell the task."""
    cutoffs, rule = contents.get("cutoffs"), Rule(**stored) if (stored := contents.get("rule")) else None
    return (SingleLabel if cutoffs is None else MultiLabel)(cutoffs, rule)
