"""Scores and times an accelerated model beside its original and its rivals, in one run, on the same test photos."""

import argparse
import json
import tempfile
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
from harness import REPO, print_table, run_python

from infer import take_turns, untrained
from quickvit.analysis.speed import batch_sizes_to_try, photos_per_second, seconds_a_photo
from quickvit.analysis.tradeoff import Point, with_interval, write_plot
from quickvit.checkpoint import Checkpoint
from quickvit.data.loader import in_batches
from quickvit.inference.cascade import margin, open_engine
from quickvit.inference.engine import Engine
from quickvit.inference.onnx import OnnxEngine
from quickvit.inference.pytorch import TorchEngine
from quickvit.metrics.intervals import change_interval, wilson_interval

TURN_PHOTOS = 128
BASE, BASE_PHOTOS = "ViT-B/16", 16  # it is only timed, so a part of each turn will do
CURVE_SHARES = (0.0, 0.05, 0.1, 0.2, 0.4)  # of the photos that get the second stage
SWEEP_FAMILIES = {"smaller": "fewer pixels", "half-size": "fewer pixels", "merge": "merging", "prune": "pruning"}


def labelled_pixels(paths: list[Path], model: Checkpoint) -> tuple[np.ndarray, np.ndarray]:
    labels = np.array([model.classes.index(path.parent.name) for path in paths])
    return np.stack([model.preprocessing.view.pixels(path) for path in paths]), labels


def run_all(engine: Engine, pixels: np.ndarray) -> np.ndarray:
    return np.concatenate([engine(batch).probabilities for batch in in_batches(pixels, engine.batch_size)])


def at_best_batch_size(engine: Engine, pixels: np.ndarray) -> Engine:
    """A cascade keeps the batch sizes that users get."""
    if isinstance(engine, TorchEngine):
        sizes = batch_sizes_to_try(engine)
        engine.batch_size = min(sizes, key=lambda size: min(seconds_a_photo(engine, pixels[:size]) for _ in range(2)))
    engine(pixels[: min(engine.batch_size, 32)])
    return engine


