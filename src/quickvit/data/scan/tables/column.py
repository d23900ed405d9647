"""A table's column, with each different cell stored once, so that a million rows take little time and memory."""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np


def factorise[T: Hashable](items: Iterable[T]) -> tuple[list[T], np.ndarray]:
    """The different items, and each item's place among them."""
    places: dict[T, int] = {}
    codes = np.fromiter((places.setdefault(item, len(places)) for item in items), np.int32)
    return list(places), codes


def plain_header(name: str) -> str:
    """`Patient ID`, `patientID` and `patient_id` are one name."""
    return re.sub(r"[\s_.:-]+", "", name).casefold()


@dataclass(frozen=True)
class Column:
    name: str  # its header, or else its number
    values: list[str]
    codes: np.ndarray  # [rows] places in `values`
    number: int = 0  # in its table, from 1

    @classmethod
    def stack(cls, parts: Sequence["Column | int"]) -> "Column":
        """One below the other. A number stands for that many blank cells."""
        first = next(part for part in parts if isinstance(part, Column))
        columns = [cls("", [""], np.zeros(part, np.int32)) if isinstance(part, int) else part for part in parts]
        if len(columns) == 1:
            return columns[0]
        values, places = factorise(value for column in columns for value in column.values)
        starts = np.cumsum([0, *(len(column.values) for column in columns)])
        codes = np.concatenate([places[start + each.codes] for start, each in zip(starts, columns, strict=False)])
        return replace(first, values=values, codes=codes)

    def is_called(self, pattern: re.Pattern[str]) -> bool:
        return bool(pattern.fullmatch(plain_header(self.name)))

    def take(self, rows: np.ndarray | slice) -> "Column":
        codes = self.codes[rows]
        is_used = np.bincount(codes, minlength=len(self.values)) > 0
        values = list(compress(self.values, is_used.tolist()))
        return replace(self, values=values, codes=(is_used.cumsum(dtype=np.int32) - 1)[codes])

    def map(self, function: Callable[[str], object]) -> np.ndarray:
        """[rows]: the function is called once for each different cell."""
        return np.array(list(map(function, self.values)))[self.codes]

    def cell(self, row: int) -> str:
        return self.values[self.codes[row]]
