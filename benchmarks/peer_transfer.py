"""The peers in transfer.py and multi_label.py. Each trains until its time is up, saves its model, and predicts.

They get every help that is cheap to give: photos decoded once, the whole photo, the faster precision, a balanced loss,
and a schedule that follows the clock. This imports nothing of quickvit, so it can run in the peers' own environment.
"""

import argparse
import csv
import json
import math
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
HAS_BF16 = DEVICE.type == "cuda" or bool(torch.cpu.get_capabilities().get("avx512_bf16"))
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
Predict = Callable[[list[Path]], list[list[float]]]  # a score for each photo and class


def autocast(model: nn.Module) -> torch.autocast:
    """On a CPU, depthwise convolutions train nearly twice as fast in fp32."""
    is_vit = hasattr(model, "pos_embed")
    return torch.autocast(DEVICE.type, torch.bfloat16, enabled=HAS_BF16 and (is_vit or DEVICE.type == "cuda"))


def listed(folder: Path, classes: list[str]) -> tuple[list[Path], Tensor]:
    paths = sorted(folder.glob("*/*"))
    return paths, torch.tensor([classes.index(path.parent.name) for path in paths])


def listed_in_table(path: Path) -> tuple[list[str], list[Path], Tensor]:
    """The classes, the training photos and their [N, classes] labels, from a split.csv with several labels a photo."""
    with open(path, encoding="utf-8-sig", newline="") as file:
        rows = [(Path(row["path"]), row["label"].split(";")) for row in csv.DictReader(file) if row["split"] == "train"]
    classes = sorted({name for _, names in rows for name in names} - {""})
    return classes, [path for path, _ in rows], torch.tensor([[each in names for each in classes] for _, names in rows])


def loss_of(logits: Tensor, labels: Tensor, shares: Tensor) -> Tensor:
    """The classes' shares are added to the logits, so the model need not learn which are common."""
    if labels.ndim == 2:
        return F.binary_cross_entropy_with_logits(logits + shares.logit(1e-3), labels.float()) * labels.shape[1]
    return F.cross_entropy(logits + shares.log(), labels, label_smoothing=0.1)


def decode(paths: list[Path], size: int) -> Tensor:
    """uint8 [N, size, size, 3]"""

    def one(path: Path) -> np.ndarray:
        with Image.open(path) as image:
            image.draft("RGB", (size, size))
            return np.asarray(image.convert("RGB").resize((size, size), Image.Resampling.BICUBIC))

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return torch.from_numpy(np.stack(list(pool.map(one, paths))))


def normalised(pixels: Tensor) -> Tensor:
    return ((pixels.to(DEVICE) / 255 - torch.tensor(MEAN, device=DEVICE)) / torch.tensor(STD, device=DEVICE)).permute(
        0, 3, 1, 2
    )


def shaken(images: Tensor, flip: bool) -> Tensor:
    """A small zoom, tilt and shift for each photo, and perhaps a flip."""
    zoom, tilt, right, down, side = torch.rand(5, len(images), device=DEVICE) * 2 - 1
    cos, sin = (1 + 0.12 * zoom) * (0.17 * tilt).cos(), (1 + 0.12 * zoom) * (0.17 * tilt).sin()
    mirror = side.sign() if flip else 1
    matrices = torch.stack([cos * mirror, -sin, 0.12 * right, sin * mirror, cos, 0.12 * down], dim=1).view(-1, 2, 3)
    grid = F.affine_grid(matrices, list(images.shape), align_corners=False)
    images = F.grid_sample(images, grid, padding_mode="border", align_corners=False)
    return images.contiguous(memory_format=torch.channels_last)


def predictor(model: nn.Module, size: int) -> Predict:
    @torch.no_grad()
    def predict(paths: list[Path]) -> list[list[float]]:
        with autocast(model):
            return torch.cat([model(normalised(part)) for part in decode(paths, size).split(16)]).tolist()

    model.eval()
    return predict


def train_timm(args: argparse.Namespace, paths: list[Path], labels: Tensor) -> Predict:
    import timm
    from timm.optim import create_optimizer_v2

    is_vit = "vit_" in args.model
    shares = (labels.sum(dim=0) if labels.ndim == 2 else labels.bincount()).to(DEVICE) / len(labels)
    timm.layers.set_fused_attn(DEVICE.type != "cpu")  # on a CPU, the fused kernel is slow in bf16
    shape = {"img_size": args.size} if is_vit else {}
    model = timm.create_model(args.model, pretrained=True, num_classes=len(shares), **shape)
    model.to(DEVICE, memory_format=torch.channels_last)
    nn.init.zeros_(model.get_classifier().weight)
    optimizer = create_optimizer_v2(model, "adamw", args.lr, 0.05, layer_decay=0.75 if is_vit else None, fused=True)
    for group in optimizer.param_groups:
        group["params"] = [p for p in group["params"] if not any(p is q for q in model.get_classifier().parameters())]
    optimizer.add_param_group({"params": model.get_classifier().parameters(), "lr_scale": max(1, 1e-3 / args.lr)})
    pixels, started = decode(paths, args.size), time.time()
    while time.time() < args.deadline:
        for batch in torch.randperm(len(labels)).tensor_split(math.ceil(len(labels) / args.batch_size)):
            if (done := (time.time() - started) / (args.deadline - started)) >= 1:
                break
            for group in optimizer.param_groups:
                group["lr"] = args.lr * group.get("lr_scale", 1) * min(done / 0.1, (1 + math.cos(math.pi * done)) / 2)
            images = shaken(normalised(pixels[batch]), args.flip)
            with autocast(model):
                logits = model(images).float()
            loss_of(logits, labels[batch].to(DEVICE), shares).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    torch.save(model.state_dict(), args.out / "model.pth")
    return predictor(model, args.size)


