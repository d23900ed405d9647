"""An exported or accelerated model knows which best.pth it was made from, so it can tell when it is out of date."""

import hashlib
import zipfile
from pathlib import Path

from quickvit.files import newest
from quickvit.messages import notice

BEST = "best.pth"


def stamp(weights: Path) -> str | None:
    """From the checksums that a best.pth lists for its parts, which takes neither torch nor reading the weights."""
    if weights.name != BEST:
        return None
    try:
        with zipfile.ZipFile(newest(weights)) as archive:
            return hashlib.sha256(repr([part.CRC for part in archive.infolist()]).encode()).hexdigest()[:16]
    except (OSError, zipfile.BadZipFile):
        return None


def warn_if_outdated(path: Path, made_from: str | None) -> None:
    if made_from and stamp(best := path.with_name(BEST)) not in (None, made_from):
        notice(f"{path} is older than {best}: it was made from other weights. Make it again to get the new ones.")


def made_files(folder: Path) -> list[Path]:
    return sorted([*folder.glob("*.onnx"), *folder.glob("fast.pth"), *folder.glob("threshold.pth")])
