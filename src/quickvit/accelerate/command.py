"""`tools.py accelerate`: its checks, and what it prints and writes."""

import argparse
from dataclasses import replace
from pathlib import Path

from quickvit.accelerate.loss_bound import class_weights, photos_needed
from quickvit.accelerate.search import MIN_SPEEDUP, Accelerator, make_student
from quickvit.accelerate.table import search_points, search_table
from quickvit.analysis.tradeoff import write_plot
from quickvit.checkpoint import Checkpoint
from quickvit.files import write_text
from quickvit.messages import UserError
from quickvit.origin import stamp
from quickvit.pretrained.sources import load_pretrained
from quickvit.processes import ProcessGroup
from quickvit.runtime import Runtime
from quickvit.settings import (
    RunSettings,
    make_section,
)
from quickvit.training.past_run import check_output, load_its_photos, setting_values, with_seen_photos

MAX_LOSS_RANGE = (0.05, 50)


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
    if original.task.rule:
        raise UserError(f"{weights} has a threshold, which a faster model would not keep. Accelerate best.pth first.")
    check_output(out, is_replaceable=lambda old: old.is_accelerated and not old.task.rule)
    values = setting_values(args, weights, original)
    machine, seed, flip = make_section(RunSettings, values), values["seed"], values["flip"]
    runtime = Runtime.start(machine.device, machine.precision, processes)
    student = make_student(original, backbone := load_pretrained(args.student))

    # Both models would get a photo right that they had learned, which would hide the loss.
    seen = original.seen.merged(backbone.seen) if backbone else original.seen
    data = load_its_photos(original, values, seen, out.parent)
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
    fast = replace(accelerator.with_familiarity(search.build(plan), data), seen=data.seen, made_from=stamp(weights))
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
