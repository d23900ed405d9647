"""Finds the photos and folders that the `exclude` patterns name."""

import fnmatch
import os
import re
import unicodedata

from quickvit.data.scan.walk import Folder


class Pattern:
    """A glob for a name, or for a path below the data folder. A star also crosses slashes."""

    def __init__(self, text: str, root: str) -> None:
        self.text, self.prefix = text, os.path.join(root, "")
        glob = _portable(text).removeprefix("./").rstrip("/")
        # A shell completes a path from the working directory, so it may start with the data folder itself.
        starts = ["", "**/", *(_portable(os.path.join(form(root), "")) for form in (os.path.normpath, os.path.abspath))]
        globs = {glob.removeprefix(start) for start in starts}
        # The escaped form is for a name with brackets of its own, such as photo[1].jpg.
        self.regex = re.compile("|".join(rf"{fnmatch.translate(each)}|{re.escape(each)}\Z" for each in globs))

    def matches(self, path: str) -> bool:
        relative = _portable(path.removeprefix(self.prefix))
        return bool(self.regex.match(relative) or self.regex.match(relative.rpartition("/")[2]))

    def find(self, top: Folder) -> list[str]:
        return [
            path
            for folder in top.all_folders()
            for path in (*folder.photos, *folder.empty_subfolders, *(inner.path for inner in folder.subfolders))
            if self.matches(path)
        ]


def _portable(path: str) -> str:
    return unicodedata.normalize("NFC", path).replace("\\", "/")
