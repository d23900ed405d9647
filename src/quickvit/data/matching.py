"""Finds grey thumbnails that show one scene, though it was mirrored, turned, tilted, cropped or re-exposed.

This is classic image registration, in miniature. Two keypoints that look alike suggest how one thumbnail lies on
another, Lucas-Kanade steps refine that into an affine warp, and the correlation of the aligned detail is the score.
Positions are in pixels from a thumbnail's centre. A warp is a [2, 3] matrix that takes (x, y, 1) to (x, y).
"""

from collections.abc import Callable, Iterator
from functools import cache, partial

import numpy as np

from quickvit.data.facts import GREY_SIDE as SIDE
from quickvit.data.parallel import ordered_map

CENTRE = (SIDE - 1) / 2
BANDS = (1.5, 4.0), (0.0, 1.5)  # coarse and fine detail, each the difference between Gaussian blurs of these sigmas
SCALES = (1.0, 1.25, 1.56)  # of the blobs that serve as keypoints; a crop may match one scale to the next
BLOBS = 8  # at each scale
KEYPOINTS = len(SCALES) * BLOBS + 1  # the last is the whole thumbnail
WHOLE_SCALE = 2.4
RINGS = np.array([[1.7], [3.3], [5.0]]) * np.exp(2j * np.pi * np.arange(12) / 12)  # around a keypoint of scale 1
WAVES = np.exp(-2j * np.pi * np.outer(np.arange(12), np.arange(5)) / 12) * [0.7, 0.8, 1, 1, 1]  # around a ring
TREES, LEAF_SIZE = 2, 512  # of the search for alike keypoints
CANDIDATES = 3  # aligned with each photo
MAX_SHIFT = 8  # between the centres of two thumbnails
MIN_OVERLAP = 0.4  # share of a thumbnail that the other must cover
MIN_COARSE_SCORE = 0.7  # a pair under it is not worth a finer alignment
CHUNK = 128  # photos or pairs at a time, so that the work stays in the processor's cache


