"""The Python API: Classifier.load("weights/best.pth").predict("cat.jpg")."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, NamedTuple, overload

import numpy as np
from PIL import Image

from quickvit.data.image import Source, UnreadableImage
from quickvit.data.in_memory import contents_of
from quickvit.data.parallel import chunks, inference_threads, ordered_map
from quickvit.data.preprocess import View
from quickvit.inference.engine import Engine, check_finite
from quickvit.messages import UserError
from quickvit.origin import warn_if_outdated
from quickvit.settings import checked

type Input = Source | bytearray | memoryview | IO[bytes]  # one photo

# Decoded at a time: fewer than a batch, so that a small folder of large photos still uses every core.
PHOTOS_FOR_A_THREAD, PHOTOS_FOR_A_PROCESS = 4, 32
PHOTOS_TO_REPAY_FORKING, SMALL_FILE_BYTES = 512, 200_000


@dataclass(frozen=True)
class Prediction:
    label: str  # the likeliest class, unless the model carries a threshold
    probability: float
    probabilities: dict[str, float] = field(repr=False)  # for every class, in the model's order
    path: str | None = None  # None for a photo that was not given by its path
    labels: list[str] = field(default_factory=list)  # the classes that apply, the likeliest first; there may be none
    unfamiliar: bool | None = None  # the photo is unlike the model's own; None from a model that cannot tell

    def top(self, count: int) -> list[tuple[str, float]]:
        """The label, and then the likeliest of the other classes."""
        return sorted(self.probabilities.items(), key=lambda item: (item[0] != self.label, -item[1]))[:count]

    def as_dict(self) -> dict[str, Any]:
        """What `infer.py --json` prints, and the server answers."""
        return {"path": self.path} | vars(self)


class _Job(NamedTuple):
    path: str | None
    waiting: str | bytes | None = None  # to be decoded
    pixels: np.ndarray | None = None
    error: UnreadableImage | None = None


def _read(view: View, source: Source, path: str | None) -> _Job:
    try:
        return _Job(path, pixels=view.pixels(source))
    except UnreadableImage as error:
        return _Job(path, error=error)


def _decode(view: View, jobs: list[_Job]) -> list[_Job]:
    return [job if job.waiting is None else _read(view, job.waiting, job.path) for job in jobs]


def _is_one_photo(images: Any) -> bool:
    if isinstance(images, np.ndarray):  # which may also hold paths, or a batch of photos
        return images.dtype.kind not in "OSU" and images.ndim < 4
    return isinstance(images, str | os.PathLike | bytes | bytearray | memoryview | Image.Image) or hasattr(
        images, "read"
    )


def _all_read[T](results: Iterable[T | UnreadableImage]) -> Iterator[T]:
    for result in results:
        if isinstance(result, UnreadableImage):
            raise result
        yield result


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
        path, device, image_size = (
            Path(weights).expanduser(),
            checked("device", device),
            checked("image_size", image_size),
        )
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
    def predict(self, images: Input) -> Prediction: ...
    @overload
    def predict(self, images: Iterable[Input]) -> list[Prediction]: ...
    def predict(self, images: Any) -> Prediction | list[Prediction]:
        """Classify one photo, or many. An unreadable one raises a UserError.

        A photo is a path, bytes, an open file, a Pillow image, or a NumPy array of [height, width, RGB].
        """
        predictions = list(_all_read(self.stream(images)))
        return predictions[0] if _is_one_photo(images) else predictions

    def stream(
        self, images: Input | Iterable[Input], processes: bool = False
    ) -> Iterator[Prediction | UnreadableImage]:
        """One result for each image, in order and in constant memory. An unreadable one yields its error.

        `processes` forks to decode, where there are many small files, which mostly wait for the GIL in threads.
        """
        return self._map(self.predict_pixels, images, processes)

    def embed(self, images: Input | Iterable[Input]) -> np.ndarray:
        """The features that the head reads, as float32: [photos, width], or [width] for one photo. Needs a .pth."""
        rows = list(_all_read(self._map(lambda pixels, _: self.engine.embed(pixels), images)))
        if not rows:
            return self.engine.embed(np.zeros((1, self.view.side, self.view.side, 3), np.uint8))[:0]
        return rows[0] if _is_one_photo(images) else np.stack(rows)

    def predict_pixels(self, pixels: np.ndarray, paths: Sequence[str | None]) -> Iterator[Prediction]:
        """For a batch that `view.pixels` has prepared: uint8 [B, S, S, 3]."""
        task, (probabilities, marks) = self.engine.task, check_finite(self.engine(pixels))
        answers, applies = task.answers(probabilities), task.applies(probabilities)
        for row, path in enumerate(paths):
            by_class = dict(zip(self.classes, probabilities[row].tolist(), strict=True))
            applying = [self.classes[each] for each in np.flatnonzero(applies[row])]
            label, labels = self.classes[answers[row]], sorted(applying, key=by_class.__getitem__, reverse=True)
            unfamiliar = None if marks is None else bool(marks[row])
            yield Prediction(label, by_class[label], by_class, path, labels, unfamiliar)

    def _map[T](
        self, work: Callable[[np.ndarray, list[str | None]], Iterable[T]], images: Any, processes: bool = False
    ) -> Iterator[T | UnreadableImage]:
        """Decodes ahead, and gives `work` the pixels and paths of each batch."""
        jobs, decode = map(self._take, [images] if _is_one_photo(images) else images), partial(_decode, self.view)
        first = list(islice(jobs, PHOTOS_TO_REPAY_FORKING if processes else 2))
        processes = processes and repays_forking([job.path for job in first])
        if len(first) == 1:  # for one photo, starting threads would only add to the wait
            decoded: Iterable[list[_Job]] = [decode(first)]
        else:
            size = PHOTOS_FOR_A_PROCESS if processes else PHOTOS_FOR_A_THREAD
            workers, ahead = min(inference_threads(), 8), 2 * self.engine.batch_size // size
            decoded = ordered_map(decode, chunks(chain(first, jobs), size), workers, processes, ahead)
        for batch in chunks(chain.from_iterable(decoded), self.engine.batch_size):
            pixels = [job.pixels for job in batch if job.pixels is not None]
            results = iter(work(np.stack(pixels), [job.path for job in batch if not job.error]) if pixels else ())
            for job in batch:
                yield job.error or next(results)

    def _take(self, image: Input) -> _Job:
        """Whatever can change is read at once: its owner may close or reuse it when asked for the next."""
        if isinstance(image, str | os.PathLike):
            return _Job(path := os.fspath(image), path)
        if isinstance(image, Image.Image | np.ndarray):
            return _read(self.view, image, None)
        return _Job(None, bytes(image) if isinstance(image, bytes | bytearray | memoryview) else contents_of(image))
