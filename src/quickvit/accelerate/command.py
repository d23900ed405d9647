"""`tools.py accelerate`: its checks, and what it prints and writes."""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from quickvit.accelerate.loss_bound import class_weights, photos_needed
from quickvit.accelerate.search import MIN_SPEEDUP, Accelerator, make_student
from quickvit.accelerate.table import search_points, search_table
from quickvit.analysis.tradeoff import write_plot
from quickvit.checkpoint import Checkpoint
from quickvit.data.dataset import load_datasets
from quickvit.data.scan.layout import ScanOptions
from quickvit.data.seen import PARTIAL_RECORD
from quickvit.data.summary import summarise
from quickvit.files import write_text
from quickvit.messages import UserError, notice
from quickvit.origin import stamp
from quickvit.pretrained.sources import load_pretrained
from quickvit.processes import ProcessGroup
from quickvit.runtime import Runtime
from quickvit.settings import (
    DataSettings,
    RunSettings,
    TrainingSettings,
    ViewSettings,
    checked_layer,
    make_section,
    read_config,
)
from quickvit.training.checks import check_folders
from quickvit.training.past_run import RUN_FILES, PastRun, with_seen_photos

MAX_LOSS_RANGE = (0.05, 50)
FROM_THE_RUN = ("val_fraction", "seed", "flip", "cache_dir", "cache_gb", *ScanOptions._fields)


def run_accelerate(args: argparse.Namespace) -> None:
    weights = Path(args.weights)
    out, max_loss = args.out or weights.with_name("fast.pth"), args.max_loss / 100
    if not MAX_LOSS_RANGE[0] <= args.max_loss <= MAX_LOSS_RANGE[1]:
        raise UserError(f"--max-loss is {args.max_loss:g}. It is in points of accuracy: use 1 for 95% to 94%, say.")
    if (processes := ProcessGroup.join()).size > 1:
        raise UserError("accelerate runs in one process. Start it with python, not torchrun.")
    original = with_seen_photos(Checkpoint.load(weights), weights)
    if original.is_accelerated:
        raise UserError(f"{weights} is already accelerated. Name the model that it was made from with --weights.")
    _check_output(out)
    run = PastRun.beside(weights, original.classes) if weights.name in RUN_FILES else None
    values = _setting_values(args, run)
    data_settings, machine = make_section(DataSettings, values), make_section(RunSettings, values)
    seed, flip = make_section(TrainingSettings, values).seed, make_section(ViewSettings, values).flip
    check_folders(data_settings, out.parent)
    runtime = Runtime.start(machine.device, machine.precision, processes)
    student = make_student(original, backbone := load_pretrained(args.student))

    # Both models would get a photo right that they had learned, which would hide the loss.
    seen = original.seen.merged(backbone.seen) if backbone else original.seen
    if not seen.is_complete:
        notice(PARTIAL_RECORD)
    data = load_datasets(data_settings, original.preprocessing.view, seed, seen, original.classes)
    notice(summarise(data))
    if changed := sorted(set(data.classes) ^ set(original.classes)):
        raise UserError(
            f"these photos and the model have different classes ({', '.join(changed[:10])}). Check --data-dir."
        )
    if data.task.is_multi_label != original.task.is_multi_label:
        raise UserError("of these photos and the model, only one has several labels a photo. Check --data-dir.")
    val, is_balanced = data.val, data.is_imbalanced
    if len(val) < (needed := photos_needed(max_loss, class_weights(val.class_counts, is_balanced).max())):
        rare = " in these class proportions, since a rare class counts as much as any other" * is_balanced
        raise UserError(
            f"{len(val)} val photos are too few for --max-loss {args.max_loss:g}, so nothing was written. That "
            f"takes at least {needed}{rare}. Add photos that the model has never trained on, or allow more."
        )

    accelerator = Accelerator(original, data.train, val, runtime, flip is not False, seed, is_balanced)
    search = accelerator.search(student, bool(args.student), max_loss)
    page = search_table(search, args.max_loss, str(runtime.device))
    print(page, end="", flush=True)
    if not (plan := search.chosen):
        raise UserError(
            f"nothing {MIN_SPEEDUP}x as fast is within --max-loss {args.max_loss:g}, so nothing was written."
        )
    fast = replace(search.build(plan), seen=data.seen, made_from=stamp(weights))
    scores, speed = accelerator.try_out(fast)
    if (speedup := speed * search.original_seconds) < MIN_SPEEDUP:
        raise UserError(
            f"timed on val, that is {speedup:.2f}x as fast. Under {MIN_SPEEDUP}x is not worth a loss, so nothing was "
            "written. Allow more, or try export --int8."
        )
    verdict = (
        f"\n{out} is {speedup:.2f}x as fast, measured on val, for an expected loss of {100 * plan.expected_loss:.2f} "
        f"points of {search.measure}.\n\n- Before: val {search.original_scores}\n- After: val {scores}\n"
    )
    fast.save(out)
    write_text(out.with_name(f"{out.name}.md"), page + verdict)
    write_plot(
        out.with_name(f"{out.name}.svg"), search_points(search), f"expected {search.measure}, down to the loss bound"
    )
    print(verdict, end="")


def _check_output(out: Path) -> None:
    if out.suffix.lower() != ".pth" or out.name.lower() in RUN_FILES:
        raise UserError(f"--out is {out}. Give it a name that ends in .pth, other than best.pth and last.pth.")
    if out.exists() and not Checkpoint.load(out, from_any_code=True).is_accelerated:
        raise UserError(f"{out} is a trained model, which would be overwritten. Name another file with --out.")
    nearest = next(folder for folder in out.absolute().parents if folder.exists())
    tempfile.TemporaryFile(dir=nearest).close()  # fail now, not after the search


def _setting_values(args: argparse.Namespace, run: PastRun | None) -> dict[str, Any]:
    """config.py's, then those that the original was trained with, then the flags. Training's recipe is not read."""
    values, _ = read_config(args.scripts / "config.py")
    if run:
        values |= {name: run.settings.get(name) for name in FROM_THE_RUN}
        values |= {"data_dir": run.data_dir} if run.data_dir else {}
    else:
        values["flip"] = False  # left and right may matter
    given = {name: value for name in ("data_dir", "labels", "label_column", "device") if (value := getattr(args, name))}
    return values | checked_layer(given, "a flag")
