"""Writing a file so that a crash or a full disk leaves the old one whole, and saying why a file cannot be used."""

import csv
import errno
import io
import os
import time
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

WINDOWS_DENIED, WINDOWS_IN_USE = 5, 32  # replacing an open file gives the first, and moving it the second
PAUSES = (0.02, 0.1, 0.4)  # seconds; a virus scanner holds a new file only for a moment


class SaveError(OSError):
    """Its `filename` is the file that the user asked for. It is an OSError, so that a cache can go on without."""

    def __str__(self) -> str:
        return f"could not save {self.filename}: {cause_and_remedy(self)}"


class FileInUse(SaveError):
    """Windows cannot replace a file that some program has open. The new version has been kept beside it."""

    def __str__(self) -> str:
        path = Path(self.filename)
        return f"{path} is open in another program, so its new version is in {newest(path).name}. Close {path.name}."


def waiting_names(path: Path) -> list[Path]:
    """There are several, since the user may open those too."""
    return [path.with_stem(f"{path.stem}.waiting{number}") for number in ("", *range(2, 6))] if path.name else []


def newest(path: Path) -> Path:
    """The file, or a later version that is waiting to replace it."""
    if not (waiting := list(filter(os.path.isfile, waiting_names(path)))):
        return path
    return max([*waiting, *filter(os.path.isfile, [path])], key=lambda each: each.stat().st_mtime_ns)


def move_unless_in_use(source: Path, target: Path) -> bool:
    """False if another program has either file open."""
    for pause in (0, *PAUSES):
        time.sleep(pause)
        try:
            source.replace(target)
            return True
        except PermissionError as error:
            is_writable = os.access(target if target.is_file() else source, os.W_OK) and not target.is_dir()
            if not (getattr(error, "winerror", None) in (WINDOWS_DENIED, WINDOWS_IN_USE) and is_writable):
                raise
    return False


def cause_and_remedy(error: OSError) -> str:
    if getattr(error, "winerror", None) == WINDOWS_IN_USE:
        return "it is open in another program. Close it, and try again."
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
        places = [path, *waiting_names(path)]
        if not (place := next((each for each in places if move_unless_in_use(partial, each)), None)):
            raise OSError(errno.EBUSY, "it is open in another program, so close it")
        for outdated in (each for each in places[1:] if each != place):
            with suppress(OSError):
                outdated.unlink()
        if place != path:
            raise FileInUse(errno.EBUSY, "in use", str(path))
    except FileInUse:
        raise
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