class Matcher:
    """The keypoints and the detail of n thumbnails. Most arrays are int8, since a class may be large.

    The photos that are searched must be sorted by label.
    """

    def __init__(self, thumbnails: np.ndarray, aspects: np.ndarray, labels: np.ndarray, workers: int) -> None:
        self.labels, self.workers = labels, workers
        self.coarse, self.fine = np.empty((2, len(labels), SIDE, SIDE), np.int8)
        self.descriptors = np.empty((len(labels), KEYPOINTS, 2 * len(RINGS) * WAVES.shape[1] + 4), np.int8)
        self.frames = np.empty((len(labels), KEYPOINTS, 2, 3), np.float32)  # warps from each keypoint's own axes

        def analyse(part: np.ndarray) -> None:
            grey = _without_black_corners(thumbnails[part])
            self.coarse[part], self.fine[part] = ((_detail(grey, *band) * 32).clip(-127, 127) for band in BANDS)
            descriptors, self.frames[part] = _keypoints(grey, aspects[part])
            self.descriptors[part] = (descriptors * 127).round()

        list(ordered_map(analyse, np.array_split(np.arange(len(labels)), len(labels) // CHUNK + 1), workers))

    def search(self, photos: np.ndarray, sides: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """[P, 2] pairs of these photos, each within a class but with different `sides`, and their [P] scores."""
        classes = np.split(photos, np.flatnonzero(np.diff(self.labels[photos])) + 1)
        leaves = (leaf for members in classes if len(members) > 1 for leaf in self._leaves(members))
        nearest = np.zeros(self.descriptors.shape[:2], np.int32)  # for each keypoint, the most alike one
        likeness = np.full(nearest.shape, -np.inf, np.float32)
        for leaf, found, alike in ordered_map(lambda leaf: self._nearest(leaf, sides), leaves, self.workers):
            better = alike > likeness.flat[leaf]
            nearest.flat[leaf[better]], likeness.flat[leaf[better]] = found[better], alike[better]
        pairs, scores = self._in_chunks(self._verify, photos, nearest[photos], likeness[photos])
        return pairs, scores

    def compare(self, photos: np.ndarray, others: np.ndarray) -> np.ndarray:
        """The scores of [n] photos against [n, k] others, each pair aligned from its two most alike keypoints."""
        (scores,) = self._in_chunks(self._compare, photos.repeat(others.shape[1]), others.ravel())
        return scores.reshape(others.shape)

    def most_alike_rivals(self, photos: np.ndarray, among: np.ndarray, count: int) -> np.ndarray:
        """[n, count] photos that are alike as a whole. Those with another label come first."""

        def choose(part: np.ndarray) -> tuple[np.ndarray]:
            likeness = _likeness(self.descriptors[part, -1], self.descriptors[among, -1])
            likeness[self.labels[part, None] == self.labels[among]] = -np.inf
            return (among[np.argsort(-likeness, axis=1)[:, :count]],)

        return self._in_chunks(choose, photos)[0]

    def _in_chunks(self, work: Callable[..., tuple[np.ndarray, ...]], *arrays: np.ndarray) -> list[np.ndarray]:
        """Call `work` on slices of the arrays, in threads, and join each of the arrays that it returns."""
        jobs = ([array[start : start + CHUNK] for array in arrays] for start in range(0, len(arrays[0]) or 1, CHUNK))
        results = ordered_map(lambda job: work(*job), jobs, self.workers)
        return [np.concatenate(parts) for parts in zip(*results, strict=True)]

    def _described(self, keypoints: np.ndarray) -> np.ndarray:
        return self.descriptors.reshape(-1, self.descriptors.shape[2]).take(keypoints, axis=0).astype(np.float32)

    def _leaves(self, photos: np.ndarray) -> Iterator[np.ndarray]:
        """Sets of alike keypoints, from random projection trees. Searching only within them keeps the time linear."""
        rng = np.random.default_rng(0)
        everything = (photos[:, None] * KEYPOINTS + np.arange(KEYPOINTS)).ravel()
        nodes = [everything] * (TREES if len(everything) > LEAF_SIZE else 1)
        while nodes:
            node = nodes.pop()
            if (leaves := -(-len(node) // LEAF_SIZE)) == 1:
                yield node
                continue
            sample = self._described(rng.choice(node, 64))
            sample -= sample.mean(axis=0)
            direction = rng.standard_normal(64, np.float32) @ sample @ sample.T @ sample  # one of wide spread
            heights = [self._described(part) @ direction for part in np.array_split(node, leaves // 8 + 1)]
            cut = len(node) * (leaves // 2) // leaves  # near the median, so that all leaves come out nearly full
            order = np.argpartition(np.concatenate(heights), cut)
            nodes += [node[order[:cut]], node[order[cut:]]]

    def _nearest(self, leaf: np.ndarray, sides: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The leaf's keypoints, the most alike one on another side for each, and how alike that is."""
        descriptors, side = self._described(leaf), sides[leaf // KEYPOINTS].astype(np.int32)
        likeness = _likeness(descriptors, descriptors)
        likeness[side[:, None] == side] = -np.inf
        best = likeness.argmax(axis=1)
        return leaf, leaf[best], likeness[np.arange(len(leaf)), best]

    def _verify(self, photos: np.ndarray, nearest: np.ndarray, likeness: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The better half of a photo's keypoints each suggest another photo and a warp. Align the best few."""
        rows, ours = np.nonzero(np.isfinite(likeness) & (likeness >= np.median(likeness, axis=1, keepdims=True)))
        a, (b, theirs) = photos[rows], np.divmod(nearest[rows, ours], KEYPOINTS)
        warps = _warps(self.frames[a, ours], self.frames[b, theirs])
        rough = likeness[rows, ours] / 127**2 + _correlation(self.coarse, a, b, warps, step=3)
        tried = np.flatnonzero(np.hypot(*warps[:, :, 2].T) < MAX_SHIFT)
        tried = tried[np.lexsort((-rough[tried], a[tried]))]  # by photo, the best first
        tried = tried[np.sort(np.unique(a[tried] * len(self.labels) + b[tried], return_index=True)[1])]  # once a pair
        tried = tried[np.arange(len(tried)) - np.searchsorted(a[tried], a[tried]) < CANDIDATES]
        a, b = a[tried], b[tried]
        warps = _refine(self.coarse, a, b, warps[tried], step=3)
        hopeful = _correlation(self.coarse, a, b, warps, step=3) > MIN_COARSE_SCORE
        a, b, warps = a[hopeful], b[hopeful], warps[hopeful]
        return np.stack([a, b], axis=1), self._score(a, b, warps)

    def _compare(self, a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray]:
        likeness = self.descriptors[a].astype(np.float32) @ self.descriptors[b].astype(np.float32).transpose(0, 2, 1)
        ours, theirs = np.divmod(likeness.reshape(-1, KEYPOINTS**2).argmax(axis=1), KEYPOINTS)
        warps = _warps(self.frames[a, ours], self.frames[b, theirs])
        return (self._score(a, b, _refine(self.coarse, a, b, warps, step=3)),)

    def _score(self, a: np.ndarray, b: np.ndarray, warps: np.ndarray) -> np.ndarray:
        return _correlation(self.fine, a, b, _refine(self.fine, a, b, warps, step=2), step=1)


def _likeness(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """[n, m] dot products of descriptors, a few rows at a time: BLAS would run threads of its own against ours."""
    blocks = np.resize(ours.astype(np.float32), (len(ours) // 8 + 1, 8, ours.shape[1]))
    return (blocks @ theirs.T.astype(np.float32, order="C")).reshape(-1, len(theirs))[: len(ours)]


def _keypoints(grey: np.ndarray, aspects: np.ndarray) -> list[np.ndarray]:
    """The descriptors and frames of the blobs at each scale, and of the whole thumbnail."""
    # A power of 0.5 would undo the squashing exactly. A little less also suits copies that were resized to a new shape.
    stretch = aspects.clip(1 / 3, 3).astype(np.float32)[:, None] ** 0.35
    keypoints = []
    for scale in SCALES:
        detail = _detail(grey, scale, 1.6 * scale)
        keypoints.append(_describe(detail, _blobs(detail, scale), scale, stretch))
    keypoints.append(_describe(detail, np.zeros((len(grey), 1), np.complex64), WHOLE_SCALE, np.ones_like(stretch)))
    return [np.concatenate(parts, axis=1) for parts in zip(*keypoints, strict=True)]


@cache
def _gaussian(sigma: float) -> np.ndarray:
    distances = np.abs(np.arange(SIDE)[:, None] - np.arange(SIDE)) / sigma
    weights = np.exp(-0.5 * distances**2) * (distances < 5)
    return (weights / weights.sum(axis=0)).astype(np.float32)


def _blur(images: np.ndarray, sigma: float) -> np.ndarray:
    return _gaussian(sigma).T @ (images @ _gaussian(sigma)) if sigma else images


def _without_black_corners(thumbnails: np.ndarray) -> np.ndarray:
    """Paint over what a tilt leaves, whose edges would be the strongest detail. A mostly black photo stays as it is."""
    grey, black = thumbnails.astype(np.float32), thumbnails <= 3
    tilted = np.flatnonzero(black[:, :, [0, -1]].any(axis=(1, 2)) & (black.mean(axis=(1, 2)) < 0.55))
    from_left, from_right = (np.logical_and.accumulate(black[tilted, :, ::way], axis=2)[..., ::way] for way in (1, -1))
    known = (_blur((from_left | from_right).astype(np.float32), 0.7) < 0.04).astype(np.float32)
    around = _blur(grey[tilted] * known, 1.5) / (_blur(known, 1.5) + 1e-20)
    grey[tilted] = np.where(known, grey[tilted], around)
    return grey


def _detail(grey: np.ndarray, fine: float, coarse: float) -> np.ndarray:
    """A band of frequencies, with the same contrast everywhere, so that exposure and strong outlines count for less."""
    band = _blur(grey, fine) - _blur(grey, coarse)
    energy = _blur(band * band, 2 * coarse)
    return band / np.sqrt(energy + (0.05 * energy.mean(axis=(1, 2), keepdims=True) + 0.1))


def _blobs(detail: np.ndarray, scale: float) -> np.ndarray:
    """[n, BLOBS] places of the strongest light or dark spots that are clear of the edges, as x + iy."""
    strength, margin = np.abs(detail), round(3.5 * scale)
    near = strength[:, margin - 1 : 1 - margin, margin - 1 : 1 - margin]
    highest = np.maximum(np.maximum(near[:, :-2], near[:, 1:-1]), near[:, 2:])
    highest = np.maximum(np.maximum(highest[..., :-2], highest[..., 1:-1]), highest[..., 2:])
    inner = near[:, 1:-1, 1:-1]
    ranks = (inner + np.float32(10) * (inner == highest)).reshape(len(detail), -1)  # peaks come first
    y, x = np.add(np.divmod(np.argpartition(-ranks, BLOBS)[:, :BLOBS], SIDE - 2 * margin), margin)

    def offset(dx: int, dy: int) -> np.ndarray:  # to the top of a parabola through three pixels
        before, at, after = (strength[np.arange(len(y))[:, None], y + way * dy, x + way * dx] for way in (-1, 0, 1))
        return ((after - before) / np.maximum(2 * (2 * at - before - after), 1e-6)).clip(-0.5, 0.5)

    return (x + offset(1, 0) - CENTRE + 1j * (y + offset(0, 1) - CENTRE)).astype(np.complex64)


def _describe(detail: np.ndarray, places: np.ndarray, scale: float, stretch: np.ndarray) -> tuple[np.ndarray, ...]:
    """[n, k, 34] descriptors that turning and mirroring leave alone; [n, k, 2, 3] warps from each keypoint's axes.

    A ring is round in the photo, so in the square thumbnail it is `stretch` times taller, and as many times narrower.
    """
    n, k = places.shape
    rings = (scale * RINGS.ravel()).astype(np.complex64)
    x = places.real[..., None] + rings.real / stretch[..., None]
    y = places.imag[..., None] + rings.imag * stretch[..., None]
    values = _sample(detail, np.arange(n), x.reshape(n, -1), y.reshape(n, -1)).reshape(n, -1, len(WAVES))
    waves = (values @ WAVES.astype(np.complex64).view(np.float32)).view(np.complex64).reshape(n, k, len(RINGS), -1)

    # Turn each keypoint until its brighter side points along x, then mirror it if its second wave leans the wrong way.
    turn = np.exp(-1j * np.angle(waves[..., 1].sum(axis=2)))
    waves *= np.vander(turn.ravel(), waves.shape[3], increasing=True).reshape(n, k, 1, -1)
    mirror = np.copysign(np.float32(1), waves[..., 2].imag.sum(axis=2))
    waves.imag *= mirror[..., None, None]
    look = waves.view(np.float32).reshape(n, k, -1)
    look /= np.linalg.norm(look, axis=2, keepdims=True) + 1e-6

    # A crop moves the photo's centre only a little, so where that lies from the keypoint is a part of the descriptor.
    centre = 0.12 * (places.real * stretch + 1j * places.imag / stretch) / (scale * turn)
    where = np.stack([centre.real, centre.imag * mirror], axis=2)
    descriptors = np.concatenate([look, 0.5 * np.cos(where), 0.5 * np.sin(where)], axis=2)
    axes = scale * np.stack([turn, 1j * mirror * turn], axis=2)
    columns = np.dstack([axes.real / stretch[..., None] + 1j * axes.imag * stretch[..., None], places])
    return descriptors, np.stack([columns.real, columns.imag], axis=2)


def _sample(images: np.ndarray, which: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Bilinear. Row i of x and y holds points in image which[i]."""
    x, y = ((z + CENTRE).clip(0, SIDE - 1.001) for z in (x, y))
    left, top = np.floor(x), np.floor(y)
    corner = (top * SIDE + left).astype(np.intp) + which[:, None].astype(np.intp) * SIDE**2
    a, b, c, d = (images.ravel()[at:].take(corner).astype(np.float32, copy=False) for at in (0, 1, SIDE, SIDE + 1))
    x -= left
    upper, lower = a + (b - a) * x, c + (d - c) * x
    return upper + (lower - upper) * (y - top)


def _warps(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """The warps that lay our keypoints on theirs."""
    (a, b), (c, d) = ours[:, :, :2].transpose(1, 2, 0)
    linear = theirs[:, :, :2] @ (np.array([[d, -b], [-c, a]]) / (a * d - b * c)).transpose(2, 0, 1)
    return np.concatenate([linear, theirs[:, :, 2:] - linear @ ours[:, :, 2:]], axis=2)


@cache
def _grid(step: int) -> np.ndarray:
    """[3, points]: x, y and 1 for every `step`th pixel inside the border."""
    y, x = np.mgrid[1 : SIDE - 1 : step, 1 : SIDE - 1 : step].reshape(2, -1) - CENTRE
    return np.array([x, y, np.ones_like(x)], np.float32)


def _on_grid(images: np.ndarray, which: np.ndarray, step: int, dx: int = 0, dy: int = 0) -> np.ndarray:
    values = images[which, 1 + dy : SIDE - 1 + dy : step, 1 + dx : SIDE - 1 + dx : step]
    return values.reshape(len(which), _grid(step).shape[1]).astype(np.float32)


def _warped(images: np.ndarray, which: np.ndarray, warps: np.ndarray, step: int) -> tuple[np.ndarray, np.ndarray]:
    """The values where the warps take the grid, and which of those points are inside the image."""
    x, y = np.ascontiguousarray((warps @ _grid(step)).transpose(1, 0, 2))
    return _sample(images, which, x, y), np.maximum(abs(x), abs(y)) < CENTRE - 0.5


def _correlation(images: np.ndarray, a: np.ndarray, b: np.ndarray, warps: np.ndarray, step: int) -> np.ndarray:
    theirs, inside = _warped(images, b, warps, step)
    ours, theirs = _on_grid(images, a, step) * inside, theirs * inside
    dot = partial(np.einsum, "ij,ij->i")
    return dot(ours, theirs) / np.sqrt(dot(ours, ours) * dot(theirs, theirs) + 1) * (inside.mean(axis=1) > MIN_OVERLAP)


def _refine(images: np.ndarray, a: np.ndarray, b: np.ndarray, warps: np.ndarray, step: int) -> np.ndarray:
    """A few Lucas-Kanade steps: each solves for the small change of warp that best explains what still differs."""
    ours = _on_grid(images, a, step)
    slopes = [_on_grid(images, a, step, *way) - _on_grid(images, a, step, -way[0], -way[1]) for way in ((1, 0), (0, 1))]
    jacobian = np.concatenate([slope[:, None] / 2 * _grid(step) for slope in slopes], axis=1)  # [P, 6, points]
    theirs, inside = _warped(images, b, warps, step)
    damping = 500 * np.diag(np.array([50, 50, 1, 50, 50, 1], np.float32))
    inverse = np.linalg.inv(jacobian * inside[:, None] @ jacobian.transpose(0, 2, 1) + damping)
    for _ in range(4):
        change = inverse @ (jacobian @ ((ours - theirs) * inside)[..., None])
        warps = warps + warps[:, :, :2] @ change.reshape(-1, 2, 3) * 1.25  # far from the answer, steps fall short
        theirs, inside = _warped(images, b, warps, step)
    return warps
