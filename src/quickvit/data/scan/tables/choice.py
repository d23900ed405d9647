"""Which columns hold the labels. It is taken for granted only where there is one sensible reading."""

import re

import numpy as np

from quickvit.data.scan.groups import is_plainly_a_group
from quickvit.data.scan.names import find_class
from quickvit.data.scan.tables.column import Column
from quickvit.data.scan.tables.labels import Labels, is_flag, is_yes, read_labels
from quickvit.data.scan.tables.rows import Rows
from quickvit.messages import UserError, quoted

LABEL_HEADER = re.compile(r"(label|class|target)(s|es)?(names?|ids?|idx|index|text)?")
BOOKKEEPING_HEADER = re.compile(
    r"(image|img|file)?(width|height|size|bytes|format|extension|channels)|[xy](min|max|[12])|(min|max)[xy]|roi[xy][12]"
    r"|(k?fold|index|unnamed\d*|date|time(stamp)?|url|licen[cs]e|notes?|comments?|reason|suggested)"
)
MAX_NUMBERS = 20  # a column with more different decimals than this is a measurement
SHOWN = 8


def has_label_header(labels: Labels) -> bool:
    return len(labels.columns) == 1 and labels.columns[0].is_called(LABEL_HEADER)


def ungrouped_columns(rows: Rows, group: str | None) -> list[Column]:
    grouping = rows.find(group) if group else None
    return [column for column in rows.columns if not (column is grouping or is_plainly_a_group(column))]


def candidates(rows: Rows, group: str | None) -> list[Labels]:
    """Each different reading of the labels that is possible."""
    columns = ungrouped_columns(rows, group)
    flags = _class_flags(columns)
    in_flags = set(map(id, flags))
    singles = [read_labels([column]) for column in columns if id(column) not in in_flags and _may_be_labels(column)]
    readings = [each for each in singles if has_label_header(each) or _classes_repeat(each)]
    readings += [read_labels(flags)] if flags else []
    # Of the readings that agree, the one that has names for its classes is kept.
    readings.sort(key=lambda each: (all(map(str.isdigit, each.classes)), not has_label_header(each)))
    distinct: list[Labels] = []
    for reading in (each for each in readings if each.classes):
        same = next((number for number, other in enumerate(distinct) if reading.says_the_same_as(other)), None)
        if same is None:
            distinct.append(reading)
        elif has_label_header(reading) and not has_label_header(distinct[same]):
            distinct[same] = reading
    return distinct


def _class_flags(columns: list[Column]) -> list[Column]:
    """A 0/1 column such as `date` or `fold` is a class too, unless every row has a class without it."""
    flags = [column for column in columns if is_flag(column) and not column.is_called(LABEL_HEADER)]
    plain = [column for column in flags if not column.is_called(BOOKKEEPING_HEADER)]
    if not plain or np.any([column.map(is_yes) for column in plain], axis=0).all():
        flags = plain
    flags = [column for column in flags if any(column.values) or not column.is_called(BOOKKEEPING_HEADER)]
    return flags if sum(any(column.values) for column in flags) > 1 else []


def _may_be_labels(column: Column) -> bool:
    if column.is_called(BOOKKEEPING_HEADER):
        return False
    if column.is_called(LABEL_HEADER):
        return True
    some = column.values[: 10 * MAX_NUMBERS]
    is_measurement = sum(bool(re.fullmatch(r"-?\d*[.,]\d*[1-9]\d*", value)) for value in some) > MAX_NUMBERS
    is_unique = len(column.values) > max(1000, len(column.codes) / 2) and not re.search(r"[;|,]", "".join(some))
    return not (is_measurement or is_unique or any("\n" in value for value in column.values))


def _classes_repeat(labels: Labels) -> bool:
    return len(labels.sets) > 1 and len(labels.classes) <= max(2, 0.6 * len(labels.codes))


def choose_labels(rows: Rows, readings: list[Labels], known_classes: list[str]) -> Labels:
    """A trained model's classes, if there are any, tell which reading is meant."""
    fitting = [each for each in readings if _share_known(each, known_classes) > 0.5]
    for chosen in (fitting, list(filter(has_label_header, readings)), readings):
        if len(chosen) == 1:
            return chosen[0]
    if not readings:
        raise UserError(
            f"no column of {rows.title} looks like labels. Name one with --label-column: "
            f"{', '.join(column.name for column in rows.columns[:50])}."
        )
    numbered = "" if rows.tables[0].has_header else " It has no header, so its columns are numbered from 1."
    raise UserError(f"the labels could be in several columns of {rows.title}.{numbered} Name one:{describe(readings)}")


def _share_known(labels: Labels, classes: list[str]) -> float:
    some = labels.classes[:100]
    return sum(find_class(name, classes) is not None for name in some) / len(some)


def describe(readings: list[Labels]) -> str:
    return "".join(
        f"\n    --label-column {quoted(each.name)}    ({len(each.classes):,} classes: "
        f"{', '.join(name[:30] for name in each.classes[:SHOWN])}{', ...' * (len(each.classes) > SHOWN)})"
        for each in readings[: 2 * SHOWN]
    )
