"""The peers in time_to_accuracy.py, from scratch: timm's ViT, timm's ResNet-18, and a small CNN in airbench's style.

They get quickvit's splits, its cache and its augmentation by the batch, so that none of them waits for a JPEG.
Like train.py, it writes a line for each validation to metrics.jsonl, and the best epoch's test score to results.json.
"""

import argparse
import json
import math
from collections.abc import Iterator
from copy import deepcopy
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from harness import REPO
from peers import DEVICE, RUNTIME, Loop, cosine_schedule, score, tune_timm
from torch import Tensor, nn

from quickvit.data.augment import augment, draw_augmentations
from quickvit.data.loader import Loader, in_batches
from quickvit.settings import load_settings
from quickvit.training.muon import MuonBesideAdamW
from quickvit.training.start import datasets_for
from quickvit.training.validation import plain_views

CNN_WIDTHS = (24, 32, 96, 192)  # about as many multiply-adds as speedrun's smallest model
VALIDATIONS = 4  # as in speedrun


def normalised(images: Tensor) -> Tensor:
    return (images - 115) / 64


def small_cnn(classes: int, images: Tensor) -> nn.Module:
    """A fixed whitening layer, three stages that start near the identity, and a global maximum."""
    patches = F.unfold(images.cpu(), 2, stride=2).mT.flatten(0, 1)
    variances, directions = torch.linalg.eigh(patches.T @ patches / len(patches))
    filters = (directions / (variances + 5e-4).sqrt()).T.reshape(-1, 3, 2, 2)
    whitening = nn.Conv2d(3, CNN_WIDTHS[0], 2, stride=2, bias=False).requires_grad_(False)
    whitening.weight.copy_(torch.cat([filters, -filters]))
    layers: list[nn.Module] = [whitening, nn.GELU()]
    for before, after in pairwise(CNN_WIDTHS):
        first, second = (nn.Conv2d(width, after, 3, padding=1, bias=False) for width in (before, after))
        for convolution in (first, second):
            nn.init.dirac_(convolution.weight[: convolution.in_channels])
        layers += [first, nn.MaxPool2d(2), nn.BatchNorm2d(after), nn.GELU(), second, nn.BatchNorm2d(after), nn.GELU()]
    return nn.Sequential(*layers, nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(CNN_WIDTHS[-1], classes))


class BothViews(nn.Module):
    """The peers too are scored on each photo and its mirror image."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images) + self.model(images.flip(3))


def make_model(args: argparse.Namespace, classes: int, images: Tensor) -> nn.Module:
    if args.peer == "cnn":
        return small_cnn(classes, images)
    import timm

    tune_timm()
    if args.peer == "resnet":
        return timm.create_model("resnet18", num_classes=classes)
    shape = {name: getattr(args, name) for name in ("embed_dim", "depth", "num_heads")}
    return timm.models.VisionTransformer(args.image_size, args.patch_size, num_classes=classes, **shape)


def make_optimizer(peer: str, model: nn.Module, lr: float) -> torch.optim.Optimizer:
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    groups: list[dict[str, Any]] = [
        {"params": [weight for weight in trained if weight.dim() == 4], "muon": peer == "cnn"},
        {"params": [weight for weight in trained if weight.dim() == 2]},
        {"params": [weight for weight in trained if weight.dim() not in (2, 4)], "weight_decay": 0.0},
    ]
    return MuonBesideAdamW(groups, RUNTIME.autocast, lr=lr, weight_decay=0.05, fused=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=("timm-vit", "resnet", "cnn"))
    for name in ("epochs", "batch-size", "image-size", "patch-size", "embed-dim", "depth", "num-heads", "seed"):
        parser.add_argument(f"--{name}", type=int, required=True)
    for name, kind in {"data-dir": Path, "output-dir": Path, "cache-dir": Path, "lr": float}.items():
        parser.add_argument(f"--{name}", type=kind, required=True)
    args = parser.parse_args()

    flags = {"data_dir": args.data_dir, "cache_dir": args.cache_dir, "min_crop_area": 0.5, "jitter": 0.0}
    settings = load_settings(REPO / "config.py", flags=flags)
    data = datasets_for(settings, args.image_size, None)
    loaders = {name: Loader(split.photos, RUNTIME) for name, split in data.splits.items()}
    rng = np.random.default_rng(args.seed)
    torch.manual_seed(args.seed)

    def plain(split: str) -> Iterator[tuple[Tensor, Tensor]]:
        batches = in_batches(np.arange(len(data.splits[split])), args.batch_size)
        for batch, images in zip(batches, plain_views(loaders[split], batches), strict=True):
            yield normalised(images), torch.from_numpy(data.splits[split].labels[batch])

    def augmented(epoch: int) -> Iterator[tuple[Tensor, Tensor]]:
        views = draw_augmentations(data.train.photos.facts["size"], settings.view, rng)
        views[:, 4] = (np.arange(len(views)) + epoch) % 2  # alternating flips
        batches = in_batches(rng.permutation(len(views)), args.batch_size)[: len(views) // args.batch_size]
        for batch, frames in zip(batches, loaders["train"].batches(batches), strict=True):
            images = augment(frames, RUNTIME.send(torch.from_numpy(views[batch])), args.image_size, jitter=False)
            yield normalised(images), torch.from_numpy(data.train.labels[batch])

    model = make_model(args, len(data.classes), next(plain("train"))[0])
    model.to(DEVICE, memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer = make_optimizer(args.peer, model, args.lr)
    updates = args.epochs * (len(data.train) // args.batch_size)
    # On a CPU, compiling takes over a minute, which these short runs never get back.
    loop = Loop(model, optimizer, DEVICE.type == "cuda", cosine_schedule(optimizer, updates, updates // 20), 1.0)

    args.output_dir.mkdir(parents=True, exist_ok=True)
    best, best_accuracy = model, -1.0
    for epoch in range(args.epochs):
        loop.train(augmented(epoch))
        if (args.epochs - 1 - epoch) % math.ceil(args.epochs / VALIDATIONS):
            continue
        if (accuracy := score(BothViews(model), plain("val"))["accuracy"]) > best_accuracy:
            best, best_accuracy = deepcopy(model), accuracy
        with (args.output_dir / "metrics.jsonl").open("a") as log:
            print(json.dumps({"epoch": epoch + 1, "val_accuracy": accuracy}), file=log)
    results = {"test": score(BothViews(best), plain("test"))} if "test" in loaders else {}
    (args.output_dir / "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main()
