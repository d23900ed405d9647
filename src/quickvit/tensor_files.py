"""Files of tensors and plain values: saved atomically, and read without running any pickle."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from quickvit.files import atomic_write
from quickvit.messages import UserError, first_line


def write_tensors(path: Path, contents: dict[str, Any]) -> None:
    try:
        with atomic_write(path) as file:
            torch.save(contents, file)
    except (OSError, RuntimeError) as error:  # torch reports a full disk as a RuntimeError
        cause = first_line(error.__context__ or error)
        raise UserError(f"could not save {path}: {cause}. Any earlier copy is intact; free some space.") from error


def read_tensors(path: Path) -> Any:
    """What torch.save wrote, after checking the checksums that torch.load ignores."""
    if path.is_dir():
        raise UserError(f"{path} is a folder. Name the file, such as {path / 'best.pth'}.")
    if not path.is_file():
        raise UserError(f"there is no checkpoint at {path}. Train one first, or name another with --weights.")
    with path.open("rb") as file:
        if not b"PK".startswith(file.read(2)):
            raise UserError(f"{path} is not a quickvit checkpoint, nor any file that torch.save writes today.")
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():
                raise zipfile.BadZipFile
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UserError(f"{path} is not a quickvit checkpoint: it holds Python objects, which can run code.") from error
    except Exception as error:
        raise UserError(f"{path} is damaged or incomplete. Copy it again, or use another checkpoint.") from error
