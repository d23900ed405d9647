"""Real photos for an export: some to set int8's scales, and others, new to the model, to check the file on."""

import os
import random
from itertools import islice

import numpy as np

from quickvit.analysis.evaluation import read_and_identify
from quickvit.data.findings import Findings
from quickvit.data.identity import IDENTITY, file_digest
from quickvit.data.image import UnreadableImage
from quickvit.data.preprocess import View
from quickvit.data.scan.layout import ScanOptions
from quickvit.data.scan.sources import scan_training_folder
from quickvit.data.scan.tree import photo_tree
from quickvit.data.seen import SeenPhotos
from quickvit.messages import UserError

MAX_TRIES = 20  # for each photo that is wanted


def sample_photos(
    data_dir: str, options: ScanOptions, view: View, seen: SeenPhotos, count: int
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Up to `count` photos that the model has never trained on, and up to `count` others. Test is left alone."""
    try:
        layout = scan_training_folder(data_dir, Findings(), options)
        splits = [[path for path, _ in layout.splits.get(name, [])] for name in ("val", "train")]
    except UserError:
        splits = [list(photo_tree(data_dir, Findings(), options.exclude).all_photos())]
    paths = [path for split in splits for path in random.Random(0).sample(split, len(split))]
    fresh: list[np.ndarray] = []
    others: list[np.ndarray] = []
    known = set(seen.digests.tolist())
    for path in islice(paths, MAX_TRIES * count):
        if len(others) == count and (len(fresh) == count or (os.path.isfile(path) and file_digest(path) in known)):
            continue  # no need to decode it
        (result,) = read_and_identify(view, [path])
        if not isinstance(result, UnreadableImage):
            pixels, identity = result
            is_wanted = len(fresh) < count and not seen.contains([path], np.array([identity], IDENTITY))[0]
            (fresh if is_wanted else others).append(pixels)
            del others[count:]
    return fresh, others
