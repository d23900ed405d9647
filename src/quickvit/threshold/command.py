"""`tools.py threshold`: its checks, and what it prints and writes."""

import argparse
import math
from dataclasses import replace
from pathlib import Path

import numpy as np

from quickvit.analysis.speed import timed_pass
from quickvit.checkpoint import Checkpoint
from quickvit.data.dataset import Datasets
from quickvit.data.loader import in_batches
from quickvit.data.scan.names import find_class
from quickvit.inference.cascade import open_engine
from quickvit.messages import UserError, notice, printable, suggestion
from quickvit.metrics.intervals import wilson_interval
from quickvit.metrics.scores import Scores
from quickvit.origin import stamp
from quickvit.task import Rule
from quickvit.threshold.operating_point import choose_cutoff, highest_recall, independent_photos, photos_needed
from quickvit.training.past_run import check_output, load_its_photos, setting_values, with_seen_photos


def run_threshold(args: argparse.Namespace) -> None:
    weights, recall = Path(args.weights), args.recall
    if not 0 < recall < 1:
        raise UserError(f"--recall is {recall:g}. It is a share below 1: use 0.95 to catch 95%, say.")
    if weights.suffix.lower() == ".onnx":
        raise UserError("threshold needs the .pth checkpoint. Run it on that, and then export the result.")
    model = with_seen_photos(Checkpoint.load(weights), weights)
    if (label := find_class(args.name, model.classes)) is None:
        hint = suggestion(args.name, model.classes)
        raise UserError(f"{weights} has no class {args.name}.{hint} Its classes: {', '.join(model.classes[:50])}.")
    out, name = args.out or weights.with_name("threshold.pth"), model.classes[label]
    is_in_place = out.resolve() == weights.resolve()  # else another class's threshold would be lost
    check_output(out, lambda old: bool(old.task.rule and (is_in_place or old.task.rule.label == label)))
    values = setting_values(args, weights, model)
    data = load_its_photos(model, values, model.seen, out.parent)
    engine = open_engine(model, values["device"])

    def scores_of(split: str) -> Scores:
        folder = data.splits[split]
        batches = folder.photos.read(in_batches(np.arange(len(folder)), engine.batch_size))
        return model.task.scores(model.classes, folder.photos.paths, folder.labels, timed_pass(engine, batches)[0])

    if (count := int(data.val.class_counts[label])) < photos_needed(recall):
        raise _too_few(name, count, count, recall)
    val, families = scores_of("val"), data.families("val")
    probabilities, is_class = val.probabilities[:, label], val.truth[:, label]
    if is_class.all():
        raise UserError(f"every val photo is {name}, so false alarms cannot be counted. Add some that are not.")
    if (cutoff := choose_cutoff(probabilities, is_class, families, recall)) is None:
        raise _too_few(name, count, independent_photos(probabilities[is_class], families[is_class]), recall)
    if model.task.rule and model.task.rule.label != label and not model.task.is_multi_label:
        notice(f"This replaces the threshold for {model.classes[model.task.rule.label]}: a model has only one.")
    task = model.task if model.task.cutoffs else model.task.tuned(val.labels, val.probabilities)  # last.pth has none
    task = task.with_rule(Rule(label, cutoff, recall))
    result = replace(model, task=task, training=None, made_from=model.made_from or stamp(weights))
    result.save(out)

    print(printable(f"{out} says {name} from a probability of {100 * cutoff:.3g}% up."))
    print(f"With 95% confidence, that catches at least {100 * recall:g}% of them in photos like val's.")
    for split, scores in {"val": val, **{each: scores_of(each) for each in data.splits.keys() & {"test"}}}.items():
        for when, said in (("before", scores.said), ("now", task.applies(scores.probabilities))):
            print(f"{split}, {when}: {_describe(data, split, scores, said[:, label], label)}")


def _describe(data: Datasets, split: str, scores: Scores, said: np.ndarray, label: int) -> str:
    families = data.families(split)

    def share(among: np.ndarray) -> str:
        if not among.any():
            return "no such photos"
        count = independent_photos(scores.probabilities[among, label], families[among])
        low, high = wilson_interval(float(said[among].mean()), count)
        return (
            f"{said[among].sum():,} of {among.sum():,}, {said[among].mean():.1%} (95% interval {low:.1%} to {high:.1%})"
        )

    is_class = scores.truth[:, label]
    return f"caught {share(is_class)}; false alarms {share(~is_class)}"


def _too_few(name: str, count: int, independent: int, recall: float) -> UserError:
    alike = f" Many are shots of the same thing, so they count as {independent}." * (independent < count)
    most = math.floor(100 * highest_recall(independent)) / 100
    lower = f", or ask for --recall {most:g} at most" * (independent > 0)
    return UserError(
        f"val has {count} photos of {name}, which is too few to show a recall of {100 * recall:g}%.{alike} That takes "
        f"{photos_needed(recall)}, so nothing was written. Add val photos, train again with a larger "
        f"--val-fraction{lower}."
    )
