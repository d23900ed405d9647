"""What a user should know about their folder, and when it is too broken to go on."""

from collections import Counter
from dataclasses import dataclass, field

from quickvit.messages import UserError, printable

SHOWN_FILES = 10
MAX_UNREADABLE = 0.05


@dataclass
class Findings:
    remarks: list[str] = field(default_factory=list)
    left_out: list[tuple[str, str]] = field(default_factory=list)  # a path, and why
    suspect: list[tuple[str, str]] = field(default_factory=list)  # kept, but worth a look
    other_files: Counter[str] = field(default_factory=Counter)

    def describe(self, complete: bool = False) -> list[str]:
        lines = list(self.remarks)
        if self.other_files:
            kinds = self.other_files.most_common(None if complete else SHOWN_FILES)
            lines.append(f"Not photos: {', '.join(f'{count:,} {extension}' for extension, count in kinds)}.")
        for title, files in (("Left out", self.left_out), ("Kept, but worth a look", self.suspect)):
            if files:
                shown = files if complete else files[:SHOWN_FILES]
                lines.append(f"{title} ({len(files):,}{'' if len(shown) == len(files) else ', the first ten shown'}):")
                lines += [f"    {path}: {reason}" for path, reason in shown]
        return [printable(line) for line in lines]


def check_readable(split: str, paths: list[str], problems: dict[str, str]) -> None:
    broken = [path for path in paths if path in problems]
    if len(broken) > MAX_UNREADABLE * len(paths):
        examples = "".join(f"\n    {path}: {problems[path]}" for path in broken[:SHOWN_FILES])
        raise UserError(
            f"{len(broken)} of the {len(paths)} photos in {split} cannot be read, which is over "
            f"{MAX_UNREADABLE:.0%}. Replace or remove them:{examples}"
        )
