"""The peers in time_to_accuracy.py, from scratch: timm's ViT on a DeiT-style recipe, and timm's ResNet-18.

Like train.py, it writes a line an epoch to metrics.jsonl, and the best epoch's test score to results.json.
"""

import argparse
import json
import os
from copy import deepcopy
from itertools import starmap
from pathlib import Path
from typing import Any

import timm
import torch
from peers import DEVICE, Loop, cosine_schedule, score, tune_timm
from timm.data import Mixup, create_dataset, create_loader
from timm.models import VisionTransformer
from timm.optim import create_optimizer_v2

AUGMENTATIONS: dict[str, dict[str, Any]] = {
    "timm-vit": {"auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.25, "re_mode": "pixel"},
    "resnet": {"color_jitter": None},
}
MIN_CROP_AREA = 0.35  # DeiT's 0.08 leaves too little of a small photo


def make_model(args: argparse.Namespace, classes: int) -> torch.nn.Module:
    if args.peer == "resnet":
        return timm.create_model("resnet18", num_classes=classes)
    shape = {name: getattr(args, name) for name in ("embed_dim", "depth", "num_heads")}
    return VisionTransformer(args.image_size, args.patch_size, num_classes=classes, drop_path_rate=0.1, **shape)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=AUGMENTATIONS)
    for name in ("epochs", "batch-size", "image-size", "patch-size", "embed-dim", "depth", "num-heads", "seed"):
        parser.add_argument(f"--{name}", type=int, required=True)
    for name, kind in {"data-dir": Path, "output-dir": Path, "lr": float}.items():
        parser.add_argument(f"--{name}", type=kind, required=True)
    args = parser.parse_args()

    def loader(split: str, **options: Any) -> Any:
        photos, size = create_dataset("", str(args.data_dir / split)), (3, args.image_size, args.image_size)
        options |= {"num_workers": os.cpu_count(), "device": DEVICE, "pin_memory": DEVICE.type == "cuda"}
        return create_loader(photos, size, args.batch_size, interpolation="bicubic", **options)

    torch.manual_seed(args.seed)
    tune_timm()
    train, val = loader("train", is_training=True, scale=(MIN_CROP_AREA, 1), **AUGMENTATIONS[args.peer]), loader("val")
    classes = len(train.dataset.reader.class_to_idx)
    model = make_model(args, classes).to(DEVICE, memory_format=torch.channels_last)  # type: ignore[call-overload]
    mixup = Mixup(0.8, 1.0, label_smoothing=0, num_classes=classes) if args.peer == "timm-vit" else None
    optimizer = create_optimizer_v2(model, "adamw", args.lr, weight_decay=0.05, fused=True)
    updates = args.epochs * len(train)
    compiled = DEVICE.type == "cuda" or args.peer == "timm-vit"  # on a CPU, oneDNN already does the ResNet's work
    loop = Loop(model, optimizer, compiled, cosine_schedule(optimizer, updates, updates // 20))

    args.output_dir.mkdir(parents=True, exist_ok=True)
    best, best_accuracy = model, -1.0
    for epoch in range(args.epochs):
        loop.train(starmap(mixup, train) if mixup else train)
        if (accuracy := score(model, val)["accuracy"]) > best_accuracy:
            best, best_accuracy = deepcopy(model), accuracy
        with (args.output_dir / "metrics.jsonl").open("a") as log:
            print(json.dumps({"epoch": epoch + 1, "val_accuracy": accuracy}), file=log)
    results = {"test": score(best, loader("test"))} if (args.data_dir / "test").exists() else {}
    (args.output_dir / "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main()
