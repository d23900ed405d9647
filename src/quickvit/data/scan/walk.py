"""The one folder scan: which files below a folder are photos."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from quickvit.data.formats import open_image
from quickvit.messages import UserError

PHOTO_EXTENSIONS = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".gif", ".bmp", ".tif", ".tiff"),
    *(".webp", ".avif", ".heic", ".heif", ".ppm", ".pgm", ".pbm", ".jp2"),
}
SIDECAR_EXTENSIONS = {".txt", ".md", ".csv", ".json", ".xml", ".xmp", ".mat", ".npy", ".yaml", ".html"}
TABLE_EXTENSIONS = {".csv", ".tsv", ".txt", ".xlsx", ".xls", ".ods", ".jsonl"}  # the last four are only pointed out
RAW_EXTENSIONS = {".arw", ".cr2", ".dng", ".nef", ".nrw", ".orf", ".pef", ".srw"}  # would pass for TIFF, as a preview
NEVER_OPENED = SIDECAR_EXTENSIONS | RAW_EXTENSIONS
OWN_PICTURE = re.compile(
    r"\.(attention|patches)(-\d+)?(\.waiting\d?)?\.png$"
)  # what infer.py --attention and --patches write
SYSTEM_NAMES = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "lost+found"}


@dataclass
class Folder:
    """A folder's photos, and those of its subfolders that hold any."""

    path: str
    photos: list[str] = field(default_factory=list)
    subfolders: list["Folder"] = field(default_factory=list)
    empty_subfolders: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @property
    def is_empty(self) -> bool:
        return not (self.photos or self.subfolders)

    def all_folders(self) -> Iterator["Folder"]:
        yield self
        for subfolder in self.subfolders:
            yield from subfolder.all_folders()

    def all_photos(self) -> Iterator[str]:
        yield from self.photos
        for subfolder in self.subfolders:
            yield from subfolder.all_photos()


def walk(
    path: str,
    other_files: Counter[str],
    tables: list[str],
    is_excluded: Callable[[str], bool] = lambda _: False,
    ancestors: tuple[str, ...] = (),
) -> Folder:
    """List a folder in name order, following links, and count by extension the files that are not photos.

    Those that may be label tables are added to `tables`.
    """
    folder = Folder(path)
    real_path = os.path.realpath(path)
    if any((ancestor + os.sep).startswith(real_path.rstrip(os.sep) + os.sep) for ancestor in ancestors):
        return folder  # a link back up the tree
    try:
        names, not_files = _list(path)
    except OSError as error:
        raise UserError(f"cannot list {error.filename}: {error.strerror}. Check its permissions and links.") from error
    prefix = os.path.join(path, "")
    for name in names:
        if name.startswith(".") or name.lower() in SYSTEM_NAMES:
            continue
        child = prefix + name
        if name in not_files and os.path.isdir(child):
            try:
                subfolder = walk(child, other_files, tables, is_excluded, (*ancestors, real_path))
            except UserError:
                if not is_excluded(child):  # an excluded folder need not be readable
                    raise
                subfolder = Folder(child)
            if subfolder.is_empty:
                folder.empty_subfolders.append(child)
            else:
                folder.subfolders.append(subfolder)
        elif name not in not_files or not os.path.exists(child):  # a broken link is reported; a pipe would hang a read
            extension = name[name.rfind(".") :].lower() if "." in name else ""
            if extension == ".png" and OWN_PICTURE.search(name):
                other_files["pictures from infer.py"] += 1
            elif extension in PHOTO_EXTENSIONS or (extension not in NEVER_OPENED and _has_image_header(child)):
                folder.photos.append(child)
            else:
                other_files[extension or "no extension"] += 1
                tables += [child] * (extension in TABLE_EXTENSIONS)
    return folder


def _list(path: str) -> tuple[list[str], set[str]]:
    """The names in order, and those of them that are not plain files."""
    names, not_files = [], set()
    for entry in os.scandir(path):
        names.append(entry.name)
        if not entry.is_file():
            not_files.add(entry.name)
    return sorted(names), not_files


def _has_image_header(path: str) -> bool:
    try:
        open_image(path).close()
    except Exception:
        return False
    return True
