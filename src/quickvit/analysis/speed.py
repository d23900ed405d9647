"""Times models against each other on this device. They take turns, so that a busy moment slows all of them alike."""

import time
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from quickvit.analysis.evaluation import TimedEngine
from quickvit.checkpoint import Checkpoint
from quickvit.inference.engine import Engine
from quickvit.inference.pytorch import TorchEngine

BATCH_SCALES = (0.5, 1, 2)  # of the batch that inference would use
TURN_SECONDS, ROUNDS = 0.25, 3


def batch_sizes_to_try(engine: Engine) -> list[int]:
    return sorted({max(1, round(scale * engine.batch_size)) for scale in BATCH_SCALES})


def seconds_a_photo(run: Callable[[np.ndarray], object], pixels: np.ndarray) -> float:
    started, photos = time.perf_counter(), 0
    while (seconds := time.perf_counter() - started) < TURN_SECONDS or not photos:
        run(pixels)  # it returns NumPy, so it has waited for the device
        photos += len(pixels)
    return seconds / photos


def timed_pass(engine: Engine, batches: Iterable[np.ndarray]) -> tuple[np.ndarray, float]:
    """Probabilities and photos a second on real photos, which a cascade's speed depends on."""
    results: list[np.ndarray] = []
    timed = TimedEngine(engine)
    for pixels in batches:
        if not results:
            engine(pixels)  # to warm up
        results.append(timed(pixels).probabilities)
    return np.concatenate(results), sum(map(len, results)) / timed.seconds


def photos_per_second(checkpoints: Mapping[str, Checkpoint], device: str) -> dict[str, float]:
    """Each model alone, from bytes to probabilities, at its own best batch size. The pixels do not matter."""
    trials = []
    for name, checkpoint in checkpoints.items():
        engine, side = TorchEngine(checkpoint, device), checkpoint.preprocessing.view.side
        sizes = batch_sizes_to_try(engine)
        pixels = np.random.default_rng(0).integers(0, 256, (sizes[-1], side, side, 3), np.uint8)
        engine(pixels)
        trials += [(name, engine, pixels[:size]) for size in sizes]
    seconds = np.median([[seconds_a_photo(*trial[1:]) for trial in trials] for _ in range(ROUNDS)], axis=0)
    names = np.array([trial[0] for trial in trials])
    return {name: float(1 / seconds[names == name].min()) for name in checkpoints}
