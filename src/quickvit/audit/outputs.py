"""audit.csv, which lists every photo, and audit.html, which shows the ones to look at."""

import hashlib
from dataclasses import dataclass
from functools import cache
from itertools import count
from pathlib import Path

import numpy as np
from PIL import Image

from quickvit.analysis.pages import THUMBNAIL_SIDE, render, thumbnail_url
from quickvit.audit.out_of_fold import Verdicts
from quickvit.data.cache import Photos
from quickvit.data.labels import NO_LABEL, label_text
from quickvit.data.leaks import Found
from quickvit.data.split_table import path_text
from quickvit.files import write_csv, write_text
from quickvit.messages import notice

SHOWN_DOUBTS, SHOWN_ODDITIES, SHOWN_FAMILIES, SHOWN_RELATIVES = 100, 24, 20, 6


@dataclass(frozen=True)
class Audit:
    """A photo is an index into `found`, which runs through the splits in order."""

    classes: list[str]
    splits: dict[str, Photos]
    found: Found
    verdicts: Verdicts
    order: np.ndarray  # the likeliest wrong label first
    neighbours: np.ndarray  # [SHOWN_DOUBTS, a few], of the first in that order
    oddities: dict[str, np.ndarray]
    mixed: list[np.ndarray]  # families that span classes

    @property
    def disputed(self) -> np.ndarray:
        labels = self.found.labels
        return np.flatnonzero((self.verdicts.suggested != labels).reshape(len(labels), -1).any(axis=1))

    def describe(self, photo: int) -> dict[str, str]:
        return {
            "path": path_text(self.found.paths[photo]),
            "label": label_text(self.found.labels[photo], self.classes) or NO_LABEL,
            "suggested": label_text(self.verdicts.suggested[photo], self.classes) or NO_LABEL,
            "score": f"{-np.expm1(-self.verdicts.doubt[photo]):.6f}",
        }

    def picture(self, photo: int) -> str:
        """From the cache, in the photo's own shape. Decoding large photos again would take longer than the audit."""
        for photos in self.splits.values():
            if photo < len(photos):
                break
            photo -= len(photos)
        pixels = (
            photos.view.pixels(photos.paths[photo])
            if photos.mapped is None
            else photos.mapped[photos.facts["row"][photo]]
        )
        size = photos.facts["size"][photo]
        width, height = np.ceil(size * THUMBNAIL_SIDE / size.max()).astype(int).tolist()
        return thumbnail_url(Image.fromarray(pixels).resize((width, height)))


def write_audit(audit: Audit, folder: Path, backbone: str, data_dir: str) -> tuple[Path, Path]:
    """The table is written under another name if the user has edited the last one."""
    names = (folder / f"audit{f'-{number}' * (number > 1)}.csv" for number in count(1))
    table = next(path for path in names if not path.exists() or _is_as_written(path))
    if table.name != "audit.csv":
        notice(f"{folder / 'audit.csv'} has been edited, so it stays as it is.")
    _write_table(audit, table)
    page = render(
        Path(__file__).with_name("audit.html"),
        audit=audit,
        picture=cache(audit.picture),
        shown={"oddities": SHOWN_ODDITIES, "families": SHOWN_FAMILIES, "relatives": SHOWN_RELATIVES},
        table=table.name,
        digest=_digest(table),
        backbone=backbone,
        data_dir=data_dir,
    )
    write_text(table.with_suffix(".html"), page)
    return table, table.with_suffix(".html")


def _digest(table: Path) -> str:
    return hashlib.sha256(table.read_bytes()).hexdigest()


def _is_as_written(table: Path) -> bool:
    page = table.with_suffix(".html")
    return page.is_file() and _digest(table).encode() in page.read_bytes()


def _write_table(audit: Audit, path: Path) -> None:
    """It keeps the user's own splits and groups, so that training from a corrected copy keeps them too."""
    found = audit.found
    notes = {photo: kind for kind, photos in audit.oddities.items() for photo in photos.tolist()}
    for family in audit.mixed:
        for photo, other in zip(family.tolist(), np.roll(family, 1).tolist(), strict=True):
            notes[photo] = "; ".join(filter(None, [notes.get(photo), f"twin of {found.paths[other]}"]))
    columns = {"split": [name for name, photos in audit.splits.items() for _ in range(len(photos))]}
    columns |= {"group_id": found.family_names()} if found.named_groups else {}
    with write_csv(path, ["path", "label", "suggested", "score", "notes", *columns]) as write:
        for photo in audit.order.tolist():
            write([*audit.describe(photo).values(), notes.get(photo, ""), *(each[photo] for each in columns.values())])
