"""Finds families: photos of one scene, such as edited copies and video frames, which flatter a score if split apart.

Only photos with the same label are linked. A twin under another label does not make the answer any easier.
"""

import os
from collections import Counter, defaultdict
from itertools import combinations
from typing import NamedTuple

import numpy as np

from quickvit.data.cache import Cache, Photos
from quickvit.data.duplicates import join
from quickvit.data.facts import GREY_SIDE
from quickvit.data.matching import Matcher
from quickvit.messages import progress_bar

# A link needs a high score. It must also beat the photos' baseline, which is what look-alikes score: its distance from
# a perfect score may be only this share of theirs.
LINK_SCORE, LINK_RATIO = 0.65, 0.5
TWIN_SCORE, TWIN_RATIO = 0.8, 0.27
NOISE = 0.02  # added to that distance: where all photos look the same, even a perfect score proves nothing
CLASSMATES = 9  # of a photo's own class, which give one baseline
SAMPLE, RIVALS = 256, 4  # the other comes from a sample of all the photos: the most alike few with another label
MERGING_ROUNDS = 3
LINK_SHARE, TWIN_SHARE = 0.05, 0.5  # of its class, that a family may reach through each kind of link
SMALL_FAMILY = 12  # any link may build one of this size, within TWIN_SHARE
MAX_VERSIONS = 50  # a Roboflow name that more photos share is taken for a generic one
MIN_AGREEMENT = 0.25  # share of the names in two splits that the pictures must confirm
BATCH = 4096  # small classes are matched together, about this many photos at a time
LINK = np.dtype([("pair", "i4", 2), ("score", "f4"), ("is_twin", "?"), ("joins", "?")])


class Families(NamedTuple):
    groups: np.ndarray  # [N] for each photo, the index of its family's first photo. Links are generous, and chain
    twins: np.ndarray  # [P, 2] pairs that are likely the same scene, each matched directly; the lower index is first


def find_families(photos: list[Photos], labels: np.ndarray, cache: Cache) -> Families:
    """`photos` are the splits, and indices run through them in order."""
    splits = np.repeat(np.arange(len(photos)), [len(part) for part in photos])
    digests, checksums = (_column(photos, name) for name in ("digest", "checksum"))
    order = np.lexsort((digests, labels))  # from here on, neither names nor the order of files can change the result
    labels, splits = labels[order], splits[order]
    inputs = np.stack([labels, splits, digests[order], checksums[order]])
    links = cache.remembered("links", inputs, lambda: _find_links(photos, order, labels, splits, cache.workers))

    paths = [path for part in photos for path in part.paths]
    named, named_twins = _roboflow_links([paths[index] for index in order], labels, splits, links)
    families = _grow_families(np.concatenate([named, links[links["joins"]]]), labels)
    groups = np.full(len(order), len(order))
    np.minimum.at(groups, families, order)
    twins = order[np.concatenate([named_twins, links["pair"][links["is_twin"]]])]
    return Families(groups[families][np.argsort(order)], np.unique(np.sort(twins, axis=1), axis=0))


def _column(photos: list[Photos], name: str) -> np.ndarray:
    return np.concatenate([part.facts[name] for part in photos])


