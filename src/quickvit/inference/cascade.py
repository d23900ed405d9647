"""Runs an accelerated checkpoint: a cheap look at every photo, then a closer one at those that it is unsure of."""

import math

import numpy as np

from quickvit.checkpoint import Checkpoint
from quickvit.inference.pytorch import Scorer, TorchEngine

MIN_BATCH = 128  # so that even a few percent of unsure photos make a good batch of their own


def sureness(probabilities: np.ndarray) -> np.ndarray:
    """[B, classes] -> [B]: the likeliest class's lead over the next."""
    second, first = np.partition(probabilities, -2, axis=1)[:, -2:].T
    return first - second


class CascadeEngine:
    def __init__(self, checkpoint: Checkpoint, device: str) -> None:
        self.classes, self.preprocessing = checkpoint.classes, checkpoint.preprocessing
        self.looks = [(TorchEngine(checkpoint.at_look(look), device), look.threshold) for look in checkpoint.cascade]
        first, _ = self.looks[0]
        self.temperature, self.place, self.batch_size = first.temperature, first.place, max(MIN_BATCH, first.batch_size)

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        probabilities = np.empty((len(pixels), len(self.classes)), np.float32)
        unsure = np.arange(len(pixels))
        for engine, threshold in self.looks:
            chosen = pixels if len(unsure) == len(pixels) else pixels[unsure]  # on a GPU, a copy can outlast the look
            batches = np.array_split(chosen, math.ceil(len(chosen) / engine.batch_size))
            probabilities[unsure] = np.concatenate([engine(batch) for batch in batches])
            if not len(unsure := unsure[sureness(probabilities[unsure]) < threshold]):
                break
        return probabilities

    def scorer_for(self, pixels: np.ndarray) -> Scorer:
        """The look that answers for this one photo."""
        for engine, threshold in self.looks[:-1]:
            if sureness(engine(pixels[None].copy()))[0] >= threshold:
                return engine.scorer
        return self.looks[-1][0].scorer


def open_engine(checkpoint: Checkpoint, device: str) -> TorchEngine | CascadeEngine:
    return (CascadeEngine if checkpoint.cascade else TorchEngine)(checkpoint, device)
