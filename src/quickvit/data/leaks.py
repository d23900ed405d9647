"""Finds the photos that would make a score flatter the model: copies, twins, and what its weights have seen."""

from dataclasses import dataclass

import numpy as np

from quickvit.data.cache import Cache, Photos
from quickvit.data.duplicates import find_copies, join
from quickvit.data.families import find_families
from quickvit.data.findings import Findings
from quickvit.data.identity import perceptual_hashes
from quickvit.data.labels import class_counts, label_text
from quickvit.data.scan.groups import first_in_group
from quickvit.data.seen import SeenPhotos
from quickvit.data.split import family_digests

WAS_SEEN = "these weights were trained on it"


@dataclass(frozen=True)
class Found:
    """All the readable photos of all the folders, in one order, and how they are related."""

    paths: list[str]
    labels: np.ndarray
    digests: np.ndarray
    hashes: np.ndarray
    copies: np.ndarray  # for each photo, the index of the first that is certainly the same
    groups: np.ndarray  # and of the first in its family
    twins: np.ndarray  # [P, 2] photos that are likely to show the same scene
    is_seen: np.ndarray
    named_groups: list[dict[str, str]]  # the user's own, such as patients. Families hold whole ones

    @classmethod
    def relate(
        cls, photos: list[Photos], labels: np.ndarray, named: list[dict[str, str]], cache: Cache, seen: SeenPhotos
    ) -> "Found":
        paths = [path for part in photos for path in part.paths]
        digests = np.concatenate([part.facts["digest"] for part in photos])
        hashes = np.concatenate([perceptual_hashes(part.facts["grey"]) for part in photos])
        # With several labels, a twin gives most of the answer away even if its labels differ a little.
        classes = labels if labels.ndim == 1 else np.zeros(len(labels), np.int64)
        originals, families = find_copies(photos, cache), find_families(photos, classes, cache)
        places = {path: index for index, path in enumerate(paths)}
        copies = np.array([places[originals.get(path, path)] for path in paths])
        groups = families.groups
        for firsts in (copies, *(first_in_group(paths, names) for names in named)):
            groups = join(groups, np.stack([np.arange(len(paths)), firsts], axis=1))
        is_seen = np.concatenate([seen.contains(part.paths, part.facts) for part in photos])
        is_seen = np.isin(copies, copies[is_seen])
        return cls(paths, labels, digests, hashes, copies, groups, families.twins, is_seen, named)

    def family_names(self) -> list[str]:
        """The name of one of the user's groups in each photo's family; or else a digest."""
        families = self.groups.tolist()
        own = [
            (names[path], family)
            for names in self.named_groups[:1]
            for path, family in zip(self.paths, families, strict=True)
            if path in names
        ]
        names = {family: name for name, family in sorted(own, reverse=True)}
        digests = family_digests(self.groups, self.digests).view(np.uint64).tolist()
        return [names.get(family) or f"g{digest:016x}" for family, digest in zip(families, digests, strict=True)]

    def copies_of(self, photos: np.ndarray, among: np.ndarray) -> dict[int, int]:
        """For each of the `among` that is a copy of one of the `photos`, that photo. Both are indices."""
        originals = dict(zip(self.copies[photos].tolist(), photos.tolist(), strict=True))
        matched = among[np.isin(self.copies[among], self.copies[photos])]
        return {index: originals[self.copies[index]] for index in matched.tolist()}

    def flattering(self, scored: np.ndarray, train: np.ndarray) -> dict[int, str]:
        """The scored photos that the model may get right just by remembering, each with the reason."""
        pairs = np.concatenate([self.twins, self.twins[:, ::-1]])
        pairs = pairs[np.isin(pairs[:, 0], scored) & np.isin(pairs[:, 1], train)]
        reasons = {index: f"it looks like the training photo {self.paths[twin]}" for index, twin in pairs.tolist()}
        trained = np.union1d(train, np.flatnonzero(self.is_seen))
        for names in self.named_groups:
            firsts = first_in_group(self.paths, names)
            for index in scored[np.isin(firsts[scored], firsts[trained]) & ~self.is_seen[scored]].tolist():
                reasons[index] = f"its group {names[self.paths[index]]} also has training photos"
        return dict.fromkeys(scored[self.is_seen[scored]].tolist(), WAS_SEEN) | reasons

    def label_conflicts(self, classes: list[str]) -> list[tuple[str, str]]:
        def text(index: int) -> str:
            return label_text(self.labels[index], classes) or "unlabelled"

        conflicts = np.flatnonzero((self.labels != self.labels[self.copies]).reshape(len(self.paths), -1).any(axis=1))
        pairs = zip(conflicts.tolist(), self.copies[conflicts].tolist(), strict=True)
        return [(self.paths[i], f"it is {text(i)}, but its copy {self.paths[j]} is {text(j)}") for i, j in pairs]


def has_most_classes(labels: np.ndarray, all_labels: np.ndarray) -> bool:
    """A val that lacks most classes would reward a model for ignoring them."""
    return bool(2 * np.count_nonzero(class_counts(labels)) > np.count_nonzero(class_counts(all_labels)))


def without_leaks(found: Found, given: dict[str, np.ndarray], findings: Findings) -> dict[str, np.ndarray]:
    """The indices to use of each split that the user gave. Val is dropped if it loses half of its classes.

    A certain copy of a scored photo leaves train. A doubtful one stays there, and the scored photo is left out instead.
    """
    scored = {name: rows for name, rows in given.items() if name != "train"}
    if len(scored) == 2:
        in_both = found.copies_of(scored["test"], among=scored["val"])
        findings.suspect += [(found.paths[a], f"it is also in test: {found.paths[b]}") for a, b in in_both.items()]
    copies = found.copies_of(np.concatenate([given["train"][:0], *scored.values()]), among=given["train"])
    findings.left_out += [(found.paths[a], f"it is the same photo as {found.paths[b]}") for a, b in copies.items()]
    chosen = {"train": np.setdiff1d(given["train"], list(copies))}
    for name, rows in scored.items():
        if flattering := found.flattering(rows, chosen["train"]):
            findings.left_out += [(found.paths[index], reason) for index, reason in sorted(flattering.items())]
            findings.remarks.append(
                f"The {name} score leaves out {len(flattering):,} of {len(rows):,} photos. The model trains on them or "
                f"on their twins{' or groups' * bool(found.named_groups)}, so they would flatter it."
            )
        left = np.setdiff1d(rows, list(flattering))
        if len(left) and (name == "test" or has_most_classes(found.labels[left], found.labels[rows])):
            chosen[name] = left
    return chosen
