"""Whether the recall that `threshold` is asked for holds on test, as defect against good.

Each seed divides all of a set's photos, family by family, into thirds for train, val and test. The model is a probe.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from features import Features
from harness import print_table
from torch import nn

from quickvit.audit.readings import LAST
from quickvit.threshold.operating_point import choose_cutoff
from quickvit.transfer.head import fit_head

SEEDS = 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="holds split folders of class folders")
    parser.add_argument("--good", required=True, help="the class that is no defect")
    parser.add_argument("--recalls", type=float, nargs="+", default=[0.8, 0.9, 0.95])
    args = parser.parse_args()

    paths = sorted(args.data.glob("*/*/*"))
    features, is_defect = Features.of(paths), np.array([path.parent.name != args.good for path in paths])
    inputs, labels = features.sets[LAST].float(), torch.from_numpy(is_defect).long()
    families = features.families(labels.numpy())
    outcomes: dict[float, list[tuple[float, float]]] = {recall: [] for recall in args.recalls}
    for rng in map(np.random.default_rng, range(SEEDS)):
        parts = rng.integers(3, size=len(paths))[families]
        train, val, test = (parts == part for part in range(3))
        fit_head(
            head := nn.Linear(inputs.shape[1], 2), (inputs[train], labels[train]), (inputs[val], labels[val]), False
        )
        chances = head(inputs).softmax(dim=1)[:, 1].detach().numpy()
        for recall, found in outcomes.items():
            if (cutoff := choose_cutoff(chances[val], is_defect[val], families[val], recall)) is not None:
                found.append(
                    (np.mean(chances[test & is_defect] >= cutoff), np.mean(chances[test & ~is_defect] >= cutoff))
                )
    rows = []
    for recall, found in outcomes.items():
        means = [f"{each:.1%}" for each in np.mean(found, axis=0)] if found else ["", ""]
        held = sum(caught >= recall for caught, _ in found)
        rows.append([f"{recall:.0%}", str(SEEDS - len(found)), f"{held} of {len(found)}", *means])
    print_table(["Asked", "Refused", "Held on test", "Mean recall", "Mean false alarms"], rows)


if __name__ == "__main__":
    main()
