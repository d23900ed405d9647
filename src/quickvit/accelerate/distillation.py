"""Distillation: trains one set of weights to give, as any of several cheap stages, the original's answers."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from quickvit.accelerate.stage import Stage
from quickvit.checkpoint import Checkpoint
from quickvit.data.augment import zoomed_crops
from quickvit.data.loader import Loader, in_batches
from quickvit.messages import UserError, progress_bar
from quickvit.model.vit import VisionTransformer
from quickvit.runtime import micro_batch_size
from quickvit.task import Task
from quickvit.training.batches import Augment, Batch
from quickvit.training.loop import Updater
from quickvit.training.optimizer import make_optimizer, suitable_lr
from quickvit.training.retries import RetryingUpdate
from quickvit.training.schedule import learning_rate

BATCH_SIZE, MAX_GRAD_NORM, WARMUP_FRACTION = 16, 1.0, 0.1
LR_SHARE = 0.25  # of the lr that suits fine-tuning: these weights are already close, and DINOv2 is easily upset
SOFTENING = 2.0  # of both models' probabilities, so that the runners-up count too


@dataclass(frozen=True)
class TeacherBatch(Batch):
    """The teacher's answers were worked out once, so it is not run again."""

    features: Tensor  # [B, D]
    logits: Tensor  # [B, classes], calibrated


class DistillationLoss(nn.Module):
    def __init__(self, model: VisionTransformer, task: Task, temperature: float, feature_variance: float) -> None:
        super().__init__()
        self.task = task
        self.model, self.temperature, self.feature_variance = model, SOFTENING * temperature, feature_variance

    def forward(self, images: Tensor, batch: TeacherBatch) -> Tensor:
        features = self.model.features(images).float()
        with torch.autocast(images.device.type, enabled=False):
            answers = self.task.probabilities(batch.logits / SOFTENING)
            losses = self.task.loss(self.model.head(features) / self.temperature, answers)
        losses = losses + (features - batch.features).square().mean(dim=1) / self.feature_variance
        return (losses * batch.loss_weights).sum()


def distil_stages(
    student: Checkpoint,
    stages: list[Stage],
    targets: tuple[Tensor, Tensor],
    loader: Loader,
    epochs: float,
    flip: bool,
    seed: int,
) -> Checkpoint:
    """Each update trains one of the stages. `targets` are each photo's features and calibrated logits."""
    runtime, photos = loader.runtime, loader.photos
    model = replace(student, model={k: v.clone() for k, v in student.model.items()}).build_model().to(runtime.device)
    optimizer, scaler = make_optimizer(model, "adamw", 0.0, runtime), runtime.make_scaler()
    variance = targets[0].var(dim=0).mean().clamp(min=1e-8).item()

    def update_for(stage: Stage) -> RetryingUpdate:
        """Its model shares the student's parameters, and stretches the positions to fit its smaller images."""
        shared = replace(student, model=model.state_dict(keep_vars=True))
        reducing = shared.changed(merge_tokens=stage.merge_tokens, prune_keep=stage.prune_keep).build_model()
        augment = Augment(stage.of(student).preprocessing, jitter=False).to(runtime.device)
        loss = DistillationLoss(reducing, student.task, student.temperature, variance)
        size = micro_batch_size(runtime.device, BATCH_SIZE, student.architecture.num_patches)
        return RetryingUpdate(Updater(augment, loss, optimizer, scaler, runtime, size, MAX_GRAD_NORM))

    updates = [update_for(stage) for stage in stages]
    peak_lr, rng = LR_SHARE * suitable_lr(model), np.random.default_rng(seed)
    order = np.concatenate([rng.permutation(len(photos)) for _ in range(math.ceil(epochs))])
    batches = in_batches(order[: round(epochs * len(photos))], BATCH_SIZE)
    with progress_bar("distilling", sum(map(len, batches))) as bar:
        for number, (chosen, frames) in enumerate(zip(batches, loader.batches(batches), strict=True)):
            crops = torch.from_numpy(zoomed_crops(photos.facts["size"][chosen], photos.view.crop_fraction, flip, rng))
            rest = (crops, torch.full([len(chosen)], 1 / len(chosen)), *(target[chosen] for target in targets))
            batch = TeacherBatch(student.preprocessing.view.image_size, frames, *map(runtime.send, rest))
            updates[number % len(stages)](batch, learning_rate(number, len(batches), peak_lr, WARMUP_FRACTION))
            bar.update(len(chosen))
    weights = {name: value.cpu() for name, value in model.state_dict().items()}
    if not all(value.isfinite().all() for value in weights.values()):
        raise UserError("distilling the cheap stages gave weights that are not finite. Try --device cpu.")
    return replace(student, model=weights)
