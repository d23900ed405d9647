"""Runs a checkpoint in PyTorch: fp32 on a CPU; on CUDA, half precision and a captured graph for single photos."""

import threading

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from quickvit.checkpoint import Checkpoint
from quickvit.data.normalise import Normalise, channels_first
from quickvit.model.kernels import use_fastest_linear
from quickvit.runtime import choose_device, photos_to_score

SINGLE_PHOTOS_BEFORE_CAPTURE = 3  # they warm the kernels up, and show that capturing will pay
# Not cuDNN's, which takes a good part of a second to plan for each new shape. Cascades and merging have many.
ANY_SHAPE_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

# Servers call from many threads. A graph has one input buffer, and a process can capture only one at a time.
cuda_lock = threading.Lock()


class Scorer(nn.Module):
    """uint8 [B, S, S, 3] pixels -> [B, classes] calibrated probabilities. This is also what gets exported."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        self.normalise = Normalise(checkpoint.preprocessing)
        self.model = checkpoint.build_model()
        self.temperature = checkpoint.temperature
        self.eval()

    def forward(self, pixels: Tensor) -> Tensor:
        images = self.normalise(channels_first(pixels)).to(self.model.pos_embed.dtype)
        return (self.model(images).float() / self.temperature).softmax(dim=1)


class TorchEngine:
    def __init__(self, checkpoint: Checkpoint, device: str) -> None:
        self.classes, self.preprocessing = checkpoint.classes, checkpoint.preprocessing
        self.temperature = checkpoint.temperature
        self.device = choose_device(device)
        self.place = str(self.device)
        self.batch_size = min(256, photos_to_score(self.device, checkpoint.architecture.kept_patches))
        self.scorer = Scorer(checkpoint).to(self.device)
        if self.device.type == "cuda":
            self.scorer.model.half()
        elif self.device.type == "cpu":
            use_fastest_linear(self.scorer.model)
        self.single_photos = 0
        self.captured: tuple[torch.cuda.CUDAGraph, Tensor, Tensor] | None = None

    @torch.inference_mode()
    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        batch = torch.from_numpy(pixels)
        if self.device.type != "cuda":
            return self.scorer(batch.to(self.device)).cpu().numpy()
        with cuda_lock, torch.cuda.device(self.device), sdpa_kernel(ANY_SHAPE_KERNELS):
            self.single_photos += len(batch) == 1
            if len(batch) == 1 and self.single_photos > SINGLE_PHOTOS_BEFORE_CAPTURE:
                return self._replay(batch).cpu().numpy()
            return self.scorer(batch.to(self.device)).cpu().numpy()

    def scorer_for(self, pixels: np.ndarray) -> Scorer:
        return self.scorer

    def _replay(self, batch: Tensor) -> Tensor:
        """One launch for the whole model. For one photo, launching each kernel takes longer than running it."""
        if self.captured is None:
            graph, pixels = torch.cuda.CUDAGraph(), batch.to(self.device)
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                self.scorer(pixels)  # cuBLAS sets up its workspace for each stream, which a capture must not see
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                probabilities = self.scorer(pixels)
            self.captured = graph, pixels, probabilities
        graph, pixels, probabilities = self.captured
        pixels.copy_(batch)
        graph.replay()
        return probabilities
