"""Folders that stand where classes do, but may be something else: a split, or the parts of a code repository."""

import os
import re

from quickvit.data.scan.names import folded
from quickvit.data.scan.walk import Folder
from quickvit.messages import UserError, quoted

DATA_NAME = re.compile(
    r"(jpeg|all|raw)?[ _-]?(images?|imgs?|photos|pictures)|(raw[ _-]?)?data|datasets?|src|input", re.IGNORECASE
)
ILLUSTRATIONS_NAME = re.compile(
    r"docs?|assets?|static|media|resources?|fig(ure)?s?|plots?|screenshots?|examples?|samples?|demos?|results?"
    r"|outputs?|notebooks?|readme.*|images?|imgs?|pics?|src",
    re.IGNORECASE,
)
CODE_FILE = re.compile(r"\.git|pyproject\.toml|requirements\.txt|.*\.(py|ipynb)")
PROJECT_FILE = re.compile(rf"(readme|licen[cs]e).*|{CODE_FILE.pattern}", re.IGNORECASE)
SMALL_SHARE = 0.1
OPPOSITES = {  # beside one of these, a folder with a split's name is a class
    "valid": re.compile(r"(in|un|no[nt]?)[ _-]?valid|expired|fake|forged|void"),
    "test": re.compile(
        r"(.*[ _-])?(controls?|ctrl|(un)?treated|treatment|placebo|sham|reference|baseline|blank|standard)"
    ),
}
IF_CLASSES = "move all the classes into a new folder called train."


def check_not_a_repository(top: Folder, classes: list[Folder]) -> None:
    """Size alone proves nothing, since a real class can be rare. The names or the files around must agree."""
    counts = {folder.path: sum(len(inner.photos) for inner in folder.all_folders()) for folder in classes}
    largest, *rest = sorted(classes, key=lambda folder: -counts[folder.path])
    small = [folder for folder in rest if counts[folder.path] <= max(2, SMALL_SHARE * counts[largest.path])]
    files = os.listdir(top.path)
    is_project = any(map(PROJECT_FILE.fullmatch, files))
    illustrations = [folder for folder in small if is_project and ILLUSTRATIONS_NAME.fullmatch(folder.name)]
    likely = _innermost(largest)

    is_named_as_data = DATA_NAME.fullmatch(largest.name) and (small == rest or (is_project and likely.subfolders))
    alone_holds_classes = likely.subfolders and small == rest and not any(folder.subfolders for folder in rest)
    if is_named_as_data or illustrations == rest or (alone_holds_classes and any(map(CODE_FILE.fullmatch, files))):
        raise UserError(
            f"{largest.name} ({counts[largest.path]:,} photos) and {rest[0].name} ({counts[rest[0].path]:,}) in "
            f"{top.path} look like parts of a project, not classes. You probably want "
            f"--data-dir {quoted(likely.path)}; if they are classes, {IF_CLASSES}"
        )
    if illustrations:
        raise UserError(
            f"{illustrations[0].path} looks like a project's illustrations, not a class. Pass --exclude "
            f"{illustrations[0].name}; if it is a class, {IF_CLASSES}"
        )


def _innermost(folder: Folder) -> Folder:
    while len(folder.subfolders) == 1 and not folder.photos:
        folder = folder.subfolders[0]
    return folder


def is_evidently_a_class(folder: Folder, classes: list[Folder]) -> bool:
    """`valid` beside `invalid`, `test` beside `control`, or test/test_1.jpg beside exam/exam_1.jpg."""
    opposite = OPPOSITES.get(folded(folder.name))
    if opposite and any(opposite.fullmatch(folded(other.name)) for other in classes):
        return True
    return bool(classes) and all(_first_name(each).startswith(folded(each.name)) for each in (folder, *classes))


def check_is_a_split(folder: Folder, split: str, classes: list[Folder]) -> None:
    """For a folder with no labels. Kaggle's test folder has bare ids, or names unlike those in the classes."""
    if split == "test":
        style, *others = (re.sub(r"\d+", "", _first_name(each)) for each in (folder, *classes))
        if folded(folder.name) != "test" or not style or style not in others:
            return
    raise UserError(
        f"{folder.path} could be a class like {classes[0].name}, or a {split} split with no labels. If it is a split, "
        f"sort it into class folders or pass --exclude {quoted(folder.name)}; if it is a class, {IF_CLASSES}"
    )


def _first_name(folder: Folder) -> str:
    return folded(os.path.splitext(os.path.basename(next(folder.all_photos())))[0])
