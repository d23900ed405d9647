"""Finds photos that are copies of each other, resized and re-saved ones too, in about linear time.

Thumbnails only suggest pairs. Two photos count as copies once their pixels have been compared in detail.
"""

import filecmp
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain

import numpy as np
from PIL import Image, ImageFilter

from quickvit.data.cache import Cache, Photos, digest
from quickvit.data.image import UnreadableImage, ValueRange, read_photo
from quickvit.data.parallel import chunks, ordered_map
from quickvit.messages import progress_bar

ORDERINGS = 8  # random orders in which alike thumbnails tend to be neighbours
NEIGHBOURS = 3  # compared with each photo in each order
MAX_THUMBNAIL_GAP = 3.0  # mean difference, in grey levels
COMPARED_SIDE = 1024
MAX_LOCAL_GAP = 12  # in grey levels, anywhere in the picture, once JPEG noise is blurred away
MAX_RELATIVE_GAP = 0.06  # overall difference, as a share of the picture's own contrast


def find_copies(photos: list[Photos], cache: Cache) -> dict[str, str]:
    """For each photo that has copies, the first photo of its group."""
    paths = [path for part in photos for path in part.paths]
    keys, thumbnails, checksums = (
        np.concatenate([part.facts[name] for part in photos]) for name in ("key", "thumbnail", "checksum")
    )
    compare = partial(_compare_pairs, photos[0].view.value_range)
    with cache.verdicts() as verdicts, progress_bar("comparing look-alikes", None) as bar:

        def are_copies(pairs: np.ndarray) -> list[bool]:
            names = [digest(*sorted(pair), compare.args) for pair in keys[pairs].tolist()]
            new = {
                name: (paths[a], paths[b]) for name, (a, b) in zip(names, pairs, strict=True) if name not in verdicts
            }
            answers = ordered_map(compare, chunks(new.values(), 8), cache.workers, processes=len(new) > 64)
            for name, answer in zip(new, chain.from_iterable(answers), strict=True):
                verdicts[name] = answer
                bar.update()
            return [verdicts[name] for name in names]

        first = _group(len(paths), _alike_pairs(thumbnails, checksums), are_copies)
    return {paths[index]: paths[first[index]] for index in np.flatnonzero(np.bincount(first)[first] > 1)}


def _group(count: int, pairs: np.ndarray, are_copies: Callable[[np.ndarray], list[bool]]) -> np.ndarray:
    """For each photo, the index of the first photo that it is a copy of, or else its own."""
    first = np.arange(count)
    while len(pairs):
        # Each group tries its nearest outsider, and stops looking if that is no copy. This keeps look-alikes linear.
        groups = first[pairs]  # [P, 2]
        seekers, nearest = np.unique(groups, return_index=True)
        tried = np.unique(nearest // 2)
        is_copy = np.zeros(len(pairs), bool)
        is_copy[tried] = are_copies(pairs[tried])
        gave_up = np.zeros(count, bool)
        gave_up[seekers[~is_copy[nearest // 2]]] = True
        first = join(first, pairs[is_copy])
        pairs = pairs[~gave_up[groups].any(axis=1) & (first[pairs[:, 0]] != first[pairs[:, 1]])]
    return first


def join(first: np.ndarray, copies: np.ndarray) -> np.ndarray:
    """Merge the groups of each pair. `first` holds the first photo of each photo's group."""
    while (first[copies[:, 0]] != first[copies[:, 1]]).any():
        groups = first[copies]
        np.minimum.at(first, groups.max(axis=1), groups.min(axis=1))
        while (first != first[first]).any():
            first = first[first]
    return first


def _orderings(thumbnails: np.ndarray, checksums: np.ndarray) -> Iterator[np.ndarray]:
    """Sort by which side of 32 random planes each thumbnail lies on; and by checksum, for exact copies."""
    yield np.argsort(checksums, kind="stable")
    planes = np.random.default_rng(0).standard_normal((thumbnails.shape[1], ORDERINGS * 32), np.float32)
    planes -= planes.mean(axis=0)  # blind to overall brightness, which would decide most of the bits
    centre = thumbnails.mean(axis=0, dtype=np.float32)
    parts = np.array_split(thumbnails, len(thumbnails) // 4096 + 1)
    codes = np.concatenate([np.packbits((part - centre) @ planes > 0, axis=1) for part in parts]).view(">u4")
    for code in codes.T:
        yield np.argsort(code, kind="stable")


def _alike_pairs(thumbnails: np.ndarray, checksums: np.ndarray) -> np.ndarray:
    """[P, 2] indices of photos that may be copies, the likeliest first; at most one a photo and ordering."""
    pairs, gaps = [np.zeros((0, 2), np.int32)], [np.zeros(0, np.float32)]
    for order in _orderings(thumbnails, checksums):
        for start in range(0, len(order) - 1, 4096):
            places = np.arange(start, min(start + 4096, len(order) - 1))
            these = order[places]  # [n]
            those = order[(places[:, None] + np.arange(1, NEIGHBOURS + 1)).clip(max=len(order) - 1)]  # [n, k]
            a, b = thumbnails[these, None], thumbnails[those]
            gap = (np.maximum(a, b) - np.minimum(a, b)).sum(axis=2, dtype=np.uint16) / np.float32(a.shape[2])
            gap -= checksums[these, None] == checksums[those]
            nearest, gap = those[np.arange(len(these)), gap.argmin(axis=1)], gap.min(axis=1)
            pairs.append(np.stack([these, nearest], axis=1)[gap <= MAX_THUMBNAIL_GAP].astype(np.int32))
            gaps.append(gap[gap <= MAX_THUMBNAIL_GAP])
    return np.concatenate(pairs)[np.argsort(np.concatenate(gaps), kind="stable")]


def _compare_pairs(value_range: ValueRange | None, pairs: list[tuple[str, str]]) -> list[bool]:
    return [is_same_photo(a, b, value_range) for a, b in pairs]


def is_same_photo(path_a: str, path_b: str, value_range: ValueRange | None = None) -> bool:
    try:
        if filecmp.cmp(path_a, path_b, shallow=False):
            return True
        a, b = (read_photo(path, COMPARED_SIDE, value_range).image for path in (path_a, path_b))
    except (OSError, UnreadableImage):
        return False
    local_gap, relative_gap = _gaps(a, b)
    return local_gap <= MAX_LOCAL_GAP and relative_gap <= MAX_RELATIVE_GAP


def _gaps(a: Image.Image, b: Image.Image) -> tuple[float, float]:
    """The largest difference in any small area, and the overall one. One changed digit on a form is a large one."""
    size = (min(a.width, b.width, COMPARED_SIDE), min(a.height, b.height, COMPARED_SIDE))
    layers = []
    for image in (a, b):
        grey, *colours = image.resize(size, Image.Resampling.BICUBIC).convert("YCbCr").split()
        # JPEG keeps colour far more coarsely than brightness.
        coarse = [colour.reduce(4).filter(ImageFilter.BoxBlur(1)) for colour in colours]
        layers.append([np.asarray(layer, np.int16) for layer in (grey.filter(ImageFilter.GaussianBlur(1)), *coarse)])
    gaps = [np.abs(one - other) for one, other in zip(*layers, strict=True)]
    overall = max(gaps[0].mean(), gaps[1].mean() / 2, gaps[2].mean() / 2)
    return float(max(gap.max() for gap in gaps)), float(overall / (layers[0][0].std() + 1e-6))
