"""What training minimises."""

import numpy as np
import torch
from torch import Tensor, nn

from quickvit.model.vit import VisionTransformer
from quickvit.settings import TrainingSettings
from quickvit.task import Task
from quickvit.training.batches import LabelledBatch


class Objective(nn.Module):
    """The model and its loss. A subclass may add a second loss."""

    def __init__(
        self, model: VisionTransformer, task: Task, settings: TrainingSettings, shares: np.ndarray | None = None
    ) -> None:
        """`shares` are the classes' shares of the training photos, for a balanced loss."""
        super().__init__()
        self.model, self.task, self.label_smoothing = model, task, settings.label_smoothing
        # With these added in training, the model's own logits need not favour the common classes (logit adjustment).
        self.log_shares = None if shares is None else nn.Buffer(torch.tensor(shares).float().log())
        self.decoder: nn.Module | None = None  # layers that only a second loss needs: they are not part of the model

    def forward(self, images: Tensor, batch: LabelledBatch) -> Tensor:
        """These photos' part of the update's mean loss. The parts of all its micro-batches add up to that mean."""
        return (self.cross_entropy(self.model(images), batch.labels) * batch.loss_weights).sum()

    def cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        """[B, classes] -> [B]"""
        logits = logits.float() if self.log_shares is None else logits.float() + self.log_shares
        return self.task.loss(logits, labels, self.label_smoothing)

    def set_progress(self, share_done: float) -> None:
        """For a loss that changes in the course of a run. This one does not."""
