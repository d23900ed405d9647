"""For the tools that work on trained weights: the run that made them, and the photos that it used.

best.pth gets shared, so it holds no paths. The last.pth beside it does.
"""

import argparse
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from quickvit.checkpoint import Checkpoint
from quickvit.data.dataset import Datasets, load_datasets
from quickvit.data.scan.layout import ScanOptions
from quickvit.data.seen import PARTIAL_RECORD, SeenPhotos
from quickvit.data.summary import summarise
from quickvit.messages import UserError, notice
from quickvit.origin import BEST, stamp
from quickvit.settings import DataSettings, checked_layer, make_section, read_config
from quickvit.training.checks import check_folders
from quickvit.training.state import TrainingState

RUN_FILES = ("best.pth", "last.pth")  # any other file beside them may be from another run
FROM_THE_RUN = ("val_fraction", "seed", "flip", "pretrained", "cache_dir", "cache_gb", *ScanOptions._fields)


@dataclass(frozen=True)
class PastRun:
    settings: dict[str, Any]
    data_dir: str | None  # None if it is no longer there
    seen: SeenPhotos

    @classmethod
    def beside(cls, weights: Path, classes: list[str]) -> "PastRun | None":
        with suppress(UserError):
            last = Checkpoint.load(weights.with_name("last.pth"), from_any_code=True)
            if last.classes == classes:
                state = TrainingState.of(last)
                return cls(state.settings, state.data_dir if Path(state.data_dir).is_dir() else None, last.seen)
        return None


def with_seen_photos(checkpoint: Checkpoint, path: Path) -> Checkpoint:
    """In format 1, only last.pth knew what its run had trained on."""
    if checkpoint.seen.is_empty and path.name in RUN_FILES and (run := PastRun.beside(path, checkpoint.classes)):
        return replace(checkpoint, seen=run.seen)
    return checkpoint


def setting_values(args: argparse.Namespace, weights: Path, model: Checkpoint | None) -> dict[str, Any]:
    """config.py's, then those that the model was trained with, then the flags. Training's recipe is not read."""
    values, _ = read_config(args.scripts / "config.py")
    is_from_best = model and model.made_from and model.made_from == stamp(weights.with_name(BEST))
    if model and (weights.name in RUN_FILES or is_from_best) and (run := PastRun.beside(weights, model.classes)):
        values |= {name: run.settings.get(name) for name in FROM_THE_RUN}
        values |= {"data_dir": run.data_dir} if run.data_dir else {}
        if args.data_dir and run.data_dir and Path(args.data_dir).resolve() != Path(run.data_dir).resolve():
            values |= {"labels": None, "label_column": None, "group": None}  # they were meant for the other folder
    else:
        values["flip"] = False  # left and right may matter
    if args.labels and args.labels != values.get("labels"):
        values["label_column"] = None  # it was meant for the other table
    flags = {name: getattr(args, name) for name in ("data_dir", "labels", "label_column", "device")}
    return values | checked_layer({name: value for name, value in flags.items() if value}, "a flag")


def load_its_photos(model: Checkpoint, values: dict[str, Any], seen: SeenPhotos, output_dir: Path) -> Datasets:
    """Split as the model's run split them, with none of `seen` in val or test."""
    settings = make_section(DataSettings, values)
    check_folders(settings, output_dir)
    if not seen.is_complete:
        notice(PARTIAL_RECORD)
    data = load_datasets(settings, model.preprocessing.view, values["seed"], seen, model.classes)
    notice(summarise(data))
    if changed := sorted(set(data.classes) ^ set(model.classes)):
        raise UserError(
            f"these photos and the model have different classes ({', '.join(changed[:10])}). Check --data-dir."
        )
    if data.task.is_multi_label != model.task.is_multi_label:
        raise UserError("of these photos and the model, only one has several labels a photo. Check --data-dir.")
    return data


def check_output(out: Path, is_replaceable: Callable[[Checkpoint], bool]) -> None:
    """A tool may write over what it made before, and over nothing else."""
    if out.suffix.lower() != ".pth" or out.name.lower() in RUN_FILES:
        raise UserError(f"--out is {out}. Give it a name that ends in .pth, other than best.pth and last.pth.")
    if out.exists() and not is_replaceable(Checkpoint.load(out, from_any_code=True)):
        raise UserError(f"{out} is a trained model, which would be overwritten. Name another file with --out.")
    nearest = next(folder for folder in out.absolute().parents if folder.exists())
    tempfile.TemporaryFile(dir=nearest).close()  # fail now, not after the work
