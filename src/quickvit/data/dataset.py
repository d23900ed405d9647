"""From a data folder to checked train, val and test sets with no photo in common."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from PIL import Image
from torchvision.datasets import ImageFolder

from quickvit.data.cache import Cache, Photos, digest
from quickvit.data.findings import Findings, check_readable
from quickvit.data.labels import class_counts, strata
from quickvit.data.leaks import Found, has_most_classes, without_leaks
from quickvit.data.preprocess import View
from quickvit.data.scan.layout import Layout, Sample, ScanOptions
from quickvit.data.scan.sources import scan_training_folder
from quickvit.data.seen import SeenPhotos
from quickvit.data.split import hold_out
from quickvit.data.statistics import is_imbalanced, shared_value_range
from quickvit.messages import UserError
from quickvit.settings import DataSettings
from quickvit.task import Task, task_for


class PhotoFolder(ImageFolder):
    """torchvision's ImageFolder over our scan and our decoder. Training reads whole batches from `photos`."""

    def __init__(self, root: str, classes: list[str], photos: Photos, labels: np.ndarray) -> None:
        self.classes, self.photos, self.labels = classes, photos, labels
        super().__init__(root, loader=partial(_load_image, photos.view))

    def find_classes(self, directory: object) -> tuple[list[str], dict[str, int]]:
        return self.classes, {name: label for label, name in enumerate(self.classes)}

    def make_dataset(self, *args: object, **kwargs: object) -> list[Sample]:
        return list(zip(self.photos.paths, self.labels.tolist(), strict=True))

    @cached_property
    def class_counts(self) -> np.ndarray:
        return class_counts(self.labels, len(self.classes))

    @cached_property
    def strata(self) -> np.ndarray:
        return strata(self.labels)

    @property
    def balanced_chances(self) -> np.ndarray:
        """Each photo's chance in a draw that favours no class."""
        chances = 1 / np.bincount(self.strata)[self.strata]
        return chances / chances.sum()

    def subset(self, indices: np.ndarray) -> "PhotoFolder":
        if np.array_equal(indices, np.arange(len(self))):
            return self
        return PhotoFolder(self.root, self.classes, self.photos.subset(indices), self.labels[indices])

    def in_content_order(self) -> "PhotoFolder":
        """So that the weights do not depend on what the files are called, or on where their labels were written."""
        return self.subset(np.argsort(self.photos.facts["digest"], kind="stable"))


def _load_image(view: View, path: str) -> Image.Image:
    return view.decode(path).image


@dataclass(frozen=True)
class Datasets:
    splits: dict[str, PhotoFolder]
    findings: Findings
    found: Found
    is_own_split: bool
    seen: SeenPhotos  # by the weights, once they have been trained on these photos

    @property
    def train(self) -> PhotoFolder:
        return self.splits["train"]

    @property
    def val(self) -> PhotoFolder:
        return self.splits["val"]

    @property
    def classes(self) -> list[str]:
        return self.train.classes

    @property
    def is_imbalanced(self) -> bool:
        """Never with several labels, whose score counts each class equally in any case."""
        return not self.task.is_multi_label and is_imbalanced(self.train.class_counts)

    @property
    def task(self) -> Task:
        return task_for(self.train.labels)

    def families(self, split: str) -> np.ndarray:
        """A number for each photo of the split, which its relatives share."""
        places = {path: index for index, path in enumerate(self.found.paths)}
        return self.found.groups[[places[path] for path in self.splits[split].photos.paths]]

    @cached_property
    def signature(self) -> str:
        """The same on any machine that has the same photos in the same splits."""
        parts = [zip(s.photos.facts["digest"].tolist(), s.labels.tolist(), strict=True) for s in self.splits.values()]
        return f"{digest(self.classes, *(digest(sorted(part)) for part in parts)):x}"


