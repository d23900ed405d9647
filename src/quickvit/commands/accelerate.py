"""`tools.py accelerate`: its checks, and its table and plot."""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from quickvit.analysis.promise import Plan, photos_needed
from quickvit.analysis.tradeoff import Point, markdown_table, write_plot
from quickvit.checkpoint import Checkpoint
from quickvit.data.dataset import PhotoFolder, load_datasets
from quickvit.data.summary import summarise
from quickvit.files import write_text
from quickvit.messages import UserError, notice
from quickvit.runtime import Runtime, Team
from quickvit.settings import Settings, checked_layer, load_settings
from quickvit.training.accelerate import MIN_SPEEDUP, Accelerator, Search, make_student
from quickvit.training.past_run import RUN_FILES, PastRun
from quickvit.training.run import check_folders
from quickvit.training.source import load_pretrained

MAX_LOSS_RANGE = (0.05, 50)
FROM_THE_RUN = ("val_fraction", "seed", "flip")  # so that val is what the original never trained on
TEACHING = {"optimizer": "adamw", "batch_size": 16, "frozen_fraction": 0.0, "max_grad_norm": 1.0, "weight_decay": 0.0}
UNUSED = {"lr": 1.0, "linear_fit": False, "epochs": 1, "mae_weight": 0.0, "router_epochs": 0}  # whatever config.py says


def run_accelerate(args: argparse.Namespace) -> None:
    weights = Path(args.weights)
    out, max_loss = args.out or weights.with_name("fast.pth"), args.max_loss / 100
    if not MAX_LOSS_RANGE[0] <= args.max_loss <= MAX_LOSS_RANGE[1]:
        raise UserError(f"--max-loss is {args.max_loss:g}. It is in points of accuracy: use 1 for 95% to 94%, say.")
    if (team := Team.join()).size > 1:
        raise UserError("accelerate runs in one process. Start it with python, not torchrun.")
    original = Checkpoint.load(weights)
    if original.is_accelerated:
        raise UserError(f"{weights} is already accelerated. Name the model that it was made from with --weights.")
    _check_output(out)
    run = PastRun.beside(weights, original.classes) if weights.name in RUN_FILES else None
    settings = _settings(args, run, out)
    runtime = Runtime.start(settings.run.device, settings.run.precision, team)
    student = make_student(original, load_pretrained(args.student))

    data = load_datasets(settings.data, original.preprocessing.view, settings.training.seed)
    notice(summarise(data))
    if changed := sorted(set(data.classes) ^ set(original.classes)):
        raise UserError(
            f"these photos and the model have different classes ({', '.join(changed[:10])}). Check --data-dir."
        )
    val = _unseen_photos(data.val, run)
    if len(val) < (needed := photos_needed(max_loss)):
        raise UserError(
            f"{len(val)} val photos are too few to promise --max-loss {args.max_loss:g}, so nothing was written. That "
            f"takes at least {needed}. Add photos that the model has never trained on, or allow more."
        )

    accelerator = Accelerator(original, data.train, val, settings, runtime)
    search = accelerator.search(student, bool(args.student), max_loss)
    page = _page(search, args.max_loss, str(runtime.device))
    print(page, end="", flush=True)
    if not (plan := search.chosen):
        raise UserError(
            f"nothing {MIN_SPEEDUP}x as fast is within --max-loss {args.max_loss:g}, so nothing was written."
        )
    fast = search.build(plan)
    scores, speed = accelerator.try_out(fast)
    if (speedup := speed * search.original_seconds) < MIN_SPEEDUP:
        raise UserError(
            f"timed on val, that is {speedup:.2f}x as fast. Under {MIN_SPEEDUP}x is not worth a loss, so nothing was "
            "written. Allow more, or try export --int8."
        )
    verdict = (
        f"\n{out} is {speedup:.2f}x as fast, measured on val, for an expected loss of {100 * plan.expected_loss:.2f} "
        f"points.\n\n- Before: val {search.original_scores}\n- After: val {scores}\n"
    )
    fast.save(out)
    write_text(out.with_name(f"{out.name}.md"), page + verdict)
    write_plot(out.with_name(f"{out.name}.svg"), _points(search), "expected accuracy, down to the margin")
    print(verdict, end="")
    if data.is_imbalanced:
        notice("The classes are imbalanced. The promise is about plain accuracy, so compare the balanced figures too.")


