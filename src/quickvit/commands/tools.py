"""tools.py's commands. Each imports its machinery only when it runs."""

import argparse
import json
from dataclasses import replace
from pathlib import Path

from quickvit.commands.console import DEFAULT_WEIGHTS, Collect, Parser, model_changes
from quickvit.messages import UserError, notice, quoted, require


def make_parser(scripts: Path) -> Parser:
    """`scripts` is the folder of config.py and train.py."""
    parser = Parser(
        description="Fetch or audit data; evaluate, export, serve or speed up a trained model; compare cheaper ones."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    command = commands.add_parser("download", help="lay out a public data set, or draw the demo's")
    command.add_argument("name", metavar="NAME", help="pets, pets-cat-dog, food101, dtd, cifar100 or demo")
    command.add_argument("--out", type=Path, metavar="DIR", help="default: data/NAME, or demo/data for the demo")
    command.set_defaults(run=download)

    command = commands.add_parser("evaluate", help="score a model on labelled photos, and write a report")
    command.add_argument("folder", metavar="DIR", help="holds class folders, or photos and a table; or the table")
    add_table_options(command, "one in DIR", "the one that holds the model's classes")
    command.add_argument("--group", metavar="X", help="as for train.py: a group with a training photo is scored apart")
    command.add_model_options()
    command.add_argument("--device", default="auto", help="auto, cpu, mps, cuda or cuda:N")
    command.add_argument("--json", action="store_true", help="print one JSON object")
    command.add_argument("--report", type=Path, metavar="FILE", help="default: an .html beside the weights")
    command.set_defaults(run=evaluate)

    command = commands.add_parser("audit", help="find wrong labels, and odd, blank or blurred photos")
    add_run_options(command)
    command.add_argument(
        "--pretrained", metavar="NAME", help="the backbone to judge with; default: the run's, or DINOv2-S"
    )
    command.set_defaults(run=audit, scripts=scripts)

    command = commands.add_parser("threshold", help="make a model catch a chosen share of one class")
    command.add_argument("name", metavar="CLASS")
    command.add_argument("--recall", type=float, required=True, metavar="SHARE", help="0.95 catches 95%% of the class")
    add_run_options(command)
    command.add_argument("--out", type=Path, metavar="FILE", help="default: threshold.pth beside the weights")
    command.set_defaults(run=threshold, scripts=scripts)

    command = commands.add_parser("export", help="write one ONNX file, checked against PyTorch")
    command.add_model_options()
    command.add_argument("--out", type=Path, metavar="FILE", help="default: an .onnx beside the weights")
    kinds = command.add_mutually_exclusive_group()
    kinds.add_argument("--int8", dest="kind", action="store_const", const="int8", help="quantise, for a CPU")
    kinds.add_argument("--fp16", dest="kind", action="store_const", const="fp16", help="half precision, for TensorRT")
    command.add_argument("--data-dir", metavar="DIR", help="real photos to check on; default: the folder of its run")
    command.set_defaults(run=export, kind="fp32")

    command = commands.add_parser("serve", help="classify photos on a web page, and over HTTP")
    command.add_model_options()
    command.add_argument("--device", default="auto", help="auto, cpu, mps, cuda or cuda:N")
    command.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1, this machine only; 0.0.0.0 is anyone")
    command.add_argument("--port", type=int, default=8000, help="default: 8000; 0 takes any that is free")
    command.set_defaults(run=serve)

    command = commands.add_parser("sweep", help="train and compare cheaper variants of one recipe")
    command.add_argument("--variants", nargs="+", metavar="NAME", help="such as: half-size ste+mae merge+untrained")
    command.add_argument("--resume", action="store_true", help="continue the sweep in output_dir, with its settings")
    command.add_settings(scripts / "config.py")
    command.set_defaults(run=sweep, scripts=scripts)

    command = commands.add_parser("accelerate", help="make the fastest model within the accuracy that you can spare")
    add_run_options(command)
    command.add_argument("--max-loss", type=float, default=1.0, metavar="POINTS", help="of accuracy; default: 1")
    command.add_argument("--student", metavar="NAME", help="a smaller backbone to move to, or none; default: try tiny")
    command.add_argument("--unlabelled", metavar="DIR", help="more photos like yours, which tighten the loss bound")
    command.add_argument("--out", type=Path, metavar="FILE", help="default: fast.pth beside the weights")
    command.set_defaults(run=accelerate, scripts=scripts)
    return parser


def add_table_options(command: Parser, table: str, column: str) -> None:
    command.add_argument("--labels", action=Collect, metavar="TABLE", help=f"a CSV of labels; default: {table}")
    command.add_argument("--label-column", action=Collect, metavar="NAME", help=f"default: {column}")


def add_run_options(command: Parser) -> None:
    """For a command that goes back to the photos that a model was trained on."""
    command.add_argument("--weights", default=DEFAULT_WEIGHTS, metavar="FILE", help=f"default: {DEFAULT_WEIGHTS}")
    command.add_argument("--data-dir", metavar="DIR", help="default: the photos that it was trained on")
    add_table_options(command, "as it was trained", "as it was trained")
    command.add_argument("--device", help="auto, cpu, mps, cuda or cuda:N")


def download(args: argparse.Namespace) -> None:
    from quickvit.datasets.download import download_set

    is_demo = args.name == "demo"
    folder = args.out or Path("demo/data" if is_demo else f"data/{args.name}")
    download_set(args.name, folder)
    print(folder)
    notice(f"Next: python train.py --preset {'demo' if is_demo else 'probe'} --data-dir {quoted(folder)}")


def evaluate(args: argparse.Namespace) -> None:
    from quickvit.analysis.evaluation import score_folder
    from quickvit.analysis.report import write_report
    from quickvit.commands.infer import load_classifier, painter
    from quickvit.data.scan.layout import ScanOptions
    from quickvit.data.seen import PARTIAL_RECORD

    if Path(args.folder).is_file():
        args.labels, args.folder = args.folder, str(Path(args.folder).parent)
    weights = Path(args.weights)
    report = args.report or weights.with_name(f"{'evaluation' if weights.name == 'best.pth' else weights.name}.html")
    if report.suffix.lower() != ".html":
        raise UserError(f"--report is {report}. Give it a name that ends in .html.")
    folder = Path(args.folder).resolve()
    if report.resolve().is_relative_to(folder) and not weights.resolve().is_relative_to(folder):
        raise UserError(f"{report} is inside {args.folder}, where nothing is ever written. Move it with --report.")
    classifier = load_classifier(args)
    engine, seen = classifier.engine, classifier.engine.seen
    if seen.is_empty and weights.suffix.lower() != ".onnx":  # which must not import torch
        from quickvit.checkpoint import Checkpoint
        from quickvit.training.past_run import with_seen_photos

        seen = with_seen_photos(Checkpoint.load(weights), weights).seen
    fresh, trained_on, speed, findings = score_folder(engine, args.folder, seen, ScanOptions.of(vars(args)))
    scores = {name: part for name, part in ((args.folder, fresh), ("photos that it trained on", trained_on)) if part}
    lines = [f"{sum(len(part.labels) for part in scores.values()):,} photos in {args.folder}.", *findings.describe()]
    if not seen.is_complete:
        lines.append(PARTIAL_RECORD)
    if trained_on:
        lines.append(f"Scored apart, since the model trained on them or on their twins or groups: {trained_on}.")
    notice(summary := "\n".join(lines))
    if args.json:
        headline = fresh.as_dict() if fresh else dict.fromkeys(next(iter(scores.values())).as_dict()) | {"images": 0}
        print(json.dumps(headline | {"images_per_second": speed, "trained_on": trained_on and trained_on.as_dict()}))
    else:
        print(f"{fresh}, {speed:,.1f} photos/s" if fresh else "No score: none of these photos is new to the model.")
    settings = {"weights": args.weights, **vars(engine.preprocessing)}
    paint = painter(classifier, "attention")
    write_report(report, scores, classifier.view, engine.temperature, engine.task.cutoffs, paint, summary, settings, [])


def export(args: argparse.Namespace) -> None:
    from quickvit.checkpoint import Checkpoint
    from quickvit.data.scan.layout import ScanOptions
    from quickvit.export.model import export_model
    from quickvit.origin import stamp
    from quickvit.training.past_run import PastRun, with_seen_photos

    weights = Path(args.weights)
    checkpoint = with_seen_photos(Checkpoint.load(weights), weights).changed(**model_changes(args))
    checkpoint = replace(checkpoint, made_from=checkpoint.made_from or stamp(weights))
    stem = weights.stem if checkpoint.is_accelerated or checkpoint.task.rule else "model"  # the original's export stays
    out = args.out or weights.with_name(f"{stem}.onnx" if args.kind == "fp32" else f"{stem}-{args.kind}.onnx")
    if out.suffix.lower() != ".onnx":
        raise UserError(f"--out is {out}. Give it a name that ends in .onnx, which is how infer.py knows it.")
    run = None if args.data_dir else PastRun.beside(weights, checkpoint.classes)
    data_dir = run.data_dir if run else args.data_dir
    agreement = export_model(checkpoint, args.kind, data_dir, ScanOptions.of(run.settings if run else {}), out)
    print(f"{out}: {out.stat().st_size / 1e6:.1f} MB, {agreement}")


def audit(args: argparse.Namespace) -> None:
    from quickvit.audit.command import run_audit

    run_audit(args, DEFAULT_WEIGHTS)


def threshold(args: argparse.Namespace) -> None:
    from quickvit.threshold.command import run_threshold

    run_threshold(args)


def serve(args: argparse.Namespace) -> None:
    for package in ("starlette", "uvicorn", "python_multipart"):
        require(package, "serve", install="starlette uvicorn python-multipart")
    from quickvit.commands.infer import load_classifier, painter
    from quickvit.serve.command import listen, run_server

    with listen(args.host, args.port) as listener:  # a port that is taken fails before the model is loaded
        classifier = load_classifier(args)
        run_server(listener, classifier, painter(classifier, "attention"))


def sweep(args: argparse.Namespace) -> None:
    from quickvit.sweep.command import run_sweep

    run_sweep(args)


def accelerate(args: argparse.Namespace) -> None:
    from quickvit.accelerate.command import run_accelerate

    run_accelerate(args)
