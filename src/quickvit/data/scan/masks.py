"""Finds segmentation masks among photos. A name makes a file a candidate, and its pixels decide."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from PIL import Image

from quickvit.data.formats import open_image
from quickvit.data.pixel_limit import MAX_PIXELS
from quickvit.data.scan.walk import Folder

MASK_WORDS = ("mask", "seg", "segmentation", "label", "gt", "truth", "anno", "annotation", "trimap", "matte")
MASK_WORD = re.compile(
    rf"(?<![a-z])(?:ground[ _-]?|binary|segmentation)?(?:{'|'.join(MASK_WORDS)})(?:s|class)?(?![a-z])"
)
FILLER = re.compile(r"(?<![a-z])(?:image|img|photo|rgb)(?![a-z])|[ _.-]")
MASK_EXTENSIONS = ("png", "gif", "bmp", "tif", "tiff", "pbm", "pgm")  # with no telling name, a mask is lossless
FLAT_COLOURS, FLAT_SHARE = 8, 0.9  # a picture is flat if this many colours cover this share of it
ENOUGH_IN_A_ROW = 16

Pair = tuple[str, str]  # a possible mask, and its photo


def find_masks(top: Folder) -> list[str]:
    kinds: dict[str, dict[str, str]] = defaultdict(dict)
    for folder in top.all_folders():
        for find_pairs in (_same_stem, _named_as_masks, _in_mask_folders):
            for mask, photo in find_pairs(folder):
                kinds[f"{find_pairs.__name__} {mask.rpartition('.')[2]}"][mask] = photo
    return [mask for pairs in kinds.values() for mask in _confirmed(pairs)]


def _same_stem(folder: Folder) -> Iterator[Pair]:
    """x.png beside x.jpg."""
    stems = [path.rpartition(".")[0] for path in folder.photos]
    if len(set(stems)) == len(stems):
        return
    namesakes = defaultdict(list)
    for stem, path in zip(stems, folder.photos, strict=True):
        namesakes[stem].append(path)
    for paths in namesakes.values():
        for index, path in enumerate(paths):
            if len(paths) > 1 and path.lower().endswith(MASK_EXTENSIONS):
                yield path, paths[index - 1]


def _named_as_masks(folder: Folder) -> Iterator[Pair]:
    """x_mask.png or x_mask_2.png beside x.jpg; mask_7.png beside image_7.jpg."""
    names = "/".join([path[len(folder.path) :] for path in folder.photos]).lower()
    if any(word in names for word in MASK_WORDS):  # far quicker than the expression, and mostly false
        masks = {path for path in folder.photos if MASK_WORD.search(_stem(path))}
        yield from _paired(sorted(masks), [path for path in folder.photos if path not in masks])


def _in_mask_folders(folder: Folder) -> Iterator[Pair]:
    """masks/x.png beside x.jpg or images/x.jpg."""
    named = [inner for inner in folder.subfolders if MASK_WORD.search(inner.name.lower())]
    if masks := [path for inner in named for path in inner.all_photos()]:
        others = Folder(folder.path, folder.photos, [inner for inner in folder.subfolders if inner not in named])
        yield from _paired(masks, list(others.all_photos()))


def _paired(masks: list[str], photos: list[str]) -> Iterator[Pair]:
    by_stem = {FILLER.sub("", _stem(path)): path for path in photos}
    for mask in masks:
        before, *after = MASK_WORD.split(_stem(mask))
        for stem in ("_".join([before, *after]), before):
            if photo := by_stem.get(FILLER.sub("", stem)):
                yield mask, photo
                break


def _stem(path: str) -> str:
    return path.rpartition(os.sep)[2].rsplit(".", 1)[0].lower()


def _confirmed(photo_of: dict[str, str]) -> list[str]:
    """Opening every candidate would take as long as an epoch. Masks make small files, so the two ends tell enough."""
    by_size = sorted(filter(_file_size, photo_of), key=_file_size)
    if not any(_is_mask(path, photo_of[path]) for path in by_size[:ENOUGH_IN_A_ROW]):
        return []
    masks, in_a_row = [], 0
    while by_size and in_a_row < ENOUGH_IN_A_ROW:
        path = by_size.pop()
        in_a_row = in_a_row + 1 if _is_mask(path, photo_of[path]) else 0
        masks += [path] if in_a_row else []
    return masks + by_size


def _file_size(path: str) -> int:
    try:
        return os.path.getsize(path)
    except OSError:
        return 0


def _is_mask(path: str, photo_path: str) -> bool:
    """A mask has its photo's shape, and is flat where the photo is not. So two drawings are both kept."""
    try:
        with open_image(path) as mask, open_image(photo_path) as photo:
            mask_shape, photo_shape = (max(image.size) / min(image.size) for image in (mask, photo))
            return abs(mask_shape / photo_shape - 1) < 0.02 and _is_flat(mask) and not _is_flat(photo)
    except Exception:  # a file that cannot be read is reported when the photos are decoded
        return False


def _is_flat(image: Image.Image) -> bool:
    image.draft(None, (512, 512))
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    pixels = np.asarray(image.resize((64, 64), Image.Resampling.NEAREST)).reshape(64 * 64, -1)
    counts = np.unique(pixels, axis=0, return_counts=True)[1]
    return bool(np.sort(counts)[-FLAT_COLOURS:].sum() >= FLAT_SHARE * len(pixels))
