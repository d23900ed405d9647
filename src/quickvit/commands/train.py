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
from quickvit.messages import UserError, notice, require
from quickvit.metrics.scores import describe_gap
from quickvit.origin import made_files
from quickvit.processes import ProcessGroup
from quickvit.runtime import Runtime
from quickvit.settings import TYPES, load_settings
from quickvit.training.checks import check_folders, check_resumable
from quickvit.training.outputs import Outputs
from quickvit.training.recorder import Recorder
from quickvit.training.run import Run
from quickvit.training.state import TrainingState


def parse_arguments(defaults_file: Path, argv: list[str] | None) -> argparse.Namespace:
    parser = Parser(description="Train a Vision Transformer on folders of photos.", usage="%(prog)s [options]")
    parser.add_argument("--resume", action="store_true", help="continue from last.pth in output_dir")
    parser.add_argument("--check", action="store_true", help="stop after the data summary and samples.png")
    parser.add_settings(defaults_file)
    return parser.parse_args(argv)


@contextmanager
def start_run(defaults_file: Path, argv: list[str] | None, started_at: float) -> Iterator[Run]:
    args = parse_arguments(defaults_file, argv)
    flags = {name: value for name, value in vars(args).items() if name in TYPES}
    settings = load_settings(defaults_file, args.preset, args.config, flags)
    if not args.resume and all(map(settings.overrides.chosen.get, ("minutes", "epochs"))):
        raise UserError("minutes decides the number of epochs. Leave one of the two out.")
    with ExitStack() as cleanup:
        processes = ProcessGroup.join()
        outputs = Outputs(Path(settings.run.output_dir), processes)
        cleanup.callback(outputs.close)
        if processes.from_main(lambda: outputs.holds_a_run):
            outputs.claim()  # refuse a second run now, not after its photos are decoded
        resumed = state = None
        if args.resume:
            if not outputs.has("last.pth"):
                raise UserError(f"there is no last.pth in {outputs.folder}. Check --output-dir, or drop --resume.")
            resumed = outputs.load("last.pth")
            state = TrainingState.of(resumed)
            state.progress.is_paced |= "epochs" in flags  # epochs that are asked for now outrank the run's minutes
            flags["output_dir"] = settings.run.output_dir
            settings = load_settings(defaults_file, args.preset, args.config, flags, state.overrides)
        runtime = Runtime.start(settings.run.device, settings.run.precision, processes)
        check_folders(settings.data, outputs.folder)
        if settings.run.tensorboard:
            require("tensorboard", "the tensorboard setting")
        if state:
            check_resumable(state, settings, processes.size)
        yield Run(settings, runtime, outputs, args.check, started_at, resumed, state)
        processes.leave()  # not after an error: the others may be waiting in a collective, and torchrun will end them


def report_results(recorder: Recorder) -> None:
    best, scores = recorder.score_best()
    if not recorder.run.runtime.processes.is_main:
        return
    outputs, folder, progress = recorder.run.outputs, recorder.run.outputs.folder, recorder.progress
    source = f"is from epoch {progress.best_epoch}" if progress.best_epoch else "has the backbone as it was given"
    notice(f"{folder / 'best.pth'} {source}.")
    if recorder.run.resumed and recorder.best_val:
        for made in made_files(folder):
            notice(f"{made} is now older than best.pth. Make it again to get the new weights.")
    for split, result in scores.items():
        print(f"{split} {result}", flush=True)
    if gap := describe_gap(scores):
        notice(gap)
    results: dict[str, object] = {"best_epoch": progress.best_epoch, "router_overlap": progress.router_overlap}
    results |= {split: result.as_dict() | {"mistakes": result.mistakes} for split, result in scores.items()}
    outputs.write(lambda: write_text(folder / "results.json", json.dumps(results, indent=2) + "\n"))
    report = partial(
        write_report,
        folder / "report.html",
        scores,
        best.preprocessing.view,
        best.temperature,
        best.task.cutoffs,
        partial(attention_picture, Scorer(best)),
        summarise(recorder.data),
        recorder.run.settings.flat(),
        progress.history,
    )
    outputs.write(report)
    outputs.finish()
