"""How quickvit talks to its user: errors with a cause and a remedy, notices and progress bars."""

import difflib
import importlib
import os
import re
import shlex
import sys
from collections.abc import Iterable
from types import ModuleType

from tqdm import tqdm

IS_FIRST_PROCESS = os.environ.get("RANK", "0") == "0"  # under torchrun, only one process speaks
OUT_OF_MEMORY = (
    "the GPU is out of memory. Stop other programs on it (nvidia-smi lists them), or use a smaller model or image_size."
)
OUT_OF_RAM = (
    "this machine is out of memory (RAM). Close other programs, raise any memory limit (ulimit -v, docker --memory), "
    "or use a smaller model, image_size or batch_size."
)
DLL_REMEDY = "Install Microsoft's Visual C++ Redistributable (x64). If you have it, reinstall the package."
RAM_ERROR = re.compile(  # in the words of PyTorch, C++, ONNX Runtime, the system, and its loader of libraries
    r"DefaultCPUAllocator|bad.alloc|Could not allocate bytes|Cannot allocate memory|failed to map segment"
)


class UserError(Exception):
    """A problem that the user can fix. The scripts print it as a sentence, with no traceback."""


class Stopped(Exception):
    """A run was asked to stop, and has been saved."""


def printable(text: str) -> str:
    """Spell out the control characters in a file or class name, which a terminal would obey."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], text)


def quoted(argument: object) -> str:
    """For a command that the user may copy. Windows' cmd.exe passes single quotes on as part of the text."""
    text = str(argument)
    if sys.platform != "win32":
        return shlex.quote(text)
    if re.fullmatch(r"[\w.:/\\-]+", text):
        return text
    return '"' + re.sub(r'\\*"|\\+$', lambda match: 2 * match[0], text) + '"'  # a \ before a quote would escape it


def notice(text: str) -> None:
    if IS_FIRST_PROCESS:
        tqdm.write("\n".join(map(printable, text.split("\n"))), file=sys.stderr)


def progress_bar(label: str, total: int | None, initial: int = 0) -> tqdm:
    """A bar that counts photos, on a terminal only, so that log files stay readable."""
    hidden = None if IS_FIRST_PROCESS else True
    return tqdm(desc=label, total=total, initial=initial, unit=" photos", leave=False, disable=hidden, delay=0.5)


def suggestion(name: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def first_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")


def is_out_of_memory(error: BaseException) -> bool:
    """By its words too: the compiler wraps PyTorch's own error, and MPS, cuBLAS and cuDNN do not use it."""
    return bool(re.search("OutOfMemory|out of memory|_ALLOC(ATION)?_FAILED", repr(error)))


def is_out_of_ram(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or bool(RAM_ERROR.search(str(error)))


def require(module: str, purpose: str, install: str | None = None) -> ModuleType:
    """Import a package that only one feature needs. `install` names all that it needs, if that is more than one."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        if is_out_of_ram(error):
            raise
        if not isinstance(error, ModuleNotFoundError):
            remedy = DLL_REMEDY if "DLL load failed" in str(error) else "Reinstall it."
            raise UserError(f"{module} is installed, but does not load ({first_line(error)}). {remedy}") from error
        package = (error.name or module).partition(".")[0].replace("_", "-")
        raise UserError(f"{purpose} needs {package}. Run: pip install {install or package}") from error
