"""The peers in train.py: a plain PyTorch loop as tutorials write it, and timm at its best."""

import argparse
import json
import os
import time
from pathlib import Path
from typing import Any

import torch
from peers import DEVICE, Loop, score, tune_timm
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
Setup = tuple[nn.Module, torch.optim.Optimizer, Any, Any]  # and the train and val loaders


class PlainBlock(nn.Module):
    def __init__(self, dim: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.drop = heads, nn.Dropout(dropout)
        self.qkv, self.proj = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 3 * dim)), nn.Linear(dim, dim)
        self.mlp = nn.Sequential(
            nn.LayerNorm(dim), nn.Linear(dim, 4 * dim), nn.GELU(), self.drop, nn.Linear(4 * dim, dim), self.drop
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        weights = self.drop((q @ k.mT * q.shape[-1] ** -0.5).softmax(-1))
        x = x + self.proj((weights @ v).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class PlainTiny(nn.Module):
    def __init__(self, size: int, classes: int, dropout: float) -> None:
        super().__init__()
        self.embed = nn.Conv2d(3, 192, 16, 16)
        self.cls = nn.Parameter(torch.zeros(1, 1, 192))
        self.positions = nn.Parameter(torch.randn(1, 1 + (size // 16) ** 2, 192))
        blocks = (PlainBlock(192, 3, dropout) for _ in range(12))
        self.body = nn.Sequential(nn.Dropout(dropout), *blocks, nn.LayerNorm(192))
        self.head = nn.Linear(192, classes)

    def forward(self, images: Tensor) -> Tensor:
        x = torch.cat([self.cls.expand(len(images), -1, -1), self.embed(images).flatten(2).mT], 1)
        return self.head(self.body(x + self.positions)[:, 0])


def plain(args: argparse.Namespace) -> Setup:
    size, finish = args.image_size, [transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.25] * 3)]
    crop, jitter = transforms.RandomResizedCrop(size, (0.7, 1)), transforms.ColorJitter(0.2, 0.2, 0.2)
    views = {
        "train": [crop, transforms.RandomHorizontalFlip(), jitter],
        "val": [transforms.Resize(int(size / 0.875)), transforms.CenterCrop(size)],
    }
    sets = [ImageFolder(args.data_dir / split, transforms.Compose(view + finish)) for split, view in views.items()]
    train, val = (DataLoader(s, args.batch_size, True, num_workers=min(4, CORES), pin_memory=True) for s in sets)
    model = PlainTiny(size, len(sets[0].classes), args.dropout).to(DEVICE)
    return model, torch.optim.AdamW(model.parameters(), 3e-4, weight_decay=0.05), train, val


def with_timm(args: argparse.Namespace) -> Setup:
    import timm.data
    import timm.optim

    tune_timm()
    sets = [timm.data.create_dataset("", str(args.data_dir / split)) for split in ("train", "val")]
    shared = {"input_size": (3, args.image_size, args.image_size), "batch_size": args.batch_size}
    shared |= {"num_workers": CORES, "device": DEVICE, "pin_memory": DEVICE.type == "cuda"}
    train = timm.data.create_loader(sets[0], is_training=True, scale=(0.7, 1), color_jitter=0.2, **shared)
    val = timm.data.create_loader(sets[1], crop_pct=0.875, **shared)
    dropouts = dict.fromkeys(("pos_drop_rate", "attn_drop_rate", "proj_drop_rate"), args.dropout)
    classes = len(sets[0].reader.class_to_idx)
    model = timm.create_model("vit_tiny_patch16_224", img_size=args.image_size, num_classes=classes, **dropouts)
    model = model.to(DEVICE, memory_format=torch.channels_last)
    return model, timm.optim.create_optimizer_v2(model, "adamw", 3e-4, 0.05, fused=True), train, val


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=["plain", "timm", "timm-compiled"])
    for name, kind in {"data-dir": Path, "epochs": int, "batch-size": int, "image-size": int, "dropout": float}.items():
        parser.add_argument(f"--{name}", type=kind, required=True)
    args = parser.parse_args()

    model, optimizer, train, val = (plain if args.peer == "plain" else with_timm)(args)
    loop = Loop(model, optimizer, compiled=args.peer == "timm-compiled")
    for _ in range(args.epochs):
        started = time.perf_counter()
        seen = loop.train(train, reads_each_loss=args.peer == "plain")  # for its progress bar
        speed = seen / (time.perf_counter() - started)
        print(json.dumps({"images_per_second": speed, **score(model, val)}))
    if DEVICE.type == "cuda":  # what it could do with any number of cores to decode for it
        images, labels = next(iter(train))
        batches = [(images.to(DEVICE), labels.to(DEVICE))] * 100
        started = time.perf_counter()
        print(json.dumps({"without_loading": loop.train(batches) / (time.perf_counter() - started)}))


if __name__ == "__main__":
    main()
