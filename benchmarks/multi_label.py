"""Mean average precision with several labels a photo: finetune, against timm loops that get twice its time.

DATA holds train/, test/, train.csv and test.csv. A table's first two columns are a file's name and its labels, with ;
between them. All get the same train and val photos. Each peer is run at several learning rates, and val picks one.
"""

import argparse
import csv
import tempfile
from pathlib import Path

import numpy as np
from harness import REPO, as_flags, print_table, run_python
from sklearn.metrics import average_precision_score
from transfer import our_scores, run_peer

LEARNING_RATES = {"mobilenet": (2e-4, 5e-4, 1.5e-3), "dinov2": (1e-5, 3e-5, 1e-4)}
RESAMPLES = 200


def mean_average_precision(truth: np.ndarray, scores: np.ndarray) -> float:
    """In percent, over the classes that some photo has."""
    occurs = truth.any(axis=0)
    return 100 * average_precision_score(truth[:, occurs], scores[:, occurs])


def read_rows(path: Path) -> list[list[str]]:
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))[1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--peers", nargs="*", choices=LEARNING_RATES, default=list(LEARNING_RATES))
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder)
        flags = {"data_dir": args.data / "train", "labels": args.data / "train.csv", "output_dir": out}
        run = run_python(REPO / "train.py", "--preset", "finetune", *as_flags(flags | {"cache_dir": out / "cache"}))
        print(*(line for line in run.errors.splitlines() if line.startswith("Plan:")), flush=True)
        val = {Path(path): labels for path, split, labels, *_ in read_rows(out / "split.csv") if split == "val"}
        files = {path.name: path for path in (args.data / "test").rglob("*")}
        test = {files[Path(name).name]: labels for name, labels, *_ in read_rows(args.data / "test.csv")}
        photos = [*val, *test]
        classes, ours = our_scores(out / "best.pth", photos)
        truth = np.array([[name in labels.split(";") for name in classes] for labels in (val | test).values()])
        val_rows, test_rows = np.split(np.arange(len(photos)), [len(val)])
        resamples = np.random.default_rng(0).choice(test_rows, (RESAMPLES, len(test)))

        def score(scores: np.ndarray, rows: np.ndarray) -> float:
            return mean_average_precision(truth[rows], scores[rows])

        def table_row(name: str, seconds: float, scores: np.ndarray) -> list[str]:
            lead = [score(ours, rows) - score(scores, rows) for rows in (test_rows, *resamples)]
            figures = (f"{score(scores, rows):.1f}" for rows in (val_rows, test_rows))
            return [name, f"{seconds:.0f}", *figures, f"{lead[0]:+.1f} ± {np.std(lead[1:]):.1f}"]

        table = [table_row("finetune", run.seconds, ours)]
        for peer in args.peers:
            tried = []
            for lr in LEARNING_RATES[peer]:
                seconds, _, scores = run_peer(peer, out / "split.csv", photos, 2 * run.seconds, {"lr": lr})
                print(f"{peer} at lr {lr:g}: {score(scores, val_rows):.1f}% on val", flush=True)
                tried.append((score(scores, val_rows), f"{peer}, lr {lr:g}", seconds, scores))
            table.append(table_row(*max(tried, key=lambda each: each[0])[1:]))
    print_table(["Entrant", "Seconds", "Val, %", "Test, %", "Lead of finetune on test ± standard error"], table)


if __name__ == "__main__":
    main()
