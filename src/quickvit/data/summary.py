"""The data summary that is printed before training, and shown in the report."""

import numpy as np

from quickvit.data.dataset import Datasets
from quickvit.data.findings import SHOWN_FILES
from quickvit.messages import printable

SHOWN_CLASSES = 12
FEW_VAL_PHOTOS = 30
LARGE_IMAGE = 128  # pixels; a ViT needs a few dozen patches, however small the photos are


def summarise(data: Datasets, complete: bool = False) -> str:
    """Counts, sizes and findings. Long lists are cut short unless `complete`."""
    counts = data.train.class_counts
    shown = list(range(len(counts)))
    if len(shown) > SHOWN_CLASSES and not complete:
        by_size = np.argsort(-counts, kind="stable").tolist()
        shown = by_size[: SHOWN_CLASSES // 2] + by_size[-SHOWN_CLASSES // 2 :]
    splits = data.splits.values()
    lines = ["".join(f"{name:>8}" for name in data.splits) + "  class"]  # names go last, since their widths vary
    lines += ["".join(f"{s.class_counts[label]:>8,}" for s in splits) + f"  {data.classes[label]}" for label in shown]
    cut = " (the largest and smallest are shown)" if len(shown) < len(counts) else ""
    lines.append("".join(f"{len(split):>8,}" for split in splits) + f"  in all {len(counts):,} classes{cut}")

    sizes = data.train.photos.facts["size"]
    by_area = sizes[np.argsort(sizes.prod(axis=1, dtype=np.int64))]
    smallest, median, largest = ("{}x{}".format(*by_area[index]) for index in (0, len(sizes) // 2, -1))
    lines.append(f"Native sizes: {median} typical, from {smallest} to {largest}.")
    if (image_size := data.train.photos.view.image_size) >= max(LARGE_IMAGE, 2 * np.median(sizes.min(axis=1))):
        lines.append(f"Most photos are far smaller than image_size {image_size}. A smaller one would train faster.")
    if data.task.is_multi_label:
        each = data.train.labels.sum(axis=1)
        lines.append(
            f"A training photo has {each.mean():.1f} labels on average, and {(each == 0).sum():,} have none. "
            "Mean average precision picks best.pth."
        )
    if data.is_imbalanced:
        lines.append(
            f"The classes are imbalanced: class {data.classes[counts.argmin()]} has {counts.min():,} training photos, "
            f"and {data.classes[counts.argmax()]} has {counts.max():,}. Balanced accuracy picks best.pth."
        )
    if len(data.val) < FEW_VAL_PHOTOS:
        lines.append(
            f"With {len(data.val)} val photos, accuracy is only a rough guess. Add some, or raise val_fraction."
        )
    if unscored := [name for name, count in zip(data.classes, data.val.class_counts, strict=True) if not count]:
        lines.append(f"Classes with no val photo ({len(unscored)}): {', '.join(unscored[:SHOWN_FILES])}.")
    return "\n".join([*map(printable, lines), *data.findings.describe(complete)])
