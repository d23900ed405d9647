"""What all the commands share: argument errors and failures come out as one sentence."""

import argparse
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from quickvit.messages import Stopped, UserError, first_line, notice, printable, suggestion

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