def run_in_turns(engines: dict[str, Engine], pixels: np.ndarray) -> tuple[dict[str, np.ndarray], dict[str, float]]:
    """Probabilities and photos a second. They take turns, so that a busy minute slows all of them alike."""
    engines = {name: at_best_batch_size(engine, pixels) for name, engine in engines.items()}
    answers: dict[str, list[np.ndarray]] = defaultdict(list)
    seconds = dict.fromkeys(engines, 0.0)
    for turn in in_batches(pixels, TURN_PHOTOS):
        for name, engine in engines.items():
            started = time.perf_counter()
            answers[name].append(run_all(engine, turn[:BASE_PHOTOS] if name == BASE else turn))
            seconds[name] += time.perf_counter() - started
    joined = {name: np.concatenate(parts) for name, parts in answers.items()}
    return joined, {name: len(joined[name]) / seconds[name] for name in engines}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path, help="holds train/ and test/")
    parser.add_argument("--weights", type=Path, required=True, help="the original, with fast.pth beside it")
    parser.add_argument("--also", type=Path, nargs="*", default=[], help="other accelerated models to score")
    parser.add_argument("--every", type=int, default=1, help="score every Nth test photo")
    parser.add_argument("--merge", type=int, nargs="*", default=[], help="values of merge_tokens to try")
    parser.add_argument("--base", action="store_true", help="also time ViT-B/16 at 224 px")
    parser.add_argument("--int8", action="store_true", help="also export the last fast model, and score that")
    parser.add_argument("--sweep", type=Path, help="the sweep whose baseline is --weights: plot the curve beside it")
    args = parser.parse_args()

    fast_file = args.weights.with_name("fast.pth")
    original, fast = Checkpoint.load(args.weights), Checkpoint.load(fast_file)
    pixels, labels = labelled_pixels(sorted(args.data_dir.glob("test/*/*"))[:: args.every], original)
    rivals = {"original": original} | {f"merging {r}": original.changed(merge_tokens=r) for r in args.merge}
    stages = {f"stage {number}": stage for number, stage in enumerate(fast.stages, start=1)}
    swept = {path.parent.name: Checkpoint.load(path) for path in args.sweep.glob("*/best.pth")} if args.sweep else {}
    with tempfile.TemporaryDirectory() as scratch:
        base = {BASE: Checkpoint.load(untrained("base", Path(scratch, "base.pth")))} if args.base else {}
        models = rivals | base | {"fast": fast} | {file.stem: Checkpoint.load(file) for file in args.also}
        engines: dict[str, Engine] = {name: open_engine(model, "auto") for name, model in models.items()}
        if args.int8:
            file, source = Path(scratch, "fast.onnx"), [fast_file, *args.also][-1]
            options = ["--weights", source, "--out", file, "--data-dir", args.data_dir]
            run_python(REPO / "tools.py", "export", "--int8", *options)
            engines[f"{source.stem}, int8"] = OnnxEngine(file)
    runs, speeds = run_in_turns(engines, pixels)
    runs.pop(BASE, None)

    was_right, rows = runs["original"].argmax(axis=1) == labels, []
    for name, probabilities in runs.items():
        is_right = probabilities.argmax(axis=1) == labels
        gained, lost = int((is_right & ~was_right).sum()), int((was_right & ~is_right).sum())
        accuracy = with_interval(is_right.mean(), *wilson_interval(is_right.mean(), len(labels)))
        change = with_interval((gained - lost) / len(labels), *change_interval(gained, lost, len(labels)), "+")
        rows.append([name, accuracy, change, f"{speeds[name]:.1f} ({speeds[name] / speeds['original']:.2f}x)"])
    rows += [[name, "", "", f"{speeds[name]:.1f} ({speeds[name] / speeds['original']:.2f}x)"] for name in base]
    print_table(["", f"Accuracy on {len(labels):,}, %", "Change, points", "Photos/s"], rows)

    singly = {name: TorchEngine(checkpoint, "auto") for name, checkpoint in ({"original": original} | stages).items()}
    latency = take_turns({name: partial(engine, pixels[:1]) for name, engine in singly.items()}, rounds=15)
    first = run_all(singly["stage 1"], pixels if args.sweep else pixels[::4])
    share = (margin(first) < (fast.threshold or 0)).mean()
    mean, worst = (1000 * (latency["stage 1"] + part * latency.get("stage 2", 0)) for part in (share, 1))
    print(f"\n{share:.1%} of {len(first):,} photos got a second stage.")
    print(
        f"One photo: {1000 * latency['original']:.1f} ms before; now {mean:.1f} on average, and {worst:.1f} at worst."
    )

    if args.sweep:
        speeds |= photos_per_second(stages | swept, "auto")
        series: dict[str, list[Point]] = defaultdict(list)

        def add(name: str, speed: float, accuracy: float) -> None:
            series[name].append(Point(speed, accuracy, *wilson_interval(accuracy, len(labels))))

        add("accelerate, as it chose", speeds["fast"], np.mean(runs["fast"].argmax(axis=1) == labels))
        least_sure = margin(first).argsort()[: round(CURVE_SHARES[-1] * len(labels))]
        second = run_all(singly.get("stage 2", singly["stage 1"]), pixels[least_sure])
        for share in CURVE_SHARES if len(stages) > 1 else ():
            answers, count = first.argmax(axis=1), round(share * len(labels))
            answers[least_sure[:count]] = second[:count].argmax(axis=1)
            speed = 1 / (1 / speeds["stage 1"] + share / speeds["stage 2"])
            add("accelerate, at other thresholds", speed, np.mean(answers == labels))
        for name in sorted(swept):
            if "drop-rows" not in name and name != "grayscale":
                family = SWEEP_FAMILIES.get(name.partition("+")[0], name) + ", untrained" * ("untrained" in name)
                add(
                    family,
                    speeds[name],
                    json.loads((args.sweep / name / "results.json").read_bytes())["test"]["accuracy"],
                )
        write_plot(args.sweep / "accelerate.svg", series, "test accuracy")


if __name__ == "__main__":
    main()
