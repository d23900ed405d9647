"""The rows of all the tables that have found their photos, each with its split."""

import os
import re
from dataclasses import dataclass
from itertools import chain, combinations

import numpy as np

from quickvit.data.findings import Findings
from quickvit.data.scan.folder import SPLIT_NAME
from quickvit.data.scan.layout import SPLITS
from quickvit.data.scan.tables.column import Column, plain_header
from quickvit.data.scan.tables.file import Table
from quickvit.data.scan.tables.labels import is_flag, is_yes
from quickvit.data.scan.tables.photo_index import AMBIGUOUS, MISSING, NO_SPLIT, PhotoIndex, split_of_path
from quickvit.messages import UserError, suggestion

TRAIN, VAL, TEST = range(3)
OTHER_SPLIT = 3  # a word that we do not know
SPLIT_HEADER = re.compile(r"(data(set)?)?(split|partition)")
POSSIBLE_SPLIT_HEADER = re.compile(r"(data|sub)?set|usage|phase")
SPLIT_SWITCH = re.compile(r"is(?:(?P<train>train(ing)?(image)?)|(?P<val>valid|val|validation)|(?P<test>test))")
MIN_SPLIT_WORDS = 0.9  # of the cells, for a column with any other header
MAX_AMBIGUOUS = MAX_SHARED = 0.05


@dataclass(frozen=True)
class Rows:
    tables: list[Table]
    index: PhotoIndex
    photos: np.ndarray  # [rows] places in index.paths
    sources: np.ndarray  # [rows] places in `tables`
    stated_splits: np.ndarray  # [rows] by a column, or by a table's own name
    columns: list[Column]
    split_column: str | None

    @property
    def title(self) -> str:
        paths = [table.path for table in self.tables]
        return ", ".join(paths[:3]) + f" and {len(paths) - 3:,} more" * (len(paths) > 3)

    def find(self, name: str) -> Column | None:
        """By its header, or its number."""
        exact = (column for column in self.columns if column.name == name)
        alike = (column for column in self.columns if plain_header(column.name) == plain_header(name))
        return next(chain(exact, alike, (column for column in self.columns if str(column.number) == name)), None)

    def named(self, name: str) -> list[Column]:
        """One column, or all from one to another, as in Action..Western."""
        if column := self.find(name):
            return [column]
        headers = [column.name for column in self.columns]
        first, last = map(self.find, name.partition("..")[::2])
        if ".." in name and first and last and headers.index(first.name) < headers.index(last.name):
            return self.columns[headers.index(first.name) : headers.index(last.name) + 1]
        raise UserError(
            f"{self.title} has no column {name}.{suggestion(name, headers)} Beside the photos' names, it has: "
            f"{', '.join(headers[:50])}."
        )

    def splits(self) -> np.ndarray:
        """[rows]: as stated; or else by the photo's folder, if there is one for training; or else train."""
        by_folder = self.index.folder_splits[self.index.folder_of[self.photos]]
        has_split_folders = TRAIN in by_folder or TRAIN in self.stated_splits
        by_folder = np.where((by_folder != NO_SPLIT) & has_split_folders, by_folder, TRAIN)
        is_stated = self.stated_splits > (NO_SPLIT if self.split_column else TRAIN)  # a train.csv may list all there is
        return np.where(is_stated, self.stated_splits, by_folder)


def match_rows(tables: list[Table], index: PhotoIndex, spared: list[str], findings: Findings) -> Rows:
    """`spared` are the columns that the user gave another meaning."""
    photos, splits, columns, split_column = [], [], [], None
    for table in tables:
        used, stated = _stated_splits(table, index.root, set(map(plain_header, spared)))
        split_column = " and ".join(column.name for column in used) or split_column
        found = index.match(table.path, table.names, stated)
        _list_unmatched(table, found, index, findings)
        kept = np.flatnonzero(found >= 0)
        photos.append(found[kept])
        splits.append(stated[kept])
        taken = {column.number for column in used}
        columns.append(_by_header([each.take(kept) for each in table.columns if each.number not in taken]))
    _check_disjoint(tables, photos)
    headers = dict.fromkeys(header for own in columns for header in own)
    stacked = [
        Column.stack([own.get(header, len(part)) for own, part in zip(columns, photos, strict=True)])
        for header in headers
    ]
    sources = np.repeat(np.arange(len(tables)), list(map(len, photos)))
    return Rows(tables, index, np.concatenate(photos), sources, np.concatenate(splits), stacked, split_column)


