"""Scores a trained model on a folder of labelled photos."""

import time
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from quickvit.data.facts import identify
from quickvit.data.findings import Findings, check_readable
from quickvit.data.identity import IDENTITY
from quickvit.data.image import UnreadableImage
from quickvit.data.parallel import chunks, core_count, ordered_map
from quickvit.data.preprocess import View
from quickvit.data.scan.groups import first_in_group
from quickvit.data.scan.layout import Layout, ScanOptions
from quickvit.data.scan.sources import scan_labelled_folder
from quickvit.data.seen import SeenPhotos
from quickvit.inference.engine import Answers, Engine, check_finite
from quickvit.inference.predictor import repays_forking
from quickvit.messages import progress_bar
from quickvit.metrics.scores import Scores

PHOTOS_A_JOB = 16


class Evaluation(NamedTuple):
    fresh: Scores | None  # the headline: photos that the model has never trained on
    trained_on: Scores | None
    photos_per_second: float  # of the model alone
    findings: Findings


class TimedEngine:
    """Adds up the time that the model alone takes."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.seconds = engine, 0.0

    def __call__(self, pixels: np.ndarray) -> Answers:
        started = time.perf_counter()
        answers = self.engine(pixels)
        self.seconds += time.perf_counter() - started
        return answers


def read_and_identify(view: View, paths: list[str]) -> list[tuple[np.ndarray, object] | UnreadableImage]:
    results: list[tuple[np.ndarray, object] | UnreadableImage] = []
    for path in paths:
        try:
            photo = view.decode(path)
            results.append((np.asarray(view.cut(photo.image)), identify(path, photo)))
        except UnreadableImage as error:
            results.append(error)
    return results


def score_folder(engine: Engine, folder: str, seen: SeenPhotos, options: ScanOptions) -> Evaluation:
    findings, timed = Findings(), TimedEngine(engine)
    layout = scan_labelled_folder(folder, Layout(engine.classes, {}, engine.task.is_multi_label), findings, options)
    relatives = dict(layout.splits.get("train", ()))  # read only to see whether the model knows their groups
    labels = dict(layout.splits["test"]) | relatives
    paths, read = list(labels), partial(read_and_identify, engine.preprocessing.view)
    decoded = ordered_map(read, chunks(paths, PHOTOS_A_JOB), min(core_count(), 8), repays_forking(paths))
    answers, identities = [], []
    problems: dict[str, str] = {}
    with progress_bar("scoring", len(paths)) as bar:
        for batch in chunks(chain.from_iterable(decoded), engine.batch_size):
            problems |= {str(each.source): each.reason for each in batch if isinstance(each, UnreadableImage)}
            if readable := [each for each in batch if not isinstance(each, UnreadableImage)]:
                answers.append(check_finite(timed(np.stack([pixels for pixels, _ in readable]))))
                identities += [identity for _, identity in readable]
            bar.update(len(batch))
    check_readable(folder, paths, problems)
    findings.left_out += problems.items()
    paths = [path for path in paths if path not in problems]
    truth = layout.label_array([(path, labels[path]) for path in paths])
    probabilities, unfamiliar = Answers.join(answers)
    scores = engine.task.scores(engine.classes, paths, truth, probabilities)
    is_scored = np.array([path not in relatives for path in paths])
    if unfamiliar is not None:
        share = unfamiliar[is_scored].mean()
        findings.remarks.append(f"Unfamiliar to the model: {share:.1%}. Of photos like its own, 3% are.")
    is_seen = seen.contains(paths, np.array(identities, IDENTITY))
    group_firsts = [first_in_group(paths, names) for names in layout.groups]
    is_seen = np.any([is_seen, *(np.isin(firsts, firsts[is_seen]) for firsts in group_firsts)], axis=0)
    fresh, trained_on = scores.subset(is_scored & ~is_seen), scores.subset(is_scored & is_seen)
    return Evaluation(fresh, trained_on, len(paths) / timed.seconds, findings)
