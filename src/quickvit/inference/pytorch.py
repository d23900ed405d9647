"""Runs a checkpoint in PyTorch: fp32 on a CPU; on CUDA, half precision and a captured graph for single photos."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from quickvit.checkpoint import Checkpoint
from quickvit.data.normalise import Normalise, channels_first
from quickvit.devices import choose_device
from quickvit.graphs import capture, on_stream
from quickvit.inference.engine import Answers
from quickvit.memory import BatchLimit
from quickvit.messages import first_line, notice
from quickvit.model.familiarity import Familiarity, observe
from quickvit.model.kernels import any_shape_attention, use_fastest_linear
from quickvit.runtime import photos_to_score

SINGLE_PHOTOS_BEFORE_CAPTURE = 3  # they warm the kernels up, and show that capturing will pay
MAX_GRAPH_GAP = 1e-3  # in any probability

# Servers call from many threads. A graph has one input buffer, and a process can capture only one at a time.
cuda_lock = threading.Lock()


class Scorer(nn.Module):
    """From uint8 [B, S, S, 3] pixels to the fields of Answers. This is also what gets exported."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        self.normalise = Normalise(checkpoint.preprocessing)
        self.model = checkpoint.build_model()
        self.temperature, self.task = checkpoint.temperature, checkpoint.task
        self.familiarity = Familiarity(checkpoint.familiarity) if checkpoint.familiarity else None
        self.eval()

    def images(self, pixels: Tensor) -> Tensor:
        return self.normalise(channels_first(pixels)).to(self.model.pos_embed.dtype)

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        images = self.images(pixels)
        if not self.familiarity:
            return (self.probabilities(self.model(images)),)
        seen = observe(self.model, images)
        return self.probabilities(seen.outputs), self.familiarity(seen)

    def probabilities(self, logits: Tensor) -> Tensor:
        return self.task.probabilities(logits.float() / self.temperature)


def _on_host(outputs: Iterable[Tensor]) -> Answers:
    return Answers(*(output.cpu().numpy() for output in outputs))


class Captured(NamedTuple):
    """The whole model as one launch, with the memory that it reads and writes."""

    pixels: Tensor
    graph: torch.cuda.CUDAGraph
    outputs: tuple[Tensor, ...]

    def __call__(self, photo: Tensor) -> Answers:
        self.pixels.copy_(photo)
        self.graph.replay()
        return _on_host(self.outputs)


class TorchEngine:
    def __init__(self, checkpoint: Checkpoint, device: str) -> None:
        self.classes, self.preprocessing = checkpoint.classes, checkpoint.preprocessing
        self.temperature, self.task, self.seen = checkpoint.temperature, checkpoint.task, checkpoint.seen
        self.tells_unfamiliar = bool(checkpoint.familiarity)
        self.device = choose_device(device)
        self.place = str(self.device)
        self.limit = BatchLimit(min(256, photos_to_score(self.device, checkpoint.architecture.kept_patches)))
        self.batch_size = self.limit.size
        self.scorer = Scorer(checkpoint)
        if self.device.type == "cuda":
            self.scorer.model.half()
        elif self.device.type == "cpu":
            use_fastest_linear(self.scorer.model)
        BatchLimit(1).run(lambda _: self.scorer.to(self.device))  # a model that does not fit gets a plain message
        self.single_photos = 0
        self.captured: Captured | None = None

    @torch.inference_mode()
    def __call__(self, pixels: np.ndarray) -> Answers:
        batch = torch.from_numpy(pixels)
        if len(batch) == 1 and self.captured:
            with cuda_lock, torch.cuda.device(self.device):
                return self.captured(batch)
        with self._having_the_gpu():
            answers = self._run(batch)
            if len(batch) == 1 and self.device.type == "cuda":
                self.single_photos += 1
                if self.single_photos == SINGLE_PHOTOS_BEFORE_CAPTURE:
                    self.captured = self._capture(batch, answers.probabilities)
        return answers

    @torch.inference_mode()
    def embed(self, pixels: np.ndarray) -> np.ndarray:
        def in_parts(size: int) -> Tensor:
            parts = (self.scorer.images(part.to(self.device)) for part in torch.from_numpy(pixels).split(size))
            return torch.cat([self.scorer.model.features(part) for part in parts])

        with self._having_the_gpu():
            return self.limit.run(in_parts).float().cpu().numpy()

    @contextmanager
    def _having_the_gpu(self) -> Iterator[None]:
        if self.device.type != "cuda":
            yield
            return
        with cuda_lock, torch.cuda.device(self.device), any_shape_attention():
            yield

    def scorer_for(self, pixels: np.ndarray) -> Scorer:
        return self.scorer

    def _run(self, batch: Tensor) -> Answers:
        def in_parts(size: int) -> Answers:
            outputs = [self.scorer(part.to(self.device)) for part in batch.split(size)]
            return _on_host(map(torch.cat, zip(*outputs, strict=True)))

        return self.limit.run(in_parts)

    def _capture(self, photo: Tensor, expected: np.ndarray) -> Captured | None:
        """For one photo, launching each kernel takes longer than running it. The graph must first prove itself."""
        try:
            pixels = torch.zeros_like(photo, device=self.device)
            with on_stream(torch.cuda.Stream()):
                self.scorer(pixels)
                captured = Captured(pixels, *capture(lambda: self.scorer(pixels)))
            if np.abs(captured(photo).probabilities - expected).max() <= MAX_GRAPH_GAP:
                return captured
            reason = "its answers differ"
        except RuntimeError as error:
            reason = first_line(error)
        notice(f"The model does not work as a CUDA graph here ({reason}), so single photos take a little longer.")
        return None
