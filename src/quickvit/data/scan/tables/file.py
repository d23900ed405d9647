"""Reads a file as a table. The photos that it names show its separator, its photo column and its header."""

import csv
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count, islice, zip_longest
from typing import NamedTuple

import numpy as np

from quickvit.data.parallel import chunks
from quickvit.data.scan.tables.column import Column, plain_header
from quickvit.data.scan.tables.photo_index import PhotoIndex, has_photo_extension, name_key
from quickvit.messages import UserError, require

MAX_BYTES, MAX_ROWS, MAX_COLUMNS = 200_000_000, 3_000_000, 5000
SEPARATORS = ",;\t| "
FIRST_ROWS, SAMPLED_ROWS, GLANCE_BYTES = 20, 1000, 2**17
RIVAL_SHARE = 0.9
PHOTO_HEADER = re.compile(r"(image|img|photo|picture|file)s?(name|id|path|file(name)?)?|f?name|path|id")
# What Excel saves in, by the language of Windows.
ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "cp1252", "cp1251", "gb18030", "cp932", "cp949", "big5"]


@dataclass(frozen=True)
class Table:
    path: str
    names: Column  # of the photos
    columns: list[Column]  # the others
    first_row: int  # as a spreadsheet numbers it
    has_header: bool

    def place(self, row: int) -> str:
        return f"{self.path}, row {self.first_row + row} ({self.names.cell(row)})"


class Shape(NamedTuple):
    found: int  # of the sampled rows, those that name a photo
    signs: tuple[bool, ...]  # that the column names photos, the strongest first
    separator: str
    photo_column: int
    rival: int | None = None  # another column that is as likely, and names other photos


def is_label_table(path: str, photos: PhotoIndex) -> bool:
    """From its start alone, since a data folder may hold large files of other kinds."""
    try:
        with open(path, "rb") as file:
            start = file.read(GLANCE_BYTES)
        lines = _lines(start[: start.rfind(b"\n")] if len(start) == GLANCE_BYTES else start)
    except OSError:
        return False
    sample = _sample(lines)
    shape = _find_shape(sample, photos)
    return bool(shape and shape.found >= max(2, min(len(sample), len(photos.paths)) / 4))


def read_table(path: str, photos: PhotoIndex) -> Table:
    lines = _read_lines(path)
    if not (shape := _find_shape(_sample(lines), photos)):
        start = "".join(f"\n    {line.decode().strip()[:100]}" for line in lines[:3])
        raise UserError(
            f"{path} needs a column that names photos in {photos.root}, such as {os.path.basename(photos.paths[0])}, "
            f"and a column beside it. Check --data-dir. The table begins:{start}"
        )
    if shape.rival is not None:
        raise UserError(
            f"columns {shape.photo_column + 1} and {shape.rival + 1} of {path} could each name the photos. Give the "
            "right one the header image, and the other a different one."
        )
    try:
        first_rows = list(islice(_rows(lines, shape.separator), FIRST_ROWS))
        header, skipped = _find_header(first_rows, shape.photo_column, photos)
        columns = _columns(path, islice(_rows(lines, shape.separator), skipped, None), len(lines), header)
    except csv.Error as error:
        raise UserError(f"{path} cannot be read as a table ({error}). Look for a quote that is not closed.") from error
    table = Table(path, columns.pop(shape.photo_column), columns, skipped + 1, bool(header))
    if header and len(columns) >= len(header) and any((extra := columns[len(header) - 1]).values):
        raise UserError(
            f"{table.place(int(extra.map(bool).argmax()))} has more cells than the header. Put quotes round a cell "
            "that holds the separator, or give every column a header."
        )
    return table


def _read_lines(path: str) -> list[bytes]:
    if path.lower().endswith((".xlsx", ".xls", ".ods", ".numbers", ".json", ".jsonl", ".parquet")):
        raise UserError(f"{path} is not a text table. Save it as a CSV, with a row for each photo.")
    too_large = f"{path} is over the limit for a table: {MAX_BYTES // 10**6} MB and {MAX_ROWS:,} rows. Cut it down."
    if os.path.getsize(path) > MAX_BYTES:
        raise UserError(too_large)
    with open(path, "rb") as file:
        contents = file.read()
    if max(contents.count(b"\n"), contents.count(b"\r")) > MAX_ROWS + FIRST_ROWS:
        raise UserError(too_large)
    if not (lines := _lines(contents)):
        raise UserError(f"{path} is empty, or is not text. Save it as a CSV in UTF-8.")
    return lines


