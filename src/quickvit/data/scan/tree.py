"""The photos below a folder that count: all but the masks, and what the user excludes."""

import os
from collections.abc import Sequence

from quickvit.data.findings import Findings
from quickvit.data.scan.exclude import Pattern
from quickvit.data.scan.masks import find_masks
from quickvit.data.scan.walk import Folder, walk


def photo_tree(root: str, findings: Findings, exclude: Sequence[str] = ()) -> Folder:
    patterns = [Pattern(text, root) for text in exclude]
    tables: list[str] = []
    top = walk(root, findings.other_files, tables, lambda path: any(pattern.matches(path) for pattern in patterns))
    # Masks are found first, since a mask whose photo was excluded would pass for a photo.
    reasons = dict.fromkeys(find_masks(top), "it is a mask, not a photo")
    for pattern in reversed(patterns):  # the first pattern that matches gives the reason
        if not (paths := [*pattern.find(top), *filter(pattern.matches, tables)]):
            findings.remarks.append(f"--exclude {pattern.text} matches no photo and no folder in {root}.")
        reasons |= dict.fromkeys(paths, f"it matches --exclude {pattern.text}")
    excluded = tuple(os.path.join(path, "") for path in reasons) if patterns else ()
    findings.tables += [path for path in tables if not os.path.join(path, "").startswith(excluded)]
    return _without(top, reasons, findings) if reasons else top


def _without(folder: Folder, reasons: dict[str, str], findings: Findings) -> Folder:
    findings.left_out += [(path, reasons[path]) for path in folder.photos if path in reasons]
    kept = Folder(folder.path, [path for path in folder.photos if path not in reasons])
    for inner in (*folder.subfolders, *map(Folder, folder.empty_subfolders)):
        if inner.path in reasons:
            findings.leave_out_folder(inner, reasons[inner.path])
        elif inner.is_empty:
            kept.empty_subfolders.append(inner.path)
        elif not (inner := _without(inner, reasons, findings)).is_empty:
            kept.subfolders.append(inner)
    return kept
