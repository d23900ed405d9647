"""Writing a file so that a crash or a full disk leaves the old one whole, and saying why a file cannot be used."""

import csv
import errno
import io
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from quickvit.messages import OUT_OF_RAM, UserError, first_line, is_out_of_ram

REMEDIES: dict[int | None, str] = {
    errno.ENOSPC: "Free some space, or use another disk.",
    errno.EDQUOT: "Free some space, or use another disk.",
    errno.EFBIG: "Raise the limit on file size (ulimit -f), or use another disk.",
    errno.EACCES: "Check the permissions of the file and its folder, or use another place.",
    errno.EPERM: "Check the permissions of the file and its folder, or use another place.",
    errno.EROFS: "Use a place that can be written to.",
    errno.EISDIR: "Name a file, not a folder.",
    errno.ENOTDIR: "A file stands where its path needs a folder.",
}


class SaveError(OSError):
    """Its `filename` is the file that the user asked for. It is an OSError, so that a cache can go on without."""

    def __str__(self) -> str:
        return f"could not save {self.filename}: {cause_and_remedy(self)}"


def cause_and_remedy(error: OSError) -> str:
    return f"{error.strerror or first_line(error)}. {REMEDIES.get(error.errno, '')}".rstrip()


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Report what is the machine's fault, so that the caller can call the file damaged after any other error."""
    try:
        yield
    except Exception as error:
        if is_out_of_ram(error):
            raise UserError(f"could not read {path}: {OUT_OF_RAM}") from error
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):  # EINVAL: a seek to a bad offset
            raise UserError(f"could not read {path}: {cause_and_remedy(error)}") from error
        raise


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    partial = path.with_name(f".{path.name}.partial")
    try:
        with suppress(FileExistsError):  # a file has the folder's name, which the next line reports more clearly
            path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())  # or a power cut could keep the new name and lose the bytes
        partial.replace(path)
    except OSError as error:
        if error.filename and Path(error.filename) not in (partial, *path.parents):
            raise  # the caller failed on some other file
        raise SaveError(error.errno, error.strerror or first_line(error), str(path)) from error
    finally:
        with suppress(OSError):
            partial.unlink()


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode(errors="backslashreplace"))  # file names need not be valid Unicode


@contextmanager
def write_csv(
    path: Path, header: Iterable[str], encoding: str = "utf-8-sig"
) -> Iterator[Callable[[Iterable[object]], None]]:
    """Yields a function that writes one row."""
    with atomic_write(path) as file:
        # The byte-order mark is how Excel knows that the names are UTF-8.
        text = io.TextIOWrapper(file, encoding, errors="backslashreplace", newline="", write_through=True)
        writer = csv.writer(text)

        def write_row(cells: Iterable[object]) -> None:
            writer.writerow(spreadsheet_text(cell) if isinstance(cell, str) else cell for cell in cells)

        write_row(header)
        yield write_row
        text.detach()


def spreadsheet_text(text: str) -> str:
    """A leading apostrophe stops a spreadsheet from running a name such as =1+1 as a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r")) else text
