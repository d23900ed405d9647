"""Distillation: trains a student to give the original's features, and through them its answers, at several sizes.

A linear projection turns the student's features into the original's. At the end it is folded into the original's head.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from quickvit.accelerate.stage import at_grid
from quickvit.accelerate.students import Student
from quickvit.checkpoint import Checkpoint
from quickvit.data.augment import zoomed_crops
from quickvit.data.loader import Loader, in_batches
from quickvit.messages import UserError, progress_bar
from quickvit.model.vit import VisionTransformer
from quickvit.runtime import micro_batch_size
from quickvit.training.batches import Augment, Batch
from quickvit.training.loop import Updater
from quickvit.training.optimizer import add_to_optimizer, make_optimizer, suitable_lr
from quickvit.training.retries import RetryingUpdate
from quickvit.training.schedule import learning_rate
from quickvit.training.validation import Observer

BATCH_SIZE, MAX_GRAD_NORM, WARMUP_FRACTION, LAYER_DECAY = 16, 1.0, 0.1, 0.85
ORIGINAL_LR, STUDENT_LR = 0.5, 2.0  # times the lr that suits the weights. The original's own are already close
PROJECTION_LR = 1e-3
SOFTENING = 2.0  # of both models' probabilities, so that the runners-up count too
FEATURE_WEIGHT = 0.5
RIDGE = 0.3  # mean variances, added in every direction when the projection is first fitted


@dataclass(frozen=True)
class TeacherBatch(Batch):
    features: Tensor  # [B, the original's width]. They were worked out once, so it is not run again


class DistillationLoss(nn.Module):
    head_weight: Tensor
    head_bias: Tensor

    def __init__(self, model: VisionTransformer, projection: nn.Linear, original: Checkpoint, variance: float) -> None:
        super().__init__()
        self.model, self.projection, self.task, self.variance = model, projection, original.task, variance
        for part in ("weight", "bias"):
            self.register_buffer(f"head_{part}", original.model[f"head.{part}"] / (SOFTENING * original.temperature))

    def forward(self, images: Tensor, batch: TeacherBatch) -> Tensor:
        features = self.model.features(images).float()
        with torch.autocast(images.device.type, enabled=False):
            features = self.projection(features)
            ours, theirs = (F.linear(each, self.head_weight, self.head_bias) for each in (features, batch.features))
            losses = self.task.loss(ours, self.task.probabilities(theirs))
        losses = losses + FEATURE_WEIGHT * (features - batch.features).square().mean(dim=1) / self.variance
        return (losses * batch.loss_weights).sum()


class Distiller:
    """Holds the training photos, and the original's features for them. `chances` are each photo's, in an epoch."""

    def __init__(self, original: Checkpoint, loader: Loader, chances: np.ndarray | None, flip: bool, seed: int) -> None:
        self.original, self.loader, self.chances, self.flip = original, loader, chances, flip
        self.runtime, self.rng = loader.runtime, np.random.default_rng(seed)
        self.targets = Observer.of(original, self.runtime).features(loader)

    def fit_projection(self, student: Student, grid_size: int) -> nn.Linear:
        """By ridge regression. For the original's own weights, only what the smaller image changes is fitted."""
        features = Observer.of(at_grid(student.backbone, grid_size), self.runtime).features(self.loader).double()
        start = torch.eye(self.targets.shape[1], features.shape[1]).double() * student.is_original
        targets, centred = self.targets.double(), features - features.mean(dim=0)
        covariance = centred.T @ centred
        damping = (RIDGE * covariance.diagonal().mean() + 1e-9) * torch.eye(len(covariance))
        weight = start + torch.linalg.solve(covariance + damping, centred.T @ (targets - features @ start.T)).T
        projection = nn.Linear(*weight.T.shape)
        projection.load_state_dict({"weight": weight, "bias": (targets - features @ weight.T).mean(dim=0)})
        return projection

    def train(self, student: Student, projection: nn.Linear, grid_sizes: list[int], epochs: float) -> Student:
        """The updates take turns at the grid sizes. The projection is trained in place."""
        runtime, photos, backbone = self.runtime, self.loader.photos, student.backbone
        model = replace(backbone, model={name: value.clone() for name, value in backbone.model.items()}).build_model()
        peak_lr = (ORIGINAL_LR if student.is_original else STUDENT_LR) * suitable_lr(model)
        variance = self.targets.var(dim=0, correction=0).mean().clamp(min=1e-8).item()
        loss = DistillationLoss(model, projection, self.original, variance).to(runtime.device)
        optimizer, scaler = make_optimizer(model, "adamw", 0.0, runtime, LAYER_DECAY), runtime.make_scaler()
        add_to_optimizer(optimizer, projection, 1 if student.is_original else max(1, PROJECTION_LR / peak_lr), 0.0)

        def update_for(grid_size: int) -> RetryingUpdate:
            augment = Augment(at_grid(backbone, grid_size).preprocessing, jitter=False).to(runtime.device)
            size = micro_batch_size(runtime.device, BATCH_SIZE, grid_size**2)
            return RetryingUpdate(Updater(augment, loss, optimizer, scaler, runtime, size, MAX_GRAD_NORM))

        updates, batches = [*map(update_for, grid_sizes)], in_batches(self._order(epochs), BATCH_SIZE)
        with progress_bar("distilling", sum(map(len, batches))) as bar:
            for number, (chosen, frames) in enumerate(zip(batches, self.loader.batches(batches), strict=True)):
                crops = zoomed_crops(photos.facts["size"][chosen], photos.view.crop_fraction, self.flip, self.rng)
                rest = (torch.from_numpy(crops), torch.full([len(chosen)], 1 / len(chosen)), self.targets[chosen])
                batch = TeacherBatch(photos.view.image_size, frames, *map(runtime.send, rest))
                updates[number % len(updates)](batch, learning_rate(number, len(batches), peak_lr, WARMUP_FRACTION))
                bar.update(len(chosen))
        weights = {name: value.cpu() for name, value in model.state_dict().items()}
        if not all(value.isfinite().all() for value in weights.values()):
            raise UserError("distilling gave weights that are not finite. Try --device cpu.")
        return replace(student, backbone=replace(backbone, model=weights))

    def classifier(self, student: Student, projection: nn.Linear, grid_size: int) -> Checkpoint:
        """The student as an ordinary model, with one head that does the projection's work and the original head's."""
        original, backbone = self.original, student.backbone
        weight, bias = original.model["head.weight"], original.model["head.bias"]
        head = {
            "head.weight": weight @ projection.weight.detach().cpu(),
            "head.bias": weight @ projection.bias.detach().cpu() + bias,
        }
        model = replace(backbone, classes=original.classes, model=backbone.model | head, task=original.task)
        return at_grid(replace(model, temperature=original.temperature), grid_size)

    def _order(self, epochs: float) -> np.ndarray:
        count = len(self.targets)
        wanted = max(BATCH_SIZE, round(epochs * count))
        if self.chances is not None:
            return self.rng.choice(count, wanted, p=self.chances)
        return np.concatenate([self.rng.permutation(count) for _ in range(math.ceil(wanted / count))])[:wanted]
