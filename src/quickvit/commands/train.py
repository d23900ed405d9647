"""train.py's arguments, and what it prints at the end."""

import argparse
import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from quickvit.analysis.pictures import attention_picture
from quickvit.analysis.report import write_report
from quickvit.commands.console import Parser
from quickvit.data.summary import summarise
from quickvit.files import write_text
from quickvit.inference.pytorch import Scorer
from quickvit.messages import UserError, notice
from quickvit.runtime import Runtime, Team
from quickvit.settings import TYPES, load_settings
from quickvit.training.loop import Trainer
from quickvit.training.outputs import Outputs
from quickvit.training.run import Run


def parse_arguments(defaults_file: Path, argv: list[str] | None) -> argparse.Namespace:
    parser = Parser(description="Train a Vision Transformer on folders of photos.", usage="%(prog)s [options]")
    parser.add_argument("--resume", action="store_true", help="continue from last.pth in output_dir")
    parser.add_argument("--check", action="store_true", help="stop after the data summary and samples.png")
    parser.add_settings(defaults_file)
    return parser.parse_args(argv)


@contextmanager
def start_run(defaults_file: Path, argv: list[str] | None = None) -> Iterator[Run]:
    args = parse_arguments(defaults_file, argv)
    flags = {name: value for name, value in vars(args).items() if name in TYPES}
    settings = load_settings(defaults_file, args.preset, args.config, flags)
    with ExitStack() as cleanup:
        team = Team.join()
        outputs = Outputs(Path(settings.run.output_dir), team)
        cleanup.callback(outputs.close)
        if team.from_leader(lambda: outputs.holds_a_run):
            outputs.claim()  # refuse a second run now, not after its photos are decoded
        resumed = None
        if args.resume:
            if not outputs.has("last.pth"):
                raise UserError(f"there is no last.pth in {outputs.folder}. Check --output-dir, or drop --resume.")
            resumed = outputs.load("last.pth")
            if not resumed.training:
                raise UserError("this last.pth holds no training state. Start from it with --pretrained.")
            flags["output_dir"] = settings.run.output_dir
            settings = load_settings(defaults_file, args.preset, args.config, flags, resumed.training["overrides"])
        runtime = Runtime.start(settings.run.device, settings.run.precision, team)
        yield Run(settings, runtime, outputs, resumed, args.check)
        team.leave()  # not after an error: the others may be waiting in a collective, and torchrun will end them


def report_results(trainer: Trainer) -> None:
    best, scores = trainer.score_best()
    if not trainer.team.is_leader:
        return
    folder, progress = trainer.outputs.folder, trainer.progress
    notice(f"{folder / 'best.pth'} is from epoch {progress.best_epoch}.")
    for split, result in scores.items():
        print(f"{split} {result}", flush=True)
    results: dict[str, object] = {"best_epoch": progress.best_epoch, "router_overlap": progress.router_overlap}
    results |= {split: result.as_dict() | {"mistakes": result.mistakes} for split, result in scores.items()}
    write_text(folder / "results.json", json.dumps(results, indent=2) + "\n")
    write_report(
        folder / "report.html",
        scores,
        best.preprocessing.view,
        best.temperature,
        partial(attention_picture, Scorer(best)),
        summarise(trainer.data),
        trainer.settings.flat(),
        progress.history,
    )
