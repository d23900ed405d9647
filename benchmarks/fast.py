"""Scores and times an accelerated model beside its original and its rivals, in one run, on the same test photos."""

import argparse
import json
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
from harness import REPO, print_table, run_python

from infer import take_turns, untrained
from quickvit.analysis.metrics import change_interval, wilson_interval
from quickvit.analysis.speed import photos_per_second, timed_pass
from quickvit.analysis.tradeoff import Point, with_interval, write_plot
from quickvit.checkpoint import Checkpoint
from quickvit.inference.cascade import open_engine, sureness
from quickvit.inference.onnx import OnnxEngine
from quickvit.inference.predictor import Engine
from quickvit.inference.pytorch import TorchEngine

CURVE_SHARES = (0.0, 0.05, 0.1, 0.2, 0.4)  # of the photos that get the second look
SWEEP_FAMILIES = {"smaller": "fewer pixels", "half-size": "fewer pixels", "merge": "merging", "prune": "pruning"}


def labelled_pixels(paths: list[Path], model: Checkpoint) -> tuple[np.ndarray, np.ndarray]:
    labels = np.array([model.classes.index(path.parent.name) for path in paths])
    return np.stack([model.preprocessing.view.pixels(path) for path in paths]), labels


def run_all(engine: Engine, pixels: np.ndarray) -> tuple[np.ndarray, float]:
    return timed_pass(engine, np.split(pixels, range(engine.batch_size, len(pixels), engine.batch_size)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path, help="holds train/ and test/")
    parser.add_argument("--weights", type=Path, required=True, help="the original, with fast.pth beside it")
    parser.add_argument("--every", type=int, default=1, help="score every Nth test photo")
    parser.add_argument("--merge", type=int, nargs="*", default=[], help="values of merge_tokens to try")
    parser.add_argument("--base", action="store_true", help="also time ViT-B/16 at 224 px")
    parser.add_argument("--int8", action="store_true", help="also export the fast model, and score that")
    parser.add_argument("--sweep", type=Path, help="the sweep whose baseline is --weights: plot the curve beside it")
    args = parser.parse_args()

    fast_file = args.weights.with_name("fast.pth")
    original, fast = Checkpoint.load(args.weights), Checkpoint.load(fast_file)
    pixels, labels = labelled_pixels(sorted(args.data_dir.glob("test/*/*"))[:: args.every], original)
    rivals = {"original": original} | {f"merging {r}": original.changed(merge_tokens=r) for r in args.merge}
    looks = {f"look {number}": look for number, look in enumerate(fast.looks, start=1)}
    swept = {path.parent.name: Checkpoint.load(path) for path in args.sweep.glob("*/best.pth")} if args.sweep else {}
    with tempfile.TemporaryDirectory() as scratch:
        base = {"ViT-B/16": Checkpoint.load(untrained("base", Path(scratch, "base.pth")))} if args.base else {}
        engines: dict[str, Engine] = {name: open_engine(c, "auto") for name, c in (rivals | {"fast": fast}).items()}
        if args.int8:
            file = Path(scratch, "fast.onnx")
            options = ["--weights", fast_file, "--out", file, "--data-dir", args.data_dir]
            run_python(REPO / "tools.py", "export", "--int8", *options)
            engines["fast, int8"] = OnnxEngine(file)
    runs = {name: run_all(engine, pixels) for name, engine in engines.items()}
    speeds = photos_per_second(rivals | looks | swept | base, "auto")
    for name, (_, speed) in runs.items():  # a rival gets the better of its real pass and its best batch size
        speeds[name] = max(speed, speeds.get(name, 0))

    was_right, rows = runs["original"][0].argmax(axis=1) == labels, []
    for name, (probabilities, _) in runs.items():
        is_right = probabilities.argmax(axis=1) == labels
        gained, lost = int((is_right & ~was_right).sum()), int((was_right & ~is_right).sum())
        accuracy = with_interval(is_right.mean(), *wilson_interval(is_right.mean(), len(labels)))
        change = with_interval((gained - lost) / len(labels), *change_interval(gained, lost, len(labels)), "+")
        rows.append([name, accuracy, change, f"{speeds[name]:.1f} ({speeds[name] / speeds['original']:.2f}x)"])
    rows += [[name, "", "", f"{speeds[name]:.1f} ({speeds[name] / speeds['original']:.2f}x)"] for name in looks | base]
    print_table(["", f"Accuracy on {len(labels):,}, %", "Change, points", "Photos/s"], rows)

    singly = {name: TorchEngine(checkpoint, "auto") for name, checkpoint in ({"original": original} | looks).items()}
    latency = take_turns({name: partial(engine, pixels[:1]) for name, engine in singly.items()}, rounds=15)
    first, _ = run_all(singly["look 1"], pixels)
    share = (sureness(first) < (fast.threshold or 0)).mean()
    mean, worst = (1000 * (latency["look 1"] + part * latency.get("look 2", 0)) for part in (share, 1))
    print(f"\n{share:.1%} of the photos got a second look.")
    print(
        f"One photo: {1000 * latency['original']:.1f} ms before; now {mean:.1f} on average, and {worst:.1f} at worst."
    )

    if args.sweep:
        series: dict[str, list[Point]] = defaultdict(list)

        def add(name: str, speed: float, accuracy: float) -> None:
            series[name].append(Point(speed, accuracy, *wilson_interval(accuracy, len(labels))))

        add("accelerate, as it chose", speeds["fast"], np.mean(runs["fast"][0].argmax(axis=1) == labels))
        least_sure = sureness(first).argsort()[: round(CURVE_SHARES[-1] * len(labels))]
        second, _ = run_all(singly.get("look 2", singly["look 1"]), pixels[least_sure])
        for share in CURVE_SHARES if len(looks) > 1 else ():
            answers, count = first.argmax(axis=1), round(share * len(labels))
            answers[least_sure[:count]] = second[:count].argmax(axis=1)
            speed = 1 / (1 / speeds["look 1"] + share / speeds["look 2"])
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
