"""Finds out, from a few small images, whether a backbone's top blocks suit these photos.

The top blocks hold what it learned about everyday things. Where they tell the classes apart far better than the middle
blocks do, they are best left alone. Where they add little, they have to be trained.
"""

import math

import numpy as np
import torch
from torch import Tensor

from quickvit.checkpoint import Checkpoint
from quickvit.data.dataset import Datasets
from quickvit.data.loader import Loader
from quickvit.data.normalise import Normalise
from quickvit.memory import BatchLimit
from quickvit.model.familiarity import middle_block
from quickvit.model.vit import VisionTransformer
from quickvit.runtime import Runtime, photos_to_score
from quickvit.training.validation import run_over
from quickvit.transfer.discriminant import Discriminant

GRID_SIZE = 7
PHOTOS, MAX_CLASSES, FOLDS = 240, 60, 4
SHRINKAGE = 1.0
MIN_GAIN = 0.6  # in the log odds of a right answer: from 50% to 65%, or from 90% to 94%


def top_blocks_help(middle_accuracy: float, top_accuracy: float) -> bool:
    return math.log(top_accuracy / (1 - top_accuracy) * (1 - middle_accuracy) / middle_accuracy) > MIN_GAIN


def layer_accuracies(backbone: Checkpoint, data: Datasets, runtime: Runtime) -> tuple[float, float]:
    """Of a linear head on the middle, and on the top. Both are cross-validated on training photos alone."""
    chosen, folds = _sample(data)
    sample, model = data.train.subset(chosen), backbone.build_model().to(runtime.device)
    normalise = Normalise(backbone.preprocessing.shrunk_from(sample.photos.view.image_size)).to(runtime.device)
    limit = BatchLimit(photos_to_score(runtime.device, model.architecture.num_patches))
    features = run_over(lambda images: _features(model, images), normalise, Loader(sample.photos, runtime), limit)
    labels = torch.from_numpy(np.unique(data.train.strata[chosen], return_inverse=True)[1])
    middle, top = (_cross_validate(layer, labels, torch.from_numpy(folds)) for layer in features.unbind(1))
    return middle, top


def _sample(data: Datasets) -> tuple[np.ndarray, np.ndarray]:
    """Equally many photos of the largest classes, and a fold for each. A family gives one, or twins would flatter."""
    train, rng = data.train, np.random.default_rng(0)
    order = np.argsort(train.photos.facts["digest"])  # by content, so that names and folders make no difference
    families = data.families("train")[order]
    labels = train.strata
    distinct = rng.permutation(order[np.sort(np.unique(families * (labels.max() + 1) + labels[order], True)[1])])
    largest = np.argsort(-np.bincount(labels[distinct]), kind="stable")[:MAX_CLASSES]
    chosen = np.concatenate([distinct[labels[distinct] == label][: PHOTOS // len(largest)] for label in largest])
    return np.sort(chosen), np.argsort(chosen) % FOLDS


def _features(model: VisionTransformer, images: Tensor) -> Tensor:
    """[B, 2, 2D]: the first token beside the mean token, after the middle block and after the last."""
    tokens, outputs = model.embed(images), []
    for block in model.blocks:
        tokens = block(tokens)
        outputs.append(tokens)
    read = [model.norm(outputs[middle_block(len(outputs))]), model.norm(tokens)]
    return torch.stack([torch.cat([layer[:, 0], layer.mean(dim=1)], dim=1) for layer in read], dim=1)


def _cross_validate(features: Tensor, labels: Tensor, folds: Tensor) -> float:
    """With one imagined hit and one miss, so that it is never 0 or 1."""
    right = 0
    for is_held in (folds == fold for fold in folds.unique()):
        weight, bias = Discriminant(features[~is_held], labels[~is_held], int(labels.max()) + 1).head(SHRINKAGE)
        right += int(((features[is_held] @ weight.T + bias).argmax(dim=1) == labels[is_held]).sum())
    return (right + 1) / (len(labels) + 2)
