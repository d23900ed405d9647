"""Balanced accuracy against time, over several kinds of photo, for quickvit's presets and for its peers.

An entrant is a name with any options: `finetune`, `finetune,minutes=2`, `mobilenet,seconds=60,lr=1e-3`. The option
`time=0.25` gives it that share of the time that the first entrant took on the same set. All of them get the same train
and val photos. Each time is a whole process with a cold photo cache, and test is scored off the clock.
Every result is added to --results, and what that file already holds is not run again.
"""

import argparse
import csv
import json
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from harness import ALLOCATOR, HERE, REPO, as_flags, print_table, run_python
from peers import DEVICE, RUNTIME

from quickvit.checkpoint import Checkpoint
from quickvit.inference.pytorch import Scorer

MOBILENET, DINOV2 = "mobilenetv3_large_100.ra_in1k", "vit_small_patch14_dinov2.lvd142m"
PEERS: dict[str, tuple[str, dict[str, object]]] = {  # the library, and the options that did best on val
    "mobilenet": ("timm", {"model": MOBILENET, "lr": 1.5e-3, "size": 160}),
    "efficientnet": ("timm", {"model": "efficientnet_b0.ra_in1k", "lr": 1.5e-3, "size": 160}),  # MobileNet's options
    "dinov2": ("timm", {"model": DINOV2, "lr": 3e-5, "size": 112, "batch_size": 16}),
    "fastai": ("fastai", {"model": MOBILENET, "lr": 1e-2, "size": 160}),
    "autogluon": ("autogluon", {"model": MOBILENET, "lr": 2e-3, "size": 160}),
}
RESAMPLES = 1000
Result = dict[str, Any]  # the set, the entrant, its seconds, and for each split whether it got each photo right


def split_once(folder: Path, target: Path) -> Path:
    """Links the training photos into train/ and val/, as the finetune preset divides them."""
    places = {"data_dir": folder / "train", "output_dir": target / "check", "cache_dir": target / "cache"}
    run_python(REPO / "train.py", "--preset", "probe", "--check", *as_flags(dict(places)))
    return link_split(target / "check/split.csv", target / "data")


def link_split(table: Path, target: Path) -> Path:
    with open(table, encoding="utf-8-sig", newline="") as file:
        for row in (row for row in csv.DictReader(file) if row["split"] != "left out"):
            link = target / row["split"] / row["label"] / Path(row["path"]).name
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(Path(row["path"]).resolve())
    return target


@torch.no_grad()
def our_scores(weights: Path, photos: list[Path]) -> tuple[list[str], np.ndarray]:
    """The classes, and their probabilities. In the precision of training, as the peers' are."""
    checkpoint = Checkpoint.load(weights)
    scorer, view = Scorer(checkpoint).to(DEVICE), checkpoint.preprocessing.view
    pixels = torch.from_numpy(np.stack([view.pixels(path) for path in photos]))
    with RUNTIME.autocast():
        return checkpoint.classes, torch.cat([scorer(part.to(DEVICE))[0].cpu() for part in pixels.split(8)]).numpy()


def run_peer(
    kind: str, data: Path, photos: list[Path], seconds: float, options: dict[str, Any], python: str = sys.executable
) -> tuple[float, list[str], np.ndarray]:
    """The seconds that it took, its classes, and its scores for the photos."""
    library, best = PEERS[kind]
    with tempfile.TemporaryDirectory() as out:
        (scored := Path(out, "photos.json")).write_text(json.dumps(list(map(str, photos))))
        flags = as_flags(best | options | {"deadline": time.time() + seconds, "out": out})
        python = sys.executable if library == "timm" else python
        run = run_python(HERE / "peer_transfer.py", library, data, scored, *flags, env=ALLOCATOR, python=python)
        said = json.loads(Path(out, "answers.json").read_text())
    return said["finished_at"] - run.started_at, said["classes"], np.array(said["scores"])


