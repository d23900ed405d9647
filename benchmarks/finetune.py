"""Times --preset finetune against a plain timm loop at the best of several learning rates, on the same backbone.

Each time is a whole process, with a cold photo cache. Test is scored afterwards, off the clock.
"""

import argparse
import json
import tempfile
from pathlib import Path

from harness import HERE, REPO, link_subset, print_table, run_python

from quickvit.analysis.metrics import wilson_interval


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path, help="holds train/, val/ and test/")
    parser.add_argument("--model", default="timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k")
    parser.add_argument("--photos", type=int, help="train on only this many, for both")
    parser.add_argument("--timm-epochs", type=int, default=3)
    parser.add_argument("--timm-lrs", type=float, nargs="+", default=[7e-5, 2e-4, 5e-4])
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        data, out, test = Path(scratch, "data"), Path(scratch, "out"), args.data_dir / "test"
        link_subset(args.data_dir / "train", data / "train", args.photos or len(list(args.data_dir.glob("train/*/*"))))
        (data / "val").symlink_to(args.data_dir.resolve() / "val")

        timm_runs = []
        for lr in args.timm_lrs:
            options = [
                "--model",
                args.model,
                "--lr",
                lr,
                "--epochs",
                args.timm_epochs,
                "--save",
                Path(scratch, str(lr)),
            ]
            run = run_python(HERE / "peer_finetune.py", data, *options)
            timm_runs.append((json.loads(run.output)["accuracy"], lr, run.seconds, options))
            print(f"timm at lr {lr}: val {timm_runs[-1][0]:.1%} in {run.seconds:.0f} s", flush=True)
        timm_val, lr, timm_seconds, options = max(timm_runs)

        places = ["--data-dir", data, "--output-dir", out, "--cache-dir", Path(scratch, "cache")]
        ours = run_python(REPO / "train.py", "--preset", "finetune", "--pretrained", args.model, *places)
        our_val = json.loads((out / "results.json").read_text())["val"]["accuracy"]

        timm_test = json.loads(run_python(HERE / "peer_finetune.py", data, *options, "--score", test).output)
        our_test = json.loads(
            run_python(REPO / "tools.py", "evaluate", test, "--json", "--weights", out / "best.pth").output
        )

    rows = []
    for name, seconds, val, result in (
        (f"timm, {args.timm_epochs} epochs at lr {lr}", timm_seconds, timm_val, timm_test),
        ("quickvit finetune", ours.seconds, our_val, our_test),
    ):
        low, high = wilson_interval(result["accuracy"], result["images"])
        rows.append([name, f"{seconds:.0f}", f"{val:.1%}", f"{result['accuracy']:.1%} ({low:.1%} to {high:.1%})"])
    print_table(["", "Wall time, s", "Val", "Test (95% interval)"], rows)


if __name__ == "__main__":
    main()