def _by_header(columns: list[Column]) -> dict[str, Column]:
    """Tables may spell a header differently. Within one, headers such as `a` and `A` are two."""
    by_header: dict[str, Column] = {}
    for column in columns:
        header = plain_header(column.name)
        by_header[f"{header} {column.number}" if header in by_header else header] = column
    return by_header


def _split_in_cell(cell: str) -> int:
    match = SPLIT_NAME.fullmatch(cell)
    return SPLITS.index(str(match.lastgroup)) if match else OTHER_SPLIT


def _switched_splits(table: Table, spared: set[str]) -> tuple[list[Column], np.ndarray]:
    """By yes-or-no columns such as is_valid and is_test. A photo that several claim takes the last split."""
    switches = {
        SPLITS.index(str(match.lastgroup)): column
        for column in table.columns
        if (match := SPLIT_SWITCH.fullmatch(header := plain_header(column.name))) and header not in spared
        if is_flag(column)
    }
    splits = np.full(len(table.names.codes), TEST if TRAIN in switches else TRAIN)
    for split in sorted(switches):
        splits[switches[split].map(is_yes)] = split
    return list(switches.values()), splits


def _stated_splits(table: Table, root: str, spared: set[str]) -> tuple[list[Column], np.ndarray]:
    is_row = table.names.map(bool)
    switches, splits = _switched_splits(table, spared)
    if switches and len(table.columns) > 1:  # alone, is_valid is the label
        return switches, splits
    for column in table.columns:
        if len(column.values) > 20 or plain_header(column.name) in spared:
            continue
        words = {value.lower() for value in column.values}
        splits = column.map(_split_in_cell)
        known = splits[is_row & (splits != OTHER_SPLIT)]
        if len(known) and column.is_called(SPLIT_HEADER):
            return [column], splits
        is_likely = column.is_called(POSSIBLE_SPLIT_HEADER) or len(known) >= MIN_SPLIT_WORDS * is_row.sum()
        if TRAIN in known and is_likely and len(table.columns) > 1:
            return [column], splits
        if column.is_called(SPLIT_HEADER) and len(words) > 2:
            raise UserError(
                f"column {column.name} of {table.path} holds {column.values[1]}. Write train, val or test there, or "
                "remove the column."
            )
    is_inside = not os.path.relpath(table.path, root).startswith("..")
    by_name = split_of_path(table.path, root if is_inside else os.path.dirname(table.path) or ".")
    return [], np.full(len(is_row), by_name)


def _list_unmatched(table: Table, found: np.ndarray, index: PhotoIndex, findings: Findings) -> None:
    ambiguous = np.flatnonzero(found == AMBIGUOUS)
    if len(ambiguous) > MAX_AMBIGUOUS * len(found):
        first, second, *_ = index.namesakes_of(table.names.cell(ambiguous[0]))
        raise UserError(
            f"{table.place(ambiguous[0])} could mean {first} or {second}, and {len(ambiguous) - 1:,} more rows are as "
            "unclear. Leave the wrong photos out with --exclude, or write whole paths in the table."
        )
    if not (found >= 0).any():
        raise UserError(f"no row of {table.path} names a photo in {index.root}. Check --data-dir, and its folders.")
    is_blank = ~np.any([column.map(bool) for column in (table.names, *table.columns[:3])], axis=0)
    findings.unused_rows += [(table.place(row), "several photos have that name") for row in ambiguous.tolist()]
    missing = np.flatnonzero((found == MISSING) & ~is_blank)
    findings.unused_rows += [(table.place(row), "there is no such photo") for row in missing.tolist()]


def _check_disjoint(tables: list[Table], photos: list[np.ndarray]) -> None:
    """Tables that share out the photos are read as one. Tables that list the same photos are rivals."""
    distinct = [np.flatnonzero(np.bincount(part)) for part in photos]  # several times as fast as np.unique
    if (np.bincount(np.concatenate(distinct)) > 1).sum() <= MAX_SHARED * min(map(len, distinct)):
        return
    for first, second in combinations(range(len(tables)), 2):
        shared = len(np.intersect1d(distinct[first], distinct[second], assume_unique=True))
        if 2 * shared > min(len(distinct[first]), len(distinct[second])):
            lines = (f"\n    {each.path}: {', '.join(c.name for c in each.columns[:12])}" for each in tables[:10])
            raise UserError(
                "several tables list the same photos. Name the one to read with --labels, and its column of labels "
                f"with --label-column:{''.join(lines)}"
            )
