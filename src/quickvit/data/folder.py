"""Works out a data folder's layout: its splits, its classes, and what has to be left out."""

import os
import re
from dataclasses import dataclass

from quickvit.data.findings import Findings
from quickvit.data.names import clean, find_class, group_by_file_name, looks_labelled
from quickvit.data.walk import Folder, walk
from quickvit.messages import UserError, suggestion

SPLIT_NAME = re.compile(
    r"(?:seg[ _-])?(?:(?P<train>train(?:ing)?)|(?P<val>val(?:id(?:ation|ate)?)?|dev|eval)|(?P<test>test(?:ing|1)?))"
    r"(?:[ _-]?(?:set|data|dataset|images))?",
    re.IGNORECASE,
)
SPLIT_WORD = re.compile(  # as in cars_train or val2017
    r"(?<![a-z])(?:(?P<train>train(?:ing)?)|(?P<val>val(?:id(?:ation)?)?)|(?P<test>test(?:ing)?))(?![a-z])",
    re.IGNORECASE,
)
PHOTOS_NAME = re.compile(r"(jpeg)?images?|imgs?", re.IGNORECASE)
ANNOTATIONS_NAME = re.compile(r"(annotation|label|mask|trimap|segmentation)s?", re.IGNORECASE)
EXPECTED_LAYOUT = """Put at least two classes of photos in folders like these:
    {root}/train/cat/1.jpg    {root}/val/cat/3.jpg
    {root}/train/dog/2.jpg    {root}/val/dog/4.jpg    (val is optional)
Or try the built-in demo:  make demo
Or fetch a public set:     python tools.py download pets"""

Sample = tuple[str, int]  # a photo's path and its class


@dataclass
class Layout:
    classes: list[str]
    splits: dict[str, list[Sample]]  # train, and perhaps val and test


def scan_training_folder(root: str, findings: Findings) -> Layout:
    expected = EXPECTED_LAYOUT.format(root=root.rstrip("/"))
    if not os.path.isdir(root):
        raise UserError(f"there is no folder {root}. {expected}")
    splits = _find_splits(_unwrap(walk(root, findings.other_files), [], findings), findings)
    train = splits.pop("train")
    groups = _group_by_class(train, [], findings) or {}
    if len(groups) < 2:
        raise UserError(f"{_why_too_few_classes(train, list(groups))}. {expected}")
    classes = sorted(groups)
    layout = Layout(classes, {"train": _label(groups, classes, train.path)})
    for split, folder in splits.items():
        if labelled := _group_by_class(folder, classes, findings):
            layout.splits[split] = _label(labelled, classes, folder.path)
        else:
            findings.left_out.append((folder.path, "its photos have no labels"))
    return layout


def scan_labelled_folder(root: str, classes: list[str], findings: Findings) -> list[Sample]:
    """The photos of one split, labelled with a trained model's classes."""
    if not os.path.isdir(root):
        raise UserError(f"there is no folder {root}. Name one that holds class folders, such as data/val.")
    folder = _unwrap(walk(root, findings.other_files), classes, findings)
    for subfolder in reversed(folder.subfolders):
        if _split_of(subfolder) and subfolder.subfolders and find_class(clean(subfolder.name), classes) is None:
            raise UserError(f"{root} holds splits, not classes. Name one of them, such as {subfolder.path}.")
    if not (groups := _group_by_class(folder, classes, findings)):
        raise UserError(f"{root} holds no labelled photos. Put them in class folders, such as {classes[0]}/.")
    return _label(groups, classes, root)


def _split_of(folder: Folder) -> str | None:
    match = SPLIT_NAME.fullmatch(folder.name.strip())
    return match.lastgroup if match else None


def _unwrap(folder: Folder, classes: list[str], findings: Findings) -> Folder:
    """Step into the single folders that unzipping leaves, but not into a class."""
    while len((folder := _without_annotations(folder, findings)).subfolders) == 1:
        inner = folder.subfolders[0]
        if folder.photos and (len(inner.subfolders) < 2 or looks_labelled(folder.photos)):
            break
        is_class = find_class(clean(inner.name), classes) is not None
        if is_class or not (inner.subfolders or _split_of(inner) or looks_labelled(inner.photos)):
            break
        siblings = [Folder(path) for path in folder.empty_subfolders]
        if not classes and not all(map(_split_of, siblings)) and not any(map(_split_of, [inner, *inner.subfolders])):
            break  # a class whose siblings are empty
        findings.left_out += [(path, "it is in no class folder") for path in folder.photos]
        folder = inner
    return folder


def _without_annotations(folder: Folder, findings: Findings) -> Folder:
    """Published sets keep `images` beside masks or label files. Those are not two classes."""
    kept = [inner for inner in folder.subfolders if not ANNOTATIONS_NAME.fullmatch(inner.name)]
    if len(kept) != 1 or not PHOTOS_NAME.fullmatch(kept[0].name):
        return folder
    findings.left_out += [(inner.path, "it holds annotations") for inner in folder.subfolders if inner is not kept[0]]
    return Folder(folder.path, folder.photos, kept)


