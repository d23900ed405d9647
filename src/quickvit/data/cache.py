"""Decodes each photo once, and keeps its pixels in a memory-mapped file of bounded size.

An entry is one split of one data folder in one view. Its `pixels` file only ever grows, so other runs can go on reading
it, and its index is replaced atomically after the pixels are on disk, so a crash loses only the newest rows.
"""

import hashlib
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from quickvit.data.facts import FACTS, describe
from quickvit.data.image import UnreadableImage
from quickvit.data.parallel import core_count, ordered_map
from quickvit.data.preprocess import View
from quickvit.files import atomic_write
from quickvit.messages import notice, progress_bar
from quickvit.settings import DataSettings

VERSION = 4  # raise it when decoding or matching changes, so that old entries are not used
ENTRY_NAME = re.compile(r"shelf-[0-9a-f]{16}")
SYNC_BYTES = 2**26
DISK_RESERVE = 2 * 10**9  # bytes left free for checkpoints


@dataclass(frozen=True)
class Photos:
    """Readable photos, what is known about each, and their pixels unless they stream."""

    paths: list[str]
    facts: np.ndarray
    view: View
    mapped: np.ndarray | None  # uint8 [rows, side, side, 3]
    workers: int

    def __len__(self) -> int:
        return len(self.paths)

    def subset(self, indices: np.ndarray) -> "Photos":
        return replace(self, paths=[self.paths[index] for index in indices], facts=self.facts[indices])

    def read(self, batches: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """uint8 [B, side, side, 3] for each batch of indices, prepared ahead."""
        if (mapped := self.mapped) is not None:
            return ordered_map(lambda batch: mapped[self.facts["row"][batch]], batches, workers=1)
        jobs = ([self.paths[index] for index in batch] for batch in batches)
        return ordered_map(partial(_decode_batch, self.view), jobs, self.workers, processes=True)


def _decode_batch(view: View, paths: list[str]) -> np.ndarray:
    return np.stack([view.pixels(path) for path in paths])


def _inspect(view: View, pixels_file: Path | None, job: tuple[int, list[str]]) -> tuple[np.ndarray, dict[str, str]]:
    """Decode photos into the rows from `first_row` on. Returns their facts, and what is wrong with unreadable ones."""
    first_row, paths = job
    facts, problems = np.zeros(len(paths), FACTS), {}
    for index, path in enumerate(paths):
        try:
            photo = view.decode(path)
        except UnreadableImage as error:
            problems[path] = error.reason
            continue
        kept, row = view.cut(photo.image), first_row + index
        is_stored = pixels_file and _write_row(pixels_file, row, kept.tobytes())
        facts[index] = describe(path, photo, kept if view.whole_frame else None, row if is_stored else -1)
    return facts, problems


def _write_row(pixels_file: Path, row: int, pixels: bytes) -> bool:
    """Written, not mapped: a full disk would kill a process that writes through a mapping."""
    try:
        with pixels_file.open("r+b") as file:
            file.seek(row * len(pixels))
            file.write(pixels)
    except OSError:
        return False
    return True


def _sync(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def digest(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest())


def _file_key(path: str) -> int:
    try:
        stat = os.stat(path)
    except OSError:
        return 0  # decoding will say what is wrong
    return digest(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


def cache_folder(settings: DataSettings) -> Path:
    return Path(settings.cache_dir or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "quickvit"))


class Cache:
    def __init__(self, settings: DataSettings) -> None:
        self.folder = cache_folder(settings)
        self.limit = settings.cache_gb * 10**9
        self.workers = settings.workers or core_count()
        self.data_dir = os.path.abspath(settings.data_dir)
        self.in_use: dict[str, Path] = {}

    def photos(self, split: str, paths: list[str], view: View) -> tuple[Photos, dict[str, str]]:
        """The readable photos, in order, and the reason for each of the others."""
        keys = np.fromiter(map(_file_key, paths), np.uint64, len(paths))
        with self._locked():
            entry = self._entry(split, view)
            row_bytes = 3 * view.side**2
            facts, unused = _look_up(entry, keys, row_bytes)
            new_bytes = int((facts["row"] < 0).sum()) * (row_bytes + FACTS.itemsize)
            keep_pixels = not new_bytes or self._make_room(new_bytes)
            todo = np.flatnonzero(facts["row"] < 0 if keep_pixels else facts["size"][:, 0] == 0)
            problems = self._decode(entry if keep_pixels else None, paths, view, facts, todo)
            readable = np.flatnonzero(facts["size"][:, 0] > 0)
            facts["key"] = keys
            facts = facts if len(readable) == len(facts) else facts[readable]
            if len(todo) > len(problems):
                self._save(entry / "index.npy", np.concatenate([facts, unused]) if len(unused) else facts)
            mapped = None
            if len(facts) and (facts["row"] >= 0).all():
                shape = (facts["row"].max() + 1, view.side, view.side, 3)
                mapped = np.asarray(np.memmap(entry / "pixels", np.uint8, "r", shape=shape))
        return Photos([paths[index] for index in readable], facts, view, mapped, self.workers), problems

    @contextmanager
    def verdicts(self) -> Iterator[dict[int, bool]]:
        """Which pairs of files have been compared, and whether they were copies. What is added is kept."""
        with self._locked():
            path, verdicts = self._entry("verdicts") / "verdicts.npy", {}
            with suppress(OSError, ValueError, EOFError):
                verdicts = {key: bool(verdict) for key, verdict in np.load(path).tolist()}
            known = len(verdicts)
            yield verdicts
            if len(verdicts) > known:
                self._save(path, np.array(list(verdicts.items()), np.uint64))

    def remembered(self, name: str, inputs: np.ndarray, compute: Callable[[], np.ndarray]) -> np.ndarray:
        """What `compute` gave for these inputs, if an earlier run has called it."""
        with self._locked():
            path = self._entry(name, hashlib.blake2b(inputs.tobytes()).digest()) / "result.npy"
            with suppress(OSError, ValueError, EOFError):
                return np.load(path)
            self._save(path, result := compute())
            return result

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """One process a machine builds; the others wait, then find the work done."""
        with ExitStack() as stack:
            with suppress(OSError):  # a cache that cannot be written only means streaming
                self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)  # it holds copies of private photos
                lock = FileLock(self.folder / "lock")
                try:
                    stack.enter_context(lock.acquire(timeout=5))
                except Timeout:
                    notice(f"Waiting for another process that is filling {self.folder}.")
                    stack.enter_context(lock)
            yield

    def _entry(self, name: str, variant: object = None) -> Path:
        entry = self.in_use[name] = self.folder / f"shelf-{digest(VERSION, self.data_dir, name, variant):016x}"
        with suppress(OSError):
            os.utime(entry)  # the longest unused entry is the first to go
        return entry

    def _make_room(self, needed: int) -> bool:
        try:
            entries = [path for path in self.folder.iterdir() if ENTRY_NAME.fullmatch(path.name)]
            sizes = {entry: sum(file.stat().st_size for file in entry.iterdir()) for entry in entries}
            room = min(self.limit - sum(sizes.values()), shutil.disk_usage(self.folder).free - DISK_RESERVE)
            spare = sorted(set(entries) - set(self.in_use.values()), key=os.path.getmtime)
            if needed > room + sum(sizes[entry] for entry in spare):
                return False
            while needed > room:
                room += sizes[spare[0]]
                shutil.rmtree(spare.pop(0))
        except OSError:
            return False
        return True

    def _save(self, path: Path, array: np.ndarray) -> None:
        if self._make_room(array.nbytes):
            with suppress(OSError), atomic_write(path) as file:
                np.save(file, array)

    def _decode(
        self, entry: Path | None, paths: list[str], view: View, facts: np.ndarray, todo: np.ndarray
    ) -> dict[str, str]:
        """Fill in `facts` at `todo`, and add those photos' pixels to the entry for as long as the disk takes them."""
        problems: dict[str, str] = {}
        if not len(todo):
            return problems
        pixels_file, first_row = entry and entry / "pixels", 0
        if pixels_file:
            with suppress(OSError):
                pixels_file.parent.mkdir(exist_ok=True)
                pixels_file.touch()
                first_row = pixels_file.stat().st_size // (3 * view.side**2)
        size = max(1, min(len(todo) // (8 * self.workers), 64))
        starts = range(0, len(todo), size)
        jobs = ((first_row + start, [paths[index] for index in todo[start : start + size]]) for start in starts)
        results = ordered_map(partial(_inspect, view, pixels_file), jobs, self.workers, processes=len(todo) > 64)
        with progress_bar("decoding", len(todo)) as bar, ThreadPoolExecutor(1) as disk:
            synced = 0
            for start, (found, unreadable) in zip(starts, results, strict=True):
                facts[todo[start : start + size]] = found
                problems |= unreadable
                bar.update(len(found))
                if entry and (found["row"] < 0).any():
                    shutil.rmtree(entry, ignore_errors=True)  # the disk is full: give the space back at once
                elif pixels_file and (start - synced) * 3 * view.side**2 > SYNC_BYTES:
                    disk.submit(_sync, pixels_file)  # as we go, or the last one would take seconds
                    synced = start
        if pixels_file:
            try:
                _sync(pixels_file)
            except OSError:
                facts["row"] = -1
        return problems


def _look_up(entry: Path, keys: np.ndarray, row_bytes: int) -> tuple[np.ndarray, np.ndarray]:
    """What the entry knows about each key, and its records for other keys."""
    known, rows = np.zeros(0, FACTS), 0
    with suppress(OSError, ValueError, EOFError):
        known = np.load(entry / "index.npy")
    with suppress(OSError):
        rows = (entry / "pixels").stat().st_size // row_bytes
    is_wanted = np.isin(known["key"], keys)
    if known["row"].max(initial=-1) >= rows or max(rows, len(known)) > 2 * is_wanted.sum():
        shutil.rmtree(entry, ignore_errors=True)  # damaged, or mostly photos that have changed or gone
        known, is_wanted = known[:0], is_wanted[:0]
    if np.array_equal(known["key"], keys):  # nothing has changed, so there is no need for a copy
        return known, known[:0]
    facts = np.zeros(len(keys), FACTS)
    facts["row"] = -1
    if len(known):
        order = np.argsort(known["key"])
        nearest = order[np.searchsorted(known["key"], keys, sorter=order).clip(max=len(known) - 1)]
        found = known["key"][nearest] == keys
        facts[found] = known[nearest[found]]
    return facts, known[~is_wanted]
