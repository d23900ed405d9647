"""What all the commands share: argument errors and failures come out as one sentence."""

import argparse
import atexit
import errno
import gc
import os
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn, TextIO

from quickvit.files import SaveError, cause_and_remedy
from quickvit.messages import (
    OUT_OF_MEMORY,
    OUT_OF_RAM,
    Stopped,
    UserError,
    is_out_of_memory,
    is_out_of_ram,
    notice,
    printable,
    quoted,
    suggestion,
)
from quickvit.settings import LISTS, NEED_NO_TRAINING, TYPES, Switch, from_home

DEFAULT_WEIGHTS = "weights/best.pth"


class Collect(argparse.Action):
    """For a flag that may be given several times."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, option_string: Any = None) -> None:
        setattr(namespace, self.dest, ";".join(filter(None, [getattr(namespace, self.dest, None), value])))


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help.")

    def parse_known_args(self, args: Sequence[str] | None = None, namespace: Any = None) -> Any:  # type: ignore[override]
        parsed, unknown = super().parse_known_args([*map(from_home, sys.argv[1:] if args is None else args)], namespace)
        if unknown:
            name = unknown[0].partition("=")[0]
            options = self._option_string_actions
            is_data = "--data-dir" in options and os.path.isdir(name)
            hint = f" Did you mean --data-dir {quoted(name)}?" if is_data else suggestion(name, options)
            raise UserError(f"{name} is not an option.{hint} See --help.")
        return parsed, unknown

    def add_model_options(self) -> None:
        self.add_argument("--weights", default=DEFAULT_WEIGHTS, metavar="FILE", help=f"default: {DEFAULT_WEIGHTS}")
        self.add_argument("--image-size", type=int, metavar="PIXELS", help="another size than it was trained at")
        self.add_argument("--merge-tokens", type=int, metavar="R", help="merge this many tokens in each block")
        self.add_argument("--prune-keep", type=float, metavar="SHARE", help="three times, keep this share of tokens")

    def add_settings(self, defaults_file: Path) -> None:
        self.add_argument("--preset", metavar="NAME", help="a recipe from the end of config.py, such as finetune")
        self.add_argument("--config", type=Path, metavar="FILE", help="a Python file of settings")
        group = self.add_argument_group("settings, with their lines in config.py")
        source = defaults_file.read_text(encoding="utf-8-sig", errors="replace") if defaults_file.exists() else ""
        lines = dict(re.findall(r"^(\w+) *= *(.*)", source, re.MULTILINE))
        for name, kind in TYPES.items():
            options: dict[str, Any] = (
                {"nargs": "?", "const": True} if kind is Switch or name in ("flip", "compile") else {}
            )
            help_text = lines.get(name, "").replace("%", "%%")
            flag = f"--{name.replace('_', '-')}"
            options |= {"action": Collect} if name in LISTS else {}
            group.add_argument(flag, default=argparse.SUPPRESS, metavar="X", help=help_text, **options)


def model_changes(args: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in NEED_NO_TRAINING}


class Stream:
    """Standard output or error. Once its reader has left, as `head` does, the command goes on and writes its files."""

    def __init__(self, stream: TextIO, title: str) -> None:
        self.stream, self.title, self.has_reader = stream, title, True

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        self._attempt(self.stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._attempt(self.stream.flush)

    def _attempt(self, action: Callable[..., object], *args: str) -> None:
        try:
            action(*args)
        except OSError as error:
            self.has_reader = False
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self.stream.fileno())
            if error.errno not in (errno.EPIPE, errno.EINVAL):  # Windows reports a closed pipe as EINVAL
                raise SaveError(error.errno, error.strerror, self.title) from error


def output_has_reader() -> bool:
    return getattr(sys.stdout, "has_reader", True)


def run_script(main: Callable[[], int | None]) -> NoReturn:
    if not isinstance(sys.stdout, Stream):  # the `quickvit` command runs a script that comes here again
        sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
        sys.stdout, sys.stderr = Stream(sys.stdout, "standard output"), Stream(sys.stderr, "standard error")
        atexit.register(_leave_quickly)
    warnings.filterwarnings("ignore", module="PIL")  # they name no file, and we report what matters ourselves
    try:
        status = main() or 0
        sys.stdout.flush()
    except Stopped as stop:
        notice(str(stop))
        status = 130
    except KeyboardInterrupt:
        status = _say("Interrupted.", 130)
    except Exception as error:
        if not (sentence := _explain(error)):
            raise
        status = _say(f"error: {sentence}", 1)
    sys.exit(status)


def _leave_quickly() -> None:
    """Python would spend most of a second searching torch's objects for garbage."""
    if "triton" in sys.modules:  # it prints pages about leaks unless its objects are collected
        gc.unfreeze()
    else:
        gc.freeze()


def _explain(error: Exception) -> str | None:
    """None for a bug, which keeps its traceback."""
    if isinstance(error, UserError | SaveError):
        return str(error)
    if is_out_of_ram(error):
        return OUT_OF_RAM
    if isinstance(error, RuntimeError) and is_out_of_memory(error):
        return OUT_OF_MEMORY  # where fewer photos at a time would not help
    if isinstance(error, OSError):
        return (
            f"could not use {error.filename}: {cause_and_remedy(error)}" if error.filename else cause_and_remedy(error)
        )
    return None


def _say(text: str, status: int) -> int:
    print(*map(printable, text.split("\n")), sep="\n", file=sys.stderr)
    return status
