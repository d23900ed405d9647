"""Keeps count of an epoch's photos, loss and time, without making the host wait for the GPU at every update."""

import math
import time

import torch
from torch import Tensor

from quickvit.processes import ProcessGroup
from quickvit.training.state import Progress


class Meter:
    def __init__(self, progress: Progress, processes: ProcessGroup) -> None:
        self.progress, self.processes = progress, processes
        self.unread: list[tuple[Tensor, Tensor, int]] = []
        self.skipped_in_a_row = 0  # updates whose gradient was not finite
        self.start_epoch()

    def start_epoch(self) -> None:
        self.started = time.perf_counter() - self.progress.seconds

    def add(self, loss: Tensor, grad_norm: Tensor, photos: int) -> None:
        self.unread.append((loss, grad_norm, photos))
        self.progress.seen += photos

    def read(self) -> None:
        """Waits for the device, and brings the counts up to date."""
        losses, grad_norms, counts = zip(*self.unread, strict=True)
        readings = torch.stack([*losses, *grad_norms]).view(2, -1).tolist()
        self.unread, loss_sum = [], 0.0
        for loss, grad_norm, photos in zip(*readings, counts, strict=True):
            loss_sum += loss * photos if math.isfinite(loss) else 0
            self.skipped_in_a_row = 0 if math.isfinite(grad_norm) else self.skipped_in_a_row + 1
        self.progress.loss_sum += sum(self.processes.gather(loss_sum)) / self.processes.size
        self.progress.seconds = time.perf_counter() - self.started
