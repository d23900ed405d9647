"""Runs a checkpoint in PyTorch: fp32 on a CPU; on CUDA, half precision and a captured graph for single photos."""

import threading
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from quickvit.checkpoint import Checkpoint
from quickvit.data.normalise import Normalise, channels_first
from quickvit.devices import choose_device
from quickvit.graphs import capture, on_stream
from quickvit.memory import BatchLimit
from quickvit.messages import first_line, notice
from quickvit.model.kernels import any_shape_attention, use_fastest_linear
from quickvit.runtime import photos_to_score

SINGLE_PHOTOS_BEFORE_CAPTURE = 3  # they warm the kernels up, and show that capturing will pay
MAX_GRAPH_GAP = 1e-3  # in any probability

# Servers call from many threads. A graph has one input buffer, and a process can capture only one at a time.
cuda_lock = threading.Lock()


class Scorer(nn.Module):
    """uint8 [B, S, S, 3] pixels -> [B, classes] calibrated probabilities. This is also what gets exported."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        self.normalise = Normalise(checkpoint.preprocessing)
        self.model = checkpoint.build_model()
        self.temperature, self.task = checkpoint.temperature, checkpoint.task
        self.eval()

    def forward(self, pixels: Tensor) -> Tensor:
        images = self.normalise(channels_first(pixels)).to(self.model.pos_embed.dtype)
        return self.task.probabilities(self.model(images).float() / self.temperature)


class Captured(NamedTuple):
    """The whole model as one launch, with the memory that it reads and writes."""

    pixels: Tensor
    graph: torch.cuda.CUDAGraph
    probabilities: Tensor

    def __call__(self, photo: Tensor) -> np.ndarray:
        self.pixels.copy_(photo)
        self.graph.replay()
        return self.probabilities.cpu().numpy()


class TorchEngine:
    def __init__(self, checkpoint: Checkpoint, device: str) -> None:
        self.classes, self.preprocessing = checkpoint.classes, checkpoint.preprocessing
        self.temperature, self.task, self.seen = checkpoint.temperature, checkpoint.task, checkpoint.seen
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
    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        batch = torch.from_numpy(pixels)
        if self.device.type != "cuda":
            return self._run(batch)
        with cuda_lock, torch.cuda.device(self.device):
            if len(batch) == 1 and self.captured:
                return self.captured(batch)
            with any_shape_attention():
                probabilities = self._run(batch)
                self.single_photos += len(batch) == 1
                if len(batch) == 1 and self.single_photos == SINGLE_PHOTOS_BEFORE_CAPTURE:
                    self.captured = self._capture(batch, probabilities)
            return probabilities

    def scorer_for(self, pixels: np.ndarray) -> Scorer:
        return self.scorer

    def _run(self, batch: Tensor) -> np.ndarray:
        def in_parts(size: int) -> np.ndarray:
            return torch.cat([self.scorer(part.to(self.device)) for part in batch.split(size)]).cpu().numpy()

        return self.limit.run(in_parts)

    def _capture(self, photo: Tensor, expected: np.ndarray) -> Captured | None:
        """For one photo, launching each kernel takes longer than running it. The graph must first prove itself."""
        try:
            pixels = torch.zeros_like(photo, device=self.device)
            with on_stream(torch.cuda.Stream()):
                self.scorer(pixels)
                captured = Captured(pixels, *capture(lambda: self.scorer(pixels)))
            if np.abs(captured(photo) - expected).max() <= MAX_GRAPH_GAP:
                return captured
            reason = "its answers differ"
        except RuntimeError as error:
            reason = first_line(error)
        notice(f"The model does not work as a CUDA graph here ({reason}), so single photos take a little longer.")
        return None