def _unseen_photos(val: PhotoFolder, run: PastRun | None) -> PhotoFolder:
    """Both models would get a photo right that they had learned, which would hide the loss."""
    is_learned = run.trained_on(val.photos.facts) if run else np.zeros(len(val), bool)
    if is_learned.any():
        notice(f"Leaving out {is_learned.sum():,} val photos that the model was trained on.")
    return val.subset(np.flatnonzero(~is_learned))


def _check_output(out: Path) -> None:
    if out.suffix.lower() != ".pth" or out.name.lower() in RUN_FILES:
        raise UserError(f"--out is {out}. Give it a name that ends in .pth, other than best.pth and last.pth.")
    if out.exists() and not Checkpoint.load(out, from_any_code=True).is_accelerated:
        raise UserError(f"{out} is a trained model, which would be overwritten. Name another file with --out.")
    nearest = next(folder for folder in out.absolute().parents if folder.exists())
    tempfile.TemporaryFile(dir=nearest).close()  # fail now, not after the search


def _settings(args: argparse.Namespace, run: PastRun | None, out: Path) -> Settings:
    if run:
        known = {name: run.settings[name] for name in (*FROM_THE_RUN, "cache_dir", "cache_gb")}
        known |= {"data_dir": run.data_dir} if run.data_dir else {}
    else:
        known = {"flip": False}  # left and right may matter
        notice("No last.pth tells what these weights were trained on. The promise holds only if val is new to them.")
    given = {name: value for name in ("data_dir", "device") if (value := getattr(args, name))}
    values = known | TEACHING | UNUSED | checked_layer(given | {"output_dir": str(out.parent)}, "a flag")
    settings = load_settings(args.scripts / "config.py", resumed={"copy": values})
    check_folders(settings)
    return settings


def _page(search: Search, max_points: float, device: str) -> str:
    def cells(plan: Plan) -> dict[str, str]:
        return {
            "First look": plan.first.name,
            "If unsure": f"{plan.second.name}, for {plan.second_looks:.0%}" if plan.second else "",
            "Photos/s": f"{1 / plan.seconds:,.1f} ({search.original_seconds / plan.seconds:.2f}x)",
            "Worst case": f"{search.original_seconds / plan.worst_seconds:.2f}x",
            "Expected loss": f"{100 * plan.expected_loss:.2f}",
            "With margin": f"{100 * plan.loss_bound:.2f}",
            "On val": f"{100 * plan.val_loss:.2f}",
            "Verdict": "chosen" if plan is search.chosen else "within the loss" if plan.is_within else "loses too much",
        }

    return (
        f"{markdown_table([cells(plan) for plan in search.plans])}\n\n"
        f"The original runs {1 / search.original_seconds:,.1f} photos/s on {device}. Losses are in points, and the one "
        f"with the margin must be within {max_points:g}. The worst case is the speed if every photo needs both looks.\n"
    )


def _points(search: Search) -> dict[str, list[Point]]:
    accuracy = search.original_scores.accuracy
    series = {"the original": [Point(1 / search.original_seconds, accuracy, accuracy, accuracy)]}
    for plan in search.plans:
        name = "; then ".join(t.name for t in (plan.first, plan.second) if t) + " (chosen)" * (plan is search.chosen)
        expected = accuracy - plan.expected_loss
        series[name] = [Point(1 / plan.seconds, expected, accuracy - plan.loss_bound, expected)]
    return series