def run_entrant(
    entrant: str, name: str, data: Path, scored: Path, first: Result | None, args: argparse.Namespace
) -> Result:
    kind, *pairs = entrant.split(",")
    options: dict[str, Any] = dict(pair.split("=") for pair in pairs)
    if first and "time" in options:
        allowed = float(options.pop("time")) * first["seconds"]
        options |= {"seconds": allowed} if kind in PEERS else {"minutes": allowed / 60}
    photos, plan = sorted(scored.glob("*/*")), ""
    if kind in PEERS:
        allowed, options = float(options.pop("seconds")), {"flip": int(name not in args.no_flip)} | options
        seconds, classes, scores = run_peer(kind, data, photos, allowed, options, args.peer_python)
    else:
        with tempfile.TemporaryDirectory() as out:
            script = Path(options.pop("checkout", REPO), "train.py")
            options |= {"preset": kind, "data_dir": data, "output_dir": out, "cache_dir": Path(out, "cache")}
            run = run_python(script, *as_flags(options))
            seconds, (classes, scores) = run.seconds, our_scores(Path(out, "best.pth"), photos)
            if args.keep:
                args.keep.mkdir(exist_ok=True)
                shutil.copy(Path(out, "best.pth"), args.keep / f"{name}-{entrant.replace('/', '')}.pth")
            plan = "\n".join(line for line in run.errors.splitlines() if line.startswith(("Plan:", "This should")))
    answers = [classes[label] for label in scores.argmax(axis=1)]
    labels = [path.parent.name for path in photos]
    right = "".join(str(int(answer == label)) for answer, label in zip(answers, labels, strict=True))
    return {"set": name, "entrant": entrant, "split": args.split, "seconds": seconds, "plan": plan} | {
        "labels": np.unique(labels, return_inverse=True)[1].tolist(),
        "right": right,
    }


def balanced_accuracies(result: Result) -> np.ndarray:
    """The score, and then its value with the photos resampled. Entrants share the resamples, so differences pair up."""
    labels, right = np.array(result["labels"]), np.array(list(result["right"]), float)
    rng, recalls = np.random.default_rng(list(result["set"].encode())), []
    for label in range(labels.max() + 1):
        mine = right[labels == label]
        recalls.append([mine.mean(), *mine[rng.integers(len(mine), size=(RESAMPLES, len(mine)))].mean(axis=1)])
    return 100 * np.mean(recalls, axis=0)


def print_results(results: dict[tuple[str, str], Result], entrants: list[str], names: list[str]) -> None:
    scores = {each: np.array([balanced_accuracies(results[name, each]) for name in names]) for each in entrants}

    def shown(values: np.ndarray, sign: str = "") -> str:
        return f"{values[0]:{sign}.1f} ± {values[1:].std():.1f}"

    rows = []
    for entrant, values in scores.items():
        seconds = np.mean([results[name, entrant]["seconds"] for name in names])
        cells = [f"{value:.1f}" for value in values[:, 0]]
        rows.append([entrant, f"{seconds:.0f}", *cells, shown(values.mean(axis=0))])
    print_table(["Entrant", "Mean seconds", *names, "Mean ± standard error"], rows)
    leads = {entrant: scores[entrants[0]] - scores[entrant] for entrant in entrants[1:]}
    rows = [[each, *(shown(row, "+") for row in (*lead, lead.mean(axis=0)))] for each, lead in leads.items()]
    print_table([f"Lead of {entrants[0]} over", *names, "Mean"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sets", type=Path, nargs="+", help="folders that each hold train/ and test/")
    parser.add_argument("--entrants", nargs="+", required=True, help=f"presets, or {', '.join(PEERS)} with a time")
    parser.add_argument("--split", choices=["val", "test"], default="test", help="tune options on val only")
    parser.add_argument("--no-flip", nargs="*", default=[], metavar="SET", help="where a flip would harm the peers")
    parser.add_argument("--peer-python", default=sys.executable, help="a Python that has fastai and AutoGluon")
    parser.add_argument("--results", type=Path, default=Path("transfer.jsonl"))
    parser.add_argument("--splits-dir", type=Path, default=Path("transfer-splits"), help="keeps each set's split")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="saves our models there, as SET-ENTRANT.pth")
    args = parser.parse_args()

    args.results.touch()
    stored = map(json.loads, args.results.read_text().splitlines())
    results = {(each["set"], each["entrant"]): each for each in stored if each["split"] == args.split}
    for folder in args.sets:
        data = args.splits_dir / folder.name / "data"
        data = data if data.exists() else split_once(folder, data.parent)
        for entrant in (entrant for entrant in args.entrants if (folder.name, entrant) not in results):
            scored = folder / "test" if args.split == "test" else data / "val"
            first = results.get((folder.name, args.entrants[0]))
            result = results[folder.name, entrant] = run_entrant(entrant, folder.name, data, scored, first, args)
            with args.results.open("a") as file:
                print(json.dumps(result), file=file)
            score = balanced_accuracies(result)[0]
            print(f"{folder.name}, {entrant}: {score:.1f}% in {result['seconds']:.0f} s. {result['plan']}", flush=True)
    print_results(results, args.entrants, [folder.name for folder in args.sets])


if __name__ == "__main__":
    main()
