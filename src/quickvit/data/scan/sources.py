"""The way into a scan. It settles where the labels come from: the folders, or a table."""

import os
import re
from collections import Counter
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from quickvit.data.findings import Findings
from quickvit.data.scan.folder import one_split_of_folders, splits_of_folders
from quickvit.data.scan.groups import find_groups
from quickvit.data.scan.layout import SPLITS, Layout, Sample, ScanOptions
from quickvit.data.scan.names import clean
from quickvit.data.scan.tables.choice import candidates, choose_labels, describe, has_label_header, ungrouped_columns
from quickvit.data.scan.tables.file import Table, is_label_table, read_table
from quickvit.data.scan.tables.labels import Labels, read_labels
from quickvit.data.scan.tables.photo_index import PhotoIndex
from quickvit.data.scan.tables.rows import Rows, match_rows
from quickvit.data.scan.tables.samples import table_layout
from quickvit.data.scan.tree import photo_tree
from quickvit.data.scan.walk import Folder
from quickvit.messages import UserError, quoted

FOLDERS = "folders"  # as the `labels` setting
NOT_LABELS = re.compile(r"submission|readme|licen[cs]e", re.IGNORECASE)
STORAGE_NAME = re.compile(r"(?<![a-z])(images?|imgs?|photos|part|batch|chunk|shard|fold)(?![a-z])", re.IGNORECASE)
MAX_TABLES_IN_A_FOLDER = 20  # more are notes on single photos
MIN_AGREEMENT = 0.9


def scan_training_folder(root: str, findings: Findings, options: ScanOptions | None = None) -> Layout:
    return Scan(root, options or ScanOptions(), findings).layout()


def scan_labelled_folder(root: str, model: Layout, findings: Findings, options: ScanOptions | None = None) -> Layout:
    """The photos of one split or of one class, as `test`, labelled with a trained model's classes.

    Photos of a table's other splits are `train`, if they share a group with those.
    """
    if not os.path.isdir(root):
        raise UserError(f"there is no folder {root}. Name one that holds class folders, such as data/val, or a table.")
    layout = Scan(root, options or ScanOptions(), findings, model).layout()
    if not layout.splits:
        raise UserError(f"no photo in {root} has a label. Check the table, and --label-column.")
    name = max(layout.splits, key=SPLITS.index)
    if len(layout.splits) > 1:
        findings.remarks.append(f"The table has several splits, and only {name} is scored.")
    test, others = layout.splits.pop(name), list(chain.from_iterable(layout.splits.values()))
    kinds = [(groups, {groups.get(path) for path, _ in test} - {None}) for groups in layout.groups]
    related = [sample for sample in others if any(groups.get(sample[0]) in scored for groups, scored in kinds)]
    return replace(layout, splits={"test": test} | ({"train": related} if related else {}))


