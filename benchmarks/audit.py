"""How many planted wrong labels `audit` misses, beside cleanlab on a linear probe of the same backbone.

5% of a folder's labels are changed to another class at random. A miss is one that is not in the top 10% of the ranking.
cleanlab gets five folds, and whichever of its two scores and of two penalties misses fewest.
It needs `pip install cleanlab`. With --scaling, the ranking alone is timed on random features.
"""

import argparse
import time
import warnings
from itertools import product
from pathlib import Path

import numpy as np
import torch
from features import Features
from harness import print_table
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict
from threadpoolctl import threadpool_limits

from quickvit.audit.out_of_fold import judge
from quickvit.audit.readings import LAST

WRONG_SHARE, SHOWN_SHARE = 0.05, 0.1


def missed(doubt: np.ndarray, planted: np.ndarray) -> float:
    return 100 - 100 * np.isin(planted, np.argsort(-doubt)[: round(SHOWN_SHARE * len(doubt))]).mean()


def misses_in(folder: Path, seeds: int) -> tuple[float, float]:
    from cleanlab.rank import get_label_quality_scores

    paths = sorted(folder.glob("*/*"))
    classes, truth = np.unique([path.parent.name for path in paths], return_inverse=True)
    features, ours, theirs = Features.of(paths), [], []
    for rng in map(np.random.default_rng, range(seeds)):
        labels, planted = truth.copy(), rng.choice(len(truth), round(WRONG_SHARE * len(truth)), replace=False)
        labels[planted] = (truth[planted] + rng.integers(1, len(classes), len(planted))) % len(classes)
        ours.append(missed(judge(features.sets, labels, len(classes), features.families(labels)).doubt, planted))
        last, present = features.sets[LAST].float().numpy(), np.unique(labels, return_inverse=True)[1]
        with warnings.catch_warnings(action="ignore"), threadpool_limits(1):  # more threads are far slower here
            probes = [
                cross_val_predict(LogisticRegression(C=c), last, present, method="predict_proba") for c in (1, 0.01)
            ]
        tried = product(probes, ("self_confidence", "normalized_margin"))
        theirs.append([missed(-get_label_quality_scores(present, p, method=method), planted) for p, method in tried])
    return float(np.mean(ours)), float(np.mean(theirs, axis=0).min())


def ranking_seconds(count: int) -> float:
    feature_sets = [torch.randn(count, 384 * width, dtype=torch.float16) for width in (1, 2, 2, 2, 4)]
    started = time.perf_counter()
    judge(feature_sets, np.arange(count) % 100, 100, np.arange(count))
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sets", type=Path, nargs="*", help="folders that each hold test/")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--scaling", type=int, nargs="*", default=[], metavar="PHOTOS")
    args = parser.parse_args()

    if args.sets:
        misses = {folder.name: misses_in(folder / "test", args.seeds) for folder in args.sets}
        table = np.array([*misses.values(), np.mean(list(misses.values()), axis=0)]).T
        rows = [
            [name, *(f"{each:.1f}" for each in row)] for name, row in zip(("audit", "cleanlab"), table, strict=True)
        ]
        print_table(["Missed, %", *misses, "Mean"], rows)
    if args.scaling:
        print_table(["Photos", "Seconds"], [[f"{count:,}", f"{ranking_seconds(count):.1f}"] for count in args.scaling])


if __name__ == "__main__":
    main()
