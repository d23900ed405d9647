"""The Python API: Classifier.load("weights/best.pth").predict("cat.jpg")."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple, overload

import numpy as np
from PIL import Image

from quickvit.data.image import Source, UnreadableImage
from quickvit.data.parallel import chunks, core_count, ordered_map
from quickvit.data.preprocess import View
from quickvit.inference.engine import Engine, check_finite
from quickvit.messages import UserError
from quickvit.origin import warn_if_outdated
from quickvit.settings import checked

# Decoded at a time: fewer than a batch, so that a small folder of large photos still uses every core.
PHOTOS_FOR_A_THREAD, PHOTOS_FOR_A_PROCESS = 4, 32
PHOTOS_TO_REPAY_FORKING, SMALL_FILE_BYTES = 512, 200_000


@dataclass(frozen=True)
class Prediction:
    label: str  # the likeliest class, unless the model carries a threshold
    probability: float
    probabilities: dict[str, float] = field(repr=False)  # for every class, in the model's order
    path: str | None = None  # None for a Pillow image
    labels: list[str] = field(default_factory=list)  # the classes that apply, the likeliest first; there may be none
    unfamiliar: bool | None = None  # the photo is unlike the model's own; None from a model that cannot tell

    def top(self, count: int) -> list[tuple[str, float]]:
        """The label, and then the likeliest of the other classes."""
        return sorted(self.probabilities.items(), key=lambda item: (item[0] != self.label, -item[1]))[:count]


class _Job(NamedTuple):
    path: str | None
    pixels: np.ndarray | None = None
    error: UnreadableImage | None = None


def _read(view: View, source: Source, path: str | None) -> _Job:
    try:
        return _Job(path, pixels=view.pixels(source))
    except UnreadableImage as error:
        return _Job(path, error=error)


def _decode(view: View, jobs: list[_Job]) -> list[_Job]:
    return [job if job.path is None else _read(view, job.path, job.path) for job in jobs]


def repays_forking(paths: Sequence[str | None]) -> bool:
    """Large photos gain nothing, and a process that holds many of them would keep Ctrl-C waiting."""
    first = paths[:PHOTOS_TO_REPAY_FORKING]
    if len(first) < PHOTOS_TO_REPAY_FORKING or not all(first):
        return False
    return sum(os.path.getsize(path) for path in first if path and os.path.isfile(path)) < SMALL_FILE_BYTES * len(first)


class Classifier:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.classes = engine.classes
        self.view = engine.preprocessing.view

    @classmethod
    def load(
        cls,
        weights: str | os.PathLike[str],
        device: str = "auto",
        image_size: int | None = None,
        merge_tokens: int | None = None,
        prune_keep: float | None = None,
    ) -> "Classifier":
        """Open a .pth checkpoint or an exported .onnx model. Only the first imports torch."""
        path, device, image_size = Path(weights), checked("device", device), checked("image_size", image_size)
        if path.suffix.lower() != ".onnx":
            from quickvit.checkpoint import Checkpoint
            from quickvit.inference.cascade import open_engine

            checkpoint = Checkpoint.load(path).changed(image_size, merge_tokens=merge_tokens, prune_keep=prune_keep)
            warn_if_outdated(path, checkpoint.made_from)
            return cls(open_engine(checkpoint, device))
        if merge_tokens is not None or prune_keep is not None:
            raise UserError(f"{path} is fixed as it was exported. Give --merge-tokens or --prune-keep to export.")
        from quickvit.inference.onnx import OnnxEngine

        engine = OnnxEngine(path, device)
        if image_size not in (None, fixed := engine.preprocessing.image_size):
            raise UserError(f"{path} is fixed at {fixed} px. Export it again with --image-size {image_size}.")
        warn_if_outdated(path, engine.made_from)
        return cls(engine)

    @overload
    def predict(self, images: Source) -> Prediction: ...  # type: ignore[overload-overlap]
    @overload
    def predict(self, images: Iterable[Source]) -> list[Prediction]: ...
    def predict(self, images: Source | Iterable[Source]) -> Prediction | list[Prediction]:
        """Classify one path or Pillow image, or many. An unreadable one raises a UserError."""
        if isinstance(images, str | os.PathLike | Image.Image):
            return self.predict([images])[0]
        predictions = []
        for result in self.stream(images):
            if isinstance(result, UnreadableImage):
                raise result
            predictions.append(result)
        return predictions

    def stream(self, images: Iterable[Source], processes: bool = False) -> Iterator[Prediction | UnreadableImage]:
        """One result for each image, in order and in constant memory. An unreadable one yields its error.

        `processes` forks to decode, where there are many small files, which mostly wait for the GIL in threads.
        """
        jobs, decode = map(self._take, images), partial(_decode, self.view)
        first = list(islice(jobs, PHOTOS_TO_REPAY_FORKING if processes else 2))
        processes = processes and repays_forking([job.path for job in first])
        if len(first) == 1:  # for one photo, starting threads would only add to the wait
            decoded: Iterable[list[_Job]] = [decode(first)]
        else:
            size = PHOTOS_FOR_A_PROCESS if processes else PHOTOS_FOR_A_THREAD
            workers, ahead = min(core_count(), 8), 2 * self.engine.batch_size // size
            decoded = ordered_map(decode, chunks(chain(first, jobs), size), workers, processes, ahead)
        for batch in chunks(chain.from_iterable(decoded), self.engine.batch_size):
            predictions = self._predictions([job for job in batch if not job.error])
            for job in batch:
                yield job.error or next(predictions)

    def _take(self, source: Source) -> _Job:
        if isinstance(source, Image.Image):  # read at once: its owner may close or reuse it when asked for the next
            return _read(self.view, source, None)
        return _Job(os.fspath(source))

    def _predictions(self, jobs: list[_Job]) -> Iterator[Prediction]:
        pixels, task = np.stack([job.pixels for job in jobs if job.pixels is not None]), self.engine.task
        probabilities, marks = check_finite(self.engine(pixels))
        answers, applies = task.answers(probabilities), task.applies(probabilities)
        for row, job in enumerate(jobs):
            label, by_class = (
                self.classes[answers[row]],
                dict(zip(self.classes, probabilities[row].tolist(), strict=True)),
            )
            labels = sorted(
                (self.classes[each] for each in np.flatnonzero(applies[row])), key=lambda name: -by_class[name]
            )
            unfamiliar = None if marks is None else bool(marks[row])
            yield Prediction(label, by_class[label], by_class, job.path, labels, unfamiliar)
