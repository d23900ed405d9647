"""Finds the photo that a table's row means. A name may lack its folder or its extension, or be spelt a little off."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from itertools import repeat

import numpy as np

from quickvit.data.scan.folder import split_in_name
from quickvit.data.scan.layout import SPLITS
from quickvit.data.scan.tables.column import Column, factorise
from quickvit.data.scan.walk import PHOTO_EXTENSIONS, Folder

MISSING, AMBIGUOUS = -1, -2
NO_SPLIT = -1
EXTENSIONS = {extension[1:] for extension in PHOTO_EXTENSIONS}
PHOTOS_NAME = re.compile(r"(jpe?g)?(images?|imgs?|photos)")
Scope = tuple[int, ...]  # the folders in which to look


def has_photo_extension(name: str) -> bool:
    return name.rpartition(".")[2].lower() in EXTENSIONS and "." in name


def name_key(path: str) -> str:
    """What is left of a name without its folder, extension and case. A spreadsheet makes 7 or 7.0 of 007."""
    name = path.rpartition("/")[2].rpartition("\\")[2].lower()
    stem, dot, extension = name.rpartition(".")
    if dot and (extension in EXTENSIONS or (extension == "0" and stem.isdigit())):
        name = stem
    if not name.isascii():
        return unicodedata.normalize("NFC", name)
    return name.lstrip("0") or "0" if name.isdigit() else name


def _folders_in(names: list[str]) -> tuple[list[str], np.ndarray]:
    if "/" not in (joined := "".join(names)) and "\\" not in joined:
        return [""], np.zeros(len(names), np.int32)
    return factorise(name.replace("\\", "/").rpartition("/")[0] for name in names)


def _parts(folder: str) -> tuple[str, ...]:
    parts = re.split(r"[/\\]", unicodedata.normalize("NFC", folder).lower())
    return tuple(part for part in parts if part not in ("", ".", ".."))


def split_of_path(path: str, root: str) -> int:
    """The place in SPLITS of the innermost part below `root` that is named after one."""
    names = map(split_in_name, reversed(_parts(os.path.relpath(path, root))))
    return next((SPLITS.index(name) for name in names if name), NO_SPLIT)


class PhotoIndex:
    def __init__(self, top: Folder) -> None:
        self.top, self.root = top, top.path
        self.folders = [folder for folder in top.all_folders() if folder.photos]
        self.paths = [path for folder in self.folders for path in folder.photos]
        sizes = [len(folder.photos) for folder in self.folders]
        self.starts, self.folder_of = np.cumsum([0, *sizes]).tolist(), np.repeat(np.arange(len(sizes)), sizes)
        self.keys = list(map(name_key, self.paths))
        self.everywhere: Scope = tuple(range(len(self.folders)))
        self.lookups: dict[Scope, tuple[dict[str, int], dict[int, list[int]]]] = {}
        self.by_key = self._lookup(self.everywhere)[0]

    @cached_property
    def folder_splits(self) -> np.ndarray:
        return np.array([split_of_path(folder.path, self.root) for folder in self.folders])

    @cached_property
    def _related(self) -> tuple[dict[tuple[str, ...], list[int]], dict[tuple[str, ...], list[int]]]:
        """The folders whose whole paths start with some parts, and those whose paths end with them."""
        starting, ending = defaultdict(list), defaultdict(list)
        for number, folder in enumerate(self.folders):
            parts = _parts(os.path.abspath(folder.path))
            for cut in range(len(parts)):
                starting[parts[: cut + 1]].append(number)
                ending[parts[cut:]].append(number)
        return starting, ending

    def known(self, names: Sequence[str]) -> list[str]:
        """Those that could be a photo's."""
        return [name for name in names if name and name_key(name) in self.by_key]

    def namesakes_of(self, name: str) -> list[str]:
        by_key, namesakes = self._lookup(self.everywhere)
        return [self.paths[photo] for photo in namesakes[by_key[name_key(name)]]]

    def match(self, table_path: str, names: Column, splits: np.ndarray) -> np.ndarray:
        """[rows] places in `paths`, or MISSING or AMBIGUOUS. A row's split tells 1.jpg in train from 1.jpg in test."""
        keys = list(map(name_key, names.values))
        folders, folder_codes = _folders_in(names.values)
        scopes = self._scopes(os.path.dirname(os.path.abspath(table_path)), folders, keys)
        contexts = folder_codes[names.codes].astype(np.int64) * 8 + splits
        order, found = np.argsort(contexts, kind="stable"), np.full(len(contexts), MISSING)
        for rows in np.split(order, np.flatnonzero(np.diff(contexts[order])) + 1):
            codes = names.codes[rows].tolist()
            by_key, namesakes = self._lookup(scopes[folder_codes[codes[0]]])
            photos = np.fromiter(map(by_key.get, map(keys.__getitem__, codes), repeat(MISSING)), int)
            if namesakes:
                self._settle(photos, namesakes, [names.values[code] for code in codes], splits[rows[0]])
            found[rows] = photos
        return found

    def _scopes(self, table_folder: str, folders: list[str], keys: list[str]) -> list[Scope]:
        """For each folder that the rows name. The photos may have moved since, so the end of its path is enough."""
        starting, ending = self._related

        def scope(folder: str) -> Scope:
            if not (parts := _parts(folder)):
                beside = tuple(starting.get(_parts(table_folder), ()))
                return () if self._lookup(beside)[0].keys().isdisjoint(keys[:1000]) else beside
            endings = (
                _parts(os.path.abspath(os.path.join(table_folder, folder))),
                *(parts[i:] for i in range(len(parts))),
            )
            return next((tuple(ending[end]) for end in endings if end in ending), ())

        scopes = list(map(scope, folders))
        # Where some of the named folders are there, photos elsewhere are not those of the one that is missing.
        has_moved = not any(each for folder, each in zip(folders, scopes, strict=True) if folder)
        return [each or self.everywhere * (has_moved or not name) for name, each in zip(folders, scopes, strict=True)]

    def _lookup(self, scope: Scope) -> tuple[dict[str, int], dict[int, list[int]]]:
        """A photo for each key; and for those of them that share their key, all that have it."""
        if scope not in self.lookups:
            by_key: dict[str, int] = {}
            namesakes: dict[int, list[int]] = {}
            for number in scope:
                for photo in range(self.starts[number], self.starts[number + 1]):
                    if (first := by_key.setdefault(self.keys[photo], photo)) != photo:
                        namesakes.setdefault(first, [first]).append(photo)
            self.lookups[scope] = by_key, namesakes
        return self.lookups[scope]

    def _settle(self, photos: np.ndarray, namesakes: dict[int, list[int]], names: list[str], split: int) -> None:
        """Where several photos have a row's key, put the likeliest in `photos`."""
        winners, losers, folder_of = set[int](), set[int](), self.folder_of.tolist()
        is_in_split = ((self.folder_splits == split) & (split != NO_SPLIT)).tolist()
        is_called_images = [bool(PHOTOS_NAME.fullmatch(folder.name.lower())) for folder in self.folders]

        def rank(photo: int, name: str) -> tuple[bool, ...]:
            file, folder = self.paths[photo].rpartition(os.sep)[2], folder_of[photo]
            return is_in_split[folder], file == name, file.startswith(f"{name}."), is_called_images[folder]

        choices: dict[tuple[int, str], int] = {}
        for row in np.flatnonzero(np.isin(photos, list(namesakes))).tolist():
            first, name = int(photos[row]), names[row].rpartition("/")[2].rpartition("\\")[2]
            if (first, name) not in choices:
                (rank_1, best), (rank_2, _), *_ = sorted(((rank(p, name), p) for p in namesakes[first]), reverse=True)
                choices[first, name] = best if rank_1 > rank_2 else AMBIGUOUS
                if rank_1 > rank_2:
                    winners.add(folder_of[best])
                    losers.update(folder_of[photo] for photo in namesakes[first])
            photos[row] = choices[first, name]
        # A folder that only ever loses holds other pictures under the same names. None may stand in for a lost photo.
        photos[(photos >= 0) & np.isin(self.folder_of[photos.clip(min=0)], list(losers - winners))] = MISSING