def _lines(contents: bytes) -> list[bytes]:
    """In UTF-8, as bytes, which take less memory."""
    found = require("chardet", "a label table").detect(contents, max_bytes=MAX_BYTES, include_encodings=ENCODINGS)
    text = contents.decode(found["encoding"], "backslashreplace") if found["encoding"] else ""
    return text.encode().splitlines(keepends=True)


def _rows(lines: Iterable[bytes], separator: str) -> Iterator[list[str]]:
    return csv.reader(map(bytes.decode, lines), delimiter=separator, skipinitialspace=True)


def _sample(lines: list[bytes]) -> list[bytes]:
    """Spread over the file, since the folder may hold only some of its photos."""
    chosen = lines[:FIRST_ROWS] + lines[FIRST_ROWS :: len(lines) // SAMPLED_ROWS + 1]
    return [line[: csv.field_size_limit()] for line in chosen if line.strip()]


def _find_shape(lines: list[bytes], photos: PhotoIndex) -> Shape | None:
    shapes: dict[Shape, list[str]] = {}
    for separator in SEPARATORS:
        rows = [row[:MAX_COLUMNS] for line in lines for row in _rows([line], separator) if len(row) > 1]
        for number, cells in enumerate(zip_longest(*rows, fillvalue="")):
            # Repeats do not count, or a column of small numbers would seem to name 1.jpg and 2.jpg in every row.
            if found := photos.known(names := list(dict.fromkeys(map(str.strip, cells)))):
                headers = set(map(plain_header, filter(_is_photo_header, names[:3])))
                signs = has_photo_extension(found[0]), bool(headers - {"id"}), bool(headers)  # an id may count rows
                shapes[Shape(len(found), signs, separator, number)] = list(map(name_key, found))
    if not shapes:
        return None
    most = max(shape.found for shape in shapes)
    best = max((shape for shape in shapes if 2 * shape.found > most), key=lambda shape: (shape.signs, shape.found))
    equals = (each for each in shapes if (each.signs, each.separator) == (best.signs, best.separator))
    rivals = (each for each in equals if each.found > RIVAL_SHARE * best.found and shapes[each] != shapes[best])
    return best._replace(rival=next((each.photo_column for each in rivals), None))


def _is_photo_header(cell: str) -> bool:
    return bool(PHOTO_HEADER.fullmatch(plain_header(cell)))


def _find_header(rows: list[list[str]], photo_column: int, photos: PhotoIndex) -> tuple[list[str], int]:
    """The header, which may be empty, and how many rows stand above the first photo's."""

    def is_data(row: list[str]) -> bool:
        name = row[photo_column].strip()
        if photos.known([name]) or has_photo_extension(name):
            return not _is_photo_header(name)
        return " " not in name and bool(re.search(r"\d", name)) and any(row[:photo_column] + row[photo_column + 1 :])

    wide = [number for number, row in enumerate(rows) if len(row) > max(1, photo_column)]
    first = next((number for number in wide if is_data(rows[number])), len(rows))
    width = Counter(len(rows[number]) for number in wide).most_common(1)[0][0] if wide else 0
    ranks = [
        (_is_photo_header(rows[number][photo_column]), sum(map(bool, rows[number])), number)
        for number in wide
        if number < first
        and any(rows[number][1:])
        and (len(rows[number]) <= width or _is_photo_header(rows[number][0]))
    ]
    return ([cell.strip() for cell in rows[max(ranks)[2]]], max(ranks)[2] + 1) if ranks else ([], first)


def _columns(path: str, rows: Iterator[list[str]], most_rows: int, header: list[str]) -> list[Column]:
    places: list[dict[str, int]] = []
    codes: list[np.ndarray] = []
    done = 0
    for chunk in chunks(rows, 512):
        if (width := max(map(len, chunk))) > MAX_COLUMNS:
            raise UserError(f"{path} has {width:,} columns, and the limit is {MAX_COLUMNS:,}. Remove some.")
        for _ in range(len(codes), width):
            places.append(defaultdict(count(1).__next__, {"": 0}))
            codes.append(np.zeros(most_rows, np.int32))
        for number, cells in enumerate(zip_longest(*chunk, fillvalue="")):
            codes[number][done : done + len(chunk)] = np.fromiter(map(places[number].__getitem__, cells), np.int32)
        done += len(chunk)
    names = [name or str(number) for name, number in zip([*header, *[""] * len(codes)], count(1), strict=False)]
    return [Column(names[i], list(map(str.strip, places[i])), codes[i][:done], i + 1) for i in range(len(codes))]
