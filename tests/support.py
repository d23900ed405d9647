"""Photos and settings that the tests write for themselves."""

import csv
import json
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from quickvit import Classifier
from quickvit.training.validation import Validator

REPO = Path(__file__).parents[1]

# Every setting is pinned here, so the tests still pass after a user edits config.py.
PINNED = {
    **{
        "data_dir": "data",
        "val_fraction": 0.2,
        **{"exclude": None, "labels": None, "label_column": None, "group": None},
        "rebalance": False,
        "cache_dir": None,
        "cache_gb": 1.0,
    },
    **{"model": "tiny", "pretrained": None, "image_size": 16, "grid_size": 4, "patch_size": 4, "embed_dim": 16},
    **{"depth": 2, "num_heads": 2, "stem": None, "positions": "random", "position_std": 0.02},
    **{"optimizer": "adamw", "hold_fraction": 0.0, "start_scale": 1.0},
    **{"router": None, "keep_ratio": 0.5, "mae_weight": 0.0, "router_epochs": 0, "router_lr": 1e-3, "teacher": None},
    **{"merge_tokens": 0, "prune_keep": 1.0, "grayscale": False, "drop_rows_from": None},
    **{"min_crop_area": 0.7, "flip": True, "jitter": 0.2, "crop_fraction": None},
    **{"epochs": 2, "batch_size": 8, "accumulation_steps": 1, "lr": 3e-3, "warmup_fraction": 0.1},
    **{"weight_decay": 0.05, "max_grad_norm": 1.0, "label_smoothing": 0.1, "dropout": 0.0, "drop_path": 0.0},
    **{"patch_dropout": 0.0, "seed": 0, "linear_fit": False, "frozen_fraction": 0.0},
    **{"minutes": None, "auto_tune": False, "layer_decay": 1.0, "balanced_loss": False, "val_every": 1},
    **{"output_dir": "weights", "device": "cpu", "precision": "fp32", "compile": "off", "workers": 2},
    **{"auto_size": False, "whiten_stem": False, "mirror_view": False},
    **{"save_minutes": 10.0, "tensorboard": False},
}
# What the speedrun preset turns on, at a size for tests.
SPEEDRUN = {"stem": "conv", "positions": "waves", "optimizer": "muon", "hold_fraction": 0.4, "start_scale": 0.5}
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--rdzv-backend", "c10d"]
TORCHRUN += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]


def slashed(text):
    """With the paths in it spelt as on Linux."""
    return str(text).replace(os.sep, "/")


def photo(seed, size=(48, 40), tint=None):
    """A smooth random picture, unlike any other seed's. `tint` brightens one colour, which a model can learn."""
    cells = np.random.default_rng(seed).integers(0, 256, (5, 6, 3))
    if tint is not None:
        cells = cells // 2 + 127 * (np.arange(3) == tint % 3)
    return Image.fromarray(cells.astype(np.uint8)).resize(size, Image.Resampling.BICUBIC)


def textured(seed, size=(96, 80)):
    """With detail at several scales, as a real photo has."""
    rng = np.random.default_rng(seed)
    layers = [Image.fromarray(rng.integers(0, 256, (n, n, 3), np.uint8)).resize(size) for n in (4, 10, 24)]
    return Image.fromarray(np.mean(layers, axis=0).astype(np.uint8))


def write(root, *names, tint=None):
    """A different photo at each name."""
    for name in names:
        path = Path(root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        photo(list(name.encode()), tint=tint).save(path, "PNG" if path.suffix == ".png" else "JPEG")


def write_set(root, classes=("cat", "dog"), **counts):
    for split, count in (counts or {"train": 15, "val": 5}).items():
        for label, name in enumerate(classes):
            write(root, *(f"{split}/{name}/{number}.jpg" for number in range(count)), tint=label)
    return root


def probabilities(weights, paths, **changes):
    answers = Classifier.load(weights, "cpu", **changes).predict(paths)
    return np.array([list(answer.probabilities.values()) for answer in answers])


def set_val_logits(monkeypatch, by_epoch):
    real = Validator.observe_val
    monkeypatch.setattr(Validator, "observe_val", lambda self: real(self)._replace(outputs=next(by_epoch)))


def weights_in(path):
    return torch.load(path, weights_only=True)["model"]


def history_in(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def split_in(folder):
    with open(Path(folder, "split.csv"), encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def losses(folder):
    return [row[name] for row in history_in(folder) for name in ("train_loss", "val_loss")]


def assert_close_runs(folder, other, tolerance=0.01):
    """The weights may differ by this share of their size. Adam makes steps of rounding errors in the keys' biases."""
    ours, theirs = (weights_in(Path(each, "last.pth")) for each in (folder, other))
    for name in (name for name in theirs if not (tolerance and name.endswith(("qkv.bias", "scorer.3.bias")))):
        assert (ours[name] - theirs[name]).norm() <= tolerance * theirs[name].norm(), name
    np.testing.assert_allclose(losses(folder), losses(other), rtol=tolerance / 10 + 1e-9)


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"}


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    def fails_with(self, *words):
        assert self.status != 0
        assert "Traceback" not in self.err
        message = self.err[self.err.index("error: ") :]
        assert all(slashed(word) in slashed(message) for word in words), message

    @property
    def records(self):
        return [json.loads(line) for line in self.out.splitlines()]
