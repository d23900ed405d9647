"""A first stage for a learned router: alone, it learns to score patches as a teacher's CLS token attends to them."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from quickvit.analysis.attention import attention_maps
from quickvit.checkpoint import Checkpoint
from quickvit.data.loader import Loader, in_batches
from quickvit.data.normalise import Normalise
from quickvit.memory import BatchLimit
from quickvit.messages import notice, progress_bar
from quickvit.model.tokens.router import LearnedRouter
from quickvit.pretrained.sources import load_pretrained
from quickvit.settings import TrainingSettings
from quickvit.training.run import Run
from quickvit.training.validation import Validator, plain_views, run_over


def load_teacher(run: Run) -> Checkpoint | None:
    """Only while the router is still to be distilled. Call it early: the teacher may be a best.pth that will move."""
    training = run.settings.training
    if not training.router_epochs or (run.state and run.state.progress.router_overlap is not None):
        return None
    teacher = load_pretrained(name := training.teacher or run.settings.model.pretrained)
    notice(f"Teacher: {name}.")
    return teacher


def distil_router(teacher: Checkpoint, validator: Validator, settings: TrainingSettings, pass_size: int) -> float:
    """Returns the overlap on val: the share of the teacher's top patches that the router keeps."""
    model, normalise, loaders = validator.model, validator.normalise, validator.loaders
    router, architecture, train = model.router, model.architecture, loaders["train"]
    assert isinstance(router, LearnedRouter)
    model.eval()
    limit = BatchLimit(pass_size)
    targets = _teacher_attention(teacher, architecture.grid_size, loaders, limit)

    def fit() -> dict[str, Tensor]:
        optimizer = torch.optim.AdamW(router.parameters(), settings.router_lr, weight_decay=0.0)
        rng, count = np.random.default_rng(settings.seed), len(train.photos)
        orders = (rng.permutation(count) for _ in range(settings.router_epochs))
        batches = [batch for order in orders for batch in in_batches(order, limit.size)]
        with progress_bar("distilling the router", count * settings.router_epochs) as bar:
            for batch, images in zip(batches, plain_views(train, batches), strict=True):
                with torch.no_grad():
                    tokens = model.embed(normalise(images))
                F.cross_entropy(router.scores(tokens), train.runtime.send(targets["train"][batch])).backward()
                optimizer.step()
                optimizer.zero_grad()
                bar.update(len(batch))
        return {name: value.cpu() for name, value in router.state_dict().items()}

    router.load_state_dict(train.runtime.processes.from_main(fit))
    scores = run_over(lambda images: router.scores(model.embed(images)), normalise, loaders["val"], limit)
    share = overlap(scores, targets["val"], router.count)
    chance = router.count / architecture.num_patches
    notice(f"On val, the router keeps {share:.1%} of the teacher's top {router.count} patches. Chance is {chance:.0%}.")
    return share


def overlap(scores: Tensor, other_scores: Tensor, count: int) -> float:
    ours, theirs = (values.topk(count, dim=1).indices for values in (scores, other_scores))
    return torch.zeros_like(scores).scatter(1, theirs, 1.0).gather(1, ours).mean().item()


def _teacher_attention(
    teacher: Checkpoint, grid_size: int, loaders: dict[str, Loader], limit: BatchLimit
) -> dict[str, Tensor]:
    """[photos, N] for each split, with rows that sum to 1. The teacher sees all the patches, on the student's grid."""
    device, view = loaders["val"].runtime.device, loaders["val"].photos.view
    teacher = teacher.plain().at_size(grid_size * teacher.architecture.patch_size)
    normalise = Normalise(teacher.preprocessing.shrunk_from(view.image_size)).to(device)
    model = teacher.build_model().to(device)

    def attention(images: Tensor) -> Tensor:
        return F.normalize(attention_maps(model, images).flatten(1), p=1, dim=1)

    return {name: run_over(attention, normalise, loader, limit) for name, loader in loaders.items()}