def load_datasets(
    settings: DataSettings,
    view: View,
    seed: int,
    seen: SeenPhotos | None = None,
    known_classes: list[str] | None = None,
    in_name_order: bool = False,
) -> Datasets:
    """`seen` and `known_classes` are what the starting weights were trained on."""
    findings, seen = Findings(), seen or SeenPhotos()
    layout = scan_training_folder(settings.data_dir, findings, ScanOptions.of(vars(settings)))
    cache = Cache(settings)
    keeps_range = bool(view.value_range) or layout.classes == known_classes  # as the weights learned them
    folders = decode_splits(layout, cache, view, keeps_range, settings.data_dir, findings)
    labels = np.concatenate([folder.labels for folder in folders.values()])
    found = Found.relate([folder.photos for folder in folders.values()], labels, layout.groups, cache, seen)
    ends = np.cumsum([len(folder) for folder in folders.values()])
    given = dict(zip(folders, np.split(np.arange(len(labels)), ends[:-1]), strict=True))  # indices into `found`

    chosen = without_leaks(found, given, findings)
    splits = {name: folders[name].subset(np.searchsorted(given[name], rows)) for name, rows in chosen.items()}
    for name, count in zip(layout.classes, splits["train"].class_counts, strict=True):
        if not count:
            raise UserError(f"class {name} has no readable training photo that is not in val or test. Add some.")
    if is_own_split := "val" not in splits:
        splits = _own_split(splits.pop("train"), chosen["train"], found, cache, settings.val_fraction, seed) | splits
        share = len(splits["val"]) / len(chosen["train"])
        findings.remarks.append(f"There is no val folder to use, so {share:.0%} of the training photos are held out.")
    if not in_name_order:
        splits["train"] = splits["train"].in_content_order()
    if not splits["val"].class_counts.any():
        raise UserError("no val photo has a label, so nothing could be scored. Add some, or raise val_fraction.")
    findings.suspect += found.label_conflicts(layout.classes)

    # A scored photo that was left out would flatter a later `evaluate` just as much, so it counts as seen.
    scored = np.concatenate([s.photos.facts[["digest", "grey"]] for name, s in splits.items() if name != "train"])
    is_trained = ~np.isin(found.copies, found.copies[np.isin(found.digests, scored["digest"])])
    seen = seen.including(found.digests[is_trained], found.hashes[is_trained], scored)
    return Datasets(splits, findings, found, is_own_split, seen)


def decode_splits(
    layout: Layout, cache: Cache, view: View, keeps_range: bool, root: str, findings: Findings
) -> dict[str, PhotoFolder]:
    problems: dict[str, str] = {}

    def read(name: str, view: View) -> PhotoFolder:
        samples = layout.splits[name]
        photos, unreadable = cache.photos(
            name, [path for path, _ in samples], replace(view, whole_frame=name == "train")
        )
        check_readable(name, [path for path, _ in samples], unreadable)
        problems.update(unreadable)
        labels = layout.label_array([sample for sample in samples if sample[0] not in unreadable])
        return PhotoFolder(root, layout.classes, photos, labels)

    train = read("train", view)
    if value_range := view.value_range if keeps_range else shared_value_range(train.photos.facts):
        findings.remarks.append("Deep images are scaled from {:g} (black) to {:g} (white).".format(*value_range))
        if value_range != view.value_range:
            train = read("train", view := replace(view, value_range=value_range))
    folders = {"train": train} | {name: read(name, view) for name in ("val", "test") if name in layout.splits}
    findings.left_out += problems.items()
    return folders


def _own_split(
    train: PhotoFolder, rows: np.ndarray, found: Found, cache: Cache, fraction: float, seed: int
) -> dict[str, PhotoFolder]:
    """`rows` are the training folder's places in `found`."""
    groups = found.groups[rows]
    is_seen = np.isin(groups, groups[found.is_seen[rows]])
    is_val = hold_out(train.strata, groups, found.digests[rows], is_seen, fraction, seed)
    if is_seen.any() and not has_most_classes(train.labels[is_val], train.labels):
        raise UserError(
            "too few classes have photos left for validation, since these weights were trained on the others. Add "
            "new photos of each class, or bring back the earlier val photos."
        )
    if not is_val.any():
        raise UserError("no photo is left for validation. Each class needs two different photos, in two groups.")
    val = train.subset(np.flatnonzero(is_val))
    if (view := val.photos.view).crop_fraction:  # a training frame holds the whole photo, so cut these again
        photos, problems = cache.photos("val", val.photos.paths, replace(view, whole_frame=False))
        is_read = [path not in problems for path in val.photos.paths]
        val = PhotoFolder(val.root, val.classes, photos, val.labels[is_read])
    return {"train": train.subset(np.flatnonzero(~is_val)), "val": val}
