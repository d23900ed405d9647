"""What a user should know about their folder, and when it is too broken to go on."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from quickvit.data.scan.walk import Folder
from quickvit.messages import UserError, printable

SHOWN_FILES = 10
MANY_FILES = 20
MAX_UNREADABLE = 0.05


@dataclass
class Findings:
    remarks: list[str] = field(default_factory=list)
    left_out: list[tuple[str, str]] = field(default_factory=list)  # a path, and why
    suspect: list[tuple[str, str]] = field(default_factory=list)  # kept, but worth a look
    other_files: Counter[str] = field(default_factory=Counter)
    left_out_folders: dict[str, Folder] = field(default_factory=dict)  # what the folders in `left_out` hold
    unused_rows: list[tuple[str, str]] = field(default_factory=list)  # a place in a table, and why
    tables: list[str] = field(default_factory=list)  # files that may hold labels

    def add(self, other: "Findings") -> None:
        self.remarks += other.remarks
        self.left_out += other.left_out
        self.left_out_folders |= other.left_out_folders
        self.unused_rows += other.unused_rows

    def leave_out_folder(self, folder: Folder, reason: str) -> None:
        self.left_out.append((folder.path, reason))
        self.left_out_folders[folder.path] = folder

    def left_out_photos(self) -> Iterator[tuple[str, str]]:
        """Each photo once, with the first reason given for it or for its folder."""
        reasons: dict[str, str] = {}
        for path, reason in self.left_out:
            folder = self.left_out_folders.get(path)
            for photo in folder.all_photos() if folder else [path]:
                reasons.setdefault(photo, reason)
        return iter(reasons.items())

    def describe(self, complete: bool = False) -> list[str]:
        lines = list(self.remarks)
        if self.other_files:
            kinds = self.other_files.most_common(None if complete else SHOWN_FILES)
            lines.append(f"Not photos: {', '.join(f'{count:,} {extension}' for extension, count in kinds)}.")
        lists = {"Rows not used": self.unused_rows, "Left out": self.left_out, "Kept, but worth a look": self.suspect}
        for title, files in lists.items():
            if files:
                listed = files if complete else _condensed(files)
                shown = listed if complete else listed[:SHOWN_FILES]
                lines.append(f"{title} ({len(files):,}{'' if shown == listed else ', the first ten shown'}):")
                lines += [f"    {path}: {reason}" for path, reason in shown]
        return [printable(line) for line in lines]


def _condensed(files: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """Many files with one reason share a line, so that a thousand masks do not hide the one damaged photo."""
    by_reason: dict[str, list[str]] = {}
    for path, reason in files:
        by_reason.setdefault(reason, []).append(path)
    return [
        (name, reason)
        for reason, paths in by_reason.items()
        for name in ([f"{paths[0]} and {len(paths) - 1:,} more"] if len(paths) > MANY_FILES else paths)
    ]


def check_readable(split: str, paths: list[str], problems: dict[str, str]) -> None:
    broken = [path for path in paths if path in problems]
    if len(broken) > MAX_UNREADABLE * len(paths):
        examples = "".join(f"\n    {path}: {problems[path]}" for path in broken[:SHOWN_FILES])
        raise UserError(
            f"{len(broken)} of the {len(paths)} photos in {split} cannot be read, which is over "
            f"{MAX_UNREADABLE:.0%}. Replace or remove them:{examples}"
        )
