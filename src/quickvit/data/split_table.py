"""split.csv: a row for each photo, with where it went and why."""

from pathlib import Path

from quickvit.data.dataset import Datasets
from quickvit.data.labels import label_text
from quickvit.files import write_csv


def write_split(data: Datasets, path: Path) -> None:
    found = data.found
    labels = {photo: label_text(label, data.classes) for photo, label in zip(found.paths, found.labels, strict=True)}
    groups = dict(zip(found.paths, found.family_names(), strict=True))
    # Excel needs a byte-order mark for other letters. Without any, a script is spared it.
    encoding = "utf-8" if all(map(str.isascii, [*found.paths, *data.classes, *groups.values()])) else "utf-8-sig"
    with write_csv(path, ["path", "split", "label", "group", "reason"], encoding) as write:
        for name, split in data.splits.items():
            reason = "held out from the training photos" if name == "val" and data.is_own_split else ""
            for photo in sorted(split.photos.paths):
                write([path_text(photo), name, labels[photo], groups[photo], reason])
        for photo, reason in data.findings.left_out_photos():
            write([path_text(photo), "left out", labels.get(photo, ""), groups.get(photo, ""), reason])


def path_text(path: str) -> str:
    """A spreadsheet would run a path that starts with = or -, and an apostrophe in front would not open."""
    return path if path[0].isalnum() or path[0] in "./\\" else f"./{path}"
