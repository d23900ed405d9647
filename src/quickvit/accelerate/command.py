"""`tools.py accelerate`: its checks, and what it prints and writes."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any

from quickvit.accelerate.checking import MAX_PHOTOS, CheckingSet
from quickvit.accelerate.int8 import Int8Model, make_int8
from quickvit.accelerate.loss_bound import Plan, photos_needed, typical_weight
from quickvit.accelerate.search import MIN_SPEEDUP, Accelerator, Search
from quickvit.accelerate.students import load_backbone, make_students
from quickvit.accelerate.table import search_points, search_table
from quickvit.analysis.tradeoff import write_plot
from quickvit.checkpoint import Checkpoint
from quickvit.data.cache import Cache
from quickvit.data.dataset import Datasets, PhotoFolder
from quickvit.data.mirror import mirrored_classes
from quickvit.data.scan.layout import ScanOptions
from quickvit.export.model import Exporter
from quickvit.files import atomic_write, write_text
from quickvit.inference.cascade import open_engine
from quickvit.inference.onnx import OnnxEngine
from quickvit.messages import UserError, first_line, notice
from quickvit.origin import stamp
from quickvit.processes import ProcessGroup
from quickvit.runtime import Runtime
from quickvit.settings import DataSettings, RunSettings, make_section
from quickvit.training.past_run import check_output, load_its_photos, setting_values, with_seen_photos

MAX_LOSS_RANGE = (0.05, 50)
MIN_FAMILIES = 5
MIN_LABELLED = 30  # val photos, to calibrate the probabilities that unlabelled ones are judged by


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
    if args.unlabelled and original.task.is_multi_label:
        raise UserError("with several labels a photo, the loss can be measured only on val. Leave out --unlabelled.")
    if args.unlabelled and not Path(args.unlabelled).is_dir():
        raise UserError(f"--unlabelled is {args.unlabelled}, which is not a folder.")
    check_output(out, is_replaceable=lambda old: old.is_accelerated and not old.task.rule)
    int8_file = out.with_name(f"{out.stem}-int8.onnx")
    is_int8_ours = not int8_file.exists() or (out.exists() and out.stem != "model")  # that is the original's export
    values = setting_values(args, weights, original)
    machine = make_section(RunSettings, values)
    runtime = Runtime.start(machine.device, machine.precision, processes)
    backbone = load_backbone(original, args.student)

    # Both models would get a photo right that they had learned, which would hide the loss.
    seen = original.seen.merged(backbone.seen) if backbone else original.seen
    data = load_its_photos(original, values, seen, out.parent)
    flip = not mirrored_classes(data.train.photos, data.train.strata) if values["flip"] is None else values["flip"]
    accelerator = Accelerator(original, data, _checking_set(args, data, values, flip), runtime)
    students = make_students(original, backbone, is_named=bool(args.student))
    search = accelerator.search(students, max_loss, flip, values["seed"])
    page = search_table(search, args.max_loss, str(runtime.device))
    print(page, end="", flush=True)
    if not (plan := search.chosen):
        raise UserError(
            f"nothing {MIN_SPEEDUP}x as fast is within --max-loss {args.max_loss:g}, so nothing was written."
        )

    first = accelerator.with_familiarity(search.models[plan.first.name])
    first = replace(first, seen=data.seen, made_from=stamp(weights))
    int8 = None
    if not is_int8_ours:
        notice(f"There is no int8 file this time: {int8_file} is another model, and is left as it is.")
    elif runtime.device.type == "cpu":
        int8 = _int8(search, plan, first, accelerator.checking, values)
    fast = search.with_plan(first, plan := int8.plan if int8 else plan)
    scores, speed = accelerator.time_on_val(fast, open_engine(fast, str(runtime.device)))
    if (speedup := speed * search.original_seconds) < MIN_SPEEDUP:
        raise UserError(
            f"timed on val, that is {speedup:.2f}x as fast. Under {MIN_SPEEDUP}x is not worth a loss, so nothing was "
            "written. Allow more, or try export --int8."
        )
    fast.save(out)
    if is_int8_ours:
        int8_file.unlink(missing_ok=True)  # it belongs to the model that was just replaced, and to its loss bound
    lines = [f"- The original: val {search.original_scores}", f"{_gain(out, speedup, plan)}; val {scores}"]
    if int8:
        with atomic_write(int8_file) as file:
            file.write(int8.contents)
        scores, speed = accelerator.time_on_val(fast, OnnxEngine(int8.contents))
        lines.append(f"{_gain(int8_file, speed * search.original_seconds, int8.own_plan)}; val {scores}")
    verdict = "\n" + "\n".join(lines) + "\n"
    write_text(out.with_name(f"{out.name}.md"), page + verdict)
    write_plot(
        out.with_name(f"{out.name}.svg"), search_points(search), f"expected {search.measure}, down to the loss bound"
    )
    print(verdict, end="")


def _checking_set(args: argparse.Namespace, data: Datasets, values: dict[str, Any], flip: bool) -> CheckingSet:
    seed, is_multi_label = values["seed"], data.task.is_multi_label

    def needed_for(val: PhotoFolder) -> int:
        return photos_needed(args.max_loss / 100, typical_weight(val.class_counts, data.is_imbalanced))

    limit = max(MAX_PHOTOS, needed_for(data.val))
    checking = CheckingSet.of_val(data, limit, seed)
    needed = needed_for(checking.val)
    if args.unlabelled:
        if len(checking.val) < min(needed, MIN_LABELLED):
            raise UserError(f"--unlabelled needs {MIN_LABELLED} val photos beside it, and there are {len(data.val)}.")
        cache = Cache(make_section(DataSettings, values))
        checking = checking.with_unlabelled(args.unlabelled, data, cache, limit, seed)
    if checking.photos < needed:
        kind = "val and unlabelled" if args.unlabelled else "val"
        rare = " in these class proportions, since a rare class counts as much as any other" * data.is_imbalanced
        others = "" if is_multi_label else " (those in --unlabelled DIR need no labels)"
        raise UserError(
            f"{checking.photos} {kind} photos are too few for --max-loss {args.max_loss:g}, so nothing was written. "
            f"That takes at least {needed}{rare}. Add photos that the model has never trained on{others}, or allow "
            "more."
        )
    if (families := len(set(checking.families))) < MIN_FAMILIES:
        raise UserError(
            f"val has only {families} groups or families of photos, so nothing was written. Their photos tend to fail "
            f"together, so measuring a loss takes at least {MIN_FAMILIES}. Add photos of other subjects."
        )
    return checking if is_multi_label else checking.with_views(flip, seed)


def _int8(
    search: Search, plan: Plan, first: Checkpoint, checking: CheckingSet, values: dict[str, Any]
) -> Int8Model | None:
    try:
        exporter = Exporter.prepare(first, "int8", values["data_dir"], ScanOptions.of(values))
        return make_int8(search, plan, first, exporter, checking)
    except Exception as error:  # the exporter may raise anything for a user's own layers, and fast.pth is still good
        notice(f"There is no int8 file this time: {first_line(error)}")
        return None


def _gain(path: Path, speedup: float, plan: Plan) -> str:
    second = f", with {plan.passed_on:.0%} passed on to {plan.second.name}" if plan.second else ""
    return f"- {path}: {speedup:.2f}x as fast{second}, for an expected loss of {100 * plan.expected_loss:.2f} points"
