"""Files of tensors and plain values: saved atomically, and read without running any pickle."""

import pickle
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from quickvit.files import FileInUse, SaveError, atomic_write, reading
from quickvit.messages import OUT_OF_RAM, UserError, is_out_of_ram


def write_tensors(path: Path, contents: dict[str, Any]) -> None:
    try:
        with atomic_write(path) as file:
            try:
                torch.save(contents, file)
            except RuntimeError as error:  # after a failed write, torch raises an error of its own on top
                raise error.__context__ or error from None
    except FileInUse:
        raise
    except SaveError as error:
        raise UserError(f"{error} Any earlier copy is intact.") from error
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_ram(error):
            raise
        raise UserError(f"could not save {path}: {OUT_OF_RAM} Any earlier copy is intact.") from error


def read_tensors(path: Path) -> Any:
    """What torch.save wrote, after checking the checksums that torch.load ignores."""
    try:
        with reading(path):
            _check_file(path)
            return torch.load(path, map_location="cpu", weights_only=True)
    except UserError:
        raise
    except pickle.UnpicklingError as error:
        raise UserError(f"{path} is not a quickvit checkpoint: it holds Python objects, which can run code.") from error
    except Exception as error:
        raise UserError(f"{path} is damaged or incomplete. Copy it again, or use another checkpoint.") from error


def _check_file(path: Path) -> None:
    if path.is_dir():
        raise UserError(f"{path} is a folder. Name the file, such as {path / 'best.pth'}.")
    if not path.is_file():
        with suppress(FileNotFoundError, NotADirectoryError):
            path.stat()  # raises if the file is only out of sight, in a folder that we may not enter
        raise UserError(f"there is no checkpoint at {path}. Train one first, or name another with --weights.")
    with path.open("rb") as file:
        if not b"PK".startswith(file.read(2)):
            raise UserError(f"{path} is not a quickvit checkpoint, nor any file that torch.save writes today.")
    with zipfile.ZipFile(path) as archive:
        if archive.testzip():
            raise zipfile.BadZipFile
