"""Wall time to a val accuracy, from scratch: our recipes, timm's ViT of the same size, ResNet-18 and a small CNN.

Each run is a whole process with a cold photo cache, so start-up and decoding count. Finished runs are kept in --out,
and are not run again. Test is scored once a run, for the epoch that was best on val.
"""

import argparse
import json
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from harness import ALLOCATOR, HERE, REPO, as_flags, print_table, run_python
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, PercentFormatter

from quickvit.analysis.tradeoff import with_interval
from quickvit.metrics.intervals import wilson_interval
from quickvit.model.architecture import choose_architecture
from quickvit.settings import load_settings

SHAPE = ("image_size", "patch_size", "embed_dim", "depth", "num_heads")
COMMANDS: dict[str, list[object]] = {
    "speedrun": [REPO / "train.py", "--preset", "speedrun"],
    # The speedrun of release 0.1.0.
    "release": [REPO / "train.py", "--preset", "speedrun", "--whiten-stem", "false", "--mirror-view", "false"],
    "reference": [REPO / "train.py", "--preset", "reference"],
    "default": [REPO / "train.py"],
}
PEERS = ("timm-vit", "resnet", "cnn")
COMMANDS |= {name: [HERE / "peer_scratch.py", name] for name in PEERS}
LRS = (1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1, 3e-1)


@dataclass(frozen=True)
class Curve:
    flags: dict[str, Any]
    config: str  # config.py as it was, so that an edited recipe is run again
    seconds: list[float]  # from the start of the process to each epoch's val score
    accuracies: list[float]
    test: dict[str, Any] | None

    def seconds_to(self, accuracy: float) -> float | None:
        return next(
            (at for at, reached in zip(self.seconds, self.accuracies, strict=True) if reached >= accuracy), None
        )


def run_once(name: str, flags: dict[str, Any], folder: Path, warm_cache: Path | None = None) -> Curve:
    record, log = folder / "curve.json", folder / "metrics.jsonl"
    config = "" if name in PEERS else (REPO / "config.py").read_text("utf-8")
    curve = Curve(**json.loads(record.read_bytes())) if record.exists() else None
    if curve and (curve.flags, curve.config) == (flags, config):
        return curve
    if record.exists() or log.exists():
        shutil.rmtree(folder)
    with tempfile.TemporaryDirectory() as cache, ThreadPoolExecutor(1) as pool:
        places = {"output_dir": folder, "cache_dir": warm_cache or cache}
        env = ALLOCATOR if name in PEERS else None
        started, seconds, is_done = time.time(), list[float](), False
        run = pool.submit(run_python, *COMMANDS[name], *as_flags(flags | places), env=env)
        while not is_done:
            is_done = bool(wait([run], timeout=0.1).done)
            epochs = log.read_bytes().count(b"\n") if log.exists() else 0
            seconds += [time.time() - started] * (epochs - len(seconds))
        run.result()
    accuracies = [json.loads(line)["val_accuracy"] for line in log.read_bytes().splitlines()]
    test = json.loads((folder / "results.json").read_bytes()).get("test")
    curve = Curve(flags, config, seconds, accuracies, test and {key: test[key] for key in ("accuracy", "images")})
    record.write_text(json.dumps(asdict(curve)))
    print(f"{folder.name}: val {max(accuracies):.2%}, {seconds[-1]:.0f} s", flush=True)
    return curve


def best_lr(name: str, flags: dict[str, Any], out: Path) -> float:
    """Climbs from the usual lr until both its neighbours do worse on val. None of this is on the peer's clock."""

    def accuracy(place: int) -> float:
        return max(
            run_once(name, flags | {"lr": LRS[place]}, out / f"{name}-lr{LRS[place]:g}", out / "cache").accuracies
        )

    place = LRS.index(3e-4 if name == "timm-vit" else 3e-3)
    while (better := max([place, max(place - 1, 0), min(place + 1, len(LRS) - 1)], key=accuracy)) != place:
        place = better
    return LRS[place]


def row(label: str, curve: Curve, goals: dict[str, Curve]) -> list[str]:
    cells = [label, str(curve.flags.get("lr", "")), f"{curve.seconds[-1]:,.0f}", f"{100 * max(curve.accuracies):.1f}"]
    test = curve.test
    cells.append(with_interval(test["accuracy"], *wilson_interval(test["accuracy"], test["images"])) if test else "")
    for goal in goals.values():
        ours, theirs = (each.seconds_to(max(goal.accuracies)) for each in (curve, goal))
        cells.append(f"{ours:,.0f} ({theirs / ours:.1f}x)" if ours and theirs else "never")
    return cells


def plot(curves: dict[str, list[Curve]], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for number, (name, seeds) in enumerate(curves.items()):
        for curve in seeds:
            label = name if curve is seeds[0] else None
            axes.plot(curve.seconds, curve.accuracies, ".-", color=f"C{number}", label=label)
    axes.set(xscale="log", xlabel="seconds since the process started", ylabel="val accuracy")
    axes.xaxis.set_major_formatter(FormatStrFormatter("%g"))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.grid(alpha=0.3, which="both")
    axes.legend()
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path, help="holds train/ and val/, and may hold test/")
    parser.add_argument("--out", type=Path, required=True)
    for name in COMMANDS:
        unit, kind = ("MINUTES", float) if name == "speedrun" else ("EPOCHS", int)
        parser.add_argument(f"--{name}", type=kind, metavar=unit, help="left out, it does not run")
    for name in SHAPE:
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, help="for its rivals; by default, speedrun's")
    parser.add_argument("--seeds", type=int, default=3, help="for speedrun; the others have one")
    parser.add_argument("--tuning-epochs", type=int, default=2, help="for each lr that a peer tries")
    parser.add_argument("--lr", nargs="*", default=[], metavar="PEER=LR", help="from an earlier search, not repeated")
    args = parser.parse_args()
    known_lrs = {name: float(lr) for name, lr in (pair.split("=") for pair in args.lr)}

    given = {name: value for name in SHAPE if (value := getattr(args, name))}
    shape = choose_architecture(load_settings(REPO / "config.py", "speedrun", flags=given).model, None)
    curves: dict[str, list[Curve]] = {}
    for name in COMMANDS:
        if not (length := getattr(args, name.replace("-", "_"))):
            continue
        flags: dict[str, Any] = {"data_dir": str(args.data_dir), "seed": 0}
        flags |= {key: getattr(shape, key) for key in SHAPE if name not in ("speedrun", "release")}
        if name in PEERS:
            flags["batch_size"] = 64
            flags["lr"] = known_lrs.get(name) or best_lr(name, flags | {"epochs": args.tuning_epochs}, args.out)
        flags["minutes" if name == "speedrun" else "epochs"] = length
        curves[name] = [
            run_once(name, flags | {"seed": seed}, args.out / f"{name}-{seed}")
            for seed in range(args.seeds if name == "speedrun" else 1)
        ]

    goals = {name: curves[name][0] for name in ("release", "reference", *PEERS) if name in curves}
    header = ["", "lr", "Seconds", "Best val, %", "Test, %", *(f"Seconds to {name}'s best" for name in goals)]
    print_table(header, [row(name, curve, goals) for name, seeds in curves.items() for curve in seeds])
    plot(curves, args.out / "time_to_accuracy.svg")


if __name__ == "__main__":
    main()
