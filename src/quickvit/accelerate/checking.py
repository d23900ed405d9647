"""The images that stages are compared with the original on: val, other views of val, and unlabelled photos."""

import math
import random
from dataclasses import dataclass, replace

import numpy as np
import torch

from quickvit.data.augment import augment, zoomed_crops
from quickvit.data.cache import Cache, Photos
from quickvit.data.dataset import Datasets, PhotoFolder
from quickvit.data.findings import Findings
from quickvit.data.leaks import Found
from quickvit.data.loader import in_batches
from quickvit.data.scan.tree import photo_tree
from quickvit.messages import UserError, notice

MAX_PHOTOS = 2000  # of val, and again of the unlabelled ones, unless the loss bound needs more
ENOUGH_IMAGES, MAX_VIEWS = 600, 3


@dataclass(frozen=True)
class CheckingSet:
    val: PhotoFolder
    parts: list[Photos]  # val comes first
    families: np.ndarray  # a number for each image of all the parts
    photos: int  # different ones

    @classmethod
    def of_val(cls, data: Datasets, limit: int, seed: int) -> "CheckingSet":
        chosen = some_of(data.val, limit, data.is_imbalanced, seed)
        val = data.val.subset(chosen)
        return cls(val, [val.photos], data.families("val")[chosen], len(val))

    def with_unlabelled(self, folder: str, data: Datasets, cache: Cache, limit: int, seed: int) -> "CheckingSet":
        """Both models would agree on a photo that they had learned, so those and their twins are left out."""
        paths = sorted(photo_tree(folder, Findings()).all_photos())
        paths = sorted(random.Random(seed).sample(paths, min(len(paths), limit)))
        photos, _ = cache.photos("unlabelled", paths, self.val.photos.view)
        if not len(photos):
            raise UserError(f"--unlabelled is {folder}, which holds no readable photo.")
        splits = [split.photos for split in data.splits.values()]  # test too, which must not choose the threshold
        known = sum(map(len, splits))
        found = Found.relate([*splits, photos], np.zeros(known + len(photos), np.int64), [], cache, data.seen)
        rows = np.arange(known, len(found.paths))
        rows = np.setdiff1d(rows[found.copies[rows] == rows], list(found.flattering(rows, np.arange(known))))
        rows = rows[~np.isin(found.digests[rows], found.digests[:known])]
        if not len(rows):
            raise UserError(f"every photo in {folder} is already in train, val or test. --unlabelled needs new ones.")
        notice(f"Using {len(rows):,} of {len(paths):,} unlabelled photos; copies and unreadable ones are left out.")
        groups = dict(zip(found.paths, found.groups.tolist(), strict=True))
        of_val = {groups[path]: family for path, family in zip(self.val.photos.paths, self.families, strict=True)}
        unused = self.families.max() + 1
        families = np.append(self.families, [of_val.get(group, unused + group) for group in found.groups[rows]])
        return CheckingSet(self.val, [*self.parts, photos.subset(rows - known)], families, self.photos + len(rows))

    def with_views(self, flip: bool, seed: int) -> "CheckingSet":
        """A close call can go either way on one view of a photo. The mean over a few views is steadier."""
        count = min(MAX_VIEWS, math.ceil(ENOUGH_IMAGES / self.photos)) - 1
        if not count:
            return self
        repeats, rng = np.tile(np.arange(len(self.val)), count), np.random.default_rng(seed)
        photos = self.val.photos.subset(repeats)
        views = []
        for pixels in photos.read(in_batches(np.arange(len(photos)), 64)):
            crops = torch.from_numpy(zoomed_crops(np.ones((len(pixels), 2)), None, flip, rng))
            images = augment(torch.from_numpy(pixels), crops, photos.view.side, jitter=False)
            views.append(images.round().byte().permute(0, 2, 3, 1).numpy())
        photos.facts["row"] = np.arange(len(photos))
        parts = [*self.parts, replace(photos, mapped=np.ascontiguousarray(np.concatenate(views)))]
        return replace(self, parts=parts, families=np.concatenate([self.families, self.families[repeats]]))


def some_of(folder: PhotoFolder, count: int, is_balanced: bool, seed: int) -> np.ndarray:
    """Indices. Rare classes need every photo, so for balanced accuracy the common ones are the first to be cut."""
    chances = folder.balanced_chances if is_balanced else None
    return np.sort(np.random.default_rng(seed).choice(len(folder), min(len(folder), count), replace=False, p=chances))
