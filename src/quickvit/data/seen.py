"""The photos that a model, or any model that it came from, was trained on. They must never count in its score."""

import base64
import io
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial

import numpy as np

from quickvit.data.facts import format_1_checksum
from quickvit.data.identity import HASH_BITS, HASH_BYTES, perceptual_hashes, symmetries
from quickvit.data.parallel import core_count, ordered_map

MAX_RADIUS = 24  # bits; different photos are usually several times as far apart
FRESH_QUANTILE = 0.02
MAX_CANDIDATES = 16  # for each piece of a hash, which keeps the time linear among look-alikes
BIT_COUNTS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1).sum(axis=1, dtype=np.uint8)
PARTIAL_RECORD = (
    "These weights come from release 0.1.0, which kept no full record of what they were trained on. "
    "The score is fair only if its photos are new to them."
)


@dataclass(frozen=True, eq=False)
class SeenPhotos:
    """`facts` below are rows that have the fields of IDENTITY."""

    digests: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    hashes: np.ndarray = field(default_factory=lambda: np.zeros((0, HASH_BYTES), np.uint8))
    radii: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int8))  # bits in which a copy's hash may differ
    held_out: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # digests of photos known to be new
    # Format 1 kept at most a checksum of each photo's pixels, as decoded for this side and range of values.
    is_complete: bool = True
    checksums: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    checksum_side: int = 0
    checksum_range: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float64))

    @property
    def is_empty(self) -> bool:
        return not (len(self.digests) or len(self.checksums))

    def contains(self, paths: list[str], facts: np.ndarray) -> np.ndarray:
        is_seen = np.isin(facts["digest"], self.digests)
        in_doubt = np.flatnonzero(~is_seen & ~np.isin(facts["digest"], self.held_out))
        if len(self.hashes):
            is_seen[in_doubt] = _distances(facts["grey"][in_doubt], self.hashes, self.radii) <= 0
        if len(self.checksums):
            checksum = partial(format_1_checksum, self.checksum_side, tuple(self.checksum_range) or None)
            found = list(ordered_map(checksum, (paths[index] for index in in_doubt), core_count()))
            is_seen[in_doubt] |= np.isin(found, self.checksums)
        return is_seen

    def including(self, digests: np.ndarray, hashes: np.ndarray, held_out: np.ndarray) -> "SeenPhotos":
        """In a set of look-alikes, such as scans, fresh photos come close too. The `held_out` facts show how close."""
        distances = _distances(held_out["grey"], hashes, np.zeros(len(hashes), np.int8))
        radius = min(MAX_RADIUS, (int(np.quantile(distances, FRESH_QUANTILE, method="lower")) - 1) // 2)
        both = self.merged(SeenPhotos(digests, hashes, np.full(len(hashes), radius, np.int8)))
        return replace(both, held_out=np.unique(held_out["digest"]))

    def merged(self, other: "SeenPhotos") -> "SeenPhotos":
        hashes, radii = np.concatenate([self.hashes, other.hashes]), np.concatenate([self.radii, other.radii])
        _, firsts = np.unique(hashes.view(f"V{HASH_BYTES}"), return_index=True)
        return replace(
            self if len(self.checksums) else other,
            digests=np.union1d(self.digests, other.digests),
            hashes=hashes[firsts],
            radii=radii[firsts],
            held_out=self.held_out if other.is_empty else np.intersect1d(self.held_out, other.held_out),
            is_complete=self.is_complete and other.is_complete,
        )

    @cached_property
    def text(self) -> str:
        """The form that checkpoints and exported models hold."""
        np.savez(file := io.BytesIO(), **{each.name: getattr(self, each.name) for each in fields(self)})
        return base64.b64encode(file.getvalue()).decode()

    @classmethod
    def from_text(cls, text: str) -> "SeenPhotos":
        arrays = np.load(io.BytesIO(base64.b64decode(text)))
        return cls(**{name: array if array.ndim else array.item() for name, array in arrays.items()})


def _distances(thumbnails: np.ndarray, known: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """Like nearest_distances, for the closest of each thumbnail's mirrored and turned forms."""
    forms = np.concatenate([perceptual_hashes(form) for form in symmetries(thumbnails)])
    return nearest_distances(forms, known, radii).reshape(8, -1).min(axis=0)


def nearest_distances(hashes: np.ndarray, known: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """By how many bits each hash lies outside the radius of the nearest known one that was found, or HASH_BITS.

    Two close hashes are almost sure to have one of their sixteen pieces in common, so only such pairs are compared.
    """
    distances = np.full(len(hashes), HASH_BITS)
    pieces, known_pieces = (np.ascontiguousarray(each).view(np.uint16).T for each in (hashes, known))
    for piece, known_piece in zip(pieces, known_pieces, strict=True):
        order = np.argsort(known_piece, kind="stable")
        first, end = (np.searchsorted(known_piece[order], piece, side) for side in ("left", "right"))
        for offset in range(MAX_CANDIDATES):
            rows = np.flatnonzero(first + offset < end)
            others = order[first[rows] + offset]
            bits = BIT_COUNTS[hashes[rows] ^ known[others]].sum(axis=1, dtype=np.int64)
            distances[rows] = np.minimum(distances[rows], bits - radii[others])
    return distances
