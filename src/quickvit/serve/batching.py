"""Runs the photos that are waiting together as one batch. A lone photo never waits for company."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from quickvit.inference.predictor import Classifier, Prediction


class Waiting(NamedTuple):
    pixels: np.ndarray
    name: str | None
    answer: asyncio.Future[Prediction]


class Batcher:
    def __init__(self, classifier: Classifier) -> None:
        self.classifier = classifier
        self.model_thread = ThreadPoolExecutor(1)  # the model uses all the cores by itself
        self.waiting: list[Waiting] = []
        self.running: asyncio.Task[None] | None = None

    async def predict(self, pixels: np.ndarray, name: str | None) -> Prediction:
        self.waiting.append(photo := Waiting(pixels, name, asyncio.get_running_loop().create_future()))
        if not self.running or self.running.done():
            self.running = asyncio.create_task(self._run())
        return await asyncio.shield(photo.answer)  # a request that is cancelled must not upset the rest of its batch

    async def _run(self) -> None:
        largest = self.classifier.engine.batch_size
        while count := len(self.waiting):
            # A power of two divides evenly among the cores, so none stands idle. The rest lead the next batch.
            size = largest if count >= largest else 1 << (count.bit_length() - 1)
            batch, self.waiting = self.waiting[:size], self.waiting[size:]
            try:
                predictions = await asyncio.wrap_future(self.model_thread.submit(self._predict, batch))
            except Exception as error:
                for photo in batch:
                    photo.answer.set_exception(error)
            else:
                for photo, prediction in zip(batch, predictions, strict=True):
                    photo.answer.set_result(prediction)

    def _predict(self, batch: list[Waiting]) -> list[Prediction]:
        pixels, names = np.stack([photo.pixels for photo in batch]), [photo.name for photo in batch]
        return list(self.classifier.predict_pixels(pixels, names))
