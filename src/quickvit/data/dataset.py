"""From a data folder to checked train, val and test sets with no photo in common."""

import os
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from PIL import Image
from torchvision.datasets import ImageFolder

from quickvit.data.cache import Cache, Photos, digest
from quickvit.data.duplicates import find_copies
from quickvit.data.findings import Findings, check_readable
from quickvit.data.folder import Sample, scan_training_folder
from quickvit.data.preprocess import View
from quickvit.data.statistics import is_imbalanced, shared_value_range
from quickvit.messages import UserError
from quickvit.settings import DataSettings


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
        return np.bincount(self.labels, minlength=len(self.classes))

    @property
    def balanced_chances(self) -> np.ndarray:
        """Each photo's chance in a draw that favours no class."""
        chances = 1 / self.class_counts[self.labels]
        return chances / chances.sum()

    def subset(self, indices: np.ndarray) -> "PhotoFolder":
        if len(indices) == len(self):
            return self
        return PhotoFolder(self.root, self.classes, self.photos.subset(indices), self.labels[indices])


def _load_image(view: View, path: str) -> Image.Image:
    return view.decode(path).image


@dataclass(frozen=True)
class Datasets:
    splits: dict[str, PhotoFolder]
    findings: Findings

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
        return is_imbalanced(self.train.class_counts)

    @cached_property
    def signature(self) -> str:
        """The same on any machine that has the same files in the same splits."""
        names = [[(_portable_name(path), label) for path, label in split.samples] for split in self.splits.values()]
        return f"{digest(self.classes, *(digest(part) for part in names)):x}"


def _portable_name(path: str) -> str:
    return path.rpartition(os.sep)[2]


def load_datasets(settings: DataSettings, view: View, seed: int) -> Datasets:
    findings = Findings()
    layout = scan_training_folder(settings.data_dir, findings)
    reader = _Reader(settings, layout.classes, view)
    samples = layout.splits
    own_split = "val" not in samples
    if own_split:
        samples = samples | hold_out(samples["train"], {}, settings.val_fraction, seed)

    splits = reader.read(samples)
    if value_range := view.value_range or shared_value_range(splits["train"].photos.facts):
        findings.remarks.append("Deep grey images are scaled from {:g} (black) to {:g} (white).".format(*value_range))
        if value_range != view.value_range:
            reader.view = replace(view, value_range=value_range)
            splits = reader.read(samples)
    for names in (["train", "val"], ["test"]) if own_split else (["train"], ["val"], ["test"]):
        paths = [path for name in names for path, _ in samples.get(name, [])]
        check_readable(" and ".join(names), paths, reader.problems)
    findings.left_out += reader.problems.items()

    originals = find_copies([split.photos for split in splits.values()], reader.cache)
    if own_split:
        findings.remarks.append(f"There is no val folder: {settings.val_fraction:.0%} of each class is held out.")
        if originals or reader.problems:
            readable = [sample for sample in layout.splits["train"] if sample[0] not in reader.problems]
            splits |= reader.read(hold_out(readable, originals, settings.val_fraction, seed))
    splits = _without_leaks(splits, originals, findings)
    _list_label_conflicts(samples, originals, layout.classes, findings)

    for name, count in zip(layout.classes, splits["train"].class_counts, strict=True):
        if not count:
            raise UserError(f"class {name} has no readable training photo that is not in val or test. Add some.")
    if not len(splits["val"]):
        raise UserError("no photo is left for validation. Each class needs at least two different photos.")
    return Datasets(splits, findings)


def hold_out(samples: list[Sample], originals: dict[str, str], fraction: float, seed: int) -> dict[str, list[Sample]]:
    """Split each class by a hash of the file names, so that adding photos moves few others. Copies stay together."""
    leaders: dict[str, str] = {}
    by_class = defaultdict(list)
    for path, label in samples:
        if path not in originals or leaders.setdefault(originals[path], path) == path:
            by_class[label].append(path)
    held: set[str] = set()
    for label, paths in by_class.items():
        paths.sort(key=lambda path: digest(seed, label, _portable_name(path)))
        count = min(max(1, round(fraction * len(paths))), len(paths) - 1)
        held.update(originals.get(path, path) for path in paths[:count])
    splits: dict[str, list[Sample]] = {"train": [], "val": []}
    for sample in samples:
        splits["val" if originals.get(sample[0], sample[0]) in held else "train"].append(sample)
    return splits


class _Reader:
    def __init__(self, settings: DataSettings, classes: list[str], view: View) -> None:
        self.root, self.classes, self.view = settings.data_dir, classes, view
        self.cache = Cache(settings)
        self.problems: dict[str, str] = {}

    def read(self, samples: dict[str, list[Sample]]) -> dict[str, PhotoFolder]:
        splits: dict[str, PhotoFolder] = {}
        for name in (name for name in ("train", "val", "test") if name in samples):
            view = replace(self.view, whole_frame=name == "train")
            photos, problems = self.cache.photos(name, [path for path, _ in samples[name]], view)
            labels = np.array([label for path, label in samples[name] if path not in problems], np.int64)
            splits[name] = PhotoFolder(self.root, self.classes, photos, labels)
            self.problems |= problems
        return splits


def _without_leaks(
    splits: dict[str, PhotoFolder], originals: dict[str, str], findings: Findings
) -> dict[str, PhotoFolder]:
    """Leave out the training copy of each photo that is scored. Copies between val and test are only listed."""
    scored: dict[str, str] = {}
    for name in ("test", "val"):
        paths = [path for path in (splits[name].photos.paths if name in splits else []) if path in originals]
        findings.suspect += [
            (p, f"it is also in test: {scored[originals[p]]}") for p in paths if originals[p] in scored
        ]
        scored |= {originals[path]: path for path in paths}
    kept = []
    for index, path in enumerate(splits["train"].photos.paths):
        if twin := scored.get(originals.get(path, "")):
            findings.left_out.append((path, f"it is the same photo as {twin}"))
        else:
            kept.append(index)
    return splits | {"train": splits["train"].subset(np.array(kept, np.int64))}


def _list_label_conflicts(
    samples: dict[str, list[Sample]], originals: dict[str, str], classes: list[str], findings: Findings
) -> None:
    seen: dict[str, Sample] = {}
    for path, label in (sample for split in samples.values() for sample in split if sample[0] in originals):
        twin, twin_label = seen.setdefault(originals[path], (path, label))
        if twin_label != label:
            findings.suspect.append((path, f"it is {classes[label]}, but its copy {twin} is {classes[twin_label]}"))
