"""The peer in finetune.py: a plain timm fine-tuning loop with AdamW and a cosine schedule."""

import argparse
import json
from pathlib import Path

import timm
import torch
from timm.data import create_transform, resolve_model_data_config
from timm.optim import create_optimizer_v2
from timm.scheduler import CosineLRScheduler
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

BATCH_SIZE = 32


@torch.no_grad()
def accuracy(model: torch.nn.Module, photos: ImageFolder, device: str) -> float:
    model.eval()
    batches = DataLoader(photos, 16, num_workers=2)
    return sum((model(x.to(device)).argmax(1).cpu() == y).sum().item() for x, y in batches) / len(photos)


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
    device = "cuda" if torch.cuda.is_available() else "cpu"
    classes = len(ImageFolder(args.data_dir / "train").classes)
    model = timm.create_model(f"hf-hub:{args.model}", pretrained=True, num_classes=classes).to(device)
    view = resolve_model_data_config(model)
    if args.score:
        model.load_state_dict(torch.load(args.save))
        photos = ImageFolder(args.score, create_transform(**view))
        print(json.dumps({"accuracy": accuracy(model, photos, device), "images": len(photos)}))
        return
    augment = create_transform(**view, is_training=True, scale=(0.5, 1.0), color_jitter=None)
    train = ImageFolder(args.data_dir / "train", augment)
    val = ImageFolder(args.data_dir / "val", create_transform(**view))
    batches = DataLoader(train, BATCH_SIZE, shuffle=True, num_workers=2, persistent_workers=True)
    optimizer = create_optimizer_v2(model, "adamw", lr=args.lr, weight_decay=0.05, fused=True)
    updates = args.epochs * len(batches)
    schedule = CosineLRScheduler(optimizer, updates, warmup_t=updates // 10, warmup_lr_init=1e-6, t_in_epochs=False)

    best = -1.0
    for epoch in range(args.epochs):
        model.train()
        for update, (images, labels) in enumerate(batches, epoch * len(batches) + 1):
            with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
                logits = model(images.to(device))
                loss = torch.nn.functional.cross_entropy(logits, labels.to(device), label_smoothing=0.1)
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step_update(update)
        if (score := accuracy(model, val, device)) > best:
            best = score
            torch.save(model.state_dict(), args.save)

    print(json.dumps({"accuracy": best}))


if __name__ == "__main__":
    main()
