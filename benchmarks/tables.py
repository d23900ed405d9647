"""The time and memory that reading a large label table takes, with each row matched to its file.

The files are empty, since nothing is decoded. Each form of table is read in a process of its own, from its start.
"""

import argparse
import csv
import os
import tempfile
from pathlib import Path

import numpy as np
from harness import REPO, print_table, run_python

CLASSES = [f"class {number}" for number in range(20)]
SCAN = """
import sys
from quickvit.data.findings import Findings
from quickvit.data.scan.layout import ScanOptions
from quickvit.data.scan.sources import scan_training_folder
layout = scan_training_folder(sys.argv[1], Findings(), ScanOptions(labels=sys.argv[2:]))
print(sum(map(len, layout.splits.values())))
"""


def tables(names: list[str]) -> dict[str, tuple[list[str], list[list[object]]]]:
    """For each form, its header and its columns."""
    rng = np.random.default_rng(0)
    labels = [CLASSES[label] for label in rng.integers(len(CLASSES), size=len(names))]
    applies = rng.random((len(CLASSES), len(names))) < 0.1
    lists = [";".join(CLASSES[label] for label in np.flatnonzero(row)) for row in applies.T]
    files, patients = [f"{name}.jpg" for name in names], [f"P{number // 3}" for number in range(len(names))]
    return {
        "One column": (["image", "label"], [list(files), list(labels)]),
        "No extensions, with patients": (["id", "patient_id", "label"], [list(names), list(patients), list(labels)]),
        "Lists of labels": (["image", "labels"], [list(files), list(lists)]),
        "Twenty 0/1 columns": (["image", *CLASSES], [list(files), *applies.astype(int).tolist()]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    args = parser.parse_args()

    results = []
    with tempfile.TemporaryDirectory() as folder:
        names = [f"photo_{number:07}" for number in np.random.default_rng(0).permutation(args.rows)]
        os.makedirs(photos := Path(folder, "photos"))
        for name in names:
            open(f"{photos}/{name}.jpg", "w").close()
        for form, (header, columns) in tables(names).items():
            with open(table := Path(folder, "labels.csv"), "w", newline="") as file:
                csv.writer(file).writerows([header, *zip(*columns, strict=True)])
            arguments, env = ("-c", SCAN, photos, table), {"PYTHONPATH": str(REPO / "src")}
            timed, watched = run_python(*arguments, env=env), run_python(*arguments, env=env, watch_memory=True)
            results.append([form, timed.output.strip(), f"{timed.seconds:.1f}", f"{watched.peak_bytes / 1e9:.2f}"])
    print_table(["Table", "Photos matched", "Seconds", "Peak memory, GB"], results)


if __name__ == "__main__":
    main()
