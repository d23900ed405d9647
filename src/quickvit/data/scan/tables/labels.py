"""The labels that some columns give each row: one name, a list of names, or a 0/1 column for each class."""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from quickvit.data.labels import NO_LABEL
from quickvit.data.scan.tables.column import Column, factorise
from quickvit.messages import UserError

YES = {"1", "1.0", "1,0", "true", "yes", "y", "x", "wahr", "vrai"}
NO = {"0", "0.0", "0,0", "false", "no", "n", "", "falsch", "faux"}
BLANKS = {"", "na", "n/a", "#n/a", "nan", "null", "-", "?", NO_LABEL}
NO_LABEL_COLUMN = {"unlabeled", *BLANKS}  # Roboflow writes the first
LIST_HEADER = re.compile(r".*(labels|classes|tags|genres|categories|attributes)")
LIST_ITEM = re.compile(r"""\s*(?:'([^']*)'|"([^"]*)"|([^,;]+))\s*[,;]?""")
LabelSet = tuple[str, ...] | None  # None for a row that has not been labelled


@dataclass(frozen=True)
class Labels:
    columns: list[Column]
    sets: list[LabelSet]
    codes: np.ndarray  # [rows] places in `sets`
    is_from_flags: bool = False

    @cached_property
    def classes(self) -> list[str]:
        return sorted({name for names in self.sets for name in names or ()})

    @property
    def name(self) -> str:
        """As --label-column takes it."""
        names, numbers = [each.name for each in self.columns], [each.number for each in self.columns]
        is_range = len(names) > 3 and numbers == list(range(numbers[0], numbers[0] + len(names)))
        return f"{names[0]}..{names[-1]}" if is_range else ";".join(names)

    @property
    def states_none(self) -> bool:
        """Whether a row with no class means that none applies, rather than that nobody has labelled it."""
        return self.is_from_flags or any(NO_LABEL in column.values for column in self.columns)

    def counts(self) -> np.ndarray:
        """[rows]: how many labels each has, or -1."""
        return np.array([-1 if names is None else len(names) for names in self.sets])[self.codes]

    def says_the_same_as(self, other: "Labels") -> bool:
        """Perhaps in other words, such as a class's number beside its name."""
        pairs = np.unique(self.codes.astype(np.int64) * len(other.sets) + other.codes)
        return len(pairs) == len(self.sets) == len(other.sets)


def is_yes(cell: str) -> bool:
    return cell.lower() in YES


def is_flag(column: Column) -> bool:
    words = {value.lower() for value in column.values[:20]}
    return words <= YES | NO or words == {"1", "-1"}


def read_labels(columns: list[Column]) -> Labels:
    flags = [column for column in columns if is_flag(column)]
    if len(columns) > 1 and len(flags) == len(columns):
        return _from_flags(columns)
    if len(columns) > 1 and any(value for column in flags for value in column.values):
        other = next(column for column in columns if not is_flag(column))
        odd = next(value for value in other.values if value.lower() not in YES | NO)
        raise UserError(f"column {other.name} holds {odd}, but as one of several classes it must hold only 0 and 1.")
    parts = [_from_text(column) for column in columns]
    if len(parts) == 1:
        return parts[0]
    combinations, codes = np.unique(np.stack([part.codes for part in parts], axis=1), axis=0, return_inverse=True)
    sets = [
        [name for part, code in zip(parts, row, strict=True) for name in part.sets[code] or ()] for row in combinations
    ]
    return _tidied(columns, sets, codes.ravel())


def _from_flags(columns: list[Column]) -> Labels:
    classes = [column for column in columns if column.name.lower() not in NO_LABEL_COLUMN]
    # Where a table writes its zeros out, a row of blanks has not been labelled yet.
    writes_zeros = any(value and value.lower() not in YES for column in columns for value in column.values)
    is_blank = writes_zeros & ~np.any([column.map(bool) for column in columns], axis=0)
    bits = np.column_stack([*(column.map(is_yes) for column in classes), is_blank])
    applies, packed = bits[:, :-1], np.packbits(bits, axis=1)
    _, firsts, codes = np.unique(packed.view(f"V{packed.shape[1]}").ravel(), return_index=True, return_inverse=True)
    names = [_class_name(column.name) for column in classes]
    sets = [None if is_blank[row] else tuple(sorted(names[i] for i in np.flatnonzero(applies[row]))) for row in firsts]
    return Labels(columns, sets, codes, is_from_flags=True)


