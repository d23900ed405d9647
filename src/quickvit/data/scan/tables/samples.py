"""From a table's rows and their labels to samples. What does not add up is left out and listed."""

import numpy as np

from quickvit.data.findings import Findings
from quickvit.data.scan.folder import unknown_class
from quickvit.data.scan.layout import SPLITS, Layout
from quickvit.data.scan.names import find_class
from quickvit.data.scan.tables.labels import Labels
from quickvit.data.scan.tables.rows import OTHER_SPLIT, TRAIN, Rows
from quickvit.messages import UserError

MAX_ODD_ROWS = 0.01  # with no more than this share that have several labels, or none, those rows are mistakes
MAX_CONFLICTS, FEW_ROWS = 0.2, 10


def table_layout(rows: Rows, labels: Labels, findings: Findings, model: Layout | None = None) -> Layout:
    """`model` has a trained model's classes and its task. Without it, the rows decide both."""
    splits, counts = rows.splits(), labels.counts()
    if not labels.is_from_flags:  # Kaggle's test.csv has blanks, which do not mean that no class applies
        parts = rows.sources * len(SPLITS) * 2 + splits
        counts[~np.isin(parts, parts[counts > 0])] = -1
    is_odd = (counts > 1) | ((counts == 0) & labels.states_none)
    has_several = is_odd.sum() > MAX_ODD_ROWS * (counts >= 0).sum()
    if model and has_several and not model.is_multi_label:
        raise UserError(f"{rows.title} gives photos several labels, but this model gives one. Check --label-column.")
    is_multi_label = model.is_multi_label if model else bool(has_several)
    findings.remarks.append(_describe(rows, labels, is_multi_label))

    is_kept = _without_repeats(rows, labels.codes * len(SPLITS) * 2 + splits, counts >= (not is_multi_label), findings)
    for is_wrong, reason in (
        (counts < (not is_multi_label), "its row has no label"),
        ((counts > 1) & (not is_multi_label), "its row has several labels, and nearly all the others have one"),
        (splits == OTHER_SPLIT, "its row's split is not train, val or test"),
    ):
        findings.left_out += [(rows.index.paths[photo], reason) for photo in rows.photos[is_kept & is_wrong].tolist()]
        is_kept &= ~is_wrong
    unlisted = np.flatnonzero(np.bincount(rows.photos, minlength=len(rows.index.paths)) == 0)
    findings.left_out += [(rows.index.paths[photo], "it has no row in the table") for photo in unlisted.tolist()]

    trained = np.unique(labels.codes[is_kept & (splits == TRAIN)]).tolist()
    classes = model.classes if model else sorted({name for code in trained for name in labels.sets[code] or ()})
    if not model:
        _check_classes(rows, labels, classes, int((is_kept & (splits == TRAIN)).sum()), is_multi_label)
    targets = _targets(labels, np.unique(labels.codes[is_kept]).tolist(), classes, is_multi_label, rows.title, findings)
    layout = Layout(classes, {}, is_multi_label)
    for number, name in enumerate(SPLITS):
        if len(chosen := np.flatnonzero(is_kept & (splits == number))):
            chosen = chosen[np.argsort(rows.photos[chosen])]  # the order of the rows makes no difference
            pairs = zip(rows.photos[chosen].tolist(), labels.codes[chosen].tolist(), strict=True)
            layout.splits[name] = [(rows.index.paths[photo], targets[code]) for photo, code in pairs]
    return layout


def _describe(rows: Rows, labels: Labels, is_multi_label: bool) -> str:
    source = f"the 0/1 columns {labels.name}" if labels.is_from_flags else f"column {labels.name}"
    return (
        f"Read {len(rows.photos):,} rows of {rows.title}: photos from column {rows.tables[0].names.name}, "
        f"labels from {source}{f', splits from column {rows.split_column}' * bool(rows.split_column)}."
        f"{' A photo may have several labels, or none.' * is_multi_label}"
    )


def _without_repeats(rows: Rows, contents: np.ndarray, is_labelled: np.ndarray, findings: Findings) -> np.ndarray:
    """[rows]: true for one row of each photo whose rows agree. A row with no label yields to one that has some."""
    order = np.lexsort((~is_labelled, rows.photos))
    photos, contents = rows.photos[order], contents[order]
    is_repeat = np.diff(photos, prepend=-1) == 0
    conflicts = np.unique(photos[is_repeat & is_labelled[order] & (np.diff(contents, prepend=0) != 0)])
    paths = [rows.index.paths[photo] for photo in conflicts.tolist()]
    if len(paths) > max(FEW_ROWS, MAX_CONFLICTS * (~is_repeat).sum()):
        raise UserError(
            f"{len(paths):,} photos, such as {paths[0]}, have rows in {rows.title} that disagree. Give each photo one "
            "row. If it has several labels, write them in one cell, with ; between them."
        )
    findings.left_out += [(path, "its rows in the table disagree") for path in paths]
    is_in_conflict = np.isin(photos, conflicts)
    if repeats := (is_repeat & ~is_in_conflict).sum():
        findings.remarks.append(f"Rows that only repeat another: {repeats:,}.")
    is_kept = np.zeros(len(order), bool)
    is_kept[order] = ~(is_repeat | is_in_conflict)
    return is_kept


def _check_classes(rows: Rows, labels: Labels, classes: list[str], photos: int, is_multi_label: bool) -> None:
    where = f"column {labels.name} of {rows.title}"
    if not photos:
        raise UserError(
            f"{where} labels no training photo. If these are all the photos, take val or test out of the name."
        )
    if len(classes) < 2:
        raise UserError(
            f"{where} gives the training photos only {''.join(classes) or 'no class'}. Two classes are needed."
        )
    if not is_multi_label and len(classes) > max(2 * FEW_ROWS, 0.9 * photos):
        raise UserError(
            f"{where} has {len(classes):,} values for {photos:,} photos, so they are no classes. Name another."
        )


def _targets(
    labels: Labels, codes: list[int], classes: list[str], is_multi_label: bool, where: str, findings: Findings
) -> dict[int, int | tuple[int, ...]]:
    """For each of these codes, its label or labels as places in `classes`."""
    exact = {name: label for label, name in enumerate(classes)}
    names = sorted({name for code in codes for name in labels.sets[code] or ()})
    found = {name: exact[name] if name in exact else find_class(name, classes) for name in names}
    places = {name: label for name, label in found.items() if label is not None}
    if unknown := [name for name in names if name not in places]:
        if not is_multi_label or len(unknown) > len(places):
            raise unknown_class(unknown[0], where, classes)
        findings.remarks.append(f"Labels that no training photo has are not scored: {', '.join(unknown[:FEW_ROWS])}.")
    targets = {code: tuple(places[name] for name in labels.sets[code] or () if name in places) for code in codes}
    return {code: target if is_multi_label else target[0] for code, target in targets.items()}
