"""The peer in finetune.py: a plain timm fine-tuning loop with AdamW and a cosine schedule."""

import argparse
import json
from pathlib import Path

import timm
import torch
from peers import DEVICE, Loop, cosine_schedule, score, tune_timm
from timm.data import create_transform, resolve_model_data_config
from timm.optim import create_optimizer_v2
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

BATCH_SIZE = 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path)
    parser.add_argument("--model", required=True)
    parser.add_argument("--lr", type=float, required=True)
    parser.add_argument("--epochs", type=int, required=True)
    parser.add_argument("--save", type=Path, required=True)
    parser.add_argument("--score", type=Path, help="only score the saved weights on this folder")
    args = parser.parse_args()

    torch.manual_seed(0)
    tune_timm()
    classes = len(ImageFolder(args.data_dir / "train").classes)
    model = timm.create_model(f"hf-hub:{args.model}", pretrained=True, num_classes=classes).to(DEVICE)
    view = resolve_model_data_config(model)
    if args.score:
        model.load_state_dict(torch.load(args.save))
        photos = ImageFolder(args.score, create_transform(**view))
        print(json.dumps(score(model, DataLoader(photos, 16, num_workers=2))))
        return
    augment = create_transform(**view, is_training=True, scale=(0.5, 1.0), color_jitter=None)
    train = ImageFolder(args.data_dir / "train", augment)
    val = ImageFolder(args.data_dir / "val", create_transform(**view))
    batches = DataLoader(train, BATCH_SIZE, shuffle=True, num_workers=2, persistent_workers=True)
    optimizer = create_optimizer_v2(model, "adamw", lr=args.lr, weight_decay=0.05, fused=True)
    updates = args.epochs * len(batches)
    loop = Loop(model, optimizer, schedule=cosine_schedule(optimizer, updates, updates // 10), max_grad_norm=1.0)

    best = -1.0
    for _ in range(args.epochs):
        loop.train(batches)
        if (accuracy := score(model, DataLoader(val, 16, num_workers=2))["accuracy"]) > best:
            best = accuracy
            torch.save(model.state_dict(), args.save)

    print(json.dumps({"accuracy": best}))


if __name__ == "__main__":
    main()
