"""Groups of photos, such as one patient's, which must stay on one side of a split."""

import os
import re
from itertools import chain

import numpy as np

from quickvit.data.findings import Findings
from quickvit.data.scan.layout import Layout
from quickvit.data.scan.tables.column import Column
from quickvit.data.scan.tables.labels import BLANKS
from quickvit.data.scan.tables.rows import Rows
from quickvit.messages import UserError, quoted

OFF = "off"
ALWAYS = "patient|participant|video|clip"
WITH_AN_ID = "lesion|subject|case|study|series|slide|specimen|person|individual|session|sequence|group"
GROUP_HEADER = re.compile(rf"(?:{ALWAYS})|(?:{ALWAYS}|{WITH_AN_ID})(id|uid|no|nr|number)")
POSSIBLE_GROUP_HEADER = re.compile(WITH_AN_ID)  # a `group` with few values is more likely "treated" and "control"
MIN_GROUPS, MAX_MEAN_SIZE = 10, 20


def is_plainly_a_group(column: Column) -> bool:
    has_many_values = len(column.values) >= max(MIN_GROUPS, len(column.codes) / MAX_MEAN_SIZE)
    is_named_so = column.is_called(GROUP_HEADER) or (column.is_called(POSSIBLE_GROUP_HEADER) and has_many_values)
    return is_named_so and len(column.values) > 2  # a `patient` of yes or no is a label


def find_groups(
    setting: str | None, layout: Layout, root: str, rows: Rows | None, taken: list[Column], findings: Findings
) -> list[dict[str, str]]:
    """`taken` are the columns of the labels."""
    if setting == OFF:
        return []
    paths = [path for path, _ in chain.from_iterable(layout.splits.values())]
    if not setting:
        columns = [each for each in rows.columns if not any(each is other for other in taken)] if rows else []
        kinds = {f"column {each.name}": _by_column(rows, each) for each in columns if rows and is_plainly_a_group(each)}
    elif rows and (column := rows.find(setting)):
        kinds = {f"column {column.name}": _by_column(rows, column)}
    else:
        kinds = {f"--group {setting}": _by_pattern(setting, paths, root, rows)}
    for source, groups in kinds.items():
        names = list(map(groups.get, paths))
        ungrouped = f" {count:,} photos are in none." if (count := names.count(None)) else ""
        findings.remarks.append(
            f"{len(set(names) - {None}):,} groups from {source} each stay on one side of the split.{ungrouped}"
        )
    return list(kinds.values())


def first_in_group(paths: list[str], names: dict[str, str]) -> np.ndarray:
    """For each photo, the place of the first in its group. A photo that is in none has its own."""
    firsts: dict[str | int, int] = {}
    return np.array([firsts.setdefault(names.get(path, index), index) for index, path in enumerate(paths)], np.int64)


def _by_column(rows: Rows, column: Column) -> dict[str, str]:
    names = [_group_name(value) for value in column.values]
    order, paths = np.argsort(rows.photos, kind="stable"), rows.index.paths  # reading memory in order is quicker
    pairs = zip(rows.photos[order].tolist(), np.array(names, object)[column.codes[order]].tolist(), strict=True)
    return {paths[photo]: name for photo, name in pairs if name}


def _group_name(cell: str) -> str:
    """P7 and p7 are one patient, and so are 007, 7 and 7.0."""
    name = cell.lower()
    number = name.removesuffix(".0")
    return (number.lstrip("0") or "0") if number.isdigit() else "" if name in BLANKS else name


def _by_pattern(pattern: str, paths: list[str], root: str, rows: Rows | None) -> dict[str, str]:
    """A group is what the pattern's brackets match in the path below `root`, or else all that it matches."""
    columns = f" The columns are: {', '.join(column.name for column in rows.columns[:50])}." if rows else ""
    try:
        regex = re.compile(pattern)
    except re.error as error:
        raise UserError(f"--group {pattern} is no column, and no regular expression ({error}).{columns}") from error
    prefix = os.path.join(root, "")
    below = {path: path.removeprefix(prefix).replace(os.sep, "/") for path in paths}
    matches = {path: regex.search(relative) for path, relative in below.items()}
    groups = {path: "/".join(filter(None, match.groups())) or match[0] for path, match in matches.items() if match}
    if len(set(groups.values())) < 2:
        raise UserError(
            f"--group {pattern} is no column, and as a regular expression it finds under two groups in paths such as "
            f"{below[paths[0]]}. For p12_left.jpg, say, use --group {quoted('p[0-9]+')}.{columns}"
        )
    return groups
