"""What all the commands share: argument errors and failures come out as one sentence."""

import argparse
import os
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from quickvit.messages import (
    OUT_OF_MEMORY,
    Stopped,
    UserError,
    first_line,
    is_out_of_memory,
    notice,
    printable,
    suggestion,
)
from quickvit.settings import NEED_NO_TRAINING, TYPES, Switch

DEFAULT_WEIGHTS = "weights/best.pth"


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help.")

    def parse_known_args(self, args: Sequence[str] | None = None, namespace: Any = None) -> Any:  # type: ignore[override]
        parsed, unknown = super().parse_known_args(args, namespace)
        if unknown:
            name = unknown[0].partition("=")[0]
            options = self._option_string_actions
            is_data = "--data-dir" in options and os.path.isdir(name)
            hint = f" Did you mean --data-dir {name}?" if is_data else suggestion(name, options)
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
            bare_flag: dict[str, Any] = {"nargs": "?", "const": True} if kind is Switch or name == "compile" else {}
            help_text = lines.get(name, "").replace("%", "%%")
            flag = f"--{name.replace('_', '-')}"
            group.add_argument(flag, default=argparse.SUPPRESS, metavar="X", help=help_text, **bare_flag)


def model_changes(args: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in NEED_NO_TRAINING}


def run_script(main: Callable[[], int | None]) -> NoReturn:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    warnings.filterwarnings("ignore", module="PIL")  # they name no file, and we report what matters ourselves
    try:
        status = main() or 0
        sys.stdout.flush()
    except Stopped as stop:
        notice(str(stop))
        status = 130
    except KeyboardInterrupt:
        status = _say("Interrupted.", 130)
    except UserError as error:
        status = _say(f"error: {error}", 1)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        status = _say(f"error: {OUT_OF_MEMORY}", 1)  # where fewer photos at a time would not help
    except BrokenPipeError:  # `| head` has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 1
    except OSError as error:
        status = _say(
            f"error: {error.strerror or first_line(error)}{f': {error.filename}' if error.filename else ''}.", 1
        )
    sys.exit(status)


def _say(text: str, status: int) -> int:
    print(*map(printable, text.split("\n")), sep="\n", file=sys.stderr)
    return status
