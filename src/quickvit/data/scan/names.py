"""Class names: matching different spellings, and reading them from file names such as cat.12.jpg."""

import os
import re
import unicodedata
from collections import Counter

COPY_SUFFIX = re.compile(r"(?<=\d)([ _-]*(copy( \d+)?|副本|\(\d+\)))+$", re.IGNORECASE)
NUMBERED = re.compile(r"(.*[^\s._-])[\s._-]+\(?\d+\)?|(\D+)\d+")
CAMERA_NAME = re.compile(
    r"(_?(img|dsc[nf]?|mg|pxl|dji|gopr|mvimg|pano|imag|images?|photo|pic(ture)?|scan|frame|screen ?shot|mmexport"
    r"|whatsapp image|untitled|download|train|test|val)|微信图片)(?![a-z])(?![ _-][a-z]{2})|(p|[\W\d_]*)$",
    re.IGNORECASE,
)


def clean(name: str) -> str:
    """macOS writes accents as separate characters, and old archives hold names that are not Unicode at all."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))


def folded(name: str) -> str:
    return name.strip().casefold()


def find_class(name: str, classes: list[str]) -> int | None:
    """The class spelt exactly so, or else the only one that differs just in case."""
    if name in classes:
        return classes.index(name)
    alike = [index for index, known in enumerate(classes) if folded(known) == folded(name)]
    return alike[0] if len(alike) == 1 else None


def class_in_file_name(path: str) -> str | None:
    stem = os.path.splitext(os.path.basename(path))[0]
    match = NUMBERED.fullmatch(COPY_SUFFIX.sub("", clean(stem)))
    name = match and (match[1] or match[2])
    return name if name and not CAMERA_NAME.match(name) else None


def group_by_file_name(paths: list[str]) -> tuple[dict[str, list[str]], list[str]] | None:
    """Photos by the class in their names, and the few without one; or None if these names are not labels."""
    groups: dict[str, list[str]] = {}
    spellings: dict[str, str] = {}
    unnamed = []
    for path in paths:
        if name := class_in_file_name(path):
            groups.setdefault(spellings.setdefault(folded(name), name), []).append(path)
        else:
            unnamed.append(path)
    if not groups or len(unnamed) > 0.05 * len(paths):
        return None
    return groups, unnamed


def looks_labelled(paths: list[str]) -> bool:
    """Whether the names could define a training set: at least two classes, most with more than one photo."""
    groups, _ = group_by_file_name(paths) or ({}, [])
    return Counter(len(photos) > 1 for photos in groups.values())[True] >= max(2, len(groups) / 2)
