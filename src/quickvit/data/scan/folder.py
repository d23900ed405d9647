"""Works out a layout from folders and file names alone: its splits, its classes, and what has to be left out."""

import os
import re
from collections.abc import Sequence

from quickvit.data.findings import Findings
from quickvit.data.scan.doubts import (
    DATA_NAME,
    IF_CLASSES,
    check_is_a_split,
    check_not_a_repository,
    is_evidently_a_class,
)
from quickvit.data.scan.layout import Layout, Sample
from quickvit.data.scan.names import clean, find_class, group_by_file_name, looks_labelled
from quickvit.data.scan.walk import Folder
from quickvit.messages import UserError, quoted, suggestion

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
Or list each photo and its label in a CSV beside them.
Or try the built-in demo:  make demo
Or fetch a public set:     python tools.py download pets"""


def splits_of_folders(top: Folder, findings: Findings, exclude: Sequence[str] = ()) -> Layout:
    expected = EXPECTED_LAYOUT.format(root=top.path.rstrip("/"))
    if not os.path.isdir(top.path):
        raise UserError(f"there is no folder {top.path}. {expected}")
    splits = _find_splits(_unwrap(top, [], findings), findings)
    train = splits.pop("train")
    groups = _group_by_class(train, [], findings) or {}
    if len(groups) < 2:
        excluded = f" after --exclude {' '.join(exclude)}" if exclude else ""
        raise UserError(f"{_why_too_few_classes(train, list(groups))}{excluded}. {expected}")
    classes = sorted(groups)
    layout = Layout(classes, {"train": _label(groups, classes, train.path)})
    for split, folder in splits.items():
        if labelled := _group_by_class(folder, classes, findings):
            layout.splits[split] = _label(labelled, classes, folder.path)
        else:
            findings.leave_out_folder(folder, "its photos have no labels")
    return layout


def one_split_of_folders(top: Folder, classes: list[str], findings: Findings) -> list[Sample]:
    """The photos of one split or of one class, labelled with a trained model's classes."""
    root = top.path
    label = find_class(clean(os.path.basename(os.path.abspath(root))), classes)
    if label is not None and not top.is_empty and not _holds_classes(top, classes):
        findings.remarks.append(f"Every photo counts as {classes[label]}, which is the folder's name.")
        return [(path, label) for path in top.all_photos()]
    folder = _unwrap(top, classes, findings)
    for subfolder in reversed(folder.subfolders):
        if _split_of(subfolder) and subfolder.subfolders and find_class(clean(subfolder.name), classes) is None:
            raise UserError(f"{root} holds splits, not classes. Name one of them, such as {subfolder.path}.")
    if not (groups := _group_by_class(folder, classes, findings)):
        raise UserError(f"{root} holds no labelled photos. Put them in class folders, such as {classes[0]}/.")
    return _label(groups, classes, root)


def split_in_name(name: str) -> str | None:
    """Also where the name only contains a split's word, as cars_train and val.csv do."""
    match = SPLIT_NAME.fullmatch(name.strip()) or SPLIT_WORD.search(name)
    return match.lastgroup if match else None


def _split_of(folder: Folder) -> str | None:
    match = SPLIT_NAME.fullmatch(folder.name.strip())
    return match.lastgroup if match else None


def _holds_classes(folder: Folder, classes: list[str]) -> bool:
    """Whether a folder below it is named after one of these classes."""
    below = (inner for subfolder in folder.subfolders for inner in subfolder.all_folders())
    return any(find_class(clean(inner.name), classes) is not None for inner in below)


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
    for inner in folder.subfolders:
        if inner is not kept[0]:
            findings.leave_out_folder(inner, "it holds annotations")
    return Folder(folder.path, folder.photos, kept)


