"""Sets an accelerated model's threshold for another loss, on val, without teaching it again."""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from fast import labelled_pixels, run_all

from quickvit.analysis.promise import make_plan, make_trial
from quickvit.checkpoint import Checkpoint
from quickvit.inference.pytorch import TorchEngine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("val_dir", type=Path)
    parser.add_argument("--weights", type=Path, required=True, help="its second look must be the original")
    parser.add_argument("--max-loss", type=float, required=True)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()

    fast = Checkpoint.load(args.weights)
    pixels, labels = labelled_pixels(sorted(args.val_dir.glob("*/*")), fast)
    logits = [torch.tensor(np.log(run_all(TorchEngine(look, "auto"), pixels)[0] + 1e-30)) for look in fast.looks]
    first, second = (make_trial("", 1.0, each, logits[1], torch.tensor(labels)) for each in logits)
    plan = make_plan(first, second, args.max_loss / 100)
    replace(fast, threshold=plan.threshold, temperature=fast.temperature * first.temperature).save(args.out)
    print(f"{args.out}: a second look for {plan.second_looks:.1%}, and an expected loss of {plan.expected_loss:.2%}.")


if __name__ == "__main__":
    main()