def _find_links(
    photos: list[Photos], order: np.ndarray, labels: np.ndarray, splits: np.ndarray, workers: int
) -> np.ndarray:
    """The links that the pictures show, as indices into `order`."""
    thumbnails, sizes = _column(photos, "grey").reshape(-1, GREY_SIDE, GREY_SIDE), _column(photos, "size")
    class_starts = np.searchsorted(labels, labels)
    sample = np.argsort(_column(photos, "digest")[order], kind="stable")[:SAMPLE]  # as good as random
    links = [np.zeros(0, LINK)]
    with progress_bar("finding families", len(order)) as bar:
        for number in np.unique(class_starts // BATCH):
            batch = np.flatnonzero(class_starts // BATCH == number)
            chosen = np.concatenate([batch, sample])
            matcher = Matcher(thumbnails[order[chosen]], np.divide(*sizes[order[chosen]].T), labels[chosen], workers)
            links.append(_link(matcher, splits[batch]))
            links[-1]["pair"] += batch[0]
            bar.update(len(batch))
            del matcher  # before the next one is built
    return np.concatenate(links)


def _link(matcher: Matcher, splits: np.ndarray) -> np.ndarray:
    """The links within a batch of classes. The matcher holds those photos, followed by the sample."""
    photos = np.arange(len(splits))
    baselines = np.full((len(photos), 2), np.nan)  # worked out only for photos that have a high score

    def search(seekers: np.ndarray, sides: np.ndarray, joins: bool) -> np.ndarray:
        pairs, scores = matcher.search(seekers, sides)
        pairs, scores = pairs[scores > LINK_SCORE], scores[scores > LINK_SCORE]
        new = np.unique(pairs[np.isnan(baselines[pairs, 0])])
        baselines[new] = _baselines(matcher, new, len(photos))
        over_classmates, over_rivals = (1 - scores + NOISE) / (1 - baselines[pairs].max(axis=1).T).clip(min=NOISE)
        links = np.zeros(len(pairs), LINK)
        links["pair"], links["score"], links["joins"] = pairs, scores, joins
        links["is_twin"] = (scores > TWIN_SCORE) & (np.maximum(over_classmates, over_rivals) < TWIN_RATIO)
        return links[over_classmates < LINK_RATIO]

    # A photo's closest twins hide its others, so photos that have just found twins search again, past those.
    links, seekers, chains = [], photos, photos.copy()  # chains: the first photo that twins lead to
    for _ in range(MERGING_ROUNDS):
        links.append(found := search(seekers, chains, joins=True))
        twins = found["pair"][found["is_twin"]]
        chains = join(chains, twins)
        seekers = np.flatnonzero(np.isin(chains, chains[twins]))
    # They also hide its twins in other splits. These links join no families, which must not depend on the splits.
    for split in np.unique(splits):
        inside = splits == split
        is_mixed = np.isin(chains, chains[inside]) & np.isin(chains, chains[~inside])
        links.append(search(photos[is_mixed], inside, joins=False))
    return np.concatenate(links)


def _baselines(matcher: Matcher, photos: np.ndarray, count: int) -> np.ndarray:
    """[n, 2] scores that these photos get by merely looking alike. They are high for handwriting, signs and forms.

    The first is the median against classmates, since a few may be twins. The second is the best against rivals.
    """
    labels, sample = matcher.labels, np.arange(count, len(matcher.labels))
    start, stop = (np.searchsorted(labels[:count], labels[photos, None], side) for side in ("left", "right"))
    classmates = start + np.arange(CLASSMATES)
    usual = (
        matcher.compare(photos, classmates.clip(max=stop - 1)) * (classmates < stop) * (classmates != photos[:, None])
    )
    rivals = matcher.most_alike_rivals(photos, sample, RIVALS)
    best = matcher.compare(photos, rivals) * (labels[rivals] != labels[photos, None])
    return np.stack([np.median(usual, axis=1), best.max(axis=1)], axis=1)


def _roboflow_links(
    paths: list[str], labels: np.ndarray, splits: np.ndarray, matched: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Roboflow calls each version of a photo `<name>.rf.<hash>`. Returns links between them, and the [P, 2] twins.

    Different photos can share a name, as when each class or split was numbered from 1. Such names make no twins.
    """
    versions: dict[tuple[str, int], list[int]] = defaultdict(list)
    for index, path in enumerate(paths):
        if ".rf." in path and ".rf." in (name := os.path.basename(path)):
            versions[name.rpartition(".rf.")[0], labels[index]].append(index)
    classes = Counter(name for name, _ in versions)
    matched_twins = set(map(tuple, np.sort(matched["pair"][matched["is_twin"]]).tolist())) if versions else set()
    chained, twins, agreements = [], [], []
    for (name, _), same in versions.items():
        if len(same) > MAX_VERSIONS:
            continue
        chained += [(same[0], other) for other in same[1:]]
        if classes[name] == 1 and (crossing := [(a, b) for a, b in combinations(same, 2) if splits[a] != splits[b]]):
            twins += crossing
            agreements.append(not matched_twins.isdisjoint(crossing))
    is_confirmed = sum(agreements) >= MIN_AGREEMENT * len(agreements)
    links = np.array([(pair, 1.0, True, True) for pair in chained], LINK)
    return links, np.array(twins if is_confirmed else [], np.int32).reshape(-1, 2)


def _grow_families(links: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Join photos by the surest links first, and skip a link that would make a family too large for its class."""
    links = links[np.lexsort((-links["score"], ~links["is_twin"]))]
    class_sizes = (np.searchsorted(labels, labels, side="right") - np.searchsorted(labels, labels))[links["pair"][:, 0]]
    limits = np.ceil(TWIN_SHARE * class_sizes)
    limits = np.where(links["is_twin"], limits, np.minimum(limits, np.maximum(LINK_SHARE * class_sizes, SMALL_FAMILY)))
    family = list(range(len(labels)))
    members: dict[int, list[int]] = {}
    for (a, b), limit in zip(links["pair"].tolist(), limits.tolist(), strict=True):
        smaller, larger = sorted((members.setdefault(family[photo], [photo]) for photo in (a, b)), key=len)
        if smaller is not larger and len(smaller) + len(larger) <= limit:
            for photo in members.pop(family[smaller[0]]):
                family[photo] = family[larger[0]]
            larger += smaller
    return np.array(family, np.int64)
