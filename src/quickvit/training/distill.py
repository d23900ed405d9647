"""Teaches one set of weights to give, from cheap looks at a photo, the original's answers from a full one."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from quickvit.checkpoint import Checkpoint
from quickvit.data.augment import augment, zoomed_draws
from quickvit.data.loader import Loader, in_batches
from quickvit.data.normalise import Normalise
from quickvit.messages import UserError, progress_bar
from quickvit.runtime import Runtime
from quickvit.settings import Settings
from quickvit.training.batches import Batch
from quickvit.training.optimizer import make_optimizer, set_learning_rate, suitable_lr
from quickvit.training.schedule import learning_rate
from quickvit.training.step import Step

LR_SHARE = 0.25  # of the lr that suits fine-tuning: these weights are already close, and DINOv2 is easily upset
SOFTENING = 2.0  # of both models' probabilities, so that the runners-up count too


@dataclass(frozen=True)
class Look:
    """A way to look at a photo."""

    image_size: int
    merge_tokens: int = 0
    prune_keep: float = 1.0
    centre: float = 1.0

    def of(self, checkpoint: Checkpoint) -> Checkpoint:
        """A model that takes the same pixels as this one, and shrinks them for itself."""
        changed = checkpoint.plain().changed(
            self.image_size, merge_tokens=self.merge_tokens, prune_keep=self.prune_keep
        )
        source_size = checkpoint.preprocessing.view.image_size
        seen = changed.preprocessing.shrunk_from(source_size, self.centre)
        return replace(changed, preprocessing=seen)

    def __str__(self) -> str:
        thinned = " merged" if self.merge_tokens else " pruned" if self.prune_keep < 1 else ""
        return f"{self.image_size} px{thinned}" + f" of the middle {self.centre:.0%}" * (self.centre < 1)


class Imitation(nn.Module):
    """The loss for the current look. Its targets were worked out once, so the original is not run again."""

    def __init__(
        self, student: Checkpoint, looks: list[Look], features: Tensor, logits: Tensor, runtime: Runtime
    ) -> None:
        super().__init__()
        self.runtime, self.view_size = runtime, student.preprocessing.view.image_size
        self.model = replace(student, model={k: v.clone() for k, v in student.model.items()}).build_model()
        self.model.to(runtime.device)
        self.temperature = SOFTENING * student.temperature
        self.features, self.logits = features.to(runtime.device), logits.to(runtime.device)
        self.spread = features.var(dim=0).mean().clamp(min=1e-8).item()
        self.look = looks[0]
        self.views = {}
        for look in looks:
            seen = look.of(student)
            self.views[look] = Normalise(seen.preprocessing).to(runtime.device), seen.architecture

    def forward(self, frames: Tensor, draws: Tensor, photos: Tensor, weights: Tensor) -> Tensor:
        normalise, self.model.shape = self.views[self.look]  # the shape decides how tokens are thinned
        images = normalise(augment(frames, draws, self.view_size, jitter=False))
        with self.runtime.autocast():
            features = self.model.features(images).float()
        answers = (self.logits[photos] / SOFTENING).softmax(dim=1)
        losses = F.cross_entropy(self.model.head(features) / self.temperature, answers, reduction="none")
        losses = losses + (features - self.features[photos]).square().mean(dim=1) / self.spread
        return (losses * weights).sum()


def teach_looks(
    student: Checkpoint,
    looks: list[Look],
    targets: tuple[Tensor, Tensor],
    loader: Loader,
    epochs: float,
    settings: Settings,
) -> Checkpoint:
    """Each update trains one of the looks. `targets` are each photo's features and calibrated logits."""
    runtime, photos = loader.runtime, loader.photos
    imitation = Imitation(student, looks, *targets, runtime)
    optimizer = make_optimizer(imitation.model, settings.training)
    step = Step(imitation, optimizer, settings, runtime, student.architecture.num_patches, compiled=False)
    peak_lr, rng = LR_SHARE * suitable_lr(imitation.model), np.random.default_rng(settings.training.seed)
    order = np.concatenate([rng.permutation(len(photos)) for _ in range(math.ceil(epochs))])
    batches = in_batches(order[: round(epochs * len(photos))], settings.training.batch_size)
    with progress_bar("teaching cheap looks", sum(map(len, batches))) as bar:
        for update, (batch, frames) in enumerate(zip(batches, loader.batches(batches), strict=True)):
            imitation.look = looks[update % len(looks)]
            draws = zoomed_draws(photos.facts["size"][batch], photos.view.crop_fraction, settings.view.flip, rng)
            rest = (draws, batch, np.full(len(batch), 1 / len(batch), np.float32))
            set_learning_rate(optimizer, learning_rate(update, len(batches), peak_lr, warmup_fraction=0.1))
            step(Batch(frames, *(runtime.send(torch.from_numpy(part)) for part in rest)))
            bar.update(len(batch))
    weights = {name: value.cpu() for name, value in imitation.model.state_dict().items()}
    if not all(value.isfinite().all() for value in weights.values()):
        raise UserError("teaching the cheap looks gave weights that are not finite. Try --device cpu.")
    return replace(student, model=weights)
