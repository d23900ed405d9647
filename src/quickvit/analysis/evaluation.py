"""Scores a trained model on a folder of labelled photos."""

import time

import numpy as np

from quickvit.analysis.metrics import Scores
from quickvit.data.findings import Findings, check_readable
from quickvit.data.folder import scan_labelled_folder
from quickvit.data.image import UnreadableImage
from quickvit.inference.predictor import Classifier, Engine
from quickvit.messages import progress_bar


class TimedEngine:
    """Adds up the time that the model alone takes."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.seconds = engine, 0.0
        self.classes, self.preprocessing = engine.classes, engine.preprocessing
        self.temperature, self.batch_size, self.place = engine.temperature, engine.batch_size, engine.place

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        started = time.perf_counter()
        probabilities = self.engine(pixels)
        self.seconds += time.perf_counter() - started
        return probabilities


def score_folder(classifier: Classifier, folder: str) -> tuple[Scores, float, Findings]:
    """The scores, the photos a second of the model alone, and what was left out."""
    findings = Findings()
    samples = scan_labelled_folder(folder, classifier.classes, findings)
    paths = [path for path, _ in samples]
    engine = TimedEngine(classifier.engine)
    probabilities = np.empty((len(paths), len(classifier.classes)), np.float32)
    kept: list[int] = []
    problems = {}
    with progress_bar("scoring", len(paths)) as bar:
        for index, result in enumerate(Classifier(engine).stream(paths, processes=True)):
            if isinstance(result, UnreadableImage):
                problems[paths[index]] = result.reason
            else:
                probabilities[len(kept)] = list(result.probabilities.values())
                kept.append(index)
            bar.update()
    check_readable(folder, paths, problems)
    findings.left_out += problems.items()
    labels = np.array([samples[index][1] for index in kept])
    scores = Scores(classifier.classes, [paths[index] for index in kept], labels, probabilities[: len(kept)])
    return scores, len(kept) / engine.seconds, findings