def _from_text(column: Column) -> Labels:
    cells = [cell for cell in column.values if cell]
    if broken := next((cell for cell in cells if "\n" in cell), None):
        raise UserError(f"a cell of column {column.name} runs over several lines: {broken[:60]!r}. Close its quote.")
    if cells and all(cell[0] + cell[-1] in ("[]", "{}") or cell.lower() in BLANKS for cell in cells):
        lists = _bracketed(column.values)
    else:
        separator = next((each for each in ";|, " if _separates(each, cells, column.is_called(LIST_HEADER))), None)
        lists = [cell.split(separator) if separator else [cell] for cell in column.values]
    return _tidied([column], lists, column.codes)


def _bracketed(cells: list[str]) -> list[list[str]]:
    """Lists as Python or NumPy prints them. In lists such as [0, 1, 0], each place is a class."""
    insides = ["" if cell.lower() in BLANKS else cell[1:-1] for cell in cells]
    if not all(re.fullmatch(r"[\d\s,.]*", inside) for inside in insides):
        return [["".join(groups) for groups in LIST_ITEM.findall(inside)] for inside in insides]
    lists = [[number.rstrip(".") for number in re.findall(r"[\d.]+", inside)] for inside in insides]
    lengths = {len(each) for each in lists if each}
    if len(lengths) == 1 and min(lengths) > 1 and all(YES.union(NO).issuperset(each) for each in lists):
        return [[str(place) for place, number in enumerate(each) if is_yes(number)] for each in lists]
    return lists


def _separates(separator: str, cells: list[str], is_called_a_list: bool) -> bool:
    """A comma or a space may be part of a name. In lists, the same few names come alone and in many combinations."""
    if not any(separator in cell for cell in cells):
        return False
    if separator in ";|":
        return True
    lists = {frozenset(part.strip().casefold() for part in cell.split(separator)) - {""} for cell in cells}
    names = Counter(name for each in lists for name in each)
    alone, lengths = sum(len(each) == 1 for each in lists), set(map(len, lists))
    if max(names.values(), default=0) < 2 or len(lengths) == 1:
        return separator == "," and is_called_a_list and max(names.values(), default=0) > 1
    if separator == ",":
        return is_called_a_list or len(lists) > len(names) or 2 * alone >= len(names)
    # Names such as "ace of clubs" and "joker" combine a few words too, but come in fewer lengths than lists do.
    is_varied = len(lengths) > 2 or (is_called_a_list and lengths == {1, 2})
    return alone == len(names) or (is_varied and len(lists) >= (1.25 if is_called_a_list else 2) * len(names))


def _class_name(text: str) -> str:
    """Our own spreadsheets put an apostrophe before a name that looks like a formula."""
    return re.sub(r"^'(?=[=+@-])", "", " ".join(unicodedata.normalize("NFC", text).split()))


def _same_class(name: str) -> str:
    """Cat and cat are one class, and so are 1 and 1.0. The letters a and A are two."""
    return re.sub(r"^(\d+)[.,]0+$", r"\1", name.casefold() if len(name) > 1 else name)


def _tidied(columns: list[Column], lists: list[list[str]], codes: np.ndarray) -> Labels:
    """Each class is spelt as most of its rows spell it."""
    uses: Counter[str] = Counter()
    for names, rows in zip(lists, np.bincount(codes, minlength=len(lists)).tolist(), strict=True):
        for name in names:
            uses[name] += rows
    usual: dict[str, str] = {}
    spellings = {}
    for name in sorted(uses, key=lambda name: (-uses[name], name)):
        if (clean := _class_name(name)).lower() not in BLANKS:
            spellings[name] = usual.setdefault(_same_class(clean), clean)
    sets, places = factorise(tuple(sorted({spellings[n] for n in names if n in spellings})) for names in lists)
    return Labels(columns, list(sets), places[codes])