def _name_splits(folders: list[Folder]) -> list[str | None]:
    """Names that only contain a split's word count if there are two kinds of them, and train holds labelled photos."""
    exact = [_split_of(folder) for folder in folders]
    loose = [split_in_name(folder.name) for folder in folders]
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
                f"--data-dir {quoted(train.path)}; if it is a class, move all the classes into a new folder "
                "called train."
            )
        is_split = True
    else:
        is_split = bool(train and len(named) > 1 and (train.subfolders or looks_labelled(train.photos)))
    if is_split:
        for folder in others:
            findings.leave_out_folder(folder, "it is not train, val or test")
        findings.left_out += [(path, "it is outside train, val and test") for path in top.photos]
        return named
    return _splits_among_classes(top, others, named, findings)


def _splits_among_classes(
    top: Folder, others: list[Folder], named: dict[str, Folder], findings: Findings
) -> dict[str, Folder]:
    """With no training split, `top` holds the class folders. Those in `named` have a split's name."""
    for folder in (inner for other in others for inner in other.all_folders()):
        if "train" in (inside := set(map(_split_of, folder.subfolders))) and inside & {"val", "test"}:
            raise UserError(
                f"{folder.path} is a data set of its own, not a class. Pass --data-dir {quoted(folder.path)}."
            )
    classes = [*others, *([named.pop("train")] if "train" in named else [])]
    if len(classes) == 1 and named and DATA_NAME.fullmatch(classes[0].name):
        return {**named, "train": classes[0]}  # images beside validation_images

    is_all_classes = _split_of(Folder(os.path.abspath(top.path))) == "train"  # how a user settles any doubt
    if len(classes) > 1 and not is_all_classes:
        check_not_a_repository(top, classes)
    unlabelled = {split: folder for split, folder in named.items() if not _has_labels(folder, classes)}
    for split, folder in unlabelled.items():
        if is_all_classes or is_evidently_a_class(folder, classes):
            classes.append(named.pop(split))
    if len(classes) == 1 and not top.photos:
        return {"train": top}  # it takes `test` to make two classes
    for split, folder in named.items():
        if split in unlabelled and len(classes) > 1:
            check_is_a_split(folder, split, classes)
            findings.remarks.append(f"{folder.path} is taken as a test split. If it is a class, {IF_CLASSES}")
    return {**named, "train": Folder(top.path, top.photos, classes, top.empty_subfolders)}


def _has_labels(folder: Folder, class_folders: list[Folder]) -> bool:
    classes = [clean(inner.name) for inner in class_folders]
    names = _group_by_class(folder, classes, Findings()) or {}
    return any(find_class(name, classes) is not None for name in names)


def _group_by_class(folder: Folder, classes: list[str], findings: Findings) -> dict[str, list[str]] | None:
    """A split's photos by class name, or None if they have no labels. `classes` is empty for the training split."""
    folder = _unwrap(folder, classes, findings)
    subfolders = folder.subfolders
    for path in folder.empty_subfolders:
        findings.leave_out_folder(Folder(path), "it holds no photos")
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
    for subfolder in subfolders:
        findings.leave_out_folder(subfolder, "the classes here come from file names")
    return groups


def _label(groups: dict[str, list[str]], classes: list[str], where: str) -> list[Sample]:
    samples: list[Sample] = []
    for name in sorted(groups):
        if (label := find_class(name, classes)) is None:
            raise unknown_class(name, where, classes)
        samples += [(path, label) for path in groups[name]]
    return samples


def unknown_class(name: str, where: str, classes: list[str]) -> UserError:
    return UserError(
        f"class {name} is in {where}, but not among the training classes.{suggestion(name, classes)} "
        "Rename it, remove it, or train with photos of it."
    )


def _why_too_few_classes(train: Folder, classes: list[str]) -> str:
    if classes:
        return f"{train.path} holds only one class, {classes[0]}"
    if example := next(train.all_photos(), None):
        return f"{train.path} has no class folders, and names such as {os.path.basename(example)} give no two classes"
    return f"{train.path} holds no photos"
