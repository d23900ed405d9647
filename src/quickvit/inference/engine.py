"""What every way of running a model has in common: PyTorch, a cascade, or ONNX Runtime."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

import numpy as np

from quickvit.data.preprocess import Preprocessing
from quickvit.data.seen import SeenPhotos
from quickvit.messages import UserError
from quickvit.task import Task


class Answers(NamedTuple):
    probabilities: np.ndarray  # [B, classes]
    unfamiliar: np.ndarray | None = None  # [B]; None from a model that cannot tell

    @classmethod
    def join(cls, parts: Iterable["Answers"]) -> "Answers":
        probabilities, marks = zip(*parts, strict=True)
        return cls(np.concatenate(probabilities), None if marks[0] is None else np.concatenate(marks))


class Engine(Protocol):
    classes: list[str]
    preprocessing: Preprocessing
    temperature: float
    task: Task
    tells_unfamiliar: bool
    batch_size: int
    place: str  # the device, for people to read

    @property
    def seen(self) -> SeenPhotos:
        """The photos that it was trained on."""

    def __call__(self, pixels: np.ndarray) -> Answers:
        """`pixels` is uint8 [B, S, S, 3]."""

    def embed(self, pixels: np.ndarray) -> np.ndarray:
        """float32 [B, D]: the features that the head reads."""


def check_finite(answers: Answers) -> Answers:
    if not np.isfinite(answers.probabilities).all():
        raise UserError("the model's output is not finite: half precision may overflow for it. Use --device cpu.")
    return answers
