"""Runs an accelerated checkpoint: a cheap stage for every photo, then a costlier one for those that it is unsure of."""

import math

import numpy as np

from quickvit.checkpoint import Checkpoint
from quickvit.inference.engine import Answers
from quickvit.inference.pytorch import Scorer, TorchEngine

MIN_BATCH = 128  # so that even a few percent of unsure photos make a good batch of their own


def margin(probabilities: np.ndarray) -> np.ndarray:
    """[B, classes] -> [B]: the likeliest class's lead over the next."""
    second, first = np.partition(probabilities, -2, axis=1)[:, -2:].T
    return first - second


class CascadeEngine:
    def __init__(self, checkpoint: Checkpoint, device: str) -> None:
        self.first, self.second = (TorchEngine(stage, device) for stage in checkpoint.stages)
        self.threshold = checkpoint.threshold or 0.0
        self.classes, self.preprocessing, self.task = checkpoint.classes, checkpoint.preprocessing, checkpoint.task
        self.temperature, self.place, self.seen = checkpoint.temperature, self.first.place, checkpoint.seen
        self.batch_size, self.tells_unfamiliar = max(MIN_BATCH, self.first.batch_size), self.first.tells_unfamiliar

    def __call__(self, pixels: np.ndarray) -> Answers:
        """The first stage sees every photo, so it is the one that tells the unfamiliar."""
        probabilities, unfamiliar = _in_even_batches(self.first, pixels)
        if (is_unsure := margin(probabilities) < self.threshold).any():
            probabilities[is_unsure] = _in_even_batches(self.second, pixels[is_unsure]).probabilities
        return Answers(probabilities, unfamiliar)

    def embed(self, pixels: np.ndarray) -> np.ndarray:
        """From the first stage for every photo, so that they can be compared."""
        return self.first.embed(pixels)

    def scorer_for(self, pixels: np.ndarray) -> Scorer:
        """The stage that answers for this one photo."""
        is_unsure = margin(self.first(pixels[None].copy()).probabilities)[0] < self.threshold
        return (self.second if is_unsure else self.first).scorer


def _in_even_batches(engine: TorchEngine, pixels: np.ndarray) -> Answers:
    return Answers.join(map(engine, np.array_split(pixels, math.ceil(len(pixels) / engine.batch_size))))


def open_engine(checkpoint: Checkpoint, device: str) -> TorchEngine | CascadeEngine:
    return (CascadeEngine if checkpoint.second_stage else TorchEngine)(checkpoint, device)
