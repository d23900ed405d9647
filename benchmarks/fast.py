"""Accuracy against latency on a CPU: `finetune`, what `accelerate` makes of it, and fine-tuned mobile CNNs.

Models and test answers are kept in --out, and what is there is not made again. The timings are always new, and the
models take turns at them. A peer's are those of ONNX Runtime or OpenVINO, whichever is faster.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from harness import REPO, as_flags, print_table, run_python
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter
from peer_mobile import mobile_engines
from transfer import PEERS, balanced_accuracies, link_split, run_peer

from quickvit import Classifier
from quickvit.data.loader import in_batches

OURS = ORIGINAL, FAST, INT8 = "best.pth", "fast.pth", "fast-int8.onnx"
MOBILE = ("mobilenet", "efficientnet")
FOLDER_PHOTOS, SINGLE_PHOTOS, ROUNDS = 128, 32, 2
ORIGINAL_SHARE = 4  # it is slow, and takes the same time for every photo, so it is timed on one in this many


@dataclass(frozen=True)
class Figures:
    accuracy: np.ndarray  # balanced, in percent; and then with the photos resampled
    one_photo: float  # milliseconds a photo, from its file
    folder: float
    model_alone: float  # in batches, from pixels


def prepare(folder: Path, run: Path, max_loss: float) -> None:
    if not (run / ORIGINAL).exists():
        run_python(REPO / "train.py", "--preset", "finetune", "--data-dir", folder / "train", "--output-dir", run)
    if not (log := run / "accelerate.txt").exists():
        flags = as_flags({"weights": run / ORIGINAL, "max_loss": max_loss})
        done = run_python(REPO / "tools.py", "accelerate", *flags, may_say="nothing was written")
        log.write_text(f"{done.errors}{done.output}It took {done.seconds:.0f} s.\n")


def kept_answers(path: Path, work_out: Callable[[], list[str]]) -> list[str]:
    if not path.exists():
        path.write_text(json.dumps(work_out()))
    return json.loads(path.read_text())


def our_answers(weights: Path, photos: list[Path]) -> list[str]:
    return [getattr(each, "label", "") for each in Classifier.load(weights, "cpu").stream(photos)]  # "" if unreadable


def peer_answers(peer: str, run: Path, photos: list[Path], seconds: float, flip: bool) -> list[str]:
    data = run / "split" if (run / "split").exists() else link_split(run / "split.csv", run / "split")
    _, classes, scores = run_peer(peer, data, photos, seconds, {"flip": int(flip)})
    return [classes[label] for label in scores.argmax(axis=1)]


@cache
def peer_classifiers(peer: str) -> list[Classifier]:
    options = PEERS[peer][1]
    return [*map(Classifier, mobile_engines(str(options["model"]), int(str(options["size"]))).values())]


def milliseconds(classifier: Classifier, photos: list[Path]) -> list[float]:
    """For one photo, for a folder, and for the model alone. Each is a mean, since a cascade's photos differ."""
    singles, engine = photos[:: FOLDER_PHOTOS // SINGLE_PHOTOS], classifier.engine
    batches = in_batches(np.stack([classifier.view.pixels(photo) for photo in photos]), engine.batch_size)
    classifier.predict(photos[:4])

    def timed(work: Callable[[], object], count: int) -> float:
        started = time.perf_counter()
        work()
        return 1000 * (time.perf_counter() - started) / count

    return [
        timed(lambda: [classifier.predict(photo) for photo in singles], len(singles)),
        timed(lambda: classifier.predict(photos), len(photos)),
        timed(lambda: [*map(engine, batches)], len(photos)),
    ]


def measure(folder: Path, run: Path, args: argparse.Namespace) -> dict[str, Figures]:
    photos = sorted(folder.glob("test/*/*"))
    ours = [name for name in OURS if (run / name).exists()]
    work: dict[str, Callable[[], list[str]]] = {name: partial(our_answers, run / name, photos) for name in ours}
    flip = folder.name not in args.no_flip
    work |= {peer: partial(peer_answers, peer, run, photos, args.peer_seconds, flip) for peer in args.peers}
    answers = {name: kept_answers(run / f"{name}.json", each) for name, each in work.items()}

    classifiers = {name: [Classifier.load(run / name, "cpu")] for name in ours}
    classifiers |= {peer: peer_classifiers(peer) for peer in args.peers}
    timed = [photos[index] for index in np.random.default_rng(0).permutation(len(photos))[:FOLDER_PHOTOS]]
    times: dict[str, list[list[float]]] = {name: [] for name in classifiers}
    for name, runtimes in [*classifiers.items()] * ROUNDS:
        times[name] += [milliseconds(each, timed[:: ORIGINAL_SHARE if name == ORIGINAL else 1]) for each in runtimes]

    labels = [photo.parent.name for photo in photos]
    numbers = np.unique(labels, return_inverse=True)[1]

    def accuracy(name: str) -> np.ndarray:
        return balanced_accuracies({"set": folder.name, "labels": numbers, "right": np.equal(answers[name], labels)})

    return {name: Figures(accuracy(name), *np.min(times[name], axis=0)) for name in classifiers}


def print_tables(results: Mapping[str, Mapping[str, Figures]], peers: list[str]) -> None:
    def gain(figures: Mapping[str, Figures], name: str) -> float:
        return figures[ORIGINAL].model_alone / figures.get(name, figures.get(FAST, figures[ORIGINAL])).model_alone

    def gain_and_change(figures: Mapping[str, Figures], name: str) -> list[str]:
        if name not in figures:
            return ["no file", ""]
        change = figures[name].accuracy - figures[ORIGINAL].accuracy
        return [f"{gain(figures, name):.1f}x", f"{change[0]:+.1f} ± {change[1:].std():.1f}"]

    rows = [[name, *gain_and_change(each, FAST), *gain_and_change(each, INT8)] for name, each in results.items()]
    means = [statistics.geometric_mean(gain(each, name) for each in results.values()) for name in (FAST, INT8)]
    rows.append(["Geometric mean", f"{means[0]:.1f}x", "", f"{means[1]:.1f}x", ""])
    print_table(["", f"{FAST}: speed", "Change, points", f"{INT8}: speed", "Change, points"], rows)

    def cell(figures: Figures | None) -> str:
        return f"{figures.accuracy[0]:.1f}%; {figures.one_photo:.1f}, {figures.folder:.1f}" if figures else ""

    rows = [[name, *(cell(each.get(model)) for model in (*OURS, *peers))] for name, each in results.items()]
    print_table(["Balanced accuracy; ms for one photo, and for each in a folder", *OURS, *peers], rows)


def plot(results: Mapping[str, Mapping[str, Figures]], path: Path) -> None:
    columns = min(3, len(results))
    rows = -(-len(results) // columns)
    figure = Figure(figsize=(3.2 * columns, 0.6 + 2.3 * rows), layout="constrained")
    drawn: dict[str, Any] = {}
    for place, (title, figures) in enumerate(results.items(), start=1):
        axes = figure.add_subplot(rows, columns, place, title=title, xscale="log", xlim=(0.5, 200))
        for number, name in enumerate((*OURS, *MOBILE)):
            if each := figures.get(name):
                style = f"C{number}{'o' if name in OURS else 's'}"
                drawn[name] = axes.errorbar(
                    each.one_photo, each.accuracy[0], each.accuracy[1:].std(), fmt=style, label=name
                )
        axes.xaxis.set(major_formatter="{x:g}", minor_formatter=NullFormatter())
        axes.grid(alpha=0.3)
    figure.legend(handles=list(drawn.values()), loc="outside upper center", ncols=len(drawn), frameon=False)
    figure.supxlabel("milliseconds for one photo, from its file")
    figure.supylabel("balanced accuracy on test, %, with its standard error")
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", type=Path, nargs="+", help="folders that each hold train/ and test/")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--max-loss", type=float, default=2.0)
    parser.add_argument("--peers", nargs="*", choices=MOBILE, default=list(MOBILE))
    parser.add_argument("--peer-seconds", type=float, default=90, help="of training; finetune takes about 90")
    parser.add_argument("--no-flip", nargs="*", default=[], metavar="SET", help="where a flip would harm the peers")
    args = parser.parse_args()

    results = {}
    for folder in args.sets:
        prepare(folder, args.out / folder.name, args.max_loss)
        results[folder.name] = measure(folder, args.out / folder.name, args)
    print_tables(results, args.peers)
    plot(results, args.out / "accelerate.svg")


if __name__ == "__main__":
    main()