def train_fastai(args: argparse.Namespace, paths: list[Path], labels: Tensor) -> Predict:
    from fastai.vision import all as fastai

    pixels = decode(paths, args.size).numpy()
    block = fastai.DataBlock(
        (fastai.ImageBlock, fastai.CategoryBlock),
        get_x=lambda index: pixels[index],
        get_y=lambda index: labels[index].item(),
        splitter=lambda indices: (indices, indices[:2]),  # val is scored at the end, like every peer's
        batch_tfms=fastai.aug_transforms(do_flip=args.flip, max_warp=0, max_lighting=0),
    )
    loaders = block.dataloaders(list(range(len(paths))), bs=args.batch_size, num_workers=0, device=DEVICE)
    loss = fastai.CrossEntropyLossFlat(weight=1 / labels.bincount().to(DEVICE))
    learner = fastai.vision_learner(loaders, args.model, loss_func=loss)
    forward = learner.model.to(memory_format=torch.channels_last).forward

    def channels_last(images: Any) -> Tensor:
        with autocast(learner.model):
            return forward(images.as_subclass(Tensor).contiguous(memory_format=torch.channels_last)).float()

    class FollowTheClock(fastai.Callback):
        def before_fit(self) -> None:
            self.started = time.time()

        def before_batch(self) -> None:
            if self.n_epoch > 1:  # the first fit is fine_tune's one frozen epoch
                self.learn.pct_train = (time.time() - self.started) / (args.deadline - self.started)
            if time.time() >= args.deadline:
                raise fastai.CancelFitException

    learner.model.forward = channels_last
    with learner.no_bar(), learner.no_logging():
        learner.fine_tune(10_000, args.lr, cbs=FollowTheClock())
    torch.save(learner.model.state_dict(), args.out / "model.pth")
    return predictor(learner.model, args.size)


def train_autogluon(args: argparse.Namespace, paths: list[Path], labels: Tensor) -> Predict:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    import pandas
    from autogluon.multimodal import MultiModalPredictor

    def table(paths: list[Path], labels: Any = 0) -> Any:
        return pandas.DataFrame({"image": [str(path) for path in paths], "label": labels})

    val_paths, val_labels = listed(args.data_dir / "val", args.classes)
    options = {
        "model.names": ["timm_image"],
        "model.timm_image.checkpoint_name": args.model,
        "model.timm_image.image_size": args.size,
        "model.timm_image.train_transforms": ["resize_to_square", *["random_horizontal_flip"] * args.flip],
        "model.timm_image.val_transforms": ["resize_to_square"],
        "optim.lr": args.lr,
        "optim.max_epochs": args.epochs,  # its schedule cannot follow the clock
        "optim.val_check_interval": 1.0,
        "optim.top_k": 1,
        "env.batch_size": args.batch_size,
        "env.per_gpu_batch_size": args.batch_size,
        "env.num_workers": 0,
        "env.num_workers_inference": 0,
    }
    model = MultiModalPredictor(label="label", problem_type="multiclass", path=str(args.out / "model"), verbosity=0)
    model.fit(
        table(paths, labels.numpy()),
        tuning_data=table(val_paths, val_labels.numpy()),
        hyperparameters=options,
        time_limit=round(args.deadline - time.time()),
    )
    return lambda paths: model.predict_proba(table(paths))[range(len(args.classes))].to_numpy().tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=["timm", "fastai", "autogluon"])
    parser.add_argument("data_dir", type=Path, help="holds train/ and val/; or for timm, a split.csv of several labels")
    parser.add_argument("scored", type=Path, help="a JSON list of the photos to predict")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--deadline", type=float, required=True, help="as time.time() gives it")
    parser.add_argument("--model", required=True)
    parser.add_argument("--lr", type=float, required=True)
    parser.add_argument("--size", type=int, required=True)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--epochs", type=int, default=10, help="for AutoGluon")
    parser.add_argument("--flip", type=int, default=1)
    args = parser.parse_args()

    torch.manual_seed(0)
    if args.data_dir.is_file():
        args.classes, paths, labels = listed_in_table(args.data_dir)
    else:
        args.classes = sorted(folder.name for folder in (args.data_dir / "train").iterdir())
        paths, labels = listed(args.data_dir / "train", args.classes)
    predict = globals()[f"train_{args.library}"](args, paths, labels)
    said = {"finished_at": time.time(), "classes": args.classes}
    said["scores"] = predict(list(map(Path, json.loads(args.scored.read_text()))))
    (args.out / "answers.json").write_text(json.dumps(said))


if __name__ == "__main__":
    main()