def _name_splits(folders: list[Folder]) -> list[str | None]:
    """Names that only contain a split's word count if there are two kinds of them, and train holds labelled photos."""
    exact = [_split_of(folder) for folder in folders]
    words = [(match := SPLIT_WORD.search(folder.name)) and match.lastgroup for folder in folders]
    loose = [name or word for name, word in zip(exact, words, strict=True)]
    if "train" not in loose or len(set(loose) - {None}) < 2:
        return exact
    train = folders[loose.index("train")]
    return loose if train.subfolders or looks_labelled(train.photos) else exact


def _find_splits(top: Folder, findings: Findings) -> dict[str, Folder]:
    named: dict[str, Folder] = {}
    others = []
    for folder, split in zip(top.subfolders, _name_splits(top.subfolders), strict=True):
        if not split:
            others.append(folder)
        elif named.setdefault(split, folder) is not folder:
            raise UserError(f"both {named[split].path} and {folder.path} look like the {split} split. Keep one.")

    train = named.get("train")
    if train and not others:
        is_split = True
    elif train and (len(train.subfolders) > 1 and not train.photos):
        if len(named) == 1:
            raise UserError(
                f"{train.path} could be the training split, or a class like {others[0].name}. If it is the split, pass "
                f"--data-dir {train.path}; if it is a class, move all the classes into a new folder called train."
            )
        is_split = True
    else:
        is_split = bool(train and len(named) > 1 and (train.subfolders or looks_labelled(train.photos)))
    if is_split:
        findings.left_out += [(folder.path, "it is not train, val or test") for folder in others]
        findings.left_out += [(path, "it is outside train, val and test") for path in top.photos]
        return named

    for folder in others:
        if {"train", "val"} <= (inner := set(map(_split_of, folder.subfolders))) or {"train", "test"} <= inner:
            raise UserError(f"{folder.path} is a data set of its own, not a class. Pass --data-dir {folder.path}.")
    # These are class folders. Among them `train` is a class, and so is `test` where it is needed to make two.
    classes = [*others, *([named.pop("train")] if train else [])]
    if len(classes) == 1 and not top.photos:
        return {"train": top}
    return {**named, "train": Folder(top.path, top.photos, classes, top.empty_subfolders)}


def _group_by_class(folder: Folder, classes: list[str], findings: Findings) -> dict[str, list[str]] | None:
    """A split's photos by class name, or None if they have no labels. `classes` is empty for the training split."""
    folder = _unwrap(folder, classes, findings)
    subfolders = folder.subfolders
    findings.left_out += [(path, "it holds no photos") for path in folder.empty_subfolders]
    is_known = any(find_class(clean(subfolder.name), classes) is not None for subfolder in subfolders)
    if len(subfolders) > 1 or is_known or (subfolders and not classes and not looks_labelled(folder.photos)):
        findings.left_out += [(path, "it is in no class folder") for path in folder.photos]
        groups: dict[str, list[str]] = {}
        for subfolder in subfolders:
            groups.setdefault(clean(subfolder.name), []).extend(subfolder.all_photos())
        return groups
    if subfolders and not folder.photos:  # one folder that is no known class, such as Kaggle's test/unknown
        only = subfolders[0]
        is_placeholder = _split_of(only) or re.fullmatch(r"unknown|unlabell?ed|images?|all", only.name, re.IGNORECASE)
        if not is_placeholder:
            return {clean(only.name): list(only.all_photos())}
        folder, subfolders = only, only.subfolders

    groups, unnamed = group_by_file_name(folder.photos) or ({}, [])
    if not (
        any(find_class(name, classes) is not None for name in groups) if classes else looks_labelled(folder.photos)
    ):
        return None
    name, paths = next(iter(groups.items()))
    findings.remarks.append(f"Classes in {folder.path} come from file names: {os.path.basename(paths[0])} is {name}.")
    findings.left_out += [(path, "its name holds no class") for path in unnamed]
    findings.left_out += [(subfolder.path, "the classes here come from file names") for subfolder in subfolders]
    return groups


def _label(groups: dict[str, list[str]], classes: list[str], where: str) -> list[Sample]:
    samples: list[Sample] = []
    for name in sorted(groups):
        if (label := find_class(name, classes)) is None:
            raise UserError(
                f"class {name} is in {where}, but not among the training classes.{suggestion(name, classes)} "
                "Rename it, remove it, or train with photos of it."
            )
        samples += [(path, label) for path in groups[name]]
    return samples


def _why_too_few_classes(train: Folder, classes: list[str]) -> str:
    if classes:
        return f"{train.path} holds only one class, {classes[0]}"
    if example := next(train.all_photos(), None):
        return f"{train.path} has no class folders, and names such as {os.path.basename(example)} give no two classes"
    return f"{train.path} holds no photos"
