"""download, audit, evaluate, threshold, export, serve, sweep and accelerate; see --help."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).with_name("src")))  # so that a clone runs with no install

from quickvit.commands.console import run_script
from quickvit.commands.tools import make_parser


def main() -> None:
    args = make_parser(Path(__file__).parent).parse_args()
    args.run(args)


if __name__ == "__main__":
    run_script(main)
