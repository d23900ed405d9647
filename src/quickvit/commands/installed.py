"""The `quickvit` command. It runs the very scripts that a clone has at its root."""

import runpy
import sys
from pathlib import Path

from quickvit.commands.console import run_script
from quickvit.messages import UserError, suggestion

PACKAGE = Path(__file__).parents[1]
SCRIPTS = PACKAGE / "scripts" if (PACKAGE / "scripts").is_dir() else PACKAGE.parents[1]  # a wheel, or a clone
TOOLS = ("download", "evaluate", "audit", "threshold", "export", "serve", "sweep", "accelerate")
COMMANDS = ("init", "train", "infer", *TOOLS)


def dispatch() -> None:
    command, *arguments = sys.argv[1:] or ["--help"]
    if command in ("-h", "--help") or (command == "init" and arguments):
        print(f"usage: quickvit {{{','.join(COMMANDS)}}} ...\n\ninit writes a config.py. The others each take --help.")
    elif command == "init":
        if Path("config.py").exists():
            raise UserError("config.py already exists here. Move it away to get a fresh one.")
        Path("config.py").write_bytes((SCRIPTS / "config.py").read_bytes())
        print("Wrote config.py. Edit it, then run: quickvit train --config config.py")
    elif command in COMMANDS:
        script, sys.argv[1:] = ("tools", sys.argv[1:]) if command in TOOLS else (command, arguments)
        runpy.run_path(str(SCRIPTS / f"{script}.py"), run_name="__main__")
    else:
        raise UserError(f"{command} is not a command.{suggestion(command, COMMANDS)} Commands: {', '.join(COMMANDS)}.")


def main() -> None:
    run_script(dispatch)