@dataclass(frozen=True)
class Scan:
    root: str
    options: ScanOptions
    findings: Findings
    model: Layout | None = None  # a trained model's classes and task

    def layout(self) -> Layout:
        options, findings = self.options, self.findings
        top = photo_tree(self.root, findings, options.exclude) if os.path.isdir(self.root) else Folder(self.root)
        is_asked_for = bool(self.named_tables or options.label_column)
        of_folders, of_table = Findings(), Findings()
        folders = None if is_asked_for and not top.is_empty else self._folders(top, of_folders)
        if isinstance(folders, Layout) and (FOLDERS in options.labels or _has_class_folders(folders)):
            try:
                rows = self._rows(top, of_table)
            except UserError as error:  # the folders do without it
                rows = None
                findings.remarks.append(f"No table is used, because {error}")
        else:
            rows = self._rows(top, of_table)

        labels = rows and self._labels(rows, folders)
        if rows and labels:
            findings.add(of_table)
            layout = table_layout(rows, labels, findings, self.model)
        elif isinstance(folders := folders or self._folders(top, of_folders), UserError):
            raise UserError(f"{folders}{self._hint()}")
        else:
            findings.add(of_folders)
            layout = _with_stated_splits(folders, rows, findings) if rows and not self.model else folders
        layout.groups = find_groups(options.group, layout, self.root, rows, labels.columns if labels else [], findings)
        return layout

    @property
    def named_tables(self) -> list[str]:
        return [name for name in self.options.labels if name != FOLDERS]

    def _folders(self, top: Folder, findings: Findings) -> Layout | UserError:
        try:
            if not self.model:
                return splits_of_folders(top, findings, self.options.exclude)
            samples = one_split_of_folders(top, self.model.classes, findings)
        except UserError as error:
            return error
        if self.model.is_multi_label:
            samples = [(path, (label,)) for path, label in samples]
        return replace(self.model, splits={"test": samples})

    def _hint(self) -> str:
        if not (files := self.findings.tables) or FOLDERS in self.options.labels:
            return ""
        likeliest = min(files, key=lambda path: (path.lower().endswith(".txt"), len(path)))
        return f"\nIf the labels are in a table such as {likeliest}, save it as a CSV and name it with --labels."

    def _rows(self, top: Folder, findings: Findings) -> Rows | None:
        options = self.options
        paths = list(map(self._find, self.named_tables)) or self._possible_tables()
        if not top.is_empty and paths:
            index = PhotoIndex(top)
            tables = [read_table(path, index) for path in paths if self.named_tables or is_label_table(path, index)]
            if tables := tables if self.named_tables else _likeliest(tables, options):
                return match_rows(tables, index, [*options.label_column, options.group or ""], findings)
        if options.label_column and not top.is_empty:
            raise UserError(
                f"no table in {self.root} names its photos, so --label-column has none. Name it with --labels."
            )
        return None

    def _find(self, name: str) -> str:
        if not (found := [path for path in (name, os.path.join(self.root, name)) if os.path.isfile(path)]):
            raise UserError(f"there is no table {name}, here or in {self.root}. Check --labels.")
        return found[0]

    def _possible_tables(self) -> list[str]:
        crowds = Counter((os.path.dirname(path), path[-3:]) for path in self.findings.tables)
        return [
            path
            for path in self.findings.tables
            if crowds[os.path.dirname(path), path[-3:]] <= MAX_TABLES_IN_A_FOLDER
            and path.lower().endswith((".csv", ".tsv", ".txt"))
            and not NOT_LABELS.search(os.path.basename(path))
        ]

    def _labels(self, rows: Rows, folders: Layout | UserError | None) -> Labels | None:
        """None if the folders have them."""
        options = self.options
        if FOLDERS in options.labels:
            return None
        if options.label_column:
            return read_labels([column for name in options.label_column for column in rows.named(name)])
        readings = candidates(rows, options.group)
        is_for_labels = self.named_tables and ungrouped_columns(rows, options.group)
        if not (readings or is_for_labels) and isinstance(folders or self._folders(rows.index.top, Findings()), Layout):
            return None
        if isinstance(folders, Layout) and self._folders_suffice(folders, rows, readings):
            return None
        return choose_labels(rows, readings, self.model.classes if self.model else [])

    def _folders_suffice(self, folders: Layout, rows: Rows, readings: list[Labels]) -> bool:
        label_of = dict(sample for samples in folders.splits.values() for sample in samples)
        labels = [label_of.get(rows.index.paths[photo]) for photo in rows.photos.tolist()]
        for reading in readings:
            if (odd := _disagreements(labels, reading.codes.tolist())) is not None:
                paths = [rows.index.paths[photo] for photo in rows.photos[odd].tolist()]
                self.findings.suspect += [
                    (path, f"its folder and {rows.title} disagree on its class") for path in paths
                ]
                return True
        if not _has_class_folders(folders):
            return False
        stated = [each for each in readings if has_label_header(each) or each.is_from_flags]
        stated = stated if rows.tables[0].has_header else readings
        if stated and 2 * len(rows.photos) > len(label_of):
            raise UserError(
                f"the folders of {self.root} give the classes {', '.join(folders.classes[:5])}, but {rows.title} has "
                f"other labels. Pass --labels {FOLDERS}, or one of these:{describe(stated)}"
            )
        table = quoted(rows.tables[0].path)
        self.findings.remarks.append(
            f"The classes are the folders. To take them from the table, pass --labels {table}."
        )
        return True


def _has_class_folders(layout: Layout) -> bool:
    """Not file names, and not folders such as images_part_1. A table outranks those."""
    path, label = next(iter(layout.splits.values()))[0]
    name = layout.classes[label[0] if layout.is_multi_label else label]
    is_folder = name.casefold() in clean(os.path.dirname(os.path.abspath(path))).casefold().split(os.sep)
    return is_folder and sum(bool(STORAGE_NAME.search(each)) for each in layout.classes) < len(layout.classes) / 4


def _likeliest(tables: list[Table], options: ScanOptions) -> list[Table]:
    """Not the answers that infer.py wrote. Where the user names a column, only the tables that have it."""
    tables = [each for each in tables if [column.name for column in each.columns[:2]] != ["label", "probability"]]
    wanted = set(options.label_column)
    return [each for each in tables if wanted & {column.name for column in each.columns}] or tables


def _disagreements(by_folder: list[object], by_table: list[int]) -> np.ndarray | None:
    """The few rows that differ, if the two sort the photos into the same classes, under whatever names. Else None."""
    pairs = Counter(pair for pair in zip(by_folder, by_table, strict=True) if pair[0] is not None)
    partners: dict[object, int] = {}
    taken = set()
    for (folder, code), _ in pairs.most_common():
        if folder not in partners and code not in taken:
            partners[folder] = code
            taken.add(code)
    if not pairs or sum(pairs[pair] for pair in partners.items()) < MIN_AGREEMENT * pairs.total():
        return None
    return np.flatnonzero([a is not None and partners.get(a) != b for a, b in zip(by_folder, by_table, strict=True)])


def _with_stated_splits(layout: Layout, rows: Rows, findings: Findings) -> Layout:
    """Class folders that are not split take their split from the table."""
    stated = rows.splits()
    if len(layout.splits) > 1 or not (stated == 0).any() or not stated.any():
        return layout
    split_of = {rows.index.paths[photo]: split for photo, split in zip(rows.photos, stated.tolist(), strict=True)}
    splits: dict[str, list[Sample]] = {name: [] for name in SPLITS}
    for sample in layout.splits["train"]:
        if (split := split_of.get(sample[0], 0)) < len(SPLITS):
            splits[SPLITS[split]].append(sample)
        else:
            findings.left_out.append((sample[0], "its row's split is not train, val or test"))
    if len(splits["train"]) < len(layout.splits["train"]):
        findings.remarks.append(f"The classes are the folders, and the splits are from {rows.title}.")
    return replace(layout, splits={name: samples for name, samples in splits.items() if samples})
